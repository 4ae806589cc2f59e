"""The walk-forward backtest: returns after costs, Sharpe ratios and the look-ahead check."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import NormalDist

import numpy as np
from numpy.random import Generator

from evograft.core.errors import Rejected, check_number
from evograft.core.text import format_count
from evograft.evaluators.dataset import SandboxJobRunner
from evograft.evaluators.quant import job
from evograft.evaluators.quant.job import Floats
from evograft.evaluators.quant.prices import STALE_ROWS, PriceTable

RESAMPLES = 2_000
MIN_STD = 1e-14  # a smaller standard deviation of returns is rounding error
_NORMAL = NormalDist()

BASIS_POINT = 1e-4
MIN_WEIGHT, MAX_WEIGHT = 1e-9, 1e100  # a smaller weight counts as 0, and a larger one as invalid

TOLERANCE = 1e-6  # of a row's largest weight, since small weights earn the same Sharpe ratio
TREND_ROWS, MAX_LOG_MOVE = 30, 3.0  # a random future's rows of trend, and its largest log move


@dataclass(frozen=True)
class BacktestConfig:
    """The arguments of `quant_evaluator`, in its units."""

    cost: float
    borrow: float
    risk_free: float
    leverage: float
    delay: int
    folds: int
    gap: int

    def __post_init__(self) -> None:
        check_number("cost, in basis points,", self.cost, 0, 1_000)
        check_number("borrow, in basis points a year,", self.borrow, 0, 10_000)
        check_number("risk_free, in basis points a year,", self.risk_free, -1_000, 10_000)
        check_number("leverage", self.leverage, 0.01, 100)
        check_number("delay", self.delay, 0, 100, whole=True)
        check_number("folds", self.folds, 5, 50, whole=True)
        check_number("gap", self.gap, 0, 100_000, whole=True)

    @property
    def lag(self) -> int:
        """The number of rows from a decision to the first return that it earns."""
        return 1 + self.delay

    def describe(self) -> str:
        when = f"{format_count(self.delay, 'row')} later" if self.delay else "of the same row"
        return (
            f"Weights are traded at the close {when}, for {self.cost:g} basis points of the amount "
            f"traded. Shorts pay {self.borrow:g} basis points a year. A row whose absolute weights "
            f"add up to more than {self.leverage:g} is scaled down."
        )


@dataclass(frozen=True)
class PortfolioReturns:
    """A portfolio's results, with a value for each period. `size` is its gross exposure."""

    net: Floats
    excess: Floats
    turnover: Floats
    size: Floats
    yearly: float

    def __getitem__(self, rows: slice) -> PortfolioReturns:
        series = (self.net, self.excess, self.turnover, self.size)
        net, excess, turnover, size = (each[rows] for each in series)
        return PortfolioReturns(net, excess, turnover, size, self.yearly)

    def sharpe(self, extra_cost: float = 0) -> float:
        after_costs = self.excess - extra_cost * BASIS_POINT * self.turnover
        return sharpe(after_costs) * math.sqrt(self.yearly)

    def metrics(self) -> dict[str, float]:
        growth = float(equity(self.net)[-1] ** (self.yearly / len(self.net)) - 1)
        max_drawdown = float(drawdown(self.net).max())
        found = {"sharpe": self.sharpe(), "annual_return": growth, "max_drawdown": max_drawdown}
        found["turnover"] = float(self.turnover.mean() * self.yearly)
        return found | ({"calmar": growth / max_drawdown} if max_drawdown else {})


def equity(net: Floats) -> Floats:
    """Return the value of 1 invested. After a total loss it stays at 0."""
    return np.maximum(1 + net, 0.0).cumprod()


def drawdown(net: Floats) -> Floats:
    curve = equity(net)
    return 1 - curve / np.maximum(np.maximum.accumulate(curve), 1)


class MarketSimulator:
    """Turns weights into returns after costs, from row `first` on. Portfolios start in cash."""

    def __init__(self, quotes: Floats, first: int, config: BacktestConfig, yearly: float) -> None:
        self._config, self._yearly = config, yearly
        quoted = ~np.isnan(quotes)
        self._closes = np.take_along_axis(quotes, _last_true_row(quoted), axis=0)[first - 1 :]
        self.returns: Floats = np.nan_to_num(self._closes[1:] / self._closes[:-1] - 1)
        self._tradable = quoted[first - 1 : -1]
        self._last_trade = _last_true_row(self._tradable)
        ended = ~np.logical_or.accumulate(quoted[::-1])[::-1][first - 1 : -1]
        self._holdable = np.logical_or.accumulate(self._tradable) & ~ended

    def simulate(self, targets: Floats) -> PortfolioReturns:
        """Return the results of holding the weights `targets`, which has a row for each period."""
        config = self._config
        size = np.abs(targets).sum(axis=1, keepdims=True)
        capped = targets * (config.leverage / np.maximum(size, config.leverage))
        # Do not trade without a quote, since trading at a stale price would be a riskless gain.
        held = np.take_along_axis(capped, self._last_trade, axis=0) * self._holdable
        gross = (held * self.returns).sum(axis=1)
        left = np.where(gross > -1, 1 + gross, np.inf)[:, None]
        drifted = np.vstack([np.zeros_like(held[0]), (held * (1 + self.returns) / left)[:-1]])
        turnover = np.abs(held - drifted).sum(axis=1)
        rate = BASIS_POINT / self._yearly
        shorts = np.maximum(-held, 0).sum(axis=1)
        net = gross - config.cost * BASIS_POINT * turnover - config.borrow * rate * shorts
        excess = net - config.risk_free * rate * held.sum(axis=1)  # cash would earn that rate
        return PortfolioReturns(net, excess, turnover, np.abs(held).sum(axis=1), self._yearly)

    def buy_and_hold(self) -> PortfolioReturns:
        """Buy equal amounts of the assets that trade in the first period, and never rebalance."""
        worth = np.where(self._tradable[0], self._closes[:-1] / self._closes[0], 0)
        return self.simulate(worth / worth.sum(axis=1, keepdims=True))


def _last_true_row(happened: np.ndarray) -> np.ndarray:
    """For each cell, return the last row up to its own that is true in that column, or else 0."""
    return np.maximum.accumulate(happened * np.arange(len(happened))[:, None])


@dataclass(frozen=True)
class BacktestFold:
    """What a strategy sees in one fold.

    It fits on the first `past` rows of the `shown` prices, and decides the weights of `rows`. It
    sees only the assets that are `listed`, which have had a price by the end of the fold.
    """

    shown: Floats
    listed: np.ndarray
    past: int
    rows: slice

    def weights(self, run_job: SandboxJobRunner, changed: dict[str, float] | None = None) -> Floats:
        """Run the strategy. The result is NaN where a priced asset got no usable weight."""
        answer = run_job(job.decide, self.shown[:, self.listed], self.past, self.rows, changed)
        priced = ~np.isnan(self.shown[self.rows])
        if len(answer) != priced[:, self.listed].size * 8:
            raise Rejected("crashed", "It answered with something other than its weights.")
        found = np.zeros(priced.shape)
        found[:, self.listed] = np.frombuffer(answer).reshape(len(found), -1)
        found[~(np.abs(found) < MAX_WEIGHT)] = np.nan
        found[~priced | (np.abs(found) < MIN_WEIGHT)] = 0
        return found

    def with_future(self, cut: int, future: Floats) -> BacktestFold:
        """Return the fold up to row `cut`, with `future` in place of the true prices after it."""
        shown = np.vstack([self.shown[: cut + 1], future])
        return replace(self, shown=shown, rows=slice(self.rows.start, cut + 1))


class WalkForward:
    """The consecutive folds between the rows `edges`. It holds no price after the last edge."""

    def __init__(self, prices: PriceTable, edges: Sequence[int], config: BacktestConfig) -> None:
        table, first = prices.table.iloc[: edges[-1]].dropna(how="all", axis=1), edges[0]
        shown = (table / table.bfill().iloc[0] * 100).ffill(limit=STALE_ROWS).to_numpy()
        self.dates = [*table.index[first:].astype(str)]
        self.spans = [slice(low - first, high - first) for low, high in pairwise(edges)]
        self.folds = [
            BacktestFold(
                shown[:high],
                ~np.isnan(shown[:high]).all(axis=0),
                low - config.lag - config.gap,
                slice(low - config.lag, high - config.lag),
            )
            for low, high in pairwise(edges)
        ]
        self.market = MarketSimulator(table.to_numpy(), first, config, prices.yearly)
        priced = ~np.isnan(shown[first - config.lag : -config.lag])
        self.equal_weight = self.market.simulate(priced / priced.sum(axis=1, keepdims=True))
        self.buy_and_hold = self.market.buy_and_hold()

    def weights(self, run_job: SandboxJobRunner, changed: dict[str, float] | None = None) -> Floats:
        """Return a row for each period. Each fold is its own job, which sees no later prices."""
        return np.vstack([fold.weights(run_job, changed) for fold in self.folds])

    def simulate(self, weights: Floats) -> PortfolioReturns:
        if len(unusable := np.flatnonzero(np.isnan(weights).any(axis=1))):
            raise Rejected(
                "invalid",
                f"Weights are NaN or infinite in {len(unusable):,} scored rows, first in row "
                f"{self.folds[0].rows.start + unusable[0]}. Give 0 to an asset that is not held, "
                "with fillna(0), and do not divide by 0.",
            )
        return self.market.simulate(weights)


def sharpe(excess: Floats) -> float:
    """Return the Sharpe ratio for one period. The functions below are not annualised either."""
    std = excess.std(ddof=1)
    return float(excess.mean() / std) if std > MIN_STD else 0.0


def expected_max_sharpe(variance: float, trials: int) -> float:
    """Return the expected best Sharpe ratio among `trials` strategies with no skill."""
    if trials < 2:
        return 0.0
    usual, far = (_NORMAL.inv_cdf(1 - 1 / n) for n in (trials, trials * math.e))
    return math.sqrt(variance) * ((1 - np.euler_gamma) * usual + np.euler_gamma * far)


def deflated_sharpe(
    ratio: float, hurdle: float, periods: int, skew: float, kurtosis: float
) -> float:
    """Return Bailey and López de Prado's (2014) probability that the true ratio beats `hurdle`."""
    variance = max(1 - skew * ratio + (kurtosis - 1) * ratio**2 / 4, MIN_STD)
    return _NORMAL.cdf((ratio - hurdle) * math.sqrt((periods - 1) / variance))


def sharpe_confidence(excess: Floats, hurdle: float = 0.0) -> float:
    """Return `deflated_sharpe` with the series' own moments, or 0 for a constant series."""
    if (std := excess.std()) <= MIN_STD:
        return 0.0
    scores = (excess - excess.mean()) / std
    return deflated_sharpe(
        sharpe(excess), hurdle, len(excess), (scores**3).mean(), (scores**4).mean()
    )


def hedge_market(excess: Floats, market: Floats) -> Floats:
    """Return the residual of the returns after removing their beta to the market."""
    beta = np.cov(excess, market)[0, 1] / market.var(ddof=1) if market.std() > MIN_STD else 0.0
    rest: Floats = excess - beta * market
    # A Sharpe ratio ignores scale, so a negligible residual could otherwise score well.
    return rest if rest.std() > 0.01 * excess.std() else np.zeros_like(rest)


def sharpe_interval(excess: Floats, other: Floats | None = None) -> tuple[float, float]:
    """Return the 95% interval of a Sharpe ratio, or of its lead over `other` in the same periods.

    The circular block bootstrap keeps runs of good, bad and volatile periods together.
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


def check_leakage(
    run_job: SandboxJobRunner, walk: WalkForward, weights: Floats, depth: int
) -> None:
    """Raise `Rejected` if replacing the prices after a row changes the weights up to that row.

    The number of rows that are tried grows with `depth`.
    """
    # Seed by the weights: the check repeats, but has no fixed rows that a search could avoid.
    random = np.random.default_rng([depth, zlib.crc32(weights.tobytes())])
    for period, directions in _choose_cuts(walk, np.nan_to_num(weights), depth, random).items():
        fold, span = next(
            pair for pair in zip(walk.folds, walk.spans, strict=True) if period < pair[1].stop
        )
        cut = fold.rows.start + period - span.start
        path = _random_future(len(fold.shown) - cut - 1, weights.shape[1], random)
        for direction in directions:
            _check_cut(
                run_job, fold, weights[span], cut, fold.shown[cut] * np.exp(direction * path)
            )


def _check_cut(
    run_job: SandboxJobRunner, fold: BacktestFold, weights: Floats, cut: int, future: Floats
) -> None:
    try:
        again = fold.with_future(cut, future).weights(run_job)
    except Rejected as fault:
        detail = f"It failed once the prices after row {cut} were replaced.\n{fault.detail}"
        raise Rejected(fault.reason, detail) from None
    if len(moved := _changed_rows(weights[: len(again)], again)):
        _check_repeatable(run_job, fold, weights)
        raise Rejected(
            "leakage",
            f"It looks ahead: replacing the prices after row {cut} changed the weights of row "
            f"{fold.rows.start + moved[0]}. Look for a negative shift, bfill, a centred window "
            "or a statistic of a whole column, and use rolling or expanding ones.",
        )


def _check_repeatable(run_job: SandboxJobRunner, fold: BacktestFold, weights: Floats) -> None:
    if len(moved := _changed_rows(weights, fold.weights(run_job))):
        raise Rejected(
            "unrepeatable",
            f"The same prices gave different weights, first in row {fold.rows.start + moved[0]}. "
            "Seed every random generator, and use neither the clock nor the order of threads.",
        )


def _changed_rows(before: Floats, after: Floats) -> np.ndarray:
    slack = TOLERANCE * np.abs(np.nan_to_num(before)).max(axis=1, keepdims=True)
    differs = (np.abs(after - before) > slack) | (np.isnan(after) != np.isnan(before))
    return np.flatnonzero(differs.any(axis=1))


def _choose_cuts(
    walk: WalkForward, weights: Floats, depth: int, random: Generator
) -> dict[int, list[int]]:
    """Choose the rows after which to replace prices, each with the directions of the future.

    A short look-ahead shows only just before a cut, so cut where it would pay most. Those cuts get
    the future both rising and falling, since one of the two may agree with the true prices.
    """
    trades = np.diff(weights, axis=0, prepend=weights[:1])
    traded = np.abs(trades).sum(axis=1)
    signals = (
        (trades * walk.market.returns).sum(axis=1),  # the best-timed trades
        (weights * walk.market.returns).sum(axis=1),
        traded,
        np.concatenate([_listing_changes(fold) for fold in walk.folds]),
    )
    likely = [row for each in signals for row in np.argsort(-each)[:depth] if each[row] > 0]
    drawn = []
    for span in walk.spans:
        chances = traded[span] + (0.1 * traded[span].mean() or 1)  # not trading can leak too
        rows = random.choice(len(chances), depth, replace=False, p=chances / chances.sum())
        drawn += [*(span.start + rows)]
    return {int(row): [1, -1] if row in likely else [1] for row in (*likely, *drawn)}


def _listing_changes(fold: BacktestFold) -> np.ndarray:
    """Count, for each row, the assets that gain or lose their price in the next row."""
    missing = np.isnan(fold.shown[fold.rows.start : fold.rows.stop + 1])
    return np.asarray((missing[1:] != missing[:-1]).sum(axis=1))


def _random_future(rows: int, assets: int, random: Generator) -> Floats:
    """Return log prices that are independent of the true future, and of who lists or delists.

    Each asset gets a new volatility and a steep trend, so that any statistic of it changes.
    """
    steps = random.normal(size=(rows, assets)) * random.uniform(0.002, 0.04, assets)
    steps[:TREND_ROWS] += random.choice([-1, 1], assets) * random.uniform(0.02, 0.08, assets)
    return MAX_LOG_MOVE * np.tanh(np.cumsum(steps, axis=0) / MAX_LOG_MOVE)
