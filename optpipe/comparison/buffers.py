"""Putting back what calls write into a model, such as a batch norm's statistics in training."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.runtime.journal import Journal
from optpipe.runtime.target import models_in
from optpipe.runtime.weights import storing_for


@contextmanager
def keeping_buffers(pipe: Any) -> Iterator[None]:
    """Those of `state_dict`. The others are caches, which must stay in step with attributes."""
    with Journal() as journal:
        for module in nn.ModuleList(models_in(pipe).values()).modules():
            for name, buffer in module.named_buffers(recurse=False):
                if name not in module._non_persistent_buffers_set and _is_plain(buffer):
                    saved = buffer.detach().to("cpu", copy=True)
                    journal.on_undo(partial(_restore, module, name, saved))
        yield


def _is_plain(buffer: Tensor | None) -> bool:
    return type(buffer) is Tensor and buffer.layout is torch.strided and not buffer.is_meta


def _restore(module: nn.Module, name: str, saved: Tensor) -> None:
    buffer = getattr(module, name)
    if _is_plain(buffer) and not torch.equal(buffer, saved.to(buffer)):
        with storing_for(buffer):
            if buffer.shape == saved.shape:
                buffer.copy_(saved)  # In place, since a state_dict may share it.
            else:
                setattr(module, name, saved.to(buffer))
