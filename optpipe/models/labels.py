"""Checking class labels on the host. On a GPU, one outside the table would break CUDA for good."""

from typing import Any

import torch
from torch import Tensor

from optpipe.errors import InputError


def checked_labels(class_labels: Any, rows: int, null_label: int, guided: bool) -> Tensor:
    """The labels as a tensor, followed under guidance by as many null labels."""
    try:
        labels = torch.as_tensor(class_labels).reshape(len(class_labels)).cpu()
    except (TypeError, ValueError, RuntimeError):
        labels = torch.empty(0)
    if len(labels) == 0 or labels.is_floating_point():
        raise InputError(
            "class_labels must be a list of one or more whole numbers. "
            "pipe.get_label_ids([...]) turns names into numbers."
        )
    values = labels.tolist()
    if min(values) < 0 or max(values) >= rows:
        raise InputError(f"class_labels must lie in 0..{rows - 1}, but are {values}.")
    if guided and rows <= null_label:
        raise InputError(
            f"Guidance needs the null label {null_label}, and this model has only {rows} "
            "labels. Use a guidance scale of 1."
        )
    return torch.tensor(values + [null_label] * (len(values) if guided else 0), dtype=torch.long)
