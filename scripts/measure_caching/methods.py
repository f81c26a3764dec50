"""Each method of caching, as the settings among which its best are chosen."""

import contextlib
import importlib.util
import io
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, product
from statistics import mean
from typing import Any

import torch
from diffusers import hooks
from diffusers.hooks.hooks import CacheContext, _set_cache_context

import optpipe
from optpipe.tune import calibration

from .subjects import TUNING_SEEDS, Setting, Subject

BUDGETS = (0.36, 0.52, 0.68)
Settings = Iterator[tuple[str, Setting]]


def ours(options: dict[str, Any], pipe: Any) -> None:
    optpipe.optimize(pipe, {"rules": [{"cache_steps": options | {"hoist": False}}]}, strict=True)


def calibrated(subject: Subject) -> Settings:
    """As `optpipe tune` does it."""

    def error_of(options: dict[str, Any]) -> float:
        return mean(10 ** (-psnr / 20) for psnr in subject.tuning(partial(ours, options)).psnr)

    errors = calibration.step_errors(subject.steps, error_of)
    for budget in BUDGETS:
        gaps = calibration.best_gaps(errors, budget)
        yield f"schedule {gaps}", partial(ours, calibration.options_for(gaps))


def by_interval(subject: Subject) -> Settings:
    yield "default", partial(ours, {})
    for interval in (2, 3, 4):
        yield f"interval {interval}", partial(ours, {"interval": interval})


def by_threshold(subject: Subject) -> Settings:
    for limit in (0.1, 0.15, 0.2, 0.3, 0.5, 0.8):
        yield f"threshold {limit}", partial(ours, {"threshold": limit})


def _hooked(apply: Callable[[Any, Any], None], config: Any, pipe: Any) -> None:
    """diffusers' caches must be told the step, which DiT's pipeline does not do."""
    apply(pipe.transformer, config)
    steps, scheduler = count(), pipe.scheduler

    def tell(model: Any, args: Any) -> None:
        step = next(steps)
        signal = float(scheduler.alphas_cumprod[scheduler.timesteps[step]])
        sigma = (1 - signal) ** 0.5 / (signal**0.5 + (1 - signal) ** 0.5)
        where = {"step_index": step, "num_inference_steps": len(scheduler.timesteps)}
        _set_cache_context(model, CacheContext("both", sigma=sigma, **where))

    if not hasattr(pipe.transformer, "cache_context"):
        pipe.transformer.register_forward_pre_hook(tell)


def first_block(subject: Subject) -> Settings:
    for limit in (0.05, 0.1, 0.15, 0.2, 0.3, 0.45, 0.7):
        config = hooks.FirstBlockCacheConfig(limit)
        yield f"threshold {limit}", partial(_hooked, hooks.apply_first_block_cache, config)


def sea_cache(subject: Subject) -> Settings:
    def frames(model: Any, args: Any, kwargs: Any) -> Any:
        return list(args[0].unsqueeze(2))

    for limit, start in product((0.1, 0.2, 0.3, 0.5, 0.8), (1, 3)):
        config = hooks.SeaCacheConfig(limit, retention_steps=start, max_consecutive_cached=0)
        if subject.name == "demo":
            config.raw_vision_callback, config.power_exp = frames, 2.0
        yield (
            f"threshold {limit} from step {start}",
            partial(_hooked, hooks.apply_sea_cache, config),
        )


def mag_cache(subject: Subject) -> Settings:
    measuring = hooks.MagCacheConfig(calibrate=True, num_inference_steps=subject.steps)
    with contextlib.redirect_stdout(io.StringIO()) as printed:  # It only prints its ratios.
        subject.run(partial(_hooked, hooks.apply_mag_cache, measuring), TUNING_SEEDS)
    line = next(line for line in printed.getvalue().splitlines() if line[1:2].isdigit())
    ratios = [float(ratio) for ratio in line.strip("[]").split(",")]
    for limit, most, kept in product((0.03, 0.1, 0.4), (1, 2, 4), (0.1,)):
        config = hooks.MagCacheConfig(limit, most, kept, subject.steps, ratios)
        yield f"threshold {limit}, {most} in a row", partial(_hooked, hooks.apply_mag_cache, config)


def taylor_seer(subject: Subject) -> Settings:
    """Its default forecasts only attention, and so cannot save half of these models' work."""
    block = r"(transformer_)?blocks\.\d+"
    parts = {
        "branches": {"cache_identifiers": [block + r"\.(attn\d|ffn?)"]},
        "output": {"cache_identifiers": ["proj_out(_2)?"], "skip_predict_identifiers": [block]},
    }
    for part, (interval, start), order in product(parts, ((2, 1), (2, 3), (3, 3), (4, 2)), (1, 2)):
        config = hooks.TaylorSeerCacheConfig(
            interval, start, max_order=order, taylor_factors_dtype=torch.float32, **parts[part]
        )
        name = f"{part}, order {order}, interval {interval} from step {start}"
        yield name, partial(_hooked, hooks.apply_taylorseer_cache, config)


def cache_dit(subject: Subject) -> Settings:
    import cache_dit

    def enable(order: int, options: dict[str, Any], pipe: Any) -> None:
        pipe.__class__ = type(type(pipe).__name__, (type(pipe),), {})  # It patches the class.
        config = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=2, **options)
        taylor = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=order) if order else None
        cache_dit.enable_cache(pipe, cache_config=config, calibrator_config=taylor)

    for order, limit in product((0, 1), (0.1, 0.2, 0.3, 0.5, 0.8)):
        options = {"residual_diff_threshold": limit}
        yield f"order {order}, threshold {limit}", partial(enable, order, options)
    for interval in (2, 3, 5):
        mask = [int(step < 2 or step % interval == 1) for step in range(subject.steps)]
        fixed = {"steps_computation_mask": mask, "steps_computation_policy": "static"}
        yield f"order 1, interval {interval}", partial(enable, 1, fixed)


def deep_features(subject: Subject) -> Settings:
    """DeepCache's method: a skipped step runs only a UNet's outermost blocks."""

    def reuse(interval: int, pipe: Any) -> None:
        unet, step, kept = pipe.unet, [-1], {}
        unet.register_forward_pre_hook(lambda *_: step.__setitem__(0, step[0] + 1))

        def cached(forward: Any, *args: Any, **kwargs: Any) -> Any:
            if step[0] % interval == 0:
                kept[forward] = forward(*args, **kwargs)
            return kept[forward]

        for block in (*unet.down_blocks[1:], unet.mid_block, *unet.up_blocks[:-1]):
            block.forward = partial(cached, block.forward)

    for interval in (2, 4):
        yield f"interval {interval}", partial(reuse, interval)


def fewer_steps(subject: Subject) -> Settings:
    """No cache at all."""

    def shorten(steps: int, pipe: Any) -> None:
        stock = pipe.scheduler.set_timesteps
        pipe.scheduler.set_timesteps = lambda _, **options: stock(steps, **options)

    for budget in BUDGETS:
        yield f"{int(budget * subject.steps)} steps", partial(shorten, int(budget * subject.steps))


def methods_for(subject: Subject) -> dict[str, Callable[[Subject], Settings]]:
    methods = {"optpipe, calibrated": calibrated, "optpipe, uncalibrated": by_interval}
    if subject.name == "ddpm":
        return methods | {"deep features": deep_features, "fewer steps": fewer_steps}
    methods |= {"optpipe, threshold": by_threshold, "SeaCache": sea_cache, "MagCache": mag_cache}
    methods |= {"TaylorSeer": taylor_seer, "first block": first_block}
    if importlib.util.find_spec("cache_dit"):
        methods["cache-dit"] = cache_dit
    return methods | {"fewer steps": fewer_steps}
