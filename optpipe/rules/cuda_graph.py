import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip, option
from optpipe.runtime.target import DECODER_PATH, Target, network_of


@dataclass(frozen=True, kw_only=True)
class CudaGraph(Rule):
    """Record the GPU's work once and replay it, so that Python launches nothing.

    DiT's whole sampling loop becomes one graph where the scheduler allows. Other pipelines, and a
    scheduler that draws noise or waits for the GPU, get one graph of each denoiser, replayed at
    each step. An image VAE's decoder has a graph of its own. Prompts, labels, seeds and guidance
    scales are inputs; a new size, batch, LoRA scale or ControlNet scale, or moved weights, mean a
    new capture, as does a new step count or scheduler for a whole loop. Under `preallocate_cache`,
    a language model's decoding step is one graph for each batch bucket. A denoiser of the generic
    tier is captured only if the GPU would otherwise wait for Python, and block by block where its
    own forward cannot be. FLUX.2, Z-Image, Qwen-Image and Wan too are captured only if the GPU
    would wait; where they cannot be, their fused blocks run with no graph and no fallback. Under
    `offload`, only they are captured: anew in each long call that keeps all their blocks on the
    GPU, unless `strict` forbids it. It needs a CUDA device.
    """

    name = "cuda_graph"
    phase = Phase.CAPTURE
    fidelity = Fidelity.EXACT

    max_graphs: int = option(16, "Graphs kept; the least recently used goes first.")
    max_loop_steps: int = option(100, "Longer loops are captured step by step; 0 means all.")

    def __post_init__(self) -> None:
        if self.max_graphs < 2:
            raise ValueError(
                "max_graphs must be at least 2: a denoiser and a decoder need one each"
            )
        if self.max_loop_steps < 0:
            raise ValueError("max_loop_steps must not be negative")

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.runtime.hooks import has_offloaded_layers, is_wrapped
        from optpipe.runtime.placement import is_placed
        from optpipe.runtime.tiers import tier_of
        from optpipe.transforms.cuda_graphs import cuda
        from optpipe.transforms.decode.causal import generates_text

        heavy_paths = target.heavy_paths()
        for path, module in target.modules():
            if path not in heavy_paths or (device := _device_of(module)) is None:
                continue
            if _has_offloaded_fused_blocks(module, path, target):
                yield Site(path, module)
            elif is_placed(module) or has_offloaded_layers(target.models[network_of(path)]):
                yield Skip(target.describe_hooks(path))
            elif reason := cuda.why_no_graphs(device):
                yield Skip(reason)
            elif is_wrapped(module):
                yield Skip(target.describe_hooks(path))
            elif path == DECODER_PATH and _upcasts_vae(target.pipeline):
                yield Skip("the pipeline casts its VAE to float32 and back in each call")
            elif path == DECODER_PATH and _decodes_video(module):
                yield Skip("a video decoder may carry frames from one call to the next")
            elif _has_threshold(module) and tier_of(module) != "generic":
                yield Skip(f"cache_steps' threshold decides which blocks of {path} run")
            elif generates_text(module) and not (target.generation or _is_compiled(module)):
                yield Skip("a language model needs preallocate_cache or compile")
            elif not (target.generation or _is_compiled(module)) and (kind := _custom_part(module)):
                yield Skip(f"a graph would skip the Python code of {kind} in {path} (add compile)")
            else:
                yield Site(path, module)

    def rewrite(self, site: Site, target: Target) -> None:
        from optpipe.families.shared.staged import StagedForward
        from optpipe.families.sites import install_sampler
        from optpipe.runtime.override import find_override
        from optpipe.runtime.tiers import tier_of
        from optpipe.transforms.compile.blocks import blocks_in
        from optpipe.transforms.compile.capture import GraphedAroundBlocks, GraphedIfHostBound
        from optpipe.transforms.compile.forward import StaticForward
        from optpipe.transforms.cuda_graphs.forward import GraphedForward
        from optpipe.transforms.cuda_graphs.graphs import GraphCache, graphs_of
        from optpipe.transforms.offload.graphs import OffloadedGraphs

        if _has_offloaded_fused_blocks(site.subject, site.path, target):
            fused = find_override(site.subject, StagedForward)
            target.journal.set(fused, "graphs", OffloadedGraphs(target.monitor))
            return
        if (graphs := graphs_of(target)) is None:
            graphs = target.graphs = GraphCache(target.monitor, self.max_graphs)
        watch = target.watch(site.path)
        target.journal.on_undo(watch.graphs.clear)
        if hasattr(site.subject, "_reset_stateful_cache"):
            # diffusers would add this after the first call, which would look like a change.
            from diffusers.hooks import HookRegistry

            HookRegistry.check_if_exists_or_initialize(site.subject)
        is_denoiser = site.path != DECODER_PATH
        if target.generation is not None:
            target.journal.set(target.generation, "graphs", graphs)
        if static := find_override(site.subject, StaticForward):
            target.journal.set(static, "graphs", graphs)  # It records its compiled code.
        elif staged := find_override(site.subject, StagedForward):
            target.journal.set(staged, "graphs", graphs)
        elif tier_of(site.subject) == "generic":
            if_host_bound = GraphedIfHostBound(site.subject, watch, graphs, is_denoiser)
            if _has_threshold(site.subject):
                if_host_bound.not_whole = "cache_steps' threshold decides which blocks run"
            if_host_bound.install(target.journal)
        elif target.generation is None:
            blocks = blocks_in(site.subject)
            for block in blocks:
                target.journal.set(block, "graphs", graphs)
            graphed = GraphedAroundBlocks if blocks else GraphedForward
            graphed(site.subject, watch, graphs, is_denoiser).install(target.journal)
        if is_denoiser and (sampler := install_sampler(target)):
            target.journal.set(sampler, "max_loop_steps", self.max_loop_steps)


def _has_offloaded_fused_blocks(module: Any, path: str, target: Target) -> bool:
    """Under the `offload` rule. diffusers' hooks do not tell when they move the weights."""
    from optpipe.families.shared.stacks import FusedBlocks
    from optpipe.runtime.override import find_override
    from optpipe.runtime.placement import is_placed

    is_offloaded = is_placed(module) and path not in target.with_model_hooks
    return is_offloaded and bool(find_override(module, FusedBlocks)) and not _has_threshold(module)


def _is_compiled(component: Any) -> bool:
    from optpipe.runtime.override import find_override
    from optpipe.transforms.compile.forward import StaticForward

    return any(find_override(module, StaticForward) for module in component.modules())


def _has_threshold(denoiser: Any) -> bool:
    from optpipe.runtime.override import find_override
    from optpipe.transforms.step_cache.denoiser import CachedSteps

    cached = find_override(denoiser, CachedSteps)
    return cached is not None and cached.by_blocks


def _upcasts_vae(pipeline: Any) -> bool:
    """SDXL does. The weights then move each time, so no graph of them could be replayed."""
    import torch

    vae = pipeline.vae
    forced = hasattr(pipeline, "upcast_vae") and vae.config.get("force_upcast", False)
    return forced and vae.dtype == torch.float16


def _custom_part(model: Any) -> str | None:
    """The model's own class counts if it has its own `forward`, and no family stands for that."""
    from optpipe.runtime.tiers import tier_of
    from optpipe.runtime.watch import is_from_known_package, is_known_class

    owner = next(kind for kind in type(model).__mro__ if "forward" in vars(kind))
    if not is_known_class(owner) and tier_of(model) != "fused":
        return owner.__name__
    parts = (part for part in model.modules() if part is not model)
    return next((type(part).__name__ for part in parts if not is_from_known_package(part)), None)


def _decodes_video(decoder: Any) -> bool:
    """An image model's copy of a video decoder may be 2-D, and still fill the frame cache."""
    from torch import nn

    has_cache = "feat_cache" in inspect.signature(decoder.forward).parameters
    return has_cache or any(isinstance(module, nn.Conv3d) for module in decoder.modules())


def _device_of(module: Any) -> Any:
    """Where the module runs. A compiled function has no weights, and goes by its arguments."""
    import torch

    from optpipe.runtime.override import find_override
    from optpipe.transforms.compile.forward import StaticForward

    if (weight := next(module.parameters(), None)) is not None:
        return weight.device
    if find_override(module, StaticForward):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return None
