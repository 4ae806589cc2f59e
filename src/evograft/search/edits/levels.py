"""What a task scores with its fix on and without, and how much rewards vary around that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

LOW, HIGH, PRIOR_ROLLOUTS = 0.25, 0.9, 2.0
LEAST_GAP = 0.03
BETTER = 0.7  # the share of the noise that plain addition has to get under, to take over
NOISIEST = 0.018  # past this variance, failures are low by chance, which flatters differences
GAP_PER_SD = 1.5
LEAST_NOISE = 1e-4  # a variance
MOST_EVIDENCE = 4  # the log-likelihood ratio of one rollout, even if rewards have no noise


class Moments(NamedTuple):
    """Sums over one task's rollouts. The last four are expected values, over what may fix it."""

    rollouts: int
    total: float
    squares: float
    fixed: float  # rollouts with the fix on
    fixed_squared: float
    fixed_total: float  # the sum of their rewards


@dataclass
class Levels:
    """A reward is `low` or `high`, plus the task's own offset, plus noise.

    Where rollouts of one task differ only as the edits make them, `noise` falls to nothing. The
    offset then cancels, and two rollouts of a task give an exact paired difference.
    """

    low: float = LOW
    high: float = HIGH
    noise: float = 0.1  # the variance within a task
    between: float = 0.0  # the variance of the tasks' offsets
    widest: float = 1.0  # gap
    unbounded_noise: float = 0.0  # the noise when the gap was last free to be wide

    @property
    def gap(self) -> float:
        return self.high - self.low

    @property
    def variance(self) -> float:
        """The noise, widened since rewards are far from normal and a task may have two fixes."""
        return self.noise + self.gap**2 / (2 * MOST_EVIDENCE)

    @property
    def is_additive(self) -> bool:
        return self.widest < 1

    def compare(self, additive_noise: float) -> None:
        """Where a task has several causes, each edit adds its part, and no one edit is the fix.

        Fitting one wide gap to that is a local optimum. So if plain addition explains the rewards
        better, the gap is held to what that leaves unexplained.
        """
        if not self.is_additive:
            self.unbounded_noise = self.noise
        bar = min(NOISIEST, (1 if self.is_additive else BETTER) * self.unbounded_noise)
        better = additive_noise < bar
        self.widest = min(0.5, LEAST_GAP + GAP_PER_SD * additive_noise**0.5) if better else 1.0

    def shrinkage(self, count: int, variance: float) -> float:
        """The share of a task's summed residuals that is its offset."""
        return self.between / (count * self.between + variance)

    def refit(self, tasks: Sequence[Moments]) -> None:
        """One step of expectation-maximisation, by generalised least squares."""
        nn, nk, kk = 2 * PRIOR_ROLLOUTS, PRIOR_ROLLOUTS, PRIOR_ROLLOUTS
        first = tasks[0].total / tasks[0].rollouts
        nr, kr = PRIOR_ROLLOUTS * (min(first, LOW) + HIGH), PRIOR_ROLLOUTS * HIGH
        for n, total, _, k, k2, fixed_total in tasks:
            c = self.shrinkage(n, self.variance)
            nn, nk, kk = nn + n - c * n * n, nk + k - c * n * k, kk + k - c * k2
            nr, kr = nr + total - c * n * total, kr + fixed_total - c * k * total
        gap = min(self.widest, max(LEAST_GAP, (nn * kr - nk * nr) / (nn * kk - nk * nk)))
        self.low = low = max(0.0, (nr - nk * gap) / nn)
        self.high = low + gap
        within = offsets = squares = 0.0
        for n, total, raw, k, k2, fixed_total in tasks:
            excess = total - n * low
            summed = excess**2 - 2 * gap * k * excess + gap**2 * k2
            square = raw - 2 * low * total + n * low**2 - 2 * gap * (fixed_total - k * low)
            square += gap**2 * k
            within, offsets, squares = (
                within + square - summed / n,
                offsets + summed / n,
                squares + square,
            )
        rollouts = sum(task.rollouts for task in tasks)
        overall = (squares + 0.1 * PRIOR_ROLLOUTS) / (rollouts + PRIOR_ROLLOUTS)
        repeats = rollouts - len(tasks)
        self.noise = max(LEAST_NOISE, (within + 4 * overall) / (repeats + 4))
        self.between = max(0.0, (offsets - len(tasks) * self.noise) / rollouts)
