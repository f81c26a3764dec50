"""The trained models, and how a call of one is measured."""

import copy
import itertools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor, nn

import optpipe
from optpipe.runtime.target import denoiser_of

Setting = Callable[[Any], object]
"""Installs a cache on a stock pipeline, for one call."""
TUNING_SEEDS = 1000
"""Settings are chosen on seeds from here on, and judged on seeds from 0."""
_WORDS = "red green blue yellow", "circle square triangle cross", "left right up down"
SCENES = list(itertools.product(*map(str.split, _WORDS)))


class Score(NamedTuple):
    work: float
    """The denoiser's multiplications by weights, as a share of stock's."""
    psnr: list[float]
    """Of each image or clip."""


@dataclass(frozen=True)
class Subject:
    name: str
    steps: int
    load: Callable[[], Any]
    call: Callable[[Any, int, int], Tensor]
    """From a pipeline, a step count and a seed to pixels in 0..1."""
    tuning_calls: int
    judged_calls: int

    @cached_property
    def pipe(self) -> Any:
        pipe = self.load()
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def tuning(self, setting: Setting) -> Score:
        return self.score(setting, range(TUNING_SEEDS, TUNING_SEEDS + self.tuning_calls))

    def score(self, setting: Setting, seeds: Iterable[int]) -> Score:
        shares, psnr = [], []
        for seed in seeds:
            (pixels, work), (expected, all_work) = self.run(setting, seed), _stock(self, seed)
            shares.append(work / all_work)
            errors = (pixels - expected).square().flatten(1).mean(1).clamp(min=1e-12)
            psnr += (-10 * errors.log10()).tolist()
        return Score(sum(shares) / len(shares), psnr)

    def run(self, setting: Setting, seed: int) -> tuple[Tensor, int]:
        pipe, work = copy.deepcopy(self.pipe), []

        def count(layer: Any, args: Any, output: Tensor) -> None:
            work.append(output.numel() * layer.weight[0].numel())

        for layer in denoiser_of(pipe).modules():
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
                layer.register_forward_hook(count)
        setting(pipe)
        return self.call(pipe, self.steps, seed).float().cpu(), sum(work)


@cache
def _stock(subject: Subject, seed: int) -> tuple[Tensor, int]:
    return subject.run(lambda _: None, seed)


def _draw(pipe: Any, steps: int, seed: int) -> Tensor:
    noise = torch.Generator().manual_seed(seed)
    return pipe(list(range(20)), 4.0, noise, steps, output_type="pt").images


def _film(pipe: Any, steps: int, seed: int) -> Tensor:
    scenes = random.Random(0).sample(SCENES, len(SCENES))
    # Tuning takes prompts from the front of the list, and judging from its back.
    scene = scenes[seed - TUNING_SEEDS if seed >= TUNING_SEEDS else -1 - seed]
    prompt = "a {} {} moving {}".format(*scene)
    size = {"height": 64, "width": 64, "num_frames": 17, "guidance_scale": 2.0}
    noise = torch.Generator().manual_seed(seed)
    return pipe(prompt, num_inference_steps=steps, generator=noise, output_type="pt", **size).frames


def _load_ddpm() -> Any:
    pipe = optpipe.load("google/ddpm-cifar10-32", dtype="float32")
    return diffusers.DDIMPipeline(pipe.unet, pipe.scheduler)


def _sample(pipe: Any, steps: int, seed: int) -> Tensor:
    noise = torch.Generator().manual_seed(seed)
    return torch.from_numpy(pipe(4, noise, num_inference_steps=steps, output_type="np").images)


SUBJECTS = {
    subject.name: subject
    for subject in (
        Subject("demo", 25, lambda: optpipe.load("demo", dtype="float32"), _draw, 1, 5),
        Subject(
            "demo-video", 20, lambda: optpipe.load("demo-video", dtype="float32"), _film, 3, 16
        ),
        Subject("ddpm", 20, _load_ddpm, _sample, 1, 4),
    )
}
