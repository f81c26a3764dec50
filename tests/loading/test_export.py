"""Exports. The oracle is the model that was saved."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import optpipe
from optpipe.loading.exports import networks
from optpipe.manifest import MANIFEST, SHARDS
from optpipe.runtime.compat import TorchDispatchMode
from optpipe.transforms.quantize.sites import FORMATS
from tests import matrix
from tests.runs.media.test_run_lora import make_lora
from tests.support import fake_link, llamas, text_to_image
from tests.support.block_pipelines import z_image_controlnet
from tests.support.cli_harness import cli_fixture, outputs_in  # noqa: F401
from tests.support.loading import WEIGHTS, edit_json, edit_weights, hub_cache, load, refused  # noqa: F401
from tests.support.models import tiny_pipeline
from tests.support.saved_pipelines import sd_that_reads
from tests.support.text_harness import save_llama

STORED = Path(__file__).parent.parent / "stored_exports"
SHARD = "transformer/" + SHARDS.replace("*", "00001")
INT8 = {"rules": [{"quantize": {"format": "int8"}}]}


def exported(folder, pipe=None, profile="dit_turbo", **options):
    pipe = pipe or tiny_pipeline()
    optpipe.optimize(pipe, profile, keep_originals=False)
    optpipe.export(pipe, folder, **options)
    return pipe


def reloaded(folder, **options):
    pipe = load(folder, **options)
    optpipe.optimize(pipe, folder)
    return pipe


@pytest.mark.parametrize("family", matrix.FAMILIES)
def test_outputs_are_bit_for_bit(tmp_path, family, device):
    build, call = matrix.FAMILIES[family]
    profile = {"extends": "turbo", "rules": [{"compile_blocks": {"enabled": False}}]}
    pipe = exported(tmp_path / "export", build().to(device), profile)
    assert json.loads((tmp_path / "export" / MANIFEST).read_text())["profile_name"] == "custom"
    assert torch.equal(call(reloaded(tmp_path / "export", device=device)), call(pipe))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_and_tied_weights(tmp_path, monkeypatch, format):
    monkeypatch.setattr(networks, "SHARD_BYTES", 50_000)
    model = llamas.tiny(tie_word_embeddings=True, hidden_size=128, intermediate_size=128)
    model.set_attn_implementation("eager")
    model.generation_config.repetition_penalty = 1.5
    model.to(torch.bfloat16)  # This casts the rotary table too, which no checkpoint holds.
    exported(tmp_path / "export", model, {"rules": [{"quantize": {"format": format}}]})
    again = reloaded(tmp_path / "export")
    assert len(list((tmp_path / "export").glob(SHARDS))) > 1
    assert again.lm_head.weight is again.model.embed_tokens.weight
    assert again.generation_config.repetition_penalty == 1.5
    assert torch.equal(matrix.logits(again), matrix.logits(model))


@pytest.mark.parametrize(
    "rule", ["compile", {"offload": {"device": "cpu"}}], ids=["compile", "offload"]
)
def test_with_rules_that_hold_the_weights(tmp_path, monkeypatch, traced_only, rule):
    fake_link.install(monkeypatch)
    build, call = matrix.FAMILIES["DiT"]
    pipe = build(num_layers=2)
    optpipe.optimize(pipe, {"rules": ["concat_qkv", "quantize", rule]}, strict=True)
    expected = call(pipe)
    optpipe.export(pipe, tmp_path / "export")
    again = load(tmp_path / "export")
    applied = optpipe.optimize(again, tmp_path / "export", strict=True)
    assert torch.equal(call(again), expected)
    assert all(entry.sites for entry in applied.report)


def test_each_tensor_keeps_its_dtype(tmp_path):
    pipe = load("demo-video", dtype="float16")
    pipe.vae.float()
    pipe.text_encoder.half()  # from_pretrained would keep some layers in float32.
    exported(tmp_path / "export", pipe, INT8)
    again = load(tmp_path / "export")
    for name in ("transformer", "vae", "text_encoder"):
        for kind in ("named_parameters", "named_buffers"):
            pair = (dict(getattr(getattr(p, name), kind)()) for p in (again, pipe))
            torch.testing.assert_close(*pair, rtol=0, atol=0)
    assert again.tokenizer("a red").input_ids == pipe.tokenizer("a red").input_ids
    with refused("was exported in float16, not float32"):
        load(tmp_path / "export", dtype="float32")


def test_a_transformers_pipeline_brings_its_tokenizer(tmp_path):
    generator = transformers.pipeline("text-generation", str(save_llama(tmp_path / "model")))
    exported(tmp_path / "export", generator, "llm_int8")
    shutil.rmtree(tmp_path / "model")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "export").encode("a") == [97]


def test_no_unquantized_weight_is_made(tmp_path):
    model = exported(tmp_path / "export", llamas.tiny(intermediate_size=176), INT8)
    shape, written = model.model.layers[0].mlp.up_proj.weight.shape, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            made = func(*args, **kwargs or {})
            if isinstance(made, torch.Tensor) and made.shape == shape and not made.is_meta:
                is_real = made.untyped_storage().nbytes() >= made.nbytes
                written.extend([made.dtype] * (is_real and "empty" not in str(func)))
            return made

    with Watch():
        load(tmp_path / "export")
    assert set(written) == {torch.int8}


def test_loras_load_on_it(tmp_path):
    pipe = exported(tmp_path / "export", text_to_image.tiny_flux(), INT8)
    again, plain = reloaded(tmp_path / "export"), text_to_image.paint(pipe)
    make_lora(text_to_image.tiny_flux(), tmp_path / "lora.safetensors")
    for each in (pipe, again):
        each.load_lora_weights(tmp_path / "lora.safetensors")
    assert torch.equal(text_to_image.paint(again), text_to_image.paint(pipe))
    assert not torch.allclose(text_to_image.paint(again), plain, atol=1e-2)
    with refused("cannot be fused"):
        load_and_fuse = load(tmp_path / "export")
        load_and_fuse.load_lora_weights(tmp_path / "lora.safetensors")
        load_and_fuse.fuse_lora()
    with refused("transformer has a LoRA"):
        optpipe.export(again, tmp_path / "second")


def test_what_would_not_come_back_is_refused(tmp_path):
    pipe = text_to_image.tiny_flux()
    with refused("Put a diffusers network into its pipeline"):
        optpipe.export(pipe.transformer, tmp_path / "export")
    with refused("not a PeftModel"):
        optpipe.export(peft.get_peft_model(llamas.tiny(), peft.LoraConfig()), tmp_path / "export")
    pipe.transformer.fuse_qkv_projections()
    with refused("has other layers than its config describes"):
        optpipe.export(pipe, tmp_path / "export")
    pipe = text_to_image.tiny_flux()
    pipe.enable_sequential_cpu_offload(device="cpu")
    with refused("is offloaded by hooks"):
        optpipe.export(pipe, tmp_path / "export")
    assert not (tmp_path / "export").exists()


def test_stock_from_pretrained_fails_clearly():
    with pytest.raises(ValueError, match="only optpipe.load can open"):
        transformers.AutoModelForCausalLM.from_pretrained(STORED / "v1_text")
    with pytest.raises(ValueError, match="only optpipe.load can open"):
        diffusers.DiffusionPipeline.from_pretrained(STORED / "v1")


@pytest.mark.parametrize(("name", "family"), [("v1", "DiT"), ("v1_text", "Llama")])
def test_stored_exports_open(name, family):
    """`outputs.safetensors` has what the models gave before they were saved."""
    outputs = matrix.FAMILIES[family][1](reloaded(STORED / name))
    expected = load_file(STORED / "outputs.safetensors")[name]
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=0)


@pytest.fixture
def export(tmp_path):
    return Path(shutil.copytree(STORED / "v1", tmp_path / "export"))


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("damage", [flip_last_bit, truncate, Path.unlink])
def test_any_damaged_file_is_named(export, damage):
    files = [path for path in export.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    for path in files:
        content = path.read_bytes()
        if not (damage is flip_last_bit and content.endswith(b"\n")):
            damage(path)
            with refused(str(path)):
                load(export)
            path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        (MANIFEST, {"dtype": "float16"}, "optpipe.json has been edited"),
        (MANIFEST, {"format_version": 2}, "Upgrade optpipe"),
        (MANIFEST, {"format_version": "1"}, "optpipe.json is damaged"),
        ("scheduler/scheduler_config.json", {"beta_end": 0.03}, "config.json is truncated or"),
    ],
)
def test_edits_are_refused(export, file, changes, message):
    edit_json(export / file, **changes)
    with refused(message):
        load(export)


def test_only_files_that_could_change_it_count(export):
    (export / "README.md").touch()
    (export / "transformer/._config.json").touch()
    for path in export.rglob("[!.]*.json"):
        path.write_text(
            json.dumps(json.loads(path.read_text()), indent=4), "utf-8-sig", None, "\r\n"
        )
    reloaded(export)
    (export / WEIGHTS).touch()
    with refused(f"{export / WEIGHTS} is no part of the export"):
        load(export)


def test_one_on_the_hub_is_not_misread(export, hub_cache):  # noqa: F811
    hub_cache("owner/export", export)
    with refused("hf download owner/export"):
        load("owner/export")


@pytest.mark.parametrize("error", [OSError(28, "No space left"), KeyboardInterrupt()])
def test_it_appears_whole_or_not_at_all(tmp_path, monkeypatch, error):
    def fail(*_):
        assert not (tmp_path / "export").exists()
        raise error

    monkeypatch.setattr("optpipe.loading.exports.writing.write_manifest", fail)
    with pytest.raises((optpipe.OptpipeError, KeyboardInterrupt)):
        exported(tmp_path / "export")
    assert not list(tmp_path.iterdir())


def test_it_replaces_nothing(export, cli):
    assert "not an empty folder" in cli("export", "--out", export, status=2).err
    with refused("not an empty folder"):
        optpipe.export(tiny_pipeline(), export)


def test_the_command_and_its_baseline(cli):
    flags = "--profile", "dit_turbo", "--device", "cpu"
    assert "layers in fp8" in cli("export", "--model", cli.model, *flags, "--out", "export").out
    cli.run(*flags, "--out", "direct")
    run = cli.run("--model", "export", "--out", "run", "--benchmark", "--repeats", 1, "--json").json
    assert (run["profile_name"], run["inputs"]["model"]["source"]) == (
        "dit_turbo",
        str(Path("export").resolve()),
    )
    assert not run["benchmark"]["optimized"]["identical"]
    np.testing.assert_array_equal(outputs_in("run")["images"], outputs_in("direct")["images"])
    assert cli("diff", "run", "--json").json["rows"] == cli("diff", "direct", "--json").json["rows"]
    assert cli("diff", "direct", "run", "--json").json["identical"]
    assert "DiT" in cli("inspect", "export").out

    edit_weights(
        cli.model / WEIGHTS, lambda old: {k: old[k] + k.endswith("to_q.weight") for k in old}
    )
    assert "The model has changed" in cli("diff", "run", status=2).err
    shutil.rmtree(cli.model)
    assert "its original cannot be found" in cli("diff", "run", status=2).err
    assert "its original cannot be found" in cli.run("--model", "export", "--check", status=2).err
    cli.run("--model", "export")


def test_baselines_of_exports_from_python(cli, tmp_path):
    exported("known", load(cli.model))
    cli.run("--model", "known")
    assert "cannot tell whether the baseline" in cli("diff").out
    exported("unknown")
    cli.run("--model", "unknown")
    assert "names no original" in cli("diff", status=2).err

    exported("text", load(save_llama(tmp_path / "llama")), "llm_int8")
    cli("run", "--model", "text", "--prompt", "a", "--max-new-tokens", 3, "--device", "cpu")
    assert not cli("diff", "--json").json["identical"]


@pytest.mark.parametrize("profile", ["stock", INT8])
def test_a_rotary_table_that_grew_with_a_long_text(tmp_path, profile):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model, ids = (
        llamas.tiny(max_position_embeddings=8, rope_parameters=rope),
        torch.arange(40)[None],
    )
    model(ids)
    exported(tmp_path / "export", model, profile)
    again = reloaded(tmp_path / "export")
    for length in 4, 40:
        assert torch.equal(again(ids[:, :length]).logits, model(ids[:, :length]).logits)


def test_settings_that_no_config_holds_are_refused(tmp_path):
    pipe = text_to_image.tiny_sd3()
    pipe.scheduler.set_shift(7.0)
    with refused("what set_shift() did to scheduler"):
        optpipe.export(pipe, tmp_path / "export")
    pipe = sd_that_reads()
    pipe.enable_freeu(0.9, 0.2, 1.5, 1.6)
    with refused("what enable_freeu() did to unet"):
        optpipe.export(pipe, tmp_path / "export")
    pipe.disable_freeu()
    optpipe.export(pipe, tmp_path / "export")


def test_a_profile_that_could_not_run_is_not_exported(cli):
    flags = "export", "--model", cli.model, "--out", "export"
    assert "found no site" in cli(*flags, "--profile", "llm_int8", status=2).err
    assert not Path("export").exists()
    Path("gpu.yaml").write_text("rules: [cuda_graph, compile, {offload: {device: 'cuda:7'}}]")
    assert "stock speed" not in cli(*flags, "--profile", "gpu.yaml").err


def test_another_format_is_refused(tmp_path):
    mixed = {"rules": [{"quantize": {"format": "fp8", "modulation": "int8"}}]}
    exported(tmp_path / "export", profile=mixed)
    pipe = reloaded(tmp_path / "export")
    assert optpipe.optimize(pipe, {"rules": ["quantize"]}).report["quantize"].sites
    with pytest.raises(optpipe.OptpipeError, match="asks for int8, and .* was loaded in fp8"):
        optpipe.optimize(pipe, INT8)
    if_it_can = {"rules": [{"quantize": {"format": "int8", "optional": True}}]}
    assert "quantized already" in optpipe.optimize(pipe, if_it_can).report["quantize"].note


@pytest.mark.parametrize("profile", ["stock", INT8])
def test_a_temperature_without_sampling_is_kept(tmp_path, profile):
    model = llamas.tiny()
    model.generation_config.temperature = 0.6
    model.generation_config.compile_config = transformers.CompileConfig()
    exported(tmp_path / "export", model, profile)
    for each in model, load(tmp_path / "export"):
        assert each.generation_config.temperature == 0.6


def test_an_added_chat_template_is_refused(export):
    (export / "additional_chat_templates").mkdir()
    (export / "additional_chat_templates/default.jinja").touch()
    with refused("default.jinja is no part of the export"):
        load(export)


def test_a_controlnet_that_borrows_layers_is_refused_for_that(tmp_path):
    with refused("controlnet borrows layers of transformer"):
        optpipe.export(z_image_controlnet(), tmp_path / "export")


def test_rwkv_which_rescales_its_own_weights(tmp_path):
    config = transformers.RwkvConfig(
        vocab_size=50, hidden_size=32, num_hidden_layers=2, rescale_every=1
    )
    model = exported(tmp_path / "export", transformers.RwkvForCausalLM(config).eval(), INT8)
    ids = torch.tensor([[1, 2, 3]])
    assert torch.equal(reloaded(tmp_path / "export")(ids).logits, model(ids).logits)
    with refused("rescaled its weights when it was called"):
        optpipe.export(model, tmp_path / "second")


def test_its_tolerance_holds_under_a_profile_that_states_none(cli):
    exported(
        "export", load(cli.model), INT8 | {"tolerance": {"min_psnr": 20, "max_relative_error": 0.1}}
    )
    cli.run("--model", "export", "--profile", "auto", "--check")
    exported("second", load("export"), "auto")
    cli.run("--model", "second", "--check")
    Path("exact.yaml").write_text("tolerance: {min_psnr: 150}")
    cli.run("--model", "export", "--profile", "exact.yaml", "--check", status=1)


def test_max_memory_tells_a_language_model_to_quantize(cli):
    flags = "--model", STORED / "v1_text", "--prompt", "a", "--max-memory", "1GiB"
    assert "--profile llm_int8" in cli("run", *flags, status=2).err
