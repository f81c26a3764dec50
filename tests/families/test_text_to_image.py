"""FLUX, SD3 and PixArt, in the ways that people use them, against stock."""

import copy
import functools
from functools import partial

import diffusers
import pytest
import torch
from diffusers.models import attention_processor as processors
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

import optpipe
from optpipe.families.shared.joint import JointTransformer
from optpipe.families.shared.prompted import PromptedTransformer
from optpipe.runtime.override import find_override
from tests.support import text_to_image
from tests.support.calls import assert_agrees, count_calls, distance
from tests.support.models import randomize
from tests.support.text_to_image import paint, prompt_for, tiny_flux, tiny_pixart, tiny_sd3

FAMILIES = {"flux": tiny_flux, "sd3": tiny_sd3, "pixart": tiny_pixart}
VARIANTS = {
    "schnell": partial(tiny_flux, guidance_embeds=False),
    "sd3.5": partial(tiny_sd3, qk_norm="rms_norm", dual_attention_layers=(0, 1)),
    "pixart alpha": partial(
        tiny_pixart,
        pipeline_class=diffusers.PixArtAlphaPipeline,
        sample_size=128,
        use_additional_conditions=True,
    ),
}
each_family = pytest.mark.parametrize("build", FAMILIES.values(), ids=FAMILIES)
joint_families = pytest.mark.parametrize("build", [tiny_flux, tiny_sd3], ids=["flux", "sd3"])


def check(pipe, call=paint, fallback=None):
    expected = call(copy.deepcopy(pipe))
    applied = optpipe.optimize(pipe, "auto", strict=fallback is None)
    assert applied.report["fuse_kernels"].sites[0].startswith(("transformer", "vae"))
    for _ in range(2):
        assert_agrees(call(pipe), expected)
    assert fallback is None or any(fallback in reason for reason in applied.stats.reasons)
    return applied


def fused_class(pipe):
    return type(find_override(pipe.transformer, PromptedTransformer))


@each_family
def test_calls_of_every_kind_in_turn(device, build):
    pipe = build().to(device)
    calls = [
        {},
        {"seed": 1, "guidance_scale": 2.0, "steps": 2},
        {"guidance_scale": 1.0},
        {"batch": 2, "steps": 2},
        {"num_images_per_prompt": 2, "steps": 2, "guidance_scale": 1.0},
        {"height": 24, "width": 8},
        {},
    ]
    expected = [paint(pipe, **call) for call in calls]
    applied = optpipe.optimize(pipe, "auto", strict=True)
    actual, captures = [], []
    for call in calls:
        actual.append(paint(pipe, **call))
        captures.append(applied.stats.captures)
    for ours, stock in zip(actual, expected, strict=True):
        assert_agrees(ours, stock)
    assert captures[0] == captures[1] == 2  # The denoiser and the decoder.
    assert captures[-1] == captures[-2]
    assert torch.equal(actual[0], actual[-1])


@pytest.mark.parametrize("build", VARIANTS.values(), ids=VARIANTS)
def test_other_members_of_the_families(device, build):
    check(build().to(device))


@each_family
def test_what_is_constant_is_computed_once_a_call(device, monkeypatch, build):
    pipe = build().to(device)
    optpipe.optimize(pipe, {"rules": ["hoist_conditioning"]}, strict=True)
    calls = [count_calls(monkeypatch, fused_class(pipe), name) for name in ("encode", "modulate")]
    for count in (1, 2):
        paint(pipe, steps=4)
        assert list(map(len, calls)) == [count, count]


def test_a_long_schedule_is_hoisted_in_pieces(device, monkeypatch):
    monkeypatch.setattr("optpipe.families.shared.prompted.HOISTED_ROWS", 4)
    check(tiny_sd3().to(device), partial(paint, steps=5))


def test_a_scheduler_that_repeats_timesteps(device):
    pipe = tiny_sd3().to(device)
    pipe.scheduler = diffusers.FlowMatchHeunDiscreteScheduler()
    check(pipe)


def test_cfg_calls_the_denoiser_twice(device):
    pipe = tiny_flux().to(device)
    assert distance(paint(pipe, true_cfg_scale=3.0), paint(pipe)) > 0.05
    assert check(pipe, partial(paint, true_cfg_scale=3.0)).stats.captures == 2


def test_guidance_that_skips_layers(device):
    skipping = {"skip_guidance_layers": [0, 2], "skip_layer_guidance_stop": 1.0}
    check(tiny_sd3().to(device), partial(paint, **skipping))


@pytest.mark.parametrize(
    "build, name",
    [
        (tiny_flux, "FluxImg2ImgPipeline"),
        (tiny_flux, "FluxInpaintPipeline"),
        (tiny_sd3, "StableDiffusion3Img2ImgPipeline"),
        (tiny_sd3, "StableDiffusion3InpaintPipeline"),
    ],
)
def test_starting_from_an_image(device, build, name):
    image = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    arguments = {"image": image, "strength": 0.6, "steps": 5}
    arguments |= {"mask_image": image[:, :1].round()} if "Inpaint" in name else {}
    pipe = build(pipeline_class=getattr(diffusers, name)).to(device)
    assert check(pipe, partial(paint, **arguments)).stats.captures == 2


@each_family
def test_a_callback_may_change_the_prompt_and_the_weights(device, build):
    def call(pipe):
        model, seen = pipe.transformer, []
        weights = copy.deepcopy(model.state_dict())

        def change_weights(*_):
            seen.append(True)
            for parameter in model.parameters():
                parameter.data *= 0.9

        def change_both(pipe, step, timestep, tensors):
            change_weights()
            tensors["prompt_embeds"].data *= -1
            return {}

        callback = {"callback_on_step_end": change_both}
        callback["callback_on_step_end_tensor_inputs"] = ["prompt_embeds"]
        images = paint(pipe, **{"callback": change_weights} if build is tiny_pixart else callback)
        model.load_state_dict(weights)
        assert len(seen) == 3
        return images

    check(build().to(device), call)


def test_flux_with_a_controlnet(device):
    pipe = text_to_image.with_controlnet(tiny_flux()).to(device)
    image = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    check(pipe, partial(paint, control_image=image, control_guidance_end=0.7))


def test_sd3_with_a_controlnet(device):
    pipe = tiny_sd3()
    controlnet = randomize(diffusers.SD3ControlNetModel(**text_to_image.SD3 | {"num_layers": 2}))
    pipe = diffusers.StableDiffusion3ControlNetPipeline(**pipe.components, controlnet=controlnet)
    image = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))

    def call(pipe):
        torch.manual_seed(0)  # It samples the image's latents from the global generator.
        return paint(pipe, control_image=image)

    check(pipe.to(device), call)


def test_flux_with_an_ip_adapter_loaded_after_optimizing(device):
    def call(pipe, scale):
        pipe.set_ip_adapter_scale(scale)
        embeds = [torch.ones(1, 1, 8, device=device)]
        return paint(pipe, ip_adapter_image_embeds=embeds, negative_ip_adapter_image_embeds=embeds)

    generator, wide = torch.Generator().manual_seed(0), text_to_image.TEXT_WIDTH
    draw = partial(torch.randn, generator=generator)
    projection = {"proj.weight": draw(4 * wide, 8), "proj.bias": draw(4 * wide)}
    projection |= {"norm.weight": draw(wide), "norm.bias": draw(wide)}
    adapter = {
        f"{block}.to_{part}_ip.{name}": draw(shape) / 4
        for block in range(2)
        for part in "kv"
        for name, shape in [("weight", (32, wide)), ("bias", (32,))]
    }
    stock, pipe = tiny_flux().to(device), tiny_flux().to(device)
    applied = optpipe.optimize(pipe, "auto")
    paint(pipe)
    for each in (stock, pipe):
        state = {"image_proj": projection, "ip_adapter": adapter}
        each.transformer._load_ip_adapter_weights(copy.deepcopy([state]))
        each.transformer.to(device).eval()
    assert distance(call(stock, 1.0), call(stock, 0.2)) > 0.01
    for scale in (1.0, 0.2):
        assert_agrees(call(pipe, scale), call(stock, scale))
    assert "FluxIPAdapterAttnProcessor" in next(iter(applied.stats.reasons))


@pytest.mark.parametrize(
    "build, base",
    [
        (tiny_flux, FluxAttnProcessor),
        (tiny_sd3, processors.JointAttnProcessor2_0),
        (tiny_pixart, processors.AttnProcessor2_0),
    ],
)
def test_a_custom_processor_set_after_optimizing_runs(device, build, base):
    class Doubling(base):
        def __call__(self, attn, hidden_states, encoder_hidden_states=None, *args, **kwargs):
            return super().__call__(attn, 2 * hidden_states, encoder_hidden_states, *args, **kwargs)

    stock, pipe = build().to(device), build().to(device)
    applied = optpipe.optimize(pipe, "auto")
    before = paint(pipe)
    for each in (stock, pipe):
        each.transformer.set_attn_processor(Doubling())
    assert_agrees(paint(pipe), paint(stock))
    assert distance(paint(pipe), before) > 0.01
    assert "custom processor Doubling" in next(iter(applied.stats.reasons))


@each_family
@pytest.mark.parametrize("offload_first", [True, False])
def test_offloading(device, build, offload_first):
    pipe = build().to(device)
    expected, target = paint(pipe), torch.device(device)
    if offload_first:
        pipe.transformer.enable_group_offload(target, offload_type="leaf_level")
    applied = optpipe.optimize(pipe, "auto")
    if not offload_first:
        paint(pipe)
        pipe.transformer.enable_group_offload(target, offload_type="leaf_level")
    for _ in range(3):
        assert_agrees(paint(pipe), expected)
    assert pipe._execution_device.type == device
    assert "transformer" not in applied.report["simplify_blocks"].sites or applied.stats.fallbacks


def test_the_denoiser_can_be_called_alone_with_any_timesteps(device):
    pipe = tiny_pixart().to(device)
    prompt, latents = prompt_for(pipe, batch=2), torch.randn(2, 4, 8, 6, device=device)
    timestep = torch.tensor([3.5, 700], device=device)
    denoise = torch.no_grad()(partial(pipe.transformer, latents, prompt["prompt_embeds"], timestep))
    masks = {"encoder_attention_mask": prompt["prompt_attention_mask"]}
    image_mask = {"attention_mask": torch.arange(24, device=device).view(2, 12) % 3 > 0}
    expected = [denoise(**options).sample for options in ({}, masks, image_mask)]
    applied = optpipe.optimize(pipe, "auto")
    assert_agrees(denoise().sample, expected[0])
    assert_agrees(denoise(**masks).sample, expected[1])
    assert not applied.stats.fallbacks
    assert_agrees(denoise(**image_mask).sample, expected[2])
    assert "attention_mask" in next(iter(applied.stats.reasons))


def test_flux_follows_the_attention_backend(device, monkeypatch):
    pipe = tiny_flux().to(device)
    expected = paint(pipe)
    optpipe.optimize(pipe, "auto", strict=True)
    paint(pipe)
    calls = count_calls(monkeypatch, diffusers.models.attention_dispatch, "dispatch_attention_fn")
    with diffusers.attention_backend("_native_math"):
        assert_agrees(paint(pipe), expected)
    assert calls


@each_family
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_16_bits_the_kernels_are_as_near_to_float32_as_stock(triton_device, build, dtype):
    if dtype is torch.bfloat16 and triton_device == "cpu":
        pytest.skip("the interpreter does not round to bfloat16 as a GPU does")
    pipe, arguments = build(), []
    hook = pipe.transformer.register_forward_pre_hook(
        lambda _, *given: arguments.extend(given), with_kwargs=True
    )
    paint(pipe.to(triton_device), steps=1, height=8, width=8)
    hook.remove()

    @torch.no_grad()
    def denoise(dtype):
        def cast(tensor):
            return tensor.to(dtype) if tensor.is_floating_point() and tensor.ndim > 1 else tensor

        args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, cast, arguments)
        return pipe.transformer.to(dtype)(*args, **kwargs)[0]

    exact, stock = denoise(torch.float32), denoise(dtype)
    optpipe.optimize(pipe, {"rules": ["concat_qkv", "fuse_kernels"]}, strict=True)
    assert distance(denoise(dtype), exact) < 1.5 * distance(stock, exact)


def test_flux_clips_float16_as_stock_does(device):
    pipe = tiny_flux().to(device, torch.float16)
    pipe.transformer.transformer_blocks[0].ff_context.net[2].bias.data[0] = 60000
    pipe.transformer.transformer_blocks[0].norm1_context.linear.bias.data[5 * 32] = 4
    expected = paint(pipe)
    optpipe.optimize(pipe, "auto", strict=True)
    assert_agrees(paint(pipe), expected, 0.02)


@joint_families
def test_the_comparison_notices_swapped_shift_and_scale(device, monkeypatch, build):
    pipe, right = build().to(device), JointTransformer._norm
    expected = paint(pipe)
    monkeypatch.setattr(JointTransformer, "_norm", lambda *a: right(*a[:3], a[4], a[3], *a[5:]))
    optpipe.optimize(pipe, "auto")
    assert distance(paint(pipe), expected) > 0.05


def test_an_offloaded_part_still_decides_where_the_pipeline_runs(device):
    pipe = tiny_flux().to(device)
    optpipe.optimize(pipe, "auto")
    assert pipe._execution_device.type == device
    elsewhere = torch.device("cpu", 1)
    diffusers.hooks.apply_group_offloading(pipe.vae.decoder, elsewhere, offload_type="leaf_level")
    assert pipe._execution_device == elsewhere


@pytest.mark.parametrize("name", ["FluxTransformer2DModel", "FluxAttnProcessor"])
def test_code_patched_into_a_class_runs(device, monkeypatch, name):
    stock, pipe = tiny_flux().to(device), tiny_flux().to(device)
    applied = optpipe.optimize(pipe, "auto")
    before = paint(pipe)
    kind = getattr(diffusers.models.transformers.transformer_flux, name)
    method = "forward" if "Model" in name else "__call__"
    original = getattr(kind, method)

    @functools.wraps(original)
    def halved(*args, **kwargs):
        return torch.utils._pytree.tree_map(lambda x: x / 2, original(*args, **kwargs))

    monkeypatch.setattr(kind, method, halved)
    assert distance(paint(stock), before) > 0.01
    assert_agrees(paint(pipe), paint(stock))
    assert f"{name}.{method} was replaced" in applied.stats.reasons
