"""Naming local files in what users pass on, without the folders that lead to them."""

import re
from pathlib import Path, PurePath

_ABSOLUTE = re.compile(r"""(?<![^\s("'=\[])(?:[A-Za-z]:)?(?:[/\\][^\s/\\"']+)+[/\\](?=[^\s/\\])""")


def shareable(source: str | Path) -> str:
    """A hub id or a relative path stays as it is."""
    path = PurePath(source)
    return path.name if path.is_absolute() else str(source)


def without_folders(text: str) -> str:
    """For messages, in which a path can only be guessed at."""
    for known in (Path.cwd(), Path.home()):  # These may hold spaces.
        if known.parent != known:
            text = text.replace(f"{known}/", "/./")
    return _ABSOLUTE.sub("", text)
