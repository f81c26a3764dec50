"""GPT-2 and BERT from one compilation each, against torch.compile compiled for each shape."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

import optpipe
from optpipe.measure.rounds import sample
from optpipe.profile import Tolerance

from .plan import (
    Check,
    Job,
    Options,
    Side,
    Subject,
    Suite,
    describe,
    groups_of,
    our_name,
    profile_without,
)
from .timing import gpu_lock, relative_error, seconds, top_kernels, warm_up

MODELS = {"gpt2": (12, 768), "bert-base": (12, 768), "bert-large": (24, 1024)}
"""Layers and width."""
Shape = tuple[int, int]


def suite(options: Options) -> Suite:
    shapes = [(1, 8), (2, 16)] if options.tiny else [(1, 128), (1, 512), (8, 128), (8, 512)]

    def sides(model: str, name: str, build: Callable[..., Subject], *args: Any) -> list[Side]:
        return [
            Side(f"{model} {b}x{length}", name, partial(build, options, model, (b, length), *args))
            for b, length in shapes
        ]

    stock = [side for model in options.models for side in sides(model, "stock", _stock)]
    jobs = [Job("language stock", 15, stock)]
    for model in options.models:
        depth = MODELS[model][0] // 12
        for group in groups_of(2 // depth, sides(model, "peer", _peer)):
            jobs.append(Job(f"{group[0].case}.. peer", 70, group))
        for without in options.variants:
            ours = sides(model, our_name(without), _ours, without)
            jobs.append(Job(f"{model} {ours[0].name}", 30 + 60 * depth, ours, threads=depth**2))
    title = (
        f"{'Tiny language' if options.tiny else 'Language'} models, random weights, batch x length"
        "; peer: reduce-overhead for each shape"
    )
    return Suite(title, "peer", jobs)


@cache
def _stock_model(options: Options, name: str) -> nn.Module:
    from transformers import BertConfig, BertModel, GPT2Config, GPT2LMHeadModel

    layers, width = (1, 64) if options.tiny else MODELS[name]
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": width // 64}
    torch.manual_seed(0)
    with gpu_lock(), torch.device(options.device):
        if name == "gpt2":
            model = GPT2LMHeadModel(GPT2Config(**sizes, use_cache=False))
        else:
            model = BertModel(BertConfig(**sizes, intermediate_size=4 * width))
        for parameter in model.parameters():
            if parameter.ndim == 1:  # A new model's zeros and ones would hide a lost bias or scale.
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        return model.to(getattr(torch, options.dtype)).eval()


def _inputs(options: Options, shape: Shape) -> dict[str, Tensor]:
    """Each row is one token shorter than the last, so that a batch needs its mask."""
    batch, length = shape
    tokens = torch.randint(30_000, shape, generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(length) < length - torch.arange(batch)[:, None]).long()
    return {"input_ids": tokens.to(options.device), "attention_mask": mask.to(options.device)}


def _stock(options: Options, name: str, shape: Shape) -> Subject:
    return _subject(options, name, shape, _stock_model(options, name))


def _peer(options: Options, name: str, shape: Shape) -> Subject:
    from torch._dynamo.utils import counters

    def verdict() -> tuple[bool, str]:
        """A peer that could not use CUDA graphs would flatter us."""
        skips, breaks = counters["inductor"]["cudagraph_skips"], counters["graph_break"].total()
        return not skips, f"{breaks} graph breaks, {skips} CUDA graphs skipped"

    mode = "reduce-overhead" if options.device == "cuda" else "default"
    model = torch.compile(_stock_model(options, name), mode=mode, dynamic=False)
    return _subject(options, name, shape, model, verdict)


@cache
def _optimized(
    options: Options, name: str, without: tuple[str, ...]
) -> tuple[nn.Module, optpipe.Applied, list[int]]:
    """One model for every shape, and its count of compiles after the first call of each."""
    model = copy.deepcopy(_stock_model(options, name))
    return model, optpipe.optimize(model, profile_without("static", without)), []


def _ours(options: Options, name: str, shape: Shape, without: tuple[str, ...]) -> Subject:
    model, applied, compiles = _optimized(options, name, without)
    model(**_inputs(options, shape))
    compiles.append(applied.stats.compiles)

    def verdict() -> tuple[bool, str]:
        stats = applied.stats
        builds = stats.cache_hits + stats.cache_misses
        note = f"{builds} builds, compiles {compiles[0]} -> {stats.compiles}, {describe(applied)}"
        return builds == 1 and stats.compiles == compiles[0] and not stats.fallbacks, note

    return _subject(options, name, shape, model, verdict)


def _subject(
    options: Options,
    name: str,
    shape: Shape,
    model: Callable[..., Any],
    verdict: Callable[[], tuple[bool, str]] = lambda: (True, ""),
) -> Subject:
    inputs = _inputs(options, shape)
    run = partial(model, **inputs)
    warm_up(run)

    def check() -> Check:
        unseen = inputs | {"input_ids": inputs["input_ids"] + 1}  # A stale replay would show.
        expected = _stock_model(options, name)(**unseen)[0]
        error = relative_error(model(**unseen)[0], expected)
        limit = Tolerance().for_dtype(options.dtype).max_relative_error or 0
        passed, note = verdict()
        return Check(error, passed and error <= limit, note)

    return Subject(
        {"call": partial(sample, partial(seconds, run), 6)}, check, partial(top_kernels, run)
    )
