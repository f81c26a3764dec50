"""Writing files so that a failure leaves nothing that looks complete."""

import secrets
from pathlib import Path


def partial_sibling(path: Path) -> Path:
    return path.with_name(f".partial-{secrets.token_hex(6)}")


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_sibling(path)
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
