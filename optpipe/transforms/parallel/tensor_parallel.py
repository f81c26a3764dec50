"""A causal model whose weights transformers has split across ranks, as plain layers.

transformers holds each shard in a DTensor, behind a wrapped `forward`. No kernel can read those.
Here each becomes a small stock layer, inside a module that combines the ranks' results.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, distributed, nn

from optpipe.errors import InputError, ProfileError
from optpipe.runtime.journal import Journal
from optpipe.runtime.override import Override
from optpipe.runtime.target import override_methods
from optpipe.runtime.weights import storing_for
from optpipe.transforms.decode.cache_keyword import cache_among
from optpipe.transforms.parallel import collectives


class Shard(nn.Module):
    """This rank's part of a layer. As under a LoRA, that part is the `base_layer`."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.base_layer = layer
        self.training = layer.training

    @property
    def weight(self) -> Tensor:
        return self.base_layer.weight

    def forward(self, x: Tensor) -> Tensor:
        return self.combine(self.base_layer(x))

    def combine(self, own: Tensor) -> Tensor:
        raise NotImplementedError


class SomeInputs(Shard):
    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.bias = layer.bias  # It is added once, after the sum.

    def combine(self, own: Tensor) -> Tensor:
        total = collectives.summed(own)
        return total if self.bias is None else total + self.bias


class SomeOutputs(Shard):
    def combine(self, own: Tensor) -> Tensor:
        return collectives.gathered(own, -1)


class WholeHead(Shard):
    """Ranks may choose different kernels. Logits that differ in rounding could part their texts."""

    def combine(self, own: Tensor) -> Tensor:
        return collectives.from_first_rank(own)


class SomeTokens(Shard):
    def forward(self, x: Tensor) -> Tensor:
        rows, rank = len(self.weight), distributed.get_rank()
        last = distributed.get_world_size() - 1
        own = (x // rows).clamp(0, last) == rank  # A token past the table still fails, as in stock.
        found = self.base_layer((x - rank * rows) * own)
        return collectives.summed(found * own[..., None])


class SplitExperts(nn.Module):
    """Each rank has a part of every expert's inner width, and all choose the same experts."""

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.experts = experts
        self.training = experts.training

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return collectives.summed(self.experts(*args, **kwargs))


_EXPERTS = "moe_tp_experts"
_STACK_STYLES = {"gate_up_proj": "packed_colwise", "down_proj": "rowwise"}
WHOLE = "replicated_with_grad_allreduce"
"""The style of a layer that each rank holds in full."""

_STYLES: dict[str, tuple[type[nn.Module], type[nn.Module] | None]] = {
    "colwise": (nn.Linear, None),
    "rowwise": (nn.Linear, SomeInputs),
    "colwise_gather_output": (nn.Linear, SomeOutputs),
    "embedding_rowwise": (nn.Embedding, SomeTokens),
    _EXPERTS: (nn.Module, SplitExperts),
    WHOLE: (nn.Module, None),
}


def check_can_split(model: Any, ranks: int) -> None:
    config = model.config.get_text_config()
    if not config.base_model_tp_plan:
        raise ProfileError(
            f"parallel cannot split {type(model).__name__}: transformers has no tensor-parallel "
            "plan for it. Remove the rule."
        )
    heads = config.num_attention_heads
    shared = getattr(config, "num_key_value_heads", None) or heads
    if heads % ranks or shared % ranks:
        counts = [str(n) for n in range(2, shared + 1) if heads % n == shared % n == 0]
        fix = f"Start {' or '.join(counts)} processes" if counts else "Remove the rule"
        raise ProfileError(
            f"parallel cannot divide {heads} attention heads and {shared} key-value "
            f"head{'s' * (shared > 1)} among {ranks} ranks. {fix}."
        )


def _styles(model: Any) -> dict[str, str]:
    """How each module is split, by its path."""
    from transformers.distributed.tensor_parallel import replace_layer_number_by_wildcard

    patterns = {path: replace_layer_number_by_wildcard(path) for path, _ in model.named_modules()}
    return {path: model.tp_plan[key] for path, key in patterns.items() if key in model.tp_plan}


def why_not_plain(model: Any) -> str | None:
    """Why the layers must stay as transformers made them, if they must."""
    plan = model.tp_plan
    experts = [key for key, style in plan.items() if style == _EXPERTS]
    stacks = {f"{key}.{name}": style for key in experts for name, style in _STACK_STYLES.items()}
    if not stacks.items() <= plan.items():
        return "its experts are split in another way"
    if unknown := sorted({plan[key] for key in plan.keys() - stacks.keys()} - _STYLES.keys()):
        return f"its plan has {', '.join(unknown)}"
    for path, style in _styles(model).items():
        layer = model.get_submodule(path)
        kind: Any = _STYLES[style][0]
        if not isinstance(layer, kind) or (kind is nn.Linear and type(layer) is not kind):
            return f"it has a split {type(layer).__name__}"
        if style == _EXPERTS and layer._parameters.keys() != _STACK_STYLES.keys():
            return "its experts have other weights than two stacks"  # Each rank would add a bias.
        if kind is nn.Embedding and layer.num_embeddings % distributed.get_world_size():
            return "its vocabulary is split unevenly"
        if style != WHOLE and getattr(layer.forward, "__name__", None) != "tp_forward":
            return f"{path} is wrapped by a hook"
        pre_hooks = layer._forward_pre_hooks.keys() - _gradient_hooks(layer)
        if style != "colwise" and (layer._forward_hooks or pre_hooks):
            return f"{path} has a hook"  # It would see one rank's part of the result.
    return None


def _gradient_hooks(layer: nn.Module) -> list[int]:
    """The ids of the hooks by which transformers sums a whole layer's gradients in training."""
    homes = {n: getattr(hook, "__module__", "") for n, hook in layer._forward_pre_hooks.items()}
    return [n for n, home in homes.items() if home == "transformers.distributed.tensor_parallel"]


def make_plain(model: Any, journal: Journal) -> None:
    _take_shards(model, journal)
    wrappers: dict[str, type[nn.Module] | None] = {}
    for path, style in _styles(model).items():
        layer, wrappers[path] = model.get_submodule(path), _STYLES[style][1]
        if "forward" in vars(layer):
            journal.on_undo(partial(setattr, layer, "forward", vars(layer).pop("forward")))
        hooks = layer._forward_pre_hooks
        for n in _gradient_hooks(layer):
            journal.on_undo(partial(hooks.__setitem__, n, hooks.pop(n)))
    head = model.get_output_embeddings()
    for path, layer in list(model.named_modules()):
        if wrapper := wrappers.get(path) or (WholeHead if layer is head else None):
            parent, _, name = path.rpartition(".")
            journal.set(model.get_submodule(parent), name, wrapper(layer))
            if wrapper is SomeInputs:
                journal.set(layer, "bias", None)
            if wrapper is SomeTokens:
                journal.set(layer, "padding_idx", None)  # It may lie in another rank's rows.
    override_methods(model, journal, save_pretrained=_refuse_to_save)


def _take_shards(model: nn.Module, journal: Journal) -> None:
    """No DTensor is kept: it would hold on to the memory of a weight that is joined or freed."""
    from torch.distributed.tensor import DTensor

    owners: dict[Any, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(parameter, DTensor):
                owners.setdefault(parameter, []).append((module, name))

    def replace(places: list[tuple[nn.Module, str]], convert: Callable[[Any], Tensor]) -> None:
        old = getattr(*places[0])
        with storing_for(old):
            new = nn.Parameter(convert(old.detach()), old.requires_grad)
        for module, name in places:
            setattr(module, name, new)

    for split, places in owners.items():
        layout = {"device_mesh": split.device_mesh, "placements": split.placements}
        restore = partial(DTensor.from_local, **layout, shape=split.shape, stride=split.stride())
        replace(places, DTensor.to_local)
        journal.on_undo(partial(replace, places, restore))


def _refuse_to_save(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    raise InputError(
        "Under the parallel rule, each rank would save only its own part of the weights. "
        "Call undo(), and then save_pretrained on every rank."
    )


class InStep(Override):
    """Ranks that were fed, or that chose, different tokens would add up to nonsense, or hang."""

    equivalent = True
    module: Any

    def install(self, journal: Journal) -> None:
        super().install(journal)

        @wraps(stock := type(self.module).generate)
        def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            given = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
            config = given.get("generation_config") or model.generation_config
            settings = {k: v for k, v in vars(config).items() if not k.startswith("_")} | given
            collectives.require_agreement(settings, model.device)
            if settings.get("max_time") is not None:
                raise InputError(
                    "max_time would stop the ranks of the parallel rule at different tokens. "
                    "Use max_new_tokens."
                )
            with collectives.first_ranks_randomness(model.device):
                return stock(model, *args, **kwargs)

        override_methods(self.module, journal, generate=generate)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and cache_among(kwargs) is None:
            given = dict(zip(self.__signature__.parameters, args, strict=False)) | kwargs
            collectives.require_agreement(given, self.module.device)
        with collectives.together():
            return self.inner(*args, **kwargs)
