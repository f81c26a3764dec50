"""Models that torchao, bitsandbytes or GGUF quantized give stock's results under every profile."""

from functools import partial
from importlib.util import find_spec
from itertools import product

import pytest
import torch
import transformers
from torch import nn

import optpipe
from optpipe.errors import ProfileError
from tests.matrix import FAMILIES
from tests.support import ROOT, fake_graphs, fake_link, llamas
from tests.support.calls import FP8_BOUND, assert_agrees, denoise, distance
from tests.support.models import tiny_transformer


@pytest.fixture(autouse=True)
def plain_bitsandbytes(monkeypatch):
    """On a CPU with AVX-512 BF16 it packs 4-bit weights, and then fails on layers this small."""
    if find_spec("bitsandbytes"):
        monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


def linear_layers(model, ending):
    """Not those that the libraries' own loaders leave unquantized."""
    kept = {"lm_head", *(getattr(model, "_keep_in_fp32_modules", None) or ())}
    return [
        (path, layer)
        for path, layer in model.named_modules()
        if type(layer) is nn.Linear and path.endswith(ending) and kept.isdisjoint(path.split("."))
    ]


def with_torchao(model, ending=""):
    """The layers keep their type, and their weights become tensors that hold other tensors."""
    quantization = pytest.importorskip("torchao.quantization")
    for _, layer in linear_layers(model, ending):
        quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())


def with_gguf(model, ending=""):
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    for path, layer in linear_layers(model, ending):
        kind = gguf.GGMLQuantizationType["BF16" if layer.in_features % 32 else "Q8_0"]
        blocks = torch.from_numpy(gguf.quantize(layer.weight.detach().cpu().numpy(), kind))
        new = GGUFLinear(layer.in_features, layer.out_features, compute_dtype=torch.float32)
        new.weight = GGUFParameter(blocks.to(layer.weight.device), quant_type=kind)
        new.bias = layer.bias
        model.set_submodule(path, new.eval())


def with_bitsandbytes(bits, model, ending=""):
    bnb = pytest.importorskip("bitsandbytes")
    kind = {
        4: partial(bnb.nn.Linear4bit, quant_type="nf4", compute_dtype=torch.float32),
        8: partial(bnb.nn.Linear8bitLt, has_fp16_weights=False),
    }[bits]
    for path, layer in linear_layers(model, ending):
        new = kind(layer.in_features, layer.out_features, layer.bias is not None)
        new.load_state_dict(layer.state_dict())
        model.set_submodule(path, new.to(layer.weight.device).eval())  # The move quantizes.


QUANTIZERS = {
    "torchao": with_torchao,
    "gguf": with_gguf,
    "nf4": partial(with_bitsandbytes, 4),
    "llm.int8": partial(with_bitsandbytes, 8),
}
pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")

FOR_ANY = ["auto", "static", "turbo"]
FOR_TEXT = ["parallel", "llm_fast", "llm_int8", "llm_int4"]
FOR_FAMILY = {
    "DiT": ["dit_fast", "dit_static", "dit_turbo"],
    "Large-DiT": ["large_dit_fast", "large_dit_turbo"],
    "FLUX": ["parallel"],
    "Llama": FOR_TEXT,
    "Other causal": FOR_TEXT,
}


def network_of(subject):
    if isinstance(subject, nn.Module):
        return subject
    return subject.unet if "unet" in subject.components else subject.transformer


def without_slow_or_lossy_extras(name, subject):
    """The VAE has plain weights and takes long to compile, and skipped steps would hide errors."""
    if name.endswith("static") and not isinstance(subject, nn.Module):
        denoiser = "unet" if "unet" in subject.components else "transformer"
        return {"extends": name, "rules": [{"compile": {"components": [denoiser]}}]}
    if name == "turbo":
        return {"extends": name, "rules": [{"cache_steps": {"enabled": False}}]}
    return name


def test_low_memory_refuses_weights_that_it_cannot_stream(device, monkeypatch):
    if device == "cpu":
        fake_link.install(monkeypatch)
    pipe = FAMILIES["FLUX"][0]()
    with_torchao(pipe.transformer)
    with pytest.raises(ProfileError, match="not plain tensors"):
        optpipe.optimize(pipe, "low_memory")


def test_every_shipped_profile_is_listed():
    tested = *FOR_ANY, "low_memory", *(name for names in FOR_FAMILY.values() for name in names)
    listed = {"stock", *tested}
    assert listed == {path.stem for path in ROOT.glob("profiles/*.yaml")}


@pytest.mark.parametrize(
    ("family", "quantizer"),
    [
        *product(FAMILIES, ["torchao", "gguf"]),
        # No fused forward takes these layers, so the families need not all be tried.
        *product(["DiT", "Llama"], ["nf4", "llm.int8"]),
        ("FLUX", "nf4"),
    ],
)
def test_every_profile_gives_stocks_result_and_undo_restores_it(device, family, quantizer):
    build, call = FAMILIES[family]
    subject = build().to(device)
    plain = call(subject)
    QUANTIZERS[quantizer](network_of(subject))
    expected = call(subject)
    assert distance(expected, plain) > 0
    for name in FOR_ANY + FOR_FAMILY.get(family, []):
        with optpipe.optimize(subject, without_slow_or_lossy_extras(name, subject)):
            assert distance(call(subject), expected) < 2e-4, name
    assert torch.equal(call(subject), expected)


@pytest.mark.parametrize("quantize", [with_torchao, with_gguf])
@pytest.mark.parametrize(
    "ending", [("to_k", "net.0.proj", "proj_mlp"), ("out.0", "net.2", "proj_out")]
)
def test_beside_plain_layers_and_ours(device, quantize, ending):
    build, call = FAMILIES["FLUX"]
    pipe = build().to(device)
    quantize(pipe.transformer, ending)
    expected = call(pipe, batch=2, steps=2)
    optpipe.optimize(pipe, "auto")
    assert_agrees(call(pipe, batch=2, steps=2), expected)
    optpipe.optimize(pipe, without_slow_or_lossy_extras("turbo", pipe), keep_originals=False)
    assert_agrees(call(pipe, batch=2, steps=2), expected, FP8_BOUND)


@pytest.mark.parametrize("quantize", QUANTIZERS.values(), ids=QUANTIZERS)
def test_quantizing_after_optimizing(device, quantize):
    stock, model = tiny_transformer().to(device), tiny_transformer().to(device)
    with optpipe.optimize(model, "dit_fast"):
        denoise(model)
        quantize(stock), quantize(model)
        assert_agrees(denoise(model), denoise(stock))
    assert torch.equal(denoise(model), denoise(stock))


def test_a_graph_is_dropped_when_torchaos_inner_tensors_move(device):
    """Their holder has no address of its own to show it."""
    model = tiny_transformer().to(device)
    with_torchao(model)
    applied = optpipe.optimize(model, "dit_fast", strict=True)
    expected = denoise(model)
    layer = model.transformer_blocks[0].ff.net[2]
    old = layer.weight.qdata
    layer.weight.qdata = old.clone()
    old.zero_()
    assert torch.equal(denoise(model), expected)
    assert applied.stats.captures == 2


@pytest.mark.parametrize("library", ["torchao", "bitsandbytes"])
def test_a_language_model_quantized_by_from_pretrained(
    triton_device, tmp_path, monkeypatch, library
):
    if triton_device == "cpu":
        fake_graphs.see_kernels(monkeypatch)
    module = pytest.importorskip("torchao.quantization" if library == "torchao" else library)
    if library == "torchao":
        config = transformers.TorchAoConfig(module.Int8WeightOnlyConfig())
    else:
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    llamas.tiny(num_hidden_layers=1).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map=triton_device, dtype=torch.float32
    )
    expected = llamas.generate(model, (5, 3), new=3)
    optpipe.optimize(model, "llm_int8", keep_originals=False)
    llamas.assert_same_text(llamas.generate(model, (5, 3), new=3), expected)
