"""`optpipe cache`, and `run --dump-graph`."""

import math
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from optpipe.cli import terminal
from optpipe.cli.guard import guarded
from optpipe.cli.help import Command, Group
from optpipe.errors import InputError
from optpipe.profile import Profile
from optpipe.rules.compile import Compile
from optpipe.rules.registry import plan
from optpipe.transforms.compile.store import DEFAULT_MAX_GB, Entry, Store

cache_app = typer.Typer(
    cls=Group, help="List or remove stored static models.", no_args_is_help=True
)


@cache_app.command("list", cls=Command)
def list_entries() -> None:
    """List the entries, the most recently used first."""
    with guarded():
        store = Store()
        if entries := store.entries():
            headers = ["entry", "model", "shapes", "dtype", "device", "size", "last used"]
            terminal.table(headers, map(_row, entries))
        terminal.say(f"{_total(entries)} in {store.root}.", "dim")


@cache_app.command(cls=Command)
def clear() -> None:
    """Remove every entry."""
    with guarded():
        store = Store(max_gb=0)
        terminal.say(f"Removed {_total(store.remove(store.entries()) + store.shrink())}.")


@cache_app.command(cls=Command)
def prune(
    max_gb: Annotated[float, typer.Option(metavar="GB", help="The size to keep.")] = DEFAULT_MAX_GB,
) -> None:
    """Remove damaged entries, then the least recently used down to a size."""
    with guarded():
        if math.isnan(max_gb) or max_gb < 0:
            raise InputError(f"--max-gb must be 0 or more, not {max_gb}.")
        store = Store(max_gb)
        removed = store.remove(store.damaged()) + store.shrink()
        terminal.say(f"Removed {_total(removed)}; kept {_total(store.entries())}.")


def _row(entry: Entry) -> list[str]:
    parts = [entry.key.get(part, "") for part in ("model", "shapes", "dtype", "device")]
    used = datetime.fromtimestamp(entry.last_used).strftime("%Y-%m-%d %H:%M")
    size = f"{entry.size / 1e6:.1f} MB"
    return [entry.folder.name[:8], parts[0] or "(damaged)", *parts[1:], size, used]


def _total(entries: list[Entry]) -> str:
    megabytes = sum(entry.size for entry in entries) / 1e6
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'} ({megabytes:.1f} MB)"


def dumping_graphs(profile: Profile, folder: Path) -> Profile:
    """`profile`, with its `compile` rule writing each graph into `folder`."""
    planned = [step.rule for step in plan(profile.rules) if isinstance(step.rule, Compile)]
    if not planned:
        raise InputError(
            f"--dump-graph needs the compile rule, which {profile.name} lacks. "
            "Try --profile static."
        )
    others = [rule for rule in profile.rules if not isinstance(rule, Compile)]
    return replace(profile, rules=(*others, replace(planned[0], dump_graph=str(folder))))
