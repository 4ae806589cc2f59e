"""Chooses the column to split by, for a user who named none."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from evograft.core.errors import InputError
from evograft.dataloader import roles
from evograft.evaluators.ml.metrics import Array
from evograft.evaluators.ml.problem import Problem, Rows

BEYOND_CHANCE = 4  # standard errors of a correlation
_STEPS = ("t", "time", "timestamp", "step", "period", "day", "date", "week", "month", "year")


def with_inferred_split(problem: Problem) -> Problem:
    """By a repeated identifier or by time. With both, by the one on which the target depends."""
    features = problem.rows.features
    columns: dict[str, Any] = {name: features[name].to_numpy() for name in features.columns}
    names = roles.identifiers(columns, by_value=False)
    found = (_groups(features[name]) for name in names if not roles.names_handler(name))
    ranks = pd.Series(problem.truth).rank().to_numpy()
    candidates = [
        (groups, depends)
        for groups in found
        if (depends := _depends_on_group(ranks, groups)) or not roles.has_few_values(groups)
    ]
    groups, by_group = max(candidates, key=lambda each: each[1], default=(None, False))
    times = _times(features, columns)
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

    def without(rows: Rows) -> Rows:
        return replace(rows, features=rows.features.drop(columns=groups.name))

    return replace(
        problem,
        rows=without(problem.rows),
        unlabelled=problem.unlabelled and without(problem.unlabelled),
        groups=groups,
        withheld=[*problem.withheld, str(groups.name)],
    )


def _groups(column: pd.Series[Any]) -> pd.Series[Any]:
    return column.where(column.map(roles.identifier_text) != "")


def _times(features: pd.DataFrame, columns: dict[str, Any]) -> pd.Series[Any] | None:
    """A plain number is a time only if the table is in its order: `time` may be a duration."""
    if dated := roles.dates(columns):
        return pd.Series(dated[1], index=features.index, name=dated[0])
    for name, column in features.select_dtypes("number").items():
        in_order = column.is_monotonic_increasing or column.is_monotonic_decreasing
        if str(name).casefold() in _STEPS and in_order and column.nunique() >= roles.MANY_VALUES:
            return column
    return None


def _depends_on_group(ranks: Array, groups: pd.Series[Any]) -> bool:
    codes = pd.factorize(groups)[0]
    order = np.argsort(codes, kind="stable")
    related = (np.diff(codes[order]) == 0) & (codes[order][1:] >= 0)
    return _neighbours_agree(ranks[order] - ranks.mean(), related)


def _depends_on_time(ranks: Array, times: pd.Series[Any], groups: pd.Series[Any]) -> bool:
    """Whether rows of different groups, next to each other in time, deviate in the same way."""
    codes = pd.factorize(groups)[0]
    order = np.argsort(times.to_numpy(), kind="stable")
    deviations = ranks - pd.Series(ranks).groupby(codes).transform("mean").to_numpy()
    return _neighbours_agree(deviations[order], np.diff(codes[order]) != 0)


def _neighbours_agree(centred: Array, counts: Array) -> bool:
    products = (centred[1:] * centred[:-1])[counts]
    return bool(products.sum() > BEYOND_CHANCE * np.sqrt((products**2).sum()) + 1e-6)
