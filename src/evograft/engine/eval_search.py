"""The steps of an eval, which runs every variant on every task and searches for nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.steps import (
    Decision,
    PastStep,
    RunProgress,
    SearchDone,
    Step,
    StepOutcome,
    Wait,
)
from evograft.engine.final_eval import (
    BUDGET_ERRORS,
    RETRY_AFTER,
    SEALED,
    FinalEval,
    FinalEvalState,
)


@dataclass(frozen=True)
class _NoSearch:
    """A `Search` that is done at once."""

    result: Artifact

    def ask(self, progress: RunProgress) -> SearchDone:
        return SearchDone("measured")

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        return []

    def best(self) -> Artifact:
        return self.result

    def state(self) -> str:
        return ""

    def restore(self, state: str) -> None:
        pass

    def recover(self, past: Sequence[PastStep]) -> None:
        pass


@dataclass
class _EvalState(FinalEvalState):
    """A place numbers one rollout: `position in the order * variants + variant`."""

    asked: int = 0  # places handed out
    retried: int = 0  # entries of `lost` handed out again
    lost: list[int] = field(default_factory=list)  # places that got no answer, each retried once
    out: set[int] = field(default_factory=set)  # places in flight
    answered: set[int] = field(default_factory=set)
    total: float = 0.0  # of their rewards
    is_capped: bool = False  # the budget has refused a rollout


class EvalSearch(FinalEval):
    """Runs the `starts`, one for each variant, on the tasks in `order`.

    All the variants get a task in turn, so that a cap leaves them with the same ones.
    """

    _state: _EvalState

    def __init__(self, starts: Sequence[Artifact], result: Artifact, order: Sequence[int]) -> None:
        super().__init__(_NoSearch(result), _EvalState(), 0)
        self._starts, self._order = starts, order

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        if isinstance(answer := super().ask(progress), SearchDone):
            self._state.reason = None  # a resume begins again, with the tasks that have no answer
            return SearchDone("budget") if self._state.is_capped else answer
        return answer

    def live_score(self) -> float | None:
        state = self._state
        return state.total / len(state.answered) if state.answered else None

    def recover(self, past: Sequence[PastStep]) -> None:
        for each in past:
            self._state.out.add(each.step.note["place"])
            if each.outcome is not None:
                self._record(each.step, each.outcome)

    def findings(self, failed_calls: int = 0) -> dict[str, Any]:
        return {}  # the answers are in the journal, where `EvalScorer` reads them

    def _has_open_steps(self) -> bool:
        return bool(self._state.out)

    def _begin(self, progress: RunProgress) -> None:
        state = self._state
        state.asked, state.retried, state.lost, state.is_capped = 0, 0, [], False

    def _next_step(self, progress: RunProgress) -> Step | Wait | None:
        state = self._state
        # Near a cap, rollouts go one at a time, so that it cuts off at most one that was paid for.
        # The first goes alone too, since the forecast needs it.
        is_near = progress.left == 0 or (progress.left and not (state.answered or state.lost))
        is_paused = state.is_capped or (is_near and state.out)
        if is_paused or (place := self._next_place()) is None:
            return Wait() if state.out else None
        state.out.add(place)
        position, variant = divmod(place, len(self._starts))
        note = {"place": place, "variant": variant}
        return Step(SEALED, self._starts[variant], (self._order[position],), note=note)

    def _next_place(self) -> int | None:
        """Return a retry that is due, or else the next place. `HeldOutEval` explains the delay."""
        state = self._state
        while state.asked in state.answered:
            state.asked += 1
        has_new = state.asked < len(self._order) * len(self._starts)
        if state.retried < len(state.lost):
            place = state.lost[state.retried]
            if state.asked >= place + RETRY_AFTER or not has_new:
                state.retried += 1
                return place
        state.asked += has_new
        return state.asked - 1 if has_new else None

    def _record(self, step: Step, outcome: StepOutcome) -> None:
        state, place, (rollout,) = self._state, step.note["place"], outcome.rollouts
        state.out.discard(place)
        if rollout.status != "lost":
            state.answered.add(place)
            state.total += rollout.reward
        elif rollout.error in BUDGET_ERRORS:
            state.is_capped = True
        elif place not in state.lost:
            state.lost.append(place)
