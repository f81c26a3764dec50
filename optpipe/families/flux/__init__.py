"""FLUX.1 dev and schnell."""

from optpipe.families.declaration import FLOW, TINY_HEADS, VAE_16, Family, Preset, Prompt, kl_vae

VAE = kl_vae(**VAE_16, scaling_factor=0.3611, shift_factor=0.1159)
SHIFTED = FLOW, {"shift": 3.0, "use_dynamic_shifting": True}
_BLOCKS = {"num_layers": 19, "num_single_layers": 38}

FAMILY = Family(
    name="Flux",
    classes=("FluxTransformer2DModel",),
    fused="optpipe.families.flux.fused:FusedFlux",
    context_parallel="optpipe.families.flux.context_parallel:SplitTokens",
    presets={
        "flux-dev": Preset(
            _BLOCKS | {"guidance_embeds": True}, "FluxPipeline", SHIFTED, VAE, depths=(*_BLOCKS,)
        ),
        "flux-schnell": Preset(_BLOCKS, "FluxPipeline", vae=VAE, depths=(*_BLOCKS,)),
    },
    prompt=Prompt(
        512, "joint_attention_dim", lambda config: config.pooled_projection_dim, is_guided=False
    ),
    tiny={
        **TINY_HEADS,
        "in_channels": 16,
        "num_single_layers": 2,
        "joint_attention_dim": 24,
        "pooled_projection_dim": 16,
        "guidance_embeds": True,
        "axes_dims_rope": (4, 6, 6),
    },
)
