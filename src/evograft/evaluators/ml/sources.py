"""The programs that we write: the start, and an ensemble."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

from evograft.evaluators.ml.job import as_probabilities

_START = """\
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import {model}
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def fit_predict(train, target, test):
    numbers = train.select_dtypes("number").columns
    texts = train.columns.difference(numbers)
    fill = SimpleImputer(strategy="median", keep_empty_features=True)
    prepare = make_column_transformer(
        (make_pipeline(fill, StandardScaler()), numbers),
        (OneHotEncoder(handle_unknown="ignore", max_categories=30), texts),
    )
    model = make_pipeline(prepare, {model}({settings}))
    return model.fit(train, target).{method}(test)
"""
_ENSEMBLE = '''\
"""An ensemble: each member is a whole program, and their predictions are averaged."""

{imports}import numpy as np
import pandas as pd

MEMBERS = [
{members}]


def fit_predict(train: pd.DataFrame, target: pd.Series, test: pd.DataFrame):
    answers = []
    for number, source in enumerate(MEMBERS, 1):
        member = {{"__name__": __name__, "__file__": __file__}}
        exec(compile(source, f"member {{number}}", "exec"), member)
        answers.append(member["fit_predict"](train.copy(), target.copy(), test.copy()))
{pooling}'''
_MEAN = """\
    return np.mean([np.asarray(answer, float).ravel() for answer in answers], axis=0)
"""
_VOTE = """\
    votes = [as_probabilities(answer, np.unique(target)) for answer in answers]
    weights = [1 + 1e-9] + [1] * (len(votes) - 1)  # the first member breaks a tie
    return np.average(votes, axis=0, weights=weights)


"""


def start(classifies: bool) -> str:
    if classifies:
        model, settings, method = "LogisticRegression", "max_iter=1000", "predict_proba"
        return _START.format(model=model, settings=settings, method=method)
    return _START.format(model="Ridge", settings="", method="predict")


def ensemble(programs: Sequence[str], classifies: bool) -> str:
    members = "".join(f"    {_quoted(program)},\n" for program in programs)
    pooling = _VOTE + inspect.getsource(as_probabilities) if classifies else _MEAN
    imports = "from typing import Any\n\n" * classifies
    return _ENSEMBLE.format(imports=imports, members=members, pooling=pooling)


def _quoted(program: str) -> str:
    """Line for line, and with nothing escaped if that can be."""
    if "'''" not in program:
        return f"r'''\n{program.rstrip()}\n'''"
    escaped = program.rstrip().replace("\\", "\\\\").replace("'''", r"\'\'\'")
    return f"'''\n{escaped}\n'''"
