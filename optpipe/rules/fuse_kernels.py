from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip, option
from optpipe.runtime.target import Target


@dataclass(frozen=True, kw_only=True)
class FuseKernels(Rule):
    """Run a network's blocks and the VAE's decoder on fused kernels.

    Diffusion transformers get Triton kernels for gated residual + norm + modulation, for qk norm +
    rotary positions, for SwiGLU, and for attention on short sequences and to a prompt; GELU runs
    inside its matmul. On Hopper GPUs, so does the SwiGLU of FLUX.2 and Z-Image, and Wan's long
    attention is padded to whole tiles.

    Language models get residual + norm, qk norm + rotary positions, SwiGLU or GEGLU, and GEMVs.
    UNets and the decoder run channels-last, with kernels for group norm + SiLU, bias + residual,
    residual + norm and GEGLU. The causal decoders of Wan and Qwen-Image run their 3-D convolutions
    as 2-D ones, with one kernel for bias + residual + RMS norm + SiLU that also keeps the frame
    cache. Where Triton cannot run, or `INFERENCE_OPTIMIZE_TRITON` is off, each kernel's PyTorch
    reference stands in.

    A mixture of experts gets kernels that choose the experts, and multiply by only those.
    """

    name = "fuse_kernels"
    phase = Phase.STRUCTURE
    fidelity = Fidelity.ROUNDING
    needs = ("simplify_blocks",)

    vae: bool = option(True, "Rewrite the VAE's decoder too.")

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.families.sites import find_sites
        from optpipe.kernels.dispatch import why_no_triton
        from optpipe.runtime.placement import execution_device
        from optpipe.transforms.experts.fused import find_mixtures

        def note(module: Any) -> str:
            reason = why_no_triton(execution_device(module))
            return f"PyTorch references: {reason}" if reason else "Triton kernels"

        like = self.name if self.vae else "simplify_blocks"  # That one leaves decoders alone.
        for path, module, family, unsupported in find_sites(target, like):
            yield Skip(unsupported) if unsupported else Site(path, (module, family), note(module))
        for path, block, unsupported in find_mixtures(target):
            yield Skip(unsupported) if unsupported else Site(path, (block, None), note(block))

    def rewrite(self, site: Site, target: Target) -> None:
        from optpipe import kernels
        from optpipe.runtime.override import find_override
        from optpipe.transforms.experts.fused import fuse_mixture

        module, family = site.subject
        if family is None:
            fuse_mixture(module, target.monitor, target.journal)
            return
        fused = find_override(module, family)
        if fused is None:
            fused = family(module, target.watch(site.path), target.monitor)
            fused.install(target.journal)
        target.journal.set(fused, "ops", kernels.FUSED)
