"""The demo video model's data: clips of one moving shape, their prompts, and a judge of clips."""

import itertools
import random

import torch
from torch import Tensor

SIZE, FRAMES = 64, 17
RADIUS, TRAVEL = 14, 16  # In pixels.
BACKGROUND = 0.12
COLOURS = {
    "red": (0.90, 0.15, 0.15),
    "green": (0.15, 0.75, 0.25),
    "blue": (0.20, 0.40, 0.95),
    "yellow": (0.95, 0.85, 0.15),
}
SHAPES = ("circle", "square", "triangle", "cross")
DIRECTIONS = {"left": (-1.0, 0.0), "right": (1.0, 0.0), "up": (0.0, -1.0), "down": (0.0, 1.0)}
CHOICES = (tuple(COLOURS), SHAPES, tuple(DIRECTIONS))
SCENES = list(itertools.product(*CHOICES))
WORDS = ("a", "moving", *itertools.chain(*CHOICES))


def prompt_for(colour: str, shape: str, direction: str) -> str:
    return f"a {colour} {shape} moving {direction}"


def loose_prompt(scene: tuple[str, ...]) -> str:
    """A prompt as people write them: words left out, reordered, or unknown to the tokenizer."""
    words = prompt_for(*scene).split()
    if random.random() < 0.4:
        return " ".join(words)
    words = [word for word in words if random.random() < (0.9 if word in scene else 0.6)]
    if random.random() < 0.3:
        random.shuffle(words)
    for _ in range(random.choice((0, 1, 2, 3, 5, 9))):
        words.insert(random.randint(0, len(words)), "unknown")
    return " ".join(words)


def covers(centres: Tensor) -> Tensor:
    """How much of each pixel each shape covers: (..., 2) to (..., shapes, SIZE, SIZE)."""
    axis = torch.arange(SIZE, device=centres.device) + 0.5
    x = (axis[None, :] - centres[..., 0, None, None]) / RADIUS
    y = (axis[:, None] - centres[..., 1, None, None]) / RADIUS
    far, near = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    signed_distances = [
        torch.hypot(x, y) - 0.92,
        far - 0.85,
        torch.maximum(y, 0.866 * x.abs() - 0.5 * y) - 0.54,
        torch.maximum(far - 1, near - 0.33),
    ]
    return (0.5 - torch.stack(signed_distances, dim=-3) * RADIUS).clamp(0, 1)


class Renderer:
    """Keeps its tables on the device, so that a CUDA graph can draw."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.colours = torch.tensor([COLOURS[colour] for colour, _, _ in SCENES], device=device)
        self.shapes = torch.tensor([SHAPES.index(shape) for _, shape, _ in SCENES], device=device)
        self.headings = torch.tensor([DIRECTIONS[way] for _, _, way in SCENES], device=device)

    def __call__(self, scenes: Tensor) -> Tensor:
        """Clips in 0..1 as (batch, 3, FRAMES, SIZE, SIZE), each along a random track."""
        path = self.headings[scenes] * TRAVEL
        room = SIZE - 2 * (RADIUS + 2) - path.abs()
        middle = SIZE / 2 + room * (torch.rand_like(room) - 0.5)
        times = torch.linspace(-0.5, 0.5, FRAMES, device=scenes.device)
        centres = middle[:, None] + times[:, None] * path[:, None]
        cover = covers(centres).take_along_dim(self.shapes[scenes].view(-1, 1, 1, 1, 1), dim=2)
        colour = self.colours[scenes].view(-1, 3, 1, 1, 1)
        return BACKGROUND + cover.transpose(1, 2) * (colour - BACKGROUND)


def judge(clip: Tensor) -> tuple[str | None, str | None, str | None]:
    """The colour, shape and direction of a (FRAMES, 3, SIZE, SIZE) clip in 0..1, or None."""
    clip = clip.float().cpu()
    lit = clip.amax(1) > 0.5
    areas = lit.sum((1, 2))
    if not areas.all():
        return None, None, None
    mean_colour = clip.movedim(1, -1)[lit].mean(0)
    colour_errors = (torch.tensor(list(COLOURS.values())) - mean_colour).norm(dim=1)

    axis = torch.arange(SIZE) + 0.5
    centres = (
        torch.stack([lit.sum(1).float() @ axis, lit.sum(2).float() @ axis], 1) / areas[:, None]
    )
    ideal, seen = covers(centres) > 0.5, lit[:, None]
    overlaps = ((ideal & seen).sum((2, 3)) / (ideal | seen).sum((2, 3))).mean(0)

    heading = (centres[-1] - centres[0]) / TRAVEL
    heading_errors = (torch.tensor(list(DIRECTIONS.values())) - heading).norm(dim=1)

    def best(names: tuple[str, ...], errors: Tensor, limit: float) -> str | None:
        return names[int(errors.argmin())] if errors.min() < limit else None

    return (
        best(tuple(COLOURS), colour_errors, 0.2),
        best(SHAPES, 1 - overlaps, 0.2),
        best(tuple(DIRECTIONS), heading_errors, 0.5),
    )
