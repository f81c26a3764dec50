"""A fake for CUDA graphs on the CPU, with their pitfalls.

A replay runs no Python from the recorded function. It reads and writes the very memory seen while
recording, and keeps every Python number as it was then.
"""

import ctypes
from contextvars import copy_context
from functools import partial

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

_READS = {"item", "tolist", "cpu", "nonzero", "unique", "equal"}
_READS |= {"__bool__", "__int__", "__float__", "__index__"}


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
            tensor.fill_(
                torch.nan if tensor.is_floating_point() else -1
            )  # A real capture computes nothing.
    return recorder.replay, outputs


def install(monkeypatch):
    monkeypatch.setattr(cuda, "why_no_graphs", lambda device: None)
    monkeypatch.setattr(cuda, "new_pool", object)
    monkeypatch.setattr(cuda, "record", record)


class _NoHostReads(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        is_copy = name in ("tensor", "as_tensor") and "device" in kwargs
        finds_places = name == "where" and len(args) == 1
        if name in _READS or finds_places or (is_copy and not torch.is_tensor(args[0])):
            raise RuntimeError(f"{name} is not permitted when a stream is capturing")
        return func(*args, **kwargs)


def refuse_host_reads(monkeypatch):
    """For a function that has all its tensors on the device. On a CPU, no probe can tell."""

    def record_strictly(function, device, pool):
        return record(partial(_strictly, function), device, pool)

    monkeypatch.setattr(cuda, "record", record_strictly)


def _strictly(function):
    with _NoHostReads():
        return function()


def as_one_operation(unseen):
    def run(*args):
        recorder = _get_current_dispatch_mode()
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            outputs = unseen(*args)
            if isinstance(recorder, Recorder):
                as_now = partial(copy_context().run, unseen)  # Its choices are baked in too.
                recorder.operations.append((as_now, *pin_memory_of((args, {}, outputs))))
        return outputs

    return run


def see_libraries(monkeypatch):
    """Record a compiled library's call as one operation: most of its kernels bypass PyTorch."""
    monkeypatch.setattr(Library, "run", as_one_operation(Library.run))


def see_kernels(monkeypatch):
    """Likewise for Triton's interpreter."""
    monkeypatch.setattr(Kernel, "_dispatch", as_one_operation(Kernel._dispatch))
    monkeypatch.setattr(decode_attention, "_launch", as_one_operation(decode_attention._launch))


def attend_by_places(monkeypatch):
    """A quick fake of the decoding kernel. Like it, this finds the cache by `places` alone."""

    def launch(query, key, value, cos, sin, cache, places, *settings):
        heads, head_size = cache.shape[2], cache.shape[4]
        out = query.new_zeros(len(query), 1, query.shape[2] * head_size)
        for row, (address, slots, length) in enumerate(places.tolist()):
            if length:
                size = ((2 * heads - 1) * slots + length) * head_size * cache.itemsize
                memory = (ctypes.c_char * size).from_address(address)
                strides = 0, heads * slots * head_size, slots * head_size, head_size, 1
                found = torch.frombuffer(memory, dtype=cache.dtype)
                found = found.as_strided((1, 2, heads, length, head_size), strides)
                given = query, key, value, cos, sin
                own = (x if x is None or len(x) == 1 else x[row, None] for x in given)
                out[row] = decode_attention.reference(*own, found, places[row, None], *settings)
        return out

    monkeypatch.setattr(decode_attention, "why_no_triton", lambda device: None)
    monkeypatch.setattr(decode_attention, "_launch", as_one_operation(launch))
