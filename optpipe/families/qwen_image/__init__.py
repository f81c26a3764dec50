"""Qwen-Image, Edit, Edit Plus, Layered and their ControlNets. 2.1 gets the generic tier."""

from optpipe.families.declaration import FLOW, TINY_HEADS, Family, Preset, Prompt

_SHIFTS = {"max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}

FAMILY = Family(
    name="QwenImage",
    classes=("QwenImageTransformer2DModel", "QwenImageControlNetModel"),
    fused="optpipe.families.qwen_image.fused:FusedQwenImage",
    presets={
        "qwen-image": Preset(
            {"num_layers": 60},
            "QwenImagePipeline",
            (FLOW, {"use_dynamic_shifting": True, **_SHIFTS}),
            ("AutoencoderKLQwenImage", {}),
        )
    },
    prompt=Prompt(40, "joint_attention_dim", negative_tokens=6),
    tiny={**TINY_HEADS, "joint_attention_dim": 24, "axes_dims_rope": [8, 4, 4]},
)
