"""The `optpipe` command. It parses and prints; optpipe.runs does the work."""

from collections.abc import Sequence

from optpipe.cli.commands import app


def main(arguments: Sequence[str] | None = None) -> None:
    app(args=arguments, prog_name="optpipe")
