"""The results of evaluating a program."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import mean
from typing import Literal

from evograft.core.stats import Verdict

Direction = Literal["max", "min"]
MEAN_OBJECTIVE = "mean of the metrics"
"""The objective of an evaluator that names none, and has no `combined_score` or `score`."""
DEFAULT_OBJECTIVES = ("combined_score", "score")
DEFAULT_THRESHOLDS = (0.5, 0.75, 0.9)
"""The scores that pass the stages of a cascade, unless others are given."""
_MORE_IS_BETTER = re.compile(
    r"(?:(?:test|val|mean|avg|total)_)?"
    r"(?:accuracy|auc|correct|f1|fitness|pass_rate|passed|precision|recall|reward|speedup|throughput)",
    re.IGNORECASE,
)

Rank = tuple[int, int, float]


@dataclass(frozen=True)
class Evaluation:
    """`failure` names what went wrong, such as `timeout`. A failed program has no score.

    The first of `objectives` decides. `stages` counts the stages of a cascade that were completed,
    and `error` may also be that of the stage after them. `private` names the metrics that no prompt
    may show. `remarks` holds the evaluator's values that are not numbers.
    """

    metrics: Mapping[str, float] = field(default_factory=dict)
    objectives: Mapping[str, Direction] = field(default_factory=dict)
    stages: int = 0
    partial: bool = False  # there are more stages
    failure: str | None = None
    error: str = ""
    feedback: str = ""
    private: tuple[str, ...] = ()
    remarks: Mapping[str, str | bool] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)
    blobs: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def artifacts(self) -> dict[str, str | bytes]:
        return {**self.texts, **self.blobs}

    @property
    def objective(self) -> str:
        return next(iter(self.objectives))

    @property
    def has_direction(self) -> bool:
        """Whether it is known which way is better: a mean of accuracy and latency has no way."""
        names = [
            name for name in self.metrics if name != MEAN_OBJECTIVE and name not in self.private
        ]
        is_plain = len(names) == 1 and _MORE_IS_BETTER.fullmatch(names[0]) is not None
        return MEAN_OBJECTIVE not in self.objectives or is_plain

    @property
    def score(self) -> float:
        return self.metrics[self.objective]

    @property
    def sign(self) -> int:
        return 1 if self.objectives[self.objective] == "max" else -1

    @property
    def fitness(self) -> float:
        """The score, turned so that more is better."""
        return self.sign * self.score

    @property
    def standing(self) -> tuple[int, int]:
        """Scores compare only at equal standing.

        A cascade that got further stands higher. So does an objective of the evaluator's own,
        since it may answer a bad program with a bare `score` of 0.
        """
        if self.failure:
            return -1, 0
        return self.stages, self.objective not in (
            MEAN_OBJECTIVE,
            *DEFAULT_OBJECTIVES,
        ) or self.sign < 0

    @cached_property
    def rank(self) -> Rank:
        return *self.standing, 0.0 if self.failure else self.fitness

    def dominates(self, other: Evaluation) -> bool:
        if self.standing != other.standing or self.objectives != other.objectives:
            return self.rank > other.rank
        leads = [
            (self.metrics[name] - other.metrics[name]) * (1 if direction == "max" else -1)
            for name, direction in self.objectives.items()
        ]
        return min(leads) >= 0 and max(leads) > 0

    def repeats(self, other: Evaluation) -> bool:
        """Whether two evaluations of one program agree on every objective."""
        return (self.standing, self.objectives) == (other.standing, other.objectives) and all(
            math.isclose(self.metrics[name], other.metrics[name], rel_tol=1e-12)
            for name in self.objectives
        )

    def public(self) -> str:
        """The metrics as a prompt may show them."""
        shown = (name for name in self.metrics if name not in self.private)
        return ", ".join(f"{name} = {self.metrics[name]:.10g}" for name in shown)


def average_evaluations(evaluations: Sequence[Evaluation]) -> Evaluation:
    """The mean of one program's evaluations or, if they differ in standing, of the lowest."""
    low = min(evaluations, key=lambda each: each.standing)
    alike = [e for e in evaluations if (e.standing, e.objectives) == (low.standing, low.objectives)]
    means = {
        name: mean(each.metrics[name] for each in alike if name in each.metrics)
        for name in alike[-1].metrics
    }
    return replace(alike[-1], metrics=means)


@dataclass(frozen=True)
class SealedTestResult:
    """`interval` is the 95% interval of the result's score less the start's, in its own units.

    `highlights` are lines for the summary, by a title of one word. `metrics` join the result's.
    """

    verdict: Verdict = "unclear"
    interval: tuple[float, float] | None = None
    highlights: Mapping[str, str] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()
