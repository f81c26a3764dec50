"""Refusing a model that cannot fit, before any of it is made."""

import os

import torch
from torch import nn

from optpipe.errors import InputError
from optpipe.loading.options import Options, dtype_name
from optpipe.loading.sources import Source, most_layers
from optpipe.runtime import ranks


def check_memory(
    empty: nn.Module, source: Source, options: Options, shards: int = 1, saved_bytes: int = 0
) -> None:
    """Running out of the host's memory would end the process without a word."""
    home = options.home
    if home.type == "meta":
        return
    if home.type == "cuda":
        total = torch.cuda.get_device_properties(home).total_memory
    elif hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    needed = sum(parameter.nbytes for parameter in empty.parameters()) - saved_bytes
    gpus = shards if home.type == "cuda" else 1
    if gpus == 1 and shards > 1:  # The ranks of one machine share its memory.
        needed = needed * ranks.local_size() // shards
    if needed > total * gpus:
        place = f"{gpus} such GPUs have" if gpus > 1 else f"{home} has"
        fix = "fewer layers= (--layers)" if most_layers(source) else "a larger device"
        raise InputError(
            f"{source.name} takes {needed / 2**30:.0f} GiB in {dtype_name(options.dtype)}, and "
            f"{place} {total * gpus / 2**30:.0f} GiB. Use a 16-bit dtype, or {fix}."
        )
