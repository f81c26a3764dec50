"""A family's preset, with its tiny config and a small VAE."""

import inspect
from dataclasses import replace

import torch

from optpipe.families.declaration import import_class
from optpipe.families.registry import find_preset
from optpipe.loading.seeded import assemble
from optpipe.loading.seeded_prompts import seeded_prompt
from tests.support.models import randomize

_KL = {"block_out_channels": [8] * 4, "norm_num_groups": 4, "layers_per_block": 1}
_CAUSAL = {"base_dim": 4, "num_res_blocks": 1}
_SMALL_VAES = {
    "AutoencoderKLQwenImage": _CAUSAL,
    "AutoencoderKLWan": _CAUSAL,
    "AutoencoderDC": {
        f"{half}_{setting}": value
        for half in ("encoder", "decoder")
        for setting, value in (("block_out_channels", [32] * 6), ("layers_per_block", [1] * 6))
    },
}


def _tiny(family, preset):
    vae, config = preset.vae
    vae = vae, config | _SMALL_VAES.get(vae, _KL)
    return replace(preset, config=preset.config | family.tiny, vae=vae)


def shrink(monkeypatch, source):
    family, preset = find_preset(source)
    monkeypatch.setitem(family.presets, source.removeprefix("random:"), _tiny(family, preset))
    return source


def tiny_pipeline_of(family):
    preset = _tiny(family, next(iter(family.presets.values())))
    parts = (family.classes[0], preset.config), preset.vae
    pipe = assemble(preset, *(randomize(import_class(name)(**config)) for name, config in parts))
    pipe.set_progress_bar_config(disable=True)
    return pipe


def sample(pipe, text="a cat", steps=2):
    accepted = inspect.signature(pipe.__call__).parameters
    small = {"num_frames": 5, "use_resolution_binning": False, "height": 32, "width": 32}
    return (
        pipe(
            **seeded_prompt(pipe, [text]),
            **{name: value for name, value in small.items() if name in accepted},
            num_inference_steps=steps,
            output_type="pt",
            generator=torch.Generator().manual_seed(0),
        )[0]
        .float()
        .cpu()
    )
