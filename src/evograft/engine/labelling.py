"""Draws a run's sealed answers for the user to label, and stores the result that the labels give.

The fact `result` stays the judge's own. The fact `corrected` has the fields that labels change, and
is worked out again whenever the result or the labels do.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from evograft.core.artifact import Artifact, digest
from evograft.core.calibration import Disagreement, GradedAnswer, log_length, measure_agreement
from evograft.core.errors import InputError
from evograft.core.parsing import split_reasoning
from evograft.core.serialization import from_json_data, loads
from evograft.core.stats import GainEstimate
from evograft.core.steps import StepOutcome
from evograft.core.task import Rollout, Score, Task
from evograft.dataloader.labels import parse_label
from evograft.engine.balance import PairedScores, compare_rewards, interleave_labels
from evograft.engine.correction import Correction, correct_by_calibration, correct_by_sample
from evograft.engine.final_eval import BUDGET_ERRORS, SEALED
from evograft.engine.result import read_result
from evograft.engine.split import TaskSplit
from evograft.executors.threads import call_locally
from evograft.storage.journal import Journal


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
        rows = self._journal.query(
            """SELECT outcome FROM steps WHERE artifact = ? AND outcome IS NOT NULL
            AND json_extract(step, '$.operator') = ? ORDER BY id""",
            side.id,
            SEALED,
        )
        rollouts = [each for (row,) in rows for each in loads(StepOutcome, row).rollouts]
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
