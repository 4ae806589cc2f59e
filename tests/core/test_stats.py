import math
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


def test_a_small_gain_on_every_task_is_an_improvement():
    assert paired_gain([[0.05]] * 30).verdict == "improved"
    assert paired_gain([[-0.05]] * 30).verdict == "worse"
    assert paired_gain([[0.05]] * 20).verdict == "unclear"
    assert paired_gain([[0.05]] * 6 + [[0]] * 24).verdict == "unclear"
    assert paired_gain([[0.1 + 0.2 - 0.3]] * 500).verdict == "unclear"


@given(st.lists(st.sampled_from([-1, 0, 1]), min_size=1, max_size=60))
def test_pass_or_fail_rewards_get_imaginary_pairs_of_full_size(differences):
    n, mean = len(differences), sum(differences) / len(differences)
    centre = sum(differences) / (n + 2)
    squares = sum((d - centre) ** 2 for d in differences) + 1 + 2 * centre**2
    margin = t_quantile(n + 1) * math.sqrt(squares) / (n + 2)
    expected = mean, max(-1, min(mean, centre - margin)), min(1, max(mean, centre + margin))
    assert paired_gain([[d] for d in differences]) == pytest.approx(expected)


def gain_or_loss(gain, loss):
    return lambda dice: -loss if dice.random() < gain / (gain + loss) else gain


NULLS = {
    "Normal, SD 0.1": lambda dice: dice.gauss(0, 0.1),
    "+0.05 or -0.05": gain_or_loss(0.05, 0.05),
    "+0.05, or -0.2 on 1 task in 5": gain_or_loss(0.05, 0.2),
    "+0.05, or -0.45 on 1 in 10": gain_or_loss(0.05, 0.45),
    "+0.1, or -0.9 on 1 in 10": gain_or_loss(0.1, 0.9),
    "+0.05, or -0.95 on 1 in 20": gain_or_loss(0.05, 0.95),
    "+0.02, or -0.98 on 1 in 50": gain_or_loss(0.02, 0.98),
}


def verdicts(null, pairs, samples):
    dice = Random(0)
    draw = NULLS[null]
    return [paired_gain([[draw(dice)] for _ in range(pairs)]).verdict for _ in range(samples)]


@pytest.mark.parametrize("pairs", [5, 15, 30, 60])
@pytest.mark.parametrize("null", [*NULLS][:4])
def test_graded_rewards_with_no_true_gain_are_seldom_called_improved(null, pairs):
    found = verdicts(null, pairs, 400)
    assert found.count("unclear") / 400 >= 0.92
    assert found.count("improved") / 400 <= (0.07 if "1 in 10" in null else 0.04)


if __name__ == "__main__":
    sizes = 5, 10, 20, 30, 60, 100
    print(f"| Difference on a task | {' | '.join(f'{n} tasks' for n in sizes)} |")
    print("|---" * (len(sizes) + 1) + "|")
    for name in NULLS:
        shares = (verdicts(name, n, 4_000).count("improved") / 4_000 for n in sizes)
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |")
