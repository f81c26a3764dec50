"""The sizes that a profile says its calls will have."""

from dataclasses import asdict, dataclass

MAX_SIZE = 2**31 - 1
Range = tuple[int, int]


@dataclass(frozen=True)
class Shapes:
    """Each is `[least, most]`. `size` stands for both `height` and `width`, in pixels."""

    batch: tuple[int, ...] | None = None
    size: tuple[int, ...] | None = None
    height: tuple[int, ...] | None = None
    width: tuple[int, ...] | None = None
    sequence: tuple[int, ...] | None = None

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
