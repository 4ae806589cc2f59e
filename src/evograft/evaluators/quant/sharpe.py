"""Sharpe ratios, and how far luck explains them. All are for one period, not a year."""

from __future__ import annotations

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
RESAMPLES = 2_000
FLAT = 1e-14  # returns that vary less are rounding
_NORMAL = NormalDist()


def sharpe(excess: Floats) -> float:
    spread = excess.std(ddof=1)
    return float(excess.mean() / spread) if spread > FLAT else 0.0


def luckiest(variance: float, trials: int) -> float:
    """The best Sharpe ratio to expect of so many trials with no skill."""
    if trials < 2:
        return 0.0
    usual, far = (_NORMAL.inv_cdf(1 - 1 / n) for n in (trials, trials * math.e))
    return math.sqrt(variance) * ((1 - np.euler_gamma) * usual + np.euler_gamma * far)


def deflated(ratio: float, hurdle: float, periods: int, skew: float, kurtosis: float) -> float:
    """Bailey and López de Prado's (2014) confidence that the true ratio is above `hurdle`."""
    variance = max(1 - skew * ratio + (kurtosis - 1) * ratio**2 / 4, FLAT)
    return _NORMAL.cdf((ratio - hurdle) * math.sqrt((periods - 1) / variance))


def confidence(excess: Floats, hurdle: float = 0.0) -> float:
    """`deflated`, with a series' own moments. One that does not move gives no confidence."""
    if (spread := excess.std()) <= FLAT:
        return 0.0
    scores = (excess - excess.mean()) / spread
    return deflated(sharpe(excess), hurdle, len(excess), (scores**3).mean(), (scores**4).mean())


def hedged(excess: Floats, market: Floats) -> Floats:
    """What is left of the returns once their share of the market's is taken out."""
    beta = np.cov(excess, market)[0, 1] / market.var(ddof=1) if market.std() > FLAT else 0.0
    rest: Floats = excess - beta * market
    # A ratio has no scale, so it would make much of a difference that is next to nothing.
    return rest if rest.std() > 0.01 * excess.std() else np.zeros_like(rest)


def interval(excess: Floats, other: Floats | None = None) -> tuple[float, float]:
    """The 95% interval of a Sharpe ratio, or of its lead over `other` in the same periods.

    The circular block bootstrap keeps runs of good, bad and wild periods together.
    """
    size, random = len(excess), np.random.default_rng(0)
    block = np.arange(length := math.ceil(size ** (1 / 3)))
    draws = []
    for _ in range(RESAMPLES):
        starts = random.integers(size, size=(math.ceil(size / length), 1))
        rows = (starts + block).ravel()[:size] % size
        draws.append(sharpe(excess[rows]) - (0 if other is None else sharpe(other[rows])))
    low, high = np.quantile(draws, [0.025, 0.975])
    return float(low), float(high)
