"""Choosing between the kinds of run."""

from optpipe.errors import InputError
from optpipe.loading import is_language_model
from optpipe.loading.sources import find
from optpipe.runs.kind import Kind
from optpipe.runs.media.kind import Images, Videos
from optpipe.runs.request import Request, flag_of
from optpipe.runs.text.kind import Text

KINDS: dict[str, Kind] = {kind.name: kind for kind in (Images(), Videos(), Text())}


def kind_for(request: Request, source: str) -> Kind:
    """The kind of run that this model makes. Another kind's flags are refused.

    Videos are made as images are. Telling them apart takes torch, and is left to `saved_as`.
    """
    kind = KINDS["text" if is_language_model(find(source)) else "images"]
    for other in KINDS.values():
        given = [name for name in other.flags if request.gives(name)]
        if given and other.flags != kind.flags:
            raise InputError(
                f"{flag_of(given[0])} is for {other.maker}, and {source} is {kind.maker}. "
                "Leave it out."
            )
    kind.check_length(*request.prompts, *request.labels)
    return kind
