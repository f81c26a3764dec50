"""The decoders of `AutoencoderKL` and of Wan's VAE, and of the VAEs that borrow them."""

from optpipe.families.declaration import Family

FAMILY = Family(
    name="Decoder",
    classes=("diffusers.models.autoencoders.vae:Decoder",),
    fused="optpipe.families.vae.fused:FusedDecoder",
)
CAUSAL = Family(
    name="CausalDecoder",
    classes=(
        "diffusers.models.autoencoders.autoencoder_kl_wan:WanDecoder3d",
        "diffusers.models.autoencoders.autoencoder_kl_qwenimage:QwenImageDecoder3d",
        "diffusers.models.autoencoders.autoencoder_kl_qwenimage21:QwenImage21Decoder3d",
    ),
    fused="optpipe.families.vae.causal:FusedCausalDecoder",
)
