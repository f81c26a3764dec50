"""Which dimensions of a call's tensors are its batch, height, width and sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from optpipe.runtime.shapes import MAX_SIZE, Range
from optpipe.runtime.target import DECODER_PATH, Target, denoisers_in
from optpipe.transforms.compile import NotStatic


@dataclass(frozen=True)
class Axes:
    shapes: tuple[tuple[int | str, ...], ...]
    """Each tensor's shape, with an axis's name where its size may vary."""
    ranges: tuple[tuple[str, Range], ...] = ()
    variant: int = 0

    def __str__(self) -> str:
        shapes = " ".join(f"[{', '.join(map(str, shape))}]" for shape in self.shapes)
        ranges = "".join(f", {axis} {low}..{high}" for axis, (low, high) in self.ranges)
        return shapes + ranges + (f", variant {self.variant}" if self.variant else "")

    def places(self) -> dict[str, list[tuple[int, int]]]:
        """By axis: the tensors, and their dimensions, that have it."""
        return {
            axis: [
                (n, dim)
                for n, shape in enumerate(self.shapes)
                for dim, size in enumerate(shape)
                if size == axis
            ]
            for axis, _ in self.ranges
        }

    def sizes(self, tensors: Sequence[Any]) -> dict[str, Any]:
        return {axis: tensors[n].shape[dim] for axis, [(n, dim), *_] in self.places().items()}

    def traced_sizes(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        """The tracer assumes sizes above 1."""
        return tuple(max(size, 2) for size in self.sizes(tensors).values())

    def ones(self, tensors: Sequence[Tensor]) -> tuple[str, ...]:
        return tuple(axis for axis, size in self.sizes(tensors).items() if size == 1)


def find_axes(tensors: Sequence[Tensor], declared: dict[str, Range]) -> Axes:
    """The first tensor with an axis sets its size. A wrong guess costs a build, never a result."""
    sizes: dict[str, int] = {}
    shapes = []
    for tensor in tensors:
        shape: list[int | str] = list(tensor.shape)
        for dim, axis in _candidates(tensor, "sequence" in sizes).items():
            if axis in declared and sizes.setdefault(axis, tensor.shape[dim]) == shape[dim]:
                low, high = declared[axis]
                if not low <= sizes[axis] <= high:
                    raise NotStatic(f"was called outside the profile's shapes ({axis})")
                shape[dim] = axis if low < high else low
        shapes.append(tuple(shape))
    varying = [axis for axis in sizes if any(axis in shape for shape in shapes)]
    return Axes(tuple(shapes), tuple((axis, declared[axis]) for axis in varying))


def _candidates(tensor: Tensor, has_sequence: bool) -> dict[int, str]:
    if tensor.ndim == 4 and has_sequence and tensor.shape[1] == 1:  # An attention mask.
        return {0: "batch", 2: "sequence", 3: "sequence"}
    if tensor.ndim == 4 and tensor.is_floating_point():
        return {0: "batch", 2: "height", 3: "width"}
    is_tokens = tensor.ndim == 2 and (has_sequence or not tensor.is_floating_point())
    if tensor.ndim == 3 or is_tokens:
        return {0: "batch", 1: "sequence"}
    return {0: "batch"} if tensor.ndim else {}


def _is_in_denoiser(path: str, target: Target) -> bool:
    """Not in a bare model, which meets the profile's shapes as they are."""
    denoiser = denoisers_in(target.pipeline).get(path.partition(".")[0])
    return denoiser is not None and denoiser is not target.pipeline


def ranges_for(path: str, target: Target) -> dict[str, Range]:
    """The profile's shapes, which describe the pipeline's call, as one component meets them."""
    ranges = target.shapes.ranges()
    is_denoiser = _is_in_denoiser(path, target)
    if is_denoiser and "batch" in ranges:  # Guidance doubles it.
        ranges["batch"] = ranges["batch"][0], 2 * ranges["batch"][1]
    config = getattr(getattr(target.pipeline, "vae", None), "config", None)
    if is_denoiser or path == DECODER_PATH:
        scale = 2 ** (len(getattr(config, "block_out_channels", [0])) - 1)
        for axis in ranges.keys() & {"height", "width"}:
            ranges[axis] = max(ranges[axis][0] // scale, 1), max(ranges[axis][1] // scale, 1)
    return ranges


def ranges_inside(path: str, target: Target) -> dict[str, Range]:
    """The same for a component's blocks, which meet an image at any scale, or as tokens."""
    ranges, declared = ranges_for(path, target), target.shapes.ranges()
    sides = {axis: (1, declared[axis][1]) for axis in declared.keys() & {"height", "width"}}
    if _is_in_denoiser(path, target) or path.startswith(DECODER_PATH):
        ranges.pop("sequence", None)  # It describes the prompt.
    if len(sides) == 2:
        ranges.setdefault("sequence", (1, min(sides["height"][1] * sides["width"][1], MAX_SIZE)))
    return ranges | sides
