"""Wan 2.1 and 2.2, from text or an image to video. VACE and Animate get the generic tier."""

from optpipe.families.declaration import FLOW_SIGMAS, TINY_HEADS, Family, Part, Preset, Prompt

_PARTS: tuple[str, Part, Part] = (
    "WanPipeline",
    ("UniPCMultistepScheduler", FLOW_SIGMAS),
    ("AutoencoderKLWan", {}),
)

FAMILY = Family(
    name="Wan",
    classes=("WanTransformer3DModel",),
    fused="optpipe.families.wan.fused:FusedWan",
    presets={
        "wan-1.3b": Preset({"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}, *_PARTS),
        "wan-a14b": Preset(
            {"num_layers": 40}, *_PARTS, {"boundary_ratio": 0.875}, second_expert="transformer_2"
        ),
    },
    prompt=Prompt(512, "text_dim"),
    tiny={**TINY_HEADS, "text_dim": 24, "ffn_dim": 64},
)
