"""Calling pipelines repeatably, and comparing what they return."""

import torch

FP8_BOUND = 0.08
"""On the tiny models. A matmul in e4m3 is about 0.035 from the exact one."""


def generate(pipe, labels=(3,), steps=3, guidance=4.0, seed=0):
    torch.manual_seed(seed)  # DiTPipeline gives its generator only to the first noise.
    return pipe(
        class_labels=list(labels),
        guidance_scale=guidance,
        generator=torch.Generator().manual_seed(seed),
        num_inference_steps=steps,
        output_type="pt",
    ).images


def denoise(transformer, timestep=(981, 20), size=8, device=None, **options):
    weight = next(transformer.parameters()).new_empty(0, device=device)
    latents = torch.randn(2, 4, size, size, generator=torch.Generator().manual_seed(1)).to(weight)
    timestep, labels = (torch.tensor(v, device=weight.device) for v in (timestep, [3, 1000]))
    with torch.no_grad():
        return transformer(latents, timestep=timestep, class_labels=labels, **options)[0]


def distance(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_agrees(actual, expected, bound=2e-4):
    """Equal but for float32 rounding. NaN never agrees."""
    assert actual.dtype == expected.dtype
    assert distance(actual, expected) < bound


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    if isinstance(owner, type):
        monkeypatch.setattr(owner, name, counted)
    else:  # `setattr` would leave the class's method behind, on the instance.
        monkeypatch.setitem(vars(owner), name, counted)
    return calls


def structure_of(pipe):
    """Everything about a pipeline that a rule might leave behind, apart from weights' values."""
    models = torch.nn.ModuleList([pipe.transformer, pipe.vae])
    return (
        type(pipe),
        sorted(vars(pipe)),
        [(path, type(module), sorted(vars(module))) for path, module in models.named_modules()],
        [(id(p), p.stride(), p.untyped_storage().nbytes()) for p in models.parameters()],
    )
