from ctypes import c_size_t, c_ubyte, c_uint64, c_void_p

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from optpipe.runtime import cuda, memsets

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("size", [1, 129, memsets.MAX_BYTES, memsets.MAX_BYTES + 1])
def test_a_replaced_memset_keeps_its_bytes_and_its_turn(size):
    data = torch.zeros(size + 2, dtype=torch.uint8, device="cuda")

    def add_set_add():
        data.add_(1)
        where = c_uint64(data.data_ptr() + 1), c_ubyte(7), c_size_t(size)
        memsets._call("cuMemsetD8Async", *where, c_void_p(torch.cuda.current_stream().cuda_stream))
        data.add_(1)

    replay, _ = cuda.record(add_set_add, data.device, cuda.new_pool())
    replay()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        replay()
        assert data.tolist() == [4, *[8] * size, 4]
    names = [event.key for event in profiler.key_averages()]
    assert ("optpipe_fill" in names) == (size <= memsets.MAX_BYTES)
