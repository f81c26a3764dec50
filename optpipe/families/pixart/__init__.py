"""PixArt alpha and Sigma."""

from optpipe.families.declaration import TINY_HEADS, Family, Preset, kl_vae

FAMILY = Family(
    name="PixArt",
    classes=("PixArtTransformer2DModel",),
    fused="optpipe.families.pixart.fused:FusedPixArt",
    presets={
        "pixart-sigma": Preset(
            {
                "num_layers": 28,
                "caption_channels": 4096,
                "interpolation_scale": 2,
                "use_additional_conditions": False,
            },
            "PixArtSigmaPipeline",
            ("DPMSolverMultistepScheduler", {}),
            kl_vae(scaling_factor=0.13025, force_upcast=False),
        )
    },
    tiny={
        **TINY_HEADS,
        "attention_head_dim": 24,
        "sample_size": 8,
        "cross_attention_dim": 48,
        "caption_channels": 24,
        "use_additional_conditions": False,
    },
)
