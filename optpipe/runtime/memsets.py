"""Replacing a CUDA graph's small memsets with a kernel.

cuBLAS zeroes a counter before each large product. In a graph, a kernel follows another at once,
but an H100 idles for about 4 microseconds around a memset.
"""

import ctypes
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch

MAX_BYTES = 2**16
_THREADS = 128
_MEMSET_NODE = 2
_FILL = b"""
.version 6.3
.target sm_75
.address_size 64
.visible .entry optpipe_fill(.param .u64 start, .param .u32 size, .param .u32 value) {
    .reg .u32 %index, %block, %threads, %size, %value;
    .reg .u64 %start, %offset;
    .reg .pred %inside;
    ld.param.u64 %start, [start];
    ld.param.u32 %size, [size];
    ld.param.u32 %value, [value];
    mov.u32 %index, %tid.x;
    mov.u32 %block, %ctaid.x;
    mov.u32 %threads, %ntid.x;
    mad.lo.u32 %index, %block, %threads, %index;
    setp.lt.u32 %inside, %index, %size;
    cvt.u64.u32 %offset, %index;
    add.u64 %start, %start, %offset;
    @%inside st.u8 [%start], %value;
    ret;
}
"""


class _Memset(ctypes.Structure):
    _fields_ = (
        ("start", c_uint64),
        ("pitch", c_size_t),
        ("value", c_uint),
        ("item_size", c_uint),
        ("width", c_size_t),
        ("height", c_size_t),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", ctypes.POINTER(c_void_p)),
        ("extra", c_void_p),
    )


def replace_with_kernels(graph: torch.cuda.CUDAGraph) -> None:
    """Call it between the capture and `instantiate`, with the graph's device current."""
    if (fill := _fill_kernel(torch.cuda.current_device())) is None:
        return
    handle, kind, memset = c_void_p(graph.raw_cuda_graph()), c_uint(), _Memset()
    for node in _nodes("cuGraphGetNodes", handle):
        _call("cuGraphNodeGetType", node, byref(kind))
        if kind.value != _MEMSET_NODE:
            continue
        _call("cuGraphMemsetNodeGetParams", node, byref(memset))
        size = memset.width * memset.item_size
        is_one_byte_repeated = memset.item_size == 1 or memset.value == 0
        if memset.height == 1 and 0 < size <= MAX_BYTES and is_one_byte_repeated:
            values = c_uint64(memset.start), c_uint(size), c_uint(memset.value)
            arguments = (c_void_p * 3)(*map(ctypes.addressof, values))
            grid = -(-size // _THREADS), 1, 1
            _replace(handle, node, _Launch(fill, grid, (_THREADS, 1, 1), 0, arguments))


def _replace(graph: c_void_p, old: c_void_p, launch: _Launch) -> None:
    before, new = _nodes("cuGraphNodeGetDependencies", old), c_void_p()
    edges = (c_void_p * len(before))(*before), c_size_t(len(before))
    _call("cuGraphAddKernelNode", byref(new), graph, *edges, byref(launch))
    for after in _nodes("cuGraphNodeGetDependentNodes", old):
        _call("cuGraphAddDependencies", graph, byref(new), byref(after), c_size_t(1))
    _call("cuGraphDestroyNode", old)


def _nodes(query: str, subject: c_void_p) -> list[c_void_p]:
    count = c_size_t()
    _call(query, subject, None, byref(count))
    nodes = (c_void_p * count.value)()
    if count.value:
        _call(query, subject, nodes, byref(count))
    return list(map(c_void_p, nodes))


@cache
def _fill_kernel(device: int) -> c_void_p | None:
    """None where NVIDIA's driver is not found, or the card is too old."""
    module, kernel = c_void_p(), c_void_p()
    try:
        _call("cuModuleLoadData", byref(module), _FILL)
        _call("cuModuleGetFunction", byref(kernel), module, b"optpipe_fill")
    except (OSError, RuntimeError):
        return None
    return kernel


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_driver(), name)(*args):
        raise RuntimeError(f"{name} returned CUDA error {status}")
