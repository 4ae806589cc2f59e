"""Evaluators score a program: a user's own code in the sandbox, or the ML and quant evaluators.

Every sandbox process imports this module, so pandas is imported only when one of these is made.
"""

from __future__ import annotations

import os
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from evograft.core.errors import check_number, missing_extra

if TYPE_CHECKING:
    from pandas import DataFrame

    from evograft.evaluators.dataset import DatasetEvaluator

__all__ = ["ml_evaluator", "quant_evaluator"]


def ml_evaluator(
    table: str | os.PathLike[str] | DataFrame,
    *,
    target: str,
    metric: str | None = None,
    predict: str | os.PathLike[str] | DataFrame | None = None,
    id: str | None = None,
    group: str | None = None,
    time: str | None = None,
    seed: int = 0,
    sheet: str | None = None,
) -> DatasetEvaluator:
    """Return an evaluator for `evolve_program` that scores pipelines on a table.

    Its `start` is a linear baseline. With no `group` or `time`, rows are split by a repeated
    identifier or by dates, if the table has them. `docs/guides/ml.md` has the details.

    Args:
        table: A file or DataFrame of labelled rows.
        target: The column to predict.
        metric: The objective, such as `accuracy` or `rmse`. By default it is inferred.
        predict: Unlabelled rows, whose predictions are written to `submission.csv`.
        id: The column that identifies a row.
        group: A column whose equal values stay on one side of every split.
        time: A column of times. Every fold then trains on earlier rows only.
        seed: The seed of the split.
        sheet: The sheet of a workbook, or the split of a Hugging Face folder.

    Example:

        evaluator = ml_evaluator("churn.csv", target="left")
        result = evolve_program(evaluator.start, evaluator, model=model)
    """
    if not (find_spec("pandas") and find_spec("sklearn")):
        raise missing_extra("The ML evaluator", "ml")
    from evograft.evaluators.ml.data import read_problem
    from evograft.evaluators.ml.evaluator import TabularEvaluator

    check_number("seed", seed, 0, 2**64, whole=True)
    read = partial(read_problem, table, target, metric, predict, id, group, time, sheet)
    return TabularEvaluator(read(), seed, partial(read, format_1=True))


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
