"""What the model and the user are told. Figures on the columns come from unsealed rows alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from evograft.core.text import counted, one_line
from evograft.evaluators.ml.metrics import Array
from evograft.evaluators.ml.problem import Problem
from evograft.evaluators.ml.split import Split
from evograft.evaluators.ml.table import cell_at, strays

SHOWN_COLUMNS, SHOWN_VALUES = 40, 5
SAMPLE = 2_000  # rows that are checked for warnings
GIVEN_AWAY = 0.02  # of the error of a constant guess
_LIBRARIES = ("numpy", "pandas", "scipy", "scikit-learn", "xgboost", "lightgbm", "catboost")
_PROBABILITIES = (
    "probabilities, with a column for each class in the order of `numpy.unique(target)`, as from "
    "`predict_proba`"
)
_ANSWERS = {
    "values": "one number for each row of `test`",
    "labels": f"{_PROBABILITIES}. The likeliest class is taken. Plain labels are accepted too",
    "probabilities": _PROBABILITIES,
}
_BRIEF = """\
Write a machine-learning pipeline for a table. {task}

The program defines `fit_predict(train, target, test)`. `train` and `test` are pandas DataFrames \
with the same columns, each of floats or of text (dtype `str`), with NaN for what is missing. \
`target` is a Series with the answers for `train`. Learn from those, and return {answer}. Keep the \
order of `test`, which may hold values that `train` lacks.

It is scored by {validation}, with about {rows:,} rows to learn from, and in the end on rows that \
are held back. Each call has a time limit, and no network or data file. Fix every random seed.
Installed: {libraries}.

The target, {target}
The columns:
{columns}"""


def brief(problem: Problem, split: Split) -> str:
    features = problem.rows.features.iloc[np.sort(split.sealed.train)]
    target = problem.target.iloc[np.sort(split.sealed.train)]
    columns = [f"- {_described(features[name])}" for name in features.columns[:SHOWN_COLUMNS]]
    if rest := features.shape[1] - len(columns):
        texts = features.iloc[:, SHOWN_COLUMNS:].select_dtypes(exclude="number").shape[1]
        columns.append(f"- and {rest} more, of which {texts} hold text")
    return _BRIEF.format(
        task=_task(problem),
        answer=_ANSWERS[problem.metric.needs],
        validation=_validation(problem, split),
        rows=len(split.folds[-1].train),
        libraries=", ".join(_installed()),
        target=_described(target),
        columns="\n".join(columns),
    )


def plan(problem: Problem, split: Split) -> str:
    features, (unsealed, sealed) = problem.rows.features, map(len, split.sealed)
    texts = features.select_dtypes(exclude="number").shape[1]
    which = "" if problem.times is None else f", the latest by {problem.times.name!r},"
    lines = [
        f"{_task(problem)} It learns from {counted(features.shape[1], 'column')}, {texts} of text.",
        f"Of {unsealed + sealed:,} rows, {sealed:,}{which} are sealed. "
        f"The search scores by {_validation(problem, split)} within the others.",
    ]
    if problem.groups is not None:
        lines.append(f"Rows that share {problem.groups.name!r} stay on one side.")
    if split.repeats:
        lines.append(f"Rows that repeat another ({split.repeats:,}) stay on its side.")
    if problem.withheld:
        lines.append(f"Candidates do not see {_listed(problem.withheld)}.")
    if problem.left_out:
        lines.append(f"Left out for want of a target: {counted(problem.left_out, 'row')}.")
    if problem.unlabelled:
        wanted = counted(len(problem.unlabelled.keys), "row")
        lines.append(f"Once it is scored, the result learns from all rows and predicts {wanted}.")
    return "\n".join([*lines, *(f"Warning: {each}" for each in _warnings(problem, split))])


def _task(problem: Problem) -> str:
    metric, kind = problem.metric, "regression"
    aim = f"{metric.name} ({'higher' if metric.direction == 'max' else 'lower'} is better)"
    if problem.classes is not None:
        kind = f"classification into {len(problem.classes)} classes"
        if metric.name == "f1" and len(problem.classes) == 2:
            aim += f" for the class {_listed(problem.classes[1:])}"
    return f"The task is {kind}: predict {_listed([problem.target.name])}, by {aim}."


def _validation(problem: Problem, split: Split) -> str:
    if problem.times is not None:
        return f"predicting {counted(len(split.folds), 'period')} from the past"
    how = f"{len(split.folds)}-fold cross-validation" if split.folds[1:] else "a hold-out"
    return how if problem.groups is None else f"{how} on unseen groups"


def _installed() -> Iterator[str]:
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            yield f"{name} {version(name)}"


def _listed(names: Iterable[Any]) -> str:
    return one_line(", ".join(repr(one_line(str(name), 60)) for name in names), 300)


def _described(column: pd.Series[Any]) -> str:
    """Never a row: a model that had seen its label could write that into the program."""
    counts, name = column.value_counts(), _listed([column.name])
    if counts.empty:
        return f"{name}: always missing"
    if column.dtype == float:
        low, middle, high = column.quantile([0, 0.5, 1])
        values = f"from {low:.4g} to {high:.4g}, median {middle:.4g}"
    else:
        common = counts.sort_index().sort_values(ascending=False, kind="stable")[:SHOWN_VALUES]
        shares = zip(common.index.tolist(), common / len(column), strict=True)
        values = ", ".join(f"{one_line(repr(value), 40)} ({share:.0%})" for value, share in shares)
    missing = f"; {column.isna().mean():.1%} missing" if column.hasnans else ""
    return f"{name}: {counted(len(counts), 'value')}, {values}{missing}"


def _warnings(problem: Problem, split: Split) -> Iterator[str]:
    sample, features = split.sealed.train[:SAMPLE], problem.rows.features
    telling = [
        n for n in features.columns if _gives_away(features[n].iloc[sample], problem, sample)
    ]
    if telling:
        yield (
            f"One column alone gives the target away: {_listed(telling)}. "
            "Remove what would not be known when a prediction is needed."
        )
    for name in features.select_dtypes(exclude="number").columns:
        given = features[name].dropna()
        if 0 < len(odd := strays(given)) < len(given) / 10:
            yield f"A column of numbers is read as text, because of {cell_at(odd)}."


def _gives_away(column: pd.Series[Any], problem: Problem, sample: Array) -> bool:
    """Whether a tree on this column, grown on half of the rows, all but solves the other half."""
    ranks, truth = column.rank(method="dense").fillna(0).to_numpy()[:, None], problem.truth[sample]
    if problem.classes is None:  # by rank, or a few extremes would make up most of the error
        truth = pd.Series(truth).rank().to_numpy()
    tree = DecisionTreeRegressor() if problem.classes is None else DecisionTreeClassifier()
    odd, guesses = np.arange(len(truth)) % 2 == 1, np.empty_like(truth)
    for half in (odd, ~odd):
        guesses[~half] = tree.fit(ranks[half], truth[half]).predict(ranks[~half])
    if problem.classes is None:
        return bool(np.mean((guesses - truth) ** 2) < GIVEN_AWAY * np.var(truth))
    return bool(np.sum(guesses != truth) < GIVEN_AWAY * (len(truth) - np.bincount(truth).max()))
