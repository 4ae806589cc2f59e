"""Checks a judge against the user's labels, and corrects a run's judged scores by them.

The judge grades the labelled answers that a run or an audit is given. After a run, its sealed
answers can be drawn for the user to label. The fact `result` stays the judge's own. The fact
`corrected` has the fields that labels change, and is computed again whenever the result or the
labels change.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from evograft.core.artifact import Artifact, digest
from evograft.core.calibration import (
    Disagreement,
    GradedAnswer,
    JudgeAudit,
    JudgeModel,
    log_length,
    measure_agreement,
    prediction_powered_gain,
    regression_slope,
)
from evograft.core.errors import InputError, RunStopped
from evograft.core.parsing import split_reasoning
from evograft.core.protocols import OperatorContext, Search
from evograft.core.serialization import from_json_data
from evograft.core.stats import GainEstimate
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
from evograft.core.task import Rollout, Score, Task
from evograft.core.text import format_count, one_line
from evograft.dataloader.labels import LabelledAnswer, parse_label
from evograft.engine.balance import PairedScores, compare_rewards, interleave_labels
from evograft.engine.budget import BUDGET_ERRORS
from evograft.engine.final_eval import SEALED, FinalEval, FinalEvalState, NoSearch, SearchWrapper
from evograft.engine.must_pass import MUST_PASS
from evograft.engine.result import read_result
from evograft.engine.result_parts import Correction
from evograft.engine.split import TaskSplit
from evograft.executors.threads import call_locally
from evograft.storage.journal import Journal

GRADE = "grade"
"""The operator that gives a labelled answer to the run's reward."""

LONGER = 0.5  # doublings of the mean length, from which a result may be padded
WIDER = 1.3  # its lower margin is then about that of a 99% interval

Pair = tuple[float, float]
"""A value for the start's answer to a task, and for the result's."""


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
    _state: _GradingState

    def __init__(
        self,
        labelled: Mapping[int, LabelledAnswer],
        search: Search | None = None,
        sealed: Collection[int] = (),
    ) -> None:
        self._labelled, self._rows, self._sealed = labelled, [*labelled], sealed
        self._search, self._state = search or NoSearch(Artifact({})), _GradingState()
        self._is_audit = search is None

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
        if not self._is_audit:
            return self._search.ask(progress)
        is_cut = len(state.scores) < len(self._rows) and progress.left == 0
        return SearchDone("budget" if is_cut else "finished")

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        if step.operator != GRADE:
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

    def restore(self, state: str) -> None:
        super().restore(state)
        vars(self).pop("_penalty", None)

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
        if not self._is_audit and (rate := self._penalty[0]):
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


def correct_by_sample(
    judged: PairedScores,
    lengths: Sequence[Pair],
    scores: Mapping[int, Pair],
    labels: Mapping[int, Pair],
    compare: Callable[[Mapping[int, Pair]], PairedScores],
) -> PairedScores:
    """Correct `judged` by the `labels` of a random sample of the tasks that have `scores`.

    `compare` gives the means and the gain of any pairs, with their tasks' groups and weights.
    """
    alone = compare(labels)
    gain, baseline = alone.gain, alone.baseline
    if len(labels) < len(scores):
        gains = ([pairs[n][1] - pairs[n][0] for n in labels] for pairs in (scores, labels))
        weight = min(1.0, slope := regression_slope(*gains))
        residual = compare(
            {
                n: (a - weight * scores[n][0], b - weight * scores[n][1])
                for n, (a, b) in labels.items()
            }
        )
        gain = prediction_powered_gain(judged.gain, residual.gain, weight, slope)
        baseline = weight * judged.baseline + residual.baseline
        baseline = min(max(baseline, 0, -gain.mean), 1, 1 - gain.mean)  # so both lie from 0 to 1
    if alone.gain.mean <= 0:  # the labels themselves contradict a gain
        gain = gain._replace(low=min(gain.low, alone.gain.mean))
    # A search looks for what the judge overrates, so what may be padding needs more evidence.
    is_longer = sum(after - before for before, after in lengths) > LONGER * len(lengths)
    if is_longer and sum(scores[n][1] - labels[n][1] for n in labels) > 0:
        gain = gain._replace(low=max(-1.0, gain.mean - WIDER * (gain.mean - gain.low)))
    return PairedScores(baseline, baseline + gain.mean, gain)


def correct_by_calibration(
    judged: PairedScores, lengths: Sequence[Pair], graded: Sequence[GradedAnswer]
) -> PairedScores:
    """Correct `judged` by labelled answers that are no sample of the sealed ones.

    They say nothing of any other way to please the judge than length. So they can overturn the
    judge's verdict, but never give one that it did not.
    """
    if not graded or not lengths:
        return PairedScores(judged.baseline, judged.final, GainEstimate(judged.gain.mean, -1, 1))
    model = JudgeModel(graded)
    mean, low, high = model.correct_gain(judged.baseline, judged.gain, lengths)
    low = low if judged.gain.low > 0 else min(low, judged.gain.low)
    high = high if judged.gain.high < 0 else max(high, judged.gain.high)
    baseline = model.estimate_label(judged.baseline, sum(a for a, _ in lengths) / len(lengths))
    return PairedScores(baseline, baseline + mean, GainEstimate(mean, low, high))


@dataclass(frozen=True)
class SealedAnswer:
    """One answer to label. Nothing in its `id` tells which side gave it. `row` counts from 1."""

    id: str
    row: int
    task: Task
    text: str
    score: Score


def record_design(journal: Journal, split: TaskSplit) -> None:
    """Save how the sealed tasks count in a score, since an audit has only the run's folder."""
    if split.sealed and journal.fact("design") is None:
        design = {name: getattr(split, name) for name in ("groups", "labels", "unseen_weight")}
        journal.set_facts(design=design | {"weights": [task.weight for task in split.sealed]})


class SealedAnswers:
    """The answers of the start and the result to each sealed task, with the labels given so far.

    A side that failed a task has None for an answer, which scores 0 and needs no label.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal, where = journal, journal.path.parent
        if journal.fact("result") is None:
            raise InputError(f"{where} has no result yet, so no answers to label. Let it finish.")
        self._result = result = read_result(journal, corrected=False)
        if result.sandbox or not result.sealed_tasks or result.measure != "reward":
            raise InputError(f"{where} has no sealed answers with a reward, so none to label.")
        if result.scores and (len(result.scores) != 2 or result.artifact == result.start):
            raise InputError(
                f"{where} is an eval that labels cannot correct. They correct a gain, so it needs "
                "--against and one --model. To check its judge, label some of its rows.jsonl."
            )
        if result.artifact == result.start:
            raise InputError(f"The result in {where} is the start, so it has no gain to correct.")
        if (design := journal.fact("design")) is None:
            raise InputError(
                f"{where} does not say which of its sealed tasks are related. To add that, with no "
                "call, resume it once."
            )
        self._rows = journal.fact("split")["sealed"]
        weights = zip(self._rows, design["weights"], strict=True)
        self._tasks = [Task(**journal.task(row), weight=weight) for row, weight in weights]
        self._compare = partial(
            compare_rewards, self._tasks, design["groups"], design["labels"],
            unseen_weight=design["unseen_weight"],
        )  # fmt: skip
        self._created = journal.fact("created")
        before, after = self._read_side(result.start, 2), self._read_side(result.artifact, 1)
        seed = journal.fact("identity").get("seed")
        order = sorted(before.keys() & after.keys(), key=lambda n: digest([seed, n]))
        order = interleave_labels(self._tasks, order, design["labels"])
        self._pairs = {n: (before[n], after[n]) for n in order}
        self._by_id = {each.id: each for pair in self._pairs.values() for each in pair if each}
        self._labels = from_json_data(dict[str, GradedAnswer], journal.fact("labels") or {})

    def _read_side(self, side: Artifact, losses: int) -> dict[int, SealedAnswer | None]:
        """A side that lost a task this many times has failed it, as in the final evaluation."""
        outcomes = self._journal.outcomes(SEALED, side)
        rollouts = [each for outcome in outcomes for each in outcome.rollouts]
        lost = Counter(
            e.task for e in rollouts if e.status == "lost" and e.error not in BUDGET_ERRORS
        )
        failed = dict.fromkeys(task for task, count in lost.items() if count >= losses)
        return failed | {e.task: self._as_answer(e) for e in rollouts if e.status != "lost"}

    def _as_answer(self, rollout: Rollout) -> SealedAnswer | None:
        if rollout.score is None:
            return None
        n, text = rollout.task, split_reasoning(rollout.output)[0].strip()
        # It starts with a letter, or a spreadsheet might take it for a number.
        name = "x" + digest([self._created, self._result.artifact.id, n, text])[:12]
        return SealedAnswer(name, self._rows[n], self._tasks[n], text, rollout.score)

    @property
    def labelled(self) -> int:
        return len(self._by_id.keys() & self._labels.keys())

    def draw(self, count: int) -> list[SealedAnswer]:
        """Return up to `count` answers with no label: those of whole tasks, in a random order."""
        drawn: list[SealedAnswer] = []
        for pair in self._pairs.values():
            new = {each.id: each for each in pair if each and each.id not in self._labels}
            if len(drawn) + len(new) > count:
                break
            drawn += (new[name] for name in sorted(new))
        return drawn

    def add(self, labels: Mapping[str, float]) -> None:
        """Store labels by the ids of their answers. A later label replaces an earlier one."""
        if unknown := [name for name in labels if name not in self._by_id]:
            raise InputError(
                f"The id {unknown[0]!r:.40} is of no sealed answer of this result. The sheet is "
                "from another run, or from before this one was extended, or the id was changed. "
                "Draw a new sheet."
            )
        for name, label in labels.items():
            answer = self._by_id[name]
            self._labels[name] = GradedAnswer(answer.score.reward, label, log_length(answer.text))
        with self._journal.transaction():
            self._journal.set_facts(labels=self._labels, corrected=self.correct())

    async def ask(
        self, label: Callable[[Task, str], Any], total: int, tasks: Sequence[Task] = ()
    ) -> None:
        """Call `label` until `total` answers have one. `tasks` are the run's whole ones."""
        for each in self.draw(total - self.labelled):
            given = await call_locally(
                label, tasks[each.row - 1] if tasks else each.task, each.text
            )
            if (value := parse_label(given.reward if isinstance(given, Score) else given)) is None:
                raise InputError(
                    f"`labels` returned {given!r:.60}. It must return a number from 0 to 1, True "
                    "or False, or a word such as pass or fail. The labels so far are saved."
                )
            self.add({each.id: value})

    def correct(self) -> dict[str, Any] | None:
        """Return the fields of `Result` that the labels change."""
        result, labels = self._result, self._labels
        before, after, interval = result.baseline_reward, result.final_reward, result.gain_interval
        if before is None or after is None or interval is None:
            return None
        judged = PairedScores(before, after, GainEstimate(after - before, *interval))
        own = before, after, interval, result.verdict
        pairs = self._pairs.values()
        lengths = [(log_length(a.text), log_length(b.text)) for a, b in pairs if a and b]
        sample, skipped = self._find_sample()
        fields: dict[str, Any]
        if sample:
            scores = self._by_task(lambda answer: answer.score.reward, self._pairs)
            given = self._by_task(lambda answer: labels[answer.id].label, sample)
            found = correct_by_sample(judged, lengths, scores, given, self._compare)
            answers = [each for each in self._by_id.values() if each.id in labels]
            compared = (
                Disagreement(
                    e.row, e.task.prompt, e.text, labels[e.id].label, e.score.reward,
                    e.score.feedback[:300],
                )
                for e in answers
            )  # fmt: skip
            audit = measure_agreement([labels[each.id] for each in answers], compared)
            fields = {
                "audit": audit,
                "correction": Correction("sample", len(answers), *own, skipped),
            }
        else:  # the labels of an earlier result's answers still show how the judge errs
            earlier = from_json_data(list[GradedAnswer], self._journal.fact("graded") or ())
            graded = [*earlier, *labels.values()]
            found = correct_by_calibration(judged, lengths, graded)
            fields = {"correction": Correction("calibration", len(graded), *own)}
        verdict = found.gain.verdict
        if result.scores:  # an eval's. One side's own interval is of the judge's score
            first, second = (replace(each, interval=None) for each in result.scores)
            mean, low, high = found.gain
            second = replace(second, gain=mean, gain_interval=(low, high), score=found.final)
            first = replace(first, score=found.baseline)
            fields["scores"] = first, replace(second, verdict=found.gain.verdict)
        return fields | {
            "baseline_reward": found.baseline,
            "final_reward": found.final,
            "gain_interval": found.gain[1:],
            "verdict": result.saving.decide(verdict, found.gain.low) if result.saving else verdict,
        }

    def _find_sample(self) -> tuple[list[int], int]:
        """Return the labelled tasks, and the number that were drawn among them but left blank."""
        ids = [[each.id for each in pair if each] for pair in self._pairs.values()]
        last = max((at for at, own in enumerate(ids) if self._labels.keys() & own), default=-1)
        while 0 <= last < len(ids) - 1 and not ids[last + 1]:  # both sides failed the next task
            last += 1
        drawn = zip(self._pairs, ids[: last + 1], strict=False)
        sample = [task for task, own in drawn if self._labels.keys() >= {*own}]
        return sample, last + 1 - len(sample)

    def _by_task(
        self, value: Callable[[SealedAnswer], float], tasks: Iterable[int]
    ) -> dict[int, tuple[float, float]]:
        pairs = ((task, self._pairs[task]) for task in tasks)
        return {task: (value(a) if a else 0.0, value(b) if b else 0.0) for task, (a, b) in pairs}


def _has_gain_to_correct(journal: Journal) -> bool:
    result = journal.fact("result")
    is_measured = result["sealed_tasks"] and result.get("measure", "reward") == "reward"
    return bool(is_measured and result["verdict"] != "unchanged")


async def ask_for_labels(
    label: Callable[[Task, str], Any], total: int, journal: Journal, tasks: Sequence[Task]
) -> None:
    if _has_gain_to_correct(journal):
        await SealedAnswers(journal).ask(label, total, tasks)


def save_correction(journal: Journal, graded: Sequence[GradedAnswer] | None) -> None:
    """Correct the result that was just saved, if the run was given labels or has been since."""
    if graded is not None or journal.fact("labels"):
        journal.set_facts(graded=graded)
        corrected = SealedAnswers(journal).correct() if _has_gain_to_correct(journal) else None
        journal.set_facts(corrected=corrected)
