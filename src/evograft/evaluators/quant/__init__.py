"""The quant evaluator: a walk-forward backtest with trading costs and a sealed period."""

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
    """Return an evaluator for `evolve_program` that backtests trading strategies.

    Its `start` holds every asset in equal weight. `docs/guides/quant.md` has the details.

    Args:
        prices: A file or DataFrame of closing prices.
        cost: The cost of trading, in basis points of the amount traded.
        borrow: The cost of a short position, in basis points a year.
        risk_free: The return of cash, in basis points a year.
        leverage: The largest sum of absolute weights.
        delay: The rows between a decision and its trade.
        folds: The number of walk-forward folds.
        gap: The rows between the end of a fit and its fold.
        date_format: A format such as `%d/%m/%Y`, for ambiguous dates.
        sheet: The sheet of a workbook.

    Example:

        evaluator = quant_evaluator("prices.csv", cost=5)
        result = evolve_program(evaluator.start, evaluator, model=model)
    """
    if find_spec("pandas") is None:
        raise missing_extra("The quant evaluator", "quant")
    from evograft.evaluators.quant.backtest import BacktestConfig
    from evograft.evaluators.quant.evaluator import BacktestEvaluator
    from evograft.evaluators.quant.prices import read_prices

    config = BacktestConfig(cost, borrow, risk_free, leverage, delay, folds, gap)
    return BacktestEvaluator(read_prices(prices, date_format, sheet), config)
