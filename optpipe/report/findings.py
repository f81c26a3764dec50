"""The sections for `explain` and `tune`."""

from collections.abc import Iterator
from dataclasses import replace

from optpipe.figures import duration
from optpipe.paths import shareable
from optpipe.report.charts import Bar, bars, speed_against_quality
from optpipe.report.markup import Markup, aside, prose, table, tag, warnings
from optpipe.tune import tables
from optpipe.tune.records import RANDOM_WEIGHTS, Explanation, Search, Setup


def _heading(text: str, setup: Setup, created: str) -> list[Markup]:
    notes = warnings([RANDOM_WEIGHTS] if setup.random_weights else [])
    setup = replace(setup, model=shareable(setup.model))
    return [tag("h2", text), aside(f"{setup}; {setup.call}; {created}"), *notes]


def explanation_section(found: Explanation) -> Iterator[Markup]:
    yield from _heading(
        f"What each rule of {found.profile_name} is worth", found.setup, found.created
    )
    yield tag("p", tables.explanation_verdict(found), class_="verdict")
    stock, optimized = found.stock.seconds, found.optimized.seconds
    rows, reached = [Bar("stock", 0, stock, "plain", duration(stock))], stock
    for step in found.steps:
        if step.side and (saved := step.seconds_saved):
            style = "noise" if saved.within_noise else "gain" if saved.amount > 0 else "loss"
            share = f"{saved.amount / (stock or 1):z.1%} of stock's time saved"
            caption = share + (" (noise)" if saved.within_noise else "")
            rows.append(Bar(f"+ {step.rule}", reached, step.side.seconds, style, caption))
            reached = step.side.seconds
    yield bars([*rows, Bar(found.profile_name, 0, optimized, "ours", duration(optimized))])
    yield table(tables.steps_table(found))
    notes = (tag("li", prose(f"{step.rule}: {step.note}")) for step in found.steps if step.note)
    yield tag("ul", *notes, class_="aside")
    yield aside(found.method)


def search_section(search: Search) -> Iterator[Markup]:
    yield from _heading(f"Search for {tables.bound_text(search)}", search.setup, search.created)
    yield from warnings(["The budget ended this search early."] if search.cut_short else [])
    yield tag("p", tables.search_verdict(search), class_="verdict")
    if search.stock:
        yield table(tables.finalists_table(search))
        yield aside(search.method)
    yield tag("h3", "Speed against quality")
    yield speed_against_quality(search)
    yield aside(
        "Each candidate was timed once, between two timings of stock. Point at one to name it."
    )
    listed = table(tables.trials_table(search))
    yield tag("details", tag("summary", f"All {len(search.trials)} candidates"), listed)
