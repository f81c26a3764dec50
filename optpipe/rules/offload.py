from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from optpipe.errors import ProfileError
from optpipe.figures import parse_memory_size
from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip, option
from optpipe.runtime.target import DENOISER_NAMES, Target, denoisers_in, models_in

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Offload(Rule):
    """Keep a whole call within a budget of GPU memory, VAE and text encoders included.

    The weights wait in pinned host memory, and only the network that is running is on the GPU. As
    many of its blocks stay there as fit beside the call's activations. Each other block is copied
    on a second stream while the one before it computes. A budget that cannot be met is refused,
    with one that would do. It works with every rule but `parallel`, though few offloaded models
    get a `cuda_graph`. It needs a CUDA device. Language models are left alone.

    The budget counts what PyTorch's allocator takes for the call. CUDA's context, and tensors held
    before, come on top. The allocator is capped for the whole process while the call runs, so
    callbacks and other threads count too. The first pass at a new size streams every block, and
    measures the activations. A pass that runs out of memory is made again with every block
    streamed.

    LoRAs, `state_dict` and `.to(dtype)` act on the host's weights. A callback's write is noticed,
    unless it changes only a few values through `.data`. Other offloading hooks, `torch.compile`,
    and torchao or bitsandbytes weights are refused.
    """

    name = "offload"
    phase = Phase.OFFLOAD
    fidelity = Fidelity.EXACT
    shorthand = "max_memory"

    max_memory: str | None = option(
        None, "Such as 12GiB or 7.5GB. By default, what the GPU has free at each call."
    )
    device: str = option("auto", "Such as cuda:1. By default the model's GPU, or the current one.")
    max_resident_blocks: int | None = option(
        None, "Keep no more of a network's blocks on the GPU, though they fit. 0 streams them all."
    )

    def __post_init__(self) -> None:
        if self.max_memory is not None:
            parse_memory_size(self.max_memory, "max_memory")
        if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,2})?", self.device):
            raise ValueError(f"device cannot be '{self.device}'. Use auto, cuda or cuda:N")
        if (self.max_resident_blocks or 0) < 0:
            raise ValueError("max_resident_blocks must not be negative")

    def execution_device(self, target: Target) -> torch.device | None:
        from optpipe.transforms.decode.causal import generates_text
        from optpipe.transforms.offload.cuda import why_no_offload

        device = self._device(target)
        return None if generates_text(target.pipeline) or why_no_offload(device) else device

    def _device(self, target: Target) -> torch.device:
        import torch

        from optpipe.runtime.placement import execution_device

        if self.device not in ("auto", "cuda"):
            device = torch.device(self.device)
            if device.type == "cuda" and device.index >= torch.cuda.device_count():
                raise ProfileError(f"offload finds no {device} on this machine. Use device: auto.")
            return device
        for model in models_in(target.pipeline).values():
            if any(True for _ in model.parameters()) and execution_device(model).type == "cuda":
                return execution_device(model)
        if torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.transforms.decode.causal import generates_text
        from optpipe.transforms.offload.cuda import why_no_offload

        if generates_text(target.pipeline):
            return
        if reason := why_no_offload(self._device(target)):
            yield Skip(reason)
            return
        for name, model in models_in(target.pipeline).items():
            if reason := _why_not(name, model, target):
                raise ProfileError(f"offload cannot keep to a budget, since {name} {reason}.")
        yield from (Site(name, model) for name, model in target.models.items())

    def rewrite(self, site: Site, target: Target) -> None:
        from optpipe.runtime.placement import execution_device
        from optpipe.transforms.offload import overrides
        from optpipe.transforms.offload.calls import Offloader
        from optpipe.transforms.offload.networks import Group

        name, model, journal = site.path, site.subject, target.journal
        if (offloader := target.offloader) is None:
            limit = parse_memory_size(self.max_memory, "max_memory") if self.max_memory else None
            offloader = target.offloader = Offloader(
                execution_device(model), limit, self.max_resident_blocks, target.monitor
            )
        assert isinstance(offloader, Offloader)
        partners = _partners(name, target)
        shared = (group for group in offloader.groups if partners & set(group.models.values()))
        group = next(shared, None) or Group(offloader, name in denoisers_in(target.pipeline))
        if (weight := next(model.parameters(), None)) is not None and not weight.is_cpu:
            journal.on_undo(partial(model.to, weight.device))
        journal.on_undo(partial(offloader.groups.discard, group))
        journal.on_undo(group.unpin)
        overrides.install(name, model, *_streamable(model, group, target), group, journal)
        target.last_steps.append(group.pin)
        # Layers that are yet to be quantized would count at their present size.
        if name == list(target.models)[-1] and not target.irreversible_steps:
            offloader.check(target.pipeline, target.stock_class)


def _why_not(name: str, model: Any, target: Target) -> str | None:
    from optpipe.runtime.compat import is_compiled_by_user, is_traceable_wrapper_subclass
    from optpipe.runtime.hooks import has_offloaded_layers
    from optpipe.runtime.placement import is_placed

    if name in target.with_model_hooks or has_offloaded_layers(model):
        return "is offloaded by hooks already. Use those or this rule, not both"
    if name in target.split:
        return "is split across ranks. Leave out parallel or offload"
    if not is_placed(model):
        return "is optimized through another pipeline. Undo that first"
    if any(map(is_compiled_by_user, model.modules())):
        return "is under torch.compile. Leave that out: compile_blocks works with offload"
    for weight in model.parameters():
        kind = type(weight)
        if is_traceable_wrapper_subclass(weight) or kind.__module__.startswith("bitsandbytes"):
            return f"has weights that are not plain tensors ({kind.__name__}). Use quantize"
        if weight.is_meta:
            return "has weights with no values. Load it again"
    return None


def _partners(name: str, target: Target) -> set[Any]:
    """The networks that run at the same steps as this one, or that share weights with it."""
    model, denoisers = target.models[name], denoisers_in(target.pipeline)
    weights = set(map(id, model.parameters()))
    found = {m for m in target.models.values() if not weights.isdisjoint(map(id, m.parameters()))}
    # A second expert is of the first one's class, and takes its place.
    main = {type(denoisers[each]) for each in denoisers.keys() & DENOISER_NAMES}
    together = [m for each, m in denoisers.items() if each in DENOISER_NAMES or type(m) not in main]
    return found | set(together if model in together else ())


def _streamable(model: Any, group: Any, target: Target) -> tuple[list[Any], list[Any]]:
    """Its blocks, if each is announced before it computes, and the hoisted layers in them."""
    from optpipe.families.shared.fused import FusedForward
    from optpipe.runtime.override import overrides_inside
    from optpipe.transforms.compile.blocks import BlockForward
    from optpipe.transforms.compile.forward import StaticForward
    from optpipe.transforms.offload.graphs import OffloadedGraphs
    from optpipe.transforms.offload.layout import blocks_of

    found = list(overrides_inside(model))
    fused = [each for each in found if isinstance(each, FusedForward)]
    is_one_graph = any(
        isinstance(each, StaticForward) and not isinstance(each, BlockForward) for each in found
    )
    if is_one_graph or hasattr(model, "decode") or not all(f.announces_blocks for f in fused):
        return [], []
    for each in fused:
        target.journal.set(each, "announce", group.announce)
        if isinstance(graphs := getattr(each, "graphs", None), OffloadedGraphs):
            group.graphs.append(graphs)
    return blocks_of(model), [layer for each in fused for layer in each.layers_read_ahead()]
