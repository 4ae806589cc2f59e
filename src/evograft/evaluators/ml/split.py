"""Splits rows into folds and a sealed test set without leakage across groups or time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from evograft.core.errors import InputError, Rejected
from evograft.dataloader import roles
from evograft.evaluators.ml.data import Array, FeatureRows, TabularProblem

PARTS = 5  # one part is sealed, and the other rows form this many folds
MAX_CROSS_VALIDATED_ROWS = 20_000  # with more unsealed rows, one fold is precise enough
PERIODS = 20  # bootstrap units in the sealed time span, since adjacent rows are dependent

MIN_Z_SCORE = 4  # standard errors by which a correlation has to exceed 0
_TIME_NAMES = ("t", "time", "timestamp", "step", "period", "day", "date", "week", "month", "year")
SERIAL_DAYS = 36_526, 51_136  # a spreadsheet's numbers for the days from 2000 to 2039

MAX_LAG = 64  # how many time steps later a column is searched for the target
MIN_CORRELATION = 0.3  # the least correlation that suggests a lagged target
OUTLIER_FACTOR = 10  # times the usual change in an answer, which comes from noise or shared scaling
LAG_SEARCH_ROWS = 20_000  # the latest rows that are searched


class TrainTestFold(NamedTuple):
    """The positions of the training rows and the test rows in the table."""

    train: Array
    test: Array


@dataclass(frozen=True)
class RowSplit:
    """The validation folds and the sealed test set of a table.

    `everything` is all rows, in training order. Sealed rows with equal `units` are dependent.
    `repeats` counts the duplicate rows, which are kept with their original.
    """

    everything: Array
    folds: list[TrainTestFold]
    sealed: TrainTestFold
    units: Array
    repeats: int = 0


def split_rows(problem: TabularProblem, seed: int) -> RowSplit:
    order = np.random.default_rng(seed).permutation(len(problem.truth))
    split = (
        _split_at_random(problem, order)
        if problem.times is None
        else _split_by_time(problem, order)
    )
    validated = np.concatenate([fold.test for fold in split.folds])
    parts = [*(fold.train for fold in split.folds), validated, split.sealed.test]
    if not all(len(fold.test) for fold in split.folds) or any(
        len(np.unique(problem.truth[part])) < 2 for part in parts
    ):
        raise InputError(
            "The rows cannot be split so that every part has two different values of "
            f"{problem.target.name!r}. It takes more rows of the rarer values, in at least 10 "
            "groups or times."
        )
    return split


def _split_at_random(problem: TabularProblem, order: Array) -> RowSplit:
    """Split with stratification, keeping duplicates and groups on one side."""
    row_codes = pd.factorize(pd.util.hash_pandas_object(problem.rows.features, index=False))[0]
    if row_codes.max() < min(100, len(order) / 10):  # few distinct rows: new data repeats too
        row_codes = np.arange(len(order))
    component = _connected_rows(row_codes, problem)
    strata = problem.truth
    if problem.classes is None:
        strata = pd.Series(strata).rank(method="min").to_numpy() * 10 // (len(order) + 1)
    is_sealed = _assign_parts(component[order], strata[order]) == PARTS - 1
    unsealed, sealed = order[~is_sealed], np.sort(order[is_sealed])
    part = _assign_parts(component[unsealed], strata[unsealed])
    folds = [TrainTestFold(unsealed[part != n], unsealed[part == n]) for n in range(PARTS)]
    repeats = len(order) - int(row_codes.max()) - 1
    used = folds[:1] if len(unsealed) > MAX_CROSS_VALIDATED_ROWS else folds
    return RowSplit(order, used, TrainTestFold(unsealed, sealed), component[sealed], repeats)


def _connected_rows(row_codes: Array, problem: TabularProblem) -> Array:
    """Label the connected components of rows that are joined by equal features or groups."""
    if problem.groups is None:
        return row_codes
    groups, size = pd.factorize(problem.groups)[0], len(row_codes)
    links = row_codes[groups >= 0], size + groups[groups >= 0]
    graph = coo_array((np.ones(len(links[0])), links), shape=(2 * size, 2 * size))
    return np.asarray(connected_components(graph, directed=False)[1][row_codes])


def _assign_parts(component: Array, strata: Array) -> Array:
    """Return each row's part. Components are sorted and assigned in turn, to balance the parts."""
    components = pd.Series(strata).groupby(component, sort=False).agg(["max", "size"])
    ordered = components.sort_values(["max", "size"], ascending=[True, False], kind="stable").index
    return ordered.get_indexer(pd.Index(component)) % PARTS


def _split_by_time(problem: TabularProblem, order: Array) -> RowSplit:
    """Split so that every fold trains on the past only, and rows of one time stay together."""
    earlier = pd.Series(problem.times).rank(method="min").to_numpy() - 1
    order = order[np.argsort(earlier[order], kind="stable")]
    unsealed = order[earlier[order] < len(order) * (PARTS - 1) / PARTS]
    sealed = np.sort(order[len(unsealed) :])
    steps = PARTS if len(unsealed) > MAX_CROSS_VALIDATED_ROWS else 2 * PARTS
    step = earlier[unsealed] * steps // len(unsealed)
    tested = [steps - 1] if len(unsealed) > MAX_CROSS_VALIDATED_ROWS else range(PARTS, steps)
    folds = [TrainTestFold(unsealed[step < n], unsealed[step == n]) for n in tested]
    periods = (earlier[sealed] - len(unsealed)) * PERIODS // max(1, len(sealed))
    return RowSplit(
        order, [f for f in folds if len(f.test)] or folds, TrainTestFold(unsealed, sealed), periods
    )


def infer_split_column(problem: TabularProblem) -> TabularProblem:
    """Split by a repeated identifier or by time. Given both, use the one the target depends on."""
    features = problem.rows.features
    columns: dict[str, Any] = {name: features[name].to_numpy() for name in features.columns}
    names = roles.find_identifier_columns(columns, by_value=False)
    found = (
        _blank_ids_to_nan(features[name]) for name in names if not roles.is_handler_column(name)
    )
    ranks = pd.Series(problem.truth).rank().to_numpy()
    candidates = [
        (groups, depends)
        for groups in found
        if (depends := _depends_on_group(ranks, groups)) or not roles.has_few_values(groups)
    ]
    groups, by_group = max(candidates, key=lambda each: each[1], default=(None, False))
    times = _find_time_column(features, columns)
    if groups is None or (times is not None and _depends_on_time(ranks, times, groups)):
        if by_group and groups is not None and times is not None:
            raise InputError(
                f"The target depends both on {groups.name!r} and on {times.name!r}, and a split "
                f"goes by one. To score on new values of {groups.name!r}, give --group. To score "
                "on later rows, give --time (group= or time= in Python)."
            )
        return replace(problem, times=times)
    if features.shape[1] == 1:
        raise InputError(f"The table has no column to predict from, besides {groups.name!r}.")

    def without(rows: FeatureRows) -> FeatureRows:
        return replace(rows, features=rows.features.drop(columns=groups.name))

    return replace(
        problem,
        rows=without(problem.rows),
        unlabelled=problem.unlabelled and without(problem.unlabelled),
        groups=groups,
        withheld=[*problem.withheld, str(groups.name)],
    )


def _blank_ids_to_nan(column: pd.Series[Any]) -> pd.Series[Any]:
    return column.where(column.map(roles.normalise_identifier) != "")


def _find_time_column(features: pd.DataFrame, columns: dict[str, Any]) -> pd.Series[Any] | None:
    """Find dates, or a time-like number by which the table is sorted: `time` may be a duration."""
    if dated := roles.find_date_column(columns):
        return pd.Series(dated[1], index=features.index, name=dated[0])
    for name, column in features.select_dtypes("number").items():
        in_order = column.is_monotonic_increasing or column.is_monotonic_decreasing
        is_time = str(name).casefold() in _TIME_NAMES or column.between(*SERIAL_DAYS).all()
        if is_time and in_order and column.nunique() >= roles.MANY_VALUES:
            return column
    return None


def _depends_on_group(ranks: Array, groups: pd.Series[Any]) -> bool:
    codes = pd.factorize(groups)[0]
    order = np.argsort(codes, kind="stable")
    related = (np.diff(codes[order]) == 0) & (codes[order][1:] >= 0)
    return _is_autocorrelated(ranks[order] - ranks.mean(), related)


def _depends_on_time(ranks: Array, times: pd.Series[Any], groups: pd.Series[Any]) -> bool:
    """Whether rows of different groups that are adjacent in time deviate in the same way."""
    codes = pd.factorize(groups)[0]
    order = np.argsort(times.to_numpy(), kind="stable")
    deviations = ranks - pd.Series(ranks).groupby(codes).transform("mean").to_numpy()
    return _is_autocorrelated(deviations[order], np.diff(codes[order]) != 0)


def _is_autocorrelated(centred: Array, counts: Array) -> bool:
    products = (centred[1:] * centred[:-1])[counts]
    return bool(products.sum() > MIN_Z_SCORE * np.sqrt((products**2).sum()) + 1e-6)


def may_leak_from_later_rows(problem: TabularProblem, past: Array) -> bool:
    """Whether a column repeats other rows' targets, or correlates with an earlier target.

    `past` are rows in order of time. A false alarm only costs a call of `check_no_lookahead`.
    """
    rows = past[-LAG_SEARCH_ROWS:]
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
            for lag in range(min(MAX_LAG, len(means) // 4) + 1)
        )
    return any(np.any(each > np.maximum(own + 1e-4, MIN_CORRELATION)) for each in later)


def _correlations(columns: Array, target: Array) -> Array:
    x, y = columns - columns.mean(axis=0), target - target.mean()
    return np.asarray(np.nan_to_num(np.abs(y @ x) / np.sqrt((x * x).sum(axis=0) * (y @ y))))


def check_no_lookahead(answers: Array, times: Array, predict: Callable[[Array], Array]) -> None:
    """Predict the earlier half of the test rows alone, and raise `Rejected` if answers change.

    This finds a candidate that reads a row's label from a lagged target in a later row. `times`
    ranks the test rows, and `predict` takes a mask of them.
    """
    if (kept := times <= np.median(times)).all():
        return
    changes = np.abs(predict(kept) - answers[kept]).reshape(kept.sum(), -1).max(axis=1)
    is_last = times[kept] == times[kept].max()
    usual = np.quantile(changes[~is_last], 0.75) if not is_last.all() else 0.0
    if changes[is_last].max() > OUTLIER_FACTOR * usual + 1e-3 * answers.std():
        raise Rejected(
            "leakage",
            "Its answer for a test row changes when later test rows are withheld. "
            "A forecast may use only that row and earlier ones.",
        )
