"""Runs inside the sandbox: calls a pipeline. Its checks guide repairs, and are not trusted."""

import random
import runpy
from typing import Any

import numpy as np
import pandas as pd

LARGEST = 1e100  # of a value, so that its square is finite


def predict(path: str, train: pd.DataFrame, target: Any, test: pd.DataFrame, needs: str) -> bytes:
    """Return raw floats: a value for each row, or a probability for each class in `target`."""
    random.seed(0)
    np.random.seed(0)
    rows, classes = len(test), np.unique(target)
    if not callable(fit_predict := runpy.run_path(path, run_name="candidate").get("fit_predict")):
        raise TypeError("The program has to define fit_predict(train, target, test).")
    answer = fit_predict(train, target, test)
    if not (shape := np.shape(answer)) or shape[0] != rows or len(shape) > 2:
        given = f"the shape {shape}" if shape else f"a {type(answer).__name__}"
        raise ValueError(f"fit_predict returned {given}, not predictions for {rows} test rows.")
    if pd.isna(np.asarray(answer)).any():
        raise ValueError("fit_predict returned NaN or None. Every test row needs a prediction.")
    if needs != "values":
        return bytes(as_probabilities(answer, classes, needs == "labels").tobytes())
    values = np.asarray(answer, float)
    if values.size != rows:
        raise ValueError(f"fit_predict returned the shape {shape}, not one number for each row.")
    if np.abs(values).max() > LARGEST:
        raise ValueError(f"fit_predict returned a number that is infinite or past {LARGEST:g}.")
    return values.tobytes()


def as_probabilities(answer: Any, classes: Any, labels_allowed: bool = True) -> Any:
    """A column for each class. A plain label counts as certainty."""
    if isinstance(answer, pd.DataFrame) and set(answer.columns) == set(classes):
        answer = answer[classes]
    given = np.asarray(answer)
    if given.ndim == 1 or given.shape[1] == 1:
        given = given.ravel().astype(int) if given.dtype == bool else given.ravel()
        places, fractions = pd.Index(classes).get_indexer(given), given.dtype.kind == "f"
        if places.min() >= 0 and labels_allowed:
            given = np.eye(len(classes))[places]
        elif fractions and len(classes) == 2:
            given = np.column_stack([1 - given, given])
        elif labels_allowed:
            odd, known = given[places < 0].tolist()[0], classes[:20].tolist()
            raise ValueError(f"{odd!r:.60} is not one of the labels, which begin {known}.")
        else:
            raise ValueError("The metric needs probabilities, as from predict_proba, not labels.")
    given = given.astype(float)
    if given.shape[1] != len(classes):
        raise ValueError(f"There are {given.shape[1]} columns for {len(classes)} classes.")
    if given.min() < 0 or not np.allclose(given.sum(axis=1), 1, atol=0.01):
        raise ValueError("Probabilities lie between 0 and 1, and each row of them adds up to 1.")
    return given
