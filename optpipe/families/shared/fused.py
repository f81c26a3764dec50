"""The base of a family's forward pass: it runs only while the model is as the family expects."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from optpipe import kernels
from optpipe.kernels.matmul.split_k import Partials
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.override import Override
from optpipe.runtime.watch import Watch, unsupported_context
from optpipe.runtime.weights import is_plain_linear
from optpipe.transforms.quantize.fp8 import Fp8Linear


class Unsupported(Exception):
    """`compute` raises it, before it has any effect, for arguments that need the stock pass."""


class FusedForward(Override):
    equivalent = True
    tier = "fused"
    rules: tuple[str, ...] = ("simplify_blocks", "fuse_kernels")
    """Those that find a site in it."""
    serves_subclasses = True
    autotunes = True
    """Whether matmuls try other kernels than cuBLAS's. That pays only at a few hundred rows."""
    announces_blocks = False
    """Whether each block is called as a module, or else passed to `announce` before it is read."""
    hoisted = False
    """Whether conditioning is computed before the block loop; `hoist_conditioning` sets it."""

    def __init__(self, module: nn.Module, watch: Watch, monitor: Monitor) -> None:
        super().__init__(module)
        self.watch = watch
        self.monitor = monitor
        self.ops = kernels.PLAIN
        self._checked_version = 0
        self._unsupported_in_model = self._inspect()

    @staticmethod
    def unsupported_reasons(model: Any) -> Iterator[str]:
        """The ways in which `model` computes something other than `compute` does."""
        raise NotImplementedError

    def compute(self, *args: Any, **kwargs: Any) -> Any:
        """The stock forward pass's signature and result."""
        raise NotImplementedError

    def decoding_blocks(self, model: Any) -> Any:
        """What decodes a token of `model`, this module with its head, if anything does."""

    def announce(self, block: nn.Module) -> None:
        """`offload` replaces this, to bring the block's matrices. They leave at the next call."""

    def layers_read_ahead(self) -> Iterable[nn.Module]:
        """Those in the blocks that are called before the blocks run, and perhaps once a call."""
        return ()

    def ops_into(self, *readers: object) -> kernels.Operations:
        """The operations for a result that only these layers read, in the form that they take."""
        all_fp8 = all(type(layer) is Fp8Linear for layer in readers)
        return kernels.FP8 if all_fp8 and self.ops is kernels.FUSED else self.ops

    def split_k(self, layer: Any, x: Any) -> Partials:
        """`layer(x)`, for a norm kernel to finish."""
        if not self.autotunes:
            return Partials(layer(x))
        if is_plain_linear(layer):
            return self.ops.split_k_linear(x, layer.weight, layer.bias)
        return layer.split_k(x) if self.ops_into(layer) is kernels.FP8 else Partials(layer(x))

    def unsupported_reason(self) -> str | None:
        """Why this call needs the stock forward pass, if it does."""
        self.watch.refresh()
        if self._checked_version != self.watch.version:
            self._unsupported_in_model = self._inspect()
        return self._unsupported_in_model or unsupported_context()

    def _inspect(self) -> str | None:
        self._checked_version = self.watch.refresh().version
        return self.watch.unsupported_in_users_code or next(
            self.unsupported_reasons(self.module), None
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The compiler's own guards watch the model.
            blocked = self._unsupported_in_model or torch.is_grad_enabled()
            try:
                return (self.inner if blocked else self.compute)(*args, **kwargs)
            except Unsupported:
                return self.inner(*args, **kwargs)
        with self.monitor.turn():
            try:
                if not (unsupported := self.unsupported_reason()):
                    return self.compute(*args, **kwargs)
            except Unsupported as reason:
                unsupported = str(reason)
            return self.run_stock(unsupported, *args, **kwargs)

    def run_stock(self, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        self.monitor.fall_back(reason)
        return self.inner(*args, **kwargs)


def unexpected_types(*pairs: tuple[object, type]) -> Iterator[str]:
    """Among the modules that a fused forward computes itself rather than calls."""
    for found, expected in pairs:
        if type(found) is not expected:
            yield f"found {type(found).__name__} in place of {expected.__name__}"
