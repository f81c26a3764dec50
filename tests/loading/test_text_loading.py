"""Loading causal language models. transformers' own loader is the oracle."""

import json
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    GPTNeoConfig,
)

from optpipe.families.registry import find_preset
from optpipe.loading import is_language_model, language, seeded_language
from optpipe.loading.sources import find
from tests.support.loading import (
    assert_same_network,
    edit_json,
    edit_weights,
    load,
    refused,
    remapping,
)
from tests.support.models import randomize
from tests.support.text_harness import save_llama, shrink_random_llamas, tiny_llama


@pytest.fixture
def folder(tmp_path):
    return save_llama(tmp_path / "my model")


@pytest.mark.parametrize(("dtype", "expected"), [(None, torch.float32), ("fp16", torch.float16)])
def test_shards_and_tied_weights_load_as_transformers_loads_them(tmp_path, dtype, expected, capfd):
    model = tiny_llama(tie_word_embeddings=True).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    capfd.readouterr()
    loaded = load(tmp_path, dtype=dtype)
    assert capfd.readouterr().err == ""
    assert_same_network(loaded, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=expected))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_another_family_loads_from_the_hubs_cache(tmp_path, hub_cache):
    model = randomize(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)))
    model.save_pretrained(tmp_path / "gpt")
    hub_cache("someone/gpt", tmp_path / "gpt")
    assert_same_network(load("someone/gpt"), model)
    with refused("has no tokenizer.json"):
        language.load_tokenizer(find("someone/gpt"))


def test_a_mirrors_plain_404_means_that_a_file_is_absent(monkeypatch):
    def metadata(url, timeout):
        if Path(url).name != "config.json":
            response = Mock(status_code=404, headers={})  # Its class depends on the hub's release.
            raise huggingface_hub.errors.HfHubHTTPError("Not found", response=response)

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", metadata)
    assert is_language_model(find("someone/llama"))


def test_a_spare_key_is_ignored_and_named(folder, caplog):
    """Released GPT-Neo checkpoints have this one."""
    config = GPTNeoConfig(
        vocab_size=50, hidden_size=16, num_layers=1, num_heads=2, attention_types=[[["global"], 1]]
    )
    randomize(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    spare = "transformer.h.0.attn.attention.masked_bias"
    edit_weights(folder / "model.safetensors", lambda held: held | {spare: torch.tensor(-1e9)})
    assert_same_network(load(folder), AutoModelForCausalLM.from_pretrained(folder))
    assert f"ignores: '{spare}'" in caplog.text


def test_transformers_chooses_the_class(folder):
    """A Mistral config with `layer_types` is Ministral's."""
    layers = ["full_attention", "sliding_attention"]
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    edit_json(folder / "config.json", **mistral, layer_types=layers, sliding_window=4)
    model = load(folder)
    assert type(model).__name__ == "MinistralForCausalLM"
    assert_same_network(model, AutoModelForCausalLM.from_pretrained(folder))


def test_a_tokenizer_that_names_the_wrong_class_keeps_its_spaces(folder, hub_cache):
    """DeepSeek's Llama distillations call their byte-level tokenizer a LlamaTokenizerFast."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    saved = Tokenizer(models.BPE({name: n for n, name in enumerate(alphabet)}, []))
    saved.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    saved.decoder = decoders.ByteLevel()
    saved.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", legacy=True)
    hub_cache(repo := "deepseek-ai/DeepSeek-R1-Distill-Llama-8B", folder)
    text = "two words\n"
    assert AutoTokenizer.from_pretrained(repo).encode(text) == saved.encode(text).ids
    for source in (repo, folder):
        tokenizer = language.load_tokenizer(find(source))
        assert tokenizer.encode(text) == saved.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_variants(tmp_path):
    tiny_llama().half().save_pretrained(tmp_path, variant="fp16", max_shard_size="20KB")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, variant="fp16", dtype=torch.float32)
    assert_same_network(load(tmp_path), stock)
    (save_llama(tmp_path / "plain") / "model.safetensors").rename(tmp_path / "model.safetensors")
    assert_same_network(load(tmp_path), tiny_llama())
    assert_same_network(load(tmp_path, variant="fp16"), stock)


def test_configs_may_have_a_bom(folder):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same_network(load(folder), tiny_llama())
    assert language.load_tokenizer(find(folder)).encode("a") == [97]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "home_made"}, "runs no custom code"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "not a causal language"),
        ({"quantization_config": {"bits": 4}}, "is quantized"),
        ({"hidden_size": "wide"}, "transformers cannot load"),
        ({"num_hidden_layers": 10**6}, "the limit is 1000"),
        ({"num_hidden_layers": 3}, "Missing: 'model.layers.2."),
        ({"intermediate_size": 40}, "Of the wrong shape: model.layers.0.mlp"),
        ({"vocab_size": 10**12}, "GiB in float32"),
    ],
)
def test_a_config_that_does_not_serve_is_explained(folder, change, message):
    edit_json(folder / "config.json", **change)
    with refused(message):
        load(folder)


def test_code_that_a_model_names_is_not_run(folder):
    (folder / "custom.py").write_text("raise SystemExit('ran')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(folder / "config.json", auto_map=classes, attn_implementation="someone/kernel")
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Slow", None]})
    assert_same_network(load(folder), tiny_llama())
    assert language.load_tokenizer(find(folder)).encode("a") == [97]


def test_damaged_weights_and_pickled_objects_are_refused(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-20])
    with refused("transformers cannot load"):
        load(folder)
    path.unlink()
    torch.save(tiny_llama().state_dict(), folder / "pytorch_model.bin")
    assert_same_network(load(folder), tiny_llama())
    torch.save({"rate": Fraction(1, 2)}, folder / "pytorch_model.bin")
    with refused("could run code"):
        load(folder)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, {"profile": remapping(drop=["x"])}, "remap_keys acts on denoisers"),
        (None, {"vae": "demo"}, "has no VAE"),
        (None, {"heads": 2}, "is for checkpoint files"),
        (None, {"layers": 1}, "random:qwen3-30b-a3b. Leave it out"),
        ("random:llama-2-7b", {"layers": 33}, "from 1 to 32"),
        ("random:llama-2-7b", {"layers": True}, "from 1 to 32"),
        ("random:llama2-70b", {}, "Did you mean 'random:llama-2-70b'"),
    ],
)
def test_bad_arguments_are_explained(folder, source, options, message):
    with refused(message):
        load(source or folder, **options)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("llama-2-7b", 6.74), ("llama-2-70b", 68.98), ("qwen3-8b", 8.19), ("qwen3-30b-a3b", 30.53)],
)
def test_random_models_have_the_published_sizes(name, billions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(seeded_language.config(f"random:{name}"))
    assert round(model.num_parameters() / 1e9, 2) == billions


@pytest.mark.parametrize("name", ["qwen3-8b", "qwen3-30b-a3b"])
def test_a_shortened_qwen3_generates_and_can_be_saved(monkeypatch, tmp_path, name):
    family, preset = find_preset(f"random:{name}")
    narrow = preset.config | family.tiny | {"num_hidden_layers": preset.depth}
    monkeypatch.setitem(family.presets, name, replace(preset, config=narrow))
    model, tokens = load(f"random:{name}", layers=12), torch.arange(9)[None]
    assert len(model.model.layers) == 12 and model.config.rope_parameters["rope_theta"] == 1e6
    assert 1 < model(tokens).logits.std() < 4
    model.save_pretrained(tmp_path)
    texts = (each.generate(tokens, max_new_tokens=3) for each in (model, load(tmp_path)))
    assert torch.equal(*texts)


def test_a_random_llama_is_seeded_and_is_an_ordinary_model(monkeypatch, tmp_path):
    shrink_random_llamas(monkeypatch)
    state = torch.get_rng_state()
    model = load("Random:Llama-2-7B", layers=2)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.generation_config.eos_token_id is None
    first, second = (layer.self_attn.q_proj.weight for layer in model.model.layers)
    assert not torch.equal(first, second)

    model.save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text())["num_hidden_layers"] == 2
    halved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", dtype=torch.float16)
    assert_same_network(load("random:llama-2-7b", layers=2, dtype="float16"), halved)


def test_80_random_layers_stay_far_inside_float16(monkeypatch):
    shrink_random_llamas(monkeypatch)
    model = load("random:llama-2-70b", dtype="float16")
    result = model(torch.arange(20)[None], output_hidden_states=True)
    assert len(result.hidden_states) == 81
    assert torch.stack(result.hidden_states).abs().max() < 100
    assert 1 < result.logits.std() < 4


def test_the_placeholder_tokenizer_takes_any_text_and_any_token():
    tokenizer = language.load_tokenizer(find("random:llama-2-7b"))
    text = "né #300 <0x41>\n🙂"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode([*text.encode(), 31_999]) == f"{text} #31999"
