"""UNet pipelines under the auto profile, against stock, in the ways that people use them."""

import copy
from collections import Counter

import accelerate
import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.pipelines.ledits_pp.pipeline_leditspp_stable_diffusion import (
    LEDITSCrossAttnProcessor,
)

import optpipe
from optpipe.families.unet import parts as unet_parts
from optpipe.kernels.dispatch import Kernel
from tests.support import fake_graphs
from tests.support.calls import FP8_BOUND, assert_agrees, distance
from tests.support.models import randomize
from tests.support.unets import (
    PROMPT_WIDTH,
    embeddings,
    noise,
    paint,
    tiny_ddpm,
    tiny_sd,
    tiny_sdxl,
)

EAGER = {"rules": ["concat_qkv", {"hoist_conditioning": {"optional": True}}, "fuse_kernels"]}
SMALLEST = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
SMALLEST |= {"block_out_channels": (16,), "norm_num_groups": 1, "layers_per_block": 0}
SMALLEST |= {"transformer_layers_per_block": 1}
each_family = pytest.mark.parametrize("build", [tiny_ddpm, tiny_sd, tiny_sdxl])


def pair(build, device, profile="auto", strict=True, **config):
    """A stock pipeline, an optimized one like it, and the handle."""
    stock = build(**config).to(device)
    pipe = copy.deepcopy(stock)
    return stock, pipe, optpipe.optimize(pipe, profile, strict=strict)


def check(pipe, stock, **arguments):
    arguments = {"steps": 2} | arguments
    expected = paint(stock, **arguments)
    assert_agrees(paint(pipe, **arguments), expected)
    return expected


def denoise(pipe, timestep=500, size=(8, 8), **arguments):
    config = pipe.unet.config
    prompt = [noise(pipe, 1, 2, 5, PROMPT_WIDTH)] if "cross_attention_dim" in config else []
    with torch.no_grad():
        latents = noise(pipe, 0, 2, config.in_channels, *size)
        return pipe.unet(latents, timestep, *prompt, **arguments).sample


@each_family
def test_inputs_a_b_a_replay_one_graph_and_undo_restores_stock(device, build):
    stock, pipe, applied = pair(build, device)
    expected = check(pipe, stock)
    assert distance(check(pipe, stock, prompt=1, seed=1, steps=3), expected) > 0.05
    assert_agrees(paint(pipe, steps=2), expected)
    assert applied.stats.captures == 1 + hasattr(pipe, "vae")
    for rule in ("concat_qkv", "simplify_blocks", "fuse_kernels"):
        assert applied.report[rule].status == "applied"
    assert bool(applied.report["hoist_conditioning"].sites) == (build is not tiny_ddpm)

    applied.undo()
    assert not any("forward" in vars(module) for module in pipe.unet.modules())
    for ours, theirs in zip(pipe.unet.parameters(), stock.unet.parameters(), strict=True):
        assert torch.equal(ours, theirs)
        assert ours.is_contiguous()
    assert torch.equal(paint(pipe, steps=2), expected)


@each_family
def test_every_norm_reaches_a_kernel_that_can_read_its_layout(device, monkeypatch, build):
    _, pipe, _ = pair(build, device, EAGER)
    calls, dispatch = Counter(), Kernel._dispatch

    def counted(kernel, *args):
        calls[kernel.name] += kernel.supports(*args)
        return dispatch(kernel, *args)

    def copies_nothing(x):
        assert x.is_contiguous(memory_format=torch.channels_last)
        return x

    monkeypatch.setattr(Kernel, "_dispatch", counted)
    monkeypatch.setattr(unet_parts, "channels_last", copies_nothing)
    paint(pipe, steps=1, output_type="latent" if hasattr(pipe, "vae") else "np")
    kinds = Counter(type(module).__name__ for module in pipe.unet.modules())
    assert calls["group_norm_silu"] == 2 * calls["bias_residual"] == 2 * kinds["ResnetBlock2D"]
    assert calls["group_norm_silu"] + calls["group_norm"] == kinds["GroupNorm"]
    assert calls["add_norm"] == kinds["LayerNorm"] - kinds["Transformer2DModel"]
    assert calls["geglu"] == kinds["GEGLU"]


def test_triton_kernels_inside_a_graph(triton_device, monkeypatch):
    if triton_device == "cpu":
        fake_graphs.see_kernels(monkeypatch)
    stock, pipe, _ = pair(tiny_sd, triton_device, **SMALLEST)
    assert_agrees(denoise(pipe, size=(1, 2)), denoise(stock, size=(1, 2)))


def test_keys_and_values_are_computed_once_a_call(device, monkeypatch):
    _, pipe, applied = pair(tiny_sdxl, device, EAGER)
    projected, project = Counter(), unet_parts.project_keys_values

    def counted(attention, source):
        projected[attention] += 1
        return project(attention, source)

    monkeypatch.setattr(unet_parts, "project_keys_values", counted)
    readers = [module for path, module in pipe.unet.named_modules() if path.endswith("attn2")]
    arguments = embeddings(pipe) | {"guidance_scale": 1, "output_type": "latent"}
    for calls in (1, 2):
        paint(pipe, steps=3, **arguments)
        assert projected == dict.fromkeys(readers, calls)
    assert "keys and values once" in applied.report["hoist_conditioning"].note


def test_several_images_odd_sizes_and_no_guidance(device):
    stock, pipe, applied = pair(tiny_sd, device)
    check(pipe, stock, num_images_per_prompt=3, guidance_scale=1)
    check(pipe, stock, latents=noise(pipe, 2, 1, 4, 5, 7))
    assert applied.stats.captures == 4


@pytest.mark.parametrize(
    ("build", "pipeline_class", "in_channels"),
    [
        (tiny_sdxl, diffusers.StableDiffusionXLImg2ImgPipeline, 4),
        (tiny_sd, diffusers.StableDiffusionInpaintPipeline, 9),
    ],
)
def test_starting_from_an_image(device, build, pipeline_class, in_channels):
    stock, pipe, _ = pair(build, device, pipeline_class=pipeline_class, in_channels=in_channels)
    image = noise(pipe, 3, 1, 3, 16, 16).sigmoid()
    mask = {"mask_image": image[:, :1].round()} if in_channels == 9 else {}
    check(pipe, stock, image=image, strength=0.5, steps=4, **mask)


def test_a_callback_may_change_the_prompt_and_the_weights(device):
    def interfere(pipe, step, timestep, tensors):
        tensors["prompt_embeds"].data.mul_(-1)
        pipe.unet.mid_block.attentions[0].transformer_blocks[0].attn2.to_v.weight.data.mul_(2)
        return tensors

    stock, pipe, applied = pair(tiny_sd, device, **SMALLEST)
    callback = {"callback_on_step_end": interfere}
    check(pipe, stock, **callback, callback_on_step_end_tensor_inputs=["prompt_embeds"])
    assert "at each step" in applied.report["hoist_conditioning"].note
    assert applied.stats.captures == 2


def test_controlnet_and_freeu(device):
    controlnet = diffusers.ControlNetModel.from_unet(
        tiny_sd().unet, conditioning_embedding_out_channels=(4, 8)
    )
    parts = {"controlnet": randomize(controlnet, 1)}
    kind = diffusers.StableDiffusionControlNetPipeline
    stock, pipe, applied = pair(tiny_sd, device, pipeline_class=kind, parts=parts)
    image = noise(pipe, 3, 1, 3, 16, 16).sigmoid()
    first = check(pipe, stock, image=image)
    assert distance(check(pipe, stock, image=1 - image), first) > 0.01
    assert applied.stats.captures == 3  # The UNet, the ControlNet and the decoder.
    for each in (stock, pipe):
        each.enable_freeu(s1=0.9, s2=0.2, b1=1.5, b2=1.6)
    assert distance(check(pipe, stock, image=image), first) > 0.01


def test_an_ip_adapter_loaded_later(device):
    stock, pipe, applied = pair(tiny_sd, device)
    plain = check(pipe, stock)
    projection = {"proj.weight": noise(pipe, 1, 4 * PROMPT_WIDTH, 8)}
    for seed, name in enumerate(("norm.weight", "norm.bias", "proj.bias")):
        projection[name] = noise(pipe, seed, PROMPT_WIDTH * (4 if name == "proj.bias" else 1))
    names = [name.removesuffix(".processor") for name in pipe.unet.attn_processors]
    layers = {
        f"{place}.{layer}.weight": noise(pipe, place + seed, attention.inner_dim, PROMPT_WIDTH) / 7
        for place, attention in enumerate(map(pipe.unet.get_submodule, names))
        for seed, layer in enumerate(("to_k_ip", "to_v_ip"))
        if attention.is_cross_attention
    }
    for each in (stock, pipe):
        each.unet._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": layers}])
    images = [plain]
    for scale in (1.0, 0.3):
        for each in (stock, pipe):
            each.set_ip_adapter_scale(scale)
        images.append(check(pipe, stock, ip_adapter_image_embeds=[noise(pipe, 4, 2, 1, 8)]))
        assert distance(*images[-2:]) > 0.01
    assert "step by step" in applied.report["cuda_graph"].note


def test_a_custom_processor_is_really_called(device):
    class Halving(AttnProcessor2_0):
        def __call__(self, attention, x, encoder_hidden_states=None, attention_mask=None):
            return super().__call__(attention, x, encoder_hidden_states, attention_mask) / 2

    stock, pipe, applied = pair(tiny_sd, device, strict=False, **SMALLEST)
    for each in (stock, pipe):
        each.unet.set_attn_processor(Halving())
    check(pipe, stock)
    assert any("custom processor Halving" in reason for reason in applied.stats.reasons)
    assert denoise(pipe).is_contiguous()


def test_a_pipelines_own_processor_collects_every_attention_map(device):
    def maps_of(pipe):
        maps = []
        store = LEDITSCrossAttnProcessor(lambda found, **_: maps.append(found.clone()), "", 0, 0)
        pipe.unet.set_attn_processor(store)
        for timestep in (900, 500, 100):
            denoise(pipe, timestep)
        return maps

    stock, pipe, _ = pair(tiny_sd, device, strict=False, **SMALLEST)
    expected = maps_of(stock)
    assert len(expected) == 6
    for ours, theirs in zip(maps_of(pipe), expected, strict=True):
        assert_agrees(ours, theirs)


def offload_models(pipe, device):
    pipe.enable_model_cpu_offload(device=device)


def offload_layers(pipe, device):
    for model in (pipe.unet, pipe.vae):
        accelerate.cpu_offload(model, torch.device(device))


@pytest.mark.parametrize("offload", [offload_models, offload_layers])
@pytest.mark.parametrize("offload_first", [False, True])
def test_offloading(device, offload, offload_first):
    stock, pipe = (tiny_sd(**SMALLEST).to(device) for _ in range(2))
    if offload_first:
        offload(pipe, device)
    applied = optpipe.optimize(pipe, "auto")
    if not offload_first:
        offload(pipe, device)
    for prompt in (0, 1):
        check(pipe, stock, steps=1, **embeddings(stock, prompt))
    assert "unet is offloaded" in str(applied.report) + str(applied.stats.reasons)


@pytest.mark.parametrize("build", [tiny_ddpm, tiny_sd])
def test_the_denoiser_on_its_own_with_any_timestep(device, build):
    stock, pipe, applied = pair(build, device, **SMALLEST if build is tiny_sd else {})
    for timestep in (900, 20, torch.tensor(7), 500.5, 3.25):
        actual, expected = denoise(pipe, timestep), denoise(stock, timestep)
        assert_agrees(actual, expected)
        assert actual.stride() == expected.stride()
    assert applied.stats.captures == (1 if build is tiny_ddpm else 2)  # Whole, and fractional.


def test_masks_labels_and_adapter_residuals(device):
    stock, pipe, _ = pair(tiny_sd, device, num_class_embeds=3)

    def arguments():
        residuals = [noise(pipe, 2, 2, 16, 8, 8), noise(pipe, 3, 2, 32, 4, 4)]
        return {
            "encoder_attention_mask": torch.tensor([[1, 1, 0, 0, 0], [1] * 5], device=device),
            "class_labels": torch.tensor([2, 0], device=device),
            "down_intrablock_additional_residuals": residuals,
        }

    assert_agrees(denoise(pipe, **arguments()), denoise(stock, **arguments()))


@pytest.mark.parametrize(
    ("build", "config"),
    [
        (tiny_ddpm, {"resnet_time_scale_shift": "scale_shift", "mid_block_scale_factor": 2}),
        (tiny_ddpm, {"downsample_type": "resnet", "upsample_type": "resnet", "in_channels": 1}),
        (tiny_ddpm, {"act_fn": "mish"}),
        (
            tiny_ddpm,
            {
                "down_block_types": ("SkipDownBlock2D", "AttnSkipDownBlock2D"),
                "up_block_types": ("AttnSkipUpBlock2D", "SkipUpBlock2D"),
                "block_out_channels": (32, 32),
            },
        ),
        (tiny_sd, {"only_cross_attention": True, "mid_block_scale_factor": 2}),
        (tiny_sd, {"encoder_hid_dim": PROMPT_WIDTH}),
        (
            tiny_sd,
            {
                "down_block_types": ("SimpleCrossAttnDownBlock2D", "ResnetDownsampleBlock2D"),
                "up_block_types": ("ResnetUpsampleBlock2D", "SimpleCrossAttnUpBlock2D"),
                "resnet_skip_time_act": True,
            },
        ),
    ],
)
def test_unusual_blocks_keep_their_meaning(device, build, config):
    stock, pipe, _ = pair(build, device, EAGER, **config)
    if build is tiny_sd:
        check(pipe, stock, steps=1)
    else:
        assert_agrees(denoise(pipe), denoise(stock))


def lora(pipe, seed):
    """On attention's projections, a feed-forward layer and convolutions."""
    ends = "to_q", "to_k", "to_v", "net.0.proj", "proj_in", "conv1", "conv2", "time_emb_proj"
    weights = {}
    for path, layer in pipe.unet.named_modules():
        if path.endswith(ends) and "mid_block" in path:
            rows, *rest = layer.weight.shape
            down = noise(pipe, seed, 2, *rest) / layer.weight[0].numel() ** 0.5
            up = noise(pipe, seed + 1, rows, 2, *[1] * (len(rest) - 1))
            weights |= {f"unet.{path}.lora_A.weight": down, f"unet.{path}.lora_B.weight": up}
    return weights


def test_loras_come_and_go_after_a_capture(device):
    stock, pipe, _ = pair(tiny_sdxl, device, **SMALLEST)
    first, second = lora(stock, 1), lora(stock, 3)
    base = {name: weight.clone() for name, weight in pipe.unet.state_dict().items()}
    latest = check(pipe, stock, steps=1, output_type="latent")

    def after(change, differs=True, **arguments):
        nonlocal latest
        for each in (stock, pipe):
            change(each)
        earlier, latest = latest, check(pipe, stock, steps=1, output_type="latent", **arguments)
        assert (distance(latest, earlier) > 1e-3) == differs

    def assert_weights(expected):
        weights = pipe.unet.state_dict()
        assert weights.keys() == expected.keys()
        assert all(torch.equal(weights[name], expected[name]) for name in expected)

    after(lambda each: each.load_lora_weights(dict(first), adapter_name="one"))
    after(lambda each: None, cross_attention_kwargs={"scale": 0.3})
    after(lambda each: each.load_lora_weights(dict(second), adapter_name="one", hotswap=True))
    after(lambda each: each.set_adapters("one", 0.5))
    after(lambda each: each.unload_lora_weights())
    assert_weights(base)
    after(lambda each: each.load_lora_weights(dict(first)))
    after(lambda each: each.fuse_lora(), differs=False)
    after(lambda each: each.unfuse_lora(), differs=False)
    after(lambda each: each.unload_lora_weights())
    for name, weight in stock.unet.state_dict().items():  # Unfusing rounds, in stock too.
        assert distance(pipe.unet.state_dict()[name], weight) < 1e-7


def test_stock_diffusers_loads_what_is_saved(device, tmp_path):
    stock, pipe, _ = pair(tiny_sdxl, device)
    pipe.save_pretrained(tmp_path)
    absent = {name: None for name, part in stock.components.items() if part is None}
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path, **absent).to(device)
    assert torch.equal(paint(loaded, steps=1), paint(stock, steps=1))


@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_quantized_layers(device, format):
    rules = [*EAGER["rules"], {"quantize": {"format": format}}, "cuda_graph"]
    stock, pipe, _ = pair(tiny_sdxl, device, {"rules": rules})
    arguments = {"steps": 2, "guidance_scale": 1, "output_type": "latent"}
    assert 1e-4 < distance(paint(pipe, **arguments), paint(stock, **arguments)) < FP8_BOUND


def test_sdxl_in_float16_upcasts_its_vae(device):
    stock, pipe, applied = pair(lambda: tiny_sdxl(**SMALLEST).to(torch.float16), device)
    for prompt in (0, 1):  # The second call finds weights that were cast and cast back.
        assert_agrees(paint(pipe, prompt, steps=1), paint(stock, prompt, steps=1), 1e-2)
    assert applied.stats.captures == 1


def test_the_pass_can_be_exported_with_its_kernels():
    stock, pipe, _ = pair(tiny_sd, "cpu", EAGER, **SMALLEST)
    inputs = noise(pipe, 0, 2, 4, 8, 8), torch.tensor(500), noise(pipe, 1, 2, 5, PROMPT_WIDTH)

    class Caller(torch.nn.ModuleList):
        def forward(self, latents, timestep, prompt):
            return self[0](latents, timestep, prompt).sample

    with torch.no_grad():
        exported = torch.export.export(Caller([pipe.unet]), inputs, strict=False)
        assert_agrees(exported.module()(*inputs), stock.unet(*inputs).sample)
    assert "optpipe.geglu" in str(exported.graph)


def test_real_ddpm(device):
    try:
        stock = diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32").to(device)
    except OSError:
        pytest.skip("google/ddpm-cifar10-32 cannot be fetched")
    expected = paint(stock, steps=2)
    applied = optpipe.optimize(stock, "auto", strict=True)
    assert_agrees(paint(stock, steps=2), expected)
    assert applied.stats.captures == 1
