"""Comparing a kernel with its reference, once for each set of options.

Each set is another program. One that is built wrongly then counts a fallback, and does no harm.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from optpipe.kernels.dispatch import Kernel

MAX_ERROR = 0.05
"""It looks for a wrong program. Rounding to bfloat16 is a tenth of this."""


def may_read_results(x: Tensor) -> bool:
    """Not under a probe or a capture. An eager run comes between those two."""
    is_capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (is_capturing or torch._C._len_torch_dispatch_stack())


def require_close(ours: Tensor, expected: Tensor, max_error: float = MAX_ERROR) -> None:
    error = torch.dist(ours.float(), expected.float()).nan_to_num(torch.inf)
    if error > max_error * expected.float().norm():
        raise RuntimeError("its first result differs from PyTorch's")


def _by_options(first: Tensor, *rest: Any) -> Hashable:
    options = ((x.dtype, x.shape[-1]) if isinstance(x, Tensor) else x for x in rest)
    return first.shape[2:], *options


def _every_tensor(result: Any, *arguments: Any) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def checked_on_first_use(
    kernel: Kernel,
    program_of: Callable[..., Hashable] = _by_options,
    compared: Callable[..., Sequence[Tensor]] = _every_tensor,
) -> Kernel:
    """`program_of` takes the arguments, and `compared` a result and then the arguments."""
    checked: set[Hashable] = set()

    def launch(first: Tensor, *rest: Any) -> Any:
        result = kernel.launcher(first, *rest)
        kind = first.dtype, first.device, program_of(first, *rest)
        if kind not in checked and may_read_results(first):
            both = (compared(x, first, *rest) for x in (result, kernel.reference(first, *rest)))
            for pair in zip(*both, strict=True):
                require_close(*pair)
            checked.add(kind)
        return result

    twin = copy.copy(kernel)
    twin.launcher = launch
    return twin
