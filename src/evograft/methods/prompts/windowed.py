"""Defines `WindowedRoutine`, the base of ACE and Mem0, which learn from one task after another."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import TypeVar

from evograft.core.protocols import Operator, OperatorContext
from evograft.core.steps import Step, StepOutcome
from evograft.core.task import Rollout
from evograft.core.text import format_count
from evograft.methods.routine import Proposal, Routine, Scores, mean_score
from evograft.operators.reflect import format_case

OPENING = "opening"  # the name of an operator, and the key of its note
CASE_CHARS = 20_000  # of each field, so that the middle of an episode is not cut out
MIN_WINDOW, MAX_WINDOW = 10, 100
BUDGET_MARGIN = 1.25  # on a validation's steps, whose cost is only a forecast


@dataclass(kw_only=True)
class WindowState:
    seen: int = 0  # tasks learned from
    unvalidated: int = 0  # those since the last validation
    best: Proposal | None = None  # the version that validated best, if that is not the start
    best_scores: dict[int, float] = field(default_factory=dict)


WindowStateT = TypeVar("WindowStateT", bound=WindowState)


class WindowedRoutine(Routine[WindowStateT]):
    """Adds to an artifact with no gate, and validates it after each window of tasks.

    Its settings need `validation` and `window`.
    """

    async def begin(self) -> None:
        self.set_aside(self.settings.validation)

    def briefing(self) -> str:
        return self.problem.briefing()

    @property
    def window(self) -> int:
        """By default, learning from a window takes somewhat more calls than validating it."""
        usual = min(MAX_WINDOW, max(MIN_WINDOW, len(self.validation) // 4))
        return int(self.settings.window or usual)

    @property
    def min_steps(self) -> int:
        """What is learned after the last validation that the budget allows would be lost."""
        return len(self.validation) + 1 if self.status.baseline else 0

    def is_last_chance(self, turn_steps: int) -> bool:
        """Whether one more turn of so many steps could leave too few for a validation."""
        validations = 1 if self.status.baseline else 2  # the start may still need its own
        needed = BUDGET_MARGIN * validations * len(self.validation) + turn_steps
        return self.steps_left is not None and self.steps_left <= needed

    async def validate_window(self, proposal: Proposal) -> Proposal:
        """Return the version to go on from: this one or, if it is clearly worse, the best."""
        state, status = self.state, self.status
        state.unvalidated, best = 0, state.best or self.start
        if proposal.artifact == best.artifact:
            return best
        scores = await self.validate(proposal.artifact)
        score = mean_score(scores)
        evidence = f"{score:.3f} on {format_count(len(scores), 'validation task')}"
        if is_clearly_worse(scores, state.best_scores or status.baseline):
            self.reject(proposal, f"{evidence}. All that was added since the best is undone.")
            return best
        if state.best and score == status.score:  # a later version has learned from more tasks
            self.commit(proposal, evidence, score)
        else:
            self.admit(proposal, scores)
        if self.latest == proposal.artifact:
            state.best, state.best_scores = proposal, scores
        return proposal

    def format_rollout(self, rollout: Rollout) -> str:
        return format_case(self.problem.tasks[rollout.task], rollout, limit=CASE_CHARS)

    async def format_opening(self, task: int) -> str:
        """Return an agent's tools, and its first observation if that is too long for a trace."""
        if not (self.problem.agent and self.problem.agent.has_tools):
            return ""
        return (await self.run_step(Step(OPENING, self.start.artifact, (task,)))).notes[OPENING]

    def operators(self) -> dict[str, Operator]:
        return {OPENING: self._read_opening}

    async def _read_opening(self, step: Step, context: OperatorContext) -> StepOutcome:
        assert self.problem.agent
        text = await context.work(
            "library", self.problem.agent.describe, [context.tasks[step.tasks[0]]]
        )
        return StepOutcome(notes={OPENING: text})


def is_clearly_worse(new: Scores, old: Scores) -> bool:
    """Whether the mean paired difference is more than one standard error below zero."""
    gains = [new[task] - old[task] for task in sorted(new.keys() & old.keys())]
    return len(gains) > 1 and fmean(gains) + stdev(gains) / math.sqrt(len(gains)) < -1e-9
