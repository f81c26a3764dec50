"""fp8 attention for blocks that run their own code, compiled or not.

While one runs, a `TorchFunctionMode` on this thread takes its calls of
`scaled_dot_product_attention`. A tracer gets an operator in their place, which asks `Fp8Attention`
when it runs. So one build serves every block, length and step, whether in fp8 or not.
"""

import math
from contextvars import ContextVar
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from optpipe.kernels.rotary import RotaryOptions
from optpipe.runtime.compat import is_tracing
from optpipe.runtime.journal import Journal
from optpipe.runtime.override import Override, find_override, overrides_of
from optpipe.transforms.quantize.attention import running

_block: ContextVar[nn.Module | None] = ContextVar("attending_block", default=None)
_library = torch.library.Library("optpipe", "FRAGMENT")


def install(block: nn.Module, journal: Journal) -> None:
    if not find_override(block, _Naming):  # A ControlNet may share its denoiser's.
        _Intercepting(block).install(journal)
        _Naming(block).install(journal)


class _Naming(Override):
    """Outside any compiled code, which blocks share, this says whose turn it is."""

    equivalent = True
    stays_outermost = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if running() is None:
            return self.inner(*args, **kwargs)
        token = _block.set(self.module)
        try:
            return self.inner(*args, **kwargs)
        finally:
            _block.reset(token)


class _Intercepting(Override):
    """Next to the block's own code, so that a fused block does not pay for the mode."""

    equivalent = True

    def install(self, journal: Journal) -> None:
        if not (earlier := list(overrides_of(self.module))):
            return super().install(journal)
        self.inner = earlier[-1].inner
        journal.set(earlier[-1], "inner", self)
        journal.set(self, "active", True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not (is_tracing() or running()):
            return self.inner(*args, **kwargs)
        with _AttentionMode():
            return self.inner(*args, **kwargs)


class _AttentionMode(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls = count()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and (qkv := _if_plain(*args, **kwargs)):
            attend: Any = torch.ops.optpipe.block_attention if is_tracing() else _in_fp8
            if (out := attend(*qkv, next(self._calls))) is not None:
                return out.transpose(1, 2)
        return func(*args, **kwargs)


def _if_plain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> list[Tensor] | None:
    """q, k and v as [batch, tokens, heads, head size]. No length is read, since it may vary."""
    if attn_mask is not None or dropout_p or is_causal or enable_gqa:
        return None
    if not query.ndim == key.ndim == value.ndim == 4:
        return None
    if scale is not None and not math.isclose(scale, query.shape[3] ** -0.5):
        return None
    return [x.transpose(1, 2) for x in (query, key, value)]


def _in_fp8(query: Tensor, key: Tensor, value: Tensor, which: int) -> Tensor | None:
    network, block = running(), _block.get()
    if network is None or block is None:
        return None
    out = network.attend(block, which, query, key, value, None, None, RotaryOptions())
    return None if out is None else out.unflatten(2, query.shape[2:])


def _as_stock(query: Tensor, key: Tensor, value: Tensor, which: int) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).contiguous()


def _either(*args: Any) -> Tensor:
    out = _in_fp8(*args)
    return _as_stock(*args) if out is None else out.contiguous()


_library.define("block_attention" + torch.library.infer_schema(_as_stock, mutates_args=()))
_library.impl("block_attention", _either, "CompositeExplicitAutograd")
torch.library.register_fake("optpipe::block_attention", _as_stock, lib=_library)
