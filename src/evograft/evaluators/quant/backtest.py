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
FLAT = 1e-14  # returns that vary less are rounding
_NORMAL = NormalDist()

BASIS_POINT = 1e-4
SEALED_SHARE = 0.2
SPREAD_PENALTY, DRAWDOWN_PENALTY, TURNOVER_PENALTY = 0.5, 0.5, 0.002
START = '''\
import numpy as np
import pandas as pd


def weights(prices):
    """Equal weight in every asset that has a price."""
    priced = prices.notna().astype(float)
    return priced.div(priced.sum(axis=1), axis=0).fillna(0.0)
'''

MIN_WEIGHT, MAX_WEIGHT = 1e-9, 1e100  # weights

TOLERANCE = 1e-6  # of a row's largest weight, since small weights earn the same Sharpe ratio
TREND_ROWS, FURTHEST = 30, 3.0  # of an invented future; the second is a logarithm


def sharpe(excess: Floats) -> float:
    spread = excess.std(ddof=1)
    return float(excess.mean() / spread) if spread > FLAT else 0.0


def expected_max_sharpe(variance: float, trials: int) -> float:
    """The best Sharpe ratio to expect of so many trials with no skill."""
    if trials < 2:
        return 0.0
    usual, far = (_NORMAL.inv_cdf(1 - 1 / n) for n in (trials, trials * math.e))
    return math.sqrt(variance) * ((1 - np.euler_gamma) * usual + np.euler_gamma * far)


def deflated_sharpe(
    ratio: float, hurdle: float, periods: int, skew: float, kurtosis: float
) -> float:
    """Bailey and López de Prado's (2014) confidence that the true ratio is above `hurdle`."""
    variance = max(1 - skew * ratio + (kurtosis - 1) * ratio**2 / 4, FLAT)
    return _NORMAL.cdf((ratio - hurdle) * math.sqrt((periods - 1) / variance))


def sharpe_confidence(excess: Floats, hurdle: float = 0.0) -> float:
    """`deflated`, with a series' own moments. One that does not move gives no confidence."""
    if (spread := excess.std()) <= FLAT:
        return 0.0
    scores = (excess - excess.mean()) / spread
    return deflated_sharpe(
        sharpe(excess), hurdle, len(excess), (scores**3).mean(), (scores**4).mean()
    )


def hedge_market(excess: Floats, market: Floats) -> Floats:
    """What is left of the returns once their share of the market's is taken out."""
    beta = np.cov(excess, market)[0, 1] / market.var(ddof=1) if market.std() > FLAT else 0.0
    rest: Floats = excess - beta * market
    # A ratio has no scale, so it would make much of a difference that is next to nothing.
    return rest if rest.std() > 0.01 * excess.std() else np.zeros_like(rest)


def sharpe_interval(excess: Floats, other: Floats | None = None) -> tuple[float, float]:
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
        """The rows from a decision to the first return that it earns."""
        return 1 + self.delay

    def terms(self) -> str:
        when = f"{format_count(self.delay, 'row')} later" if self.delay else "of the same row"
        return (
            f"Weights are traded at the close {when}, for {self.cost:g} basis points of the amount "
            f"traded. Shorts pay {self.borrow:g} basis points a year. A row whose absolute weights "
            f"add up to more than {self.leverage:g} is scaled down."
        )

    def brief(self, assets: int, warm_up: int, yearly: float) -> str:
        return f"""\
Write a trading strategy in Python, with numpy and pandas.

Define `weights(prices)`. `prices` is a DataFrame of closing prices, oldest first, with about \
{yearly:g} rows a year and up to {format_count(assets, "column")}, one for each asset. Dates and names \
are hidden: the index counts from 0, and every asset starts at 100. NaN means that an asset has no \
price then. Return a DataFrame of the same shape: the share of capital to hold in each asset, \
negative for a short. The first {warm_up:,} rows are history and are not scored. After them, every \
asset with a price needs a finite weight.

Row t of the weights may depend only on rows 0 to t of the prices. This is tested by replacing \
later prices, and a strategy that fails is thrown out. So use rolling, expanding or ewm \
statistics, and never a negative shift, bfill, a centred window or a statistic of a whole column. \
Seed any randomness. The function is called many times, so keep it vectorised.

To learn from data, also define `fit(past)`. It is called before each fold with earlier prices \
alone, and what it returns is passed on: `weights(prices, fitted)`.

Put each tunable number in a top-level constant in capitals, such as `WINDOW = 60`. The winner is \
also tried with each one 20% lower and higher.

{self.terms()}

`fitness` is the median annual Sharpe ratio of {self.folds} consecutive folds after costs, less \
{SPREAD_PENALTY:g} x their standard deviation, {DRAWDOWN_PENALTY:g} x the maximum drawdown and \
{TURNOVER_PENALTY:g} x the yearly turnover. Smaller weights do not shrink these. The winner is \
judged on other data, so prefer a simple idea with a reason to work to finely tuned numbers."""


@dataclass(frozen=True)
class PortfolioReturns:
    """Each array has a value for each period. `size` is the sum of the absolute weights."""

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
        dearer = self.excess - extra_cost * BASIS_POINT * self.turnover
        return sharpe(dearer) * math.sqrt(self.yearly)

    def metrics(self) -> dict[str, float]:
        growth = float(equity(self.net)[-1] ** (self.yearly / len(self.net)) - 1)
        fall = float(drawdown(self.net).max())
        found = {"sharpe": self.sharpe(), "annual_return": growth, "max_drawdown": fall}
        found["turnover"] = float(self.turnover.mean() * self.yearly)
        return found | ({"calmar": growth / fall} if fall else {})


def equity(net: Floats) -> Floats:
    """From 1. What is lost entirely stays lost."""
    return np.maximum(1 + net, 0.0).cumprod()


def drawdown(net: Floats) -> Floats:
    curve = equity(net)
    return 1 - curve / np.maximum(np.maximum.accumulate(curve), 1)


class MarketSimulator:
    """The periods from row `first` of the quotes to their end. Every account opens in cash."""

    def __init__(self, quotes: Floats, first: int, rules: BacktestConfig, yearly: float) -> None:
        self._rules, self._yearly = rules, yearly
        quoted = ~np.isnan(quotes)
        self._closes = np.take_along_axis(quotes, _last_true_row(quoted), axis=0)[first - 1 :]
        self.returns: Floats = np.nan_to_num(self._closes[1:] / self._closes[:-1] - 1)
        self._tradable = quoted[first - 1 : -1]
        self._last_trade = _last_true_row(self._tradable)
        ended = ~np.logical_or.accumulate(quoted[::-1])[::-1][first - 1 : -1]
        self._holdable = np.logical_or.accumulate(self._tradable) & ~ended

    def account(self, targets: Floats) -> PortfolioReturns:
        """`targets` are the weights that are wanted over each period."""
        rules = self._rules
        size = np.abs(targets).sum(axis=1, keepdims=True)
        capped = targets * (rules.leverage / np.maximum(size, rules.leverage))
        # With no quote there is no trade, or a stale price would be a free lunch.
        held = np.take_along_axis(capped, self._last_trade, axis=0) * self._holdable
        gross = (held * self.returns).sum(axis=1)
        left = np.where(gross > -1, 1 + gross, np.inf)[:, None]
        drifted = np.vstack([np.zeros_like(held[0]), (held * (1 + self.returns) / left)[:-1]])
        turnover = np.abs(held - drifted).sum(axis=1)
        rate = BASIS_POINT / self._yearly
        shorts = np.maximum(-held, 0).sum(axis=1)
        net = gross - rules.cost * BASIS_POINT * turnover - rules.borrow * rate * shorts
        excess = net - rules.risk_free * rate * held.sum(axis=1)  # cash would earn that rate
        return PortfolioReturns(net, excess, turnover, np.abs(held).sum(axis=1), self._yearly)

    def buy_and_hold(self) -> PortfolioReturns:
        """Equal amounts of what could be bought at the opening, left to drift."""
        worth = np.where(self._tradable[0], self._closes[:-1] / self._closes[0], 0)
        return self.account(worth / worth.sum(axis=1, keepdims=True))


def _last_true_row(happened: np.ndarray) -> np.ndarray:
    """For each cell, the last row up to its own in which it happened, or else 0."""
    return np.maximum.accumulate(happened * np.arange(len(happened))[:, None])


@dataclass(frozen=True)
class BacktestFold:
    """Its weights are decided in `rows` of the `shown` prices, after a fit on the first `past`.

    `listed` marks the assets that have had a price by its end. A strategy learns of no other.
    """

    shown: Floats
    listed: np.ndarray
    past: int
    rows: slice

    def weights(self, ask: SandboxJobRunner, changed: dict[str, float] | None = None) -> Floats:
        """NaN where the strategy gave no usable weight to an asset that has a price."""
        answer = ask(job.decide, self.shown[:, self.listed], self.past, self.rows, changed)
        priced = ~np.isnan(self.shown[self.rows])
        if len(answer) != priced[:, self.listed].size * 8:
            raise Rejected("crashed", "It answered with something other than its weights.")
        found = np.zeros(priced.shape)
        found[:, self.listed] = np.frombuffer(answer).reshape(len(found), -1)
        found[~(np.abs(found) < MAX_WEIGHT)] = np.nan
        found[~priced | (np.abs(found) < MIN_WEIGHT)] = 0
        return found

    def until(self, cut: int, future: Floats) -> BacktestFold:
        """As far as row `cut`, with `future` in place of the true prices after it."""
        shown = np.vstack([self.shown[: cut + 1], future])
        return replace(self, shown=shown, rows=slice(self.rows.start, cut + 1))


class WalkForward:
    """The folds between `edges`, which are rows of returns. It holds no price after the last."""

    def __init__(self, prices: PriceTable, edges: Sequence[int], rules: BacktestConfig) -> None:
        table, first = prices.table.iloc[: edges[-1]].dropna(how="all", axis=1), edges[0]
        shown = (table / table.bfill().iloc[0] * 100).ffill(limit=STALE_ROWS).to_numpy()
        self.dates = [*table.index[first:].astype(str)]
        self.spans = [slice(low - first, high - first) for low, high in pairwise(edges)]
        self.folds = [
            BacktestFold(
                shown[:high],
                ~np.isnan(shown[:high]).all(axis=0),
                low - rules.lag - rules.gap,
                slice(low - rules.lag, high - rules.lag),
            )
            for low, high in pairwise(edges)
        ]
        self.market = MarketSimulator(table.to_numpy(), first, rules, prices.yearly)
        priced = ~np.isnan(shown[first - rules.lag : -rules.lag])
        self.equal_weight = self.market.account(priced / priced.sum(axis=1, keepdims=True))
        self.buy_and_hold = self.market.buy_and_hold()

    def weights(self, ask: SandboxJobRunner, changed: dict[str, float] | None = None) -> Floats:
        """A row for each period. Each fold has a job of its own, which is sent no later fold."""
        return np.vstack([fold.weights(ask, changed) for fold in self.folds])

    def account(self, weights: Floats) -> PortfolioReturns:
        if len(unusable := np.flatnonzero(np.isnan(weights).any(axis=1))):
            raise Rejected(
                "invalid",
                f"Weights are NaN or infinite in {len(unusable):,} scored rows, first in row "
                f"{self.folds[0].rows.start + unusable[0]}. Give 0 to an asset that is not held, "
                "with fillna(0), and do not divide by 0.",
            )
        return self.market.account(weights)


def check_leakage(ask: SandboxJobRunner, walk: WalkForward, weights: Floats, depth: int) -> None:
    """Raises `Rejected` if `weights` drew on later prices. The work grows with `depth`."""
    # The same for one strategy each time, but no fixed rows that a search could learn to avoid.
    random = np.random.default_rng([depth, zlib.crc32(weights.tobytes())])
    for period, ways in _choose_cuts(walk, np.nan_to_num(weights), depth, random).items():
        fold, span = next(
            pair for pair in zip(walk.folds, walk.spans, strict=True) if period < pair[1].stop
        )
        cut = fold.rows.start + period - span.start
        path = _random_future(len(fold.shown) - cut - 1, weights.shape[1], random)
        for way in ways:
            _check_cut(ask, fold, weights[span], cut, fold.shown[cut] * np.exp(way * path))


def _check_cut(
    ask: SandboxJobRunner, fold: BacktestFold, weights: Floats, cut: int, future: Floats
) -> None:
    try:
        again = fold.until(cut, future).weights(ask)
    except Rejected as fault:
        detail = f"It failed once the prices after row {cut} were replaced.\n{fault.detail}"
        raise Rejected(fault.reason, detail) from None
    if len(moved := _changed_rows(weights[: len(again)], again)):
        _check_repeatable(ask, fold, weights)
        raise Rejected(
            "leakage",
            f"It looks ahead: replacing the prices after row {cut} changed the weights of row "
            f"{fold.rows.start + moved[0]}. Look for a negative shift, bfill, a centred window "
            "or a statistic of a whole column, and use rolling or expanding ones.",
        )


def _check_repeatable(ask: SandboxJobRunner, fold: BacktestFold, weights: Floats) -> None:
    if len(moved := _changed_rows(weights, fold.weights(ask))):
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
    """A short look ahead shows only in the rows just before a cut, so cut where it would act.

    The likeliest cuts take a future both ways up, since one of them may agree with the truth.
    """
    trades = np.diff(weights, axis=0, prepend=weights[:1])
    traded = np.abs(trades).sum(axis=1)
    signs = (
        (trades * walk.market.returns).sum(axis=1),  # the best-timed trades
        (weights * walk.market.returns).sum(axis=1),
        traded,
        np.concatenate([_listing_changes(fold) for fold in walk.folds]),
    )
    likely = [row for sign in signs for row in np.argsort(-sign)[:depth] if sign[row] > 0]
    drawn = []
    for span in walk.spans:
        odds = traded[span] + (0.1 * traded[span].mean() or 1)  # to stand still is a decision too
        drawn += [*span.start + random.choice(len(odds), depth, replace=False, p=odds / odds.sum())]
    return {int(row): [1, -1] if row in likely else [1] for row in (*likely, *drawn)}


def _listing_changes(fold: BacktestFold) -> np.ndarray:
    """How many assets gain or lose their price in the next row."""
    missing = np.isnan(fold.shown[fold.rows.start : fold.rows.stop + 1])
    return np.asarray((missing[1:] != missing[:-1]).sum(axis=1))


def _random_future(rows: int, assets: int, random: Generator) -> Floats:
    """Logarithms of a future that owes nothing to the true one, not even who lists or ends.

    Each asset takes a new volatility and a steep trend, so that any statistic of it moves.
    """
    steps = random.normal(size=(rows, assets)) * random.uniform(0.002, 0.04, assets)
    steps[:TREND_ROWS] += random.choice([-1, 1], assets) * random.uniform(0.02, 0.08, assets)
    return FURTHEST * np.tanh(np.cumsum(steps, axis=0) / FURTHEST)
