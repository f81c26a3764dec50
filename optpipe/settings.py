"""The environment variables that optpipe reads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optpipe.errors import InputError

_SWITCH_VALUES = dict.fromkeys(("", "true", "1", "on", "yes"), True) | dict.fromkeys(
    ("false", "0", "off", "no"), False
)


def _switch(name: str) -> bool:
    # Every call reads these, and `os.environ` raises twice to say that one is unset.
    variables = getattr(os.environ, "_data", None)
    if variables is not None and name not in variables and name.encode() not in variables:
        return True
    value = os.environ.get(name, "")
    try:
        return _SWITCH_VALUES[value.strip().lower()]
    except KeyError:
        raise InputError(
            f"{name}={value!r} is neither on nor off. "
            "Use true, 1, on or yes; false, 0, off or no; or unset it."
        ) from None


def optimization_enabled() -> bool:
    return _switch("INFERENCE_OPTIMIZE")


def triton_enabled() -> bool:
    return _switch("INFERENCE_OPTIMIZE_TRITON")


def check_switches() -> None:
    """Refuse a bad value before any slow work starts."""
    optimization_enabled()
    triton_enabled()


@contextmanager
def switched(optimize: bool, triton: bool) -> Iterator[None]:
    """Set both switches for a while, as they were when a run was made."""
    wanted = {"INFERENCE_OPTIMIZE": str(optimize), "INFERENCE_OPTIMIZE_TRITON": str(triton)}
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            del os.environ[name]
        os.environ.update(before)


def default_profile() -> str:
    return os.environ.get("OPTPIPE_PROFILE", "").strip() or "auto"


def cache_dir() -> Path:
    if chosen := os.environ.get("OPTPIPE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "optpipe"
