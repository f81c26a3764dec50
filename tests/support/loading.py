"""An offline hub, and editing and loading saved models."""

import json
import re
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import optpipe
from optpipe.errors import InputError

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture(autouse=True)
def hub_cache(monkeypatch, tmp_path):
    """Takes the hub offline. Call it to put a folder into its cache under a hub id."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def add(repo, folder):
        root = tmp_path / "hub" / f"models--{repo.replace('/', '--')}"
        shutil.copytree(folder, root / "snapshots" / ("a" * 40))
        (root / "refs").mkdir()
        (root / "refs/main").write_text("a" * 40)

    return add


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(path, edit):
    save_file({key: value.clone() for key, value in edit(load_file(path)).items()}, path)


def load(source=None, **options):
    return optpipe.load(source, **{"device": "cpu", **options})


def remapping(**options):
    return {"rules": [{"remap_keys": options}]}


def refused(message):
    return pytest.raises(InputError, match=re.escape(message))


def images(pipe):
    generator = torch.Generator().manual_seed(0)
    return pipe([3], num_inference_steps=2, generator=generator, output_type="pt").images


def assert_same_network(actual, expected):
    assert type(actual) is type(expected)
    assert not any(module.training for module in actual.modules())
    for tensors in ("named_parameters", "named_buffers"):
        pair = (dict(getattr(model, tensors)()) for model in (actual, expected))
        torch.testing.assert_close(*pair, rtol=0, atol=0)
