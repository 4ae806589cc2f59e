"""Predictions as CSV. The file loses nothing that the metric uses, so it is also our record."""

from __future__ import annotations

import csv
import io
import re
from typing import Any

import numpy as np
import pandas as pd

from evograft.evaluators.ml.metrics import Array
from evograft.evaluators.ml.problem import Problem

_FORMULA = re.compile(r"(?![-+][\d.]+$)\s*[-+=@].", re.DOTALL)


def written(problem: Problem, keys: pd.Series[Any], answers: Array) -> str:
    names, columns = [keys.name, problem.target.name], [[*map(_cell, keys.fillna(""))]]
    if problem.classes is None:
        columns.append(answers.tolist())
    else:
        labels = [*map(_cell, problem.classes)]
        columns.append([labels[place] for place in answers.argmax(axis=1)])
        if problem.metric.needs == "probabilities":
            names += [f"P({label})" for label in problem.classes]
            columns += answers.T.tolist()
    rows = [map(_cell, names), *zip(*columns, strict=True)]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()


def answers_in(problem: Problem, text: str) -> Array:
    rows = [*csv.reader(io.StringIO(text))][1:]
    if problem.classes is None:
        return np.array([float(row[1]) for row in rows])
    if problem.metric.needs == "probabilities":
        return np.array([row[2:] for row in rows], float)
    places = {_cell(label): place for place, label in enumerate(problem.classes)}
    return np.eye(len(problem.classes))[[places[row[1]] for row in rows]]


def _cell(value: object) -> str:
    """An apostrophe keeps a spreadsheet from running the text as a formula."""
    return f"'{value}" if _FORMULA.match(str(value)) else str(value)
