"""A module's own code, on the CPU in float64, with noise in place of its weights.

Trained weights, fresh ones and bfloat16 all hide differences: a norm's weight of one, a clamp that
is seldom reached, a GELU of another kind. In a replica, vectors are random, and a layer with a
matrix is a stub that returns noise, in rows that are ordinary, tiny and huge. Two functions agree
if they hand each stub the same input. So errors cannot add up, and no matrix is read or made.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optpipe.runtime.compat import tree_leaves

SIZES = 1.0, 1e-3, 1e4
"""Of the rows of a batch. The second shows an epsilon, and the third a clamp or a soft cap."""
ROWS = len(SIZES)
TOLERANCE = 1e-5
"""Stock code computes norms in float32, which errs by 1e-7. The two GELUs are 2e-4 apart."""
_BOOKKEEPING = {*vars(nn.Module()), "forward", "_compiled_call_impl"}


class Unrecognized(Exception):
    """The message says what our parts cannot compute."""


class Call(NamedTuple):
    path: str
    module: nn.Module
    arguments: list[Any]
    output: Any


class Stub(nn.Module):
    def __init__(self, respond: Callable[..., Any]) -> None:
        super().__init__()
        self.respond = respond

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.respond(*args, **kwargs)


class Replica:
    def __init__(
        self,
        module: nn.Module,
        seed: int = 0,
        stubs: Mapping[nn.Module, Callable[..., Any]] | None = None,
    ) -> None:
        """`stubs` stand for further modules. Each is given the replica, and then the arguments."""
        self._generator = torch.Generator().manual_seed(seed)
        self._stubs = stubs or {}
        self._note: Callable[[Call], None] = lambda call: None
        self._configs: dict[int, Any] = {}
        self.module: Any = self._copy(module, "")

    def set_config(self, **settings: Any) -> None:
        for config in self._configs.values():
            for name, value in settings.items():
                setattr(config, name, value)

    def noise(self, *shape: int) -> Tensor:
        """Drawn in float32, which is quicker."""
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        if len(shape) == 1:
            return 1 + 0.3 * values.double()
        sizes = values.new_tensor(SIZES[: shape[0]], dtype=torch.float64)
        return values * sizes.view(-1, *[1] * (len(shape) - 1))

    def watch(self, *args: Any, **kwargs: Any) -> list[Call]:
        """Call the module. Gives every call in the order of their ends, and so its own last."""
        calls: list[Call] = []
        self._note = calls.append
        self.module(*args, **kwargs)
        return calls

    def difference(self, ours: Callable[[], Any], stock: Callable[[], Any]) -> str | None:
        """Where two functions of the replica part, if they do. The stubs answer both alike."""
        start = self._generator.get_state()
        expected = self._evidence(stock)
        self._generator.set_state(start)
        for own, theirs in zip_longest(self._evidence(ours), expected, fillvalue=("", None)):
            if own[0] != theirs[0] or not agree(own[1], theirs[1]):
                return theirs[0]
        return None

    def _evidence(self, function: Callable[[], Any]) -> list[tuple[str, Any]]:
        found: list[tuple[str, Any]] = []

        def note(call: Call) -> None:
            if isinstance(call.module, Stub):
                found.append((f"the input of {call.path}", call.arguments))

        self._note = note
        result = function()
        return [*found, ("the result", result)]

    def _call(self, path: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        output = module.forward(*args, **kwargs)
        self._note(Call(path, module, [*args, *kwargs.values()], output))
        return output

    def _copy(self, module: nn.Module, path: str) -> nn.Module:
        replica: nn.Module
        if module in self._stubs:
            replica = Stub(partial(self._stubs[module], self))
        elif width := width_of(module):
            rows = slice(-1 if is_projection(module) else None)
            replica = Stub(lambda x: self.noise(*x.shape[rows], width))
        else:
            replica = object.__new__(type(module))
            nn.Module.__init__(replica)
            state = {name: self._own(value) for name, value in settings_of(module).items()}
            for kind in "_parameters", "_buffers":
                state[kind] = {name: self._own(x) for name, x in vars(module)[kind].items()}
            vars(replica).update(state, training=False)
            for name, child in children_of(module):
                replica._modules[name] = self._copy(child, f"{path}.{name}".lstrip("."))
        # This takes the place of `__call__`, so that not even a global hook sees the replica.
        vars(replica)["_compiled_call_impl"] = partial(self._call, path, replica)
        return replica

    def _own(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.ndim != 1 or not value.is_floating_point():
                raise Unrecognized(f"it has a table of shape {tuple(value.shape)}")
            return self.noise(len(value))
        if not is_config(value):
            return copy.copy(value) if type(value) in (dict, list) else value
        if id(value) not in self._configs:
            self._configs[id(value)] = copy.deepcopy(value)
        return self._configs[id(value)]


def _unwrapped(layer: nn.Module) -> nn.Module:
    """From under a LoRA, or a tensor-parallel shard."""
    inner = layer._modules.get("base_layer")
    return layer if inner is None else _unwrapped(inner)


def is_projection(module: nn.Module) -> bool:
    return isinstance(_unwrapped(module), nn.Linear)


def width_of(module: nn.Module) -> int | None:
    """Of its result, if it is a linear layer or an embedding."""
    if isinstance(layer := _unwrapped(module), nn.Embedding):
        return layer.embedding_dim
    return layer.out_features if isinstance(layer, nn.Linear) else None


def is_config(value: object) -> bool:
    return hasattr(value, "_attn_implementation")


def settings_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def children_of(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Unlike `named_children`, it repeats one that has two names."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def agree(ours: Any, stock: Any) -> bool:
    """Whether each tensor, in each of its rows, is within the tolerance."""
    first, second = ([x for x in tree_leaves(y) if isinstance(x, Tensor)] for y in (ours, stock))
    return [x.shape for x in first] == [x.shape for x in second] and all(
        ((x - y).double().norm(dim=-1) <= TOLERANCE * y.double().norm(dim=-1)).all()
        for x, y in zip(first, second, strict=True)
    )


def multiplier_of(result: Tensor, term: Tensor) -> float:
    """By least squares, to the digits that float32 has."""
    return float(f"{(result * term).sum() / term.square().sum():.7g}")
