"""The sizes that a profile says its calls will have."""

from dataclasses import asdict, dataclass

MAX_SIZE = 2**31 - 1
Range = tuple[int, int]


@dataclass(frozen=True)
class Shapes:
    """Each is `[least, most]`. One graph serves a range, unless the model branches within it."""

    batch: tuple[int, ...] | None = None
    """Each argument's first dimension. A denoiser gets twice the range, for guidance."""
    size: tuple[int, ...] | None = None
    """Both `height` and `width`."""
    height: tuple[int, ...] | None = None
    """Of a 4-D floating-point tensor, in pixels. For latents it is divided by the VAE's scale."""
    width: tuple[int, ...] | None = None
    """Likewise."""
    sequence: tuple[int, ...] | None = None
    """The second dimension of a 3-D tensor, of 2-D tokens, and of their masks."""

    def __post_init__(self) -> None:
        for name, span in asdict(self).items():
            if span is not None and not (len(span) == 2 and 1 <= span[0] <= span[1] <= MAX_SIZE):
                raise ValueError(f"{name} must be [least, most], from 1 to {MAX_SIZE}, like [1, 8]")

    def ranges(self) -> dict[str, Range]:
        spans = {
            "batch": self.batch,
            "height": self.height or self.size,
            "width": self.width or self.size,
            "sequence": self.sequence,
        }
        return {axis: (span[0], span[1]) for axis, span in spans.items() if span}
