from collections.abc import Iterator
from dataclasses import dataclass

from optpipe.families.declaration import is_named
from optpipe.families.registry import BUILT_IN, family_of
from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip
from optpipe.runtime.target import Target, denoisers_in


@dataclass(frozen=True, kw_only=True)
class ConcatQkv(Rule):
    """Compute attention's q, k and v in one matmul.

    In cross-attention it joins k and v, and in a gated feed-forward the gate and up projections.
    It works on plain linear layers with the usual names: in any diffusers attention, under any
    processor, in a transformer denoiser's blocks, and in a language model's fused blocks, under
    LoRA too. The weights become views of one matrix, so nothing is stored twice, `state_dict` keeps
    its keys, and in-place updates are seen.
    """

    name = "concat_qkv"
    phase = Phase.STRUCTURE
    fidelity = Fidelity.ROUNDING

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.families.sites import joinable_in_decoders
        from optpipe.runtime.compat import is_compiled_by_user
        from optpipe.runtime.hooks import has_offloaded_layers
        from optpipe.runtime.override import has_foreign_forward
        from optpipe.transforms.blocks import transformer_blocks
        from optpipe.transforms.join_linears import is_diffusers_attention, joinable_layers

        offloaded = {name for name, model in target.models.items() if has_offloaded_layers(model)}
        families = (*BUILT_IN, *(family_of(type(model)) for model in target.models.values()))
        declared = {name for family in filter(None, families) for name in family.joined}
        kinds = {type(module) for _, module in target.modules()}
        joined = {kind for kind in kinds if any(is_named(base, declared) for base in kind.__mro__)}
        denoisers = denoisers_in(target.pipeline).items()
        repeats = (kind for name, model in denoisers for kind in transformer_blocks(model, name))
        in_blocks = {m for kind in repeats for _, block in kind.blocks for m in block.modules()}
        known = set(joinable_in_decoders(target))
        compiled = (module for _, module in target.modules() if is_compiled_by_user(module))
        in_compiled = {inner for module in compiled for inner in module.modules()}
        for path, module in target.modules():
            is_known = type(module) in joined or module in known or is_diffusers_attention(module)
            if not (is_known or (module in in_blocks and joinable_layers(module))):
                continue
            model = path.partition(".")[0]
            layers = [layer for group in joinable_layers(module) for layer in group]
            if model in offloaded or any(map(has_foreign_forward, layers)):
                yield Skip(target.describe_hooks(path))
            elif module in in_compiled:
                yield Skip(f"{model} is under torch.compile already")
            elif not layers:
                yield Skip(f"{model} has projections that are fused already, or not plain layers")
            else:
                yield Site(path, module)

    def rewrite(self, site: Site, target: Target) -> None:
        from optpipe.transforms.join_linears import CompileRepeatedBlocks, JoinedAttention

        model = target.models[site.path.partition(".")[0]]
        JoinedAttention(site.subject, model).install(target.journal)
        method = "compile_repeated_blocks"
        if getattr(model, "_repeated_blocks", None) and method not in vars(model):
            target.journal.set(model, method, CompileRepeatedBlocks(model))
