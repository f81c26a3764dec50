"""A fake for CUDA graphs on the CPU, with their pitfalls.

A replay runs no Python from the recorded function. It reads and writes the very memory seen while
recording, and keeps every Python number as it was then.
"""

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from optpipe.kernels.attention import decode_attention
from optpipe.kernels.dispatch import Kernel
from optpipe.transforms.compile.library import Library
from optpipe.transforms.cuda_graphs import cuda


def pin_memory_of(tensors):
    """Aliases that stay put when a parameter's `.data` is replaced."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tensors)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.operations.append((func, *pin_memory_of((args, kwargs or {}, result))))
        return result

    def replay(self):
        with torch.no_grad():
            for func, args, kwargs, recorded in self.operations:
                fresh = func(*args, **kwargs)
                for old, new in zip(tree_leaves(recorded), tree_leaves(fresh), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def record(function, device, pool):
    with Recorder() as recorder:
        outputs = function()
    for tensor in tree_leaves(outputs):
        if isinstance(tensor, torch.Tensor):
            tensor.fill_(torch.nan)  # A real capture computes nothing.
    return recorder.replay, outputs


def install(monkeypatch):
    monkeypatch.setattr(cuda, "why_no_graphs", lambda device: None)
    monkeypatch.setattr(cuda, "new_pool", object)
    monkeypatch.setattr(cuda, "record", record)


def as_one_operation(unseen):
    def run(*args):
        recorder = _get_current_dispatch_mode()
        with _disable_current_modes():
            outputs = unseen(*args)
            if isinstance(recorder, Recorder):
                recorder.operations.append((unseen, *pin_memory_of((args, {}, outputs))))
        return outputs

    return run


def see_libraries(monkeypatch):
    """Record a compiled library's call as one operation: most of its kernels bypass PyTorch."""
    monkeypatch.setattr(Library, "run", as_one_operation(Library.run))


def see_kernels(monkeypatch):
    """Likewise for Triton's interpreter."""
    monkeypatch.setattr(Kernel, "_dispatch", as_one_operation(Kernel._dispatch))
    monkeypatch.setattr(decode_attention, "_launch", as_one_operation(decode_attention._launch))
