from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evograft.core.stats import paired_gain, t_quantile


@given(st.lists(st.lists(st.floats(-1, 1), min_size=1, max_size=4), min_size=1, max_size=20))
def test_the_interval_holds_the_mean_and_mirrors(groups):
    gain = paired_gain(groups)
    assert -1 <= gain.low <= gain.mean <= gain.high <= 1
    assert paired_gain([[-x for x in group] for group in groups]).high == pytest.approx(-gain.low)


@pytest.mark.parametrize("pairs", [5, 12, 60])
@pytest.mark.parametrize(("before", "after"), [(0.5, 0.5), (0.1, 0.9), (0.9, 0.95), (0.0, 0.3)])
def test_the_interval_covers_the_true_gain(pairs, before, after):
    dice, covered = Random(0), 0
    for _ in range(600):
        gain = paired_gain(
            [[(dice.random() < after) - (dice.random() < before)] for _ in range(pairs)]
        )
        covered += gain.low <= after - before <= gain.high
    assert covered / 600 >= 0.9


def test_copies_of_one_task_add_no_certainty():
    differences = [1, 0, 1, -1, 1, 0]
    assert paired_gain([[d] * 10 for d in differences]) == pytest.approx(
        paired_gain([[d] for d in differences])
    )


def test_verdicts():
    assert paired_gain([[1]] * 3).verdict == "unclear"
    assert paired_gain([[1]] * 10).verdict == "improved"
    assert paired_gain([[-1]] * 10).verdict == "worse"


@pytest.mark.parametrize(("freedom", "table"), [(2, 4.303), (5, 2.571), (30, 2.042)])
def test_students_quantile(freedom, table):
    assert t_quantile(freedom) == pytest.approx(table, rel=0.01)
