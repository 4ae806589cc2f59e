"""The comparisons behind every reported gain."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import mean, variance
from typing import Literal, NamedTuple

Verdict = Literal["improved", "unclear", "worse", "unchanged"]

_Z = 1.959964  # the normal quantile of a two-sided 95% interval
_TIE = 1e-9  # a smaller difference is rounding
_FEW_GROUPS = 10  # so few say nothing about how large a difference can be


class Gain(NamedTuple):
    mean: float
    low: float
    high: float

    @property
    def verdict(self) -> Verdict:
        return "improved" if self.low > 0 else "worse" if self.high < 0 else "unclear"


def paired_gain(groups: Sequence[Sequence[float]]) -> Gain:
    """The mean of paired differences in [-1, 1], with its 95% interval.

    Each inner sequence is one group of related tasks, and groups are the independent units. As in
    Agresti and Min's interval for paired proportions, two imaginary pairs with no net gain are
    added, so that a few pairs that happen to agree cannot claim certainty.
    """
    pairs = sum(map(len, groups))
    total = sum(map(sum, groups))
    size = pairs / len(groups)  # the imaginary pairs stand for groups of the usual size
    padded = pairs + 2 * size
    centre = total / padded
    squares = sum((sum(group) - centre * len(group)) ** 2 for group in groups)
    squares += size**2 * (_imaginary_difference(groups) ** 2 + 2 * centre**2)
    margin = t_quantile(len(groups) + 1) * math.sqrt(squares) / padded
    mean = total / pairs
    return Gain(mean, max(-1.0, min(mean, centre - margin)), min(1.0, max(mean, centre + margin)))


def _imaginary_difference(groups: Sequence[Sequence[float]]) -> float:
    """The largest difference seen, moved towards 1 as far as ties or few groups leave it in doubt.

    It is exactly 1 for rewards of pass or fail.
    """
    sizes = [abs(difference) for group in groups for difference in group]
    untied = sum(size > _TIE for size in sizes) / len(sizes)
    trust = untied * max(0.0, 1 - _FEW_GROUPS / len(groups))
    return 1 - trust * (1 - max(sizes))


def unpaired_gain(before: Sequence[float], after: Sequence[float]) -> Gain:
    """The difference of two means, with Welch's 95% interval. Each side needs two values."""
    gain = mean(after) - mean(before)
    parts = [(variance(side) / len(side), len(side) - 1) for side in (before, after)]
    if not (total := sum(part for part, _ in parts)):
        return Gain(gain, gain, gain)
    freedom = 1 / sum((part / total) ** 2 / degrees for part, degrees in parts)
    margin = t_quantile(freedom) * math.sqrt(total)
    return Gain(gain, gain - margin, gain + margin)


def t_quantile(freedom: float) -> float:
    """Student's 97.5% quantile by the Cornish-Fisher series: within 1% from two degrees up."""
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return float(sum(term / freedom**power for power, term in enumerate(terms)))
