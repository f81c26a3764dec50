"""Arrays that stay in files. The safetensors library is the oracle for their format."""

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from optpipe.runs import spool

DTYPES = st.sampled_from([np.float32, np.float16, np.int16, np.int64])
ARRAYS = st.dictionaries(st.text(max_size=3), arrays(DTYPES, array_shapes(min_side=0)), max_size=3)


def contents(named):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in named.items()}


@settings(max_examples=50, derandomize=True, deadline=None)
@given(ARRAYS)
def test_its_files_are_the_librarys(tmp_path_factory, named):
    path = tmp_path_factory.mktemp("spool") / "a.safetensors"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spool, "MAX_IN_MEMORY", 0)
        patch.setattr(spool, "_PIECE", 3)
        spool.save(path, {name: np.asfortranarray(a) for name, a in named.items()}, {"a": "b"})
        assert contents(safetensors.numpy.load_file(path)) == contents(named)
        path.write_bytes(safetensors.numpy.save(named))
        assert contents(spool.load(path)) == contents(named)


def test_a_large_file_that_is_cut_short_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_IN_MEMORY", 0)
    (tmp_path / "a").write_bytes(safetensors.numpy.save({"a": np.ones(9)})[:-8])
    with pytest.raises(safetensors.SafetensorError):
        spool.load(tmp_path / "a")
