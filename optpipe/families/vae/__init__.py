"""The decoder of `AutoencoderKL`, and of the VAEs that borrow it."""

from optpipe.families.declaration import Family

FAMILY = Family(
    name="Decoder",
    classes=("diffusers.models.autoencoders.vae:Decoder",),
    fused="optpipe.families.vae.fused:FusedDecoder",
)
