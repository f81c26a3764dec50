from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from optpipe.errors import ProfileError, abridge
from optpipe.families.declaration import import_class
from optpipe.families.registry import BUILT_IN, family_of
from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip
from optpipe.runtime import ranks
from optpipe.runtime.monitor import logger
from optpipe.runtime.target import Target, count_shards

_ALONE = Skip("there is one process: start several with torchrun --nproc-per-node N")


@dataclass(frozen=True, kw_only=True)
class Parallel(Rule):
    """Split one model across the processes that torchrun starts. Each must make the same calls.

    A causal language model's weights are split by transformers' tensor parallelism, while
    `load(source, profile=...)` reads them, and stay split after undo. FLUX's tokens are split, and
    meet in diffusers' Ulysses attention; each rank keeps all its weights. The ranks must divide
    the heads, and FLUX's tokens. A split model is neither compiled nor captured in a CUDA graph.
    In one process the rule is skipped.

    The ranks compare their inputs at each call, and all draw rank 0's random numbers unless given a
    generator. Stopping criteria, logits processors and callbacks must decide alike on every rank. A
    rank that does not answer is waited for, 20 minutes in a process group that optpipe made.

    A language model split by `from_pretrained(distributed_config=...)` is accepted too. Until undo,
    `state_dict` holds only the rank's part. Quantized output and down projections get a scale for
    each rank, so they round differently. A plan with other kinds of layer, such as Phi-3's,
    runs on transformers' layers, without the other rules.

    FLUX's text encoders, ControlNet and VAE run whole on each rank. A hook or another attention
    processor, such as an IP-Adapter's, is refused. If one comes later, every rank computes every
    token, and the call counts a fallback.
    """

    name = "parallel"
    phase = Phase.WEIGHTS
    fidelity = Fidelity.ROUNDING

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.families.sites import fused_class
        from optpipe.transforms.decode.causal import is_causal_model

        found = False
        for name, model in target.models.items():
            if fused_class(model) and _token_splitter(model):
                match = partial(_match_tokens, name, model, target)
            elif is_causal_model(model) and model is target.pipeline:
                match = partial(_match_weights, name, model)
            else:
                continue
            found = True
            try:
                yield match()
            except ProfileError as error:
                if not self.optional:
                    raise
                yield Skip(str(error).partition(". ")[0])
        if not found and not self.optional and ranks.world_size() > 1:
            names = ", ".join(family.name for family in BUILT_IN if family.context_parallel)
            classes = abridge(type(model).__name__ for model in target.models.values())
            raise ProfileError(
                f"parallel splits {names} and causal language models, and found {classes}. Remove "
                "the rule: the ranks of `optpipe run --inputs` then share out the rows."
            )

    def rewrite(self, site: Site, target: Target) -> None:
        split = _split_weights if count_shards(site.subject) > 1 else _split_tokens
        split(site.path, site.subject, target)


def _match_weights(name: str, model: Any) -> Site | Skip:
    from torch import distributed

    from optpipe.transforms.parallel.tensor_parallel import check_can_split, why_not_plain

    if (shards := count_shards(model)) == 1:
        if ranks.world_size() == 1:
            return _ALONE
        check_can_split(model, ranks.world_size())
        raise ProfileError(
            f"parallel splits a language model while it loads, and this {type(model).__name__} "
            "was loaded whole. Load it with optpipe.load(source, profile=...), given this profile."
        )
    if shards != distributed.get_world_size():
        return Skip(f"{name} is split across only some of the ranks")
    check_can_split(model, shards)
    note = f"weights split across {shards} ranks on loading; undo leaves them split"
    if reason := why_not_plain(model):
        note += f"; it runs on transformers' layers, as {reason}"
    return Site(name, model, note)


def _split_weights(name: str, model: Any, target: Target) -> None:
    from optpipe.transforms.parallel.tensor_parallel import InStep, make_plain, why_not_plain

    stays = "optpipe's rules are undone, but the weights stay split across %d ranks."
    if ranks.rank() == 0:
        target.journal.on_undo(partial(logger.warning, stays, count_shards(model)))
    if not why_not_plain(model):
        make_plain(model, target.journal)
        target.split.add(name)
    InStep(model).install(target.journal)


def _token_splitter(model: Any) -> Any:
    family = family_of(type(model))
    return family and family.context_parallel and import_class(family.context_parallel)


def _match_tokens(name: str, model: Any, target: Target) -> Site | Skip:
    from optpipe.runtime.override import has_foreign_forward
    from optpipe.runtime.watch import is_offloaded

    if model._parallel_config is not None:
        return Skip(f"diffusers has split {name} already")
    if (count := ranks.world_size()) == 1:
        return _ALONE
    if (heads := model.config.num_attention_heads) % count:
        counts = [str(n) for n in range(2, heads + 1) if heads % n == 0]
        fix = f"Start {' or '.join(counts)} processes" if counts else "Remove the rule"
        raise ProfileError(
            f"parallel cannot divide {heads} attention heads among {count} ranks. {fix}."
        )
    if is_offloaded(model) or has_foreign_forward(model):
        unsupported: str | None = "it is offloaded, or wrapped by a hook"
    else:
        unsupported = _token_splitter(model).why_whole(model, target.watch(name))
    if unsupported:
        raise ProfileError(
            f"parallel cannot split {name}, as {unsupported}. Change that, or remove the rule."
        )
    return Site(name, model, f"tokens split across {count} ranks")


def _split_tokens(name: str, model: Any, target: Target) -> None:
    from optpipe.transforms.parallel.collectives import first_ranks_randomness

    def call_with_one_noise(*args: Any, **kwargs: Any) -> Any:
        with first_ranks_randomness(target.pipeline._execution_device):
            return target.call_stock(*args, **kwargs)

    ranks.join(model.device)
    _token_splitter(model)(model, target.watch(name), target.monitor).install(target.journal)
    target.split.add(name)
    target.journal.set(target, "sampler", call_with_one_noise)
