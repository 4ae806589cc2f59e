"""What is to be learned from what: the parts that a table's columns play."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from evograft.core.errors import InputError
from evograft.dataloader.limits import MAX_CELLS, check_limit
from evograft.dataloader.roles import NONE
from evograft.evaluators.ml.job import LARGEST
from evograft.evaluators.ml.metrics import METRICS, Array, Metric, metric_named
from evograft.evaluators.ml.table import cell_at, column_named, read_cells, strays, typed

MIN_ROWS, MAX_CLASSES = 30, 1_000
FEW_VALUES = 20  # so few whole numbers may be classes
_INDEX = re.compile(r"\(index\)|Unnamed: \d+")
_ID = re.compile(r"(?i:index|(.*[ _.])?id)|.*[a-z]I[dD]")


@dataclass(frozen=True)
class Rows:
    """What a candidate sees of some rows, and what names them in a submission."""

    features: pd.DataFrame
    keys: pd.Series[Any]


@dataclass(frozen=True)
class Problem:
    """`classes` are sorted, and `truth` holds places among them. Without them, it holds values."""

    rows: Rows
    target: pd.Series[Any]
    classes: Array | None
    truth: Array
    metric: Metric
    groups: pd.Series[Any] | None
    times: pd.Series[Any] | None
    unlabelled: Rows | None
    withheld: list[str]
    left_out: int
    files: list[Path]
    may_infer: bool  # no group or time was named, nor was `none`


def read_problem(
    table: Any,
    target: str,
    metric: str | None,
    predict: Any,
    id: str | None,
    group: str | None,
    time: str | None,
) -> Problem:
    chosen = None if metric is None else metric_named(metric)
    cells = read_cells(table)
    target = column_named(target, cells)
    may_infer = group is None and time is None
    group, time = (None if n == NONE and n not in cells else n for n in (group, time))
    id, group, time = (None if n is None else column_named(n, cells) for n in (id, group, time))
    if target in (id, group, time):
        raise InputError(f"The target, {target!r}, cannot also be the id, group or time.")
    if group and time:
        raise InputError("A split goes either by group or by time. Give one of the two.")
    ids = [name for name in cells.columns if name not in (target, time) and _is_id(cells[name])]
    withheld = [name for name in dict.fromkeys([id, *ids, group]) if name and name != time]
    values = typed(cells[cells[target].notna()].drop(columns=withheld))
    values = values[values[target].notna()]
    if len(values) < MIN_ROWS or values.shape[1] < 2:
        raise InputError(
            f"The table needs {MIN_ROWS} rows with a value in {target!r}, and has {len(values)}."
            if len(values) < MIN_ROWS
            else f"The table has no column to predict {target!r} from, besides ids and groups."
        )
    labels, features = values[target], values.drop(columns=target)
    labels, classes, truth = _coded(labels, chosen := chosen or _usual_metric(labels))
    key = id or next((name for name in ids if cells[name].is_unique), None)
    rows = Rows(features, _keys(cells.loc[values.index], key))
    unlabelled = None if predict is None else _unlabelled(read_cells(predict), rows, bool(id))
    most = max(len(labels), len(unlabelled.keys) if unlabelled else 0)
    check_limit(most * (1 if classes is None else len(classes)), MAX_CELLS, "rows times classes")
    files = [Path(f).expanduser() for f in (table, predict) if isinstance(f, str | os.PathLike)]
    return Problem(
        rows,
        labels,
        classes,
        truth,
        chosen,
        groups=cells[group][values.index] if group else None,
        times=_times(features[time]) if time else None,
        unlabelled=unlabelled,
        withheld=withheld,
        left_out=len(cells) - len(values),
        files=[file.absolute() for file in files],
        may_infer=may_infer,
    )


def _is_id(column: pd.Series[Any]) -> bool:
    name = str(column.name)
    return bool(_INDEX.fullmatch(name) or (_ID.fullmatch(name) and column.is_unique))


def _keys(cells: pd.DataFrame, id: str | None) -> pd.Series[Any]:
    if id is None:
        return cells.index.to_series(name="row")
    if len(repeated := cells[id][cells[id].duplicated()]):
        raise InputError(
            f"The id {cell_at(repeated)} is also that of an earlier row. Give each row its own, "
            "or name that column with --group (group= in Python)."
        )
    return cells[id]


def _usual_metric(target: pd.Series[Any]) -> Metric:
    counts = target.value_counts().sort_index()
    if target.dtype == float and len(counts) > 2:
        if len(counts) > FEW_VALUES or (target % 1).any():
            return METRICS["rmse"]
        # Codes for classes run from 0. So do counts of things, but those thin out.
        if [*counts.index] != [*range(len(counts))] or counts.max() > 3 * counts.min():
            raise InputError(
                f"The {len(counts)} whole numbers in {target.name!r} may be classes or amounts. "
                "Say which with --metric accuracy or --metric rmse (metric= in Python)."
            )
    return METRICS["accuracy" if counts.max() <= 3 * counts.min() else "balanced_accuracy"]


def _coded(target: pd.Series[Any], metric: Metric) -> tuple[pd.Series[Any], Array | None, Array]:
    if (count := target.nunique()) < 2:
        raise InputError(f"Every row has the same {target.name!r}, so there is nothing to learn.")
    numeric, too_many = target.dtype == float, count > min(MAX_CLASSES, len(target) / 2)
    if not numeric:
        odd = strays(target)
        amounts = count > FEW_VALUES and len(odd) < len(target) / 10
        if metric.needs == "values" or amounts:
            raise InputError(
                f"The target {cell_at(odd)} is not a number. Mend it or, if the targets are "
                "classes, give them names and choose a metric such as accuracy."
            )
    elif len(huge := target[target.abs() > LARGEST]):
        raise InputError(f"The target {cell_at(huge)} is past the limit of {LARGEST:g}.")
    if metric.needs == "values":
        return target, None, target.to_numpy()
    if too_many:
        raise InputError(
            f"{target.name!r} has {count:,} values in {len(target):,} rows, too many to be classes "
            f"for {metric.name}. For amounts, choose a metric such as rmse."
        )
    if numeric:  # scikit-learn takes no fractions for classes
        whole = not (target % 1).any() and target.abs().max() < 2**53
        target = target.astype(int) if whole else target.astype("str")
    return target, *np.unique(target.to_numpy(), return_inverse=True)


def _times(column: pd.Series[Any]) -> pd.Series[Any]:
    times = column
    if column.dtype != float:
        times = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
    if len(unread := column[times.isna()].fillna("")):
        raise InputError(
            f"The time {cell_at(unread)} cannot be read. Write times as numbers, or like "
            "2024-01-31 or 2024-01-31 14:30."
        )
    return times


def _unlabelled(cells: pd.DataFrame, like: Rows, needs_id: bool) -> Rows:
    id = str(like.keys.name)
    for name in [*like.features.columns, *[id] * needs_id]:
        if name not in cells:
            raise InputError(f"The rows to predict lack the table's column {name!r}. Add it.")
    features = cells[like.features.columns].copy()
    numbers = typed(features[like.features.select_dtypes("number").columns])
    for name in numbers.columns:
        if numbers[name].dtype != float:
            raise InputError(
                f"In the rows to predict, {cell_at(strays(numbers[name]))} is not a number, "
                "as that column is in the table. Mend it, or leave the cell empty."
            )
        features[name] = numbers[name]
    return Rows(features, _keys(cells, id if id in cells else None))
