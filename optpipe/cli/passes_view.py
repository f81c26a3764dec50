"""What `optpipe passes` prints."""

from optpipe.cli import terminal
from optpipe.transforms.compile.passes import INDUCTOR_PASSES, OWN_PASSES


def show_passes() -> None:
    rows = [[name, "optpipe", summary] for name, summary in OWN_PASSES.items()]
    rows += [[name, "Inductor", entry.summary] for name, entry in INDUCTOR_PASSES.items()]
    terminal.table(["pass", "from", "what it does"], rows)
    terminal.say("\nTo leave some out, add the rule `- delete_passes: [NAME, ...]`.", "dim")
