"""Large-DiT (DiT-Llama), as `optpipe.models` holds it."""

from optpipe.families.declaration import Family, Preset, kl_vae
from optpipe.families.dit import DDIM

SIZES = {"600m": (16, 1536), "3b": (32, 3072), "7b": (32, 4096)}
"""The published depths and widths."""

FAMILY = Family(
    name="LargeDiT",
    classes=("optpipe.models:LargeDiTModel",),
    fused="optpipe.families.large_dit.fused:FusedLargeDiT",
    sampler="optpipe.families.large_dit.fused:LargeDiTSampler",
    loader="optpipe.loading.originals.large_dit:LargeDiTLoader",
    joined=("optpipe.models:RotaryAttention", "optpipe.models:SwiGLU"),
    presets={
        f"large-dit-{size}": Preset(
            {"num_layers": depth, "width": width},
            "optpipe.models:LargeDiTPipeline",
            DDIM,
            kl_vae(sample_size=256),
            depths=(),
        )
        for size, (depth, width) in SIZES.items()
    },
    tiny={
        "width": 48,
        "num_layers": 2,
        "num_attention_heads": 4,
        "feed_forward_width": 80,
        "sample_size": 8,
    },
)
