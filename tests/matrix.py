"""Which rule works on which family. It is a table of docs/models.md."""

import re
from functools import partial

import torch

from optpipe.families import flux2, qwen_image, wan, z_image
from optpipe.families.registry import BUILT_IN
from tests.support import calls, llamas, models, presets, text_to_image, unets

STEPS = 6  # Enough for cache_steps to skip one.


def logits(model):
    """Of the prompt alone, and then of the first step, which a lossy rule cannot lead astray."""
    with torch.no_grad():
        prompt = model(**llamas.prompts((5,), model.device)).logits[0]
    only_one = {"prefix_allowed_tokens_fn": lambda *_: [7], "new": 2}
    return torch.cat([prompt, *llamas.generate(model, **only_one).logits])


def from_preset(family):
    return partial(presets.tiny_pipeline_of, family), partial(presets.sample, steps=STEPS)


FAMILIES = {
    "DiT": (models.tiny_pipeline, partial(calls.generate, steps=STEPS)),
    "Large-DiT": (models.tiny_large_dit, partial(calls.generate, steps=STEPS)),
    "FLUX": (text_to_image.tiny_flux, partial(text_to_image.paint, steps=STEPS)),
    "SD3": (text_to_image.tiny_sd3, partial(text_to_image.paint, steps=STEPS)),
    "PixArt": (text_to_image.tiny_pixart, partial(text_to_image.paint, steps=STEPS)),
    "FLUX.2": from_preset(flux2.FAMILY),
    "Z-Image": from_preset(z_image.FAMILY),
    "Qwen-Image": from_preset(qwen_image.FAMILY),
    "Wan": from_preset(wan.FAMILY),
    "SD, SDXL": (unets.tiny_sdxl, partial(unets.paint, steps=STEPS)),
    "DDPM": (unets.tiny_ddim, partial(unets.paint, steps=STEPS)),
    "Llama": (llamas.tiny, logits),
    "Other causal": (partial(llamas.tiny, "Cohere"), logits),
}
UNFUSED = {each.name: from_preset(each) for each in BUILT_IN if each.prompt and not each.fused}
EVERY = set(FAMILIES)
TEXT = {"Llama", "Other causal"}
TRANSFORMERS = EVERY - TEXT - {"SD, SDXL", "DDPM"}

# The last rule of each list is the row's.
ROWS = {
    "`concat_qkv`": (["concat_qkv"], EVERY - {"Other causal"}),
    "`simplify_blocks`": (["simplify_blocks"], EVERY - {"Other causal"}),
    "`hoist_conditioning`": (["hoist_conditioning"], TRANSFORMERS | {"SD, SDXL"}),
    "`fuse_kernels`": (["fuse_kernels"], EVERY - {"Other causal"}),
    "`preallocate_cache`": (["preallocate_cache"], TEXT),
    "`cuda_graph`": (["preallocate_cache", "cuda_graph"], EVERY),
    "`compile`": (["concat_qkv", "fuse_kernels", "compile"], EVERY),
    "`quantize`, fp8 (lossy)": (["concat_qkv", "fuse_kernels", "quantize"], EVERY),
    "`quantize`, int8 (lossy)": (["concat_qkv", "fuse_kernels", "quantize"], EVERY),
    "`cache_steps` (lossy)": (["cache_steps"], EVERY - TEXT),
}
NEEDED_OPTION = {("`compile`", "Z-Image"): "blocks"}  # Its forward fills a table as it runs.
UNFUSED_ROWS = [row for row in ROWS if re.search("concat_qkv|cuda_graph|quantize|cache_steps", row)]
"""What they get, as any transformer does. The table has no columns for them."""


def cell(row, family):
    if option := NEEDED_OPTION.get((row, family)):
        return f"with `{option}`"
    return "yes" if family in ROWS[row][1] else ""
