"""What each kind of model computes. Rules reach the families only through this module."""

from collections.abc import Iterator

from torch import nn

from optpipe.families.dit import FusedDiT
from optpipe.families.dit_sampler import DiTSampler
from optpipe.families.flux import FusedFlux
from optpipe.families.large_dit import FusedLargeDiT, LargeDiTSampler
from optpipe.families.llama import FusedLlama
from optpipe.families.pixart import FusedPixArt
from optpipe.families.sd3 import FusedSD3
from optpipe.families.shared.fused import FusedForward
from optpipe.families.shared.staged import StagedForward
from optpipe.families.unet import FusedPromptedUNet, FusedUNet
from optpipe.families.vae import FusedDecoder
from optpipe.runtime.hooks import is_wrapped
from optpipe.runtime.target import Target, why_only_encodes

Family = type[FusedForward]

TRANSFORMER_DENOISERS: tuple[Family, ...] = (
    FusedDiT,
    FusedLargeDiT,
    FusedFlux,
    FusedSD3,
    FusedPixArt,
)
DENOISERS: tuple[Family, ...] = (*TRANSFORMER_DENOISERS, FusedPromptedUNet)
TRANSFORMERS: tuple[Family, ...] = (*DENOISERS, FusedUNet, FusedLlama)
DECODERS: tuple[Family, ...] = (FusedDecoder,)
SAMPLERS = (DiTSampler, LargeDiTSampler)


def find_sites(
    target: Target, families: tuple[Family, ...]
) -> Iterator[tuple[str, nn.Module, Family, str | None]]:
    """Each module of one of `families`: its path, itself, its family, and any reason to pass."""
    for path, module in target.modules():
        for family in families:
            if not family.recognizes(module):
                continue
            if reason := why_only_encodes(path):
                yield path, module, family, reason
            elif is_wrapped(module):
                yield path, module, family, target.describe_hooks(path)
            else:
                unsupported = next(family.unsupported_reasons(module), None)
                yield path, module, family, unsupported and f"{path}: {unsupported}"


def sampler_class(target: Target) -> type[DiTSampler] | None:
    return next((sampler for sampler in SAMPLERS if sampler.fits(target)), None)


def why_no_steps(target: Target, family: Family) -> str | None:
    """Why a denoiser of this family cannot tell one step of a call from the next, if it cannot."""
    if not hasattr(target.pipeline, "scheduler"):
        return "only a pipeline has steps"
    if not issubclass(family, StagedForward) and not sampler_class(target):
        return f"{target.stock_class.__name__} has a step loop of its own"
    return None


def install_sampler(target: Target) -> DiTSampler | None:
    """Put our sampling loop in place of the pipeline's, if there is one for this pipeline."""
    if target.sampler is None and (sampler := sampler_class(target)):
        target.journal.set(target, "sampler", sampler(target))
    return target.sampler
