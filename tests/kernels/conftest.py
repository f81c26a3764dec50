"""Every kernel test is seeded."""

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def sentinels(monkeypatch):
    """Surrounds each new output with NaN, and checks afterwards that nothing wrote there."""
    margins = []

    def guarded(like, shape, dtype=None):
        buffer = like.new_full((torch.Size(shape).numel() + 512,), torch.nan, dtype=dtype)
        margins.extend([buffer[:256], buffer[-256:]])
        return buffer[256:-256].view(shape)

    def new_empty(like, *shape, dtype=None, device=None):
        if device is not None:  # The interpreter's own use.
            return torch.empty(*shape, dtype=like.dtype, device=device)
        return guarded(like, shape[0] if len(shape) == 1 else shape, dtype)

    def empty_like(like, memory_format):
        return guarded(like, like.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    monkeypatch.setattr(torch, "empty_like", empty_like)
    yield
    assert margins
    assert all(margin.isnan().all() for margin in margins)
