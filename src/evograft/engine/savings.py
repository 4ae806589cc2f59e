"""Measures what a shorter or cheaper result saves, and tests that it is no worse."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, cast

from evograft.core.artifact import Artifact
from evograft.core.protocols import OperatorContext, Search
from evograft.core.stats import t_quantile
from evograft.core.steps import Step, StepOutcome
from evograft.core.task import Task
from evograft.engine.balance import find_weights
from evograft.engine.final_eval import SEALED
from evograft.engine.gateway import StepContext
from evograft.engine.result_parts import Saving
from evograft.storage.journal import Journal

_SPEND = "spend"  # the key of an outcome's note


async def measure_with_spend(step: Step, context: OperatorContext) -> StepOutcome:
    """Run one task, and note what its answer cost."""
    rollouts = await context.evaluate(step.artifact, step.tasks)
    spend = cast(StepContext, context).solver_spend
    return StepOutcome(rollouts, notes={_SPEND: json.dumps([round(spend.cost, 12), spend.tokens])})


def read_spend(notes: Mapping[str, str]) -> tuple[float, float]:
    """Return the dollars and the tokens that `measure_with_spend` noted."""
    dollars, tokens = json.loads(notes[_SPEND])
    return dollars, tokens


@dataclass(frozen=True)
class NonInferiorityTest:
    """Gives the verdict of a run with `minimize`. `groups` are those of the `sealed` tasks."""

    objective: str
    margin: float
    start: Artifact
    search: Search
    sealed: Sequence[Task]
    groups: Sequence[int]

    def amend(self, findings: Mapping[str, Any], journal: Journal) -> dict[str, Any]:
        """Return the fields of the `Result` that change."""
        best, verdict, interval = self.search.best(), findings["verdict"], findings["gain_interval"]
        saving: Saving | None = Saving("characters", self.start.size, best.size, self.margin)
        if self.objective == "cost":
            saving = self._compare_costs(*(_read_costs(journal, v) for v in (self.start, best)))
        if saving and interval and not findings["no_verdict"]:
            verdict = saving.decide(verdict, interval[0])
        return {"saving": saving, "verdict": verdict}

    def _compare_costs(
        self, before: Mapping[int, tuple[float, float]], after: Mapping[int, tuple[float, float]]
    ) -> Saving | None:
        """Give the mean saving a t interval, with the groups as the independent units."""
        if not (tasks := sorted(before.keys() & after.keys())):
            return None
        in_tokens = not any(before[task][0] for task in tasks)
        weights = find_weights(self.sealed, tasks)
        old, new = (
            fmean([side[task][in_tokens] for task in weights], [*weights.values()])
            for side in (before, after)
        )
        residuals: dict[int, float] = defaultdict(float)
        for task, weight in weights.items():
            saved = before[task][in_tokens] - after[task][in_tokens]
            residuals[self.groups[task]] += weight * (saved - (old - new))
        error = max(old, new)  # one group says nothing of the others
        if freedom := len(residuals) - 1:
            spread = math.hypot(*residuals.values()) * math.sqrt(len(residuals) / freedom)
            error = t_quantile(freedom) * spread / sum(weights.values())
        interval = old - new - error, old - new + error
        return Saving("tokens" if in_tokens else "dollars", old, new, self.margin, interval)


def _read_costs(journal: Journal, version: Artifact) -> dict[int, tuple[float, float]]:
    return {
        rollout.task: read_spend(outcome.notes)
        for outcome in journal.outcomes(SEALED, version)
        for rollout in outcome.rollouts
        if rollout.status != "lost"
    }
