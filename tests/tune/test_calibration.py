"""Schedules from measured errors. The oracle is trying every schedule."""

import random
from itertools import accumulate, combinations, pairwise

import pytest

from optpipe.tune.calibration import MAX_PROBES, best_gaps, step_errors


def predicted(errors, computed):
    edges = [*computed, len(errors)]
    return sum(
        errors[k] ** 0.5 * ((k - a) * (k - b) / 2) ** 2
        for (a, b), (_, end) in pairwise(pairwise(edges))
        for k in range(b + 1, end)
    )


@pytest.mark.parametrize("seed", range(10))
def test_no_schedule_of_that_share_has_less_predicted_error(seed):
    chance = random.Random(seed)
    errors = [chance.lognormvariate(0, 2) for _ in range(12)]
    count = chance.randint(2, 11)
    gaps = best_gaps(errors, count / 12)
    assert (len(gaps), sum(gaps)) == (count, 12)
    least = min(predicted(errors, (0, 1, *rest)) for rest in combinations(range(2, 12), count - 2))
    assert predicted(errors, [0, *accumulate(gaps[:-1])]) == pytest.approx(least)


def test_a_long_call_takes_few_probes_and_a_short_plan():
    skipped = []

    def error_of(options):
        assert sum(options["schedule"]) == 200
        skipped.append(options["schedule"].index(2) + 1)
        return 0.97 ** skipped[-1]

    errors = step_errors(200, error_of)
    assert len(skipped) == MAX_PROBES
    assert errors[2:] == pytest.approx([0.97**step for step in range(2, 200)])
    gaps = best_gaps(errors, 0.3)
    assert (len(gaps), sum(gaps)) == (15, 50)
    assert gaps[2] < gaps[-1]
