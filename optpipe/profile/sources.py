"""Finding the file that a profile's name or path means."""

import contextlib
from pathlib import Path

from optpipe.errors import ProfileError, suggest
from optpipe.profile.tree import error_at, quote

_PACKAGE = Path(__file__).resolve().parent.parent
_SUFFIXES = (".yaml", ".yml")


def shipped_profiles() -> dict[str, Path]:
    in_wheel, in_checkout = _PACKAGE / "shipped_profiles", _PACKAGE.parent / "profiles"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def existing_path(written: str, folder: Path) -> Path | None:
    """What `written` names, seen from `folder`. Any text may come here, not only paths."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if (path := folder / Path(written).expanduser()).exists():
            return path
    return None


def find_profile(written: str, folder: Path, place: str | None = None) -> Path:
    """That file if it exists, otherwise the shipped profile of that name."""
    found = existing_path(written, folder)
    if found and not found.is_dir():
        return found
    shipped = shipped_profiles()
    name = written.strip().lower().removesuffix(".yaml").removesuffix(".yml")
    if name in shipped:
        return shipped[name]
    if found:
        problem = (
            f"{quote(written)} is a folder. Name a YAML file, or one of: {', '.join(shipped)}."
        )
    else:
        advice = suggest(written, [*shipped, *_files_near(written, folder)])
        problem = f"No file or shipped profile is called {written[:300]!r}. {advice}"
    raise error_at(place, problem) if place else ProfileError(problem)


def _files_near(written: str, folder: Path) -> list[str]:
    parent = Path(written).parent
    with contextlib.suppress(OSError, ValueError):
        names = (path.name for path in (folder / parent).iterdir() if path.suffix in _SUFFIXES)
        return [str(parent / name) for name in names if name.isprintable()]
    return []
