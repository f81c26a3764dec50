"""The encoding of a file that a user wrote."""

import math

import charset_normalizer

WINDOWS = "cp1252"
_MAX_MESS = {"utf_8": math.inf, "utf_16": math.inf, WINDOWS: 0.5}
"""In order of preference. Nearly any bytes are valid Windows-1252, so it must also look like text.
Left to rank them, charset_normalizer prefers it to UTF-8 that has many symbols."""


def encoding_of(raw: bytes) -> str:
    """UTF-8 if none fits, so that decoding fails at the first bad byte."""
    matches = charset_normalizer.from_bytes(
        raw, cp_isolation=list(_MAX_MESS), threshold=math.inf, preemptive_behaviour=False
    )
    fitting = {match.encoding for match in matches if match.chaos < _MAX_MESS[match.encoding]}
    return next((encoding for encoding in _MAX_MESS if encoding in fitting), "utf_8")
