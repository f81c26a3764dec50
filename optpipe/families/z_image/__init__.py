"""Z-Image Base, Turbo and Omni, and their ControlNets."""

from optpipe.families.declaration import FLOW, Family, Preset, Prompt
from optpipe.families.flux import VAE

FAMILY = Family(
    name="ZImage",
    classes=("ZImageTransformer2DModel",),
    fused="optpipe.families.z_image.fused:FusedZImage",
    presets={
        "z-image-turbo": Preset(
            {"n_layers": 30, "axes_lens": [1536, 512, 512]},
            "ZImagePipeline",
            (FLOW, {"shift": 3.0}),
            VAE,
            depths=("n_layers",),
        )
    },
    prompt=Prompt(40, "cap_feat_dim", as_list=True),
    tiny={
        "n_layers": 2,
        "dim": 48,
        "n_heads": 3,
        "n_kv_heads": 3,
        "cap_feat_dim": 24,
        "axes_dims": [8, 4, 4],
    },
)

CONTROLNET = Family(
    name="ZImageControlNet",
    classes=("ZImageControlNetModel",),
    fused="optpipe.families.z_image.controlnet:FusedZImageControlNet",
)
