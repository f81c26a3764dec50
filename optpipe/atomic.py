"""Writing files so that a failure leaves nothing that looks complete."""

import os
import secrets
import tempfile
from pathlib import Path

from optpipe.errors import InputError


def partial_sibling(path: Path) -> Path:
    return path.with_name(f".partial-{secrets.token_hex(6)}")


def check_creatable(path: Path, fix: str = "Choose another --out.") -> None:
    """Find out before the work, and without leaving a trace, whether `path` can be made."""
    real = Path(os.path.realpath(path))
    try:
        ancestor = next((parent for parent in real.parents if parent.exists()), real)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=ancestor) as trial:
            Path(trial, real.relative_to(ancestor)).mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. {fix}") from None


def check_replaceable(folder: Path, fix: str) -> None:
    """Whether a finished folder can be renamed to this one, with nothing lost."""
    real = Path(os.path.realpath(folder))
    try:
        taken = os.path.lexists(real) and (not real.is_dir() or any(real.iterdir()))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. {fix}") from None
    if taken:
        raise InputError(f"{folder} exists and is not an empty folder. {fix}")
    if real == Path.cwd() or os.path.ismount(real):
        raise InputError(f"{real} cannot be replaced. Name a new folder in it.")
    check_creatable(real, fix)


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_sibling(path)
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
