"""Recording a pipeline's denoising steps, making it follow recorded ones, and nudging it.

Every pipeline hands its denoiser's output to `scheduler.step`, so that is where steps are seen.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from optpipe.runs import spool
from optpipe.runs.record import Trace
from optpipe.runtime.call import loop_observer
from optpipe.runtime.compat import tree_map_only
from optpipe.runtime.journal import Journal
from optpipe.runtime.target import denoisers_in

MAX_TRACE_BYTES = 2**30


class StepRecorder:
    """With `followed`, each step starts from that trace's latents, whatever the last one made.

    Without `rows`, it keeps all that the scheduler is given.
    """

    def __init__(self, rows: int | None, followed: Trace | None = None) -> None:
        self._rows = rows
        self._followed = followed
        self._steps: list[list[np.ndarray]] = []
        self._spool: spool.Spool | None = None
        self._bytes = 0
        self._is_whole = True

    @contextmanager
    def watching(self, pipe: Any) -> Iterator[None]:
        with Journal() as journal:
            token = loop_observer.set(self._keep)
            journal.on_undo(lambda: loop_observer.reset(token))
            _replace_step(getattr(pipe, "scheduler", None), self._step, journal)
            yield

    def trace(self) -> Trace | None:
        """None if the steps were not seen, or were too large. The device must be synchronized."""
        shapes = {(output.shape, latents.shape) for output, latents in self._steps}
        if not self._is_whole or len(shapes) != 1:
            return None
        return Trace(*map(_by_row, zip(*self._steps, strict=True)))

    def _step(self, step: Callable[[Any], Any], output: Any) -> Any:
        number, followed = len(self._steps), self._followed
        rows = self._rows
        if not isinstance(output, Tensor) or (rows and len(output) not in (rows, 2 * rows)):
            self._is_whole = False  # With guidance, DiT's scheduler steps two copies of the batch.
            return step(output)
        if not (followed and followed.has_step(number, output.shape[1:])):
            result = step(output)
            self._keep(output, result[0])
            return result
        theirs = output.clone()
        theirs[: self._rows] = to_tensor(followed.outputs[:, number])
        result = step(theirs)
        self._keep(output, result[0])
        result[0][: self._rows] = to_tensor(followed.latents[:, number])
        return result

    def _keep(self, output: Tensor, latents: Tensor) -> None:
        kept = [tensor[: self._rows].detach() for tensor in (output, latents)]
        self._bytes += sum(tensor.nbytes for tensor in kept)
        self._is_whole &= self._bytes <= MAX_TRACE_BYTES
        if not self._is_whole:
            return
        if self._bytes <= spool.MAX_IN_MEMORY:  # Small steps must not make the host wait.
            step = [_to_array(t.to("cpu", copy=True, non_blocking=t.is_cuda)) for t in kept]
        else:
            self._spool = self._spool or spool.Spool(MAX_TRACE_BYTES)
            step = [self._spool.append(_to_array(tensor.cpu())) for tensor in kept]
        self._steps.append(step)


def _replace_step(scheduler: Any, around: Callable[..., Any], journal: Journal) -> None:
    """`around` is given the step, as a function of the denoiser's output, and that output."""
    if not hasattr(scheduler, "step"):
        return
    step = scheduler.step

    @functools.wraps(step)  # Pipelines read its signature.
    def recording_step(*args: Any, **kwargs: Any) -> Any:
        if args:
            return around(lambda output: step(output, *args[1:], **kwargs), args[0])
        given = kwargs.get("model_output")
        return around(lambda output: step(**kwargs | {"model_output": output}), given)

    if "step" in vars(scheduler):
        journal.set(scheduler, "step", recording_step)
        return
    # On the instance it would count as custom code, and cost the call its graph of the whole loop.
    owner = next(kind for kind in type(scheduler).__mro__ if "step" in vars(kind))
    plain = vars(owner)["step"]

    @functools.wraps(plain)
    def by_instance(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (
            recording_step(*args, **kwargs) if self is scheduler else plain(self, *args, **kwargs)
        )

    journal.set(owner, "step", by_instance)


@contextmanager
def nudged(pipe: Any, size: float, seed: int) -> Iterator[None]:
    """Moves each latent that enters the denoiser or the VAE by up to `size` of itself."""
    generator = torch.Generator().manual_seed(seed)

    def nudge(tensor: Tensor) -> Tensor:
        shares = torch.empty(tensor.shape).uniform_(-size, size, generator=generator)
        return (tensor.float() * (1 + shares.to(tensor.device))).to(tensor.dtype)

    def before_denoiser(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if args:
            return (tree_map_only(Tensor, nudge, args[0]), *args[1:]), kwargs
        names = kwargs.keys() & {"hidden_states", "sample"}
        return args, kwargs | {name: tree_map_only(Tensor, nudge, kwargs[name]) for name in names}

    with Journal() as journal:
        for denoiser in denoisers_in(pipe).values():
            hook = denoiser.register_forward_pre_hook(before_denoiser, with_kwargs=True)
            journal.on_undo(hook.remove)
        if vae := getattr(pipe, "vae", None):
            decode = vae.decode
            journal.set(vae, "decode", lambda z, *args, **kwargs: decode(nudge(z), *args, **kwargs))
        yield


def _by_row(steps: Sequence[np.ndarray]) -> np.ndarray:
    if len({step.dtype for step in steps}) > 1:
        steps = [to_tensor(step).float().numpy() for step in steps]
    return spool.stack(list(zip(*steps, strict=True)))


def _to_array(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def to_tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(spool.read(array))
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor
