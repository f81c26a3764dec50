"""What `compare` found, as a value, a line, a table and a notebook's cell."""

import base64
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from optpipe import figures
from optpipe.errors import abridge
from optpipe.measure.rounds import Side
from optpipe.report.markup import aside, table, tag
from optpipe.rules.report import Report
from optpipe.runs.media import picture
from optpipe.runtime.monitor import Stats
from optpipe.tune.tables import Table, mebibytes

MAX_ROWS = 12
_FORMS: dict[str, Callable[[float], str]] = {
    "PSNR": figures.decibels,
    "top-1": figures.percent,
    "differences": "{:,}".format,
}
_HIGHER_IS_BETTER = "PSNR", "top-1"


@dataclass(frozen=True)
class Error:
    """One measure of one part of the result, on its worst row."""

    output: str
    measure: str
    value: float
    limit: float | None

    @property
    def is_within_limit(self) -> bool:
        if self.limit is None:
            return True
        return self.value >= self.limit if self._is_floor else self.value <= self.limit

    @property
    def _is_floor(self) -> bool:
        return self.measure in _HIGHER_IS_BETTER

    def cells(self) -> list[str]:
        form = _FORMS.get(self.measure, figures.error)
        limit = (
            "" if self.limit is None else f"{'>=' if self._is_floor else '<='} {form(self.limit)}"
        )
        return [self.output, self.measure, form(self.value), limit]


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `compare` found. It prints as a table, and is true if it passed."""

    profile: str
    failures: list[str]
    """Each names an output, a measure and its limit."""
    identical: bool
    """Whether the outputs are stock's, bit for bit."""
    repeatable: bool
    """Whether two stock calls agree. If not, nothing was judged."""
    errors: list[Error]
    """Each has an `output`, a `measure`, its `value` on the worst row, and the `limit`."""
    speedup: float
    """The median of the rounds' ratios."""
    within_noise: bool
    """Whether the rounds cannot tell that from 1."""
    stock: Side
    """It has the `seconds` of a call, and its peak `memory_bytes`."""
    optimized: Side
    """Likewise."""
    report: Report
    """What each rule did."""
    stats: Stats
    """The captures, compiles and fallbacks."""
    notes: list[str]
    pictures: dict[str, tuple[list[picture.Pair], int]]

    @property
    def passed(self) -> bool:
        """The verdict on the outputs. Speed is no part of it."""
        return not self.failures

    @property
    def changed(self) -> bool:
        """Whether any rule applied. If none did, stock was compared with itself."""
        return any(entry.sites for entry in self.report)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """One line, since pytest shows no more of a failed `assert`."""
        return f"<{self._verdict()}>"

    def __str__(self) -> str:
        parts = [*map(_aligned, self._tables()), str(self.report), "\n".join(self._remarks())]
        return "\n\n".join(filter(None, [*parts, self._verdict()]))

    def _repr_html_(self) -> str:
        drawn = (picture.draw(*rows, False) for rows in list(self.pictures.values())[:MAX_ROWS])
        sources = (f"data:image/png;base64,{base64.b64encode(png).decode()}" for png in drawn)
        return tag(
            "div",
            tag("p", tag("b", self._verdict())),
            *map(table, self._tables()),
            tag("pre", str(self.report)),
            *map(aside, self._remarks()),
            *(tag("img", src=source, alt="stock, optimized and difference") for source in sources),
        )

    def _verdict(self) -> str:
        if self.failures:
            return f"{self.profile} failed: {abridge(self.failures, 3)}"
        if not self.changed:
            return f"{self.profile} changed nothing, so stock was compared with itself"
        outputs = "identical" if self.identical else "within the tolerance"
        slower = f"{1 / self.speedup:.2f}x SLOWER than"
        speed = f"{self.speedup:.2f}x as fast as" if round(self.speedup, 2) >= 1 else slower
        noise = ", which is within noise" if self.within_noise else ""
        return f"{self.profile} passed: the outputs are {outputs}, and it is {speed} stock{noise}"

    def _tables(self) -> Iterator[Table]:
        sides = ("stock", self.stock, 1.0), (self.profile, self.optimized, self.speedup)
        rows = [
            [name, figures.duration(side.seconds), f"{speedup:.2f}x", mebibytes(side.memory_bytes)]
            for name, side, speedup in sides
        ]
        yield Table(["", "time", "speed-up", "memory"], rows)
        errors = self.errors
        if len(errors) > MAX_ROWS:
            errors = sorted(errors, key=lambda error: error.is_within_limit)[:MAX_ROWS]
        if errors:
            yield Table(["output", "measure", "worst row", "limit"], [e.cells() for e in errors])

    def _remarks(self) -> Iterator[str]:
        if len(self.errors) > MAX_ROWS:
            yield f"`errors` has {len(self.errors) - MAX_ROWS:,} more measures."
        yield from (f"A slower path: {reason}." for reason in self.stats.reasons)
        yield from self.notes


def _aligned(content: Table) -> str:
    rows = [content.headers, *content.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
