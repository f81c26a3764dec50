"""Stable Diffusion 3 and 3.5."""

from optpipe.families.declaration import FLOW, TINY_HEADS, VAE_16, Family, Preset, Prompt, kl_vae

FAMILY = Family(
    name="SD3",
    classes=("SD3Transformer2DModel",),
    fused="optpipe.families.sd3.fused:FusedSD3",
    presets={
        "sd3-medium": Preset(
            {
                "num_layers": 24,
                "num_attention_heads": 24,
                "caption_projection_dim": 1536,
                "pos_embed_max_size": 192,
            },
            "StableDiffusion3Pipeline",
            (FLOW, {"shift": 3.0}),
            kl_vae(**VAE_16, scaling_factor=1.5305, shift_factor=0.0609),
        )
    },
    prompt=Prompt(333, "joint_attention_dim", lambda config: config.pooled_projection_dim),
    tiny={
        **TINY_HEADS,
        "num_layers": 3,
        "sample_size": 8,
        "joint_attention_dim": 24,
        "caption_projection_dim": 32,
        "pooled_projection_dim": 16,
        "pos_embed_max_size": 12,
    },
)
