"""Pipelines on disk, for tests of the command line."""

import string

import pytest
import torch
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from tests.support import text_to_image, unets, video_pipelines
from tests.support.cli_harness import Cli
from tests.support.models import randomize, tiny_pipeline


def sd_that_reads():
    """Stable Diffusion with a text encoder, and a token for each letter."""
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {
        token: n for n, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])
    }
    config = CLIPTextConfig(
        vocab_size=len(vocabulary),
        hidden_size=unets.PROMPT_WIDTH,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    pipe = unets.tiny_sd()
    pipe.register_modules(
        text_encoder=randomize(CLIPTextModel(config)),
        tokenizer=CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=12),
    )
    return pipe


BUILDERS = {
    "flux": text_to_image.tiny_flux,
    "sd3": text_to_image.tiny_sd3,
    "pixart": text_to_image.tiny_pixart,
    "sd": sd_that_reads,
    "sdxl": unets.tiny_sdxl,
    "ddpm": unets.tiny_ddpm,
    "dit": tiny_pipeline,
    **video_pipelines.BUILDERS,
}
FLAGS = {
    "pixart": ("--prompt", "a cat", "--size", 16, "--arg", "use_resolution_binning=false"),
    **dict.fromkeys(("flux", "sd3"), ("--prompt", "a cat", "--size", 16)),
    **dict.fromkeys(("sd", "sdxl"), ("--prompt", "a cat")),
    **dict.fromkeys(video_pipelines.BUILDERS, ("--prompt", "a cat", "--size", "64x32")),
}


class Models(Cli):
    def folder(self, name):
        """Saved when it is first asked for."""
        if not (self.model / name).exists():
            BUILDERS[name]().save_pretrained(self.model / name)
        return self.model / name

    def run(self, name, *flags, status=0):
        """A later flag overrides these, except that --prompt and --arg add."""
        quick = "--model", self.folder(name), "--steps", 2, "--device", "cpu", *FLAGS.get(name, ())
        return self("run", *quick, *flags, status=status)


@pytest.fixture(name="models")
def models_fixture(capsys, monkeypatch, tmp_path, tmp_path_factory):
    """The command line in an empty folder. All tests share the saved models."""
    monkeypatch.chdir(tmp_path)
    return Models(capsys, tmp_path_factory.getbasetemp() / "saved pipelines")


def stock_images(pipe, **arguments):
    """What `Models.run` should save."""
    generator = torch.Generator().manual_seed(0)
    images = pipe(num_inference_steps=2, generator=generator, output_type="np", **arguments).images
    return images.transpose(0, 3, 1, 2)
