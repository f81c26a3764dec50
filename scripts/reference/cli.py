"""Commands and flags, from what `--help` shows."""

from collections.abc import Iterator
from typing import Any

from typer.main import get_command

from optpipe.cli.commands import app

from .markdown import code, table


def page() -> Iterator[str]:
    root: Any = get_command(app)
    yield "# Command line"
    yield "`optpipe COMMAND --help` prints the same text. `python -m optpipe` is the same program."
    yield root.help
    runs_flags = [_row(flag) for flag in root.commands["run"].params]
    for name, command in _commands(root):
        yield f"## {name}"
        yield command.help
        rows = [_row(flag) for flag in command.params]
        shared = [row for row in rows if row in runs_flags and name != "run"]
        yield table(["Flag", "Meaning"], (row for row in rows if row not in shared))
        if shared:
            flags = code(*(row[0].strip("`").split()[0] for row in shared))
            yield f"As for [`run`](#run): {flags}."


def _commands(group: Any) -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from ((f"{name} {inner}", each) for inner, each in _commands(command))
        else:
            yield name, command


def _row(flag: Any) -> list[str]:
    if flag.param_type_name == "argument":
        usage = flag.metavar or flag.name.upper()
    else:
        usage = flag.opts[0] if flag.is_flag else f"{flag.opts[0]} {flag.metavar}"
    has_default = flag.default is not None and flag.default is not False
    return [code(usage), flag.help + (f" Default: `{flag.default}`." if has_default else "")]
