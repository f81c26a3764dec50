"""Noticing what the user's code does to a model between two tokens of one `generate` call."""

import operator
from collections.abc import Hashable, Iterable
from typing import Any

from optpipe.runtime.probe import fingerprint
from optpipe.runtime.watch import Watch, unsupported_context
from optpipe.transforms.decode.causal import UnusualModel

CHANGED = "was changed between two tokens"
_writes_to = operator.attrgetter("_version")


def runs_users_code(streamer: object, callbacks: Iterable[object]) -> bool:
    """Whether a call's streamer, logits processors or stopping criteria might change the model.

    Even transformers' streamers might: another thread can read from one, and act on what it reads.
    """
    if streamer is not None and not type(streamer).__module__.startswith("optpipe."):
        return True
    return any(
        not kind.__module__.startswith(("transformers.", "optpipe."))
        or kind.__name__ == "PrefixConstrainedLogitsProcessor"  # It calls the user's function.
        for kind in map(type, callbacks)
    )


class Guard:
    """Raises `UnusualModel` once the model is not as it was when the guard was made.

    The whole check takes some 10 microseconds a block, so it follows a graph's launch, and the GPU
    hides it. Writes in place count too, as a step that ran ahead has read the old weights.
    """

    def __init__(self, watch: Watch) -> None:
        model: Any = watch.model
        self._watch, self._config = watch, model.config.get_text_config()
        self._version = watch.refresh().version
        self._weights = [w for w in watch.model.parameters() if not w.is_inference()]
        self._writes = list(map(_writes_to, self._weights))
        self._settings = self._read_settings()

    def _read_settings(self) -> Hashable:
        """The watch does not look inside the config. The loop itself changes private keys."""
        return fingerprint({k: x for k, x in vars(self._config).items() if not k.startswith("_")})

    def check_addresses(self) -> None:
        """Enough to keep a graph's replay inside live memory."""
        self._require(self._watch.version == self._version and self._watch.addresses_are_current())

    def check(self) -> None:
        self._require(
            self._watch.refresh().version == self._version
            and list(map(_writes_to, self._weights)) == self._writes
            and self._read_settings() == self._settings
            and not unsupported_context()
        )

    def _require(self, unchanged: bool) -> None:
        if not unchanged:
            raise UnusualModel(CHANGED)
