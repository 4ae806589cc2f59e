"""The results of evaluating a program."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import mean
from typing import Any, Literal

from evograft.core.stats import Verdict

Direction = Literal["max", "min"]
MEAN_OBJECTIVE = "mean of the metrics"
"""The objective of an evaluator that names none, and has no `combined_score` or `score`."""
DEFAULT_OBJECTIVES = ("combined_score", "score")
DEFAULT_THRESHOLDS = (0.5, 0.75, 0.9)
"""The score that a program needs to pass each stage of a cascade."""
_MORE_IS_BETTER = re.compile(
    r"(?:(?:test|val|mean|avg|total)_)?"
    r"(?:accuracy|auc|correct|f1|fitness|pass_rate|passed|precision|recall|reward|speedup|throughput)",
    re.IGNORECASE,
)

Rank = tuple[int, int, float]


@dataclass(frozen=True)
class Evaluation:
    """An evaluator's result for one program.

    Args:
        metrics: The numbers that the evaluator returned.
        objectives: The metrics to optimise, with their directions. The first is the score.
        stages: How many stages of a cascade were completed.
        partial: Whether the cascade has more stages.
        failure: What went wrong, such as `timeout`. A failed program has no score.
        error: The message of the failure, or of the stage after the completed ones.
        private: The metrics that no prompt may show.
        remarks: The evaluator's values that are not numbers.
        warnings: The warnings that were printed. They may hold answers, so no prompt shows them.
        setup_error: Why the start's result says nothing about the program, with the fix.
        min_gain: How far the score has to pass the best one for the program to replace it.
        case_scores: The score on each case, if there are cases.
        doubts: Why its gain may be a cheat, so that it cannot be called improved.
        cautions: What else the user should check.
    """

    metrics: Mapping[str, float] = field(default_factory=dict)
    objectives: Mapping[str, Direction] = field(default_factory=dict)
    stages: int = 0
    partial: bool = False
    failure: str | None = None
    error: str = ""
    feedback: str = ""
    private: tuple[str, ...] = ()
    remarks: Mapping[str, str | bool] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)
    blobs: Mapping[str, bytes] = field(default_factory=dict)
    warnings: str = ""
    setup_error: str = ""
    min_gain: float = 0.0
    case_scores: tuple[float, ...] = ()
    doubts: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()

    @property
    def artifacts(self) -> dict[str, str | bytes]:
        return {**self.texts, **self.blobs}

    @property
    def objective(self) -> str:
        return next(iter(self.objectives))

    @property
    def has_direction(self) -> bool:
        """Whether the better direction is known. For a mean of accuracy and latency it is not."""
        names = [
            name for name in self.metrics if name != MEAN_OBJECTIVE and name not in self.private
        ]
        is_known = len(names) == 1 and _MORE_IS_BETTER.fullmatch(names[0]) is not None
        return MEAN_OBJECTIVE not in self.objectives or is_known

    @property
    def score(self) -> float:
        return self.metrics[self.objective]

    @property
    def sign(self) -> int:
        return 1 if self.objectives[self.objective] == "max" else -1

    @property
    def fitness(self) -> float:
        """The score, negated if it is minimised, so that higher is always better."""
        return self.sign * self.score

    @property
    def tier(self) -> tuple[int, int]:
        """The tier of this evaluation. Scores are comparable only within a tier.

        A cascade that completed more stages is in a higher tier. So is an objective that the
        evaluator named, because an evaluator may return only `score=0` for a bad program.
        """
        if self.failure:
            return -1, 0
        is_default = self.objective in (MEAN_OBJECTIVE, *DEFAULT_OBJECTIVES) and self.sign > 0
        return self.stages, not is_default

    @cached_property
    def rank(self) -> Rank:
        """The sort key: the tier, and then the fitness."""
        return *self.tier, 0.0 if self.failure else self.fitness

    def dominates(self, other: Evaluation) -> bool:
        """Test Pareto dominance, or compare ranks if the tiers or the objectives differ."""
        if self.tier != other.tier or self.objectives != other.objectives:
            return self.rank > other.rank
        margins = [
            (self.metrics[name] - other.metrics[name]) * (1 if direction == "max" else -1)
            for name, direction in self.objectives.items()
        ]
        return min(margins) >= 0 and max(margins) > 0

    def agrees_with(self, other: Evaluation) -> bool:
        """Return whether two evaluations of one program agree on every objective."""
        return (self.tier, self.objectives) == (other.tier, other.objectives) and all(
            math.isclose(self.metrics[name], other.metrics[name], rel_tol=1e-12)
            for name in self.objectives
        )

    def to_input(self) -> dict[str, Any]:
        """Return what it takes to compare with this evaluation, as JSON for a step's inputs."""
        metrics = {name: self.metrics[name] for name in self.objectives}
        tier = {"stages": self.stages, "failure": self.failure}
        return {"metrics": metrics, "objectives": {**self.objectives}, **tier}

    def format_public_metrics(self) -> str:
        """Format the metrics that a prompt may show."""
        shown = (name for name in self.metrics if name not in self.private)
        return ", ".join(f"{name} = {self.metrics[name]:.10g}" for name in shown)


def average_evaluations(evaluations: Sequence[Evaluation]) -> Evaluation:
    """Average one program's evaluations. If their tiers differ, use only those of the lowest."""
    lowest = min(evaluations, key=lambda each: each.tier)
    comparable = [
        e for e in evaluations if (e.tier, e.objectives) == (lowest.tier, lowest.objectives)
    ]
    means = {
        name: mean(each.metrics[name] for each in comparable if name in each.metrics)
        for name in comparable[-1].metrics
    }
    return replace(comparable[-1], metrics=means)


@dataclass(frozen=True)
class InspectionRequest:
    """Asks an evaluator to check how a program came by an `evaluation` that beats `best`."""

    texts: Mapping[str, str]
    evaluation: Evaluation
    best: Evaluation


@dataclass(frozen=True)
class SealedTestResult:
    """An evaluator's comparison of the result with the start, on its sealed test data.

    `interval` is the 95% interval of the difference in score, in the score's units. `highlights`
    maps one-word titles to lines for the summary. `metrics` are added to those of the result.
    """

    verdict: Verdict = "unclear"
    interval: tuple[float, float] | None = None
    highlights: Mapping[str, str] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()
