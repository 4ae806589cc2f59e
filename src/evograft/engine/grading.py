"""Has the judge grade labelled answers, as the first steps of a run or as all of an audit."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.calibration import (
    Disagreement,
    GradedAnswer,
    JudgeAudit,
    JudgeModel,
    log_length,
    measure_agreement,
)
from evograft.core.errors import RunStopped
from evograft.core.protocols import OperatorContext, Search
from evograft.core.serialization import dumps, loads
from evograft.core.steps import (
    Decision,
    PastStep,
    RunLimits,
    RunProgress,
    SearchDone,
    Step,
    StepOutcome,
    Wait,
)
from evograft.core.task import Rollout
from evograft.core.text import format_count, one_line
from evograft.dataloader.labels import LabelledAnswer
from evograft.engine.final_eval import FinalEval, FinalEvalState
from evograft.engine.must_pass import MUST_PASS
from evograft.engine.wrapping import SearchWrapper

GRADE = "grade"
"""The operator that gives a labelled answer to the run's reward."""
_NOTHING = Artifact({})


@dataclass
class _GradingState:
    search: str = ""  # the wrapped search's own state
    limits: RunLimits | None = None
    asked: int = 0  # rows that were handed out, or needed no step
    retried: bool = False  # the rows that got no grade have been handed out again
    out: set[int] = field(default_factory=set)
    scores: dict[int, tuple[float, str]] = field(default_factory=dict)  # with feedback, by row
    failure: str = ""  # the last one


class LabelGrading(SearchWrapper):
    """Grades the `labelled` answers, and then lets `search` run, if there is one.

    If they show that the judge favours long answers, the search is told rewards with that taken
    off. The `sealed` rows are answers to sealed tasks, so they have no part in that.
    """

    _operator = GRADE

    def __init__(
        self,
        labelled: Mapping[int, LabelledAnswer],
        search: Search | None = None,
        sealed: Collection[int] = (),
    ) -> None:
        self._labelled, self._rows, self._sealed = labelled, [*labelled], sealed
        self._search, self._state = search, _GradingState()

    async def grade(self, step: Step, context: OperatorContext) -> StepOutcome:
        """Grade one answer. The outcome is no rollout, since it costs less than those will."""
        each = self._labelled[step.note["row"]]
        score = await context.score(each.task, each.answer)
        return StepOutcome(notes={"reward": str(score.reward), "feedback": score.feedback})

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        state = self._state
        if progress.limits != state.limits:  # new limits may pay for the rows that were left
            state.limits, state.asked = progress.limits, 0
        if state.asked == len(self._rows) and not (state.out or state.retried):
            state.asked, state.retried = 0, True
        while state.asked < len(self._rows) and progress.left != 0:
            row, state.asked = self._rows[state.asked], state.asked + 1
            if row not in state.scores and row not in state.out:
                state.out.add(row)
                return Step(GRADE, self.best(), note={"row": row})
        if state.out:
            return Wait()
        if self._search:
            return self._search.ask(progress)
        is_cut = len(state.scores) < len(self._rows) and progress.left == 0
        return SearchDone("budget" if is_cut else "finished")

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        if self._search and step.operator != GRADE:
            return self._search.tell(step, self._discount(step, outcome))
        state, row = self._state, step.note["row"]
        state.out.discard(row)
        if outcome.rejection:
            state.failure = outcome.detail
        else:
            feedback = one_line(outcome.notes["feedback"], 300)
            state.scores[row] = float(outcome.notes["reward"]), feedback
            vars(self).pop("_penalty", None)
        return []

    @cached_property
    def _penalty(self) -> tuple[float, float]:
        """What each doubling of length costs in the search, and the length from which it does."""
        graded = self.graded(self._sealed)
        if not graded or (bias := JudgeModel(graded).length_bias).low <= 0:
            return 0.0, 0.0
        # The upper end, since the search would find and exploit any bias that was left.
        return bias.high, sorted(each.length for each in graded)[len(graded) // 4]

    def _discount(self, step: Step, outcome: StepOutcome) -> StepOutcome:
        rate, free = self._penalty
        if not rate or step.operator == MUST_PASS:  # a case passes by the reward as it was given
            return outcome

        def discount(rollout: Rollout) -> Rollout:
            penalty = min(rollout.reward, rate * (log_length(rollout.output) - free))
            if penalty <= 0 or not (score := rollout.score):
                return rollout
            said = f"{score.feedback} Less {penalty:.2f} for its length, which the judge overrates."
            score = replace(score, reward=score.reward - penalty, feedback=said.strip())
            return replace(rollout, score=score)

        return replace(outcome, rollouts=(*map(discount, outcome.rollouts),))

    def best(self) -> Artifact:
        return self._search.best() if self._search else _NOTHING

    def state(self) -> str:
        return dumps(replace(self._state, search=self._search.state() if self._search else ""))

    def restore(self, state: str) -> None:
        self._state = loads(_GradingState, state)
        vars(self).pop("_penalty", None)
        if self._search:
            self._search.restore(self._state.search)

    def recover(self, past: Sequence[PastStep]) -> None:
        others = []
        for each in past:
            if each.step.operator != GRADE:
                outcome = each.outcome and self._discount(each.step, each.outcome)
                others.append(replace(each, outcome=outcome))
            elif each.outcome:
                self.tell(each.step, each.outcome)
            else:
                self._state.out.add(each.step.note["row"])
        if self._search:
            self._search.recover(others)

    def graded(self, without: Collection[int] = ()) -> list[GradedAnswer]:
        scores = self._state.scores
        return [
            GradedAnswer(scores[row][0], each.label, log_length(each.answer))
            for row, each in self._labelled.items()
            if row in scores and row not in without
        ]

    def audit(self) -> JudgeAudit | None:
        scores = self._state.scores
        compared = (
            Disagreement(row, each.task.prompt, each.answer, each.label, *scores[row])
            for row, each in self._labelled.items()
            if row in scores
        )
        return measure_agreement(self.graded(), compared) if scores else None

    def notes(self) -> Iterator[str]:
        if missing := len(self._rows) - len(self._state.scores):
            cause = one_line(self._state.failure, 300).rstrip(".") or "the budget ended"
            answers = format_count(missing, "labelled answer")
            yield f"The figures leave out {answers} that the judge did not grade: {cause}."
        if self._search and (rate := self._penalty[0]):
            yield (
                f"The judge favours long answers, so the search took {rate:.2f} off a reward for "
                f"each doubling of length from about {2 ** self._penalty[1]:,.0f} characters."
            )


class AuditEval(FinalEval):
    """Ends an audit, which has no sealed task and no result to measure."""

    def __init__(self, grading: LabelGrading) -> None:
        super().__init__(grading, FinalEvalState(), 0)
        self._grading = grading

    def findings(self, failed_calls: int = 0) -> dict[str, Any]:
        if not self._grading.graded():
            raise RunStopped(" ".join(["The judge graded no answer.", *self._grading.notes()]))
        unmeasured = dict.fromkeys(("baseline_reward", "final_reward", "gain_interval"))
        return unmeasured | {"verdict": "unchanged", "sealed_tasks": 0, "files": {}, "notes": []}

    def _has_open_steps(self) -> bool:
        return False

    def _begin(self, progress: RunProgress) -> None:
        pass

    def _next_step(self, progress: RunProgress) -> None:
        return None

    def _record(self, step: Step, outcome: StepOutcome) -> None:
        pass
