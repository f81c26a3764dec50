"""Making the user's call repeatably, and keeping what it makes."""

import io
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import PreTrainedModel

from optpipe.comparison.generation import recording_generation
from optpipe.comparison.outputs import Leaf, Opaque, leaves_of
from optpipe.errors import InputError
from optpipe.measure import timing
from optpipe.runs.media.calling import recording_latents
from optpipe.runs.media.stepping import StepRecorder
from optpipe.runs.record import Trace
from optpipe.runs.text.outputs import TextOutputs
from optpipe.runtime.journal import Journal
from optpipe.runtime.monitor import capturing_at_once
from optpipe.runtime.placement import execution_device
from optpipe.runtime.target import denoiser_of, models_in, unwrap

_COARSEST_FIRST = torch.bfloat16, torch.float16


@dataclass(frozen=True)
class Recording:
    leaves: dict[str, Leaf | Opaque]
    latents: np.ndarray | None
    """What a VAE decoded."""
    trace: Trace | None
    generations: list[TextOutputs]
    device: torch.device


class Caller:
    def __init__(self, pipe: Any, call: Callable[[Any], Any], seed: int) -> None:
        self.pipe = unwrap(pipe)
        self.is_sampler = hasattr(getattr(self.pipe, "scheduler", None), "step")
        self._given, self._function, self._seed = pipe, call, seed
        networks = nn.ModuleList(models_in(self.pipe).values())
        if next(networks.parameters(), None) is None:
            raise InputError(f"This {type(pipe).__name__} has no weights, so nothing to optimize.")
        self._modules = set(networks.modules())
        self._dtypes: set[torch.dtype] = set()
        texts = (
            m.config.get_text_config(decoder=True)
            for m in self._modules
            if isinstance(m, PreTrainedModel)
        )
        self.vocabularies = {text.vocab_size for text in texts if hasattr(text, "vocab_size")}

    @property
    def dtype(self) -> str:
        """The one that decides how much the model rounds."""
        found = next((dtype for dtype in _COARSEST_FIRST if dtype in self._dtypes), torch.float32)
        return str(found).removeprefix("torch.")

    @property
    def device(self) -> torch.device:
        """Under offloading, not where the weights are."""
        offloaded = getattr(self.pipe, "_execution_device", None)
        return offloaded or execution_device(denoiser_of(self.pipe))

    def time(self) -> float:
        return self._call()[1]

    def record(self, steps: Trace | None = None, tokens: Sequence[TextOutputs] = ()) -> Recording:
        """The call may be made to follow the steps and the tokens of another."""
        recorder = StepRecorder(len(steps.outputs) if steps else None, steps)
        with (
            recording_latents(self.pipe if self.is_sampler else None) as decoded,
            recorder.watching(self.pipe),
            recording_generation(self._modules, tokens) as generations,
        ):
            leaves = leaves_of(self._call()[0])
        are_alike = len({each.shape[1:] for each in decoded}) == 1
        latents = torch.cat(decoded).cpu().numpy() if are_alike else None
        return Recording(leaves, latents, recorder.trace(), generations, self.device)

    @contextmanager
    def requiring_use(self) -> Iterator[None]:
        """Of a stock model. A call that never ran it would agree under any profile."""
        device, used = self.device.type, set()
        self._dtypes |= {weight.dtype for weight in denoiser_of(self.pipe).parameters()}

        def notice(module: nn.Module, args: Any) -> None:
            if module in self._modules:
                used.add(module)
                if torch.is_autocast_enabled(device):
                    self._dtypes.add(torch.get_autocast_dtype(device))

        with register_module_forward_pre_hook(notice):
            yield
        if not used:
            raise InputError(
                "The call ran no part of the pipeline, so it cannot show what a profile does. "
                "Have it use its argument, and keep no result from one call to the next."
            )

    def _call(self) -> tuple[Any, float]:
        device = self.device
        random.seed(self._seed)
        np.random.seed(self._seed)
        torch.manual_seed(self._seed)
        start = timing.now(device)
        with torch.no_grad(), capturing_at_once():
            result = self._function(self._given)
            if isinstance(result, Iterator) and not isinstance(result, io.IOBase):
                result = list(result)  # It has yet to run.
        return result, timing.now(device) - start


@contextmanager
def unobtrusively(pipe: Any) -> Iterator[None]:
    """The global generators end as they began, and dozens of calls draw no progress bars."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = range(torch.accelerator.device_count() if accelerator else 0)
    kind = accelerator.type if accelerator else "cuda"
    python, numpy = random.getstate(), np.random.get_state()
    with Journal() as journal, torch.random.fork_rng(devices, device_type=kind):
        journal.on_undo(lambda: random.setstate(python))
        journal.on_undo(lambda: np.random.set_state(numpy))
        if hasattr(pipe, "set_progress_bar_config"):
            journal.set(pipe, "_progress_bar_config", {"disable": True})
        yield
