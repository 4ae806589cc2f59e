"""The confidence intervals behind every reported gain, and the arithmetic that they need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import mul
from statistics import mean, variance
from typing import Literal, NamedTuple

Verdict = Literal["improved", "unclear", "worse", "unchanged", "no_worse", "no_baseline"]

_Z = 1.959964  # the normal quantile of a two-sided 95% interval
_TIE = 1e-9  # a smaller difference is a rounding error
_FEW_GROUPS = 10  # this few groups say nothing about how large a difference can be
_MANY_GROUPS = 80  # with this many, a steady gain of 0.05 outweighs an unseen loss of 1
_MIN_SERIES_FREEDOM = 10  # from here, the series for Student's quantile is right to five digits


class GainEstimate(NamedTuple):
    """A mean gain and its 95% confidence interval."""

    mean: float
    low: float
    high: float

    @property
    def verdict(self) -> Verdict:
        return "improved" if self.low > 0 else "worse" if self.high < 0 else "unclear"


def paired_gain(
    groups: Sequence[Sequence[float]],
    weights: Sequence[Sequence[float]] | None = None,
    unseen_weight: float = 0.0,
) -> GainEstimate:
    """Estimate the mean of paired differences in [-1, 1], with its 95% interval.

    Each inner sequence is one group of related tasks, and groups are the independent units. Each
    end is Gaffke's bound, which allows for one more group that went the other way. For pass-or-fail
    rewards, the verdict is that of the exact sign test, or very nearly.

    `weights` has the shape of `groups`. A sample may well lack the few heaviest tasks, so the
    group that went the other way weighs at least `unseen_weight`.
    """
    weights = weights or [[1] * len(group) for group in groups]
    unit = max(map(max, weights))
    sums = [sum(map(mul, *pair)) / unit for pair in zip(groups, weights, strict=True)]
    sizes = [sum(each) / unit for each in weights]
    size = max(unseen_weight / unit, sum(n**2 for n in sizes) / sum(sizes))  # of a task's group
    mean, unseen = sum(sums) / sum(sizes), _bound_unseen_difference(groups)
    low = _lower_bound(sums, sizes, unseen, size)
    high = -_lower_bound([-each for each in sums], sizes, unseen, size)
    return GainEstimate(mean, max(-1.0, min(mean, low)), min(1.0, max(mean, high)))


def _lower_bound(
    sums: Sequence[float], sizes: Sequence[float], unseen: float, size: float
) -> float:
    """Return the 2.5% quantile of the mean under Dirichlet weights, with one more losing group.

    The quantile comes from the first three moments, by Wilson and Hilferty's approximation.
    """
    groups = [*zip(sums, sizes, strict=True), (-unseen * size, size)]
    count, tasks = len(groups), sum(sizes) + size
    centre = sum(total for total, _ in groups) / tasks
    residuals = [total - centre * members for total, members in groups]
    if (squares := sum(each**2 for each in residuals)) < _TIE**2:
        return centre
    deviation = math.sqrt(squares * count / (count + 1)) / tasks
    skew = 2 * sum(each**3 for each in residuals) / math.pow(squares, 1.5)
    skew *= math.sqrt(count * (count + 1)) / (count + 2)
    shift = -_Z / 6 - skew / 36
    return centre + deviation * 2 * shift * (3 + 3 * skew * shift + (skew * shift) ** 2)


def _bound_unseen_difference(groups: Sequence[Sequence[float]]) -> float:
    """Return how large a difference to allow for on a task that is not in the sample.

    The bound is 1 for pass-or-fail rewards, and for many groups. With a bound of 1, a smaller
    sample of graded rewards could never show a small, steady gain. Such a sample gets the largest
    difference seen, moved towards 1 the more ties and the fewer groups it has.
    """
    sizes = [abs(difference) for group in groups for difference in group]
    untied = sum(size > _TIE for size in sizes) / len(sizes)
    trust = untied * max(0.0, 1 - _FEW_GROUPS / len(groups))
    return max(1 - trust * (1 - max(sizes)), min(1.0, len(groups) / _MANY_GROUPS))


def unpaired_gain(before: Sequence[float], after: Sequence[float]) -> GainEstimate:
    """Estimate the difference of two means, with Welch's 95% interval. Each needs two values."""
    gain = mean(after) - mean(before)
    parts = [(variance(side) / len(side), len(side) - 1) for side in (before, after)]
    if not (total := sum(part for part, _ in parts)):
        return GainEstimate(gain, gain, gain)
    freedom = 1 / sum((part / total) ** 2 / degrees for part, degrees in parts)
    margin = t_quantile(freedom) * math.sqrt(total)
    return GainEstimate(gain, gain - margin, gain + margin)


def t_quantile(freedom: float) -> float:
    """Return Student's 97.5% quantile, for any real number of degrees of freedom from 1 up."""
    quantile = _cornish_fisher(freedom)
    if freedom < _MIN_SERIES_FREEDOM:  # the series is too low, so refine it by Newton's method
        angle = math.atan(quantile / math.sqrt(freedom))
        for _ in range(3):
            angle += (0.475 - _integrate_t_density(angle, freedom)) / _t_density(angle, freedom)
        quantile = math.sqrt(freedom) * math.tan(angle)
    return quantile


def _t_density(angle: float, freedom: float) -> float:
    """Return Student's density as a function of atan(t / sqrt(freedom))."""
    scale = math.gamma((freedom + 1) / 2) / math.gamma(freedom / 2) / math.sqrt(math.pi)
    return scale * math.pow(math.cos(angle), freedom - 1)


def _integrate_t_density(angle: float, freedom: float, strips: int = 200) -> float:
    """Integrate `_t_density` from 0 to `angle` by the midpoint rule."""
    width = angle / strips
    return width * sum(_t_density((n + 0.5) * width, freedom) for n in range(strips))


def _cornish_fisher(freedom: float) -> float:
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return float(sum(term / freedom**power for power, term in enumerate(terms)))


def invert_matrix(matrix: Sequence[Sequence[float]], ridge: float = 0.0) -> list[list[float]]:
    """Invert a Gram matrix with `ridge` on its diagonal. NumPy is no dependency of `evolve`."""
    size = len(matrix)
    rows = [[*row, *(float(i == j) for j in range(size))] for i, row in enumerate(matrix)]
    for i in range(size):
        rows[i][i] += ridge
    for i in range(size):  # Gauss-Jordan elimination
        rows[i] = pivot = [x / rows[i][i] for x in rows[i]]
        for j, row in enumerate(rows):
            if j != i and (factor := row[i]):
                rows[j] = [x - factor * y for x, y in zip(row, pivot, strict=True)]
    return [row[size:] for row in rows]
