"""CogView4."""

from optpipe.families.declaration import FLOW, TINY_HEADS, VAE_16, Family, Preset, Prompt, kl_vae

_SHIFTS = {"base_shift": 0.25, "max_shift": 0.75, "time_shift_type": "linear"}
_VAE = {"block_out_channels": [128, 512, 1024, 1024], "layers_per_block": 3, "scaling_factor": 1.0}

FAMILY = Family(
    name="CogView4",
    classes=("CogView4Transformer2DModel",),
    presets={
        "cogview4-6b": Preset(
            {"num_layers": 28, "num_attention_heads": 32, "attention_head_dim": 128},
            "CogView4Pipeline",
            (FLOW, {"use_dynamic_shifting": True, **_SHIFTS}),
            kl_vae(**VAE_16, **_VAE, mid_block_add_attention=False),
        )
    },
    prompt=Prompt(48, "text_embed_dim", negative_tokens=16),
    tiny={**TINY_HEADS, "text_embed_dim": 24, "time_embed_dim": 16},
)
