import argparse
import math
from functools import cache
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


@cache
def interval(pairs, wins, losses):
    return paired_gain([[1]] * wins + [[-1]] * losses + [[0]] * (pairs - wins - losses))


def samples_of(pairs, win, loss):
    """Each likely sample of pass-or-fail pairs, as its exact probability and its interval."""
    for wins in range(pairs + 1):
        for losses in range(pairs - wins + 1 if loss else 1):
            ways = math.comb(pairs, wins) * math.comb(pairs - wins, losses)
            chance = ways * win**wins * loss**losses * (1 - win - loss) ** (pairs - wins - losses)
            if chance > 1e-7:
                yield chance, interval(pairs, wins, losses)


def coverage(pairs, win, loss):
    return sum(p for p, gain in samples_of(pairs, win, loss) if gain.low <= win - loss <= gain.high)


def test_the_interval_covers_every_gain_from_a_baseline_of_0():
    for pairs in (1, 2, 3, 5, 8, *range(12, 61)):
        assert min(coverage(pairs, win / 100, 0) for win in range(101)) >= 0.94


@pytest.mark.parametrize("pairs", [5, 12, 20, 40])
def test_the_interval_covers_every_mix_of_gains_and_losses(pairs):
    mixes = [(a / 20, b / 20) for a in range(1, 20) for b in range(1, min(a, 20 - a) + 1)]
    assert min(coverage(pairs, win, loss) for win, loss in mixes) >= 0.94


@pytest.mark.parametrize("groups", [4, 12, 30])
@pytest.mark.parametrize("sizes", [(3,), (1, 2, 3, 4), (1, 1, 1, 12)])
@pytest.mark.parametrize("together", [1, 0.5])
def test_the_interval_covers_the_gain_of_groups(groups, sizes, together):
    """A task shares its group's luck with the probability `together`."""
    dice = Random(0)

    def group(win):
        luck = dice.random()
        draws = (luck if dice.random() < together else dice.random() for _ in range(max(sizes)))
        return [float(draw < win) for draw in draws][: dice.choice(sizes)]

    for win in (0.1, 0.5, 0.9):
        gains = [paired_gain([group(win) for _ in range(groups)]) for _ in range(200)]
        assert sum(gain.low <= win <= gain.high for gain in gains) / 200 >= 0.94


def test_copies_of_one_task_add_no_certainty():
    differences = [1, 0, 1, -1, 1, 0]
    assert paired_gain([[d] * 10 for d in differences]) == pytest.approx(
        paired_gain([[d] for d in differences])
    )


def test_verdicts():
    assert paired_gain([[1]] * 3).verdict == "unclear"
    assert paired_gain([[1]] * 10).verdict == "improved"
    assert paired_gain([[-1]] * 10).verdict == "worse"


@pytest.mark.parametrize(
    ("freedom", "table"),
    [(1, 12.706), (1.5, 6.017), (2, 4.303), (5, 2.571), (9, 2.262), (10, 2.228), (30, 2.042)],
)
def test_students_quantile(freedom, table):
    assert t_quantile(freedom) == pytest.approx(table, abs=0.001)


def test_a_small_gain_on_every_task_is_an_improvement():
    assert {paired_gain([[0.05]] * n).verdict for n in range(30, 120)} == {"improved"}
    assert paired_gain([[-0.05]] * 30).verdict == "worse"
    assert paired_gain([[0.05]] * 20).verdict == "unclear"
    assert paired_gain([[0.05]] * 6 + [[0]] * 24).verdict == "unclear"
    assert paired_gain([[0.1 + 0.2 - 0.3]] * 500).verdict == "unclear"


@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 100))
def test_a_pass_or_fail_verdict_is_nearly_that_of_the_exact_sign_test(wins, losses, ties):
    changed = wins + losses
    chance = sum(math.comb(changed, n) for n in range(wins, changed + 1)) / 2**changed
    improved = interval(changed + ties, wins, losses).verdict == "improved"
    assert improved == (chance < 0.025) or 0.02 < chance < 0.03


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


@pytest.mark.parametrize("pairs", [5, 20, 30, 60, 100])
@pytest.mark.parametrize("null", NULLS)
def test_graded_rewards_with_no_true_gain_are_seldom_called_improved(null, pairs):
    """A sample that holds no loss, and gains 0.05 on 30 tasks, has to be `improved`."""
    loss = {"1 in 10": 0.1, "1 in 20": 0.05}.get(null[-7:], 1)
    unavoidable = (1 - loss) ** pairs if pairs >= 30 else 0
    assert verdicts(null, pairs, 400).count("improved") / 400 <= unavoidable + 0.035


def power(pairs, win, loss):
    return sum(p for p, gain in samples_of(pairs, win, loss) if gain.verdict == "improved")


def margin(pairs, win, loss):
    return sum(p * (gain.high - gain.low) / 2 for p, gain in samples_of(pairs, win, loss))


def print_table(corner, sizes, rows):
    print(f"| {corner} | {' | '.join(f'{n} tasks' for n in sizes)} |")
    print("|---" * (len(sizes) + 1) + "|")
    for name, cell in rows.items():
        print(f"| {name} | {' | '.join(map(cell, sizes))} |")
    print()


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()

    # The start passes half the time, and each side's outcome is independent of the other's.
    def mix(gain):
        return (0.5 + gain) / 2, (0.5 - gain) / 2

    rows = {"Half the interval's width": lambda n: f"±{margin(n, *mix(0.1)):.2f}"}
    for gain in (0.1, 0.2, 0.3):
        rows[f"A gain of {gain:.2f}"] = lambda n, gain=gain: f"{power(n, *mix(gain)):.0%}"
    rows["A gain of 0.10 that breaks no task"] = lambda n: f"{power(n, 0.1, 0):.0%}"
    print_table("Sealed", (15, 30, 60, 150, 300), rows)
    rows = {
        name: lambda n, name=name: f"{verdicts(name, n, 4_000).count('improved') / 4_000:.1%}"
        for name in NULLS
    }
    print_table("Difference on a task", (5, 10, 20, 30, 60, 100), rows)
