"""Rules reach every denoiser, and the report and the log say when they do not."""

from types import SimpleNamespace

import diffusers
import pytest
import torch

import optpipe
from optpipe.runtime.target import denoisers_in
from tests.calls import assert_agrees
from tests.models import randomize
from tests.text_to_image import paint, tiny_flux, with_controlnet

INT8 = {"rules": [{"quantize": {"format": "int8"}}]}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def wan():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 32, "ffn_dim": 32}
    first, second = (
        randomize(diffusers.WanTransformer3DModel(**sizes, num_layers=1, rope_max_seq_len=32), seed)
        for seed in range(2)
    )
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.WanPipeline(None, None, randomize(vae), scheduler, first, second, 0.5)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def film(pipe):
    return pipe(
        prompt_embeds=noise(1, 5, 32).to(pipe.device),
        height=16,
        width=16,
        num_frames=9,
        num_inference_steps=4,
        guidance_scale=1,
        generator=torch.Generator().manual_seed(1),
        output_type="pt",
    ).frames


def networks_of(entry):
    return {site.partition(".")[0] for site in entry.sites}


def test_both_experts_are_quantized():
    assert networks_of(optpipe.optimize(wan(), INT8).report[0]) == {"transformer", "transformer_2"}


def test_both_experts_are_captured_and_the_video_is_stocks(device):
    pipe = wan().to(device)
    expected = film(pipe)
    applied = optpipe.optimize(pipe, "auto", strict=True)
    assert applied.report["cuda_graph"].sites == ("transformer", "transformer_2")
    for _ in range(2):
        assert_agrees(film(pipe), expected)
    assert applied.stats.captures == 2


def test_both_experts_are_compiled_but_not_the_decoder_that_carries_frames():
    entry = optpipe.optimize(wan(), "static").report["compile"]
    assert entry.sites == ("transformer", "transformer_2")
    assert "vae.decoder carries frames" in entry.note


@pytest.mark.parametrize("write", [lambda cache, x: cache.append(x), lambda c, x: c[0].add_(x)])
@torch.no_grad()
def test_a_model_that_writes_to_its_arguments_gets_no_graph(device, write):
    class Caching(torch.nn.Linear):
        def forward(self, x, cache):
            write(cache, x)
            return super().forward(x)

    model, x = Caching(2, 2).to(device), torch.ones(2, device=device)
    applied = optpipe.optimize(model, {"rules": ["cuda_graph"]})
    cache = [torch.zeros_like(x)]
    for _ in range(2):
        model(x, cache)
    assert sum(cache).tolist() == [2, 2]
    assert applied.stats.reasons == {"model changes its arguments": 2}


def test_a_controlnet_is_captured(device):
    pipe = with_controlnet(tiny_flux()).to(device)
    control = noise(1, 3, 16, 16).sigmoid()

    def guided(scale):
        torch.manual_seed(0)
        return paint(pipe, control_image=control, controlnet_conditioning_scale=scale)

    expected = guided(1.0), guided(0.5)
    applied = optpipe.optimize(pipe, "auto", strict=True)
    assert "controlnet" in applied.report["cuda_graph"].sites
    assert_agrees(guided(1.0), expected[0])
    assert_agrees(guided(0.5), expected[1])


@pytest.mark.parametrize(
    ("kind", "is_denoiser"),
    [
        (diffusers.PriorTransformer, True),
        (diffusers.StableCascadeUNet, True),
        (diffusers.ControlNetModel, True),
        (diffusers.MultiControlNetModel, True),
        (diffusers.ZImageControlNetModel, True),
        (diffusers.HiDreamImageTransformer2DModel, True),
        (diffusers.AutoencoderKLLTXVideo, False),
        (diffusers.ConsistencyDecoderVAE, False),
        (diffusers.T2IAdapter, False),
    ],
)
def test_a_denoiser_is_found_under_any_name(kind, is_denoiser):
    pipe = SimpleNamespace(components={"part": object.__new__(kind)})
    assert bool(denoisers_in(pipe)) == is_denoiser
