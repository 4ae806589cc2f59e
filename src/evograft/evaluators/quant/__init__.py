"""Backtests a trading strategy on a user's prices: walk-forward, with costs and a sealed period."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from evograft.core.errors import missing_extra

if TYPE_CHECKING:
    from pandas import DataFrame

    from evograft.evaluators.dataset import DatasetEvaluator

__all__ = ["quant_evaluator"]


def quant_evaluator(
    prices: str | os.PathLike[str] | DataFrame,
    *,
    cost: float = 10,
    borrow: float = 50,
    risk_free: float = 0,
    leverage: float = 1,
    delay: int = 1,
    folds: int = 5,
    gap: int = 5,
    date_format: str | None = None,
    sheet: str | None = None,
) -> DatasetEvaluator:
    """An evaluator for `evolve_program`, whose `start` holds every asset in equal weight.

    `cost` is in basis points of what is traded, and `borrow` and `risk_free` in basis points a
    year. `delay` and `gap` count rows. `docs/quant.md` describes every argument.
    """
    if find_spec("pandas") is None:
        raise missing_extra("The quant evaluator", "quant")
    from evograft.evaluators.quant.backtest import BacktestConfig
    from evograft.evaluators.quant.evaluator import BacktestEvaluator
    from evograft.evaluators.quant.prices import read_prices

    rules = BacktestConfig(cost, borrow, risk_free, leverage, delay, folds, gap)
    return BacktestEvaluator(read_prices(prices, date_format, sheet), rules)
