"""The metrics of the ML evaluator, and reading a table into features and a target."""

from __future__ import annotations

import math
import os
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn import metrics

from evograft.core.dates import parse_date_column
from evograft.core.errors import InputError, unknown_name
from evograft.core.evaluation import Direction
from evograft.core.numbers import (
    DECIMAL_MARKS,
    DecimalMark,
    find_decimal_mark,
    is_missing,
    list_decimal_marks,
    number_readings,
)
from evograft.core.stats import GainEstimate, t_quantile
from evograft.core.text import one_line, split_words
from evograft.dataloader.files import read_table
from evograft.dataloader.limits import (
    MAX_CELL_CHARS,
    MAX_CELLS,
    MAX_ROWS,
    check_cells,
    check_columns,
    check_limit,
)
from evograft.dataloader.roles import NO_COLUMN
from evograft.evaluators.ml.job import LARGEST

Array = NDArray[Any]
MIN_ROWS, MAX_CLASSES = 30, 1_000
FEW_VALUES = 20  # a target with at most this many whole numbers may hold classes
RESAMPLES = 400  # enough for a standard error, though not for percentiles
_TOTAL = r"(?i)(grand )?(totals?|sum):?"
_CODE = r"0\d+"
_INDEX = re.compile(r"\(index\)|Unnamed: \d+")
_ID = re.compile(r"(?i:index|(.*[ _.])?id)|.*[a-z]I[dD]")


@dataclass(frozen=True)
class TabularMetric:
    """A scikit-learn metric, with its direction and the kind of prediction that it `needs`.

    A class is coded by its index among the sorted labels. Of two classes, the last is the positive.
    """

    name: str
    direction: Direction
    needs: Literal["values", "labels", "probabilities"]
    function: Callable[..., float]

    def __call__(self, truth: Array, answers: Array, weights: Array | None = None) -> float:
        """Score `answers`: values, or a column of probabilities for each class."""
        given = answers.argmax(axis=1) if self.needs == "labels" else answers
        function = self.function
        if self.name == "f1" and answers.shape[1] == 2:
            function = partial(function, average="binary")
        return float(function(truth, given, sample_weight=weights))


def _balanced_accuracy(truth: Array, given: Array, **weights: Any) -> Any:
    """Compute it as macro recall: scikit-learn's own warns if a predicted class is absent."""
    return metrics.recall_score(truth, given, labels=np.unique(truth), average="macro", **weights)


def _roc_auc(truth: Array, given: Array, **weights: Any) -> Any:
    classes = [1] if given.shape[1] == 2 else np.unique(truth)
    return np.mean([metrics.roc_auc_score(truth == c, given[:, c], **weights) for c in classes])


def _log_loss(truth: Array, given: Array, **weights: Any) -> Any:
    return metrics.log_loss(truth, given, labels=range(given.shape[1]), **weights)


_f1_macro = partial(metrics.f1_score, average="macro", zero_division=0)
METRICS = {
    metric.name: metric
    for metric in (
        TabularMetric("accuracy", "max", "labels", metrics.accuracy_score),
        TabularMetric("balanced_accuracy", "max", "labels", _balanced_accuracy),
        TabularMetric("f1", "max", "labels", _f1_macro),
        TabularMetric("f1_macro", "max", "labels", _f1_macro),
        TabularMetric("roc_auc", "max", "probabilities", _roc_auc),
        TabularMetric("log_loss", "min", "probabilities", _log_loss),
        TabularMetric("rmse", "min", "values", metrics.root_mean_squared_error),
        TabularMetric("mae", "min", "values", metrics.mean_absolute_error),
        TabularMetric("r2", "max", "values", metrics.r2_score),
    )
}


def get_metric(name: object) -> TabularMetric:
    if (plain := "_".join(split_words(str(name)))) not in METRICS:
        raise unknown_name("metric", name, METRICS)
    return METRICS[plain]


def compute_metrics(metric: TabularMetric, truth: Array, answers: Array) -> dict[str, float]:
    """Return the objective, followed by the usual metrics for regression or classification."""
    usual = ["rmse", "mae", "r2"] if metric.needs == "values" else ["accuracy", "balanced_accuracy"]
    return {name: METRICS[name](truth, answers) for name in dict.fromkeys([metric.name, *usual])}


def bootstrap_gain(
    metric: TabularMetric, truth: Array, before: Array, after: Array, units: Array
) -> GainEstimate:
    """Return the score of `after` minus that of `before`, with a paired 95% interval.

    Rows with the same `units` are resampled together, by Rubin's Bayesian bootstrap: each unit
    draws a weight and none drops out, so no resample lacks a class. Student's t allows for few
    units.
    """

    def difference(weights: Array | None = None) -> float:
        return metric(truth, after, weights) - metric(truth, before, weights)

    if np.array_equal(before, after):
        return GainEstimate(0.0, 0.0, 0.0)
    unit = np.unique(units, return_inverse=True)[1]
    count, random = int(unit.max()) + 1, np.random.default_rng(0)
    resampled = [difference(random.exponential(size=count)[unit]) for _ in range(RESAMPLES)]
    error = float(np.std(resampled, ddof=1)) * math.sqrt((count + 1) / (count - 1))
    found, margin = difference(), t_quantile(count - 1) * error
    return GainEstimate(found, found - margin, found + margin)


@dataclass(frozen=True)
class FeatureRows:
    """The features that a candidate sees, and the keys that identify the rows in a submission."""

    features: pd.DataFrame
    keys: pd.Series[Any]


@dataclass(frozen=True)
class TabularProblem:
    """A table read as a supervised learning problem.

    For classification, `classes` is sorted and `truth` holds indices into it. For regression,
    `classes` is None and `truth` holds the values. `withheld` names the columns that candidates do
    not see, and `left_out` counts the rows with no target.
    """

    rows: FeatureRows
    target: pd.Series[Any]
    classes: Array | None
    truth: Array
    metric: TabularMetric
    groups: pd.Series[Any] | None
    times: pd.Series[Any] | None
    unlabelled: FeatureRows | None
    withheld: list[str]
    left_out: int
    files: list[Path]
    may_infer: bool  # the user named neither a group nor a time, and did not say `none`


def read_problem(
    table: Any,
    target: str,
    metric: str | None,
    predict: Any,
    id: str | None,
    group: str | None,
    time: str | None,
    sheet: str | None,
    format_1: bool = False,
) -> TabularProblem:
    """Read and check the arguments of `ml_evaluator`.

    With `format_1`, the cells are read as a run folder of that format recorded them.
    """
    objective = None if metric is None else get_metric(metric)
    cells, files = read_cells(table, sheet, format_1)
    target = find_column(target, cells)
    may_infer = group is None and time is None
    group, time = (None if n == NO_COLUMN and n not in cells else n for n in (group, time))
    id, group, time = (None if n is None else find_column(n, cells) for n in (id, group, time))
    if target in (id, group, time):
        raise InputError(f"The target, {target!r}, cannot also be the id, group or time.")
    if group and time:
        raise InputError("A split goes either by group or by time. Give one of the two.")
    ids = [name for name in cells.columns if name not in (target, time) and _is_id(cells[name])]
    withheld = [name for name in dict.fromkeys([id, *ids, group]) if name and name != time]
    given = cells[cells[target].notna()].drop(columns=withheld)
    values = convert_numbers(given)
    if not format_1:
        if not (objective and objective.needs == "values") and _holds_codes(given[target]):
            values[target] = given[target].mask(values[target].isna())
        if values[target].dtype != float:
            values[target] = _merge_spellings(values[target])
    values = values[values[target].notna()]
    if len(values) < MIN_ROWS or values.shape[1] < 2:
        raise InputError(
            f"The table needs {MIN_ROWS} rows with a value in {target!r}, and has {len(values)}."
            if len(values) < MIN_ROWS
            else f"The table has no column to predict {target!r} from, besides ids and groups."
        )
    labels, features = values[target], values.drop(columns=target)
    labels, classes, truth = _encode_target(
        labels, objective := objective or _default_metric(labels)
    )
    key = id or next((name for name in ids if cells[name].is_unique), None)
    rows = FeatureRows(features, _row_keys(cells.loc[values.index], key))
    unlabelled = None
    if predict is not None:
        to_predict, more_files = read_cells(predict, None, format_1, held_out=True)
        unlabelled = _read_unlabelled(to_predict, rows, bool(id), given)
        files += more_files
    most = max(len(labels), len(unlabelled.keys) if unlabelled else 0)
    check_limit(most * (1 if classes is None else len(classes)), MAX_CELLS, "rows times classes")
    return TabularProblem(
        rows,
        labels,
        classes,
        truth,
        objective,
        groups=cells[group][values.index] if group else None,
        times=_parse_times(features[time]) if time else None,
        unlabelled=unlabelled,
        withheld=withheld,
        left_out=len(cells) - len(values),
        files=files,
        may_infer=may_infer,
    )


def _is_id(column: pd.Series[Any]) -> bool:
    name = str(column.name)
    return bool(_INDEX.fullmatch(name) or (_ID.fullmatch(name) and column.is_unique))


def _row_keys(cells: pd.DataFrame, id: str | None) -> pd.Series[Any]:
    if id is None:
        return cells.index.to_series(name="row")
    if len(repeated := cells[id][cells[id].duplicated()]):
        raise InputError(
            f"The id {describe_cell(repeated)} is also that of an earlier row. Give each row its "
            "own, or name that column with --group (group= in Python)."
        )
    return cells[id]


def _default_metric(target: pd.Series[Any]) -> TabularMetric:
    counts = target.value_counts().sort_index()
    if target.dtype == float and len(counts) > 2:
        if len(counts) > FEW_VALUES or (target % 1).any():
            return METRICS["rmse"]
        # Class codes and counts both run from 0, but larger counts become rarer.
        if [*counts.index] != [*range(len(counts))] or counts.max() > 3 * counts.min():
            raise InputError(
                f"The {len(counts)} whole numbers in {target.name!r} may be classes or amounts. "
                "Say which with --metric accuracy or --metric rmse (metric= in Python)."
            )
    return METRICS["accuracy" if counts.max() <= 3 * counts.min() else "balanced_accuracy"]


def _encode_target(
    target: pd.Series[Any], metric: TabularMetric
) -> tuple[pd.Series[Any], Array | None, Array]:
    """Return the target as candidates see it, its classes if any, and its `truth`."""
    if (count := target.nunique()) < 2:
        raise InputError(f"Every row has the same {target.name!r}, so there is nothing to learn.")
    numeric, too_many = target.dtype == float, count > min(MAX_CLASSES, len(target) / 2)
    if not numeric:
        non_numeric = non_numeric_cells(target)
        are_amounts = count > FEW_VALUES and 0 < len(non_numeric) < len(target) / 10
        if metric.needs == "values" or are_amounts:
            raise InputError(
                f"The target {describe_cell(non_numeric)} is not a number. Mend it or, if the "
                "targets are classes, give them names and choose a metric such as accuracy."
            )
    elif len(huge := target[target.abs() > LARGEST]):
        raise InputError(f"The target {describe_cell(huge)} is past the limit of {LARGEST:g}.")
    if metric.needs == "values":
        return target, None, target.to_numpy()
    if too_many:
        raise InputError(
            f"{target.name!r} has {count:,} values in {len(target):,} rows, too many to be classes "
            f"for {metric.name}. For amounts, choose a metric such as rmse."
        )
    if numeric:  # scikit-learn refuses fractions as classes
        whole = not (target % 1).any() and target.abs().max() < 2**53
        target = target.astype(int) if whole else target.astype("str")
    return target, *np.unique(target.to_numpy(), return_inverse=True)


def _parse_times(column: pd.Series[Any]) -> pd.Series[Any]:
    times = column
    if column.dtype != float:
        dates = parse_date_column([*column.fillna("")], str(column.name))
        times = pd.Series(
            pd.to_datetime(pd.Series(dates, column.index), utc=True), name=column.name
        )
    if len(unread := column[times.isna()].fillna("")):
        raise InputError(
            f"The time {describe_cell(unread)} cannot be read. Write times as numbers, or like "
            "2024-01-31 or 2024-01-31 14:30."
        )
    return times


def _read_unlabelled(
    cells: pd.DataFrame, labelled: FeatureRows, needs_id: bool, labelled_cells: pd.DataFrame
) -> FeatureRows:
    id = str(labelled.keys.name)
    for name in [*labelled.features.columns, *[id] * needs_id]:
        if name not in cells:
            raise InputError(f"The rows to predict lack the table's column {name!r}. Add it.")
    features = cells[labelled.features.columns].copy()
    numeric = labelled.features.select_dtypes("number").columns
    marks = list_decimal_marks(
        cell for name in numeric for cell in labelled_cells[name].dropna()[:100]
    )
    numbers = convert_numbers(features[numeric], marks.pop() if len(marks) == 1 else None)
    for name in numbers.columns:
        if numbers[name].dtype != float:
            cell = describe_cell(non_numeric_cells(numbers[name]))
            raise InputError(
                f"In the rows to predict, {cell} is not a number, as that column is in the table. "
                "Mend it, or leave the cell empty."
            )
        features[name] = numbers[name]
    return FeatureRows(features, _row_keys(cells, id if id in cells else None))


def read_cells(
    table: Any, sheet: str | None, format_1: bool, held_out: bool = False
) -> tuple[pd.DataFrame, list[Path]]:
    """Read a table as text, and list its files. Rows count from 1, and an empty cell is NaN."""
    files = []
    if isinstance(table, str | os.PathLike):
        read = read_table(
            table, sheet=sheet, held_out=held_out, numbers="stored", format_1=format_1
        )
        table, files = pd.DataFrame(read.rows, dtype=object), read.files
    elif sheet is not None:
        raise InputError("Only a workbook has sheets. Leave the sheet name out.")
    elif not isinstance(table, pd.DataFrame):
        raise InputError(f"A table must be a path or a pandas DataFrame, not {table!r:.60}.")
    check_columns(table.shape[1])
    check_limit(len(table), MAX_ROWS, "rows")
    check_limit(table.size, MAX_CELLS, "cells")
    cells: pd.DataFrame = table.astype("str").rename(columns=str)
    if cells.empty or cells.columns.has_duplicates:
        raise InputError("The DataFrame needs rows, and columns that each have their own name.")
    if (lengths := cells.apply(lambda column: column.str.len()).max(axis=1)).max() > MAX_CELL_CHARS:
        row = int(lengths.argmax())
        check_cells(cells.iloc[row].items(), f"Row {row + 1}")
    cells = cells.mask(cells == "").set_axis(range(1, len(cells) + 1))
    for name in cells.columns[cells.iloc[-1].str.fullmatch(_TOTAL)]:
        if (cells[name] == cells[name].iloc[-1]).sum() == 1:
            raise InputError(
                f"{describe_cell(cells[name][-1:])} looks like a row of totals. "
                "Delete that row or, if it is data, move it up."
            )
    return cells, files


def find_column(name: object, cells: pd.DataFrame) -> str:
    if str(name) in cells:
        return str(name)
    alike = [column for column in cells.columns if split_words(column) == split_words(str(name))]
    if len(alike) != 1:
        raise unknown_name("column", name, cells.columns)
    return alike[0]


def convert_numbers(cells: pd.DataFrame, mark: DecimalMark | None = None) -> pd.DataFrame:
    """Convert a column to floats if every cell in it is a number or missing.

    Whether the comma in 1,234 marks decimals is decided by its column, or else by the other
    columns, or else by `mark`.
    """
    readings = {name: _parse_by_decimal_mark(cells[name]) for name in cells.columns}
    certain = {each for found in readings.values() if len(found) == 1 for each in found}
    usual = certain.pop() if len(certain) == 1 else mark
    columns = {}
    for name, found in readings.items():
        if len(found) == 2:
            columns[name] = found[usual or find_decimal_mark(cells[name].dropna(), name)]
        else:
            columns[name] = next(iter(found.values()), cells[name])
    return pd.DataFrame(columns, index=cells.index)


def _parse_by_decimal_mark(column: pd.Series[Any]) -> dict[DecimalMark, pd.Series[Any]]:
    """Return the column as numbers, once for each decimal mark under which it can be read."""
    with suppress(ValueError):  # the fast path for plain numbers
        numbers, text = column.astype(float), " ".join(column.dropna())
        if "_" not in text and re.search(r"\.(?!\d{3}\b)|\b0\.", text):
            return {".": numbers.where(np.isfinite(numbers))}
        if "_" not in text and "." not in text:
            return dict.fromkeys(DECIMAL_MARKS, numbers.where(np.isfinite(numbers)))
    values: dict[DecimalMark, dict[str, float]] = {mark: {} for mark in DECIMAL_MARKS}
    for text in filterfalse(is_missing, column.dropna().unique()):
        found = number_readings(text)
        values = {mark: known for mark, known in values.items() if mark in found}
        if not values:
            return {}
        for mark, known in values.items():
            known[text] = float(found[mark])
    read = {mark: column.map(known).astype(float) for mark, known in values.items()}
    return {mark: numbers.where(np.isfinite(numbers)) for mark, numbers in read.items()}


def non_numeric_cells(column: pd.Series[Any]) -> pd.Series[Any]:
    """Return the cells that prevent a column from being read as numbers."""
    readings = {t: number_readings(t) for t in column.dropna().unique() if not is_missing(t)}
    misfits = ([t for t, found in readings.items() if mark not in found] for mark in DECIMAL_MARKS)
    return min((column[column.isin(texts)] for texts in misfits), key=len)


def _holds_codes(column: pd.Series[Any]) -> bool:
    """Return whether some cell has a leading zero, as in `007`, which no amount has."""
    return bool(column.str.fullmatch(_CODE).any())


def _merge_spellings(labels: pd.Series[Any]) -> pd.Series[Any]:
    """Give classes that differ only in case or spacing, as `Yes` and `yes` do, one spelling.

    Case is kept in single letters, where `a` and `A` are as likely to be two classes.
    """
    usual: dict[str, str] = {}
    spellings = {}
    for label in (
        labels.value_counts().sort_index().sort_values(ascending=False, kind="stable").index
    ):
        plain = " ".join(unicodedata.normalize("NFKC", label).split())
        spellings[label] = usual.setdefault(plain.casefold() if len(plain) > 1 else plain, label)
    return labels.map(spellings).astype(labels.dtype)


def describe_cell(cells: pd.Series[Any]) -> str:
    """Describe the first of `cells`, with its row and column, for a message."""
    return (
        f"{one_line(str(cells.iloc[0]), 40)!r} (data row {cells.index[0]}, column {cells.name!r})"
    )
