"""Scores a pipeline that learns one column of a table from the others."""

from __future__ import annotations

import os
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
) -> DatasetEvaluator:
    """An evaluator for `evolve_program`, whose `start` is a plain baseline.

    `target`, `id`, `group` and `time` name columns. With no `group` or `time`, the split goes by
    a repeated identifier or by dates, if the table has them. `predict` holds unlabelled rows for
    the submission. `docs/ml.md` describes every argument.
    """
    if not (find_spec("pandas") and find_spec("sklearn")):
        raise missing_extra("The ML evaluator", "ml")
    from evograft.evaluators.ml.data import read_problem
    from evograft.evaluators.ml.evaluator import TabularEvaluator

    check_number("seed", seed, 0, 2**64, whole=True)
    return TabularEvaluator(read_problem(table, target, metric, predict, id, group, time), seed)
