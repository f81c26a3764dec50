"""Rules reach every denoiser, and the report and the log say when they do not."""

from types import SimpleNamespace

import diffusers
import pytest
import torch
import transformers
from diffusers.hooks import apply_group_offloading

import optpipe
from optpipe.runtime.target import denoisers_in
from tests.support import llamas
from tests.support.calls import assert_agrees, structure_of
from tests.support.models import randomize, tiny_pipeline
from tests.support.text_to_image import paint, tiny_flux, with_controlnet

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


def test_both_experts_are_captured_and_the_video_is_stocks(device, always_host_bound):
    pipe = wan().to(device)
    expected = film(pipe)
    applied = optpipe.optimize(pipe, "auto", strict=True)
    assert applied.report["cuda_graph"].sites == ("transformer", "transformer_2")
    for _ in range(5):  # The first passes are timed.
        assert_agrees(film(pipe), expected)
    assert applied.stats.captures == 2


def test_both_experts_are_compiled_but_not_the_decoder_that_carries_frames():
    entry = optpipe.optimize(wan(), "static").report["compile"]
    assert entry.sites == ("transformer", "transformer_2")
    assert "vae.decoder carries frames" in entry.note


@pytest.mark.parametrize("write", [lambda cache, x: cache.append(x), lambda c, x: c[0].add_(x)])
@torch.no_grad()
def test_a_model_that_writes_to_its_arguments_gets_no_graph(device, monkeypatch, write):
    class Caching(torch.nn.Linear):
        def forward(self, x, cache):
            write(cache, x)
            return super().forward(x)

    # It stands for a library's model. The user's own would get no graph anyway.
    monkeypatch.setattr("optpipe.rules.cuda_graph._custom_part", lambda model: None)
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


@torch.no_grad()
def test_a_language_model_that_encodes_prompts_is_not_reported_and_never_falls_back():
    pipe = wan()
    pipe.text_encoder = llamas.tiny()
    applied = optpipe.optimize(pipe, "auto", strict=True)
    for rule in ("simplify_blocks", "fuse_kernels", "preallocate_cache"):
        assert "text_encoder" not in networks_of(applied.report[rule])
        assert "text_encoder only encodes prompts" in applied.report[rule].note
    tokens = torch.tensor([[5, 6, 7]])
    actual, expected = (
        model(tokens, output_hidden_states=True).hidden_states[1]
        for model in (pipe.text_encoder, llamas.tiny())
    )
    assert_agrees(actual, expected)


def test_a_graph_is_not_promised_to_a_model_that_could_never_replay_it(device):
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    entry = optpipe.optimize(transformers.BertModel(config).to(device), "auto").report["cuda_graph"]
    assert entry.status == "skipped"
    assert "add compile" in entry.note


def offload(model):
    apply_group_offloading(model, model.device, num_blocks_per_group=1)


def cast(model):
    model.enable_layerwise_casting(torch.float16)


@pytest.mark.parametrize(("hook", "reason"), [(offload, "offloaded"), (cast, "wrapped by a hook")])
def test_a_denoiser_that_gets_nothing_is_logged_once(device, caplog, hook, reason):
    pipe = tiny_pipeline().to(device)
    hook(pipe.transformer)
    for _ in range(2):
        report = optpipe.optimize(pipe, "auto", strict=True).report
    assert set().union(*map(networks_of, report)) == {"vae"}
    [message] = [record.getMessage() for record in caplog.records if record.name == "optpipe"]
    assert message.startswith("No rule of auto applies to transformer")
    assert reason in message


@pytest.mark.parametrize(("profile", "switch"), [("auto", "1"), ("stock", "1"), ("auto", "0")])
def test_nothing_is_logged_otherwise(caplog, monkeypatch, profile, switch):
    monkeypatch.setenv("INFERENCE_OPTIMIZE", switch)
    optpipe.optimize(tiny_pipeline(), profile)
    assert "No rule" not in caplog.text


@pytest.mark.parametrize("hook", [offload, cast])
@pytest.mark.parametrize(
    "rule", ["concat_qkv", "fuse_kernels", "cache_steps", "quantize", "compile", "cuda_graph"]
)
def test_strict_refuses_hooks_that_cost_a_required_rule(device, hook, rule):
    pipe = tiny_pipeline().to(device)
    hook(pipe.transformer)
    structure = structure_of(pipe)
    profile = {"rules": [{rule: {"format": "int8"} if rule == "quantize" else {}}]}
    with pytest.raises(optpipe.OptpipeError, match=f"requires {rule}, but transformer"):
        optpipe.optimize(pipe, profile, strict=True)
    assert structure_of(pipe) == structure
    assert "transformer" not in networks_of(optpipe.optimize(pipe, profile).report[rule])


def test_strict_accepts_hooks_on_other_networks(device):
    pipe = tiny_pipeline().to(device)
    offload(pipe.vae)
    report = optpipe.optimize(pipe, "dit_fast", strict=True).report
    assert report["cuda_graph"].sites == ("transformer",)
