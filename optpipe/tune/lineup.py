"""Benchmarks of several profiles, each an `optpipe run` in a process of its own.

Each starts cold and has the GPU to itself, and one that crashes costs only its own row.
"""

import os
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from optpipe.errors import InputError, OptpipeError
from optpipe.profile import Profile
from optpipe.runs import Progress
from optpipe.runs.folder import read_record, slug
from optpipe.runs.record import Record
from optpipe.runs.request import Request
from optpipe.tune.command import request_flags

COMPILE = "torch.compile"
_SAVED = 0, 1
"""The statuses of a run that was saved. With 1, its outputs are outside the tolerance."""


@dataclass
class Lineup:
    records: list[Record] = field(default_factory=list)
    unmeasured: list[str] = field(default_factory=list)
    """The profiles whose run ended in an error, and torch.compile if it did."""


def run_lineup(
    request: Request, profiles: dict[str, Profile], folder: Path, progress: Progress
) -> Lineup:
    """`profiles` are by what `--profile` was given. The first settles the model and its dtype."""
    lineup = Lineup()
    for number, (source, profile) in enumerate(profiles.items(), start=1):
        progress(f"Benchmarking {profile.name} ({number} of {len(profiles)})")
        out = folder / f"{number}-{slug(profile.name)}"
        status = _run(request, source, out)
        if status == InputError.exit_status and number == 1:
            raise InputError("Nothing was measured. The message above says why.")
        is_saved = status in _SAVED and out.exists()
        if not is_saved and request.against:
            progress(f"Trying again without {COMPILE}")
            status = _run(replace(request, against=None), source, out)
            if is_saved := status in _SAVED and out.exists():
                lineup.unmeasured.append(COMPILE)
        if not is_saved:
            lineup.unmeasured.append(profile.name)
            continue
        lineup.records.append(record := read_record(out))
        request = replace(request, against=None, dtype=record.inputs.model.dtype)
    if not lineup.records:
        raise OptpipeError("Nothing was measured. The messages above say why.")
    return lineup


def _run(request: Request, profile: str, out: Path) -> int:
    """Its progress and its errors go to our standard error."""
    flags = ["--benchmark", "--json", "--profile", profile, "--out", str(out)]
    return _optpipe(["run", *flags, *request_flags(request)])


def _optpipe(arguments: list[str]) -> int:
    # It must import what this process does, and nothing else from the working folder.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", "optpipe", *arguments]
    return subprocess.run(command, env=environment, stdout=subprocess.DEVNULL).returncode
