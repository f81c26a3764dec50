"""Finding the parts that a model computes.

One watched call of a replica shows how its layers are wired, which gives a guess. The guess is
accepted only if it agrees with the stock forward pass on another replica, through a prefill and a
step at a far position. So a wrong guess costs speed, and never a result.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optpipe.families.decoder.layers import is_norm, mlp_at, norm_at, stub_calls
from optpipe.families.decoder.memo import by_structure
from optpipe.families.decoder.parts import (
    Attention,
    Block,
    Decoder,
    OwnMlp,
    Projections,
    Rotary,
    at,
    first_of,
)
from optpipe.families.decoder.replica import (
    ROWS,
    Call,
    Replica,
    Stub,
    Unrecognized,
    agree,
    children_of,
    multiplier_of,
)
from optpipe.kernels import PLAIN
from optpipe.kernels.rotary import rotate
from optpipe.transforms.decode.cache_keyword import CACHE_KEYWORDS, cache_keyword

FAR = 10_000_019
"""A position past every window, and every length at which a model changes its ways."""
_WATCHING = "optpipe_watching"
_ARGUMENTS = re.compile(
    rf"self input_ids attention_mask position_ids ({'|'.join(CACHE_KEYWORDS)}) inputs_embeds "
    "use_cache"
)
_NO_INNER_OUTPUTS = dict.fromkeys(["output_attentions", "output_hidden_states"], False)


def _is_attention(module: nn.Module) -> bool:
    return "is_causal" in vars(module)  # transformers' attention functions read it.


def stack_of(module: nn.Module) -> str | None:
    """The name of its list of blocks, if it is transformers' and looks like a decoder."""
    forward = type(module).forward
    if not (hasattr(type(module), "base_model") and forward.__module__.startswith("transformers.")):
        return None
    stacks = [name for name, child in children_of(module) if isinstance(child, nn.ModuleList)]
    if len(stacks) != 1 or not _ARGUMENTS.match(" ".join(inspect.signature(forward).parameters)):
        return None
    layers = (layer for block in at(module, stacks[0]) for layer in block.children())
    return stacks[0] if any(map(_is_attention, layers)) else None


@by_structure
def recognize(model: Any) -> Decoder:
    stack = stack_of(model)
    if stack is None:
        raise Unrecognized("it has no single stack of blocks")
    for number, (name, block) in enumerate(children_of(at(model, stack))):
        if not (attention := next(filter(_is_attention, block.children()), None)):
            raise Unrecognized(f"{stack}.{name} has no attention")
        if getattr(attention, "layer_idx", number) != number:  # Layers were deleted or repeated.
            raise Unrecognized(f"{stack}.{name} has the layer_idx of another place")
    try:
        stubs = _mlp_stubs(model, stack, with_scores=False)
        calls = _watch(Replica(model, 0, stubs))
    except ValueError:  # A block may unpack its MLP's result.
        stubs = _mlp_stubs(model, stack, with_scores=True)
        calls = _watch(Replica(model, 0, stubs))
    decoder = _guess(model, stack, calls)
    _check(decoder, Replica(model, 1, stubs))
    pairs = zip(decoder.blocks, at(model, stack), strict=False)
    blocks = (replace(block, mlp=mlp_at(module, block.mlp.path)) for block, module in pairs)
    return replace(decoder, blocks=tuple(blocks))


def _mlp_stubs(model: nn.Module, stack: str, with_scores: bool) -> dict[nn.Module, Any]:
    def respond(replica: Replica, x: Tensor) -> Any:
        return (replica.noise(*x.shape), None) if with_scores else replica.noise(*x.shape)

    return {
        layer: respond
        for block in at(model, stack)
        for layer in block.children()
        if layer._modules and not _is_attention(layer)
    }


class _Attended(NamedTuple):
    query: Tensor
    key: Tensor
    measure_window: Callable[[], int | None]
    options: dict[str, Any]


def _defer_mask(*, mask_function: Callable[..., Tensor], config: Any, **_: Any) -> Any:
    """A model may make a mask that no layer uses."""
    return cache(partial(_measure_window, mask_function, config))


def _measure_window(mask_function: Callable[..., Tensor], config: Any) -> int | None:
    """Asks what a far token sees, at the edges of the config's window."""
    window = getattr(config, "sliding_window", None) or None
    back = torch.tensor([-1, 0, (window or 1) - 1, window or 1, FAR], device="cpu")
    first = back.new_zeros(())
    visible = mask_function(first, first, first + FAR, FAR - back)
    for guess in None, window:
        if torch.equal(visible, (back >= 0) & (back < (guess or FAR + 1))):
            return guess
    raise Unrecognized("its attention is not causal, or is in chunks")


def _report_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, _Attended]:
    """What it was given takes the place of the attention's weights, which its module returns."""
    return query.transpose(1, 2), _Attended(query, key, attention_mask, options)


def _watch(replica: Replica) -> list[Call]:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_WATCHING, _report_attention)
    AttentionMaskInterface.register(_WATCHING, _defer_mask)
    replica.set_config(**_NO_INNER_OUTPUTS, _attn_implementation=_WATCHING)
    token = torch.ones(1, 1, dtype=torch.long, device="cpu")
    return replica.watch(input_ids=token, position_ids=token, use_cache=True, return_dict=True)


def _inside(calls: list[Call], path: str) -> list[Call]:
    """The calls of a module's children, by their names."""
    split = ((call, *call.path.rpartition(".")) for call in calls)
    return [call._replace(path=name) for call, parent, _, name in split if parent == path]


def _guess(model: Any, stack: str, calls: list[Call]) -> Decoder:
    *outside, whole = _inside(calls, "")
    embeddings, norms = stub_calls(outside), [call for call in outside if is_norm(call.module)]
    if len(embeddings) != 1 or len(norms) != 1:
        raise Unrecognized("it does not have one embedding before its blocks and one norm after")
    if others := set(whole.output) - {"last_hidden_state", cache_keyword()}:
        raise Unrecognized(f"it also returns {', '.join(sorted(others))}")
    runs, positions = _inside(calls, stack), whole.arguments[1]
    blocks = []
    for run in runs:
        path = f"{stack}.{run.path}"
        rotaries = [call for call in outside if _gives_tables(call, positions, run)]
        guess = _BlockGuess(at(model, path), path, calls, model.config._attn_implementation)
        blocks.append(guess.block(run, rotaries))
    multiplier = multiplier_of(runs[0].arguments[0], embeddings[0].output)
    ends = norm_at(model, norms[0].path), type(whole.output)
    return Decoder(embeddings[0].path, multiplier, stack, tuple(blocks), *ends)


def _gives_tables(call: Call, positions: Tensor, block: Call) -> bool:
    """Not if the model makes other positions of ours, as those that take images do."""
    return (
        any(call.output is argument for argument in block.arguments[1:])
        and call.arguments[1] is positions
        and all(isinstance(argument, str) for argument in call.arguments[2:])
    )


class _BlockGuess(NamedTuple):
    module: nn.Module
    path: str
    calls: list[Call]
    implementation: str

    def block(self, run: Call, rotaries: list[Call]) -> Block:
        steps = [call for call in _inside(self.calls, self.path) if _letter(call)]
        found = re.fullmatch("(N?)A(N{0,2})M(N?)", "".join(map(_letter, steps)))
        if not found:
            raise Unrecognized(f"{self.path} is not an attention and an MLP, with their norms")
        attention, mlp = steps[found.end(1)], steps[found.end(2)]
        first, between, last = (steps[slice(*found.span(group))] for group in (1, 2, 3))
        feeds_mlp = bool(between) and agree(between[-1].output, mlp.arguments[0])
        cut = len(between) - feeds_mlp
        norms = tuple(map(self._norm, (first, between[:cut], between[cut:], last)))
        ends = between[0] if cut else attention, last[0] if last else mlp
        added = first_of(run.output) - run.arguments[0]
        multiplier = multiplier_of(added, first_of(ends[0].output) + first_of(ends[1].output))
        return Block(self._attention(attention, rotaries), OwnMlp(mlp.path), norms, multiplier)

    def _norm(self, calls: list[Call]) -> Any:
        return norm_at(self.module, calls[0].path) if calls else None

    def _attention(self, call: Call, rotaries: list[Call]) -> Attention:
        steps = _inside(self.calls, f"{self.path}.{call.path}")
        layers, norms = stub_calls(steps), [step for step in steps if is_norm(step.module)]
        if len(layers) not in (2, 4) or len(norms) not in (0, 2):
            raise Unrecognized(f"{self.path}.{call.path} has other layers than q, k, v and output")
        query, key, measure_window, options = call.output[1]
        head_size, widths = query.shape[3], (query.numel(), key.numel(), key.numel())
        unrotated = (norms or layers)[0].output.flatten()[: widths[0]].view(query.shape)
        extras = {} if self.implementation == "sdpa" else options  # It ignores caps and sinks.
        sinks = (n for n, x in call.module._parameters.items() if x is extras.get("s_aux"))
        return Attention(
            path=call.path,
            qkv=Projections(tuple(layer.path for layer in layers[:-1]), widths),
            output=f"{call.path}.{layers[-1].path}",
            head_size=head_size,
            norms=tuple(norm_at(self.module, f"{call.path}.{norm.path}") for norm in norms),
            rotary=next(_rotaries_between(unrotated, query, rotaries), None),
            scale=options.get("scaling") or head_size**-0.5,
            window=measure_window(),
            soft_cap=extras.get("softcap"),
            sinks=next(sinks, None),
        )


def _letter(call: Call) -> str:
    is_mlp = isinstance(call.module, Stub)
    return "M" * is_mlp or "A" * _is_attention(call.module) or "N" * is_norm(call.module)


def _rotaries_between(before: Tensor, after: Tensor, calls: list[Call]) -> Iterator[Rotary]:
    for call, layout, repeats in product(calls, ("halves", "pairs"), (True, False)):
        rotary = Rotary(call.path, tuple(call.arguments[2:]), layout, repeats)
        cos, sin = map(rotary.for_kernel, call.output)
        fits = call.output[0].shape[-1] * (1 if repeats else 2) <= before.shape[-1]
        if fits and agree(rotate(before, cos, sin, layout), after):
            yield rotary


def _check(decoder: Decoder, replica: Replica) -> None:
    from transformers import DynamicCache

    model = replica.module
    attention = "sdpa" if model.config._attn_implementation == "sdpa" else "eager"
    replica.set_config(**_NO_INNER_OUTPUTS, _attn_implementation=attention)
    ours, stock = DynamicCache(config=model.config), DynamicCache(config=model.config)
    tokens = torch.ones(ROWS, 2, dtype=torch.long, device="cpu")
    embeddings = at(model, decoder.embedding)(tokens[:, :1])

    def outcome(forward: Callable[..., Any], past: Any, *inputs: Any) -> Any:
        input_ids, positions, embeddings = inputs
        hidden = forward(input_ids, None, positions, past, embeddings)[0]
        return hidden, [(layer.keys, layer.values) for layer in past.layers]

    fused = partial(decoder.forward, PLAIN, model)
    for inputs in (tokens, None, None), (None, tokens[:, :1] * FAR, embeddings):
        sides = partial(outcome, fused, ours, *inputs), partial(outcome, model, stock, *inputs)
        if where := replica.difference(*sides):
            raise Unrecognized(f"{where} is not what a fused block computes")
