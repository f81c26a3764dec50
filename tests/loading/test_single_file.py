"""`transformer=`. The oracle is the network whose weights the file was made from."""

import pickle
import re

import pytest
import torch
from safetensors.torch import save_file

import optpipe
from optpipe.families import flux2
from optpipe.loading.sources import BUNDLED
from tests.loading.test_quantizing import assert_as_if_whole, rules
from tests.support import presets
from tests.support.cli_harness import cli_fixture  # noqa: F401
from tests.support.loading import assert_same_network, hub_cache, load, refused  # noqa: F401
from tests.support.models import randomize

FP8 = torch.float8_e4m3fn
WANS_OWN_NAMES = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    ".to_out.0.": ".o.",
    ".to_": ".",
    ".scale_shift_table": ".modulation",
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "norm2": "norm3",
}


@pytest.fixture
def tuned():
    return randomize(load("demo-video").transformer, seed=1)


def original_keys(model, prefix=""):
    def rename(key):
        for ours, theirs in WANS_OWN_NAMES.items():
            key = key.replace(ours, theirs)
        return prefix + key

    return {rename(key): value.clone() for key, value in model.state_dict().items()}


def matrices(model):
    return {key: p for key, p in model.named_parameters() if p.ndim == 2 and "blocks" in key}


def swapped(path, weights, **options):
    save_file(weights, path := path / "tuned.safetensors")
    return load("demo-video", transformer=path, **options).transformer


def test_diffusers_original_and_comfyui_keys(tmp_path, tuned):
    others = {"vae.decoder.weight": torch.ones(2, 2), "text_encoders.t5.weight": torch.ones(2, 2)}
    comfy = original_keys(tuned, "model.diffusion_model.") | others
    for weights in (tuned.state_dict(), original_keys(tuned), comfy):
        assert_same_network(swapped(tmp_path, weights), tuned)


def test_it_gets_the_dtypes_of_from_pretrained(tmp_path, tuned):
    tuned.save_pretrained(tmp_path / "folder")
    expected = type(tuned).from_pretrained(tmp_path / "folder", dtype=torch.bfloat16)
    assert_same_network(swapped(tmp_path, original_keys(tuned), dtype="bfloat16"), expected)


@pytest.mark.parametrize("scale", [None, "scale_weight", "weight_scale"])
def test_fp8(tmp_path, tuned, scale):
    factor = 0.125 if scale else 1
    for weight in matrices(tuned).values():
        weight.data = (weight / factor).to(FP8).float() * factor
    weights = original_keys(tuned)
    for key in [key for key in weights if weights[key].ndim == 2 and "blocks" in key]:
        weights[key] = (weights[key] / factor).to(FP8)
        if scale:
            weights[key.removesuffix("weight") + scale] = torch.tensor(factor)
            weights["scaled_fp8"] = torch.zeros(2, dtype=FP8)
    assert_same_network(swapped(tmp_path, weights), tuned)
    if scale == "weight_scale":
        file = tmp_path / "tuned.safetensors"
        assert_as_if_whole("demo-video", rules(), transformer=file, dtype="bfloat16")


@pytest.mark.parametrize("suffix", [".weight_scale_inv", ".scale", ".weight._scale", "_scale"])
def test_an_fp8_scale_of_an_unknown_name_is_refused(tmp_path, tuned, suffix):
    weights, layer = original_keys(tuned), "blocks.0.ffn.0"
    weights[f"{layer}.weight"] = weights[f"{layer}.weight"].to(FP8)
    weights |= {f"{layer}.input_scale": torch.tensor(2.0), "step": torch.tensor(1.0)}
    swapped(tmp_path, weights)
    with refused(f"does not read, at {layer}{suffix}"):
        swapped(tmp_path, weights | {layer + suffix: torch.tensor(0.5)})


def test_scales_follow_the_rows_that_are_split_and_swapped(tmp_path):
    """The oracle is diffusers, given the widened weights. FLUX.2's file joins q, k and v."""
    pipe = presets.tiny_pipeline_of(flux2.FAMILY)
    pipe.save_pretrained(tmp_path / "base")
    own, generator = pipe.transformer.state_dict(), torch.Generator().manual_seed(0)
    width = len(own["x_embedder.weight"])
    joined = {"final_layer.adaLN_modulation.1.weight": 2}
    for block in range(pipe.transformer.config.num_layers):
        joined[f"double_blocks.{block}.img_attn.qkv.weight"] = 3
    rest = {k: v for k, v in own.items() if not re.search(r"^norm_out|\.to_[qkv]\.", k)}
    rest = {re.sub(r"(modulation\w*)\.linear", r"\1.lin", key): rest[key] for key in rest}
    stored, widened = dict(rest), dict(rest)
    for key, count in joined.items():
        stored[key] = torch.randn(count * width, width, generator=generator).to(FP8)
        stored[key + "_scale"] = torch.rand(count * width, 1, generator=generator)
        widened[key] = stored[key].float() * stored[key + "_scale"]
    save_file(stored, file := tmp_path / "scaled.safetensors")
    config = str(tmp_path / "base/transformer")
    expected = type(pipe.transformer).from_single_file(widened, config=config)
    assert_same_network(load(tmp_path / "base", transformer=file).transformer, expected)


def test_gguf(tmp_path, tuned, cli):
    gguf = pytest.importorskip("gguf")
    kind, writer = gguf.GGMLQuantizationType.Q8_0, gguf.GGUFWriter(tmp_path / "tuned.gguf", "wan")
    for weight, key in zip(tuned.state_dict().values(), original_keys(tuned), strict=True):
        if weight.ndim == 2 and "blocks" in key:
            blocks = gguf.quantize(weight.numpy(), kind)
            writer.add_tensor(key, blocks, raw_dtype=kind)
            weight.copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
        else:
            writer.add_tensor(key, weight.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    pipe, stock = load("demo-video", transformer=writer.path), load("demo-video")
    stock.transformer = tuned
    call = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2}
    videos = (
        each("a", generator=torch.Generator().manual_seed(0), output_type="latent", **call).frames
        for each in (pipe, stock)
    )
    torch.testing.assert_close(*videos, atol=0.02, rtol=0)  # diffusers dequantizes in float16.
    with refused("quantized by another library"):
        optpipe.export(pipe, tmp_path / "export")
    cli.run(
        "--model",
        "demo-video",
        "--transformer",
        writer.path,
        "--frames",
        5,
        "--size",
        16,
        "--check",
    )


def test_misfits_are_refused(tmp_path, tuned):
    weights, key = original_keys(tuned), "blocks.0.ffn.0.weight"
    for wrong, message in (
        (
            {k: v for k, v in weights.items() if k != key},
            "Missing: 'blocks.0.ffn.net.0.proj.weight'",
        ),
        (weights | {key: weights[key][1:]}, "Of the wrong shape"),
        (weights | {key.replace("0", "99", 1): torch.ones(2, 2)}, "Left over: 'blocks.99"),
        (weights | {key + "_scale": torch.ones(2, 2)}, "quantized in a way that optpipe does not"),
        (weights | {key: weights[key].to(torch.int8)}, "quantized in a way that optpipe does not"),
        (
            {"lora_up.weight": torch.ones(2, 2)},
            "does not fit this pipeline's WanTransformer3DModel",
        ),
    ):
        with refused(message):
            swapped(tmp_path, wrong)


def test_bad_files_and_models(tmp_path):
    for name, message in (("a.ckpt", "may be a pickle"), ("a.safetensors", "is damaged")):
        (tmp_path / name).write_bytes(pickle.dumps({}))
        with refused(message):
            load("demo-video", transformer=tmp_path / name)
    with refused("There is no file"):
        load("demo-video", transformer="https://example.org/a.safetensors")
    with refused("diffusers reads no single file of a DiTTransformer2DModel"):
        load("demo", transformer=tmp_path / "a.safetensors")
    with refused("is for a stock diffusers pipeline"):
        load("random:wan-1.3b", transformer=tmp_path / "a.safetensors")


def test_the_pipeline_needs_only_the_config(tmp_path, tuned, hub_cache):  # noqa: F811
    hub_cache("owner/wan", BUNDLED["demo-video"])
    next(tmp_path.glob("hub/*/snapshots/*/transformer/*.safetensors")).unlink()
    save_file(original_keys(tuned), file := tmp_path / "tuned.safetensors")
    assert_same_network(load("owner/wan", transformer=file).transformer, tuned)


def test_runs_and_exports_keep_it_for_their_baseline(cli, tuned):
    save_file(original_keys(tuned), "tuned.safetensors")
    model = "--model", "demo-video", "--transformer", "tuned.safetensors", "--device", "cpu"
    small = "--frames", 5, "--size", 16
    cli.run(*model, *small, "--profile", "stock", "--check", "--out", "direct")
    cli("export", *model, "--profile", "turbo", "--out", "export")
    cli.run("--model", "export", *small, "--out", "run")
    assert cli("diff", "direct", "run", "--json").json["rows"] == cli("diff", "--json").json["rows"]
