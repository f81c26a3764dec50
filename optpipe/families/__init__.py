"""What optpipe knows of particular models. Only a family's fused forward imports torch."""

from optpipe.families.declaration import Family, Preset, Prompt, kl_vae

__all__ = ["Family", "Preset", "Prompt", "kl_vae"]
