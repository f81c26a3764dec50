"""Recognizing a norm, an MLP or a head. Each candidate is tried on a replica of the module."""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.families.decoder.memo import by_structure
from optpipe.families.decoder.parts import GatedMlp, Head, Norm, OwnMlp, Projections, Stream, at
from optpipe.families.decoder.replica import (
    ROWS,
    Call,
    Replica,
    Stub,
    Unrecognized,
    agree,
    children_of,
    is_projection,
    multiplier_of,
    settings_of,
)
from optpipe.kernels import PLAIN
from optpipe.transforms.decode.cache_keyword import cache_keyword

_GATES = "swiglu", "tanh_geglu", "geglu"


def is_norm(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.ndim == 1


def norm_at(parent: nn.Module, path: str) -> Norm:
    return replace(_recognize_norm(at(parent, path)), path=path)


@by_structure
def _recognize_norm(module: Any) -> Norm:
    replica = Replica(nn.ModuleDict({"norm": module}))
    x = replica.noise(ROWS, 1, len(module.weight))
    stock = replica.module.norm(x)
    numbers = [value for value in settings_of(module).values() if isinstance(value, float)]
    for eps, rms, offset in product(numbers, (True, False), (0.0, 1.0)):
        norm = Norm("norm", eps, rms, offset)
        if agree(Stream(PLAIN, x).read(norm.bind(replica.module)), stock):
            return norm
    raise Unrecognized(f"{type(module).__name__} is neither an RMS norm nor a layer norm")


def mlp_at(block: nn.Module, path: str) -> GatedMlp | OwnMlp:
    try:
        return replace(_recognize_gated_mlp(at(block, path)), path=path)
    except Unrecognized:
        return OwnMlp(path)


@by_structure
def _recognize_gated_mlp(module: nn.Module) -> GatedMlp:
    layers = [child for _, child in children_of(module) if is_projection(child)]
    others = [child for _, child in children_of(module) if child not in layers]
    if len(layers) not in (2, 3) or any(True for other in others for _ in other.parameters()):
        raise Unrecognized("it has other layers than a gated MLP")
    replica = Replica(nn.ModuleDict({"mlp": module}))
    x = replica.noise(ROWS, 1, 8)  # A stub takes any width.
    *inputs, down = stub_calls(Replica(module).watch(x))
    width = down.arguments[0].shape[-1]
    gate_and_up = Projections(tuple(call.path for call in inputs), (width, width))
    for gate in _GATES:
        mlp = GatedMlp("mlp", gate_and_up, down.path, gate)
        ours = partial(mlp.bind(PLAIN, replica.module), x)
        if not replica.difference(ours, partial(replica.module.mlp, x)):
            return mlp
    raise Unrecognized("it has another activation")


@by_structure
def recognize_head(model: Any) -> Head:
    """What a causal model makes of its last hidden state. It must do nothing before its blocks."""
    from transformers import DynamicCache
    from transformers.modeling_outputs import MoeModelOutputWithPast

    tokens = torch.ones(ROWS, 1, dtype=torch.long, device="cpu")
    given = {"input_ids": tokens, "position_ids": tokens + 1, cache_keyword(): DynamicCache()}
    given["use_cache"] = True

    def blocks(replica: Replica, **asked: Any) -> Any:
        for name in ({"input_ids", "position_ids"} | asked.keys()) - {"return_dict"}:
            if asked.get(name) is not given.get(name) and asked.get(name) is not False:
                raise Unrecognized(f"it gives its blocks another {name}")
        output: Any = MoeModelOutputWithPast(last_hidden_state=hidden)
        output.image_hidden_states = None
        return output

    hidden: Any = Replica(nn.Module()).noise(ROWS, 1, model.config.get_text_config().hidden_size)
    calls = Replica(model, stubs={model.base_model: blocks}).watch(**given)
    layer, logits = stub_calls(calls)[-1], calls[-1].output.logits
    multiplier = multiplier_of(logits[1], layer.output[1])  # No cap bends the tiny row.
    is_capped = not agree(logits, layer.output * multiplier)
    head = Head(layer.path, multiplier, float(logits.abs().max()) if is_capped else None)
    replica = Replica(model, 1, {model.base_model: blocks})

    def ours() -> Tensor:
        return head(PLAIN, replica.module, replica.module.base_model(**given).last_hidden_state)

    if where := replica.difference(ours, lambda: replica.module(**given).logits):
        raise Unrecognized(f"{where} is not what a fused head computes")
    return head


def stub_calls(calls: list[Call]) -> list[Call]:
    return [call for call in calls if isinstance(call.module, Stub)]
