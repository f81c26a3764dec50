"""FLUX.2 dev and klein, with reference images. klein KV gets the generic tier."""

from optpipe.families.declaration import TINY_HEADS, Family, Preset, Prompt
from optpipe.families.flux import SHIFTED

FAMILY = Family(
    name="Flux2",
    classes=("Flux2Transformer2DModel",),
    fused="optpipe.families.flux2.fused:FusedFlux2",
    presets={
        "flux2-klein-4b": Preset(
            {
                "num_layers": 5,
                "num_single_layers": 20,
                "num_attention_heads": 24,
                "joint_attention_dim": 7680,
                "guidance_embeds": False,
            },
            "Flux2KleinPipeline",
            SHIFTED,
            ("AutoencoderKLFlux2", {}),
            {"is_distilled": True},
            depths=("num_layers", "num_single_layers"),
        )
    },
    prompt=Prompt(512, "joint_attention_dim"),
    tiny={
        **TINY_HEADS,
        "num_single_layers": 2,
        "joint_attention_dim": 24,
        "axes_dims_rope": [4] * 4,
    },
)
