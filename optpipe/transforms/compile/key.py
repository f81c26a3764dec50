"""The parts of a cache key that come from outside the model."""

import platform
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from optpipe.transforms.compile.architecture import file_digest
from optpipe.transforms.compile.store import digest
from optpipe.transforms.cuda_graphs.graphs import numeric_settings

# These options decide where and whether graphs are kept, not what is in them.
_OUTSIDE_THE_GRAPH = {"optional", "enabled", "components", "max_builds", "dump_graph"}
_TRACED_CODE = ("decorator", "families", "kernels", "transforms")


def rules_part(rules: Iterable[Any]) -> str:
    """Deleted passes are a part of their own, and the options of loading and capture play none."""
    return repr(
        [
            (rule.name, _traced_options(rule))
            for rule in rules
            if rule.phase.name not in ("WEIGHTS", "CAPTURE")
            and rule.name not in ("cache_static_model", "delete_passes", "cache_steps")
        ]
    )


def _traced_options(rule: Any) -> dict[str, Any]:
    if rule.name in ("quantize_attention", "offload"):  # Theirs are read as the model runs.
        return {}
    return {k: v for k, v in asdict(rule).items() if k not in _OUTSIDE_THE_GRAPH}


def torch_settings() -> tuple[Any, ...]:
    return _normalized(numeric_settings(), torch.get_default_dtype())


@cache
def _normalized(switches: Any, dtype: torch.dtype) -> tuple[Any, ...]:
    """A precision of "none" means "ieee", and torch.compile leaves the one in the other's place."""
    return *("ieee" if value == "none" else value for value in switches), dtype


@cache
def device_part(device: torch.device) -> str:
    """Host code is built for this CPU's instructions, whatever the device."""
    features = platform.processor()
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        features = next(line for line in lines if line.startswith(("flags", "Features")))
    host = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} {digest(features)[:6]}"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{device} ({torch.cuda.get_device_name(device)}, sm_{major}{minor}, {host})"
    return f"{device} ({host})"


@cache
def versions_part() -> str:
    versions = [sys.implementation.cache_tag, sys.platform, *platform.libc_ver()]
    versions += [f"torch {torch.__version__}", f"cuda {torch.version.cuda}"]
    for package in ("triton", "diffusers", "transformers", "peft", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    root = Path(__file__).parents[2]
    files = sorted(file for part in _TRACED_CODE for file in (root / part).rglob("*.py"))
    return ", ".join([*versions, f"optpipe {digest(list(map(file_digest, files)))}"])
