"""Launching kernels, and the float64 results that they are held to."""

import torch
from hypothesis import HealthCheck, settings

BOUNDS = {torch.float32: 2e-6, torch.float16: 6e-4, torch.bfloat16: 5e-3}
DTYPES = list(BOUNDS) if torch.cuda.is_available() else [torch.float32, torch.float16]
quick = settings(
    max_examples=8,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def launch(kernel, *args):
    """The Triton side itself: the dispatch could fall back and hide a fault."""
    assert kernel.supports(*args)
    return kernel.launcher(*args)


def random(device, dtype, *shape):
    return torch.randn(shape).to(device, dtype)


def packed_heads(device, dtype, batch, tokens, heads, kv_heads, head_size):
    packed = random(device, dtype, batch, tokens, heads + 2 * kv_heads, head_size)
    return packed.split([heads, kv_heads, kv_heads], dim=2)


def tables_in_halves(device, dtype, batch, tokens, head_size):
    angles = (10 * random(device, torch.float32, batch, tokens, head_size // 2)).repeat(1, 1, 2)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def normed(x, weight=None, bias=None, eps=1e-6, rms=False):
    x = x.double() if rms else x.double() - x.double().mean(-1, True)
    x = x / (x.square().mean(-1, True) + eps).sqrt()
    return x if weight is None else x * weight.double() + bias.double()


def modulated(x, shift, scale, *norm):
    return normed(x, *norm) * (1 + scale.double()[:, None]) + shift.double()[:, None]


def attended(query, key, value):
    scores = torch.einsum("bqhd,bkhd->bhqk", query.double(), key.double()) / query.shape[-1] ** 0.5
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value.double()).flatten(2)
