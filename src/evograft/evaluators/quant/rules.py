"""The terms of a backtest, and how the model is told of them."""

from __future__ import annotations

from dataclasses import dataclass

from evograft.core.errors import check_number
from evograft.core.text import counted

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


@dataclass(frozen=True)
class Rules:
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
        when = f"{counted(self.delay, 'row')} later" if self.delay else "of the same row"
        return (
            f"Weights are traded at the close {when}, for {self.cost:g} basis points of the amount "
            f"traded. Shorts pay {self.borrow:g} basis points a year. A row whose absolute weights "
            f"add up to more than {self.leverage:g} is scaled down."
        )

    def brief(self, assets: int, warm_up: int, yearly: float) -> str:
        return f"""\
Write a trading strategy in Python, with numpy and pandas.

Define `weights(prices)`. `prices` is a DataFrame of closing prices, oldest first, with about \
{yearly:g} rows a year and up to {counted(assets, "column")}, one for each asset. Dates and names \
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
