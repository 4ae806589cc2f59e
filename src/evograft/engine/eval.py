"""An eval: runs every variant on every task, and computes its scores from the journal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from evograft.core.artifact import Artifact
from evograft.core.serialization import dumps, loads
from evograft.core.stats import GainEstimate
from evograft.core.steps import PastStep, RunProgress, SearchDone, Step, StepOutcome, Wait
from evograft.core.task import Rollout
from evograft.core.text import format_count, one_line, truncate
from evograft.engine.balance import (
    PairedScores,
    compare_rewards,
    estimate_score,
    has_weights,
    score_slices,
)
from evograft.engine.budget import BUDGET_ERRORS
from evograft.engine.final_eval import (
    SEALED,
    FinalEval,
    NoSearch,
    RolloutQueue,
)
from evograft.engine.result_parts import ChangedRow, EvalScore
from evograft.engine.split import TaskSplit
from evograft.storage.calls import BILLED
from evograft.storage.journal import Journal

ROWS_FILE = "rows.jsonl"
CHANGED_CHARS = 2_000  # of each text of a changed row; `ROWS_FILE` has more
_ROUNDING = 1e-9

# A judge's requests are in the same step as the answer, but begin after `run` has returned.
_SPEND = f"""SELECT json_extract(steps.step, '$.note.variant'),
        iif(count(tokens) = count(*), sum(tokens), NULL),
        iif(count(cost) = count(*), sum(cost), NULL)
    FROM steps JOIN calls request ON request.step = steps.id
    WHERE request.status IN {BILLED} AND json_extract(outcome, '$.rollouts[0].status') != 'lost'
        AND EXISTS (SELECT 1 FROM calls run WHERE run.step = steps.id AND run.name = 'run'
            AND request.ended <= run.ended)
    GROUP BY 1"""


@dataclass
class _EvalState(RolloutQueue):
    """A rollout's place is `position in the order * variants + variant`."""

    answered: set[int] = field(default_factory=set)
    total: float = 0.0  # of their rewards
    is_capped: bool = False  # the budget has refused a rollout


class EvalSearch(FinalEval):
    """Runs the `starts`, one for each variant, on the tasks in `order`.

    All the variants get a task in turn, so that a cap leaves them with the same ones. It finds
    nothing itself: the answers are in the journal, where `EvalScorer` reads them.
    """

    _state: _EvalState

    def __init__(self, starts: Sequence[Artifact], result: Artifact, order: Sequence[int]) -> None:
        super().__init__(NoSearch(result), _EvalState(), 0)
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

    def _has_open_steps(self) -> bool:
        return bool(self._state.out)

    def _begin(self, progress: RunProgress) -> None:
        self._state.restart()
        self._state.is_capped = False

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
        state = self._state
        while state.asked in state.answered:
            state.asked += 1
        return state.next_place(state.asked < len(self._order) * len(self._starts))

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


class Variant(NamedTuple):
    """One start with one model. `baseline` is the index of the variant that it is compared with."""

    name: str
    start: str
    model: str | None
    baseline: int | None
    is_checked: bool  # against `fail_under`


@dataclass
class _Answers:
    """One variant's rollouts, by the index of the task. `lost` leaves out the budget's refusals."""

    scored: dict[int, Rollout] = field(default_factory=dict)
    lost: dict[int, Rollout] = field(default_factory=dict)

    def rewards(self) -> dict[int, float]:
        return {row: self.scored[row].reward for row in sorted(self.scored)}


@dataclass(frozen=True)
class EvalScorer:
    """Gives the fields of an eval's `Result`. Those of any result describe the variant `main`."""

    variants: Sequence[Variant]
    main: int
    split: TaskSplit
    fail_under: float | None

    def __call__(self, _: Mapping[str, Any], journal: Journal) -> dict[str, Any]:
        answers = self._read_answers(journal)
        spend = {variant: used for variant, *used in journal.query(_SPEND)}
        scores, changed = [], list[ChangedRow]()
        for number, variant in enumerate(self.variants):
            score = self._score(variant, answers[number], *spend.get(number, (None, None)))
            if variant.baseline is not None:
                pair = answers[variant.baseline], answers[number]
                changed += (own := [*self._find_changes(number, *pair)])
                score = self._with_gain(score, *pair, own)
            scores.append(score)
        main, before, after = scores[self.main], answers[0], answers[self.main]
        paired = _pair(before, after)
        found = self._compare(paired) if paired else None
        checks = [each.passed for each in scores if each.passed is not None]
        return {
            "baseline_reward": found and found.baseline,
            "final_reward": found and found.final,
            "gain_interval": main.gain_interval,
            "verdict": main.verdict or ("unclear" if self.main else "unchanged"),
            "sealed_tasks": len(paired),
            "weighted": has_weights(self.split.sealed),
            "slices": main.slices,
            "label_scores": main.label_scores,
            "scores": scores,
            "changed_rows": changed,
            "fail_under": self.fail_under,
            "passed": all(checks) if checks else None,
            "files": {ROWS_FILE: "".join(self._format_rows(answers))},
            "notes": [*self._notes(scores, answers)],
        }

    def _read_answers(self, journal: Journal) -> list[_Answers]:
        answers = [_Answers() for _ in self.variants]
        sql = "SELECT json_extract(step, '$.note.variant'), outcome FROM steps ORDER BY id"
        with journal.parsing("a rollout"):
            for variant, outcome in journal.query(sql):
                (rollout,), own = loads(StepOutcome, outcome).rollouts, answers[variant]
                if rollout.status != "lost":
                    own.scored[rollout.task] = rollout
                    own.lost.pop(rollout.task, None)
                elif rollout.error not in BUDGET_ERRORS:
                    own.lost[rollout.task] = rollout
        return answers

    def _estimate(self, rewards: Mapping[int, float]) -> tuple[float, float, float]:
        return estimate_score(self.split.sealed, self.split.groups, self.split.labels, rewards)

    def _compare(self, rewards: Mapping[int, tuple[float, float]]) -> PairedScores:
        return compare_rewards(self.split.sealed, self.split.groups, self.split.labels, rewards)

    def _score(
        self, variant: Variant, answers: _Answers, tokens: int | None, cost: float | None
    ) -> EvalScore:
        """A cap leaves out rows at random, but a lost row may be a hard one: allow any reward."""
        tasks, rewards, passed = self.split.sealed, answers.rewards(), None
        if variant.is_checked and self.fail_under is not None:
            least = self._estimate(dict.fromkeys(range(len(tasks)), 0.0) | rewards)[0]
            passed = bool(rewards) and least >= self.fail_under - _ROUNDING
        counts = len(rewards), len(tasks) - len(rewards)
        found = EvalScore(
            *variant[:3], *counts, tokens, cost, baseline=variant.baseline, passed=passed
        )
        if not rewards:
            return found
        score = self._estimate(rewards)[0]
        low = self._estimate(rewards | dict.fromkeys(answers.lost, 0.0))[1]
        high = self._estimate(rewards | dict.fromkeys(answers.lost, 1.0))[2]
        alone = _pair(answers, answers)
        return replace(
            found,
            score=score,
            interval=(min(low, score), max(high, score)),
            slices=score_slices(tasks, self.split.groups, alone, is_compared=False),
            label_scores=tuple(replace(e, baseline=None) for e in self._compare(alone).labels),
        )

    def _with_gain(
        self, score: EvalScore, before: _Answers, after: _Answers, changed: Sequence[ChangedRow]
    ) -> EvalScore:
        """Compare the rows that both answered. The interval allows for those that one side lost."""
        if not (paired := _pair(before, after)):
            return score
        old, new, found = before.rewards(), after.rewards(), self._compare(paired)

        def gain_if_lost(then: float, now: float) -> GainEstimate:
            filled = {row: (old[row], now) for row in after.lost if row in old}
            filled |= {row: (then, new[row]) for row in before.lost if row in new}
            return self._compare(paired | filled).gain

        mean, low, high = found.gain
        gain = GainEstimate(
            mean, min(low, gain_if_lost(1, 0).low), max(high, gain_if_lost(0, 1).high)
        )
        fixed = sum(each.change == "fixed" for each in changed)
        return replace(
            score,
            gain=mean,
            gain_interval=gain[1:],
            verdict=gain.verdict,
            fixed=fixed,
            broken=len(changed) - fixed,
            slices=score_slices(self.split.sealed, self.split.groups, paired),
            label_scores=found.labels,
        )

    def _find_changes(
        self, variant: int, before: _Answers, after: _Answers
    ) -> Iterator[ChangedRow]:
        """Yield the rows whose reward changed, the largest changes first."""
        paired = _pair(before, after)
        for row in sorted(paired, key=lambda row: -abs(paired[row][1] - paired[row][0])):
            task, old, new = self.split.sealed[row], before.scored[row], after.scored[row]
            if abs(new.reward - old.reward) > _ROUNDING:
                texts = (
                    task.prompt,
                    task.gold_text,
                    old.output or old.error,
                    new.output or new.error,
                )
                prompt, gold, was, now = (truncate(text, CHANGED_CHARS) for text in texts)
                change: Any = "fixed" if new.reward > old.reward else "broken"
                yield ChangedRow(row + 1, change, variant, prompt, gold, was, now, *paired[row])

    def _format_rows(self, answers: Sequence[_Answers]) -> Iterator[str]:
        for row, task in enumerate(self.split.sealed):
            for number, (variant, own) in enumerate(zip(self.variants, answers, strict=True)):
                rollout = own.scored.get(row) or own.lost.get(row) or Rollout(row, "lost")
                line = {
                    "row": row + 1, "variant": number, "name": variant.name, "prompt": task.prompt,
                    "gold": task.gold_text, "output": rollout.output,
                    "reward": rollout.reward if row in own.scored else None,
                    "feedback": rollout.score.feedback if rollout.score else "",
                    "error": rollout.error or ("" if row in own.scored else "not run"),
                }  # fmt: skip
                yield dumps(line) + "\n"

    def _notes(self, scores: Sequence[EvalScore], answers: Sequence[_Answers]) -> Iterator[str]:
        total = format_count(len(self.split.sealed), "row")
        for score, own in zip(scores, answers, strict=True):
            if unrun := score.unanswered - len(own.lost):
                yield (
                    f"A cap left out {unrun:,} of the {total} for {score.name}, so its score is "
                    "that of a random sample. Raise the cap and resume."
                )
            if own.lost:
                yield (
                    f"{len(own.lost):,} of the {total} got no answer from {score.name}, and are "
                    "left out of its score. A resume asks again. "
                    f"The last cause: {one_line([*own.lost.values()][-1].error, 300)}"
                )
            if failed := sum(each.status == "failed" for each in own.scored.values()):
                yield f"{score.name} failed on {failed:,} of the {total}, and scores 0 there."


def _pair(before: _Answers, after: _Answers) -> dict[int, tuple[float, float]]:
    old, new = before.rewards(), after.rewards()
    return {row: (old[row], new[row]) for row in old if row in new}
