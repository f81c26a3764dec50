"""Whether a sampler adds fresh noise between steps, as ancestral and SDE samplers do."""

import copy
import inspect
from typing import Any

import torch

from optpipe.runtime.compat import rewind_scheduler
from optpipe.runtime.probe import fingerprint

_MAX_KNOWN = 64
_known: dict[object, bool] = {}


def adds_noise(scheduler: Any, eta: Any = None) -> bool:
    """Ask between `set_timesteps` and the first step. `eta` is the pipeline's, if it has one."""
    timesteps = tuple(scheduler.timesteps.flatten().tolist())
    config = fingerprint(dict(getattr(scheduler, "config", {})))
    key = type(scheduler), config, None if eta is None else bool(eta), timesteps
    if key not in _known:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        try:
            _known[key] = _rehearse(scheduler, eta)
        except Exception:  # A scheduler of the user's own raises what it likes.
            _known[key] = True
    return _known[key]


def _rehearse(scheduler: Any, eta: Any) -> bool:
    """Without noise, a sampler makes nothing out of nothing. SA-Solver adds some only midway."""
    rehearsal, step = copy.deepcopy(scheduler), type(scheduler).step
    rewind_scheduler(rehearsal)  # From an image, it may have too few steps left.
    rehearsal.is_scale_input_called = True  # Or Euler would warn at every step.
    given = {"generator": torch.Generator().manual_seed(0)} | ({} if eta is None else {"eta": eta})
    options = {name: given[name] for name in given.keys() & inspect.signature(step).parameters}
    zeros = torch.zeros(1, 4, 2, 2, device=scheduler.timesteps.device)
    with torch.random.fork_rng(devices=[zeros.device] if zeros.is_cuda else []):
        return any(
            step(rehearsal, zeros, timestep, zeros, **options)[0].nan_to_num(0, 0, 0).any()
            for timestep in scheduler.timesteps
        )
