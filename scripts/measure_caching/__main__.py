"""Quality against work on trained models: python -m scripts.measure_caching

For each method and each budget, the best setting is chosen on one set of seeds and prompts, and
then judged on another. It prints a table and draws docs/caching.svg. cache-dit takes part if it is
installed.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from .chart import Point, chart
from .methods import BUDGETS, methods_for
from .subjects import SUBJECTS, Subject

PEERS_SLACK = 0.04
"""Of work, since a peer's settings may not land on a budget."""
CHART = Path(__file__).parents[2] / "docs" / "caching.svg"


def judged(subject: Subject) -> Iterator[Point]:
    for method, settings_of in methods_for(subject).items():
        settings = dict(settings_of(subject))
        tuned = {name: subject.tuning(setting) for name, setting in settings.items()}
        chosen = dict.fromkeys(
            max(within, key=lambda name: median(tuned[name].psnr))
            for budget in BUDGETS
            if (within := [n for n, s in tuned.items() if s.work <= budget + PEERS_SLACK])
        )
        for name in chosen:
            work, psnr = subject.score(settings[name], range(subject.judged_calls))
            yield Point(subject.name, method, name, work, median(psnr), min(psnr))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--chart", type=Path, default=CHART)
    options, points = parser.parse_args(), []
    print("| Model | Method | Setting | Work | Median dB | Worst dB |\n|---|---|---|---|---|---|")
    for name in options.models:
        for point in judged(SUBJECTS[name]):
            print("| {} | {} | {} | {:.2f} | {:.1f} | {:.1f} |".format(*point), flush=True)
            points.append(point)
    options.chart.write_text(chart(points), "utf-8")


if __name__ == "__main__":
    main()
