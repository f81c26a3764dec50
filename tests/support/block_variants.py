"""Each variant of the models that have fused blocks: its class, its config and a call of it."""

import diffusers
import torch

from optpipe.runtime.compat import tree_leaves, tree_map_only
from tests.support import zoo
from tests.support import zoo_inputs as layouts
from tests.support.zoo_inputs import CHANNELS, TEXT_DIM, WIDTH, Draw

FLUX2, Z_IMAGE = "Flux2Transformer2DModel", "ZImageTransformer2DModel"
QWEN, WAN = "QwenImageTransformer2DModel", "WanTransformer3DModel"
QWEN_CONTROLNET = "QwenImageControlNetModel"


def flux2(d, **more):
    return layouts.flux(d, axes=4, **more)


def flux2_with_reference(d):
    call = flux2(d, guidance=d.each(4.0))
    reference = call["img_ids"] + torch.tensor([10, 0, 0, 0])
    return call | {
        "hidden_states": torch.cat([call["hidden_states"], d.tokens()], 1),
        "img_ids": torch.cat([call["img_ids"], reference])[None],
    }


def z_image(d, **more):
    return {"x": list(d.image()[:, :, None]), "t": d.time(1), "cap_feats": list(d.text()), **more}


def z_image_ragged(d):
    """Prompts and images that still differ in length after their padding to 32."""
    small, large = d.image()[0, :, None], d.normal(CHANNELS, 1, 12, 16)[0]
    return z_image(d, x=[small, large], cap_feats=[d.normal(40, TEXT_DIM)[0], d.text()[0]])


def z_image_omni(d):
    return z_image(
        d,
        x=[list(pair) for pair in d.normal(2, CHANNELS, 1, d.height, d.width)],
        cap_feats=[list(pair) for pair in d.normal(2, d.length, TEXT_DIM)],
        siglip_feats=[[features, None] for features in d.normal(2, 3, 16)],
        image_noise_mask=[[0, 1]] * d.batch,
    )


def qwen_edit(d, prompts=None):
    shapes = [[(1, d.rows, d.columns), (1, 2, 3)]] * (prompts or d.batch)
    tokens = d.normal(d.patches + 6, CHANNELS)
    return layouts.qwen(d) | {"hidden_states": tokens, "img_shapes": shapes}


def wan_image(d):
    text, image = d.normal(512, TEXT_DIM), d.normal(5, 16)
    return d.call(d.video(), encoder_hidden_states=text, encoder_hidden_states_image=image)


def wan_by_token(d):
    """The first frame is given, and so has no noise."""
    timestep = d.time()[:, None] * (torch.arange(d.video_patches) >= d.patches)
    return d.call(d.video(), timestep=timestep)


VARIANTS = {
    "klein": (FLUX2, {}, flux2),
    "FLUX.2 dev, a reference image": (FLUX2, {"guidance_embeds": True}, flux2_with_reference),
    "Z-Image": (Z_IMAGE, {}, z_image),
    "Z-Image, ragged": (Z_IMAGE, {}, z_image_ragged),
    "Z-Image, no qk norm": (Z_IMAGE, {"qk_norm": False}, z_image),
    "Z-Image, ControlNet": (
        Z_IMAGE,
        {},
        lambda d: z_image(d, controlnet_block_samples={0: d.normal(64, 48)}),
    ),
    "Z-Image Omni": (Z_IMAGE, {"siglip_feat_dim": 16}, z_image_omni),
    "Qwen-Image": (QWEN, {}, lambda d: layouts.qwen(d) | {"encoder_hidden_states_mask": None}),
    "Qwen-Image, masks": (QWEN, {}, layouts.qwen),
    "Qwen-Image, ControlNet": (
        QWEN,
        {},
        lambda d: layouts.qwen(d, controlnet_block_samples=[d.tokens(WIDTH)]),
    ),
    "Qwen-Image's ControlNet": (
        QWEN_CONTROLNET,
        {},
        lambda d: layouts.qwen(d, controlnet_cond=d.tokens(), conditioning_scale=0.7),
    ),
    "Qwen-Image Edit": (QWEN, {}, qwen_edit),
    "Qwen-Image Edit 2511": (QWEN, {"zero_cond_t": True}, qwen_edit),
    "Qwen-Image Edit 2511, one prompt": (QWEN, {"zero_cond_t": True}, lambda d: qwen_edit(d, 1)),
    "Qwen-Image Layered": (
        QWEN,
        {"use_additional_t_cond": True, "use_layer3d_rope": True},
        lambda d: qwen_edit(d) | {"additional_t_cond": d.integers(2)},
    ),
    "Wan": (WAN, {}, layouts.video),
    "Wan, no norm before the prompt": (WAN, {"cross_attn_norm": False}, layouts.video),
    "Wan, image to video": (WAN, {"image_dim": 16, "added_kv_proj_dim": WIDTH}, wan_image),
    "Wan, a timestep for each token": (WAN, {}, wan_by_token),
}


def build(variant, device="cpu", dtype=torch.float32):
    """With the layers in float32 that `from_pretrained` would leave so."""
    name, config, _ = VARIANTS[variant]
    make = zoo.build if name in zoo.ZOO else lambda name: zoo.tiny(getattr(diffusers, name))
    model = make(name, **config).to(device)
    kept = set(model._keep_in_fp32_modules or ())
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        if kept.isdisjoint(path.split(".")):
            tensor.data = tensor.data.to(dtype)
    return model


def denoise(variant, model, dtype=torch.float32):
    """All of its outputs, in one vector. Timesteps and positions stay in float32."""
    device = next(model.parameters()).device

    def placed(name, value):
        casts = name not in ("t", "timestep") and not name.endswith("_ids")
        return tree_map_only(
            torch.Tensor,
            lambda t: t.to(device, dtype if casts and t.is_floating_point() else None),
            value,
        )

    given = {name: placed(name, value) for name, value in VARIANTS[variant][2](Draw(0, 2)).items()}
    with torch.no_grad():
        return torch.cat([out.flatten() for out in tree_leaves(model(**given, return_dict=False))])
