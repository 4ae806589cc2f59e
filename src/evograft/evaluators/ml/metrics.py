"""The metrics, and how sure a change in one is."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from sklearn import metrics

from evograft.core.errors import unknown_name
from evograft.core.evaluation import Direction
from evograft.core.stats import GainEstimate, t_quantile
from evograft.core.text import split_words

Array = NDArray[Any]
RESAMPLES = 400  # enough for a standard error, though not for percentiles


@dataclass(frozen=True)
class TabularMetric:
    """A class is known by its place among the sorted labels. Of two, the last is the positive."""

    name: str
    direction: Direction
    needs: Literal["values", "labels", "probabilities"]
    function: Callable[..., float]

    def __call__(self, truth: Array, answers: Array, weights: Array | None = None) -> float:
        """`answers` are values, or a column of probabilities for each class."""
        given = answers.argmax(axis=1) if self.needs == "labels" else answers
        function = self.function
        if self.name == "f1" and answers.shape[1] == 2:
            function = partial(function, average="binary")
        return float(function(truth, given, sample_weight=weights))


def _balanced_accuracy(truth: Array, given: Array, **weights: Any) -> Any:
    """scikit-learn's own warns of a predicted class that these rows lack."""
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
    """The metric, and the usual ones of its kind."""
    usual = ["rmse", "mae", "r2"] if metric.needs == "values" else ["accuracy", "balanced_accuracy"]
    return {name: METRICS[name](truth, answers) for name in dict.fromkeys([metric.name, *usual])}


def bootstrap_gain(
    metric: TabularMetric, truth: Array, before: Array, after: Array, units: Array
) -> GainEstimate:
    """The score after less the score before, with a 95% interval from a paired bootstrap.

    Rows of one unit are resampled together. It is Rubin's Bayesian bootstrap: each unit draws a
    weight and none drops out, so no resample lacks a class. Student's t allows for few units.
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
