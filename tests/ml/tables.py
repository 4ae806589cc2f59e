"""Small tables, and an `ask` that runs a candidate right here."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd

from evograft.core.errors import Rejected

NEIGHBOURS = """\
from sklearn.neighbors import KNeighbors{kind}

def fit_predict(train, target, test):
    model = KNeighbors{kind}(3).fit(train[["x", "y"]], target)
    return model.{method}(test[["x", "y"]])
"""
CLASSIFIER = NEIGHBOURS.format(kind="Classifier", method="predict_proba")
REGRESSOR = NEIGHBOURS.format(kind="Regressor", method="predict")


def rings(rows=200, seed=0):
    """Sorted by label, and beyond any straight line. `radius` would give the label away."""
    x, y = np.random.default_rng(seed).normal(size=(2, rows)).round(4)
    table = pd.DataFrame({"x": x, "y": y, "label": np.where(x * x + y * y < 1.4, "in", "out")})
    return table.sort_values("label", ignore_index=True)


def bowl(rows=200):
    table = rings(rows)
    return table.assign(label=table.x**2 + table.y**2)


def returning(expression):
    head = "import numpy as np, pandas as pd\n\ndef fit_predict(train, target, test):"
    return f"{head}\n    return {expression}\n"


def evaluate(evaluator, program, sealed=False, seen=None):
    """`seen` gains the `train`, `target` and `test` of each job."""
    Path("program.py").write_text(program)

    def ask(job, *arguments):
        if seen is not None:
            seen.append(arguments[:3])
        try:
            return job("program.py", *pickle.loads(pickle.dumps(arguments)))
        except Exception as error:
            raise Rejected("failed", str(error)) from error

    return evaluator.evaluate(ask, sealed)


def jobs(evaluator, sealed=False):
    evaluate(evaluator, returning("[target[0]] * len(test)"), sealed, seen := [])
    return seen
