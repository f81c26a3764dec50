"""A suite's results as compact text."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean, median

from optpipe.errors import abridge
from optpipe.measure.rounds import speedup

from .plan import Suite
from .runner import Result


def report(suite: Suite, results: list[Result]) -> str:
    """Median microseconds, and after each of ours, how many times as fast as the peer it is.

    `~` marks a speed-up that is within noise of none.
    """
    rounds: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(dict)
    for result in sorted(results, key=lambda result: result.side.startswith("ours")):
        for metric, seconds in result.seconds.items():
            rounds[metric, result.side][result.case] = seconds

    cases = list(dict.fromkeys(result.case for result in results if result.seconds))
    columns, means = [["us", *cases]], []
    for metric, side in sorted(rounds, key=lambda column: column[0]):
        own, peer = rounds[metric, side], rounds.get((metric, suite.peer), {})
        times = {case: f"{median(seconds) * 1e6:.1f}" for case, seconds in own.items()}
        columns.append([f"{metric}:{side}", *(times.get(case, "-") for case in cases)])
        paired = [case for case in own if len(own[case]) == len(peer.get(case, ()))]
        if paired and side.startswith("ours"):
            ratios, cells = {}, {}
            for case in paired:
                ratios[case], is_noise = speedup(peer[case], own[case])
                cells[case] = f"{'~' * is_noise}{ratios[case]:.2f}"
            columns.append(["x", *(cells.get(case, "-") for case in cases)])
            worst = min(ratios, key=ratios.__getitem__)
            means.append(
                f"{metric}:{side} is {geometric_mean(ratios.values()):.3f}x {suite.peer} in "
                f"geometric mean of {len(ratios)}; worst {ratios[worst]:.3f}x ({worst})"
            )
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    rows = map("  ".join, zip(*padded, strict=True))
    return "\n".join([suite.title, *rows, *means, *_checks(results)])


def _checks(results: list[Result]) -> Iterator[str]:
    for side in dict.fromkeys(result.side for result in results):
        planned = [result for result in results if result.side == side]
        checks = {result.case: result.check for result in planned if result.check}
        failed = [case for case, check in checks.items() if not check.passed]
        error = max((check.error for check in checks.values()), default=float("nan"))
        verdict = f"{len(checks) - len(failed)} of {len(planned)} pass, worst error {error:.1e}"
        yield f"{side}: {verdict}" + (f"; FAILED {abridge(failed)}" if failed else "")
        for note in filter(None, dict.fromkeys(check.note for check in checks.values())):
            noted = [case for case, check in checks.items() if check.note == note]
            yield f"  {noted[0]}{f' and {len(noted) - 1} more' * (len(noted) > 1)}: {note[:300]}"
