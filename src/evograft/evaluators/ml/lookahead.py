"""Finds a candidate that reads a row's label from a later test row, as a lagged target allows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd

from evograft.core.errors import Rejected
from evograft.evaluators.ml.metrics import Array
from evograft.evaluators.ml.problem import Problem

LAGS = 64  # steps in time
RELATED = 0.3  # a correlation
OUTLIER = 10  # times the usual change in an answer, which noise or shared scaling accounts for
_ROWS = 20_000


def later_rows_tell(problem: Problem, past: Array) -> bool:
    """Whether some column repeats other rows' targets, or says most of an earlier time's target.

    `past` are rows in order of time. A false alarm only costs the check below.
    """
    rows = past[-_ROWS:]
    features, target = problem.rows.features.iloc[rows], pd.Series(problem.truth[rows])
    if target.nunique() > len(rows) / 4 and (features.isin({*target}).mean() > 0.5).any():
        return True
    numbers = features.apply(lambda column: column if column.dtype == float else column.rank())
    times = pd.Series(problem.times).iloc[rows].rank(method="dense").to_numpy()
    columns = numbers.fillna(numbers.mean()).groupby(times).mean().to_numpy(float)
    means = target.groupby(times).mean().to_numpy(float)
    with np.errstate(all="ignore"):
        own, *later = (
            _correlations(columns[lag:], means[: len(means) - lag])
            for lag in range(min(LAGS, len(means) // 4) + 1)
        )
    return any(np.any(each > np.maximum(own + 1e-4, RELATED)) for each in later)


def _correlations(columns: Array, target: Array) -> Array:
    x, y = columns - columns.mean(axis=0), target - target.mean()
    return np.asarray(np.nan_to_num(np.abs(y @ x) / np.sqrt((x * x).sum(axis=0) * (y @ y))))


def check_no_lookahead(answers: Array, times: Array, predict: Callable[[Array], Array]) -> None:
    """Have the earlier half of the test rows predicted alone. Their answers must not change.

    `times` ranks the test rows, and `predict` takes a mask of them.
    """
    if (kept := times <= np.median(times)).all():
        return
    changes = np.abs(predict(kept) - answers[kept]).reshape(kept.sum(), -1).max(axis=1)
    is_last = times[kept] == times[kept].max()
    usual = np.quantile(changes[~is_last], 0.75) if not is_last.all() else 0.0
    if changes[is_last].max() > OUTLIER * usual + 1e-3 * answers.std():
        raise Rejected(
            "leakage",
            "Its answer for a test row changes when later test rows are withheld. "
            "A forecast may use only that row and earlier ones.",
        )
