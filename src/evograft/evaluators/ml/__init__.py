"""The ML evaluator: scores a pipeline that predicts one column of a table from the others."""

from __future__ import annotations

import os
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from evograft.core.errors import check_number, missing_extra

if TYPE_CHECKING:
    from pandas import DataFrame

    from evograft.evaluators.dataset import DatasetEvaluator

__all__ = ["ml_evaluator"]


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
