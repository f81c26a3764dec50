"""What the dtype `auto` means for a checkpoint."""

import json
from argparse import Namespace
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

import optpipe
from optpipe import loading
from tests.support.loading import (
    edit_json,
)
from tests.support.models import tiny_pipeline, tiny_transformer
from tests.support.saved_pipelines import BUILDERS
from tests.support.text_harness import tiny_llama


@pytest.fixture
def auto(monkeypatch):
    """The dtype that a source gets on a GPU of the given compute capability."""

    def chosen(source, capability=(8, 0), **options):
        monkeypatch.setattr(loading, "choose_device", lambda device: torch.device("cuda"))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        return loading.resolve(source, **options)[1].dtype

    return chosen


@pytest.mark.parametrize("safetensors", [True, False])
def test_a_pipeline_that_stores_bfloat16(auto, tmp_path, hub_cache, safetensors):
    pipe, folder = tiny_pipeline(), tmp_path / "dit"
    pipe.save_pretrained(folder, safe_serialization=safetensors, variant="fp32")
    assert auto(folder) == torch.float16
    pipe.transformer.bfloat16()
    pipe.save_pretrained(folder, safe_serialization=safetensors, max_shard_size="50KB")
    hub_cache("someone/dit", folder)
    assert auto(folder) == auto("someone/dit") == torch.bfloat16
    assert auto(folder, variant="fp32") == torch.float16
    assert auto(folder, capability=(7, 5)) == auto(folder, dtype="fp16") == torch.float16


def test_a_text_encoder_counts(auto, tmp_path):
    BUILDERS["sd"]().save_pretrained(tmp_path)
    assert auto(tmp_path) == torch.float16
    edit_json(tmp_path / "text_encoder/config.json", dtype="bfloat16")
    assert auto(tmp_path) == torch.bfloat16


@pytest.mark.parametrize(
    ("stored", "declared", "expected"),
    [
        (torch.float32, {}, torch.float16),
        (torch.float32, {"torch_dtype": "bfloat16"}, torch.bfloat16),
        (torch.float32, {"text_config": {"dtype": "bfloat16"}}, torch.bfloat16),
        (torch.bfloat16, {}, torch.bfloat16),
    ],
)
def test_a_language_model(auto, tmp_path, stored, declared, expected):
    tiny_llama().to(stored).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", dtype=None, **declared)
    assert auto(tmp_path) == expected


def test_checkpoint_files_and_random_models(auto, tmp_path):
    torch.save(tiny_transformer().state_dict(), tmp_path / "float.pt")
    torch.save({"ema": tiny_transformer().bfloat16().state_dict()}, tmp_path / "brain.pt")
    assert auto(tmp_path / "float.pt") == auto("random:flux-dev") == auto("demo") == torch.float16
    assert auto(tmp_path / "brain.pt") == torch.bfloat16
    torch.save(Namespace(precision="bf16"), tmp_path / "model_args.pth")
    assert auto(tmp_path / "float.pt") == torch.bfloat16


def test_inspecting_asks_the_hub_for_headers_alone(auto, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))

    def metadata(url, timeout):
        if not url.endswith("main/config.json"):
            raise huggingface_hub.errors.EntryNotFoundError(url)

    header = SimpleNamespace(parameter_count={"BF16": 9, "F32": 1})
    for name, stub in {
        "get_hf_file_metadata": metadata,
        "list_repo_files": lambda repo: ["config.json", "model.safetensors"],
        "hf_hub_download": lambda repo, name, **_: tmp_path / name,
        "parse_safetensors_file_metadata": lambda repo, name: header,
    }.items():
        monkeypatch.setattr(huggingface_hub, name, stub)
    assert auto("someone/llama") == torch.bfloat16


@pytest.mark.gpu
def test_a_bfloat16_model_loads_as_such(tmp_path):
    tiny_llama().bfloat16().save_pretrained(tmp_path)
    is_ampere = torch.cuda.get_device_capability() >= (8, 0)
    assert optpipe.load(tmp_path).dtype == (torch.bfloat16 if is_ampere else torch.float16)
