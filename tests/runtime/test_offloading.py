"""Offloading and casting hooks that are added after `optimize`, and undo beneath them."""

import accelerate
import pytest
import torch
from diffusers.hooks import apply_group_offloading, apply_layerwise_casting

import optpipe
from tests.support import unets
from tests.support.calls import assert_agrees
from tests.support.text_to_image import paint, tiny_flux

INT8 = {"extends": "auto", "rules": [{"quantize": {"format": "int8"}}]}
BLOCKS, LEAVES = {"num_blocks_per_group": 1}, {"offload_type": "leaf_level"}


def in_groups(level, to_disk=False, **options):
    def hook(model, folder):
        path = str(folder) if to_disk else None
        apply_group_offloading(model, model.device, offload_to_disk_path=path, **level, **options)

    return hook


HOOKS = {
    "blocks": in_groups(BLOCKS),
    "leaves": in_groups(LEAVES),
    "blocks to disk": in_groups(BLOCKS, to_disk=True),
    "leaves to disk": in_groups(LEAVES, to_disk=True),
    "streams": in_groups(LEAVES, use_stream=True),
    "layers": lambda model, _: accelerate.cpu_offload(model, model.device),
    "layers to disk": lambda model, folder: accelerate.disk_offload(model, folder, model.device),
    "model": lambda model, _: accelerate.cpu_offload_with_hook(model, model.device),
    "casting": lambda model, _: apply_layerwise_casting(model, torch.float16, torch.float32),
}
KINDS = [pytest.param(kind, marks=[pytest.mark.gpu] * (kind == "streams")) for kind in HOOKS]


def hooked(pipe, kind, folder):
    for name in ("transformer", "unet", "vae"):
        if name in pipe.components:
            HOOKS[kind](pipe.components[name], folder / name)
    return pipe


def layouts(pipe):
    tensors = (*pipe.transformer.named_parameters(), *pipe.vae.named_parameters())
    return [(name, type(each), each.device, each.dtype, each.stride()) for name, each in tensors]


@pytest.mark.parametrize("kind", KINDS)
def test_undo_under_hooks_leaves_a_stock_model_with_those_hooks(device, kind, tmp_path):
    stock, pipe = hooked(tiny_flux().to(device), kind, tmp_path / "stock"), tiny_flux().to(device)
    expected = paint(stock, steps=1)
    with optpipe.optimize(pipe, INT8):
        quantized = paint(pipe, steps=1)
        assert not torch.equal(quantized, expected)
        hooked(pipe, kind, tmp_path)
        assert_agrees(paint(pipe, steps=1), quantized, 1e-2 if kind == "casting" else 2e-4)
    assert layouts(pipe) == layouts(stock)
    for _ in range(2):
        assert torch.equal(paint(pipe, steps=1), expected)


@pytest.mark.parametrize("kind", ["blocks to disk", "leaves to disk"])
@pytest.mark.parametrize("is_hooked_first", [False, True])
def test_a_unet_is_offloaded_to_disk(device, kind, is_hooked_first, tmp_path):
    pipe = unets.tiny_sd().to(device)
    expected = unets.paint(pipe, steps=1)
    if not is_hooked_first:
        optpipe.optimize(pipe, "auto")
        unets.paint(pipe, steps=1)
    hooked(pipe, kind, tmp_path)
    if is_hooked_first:
        optpipe.optimize(pipe, "auto")
    for _ in range(2):
        assert_agrees(unets.paint(pipe, steps=1), expected)


@pytest.mark.parametrize("kind", ["leaves", "layers"])
def test_a_model_whose_hooks_are_removed_after_undo_is_optimized_in_full(kind, tmp_path):
    pipe = tiny_flux()
    with optpipe.optimize(pipe, INT8) as applied:
        report, expected = applied.report, paint(pipe, steps=1)
        HOOKS[kind](pipe.transformer, tmp_path)
    accelerate.hooks.remove_hook_from_module(pipe.transformer, recurse=True)
    for module in pipe.transformer.modules():
        if hasattr(module, "_diffusers_hook"):
            module._diffusers_hook.remove_hook("group_offloading")
    assert optpipe.optimize(pipe, INT8, strict=True).report == report
    assert torch.equal(paint(pipe, steps=1), expected)


def test_undo_under_a_wrapper_of_the_users():
    pipe = tiny_flux()
    expected, layer = paint(pipe, steps=1), pipe.transformer.transformer_blocks[0].ff.net[2]
    with optpipe.optimize(pipe, INT8):
        forward = layer.forward
        layer.forward = lambda x: forward(x)
    assert torch.equal(paint(pipe, steps=1), expected)


def test_offloading_by_leaves_is_seen(tmp_path):
    report = optpipe.optimize(hooked(tiny_flux(), "leaves", tmp_path), INT8).report
    assert "transformer is offloaded" in report["quantize"].note
    assert not any(entry.sites for entry in report)
