"""DiT (Peebles and Xie, 2023)."""

from optpipe.families.declaration import TINY_HEADS, Family, Preset, kl_vae

NULL_LABEL = 1000
"""The label that DiTPipeline passes for "no class", whatever the model."""
DDIM = "DDIMScheduler", {"beta_schedule": "linear", "clip_sample": False}

FAMILY = Family(
    name="DiT",
    classes=("DiTTransformer2DModel",),
    fused="optpipe.families.dit.fused:FusedDiT",
    sampler="optpipe.families.dit.sampler:DiTSampler",
    loader="optpipe.loading.originals.dit:DiTLoader",
    null_label=NULL_LABEL,
    presets={
        f"dit-xl-2-{size}": Preset(
            {"out_channels": 8, "sample_size": size // 8},
            "DiTPipeline",
            DDIM,
            kl_vae(sample_size=size),
            depths=(),
            drawn_on_cpu=True,
        )
        for size in (256, 512)
    },
    tiny={**TINY_HEADS, "attention_head_dim": 24, "sample_size": 8, "out_channels": 8},
)
