"""From `optpipe run` to the work: what can be refused at once, and then the kind of run."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from optpipe.errors import InputError
from optpipe.loading.exports import open_export
from optpipe.loading.sources import find
from optpipe.profile import Profile
from optpipe.runs import Progress, Stream, all_ranks
from optpipe.runs.batch.file import open_rows
from optpipe.runs.batch.resume import check_rows_are_left, resumed_folder
from optpipe.runs.folder import check_destination, read_record
from optpipe.runs.kinds import kind_for
from optpipe.runs.originals import original_of
from optpipe.runs.record import Run
from optpipe.runs.request import Request
from optpipe.runtime import ranks


def start(
    request: Request,
    profile: Profile,
    inputs: Path | None,
    resume: bool,
    out: Path | None,
    progress: Progress,
    stream: Stream | None,
) -> Run | None:
    """None on a rank that has done its share of the rows, and has no part in judging them."""
    if inputs:
        request.check_suits_inputs_file()
    elif resume:
        raise InputError("--resume continues a run of --inputs. Give its whole command again.")
    elif ranks.world_size() > 1 and not all_ranks.computes_together(profile):
        raise InputError(
            f"{ranks.world_size()} processes have nothing to share. Add --inputs FILE, or the "
            "parallel rule; or run one process, with WORLD_SIZE unset."
        )
    with open_rows(inputs) if inputs else nullcontext() as file:
        resumed = None
        if file and resume and all_ranks.is_first():
            resumed = resumed_folder(out, file.identity(request.seed), profile.to_dict())
            if resumed and request.check and not request.benchmark:  # That remakes a batch.
                check_rows_are_left(resumed, file.count)
        if all_ranks.is_first() and not resumed:
            check_destination(out)
        source = request.source(profile)
        open_export(find(source))  # Damage is named before any other file is read.
        if request.benchmark or request.check:
            original_of(request, profile)
        kind = kind_for(request, source)
        request = replace(request, device=all_ranks.device_for(request.device))
        all_ranks.join(request.device)
        if resume and (request.dtype or profile.dtype) == "auto":
            # What `auto` means may have changed since, with the GPU or with optpipe.
            stored = read_record(resumed).inputs.model.dtype if resumed else ""
            dtype = all_ranks.from_first(stored.encode()).decode()
            request = replace(request, dtype=dtype or request.dtype)
        if not (request.model or profile.model):
            progress("Using the bundled demo model, since no --model was named")
        if file:
            progress(f"Checking {file.count:,} row{'' if file.count == 1 else 's'}")
            from optpipe.runs.batch.execute import execute_rows

            kind = kind.saved_as(request, source)
            return execute_rows(kind, request, profile, file, out, resumed, progress)
    progress(f"Loading {source}")
    from optpipe.runs.execute import execute

    return execute(kind.saved_as(request, source), request, profile, out, progress, stream)
