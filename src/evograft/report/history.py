"""Reads a run's rollouts, proposals and spend from its journal, for the report."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Generic, NamedTuple, TypeVar

from evograft.core.artifact import Artifact
from evograft.core.evaluation import Evaluation
from evograft.core.steps import EVALUATE, MEASURE, Decision
from evograft.core.task import Rollout, Task
from evograft.engine.final_eval import SEALED
from evograft.engine.inheritance import until_promoted
from evograft.engine.result import SavedRun
from evograft.search.archive import START
from evograft.storage.calls import BILLED
from evograft.storage.journal import HistoryEntry, Journal

T = TypeVar("T")
SHOWN_REJECTIONS = 160  # shared equally among the reasons
_REJECTION_REASONS = {
    "no_gain": "Measured, and did not help enough.",
    "failed_own_task": "Did not fix the task that it was written for.",
    "reverted": "Accepted, and taken out again on later evidence.",
    "broke_must_pass": "A must-pass case fails with it.",
    "needed": "Cuts something that a task needs.",
    "no_saving": "Does not lower the cost.",
    "outraced": "Another edit of the same lines proved itself first.",
    "conflict": "Changes the same lines as another edit.",
    "fused": "Gave way to a fusion with an edit of the same lines.",
    "orphaned": "Built on an edit that was dropped.",
    "stale": "Written against a version that had since changed.",
    "duplicate": "Had been tried already.",
    "no_change": "Changes nothing.",
    "unchanged": "Changes nothing.",
    "no_proposal": "Nothing was proposed.",
    "no_edit": "The reflector saw nothing to change.",
    "no_example": "There was no worked example to add.",
    "copied_answer": "Copies the answer to a task.",
    "private_data": "Quotes personal data or a secret from a task.",
    "placeholder_lost": "Removes a placeholder.",
    "broken_template": "Breaks the template's syntax.",
    "new_column": "Names a column that the start does not use.",
    "protected_text": "Changes protected text.",
    "frozen_text": "Changes frozen text.",
    "bad_path": "Names a file that may not be edited.",
    "too_long": "Passes the cap on size.",
    "no_room": "Breaks a limit when joined to the accepted edits.",
    "unreadable": "The reply could not be read as an edit.",
    "text_not_found": "The text to replace was not there.",
    "ambiguous": "The text to replace was there more than once.",
    "cut_off": "The reply was cut off.",
    "refused": "The model declined.",
    "failed": "Raised an error.",
    "crashed": "Crashed when it was run.",
    "cannot_edit": "Could no longer edit files.",
    "stopped": "The overseer stopped the agent that was writing it.",
    "timeout": "Ran out of time.",
    "no_score": "The evaluator gave it no score.",
    "flaky": "Failed when it was evaluated again.",
    "lost": "The call got no answer.",
    "budget": "Did not fit the budget.",
}

SHOWN_SEALED, SHOWN_FOR_AN_EDIT = 20, 2  # of each kind
MIN_EDIT_GAP = 0.25  # a smaller gap between an edit's two sides is mostly noise


class ScoredRollout(NamedTuple):
    """A rollout that got an answer. `on` holds the edits that it ran with, if recorded."""

    step: int
    sealed: bool
    artifact: str
    task: int
    reward: float
    on: frozenset[int] | None


class ProposalOrigin(NamedTuple):
    """The tasks that a proposal was written for, and the version of `dev` that it edited."""

    tasks: list[int]
    version: int


class StepSpan(NamedTuple):
    """The time from a step's first call to the end of its last, in seconds of the run."""

    operator: str
    started: float
    ended: float


class SpendCurve:
    """The cumulative spend at each step and call: in dollars if known, or else in calls."""

    def __init__(self, journal: Journal, in_dollars: bool) -> None:
        self.in_dollars, self._calls, self._spent = in_dollars, [0], [0.0]
        self._steps: dict[int, float] = {}
        sql = f"SELECT step, calls, iif(status IN {BILLED}, cost, 0) FROM calls ORDER BY id"
        for step, calls, cost in journal.query(sql):
            self._calls.append(self._calls[-1] + calls)
            self._spent.append(self._spent[-1] + ((cost or 0) if in_dollars else calls))
            self._steps[step] = self._spent[-1]
        self.total = self._spent[-1]

    def at_step(self, step: int) -> float:
        return self._steps.get(step, 0.0)

    def at_call(self, calls: int) -> float:
        return self._spent[min(bisect_left(self._calls, calls), len(self._spent) - 1)]


def read_rollouts(journal: Journal) -> list[ScoredRollout]:
    """Read each rollout's reward, without the texts that make a journal large."""
    rows = journal.query(
        """SELECT id, json_extract(step, '$.operator') AS operator, artifact,
            json_extract(outcome, '$.rollouts[0].task'),
            json_extract(outcome, '$.rollouts[0].score.reward'), json_extract(step, '$.note.on')
        FROM steps WHERE operator IN (?, ?)
            AND json_extract(outcome, '$.rollouts[0].status') != 'lost' ORDER BY id""",
        MEASURE,
        SEALED,
    )
    edits = {on: frozenset(json.loads(on)) for on in {row[-1] for row in rows} if on}
    return [
        ScoredRollout(step, operator == SEALED, artifact, task, reward or 0.0, edits.get(on))
        for step, operator, artifact, task, reward, on in rows
    ]


def read_origins(journal: Journal) -> dict[int, ProposalOrigin]:
    """Read each proposal's origin. The parts of one reply share that of its request."""
    rows = journal.query(
        """SELECT json_extract(step, '$.note.edit') AS edit, json_extract(step, '$.note.dev'),
            json_extract(outcome, '$.diff.tasks'), json_extract(step, '$.tasks')
        FROM steps WHERE edit IS NOT NULL ORDER BY id DESC"""
    )
    origins = {
        edit: ProposalOrigin(json.loads(named or "[]") or json.loads(given), version)
        for edit, version, named, given in rows
    }
    # A step holds only its first part's number. The others follow that part in the history.
    latest = None
    for decision in (entry.decision for entry in journal.history()):
        latest = origins.get(decision.edit, latest)
        if latest and decision.kind == "proposed":
            origins[decision.edit] = latest
    return origins


def read_spans(journal: Journal, run: SavedRun) -> list[StepSpan]:
    """Read when each step was busy. A call lost in a crash has no end, and is left out."""
    ((latest,),) = journal.query("SELECT max(ifnull(ended, started)) FROM calls")
    rows = journal.query(
        """SELECT json_extract(steps.step, '$.operator'), min(started), max(ifnull(ended, ?))
        FROM calls JOIN steps ON steps.id = calls.step
        WHERE ended IS NOT NULL OR (status = 'open' AND ?) GROUP BY calls.step""",
        latest,
        run.state == "running",
    )
    return [StepSpan(*row) for row in rows]


def read_first_evaluation(journal: Journal) -> Evaluation | None:
    """Read the first evaluation that worked, which names the objective before a result does."""
    for (number,) in journal.query(
        """SELECT id FROM steps WHERE json_extract(step, '$.operator') = ?
            AND json_type(outcome, '$.evaluation.failure') = 'null' ORDER BY id LIMIT 1""",
        EVALUATE,
    ):
        outcome = journal.step(number)[1]
        return outcome.evaluation if outcome else None
    return None


@dataclass
class ProposalSummary:
    """A proposal's latest outcome and evidence. `calls` were made before it was first judged."""

    number: int
    kind: str = ""
    outcome: str = ""
    summary: str = ""
    author: str = ""
    patch: str = ""
    evidence: str = ""
    effect: float | None = None
    score: float | None = None
    parent: int | None = None
    calls: int = 0
    confirmed: bool = False  # it is part of the result

    def update(self, decision: Decision, calls: int) -> None:
        if self.kind in ("", "proposed"):
            self.calls = calls
        self.kind, self.outcome, self.evidence = decision.kind, decision.reason, decision.evidence
        self.effect, self.score, self.parent = decision.effect, decision.score, decision.parent
        self.summary, self.author = self.summary or decision.summary, decision.author
        self.patch = decision.patch or self.patch


class RejectionGroup(NamedTuple):
    """The proposals that were rejected for one reason."""

    reason: str
    meaning: str
    total: int
    shown: list[ProposalSummary]


class ProposalHistory:
    """Summarizes each proposal of a run from the decisions about it."""

    def __init__(self, run: SavedRun) -> None:
        self._run, self._proposals = run, dict[int, ProposalSummary]()
        for entry in run.history:
            if (decision := entry.decision).kind not in ("promoted", "declined", "noted"):
                number = decision.edit or START
                proposal = self._proposals.setdefault(number, ProposalSummary(number))
                proposal.update(decision, entry.calls)

    def get(self, number: int | None) -> ProposalSummary | None:
        return self._proposals.get(number or START)

    def all(self) -> list[ProposalSummary]:
        return sorted(self._proposals.values(), key=lambda each: each.number)

    def total(self) -> int:
        return len(self._proposals.keys() - {START})

    def undecided(self) -> int:
        return sum(each.kind == "proposed" for each in self._proposals.values())

    def accepted(self) -> list[ProposalSummary]:
        """Return the edits in the result, then those only in `dev`, each ordered by effect."""
        history = self._history_to_promotion()
        moves = {d.edit: d.kind for d in history if d.edit and d.kind in ("committed", "reverted")}
        for number, kind in moves.items():
            self._proposals[number].confirmed = kind == "committed"
        found = [each for each in self.all() if each.confirmed or each.kind == "committed"]
        return sorted(found, key=lambda each: (not each.confirmed, -(each.effect or 0)))

    def versions(self) -> list[tuple[int, HistoryEntry]]:
        """Return each change of `dev` and each promotion decision, with the version of `dev`."""
        found, version = [], 0
        for entry in self._run.history:
            if (kind := entry.decision.kind) not in ("proposed", "rejected", "kept", "noted"):
                version += kind in ("committed", "reverted")
                found.append((version, entry))
        return found

    def lineage(self) -> list[ProposalSummary]:
        """Return the programs that led from the start to the result, or to the best so far."""
        run, line = self._run, []
        history = self._history_to_promotion() if run.result else [e.decision for e in run.history]
        number = next((d.edit for d in reversed(history) if d.kind == "committed"), None)
        while number:
            line.append(self._proposals[number])
            number = line[-1].parent
        return line[::-1]

    def rejected(self) -> list[RejectionGroup]:
        groups: dict[str, list[ProposalSummary]] = {}
        for each in self.all():
            if each.number != START and each.kind in ("rejected", "reverted"):
                groups.setdefault(each.outcome, []).append(each)
        share = SHOWN_REJECTIONS // max(1, len(groups))
        return [
            RejectionGroup(reason, _REJECTION_REASONS.get(reason, ""), len(group), group[:share])
            for reason, group in sorted(groups.items(), key=lambda item: -len(item[1]))
        ]

    def _history_to_promotion(self) -> Sequence[Decision]:
        """Return the history up to the promotion that made the result."""
        return until_promoted(self._run.result.history if self._run.result else ())


class RolloutSummary(NamedTuple):
    """The mean reward of one side's rollouts on a task, and a typical one of them."""

    mean: float
    runs: int
    example: Rollout


class TaskChange(NamedTuple):
    """How one task scored before and after a change."""

    row: int | None
    task: Task | None
    before: RolloutSummary
    after: RolloutSummary
    own: bool  # the edit was written for this task

    @property
    def flipped(self) -> bool:
        """Whether one side has full reward, and the other fails more often than it passes."""
        low, high = sorted([self.before.mean, self.after.mean])
        return high == 1 and low < 0.5


class Excerpt(NamedTuple, Generic[T]):
    """The first items of a list that is too long to show, and its full length."""

    total: int
    shown: list[T]


class TaskComparison(NamedTuple):
    """The tasks that a change fixed, broke and left failing."""

    fixed: Excerpt[TaskChange]
    broke: Excerpt[TaskChange]
    failing: Excerpt[TaskChange]  # the same on both sides, and below full reward
    tasks: int

    @property
    def level(self) -> int:
        return self.tasks - self.fixed.total - self.broke.total


@dataclass
class _PairedRollouts:
    """One task's rollouts. The two lists of a stratum differ only in what is being compared."""

    strata: list[tuple[list[ScoredRollout], list[ScoredRollout]]] = field(default_factory=list)

    def mean(self, side: int) -> float:
        return fmean(fmean(each.reward for each in pair[side]) for pair in self.strata)

    def runs(self, side: int) -> list[ScoredRollout]:
        return [each for pair in self.strata for each in pair[side]]

    def gap(self) -> float:
        return self.mean(1) - self.mean(0)

    def weight(self) -> float:
        return abs(self.gap()) * min(len(self.runs(0)), len(self.runs(1)))


class TaskComparer:
    """Finds the tasks that the result, or one edit, fixed and broke."""

    def __init__(self, journal: Journal, rollouts: list[ScoredRollout]) -> None:
        self._journal, self._rollouts = journal, rollouts
        self._rows = journal.fact("split") or {}
        self.origins = read_origins(journal)

    def compare_sealed(self, start: Artifact, result: Artifact) -> TaskComparison:
        return self._compare(self._pair_rollouts(start, result, True), 0, SHOWN_SEALED, [])

    def compare_versions(self, run: SavedRun, shown: list[int]) -> dict[int, TaskComparison]:
        """Compare each commit with the one before, for a method that measures whole versions."""
        found, before = {}, run.start
        for move in (entry.decision for entry in run.history if entry.decision.kind == "committed"):
            after = move.artifact or before
            if move.edit in shown:
                matches = self._pair_rollouts(before, after, False)
                found[move.edit] = self._compare(matches, MIN_EDIT_GAP, SHOWN_FOR_AN_EDIT, [])
            before = after
        return found

    def _pair_rollouts(self, old: Artifact, new: Artifact, sealed: bool) -> list[_PairedRollouts]:
        before, after = (
            {a.task: a for a in self._rollouts if a.sealed == sealed and a.artifact == side.id}
            for side in (old, new)
        )
        return [
            _PairedRollouts([([before[n]], [after[n]])])
            for n in sorted(before.keys() & after.keys())
        ]

    def compare_edits(self, accepted: list[int], most: int) -> dict[int, TaskComparison]:
        """Compare the first `most` edits on rollouts in which no other accepted edit differed."""
        alike: dict[tuple[int, frozenset[int]], list[ScoredRollout]] = defaultdict(list)
        for each in self._rollouts:
            if each.on is not None:
                alike[each.task, each.on.intersection(accepted)].append(each)
        found = {}
        for edit in accepted[:most]:
            matches: dict[int, _PairedRollouts] = defaultdict(_PairedRollouts)
            for (task, on), with_it in alike.items():
                if edit in on and (without := alike.get((task, on - {edit}))):
                    matches[task].strata.append((without, with_it))
            own = self.origins[edit].tasks if edit in self.origins else []
            found[edit] = self._compare([*matches.values()], MIN_EDIT_GAP, SHOWN_FOR_AN_EDIT, own)
        return found

    def _compare(
        self, matches: list[_PairedRollouts], margin: float, shown: int, own: list[int]
    ) -> TaskComparison:
        def group(members: list[_PairedRollouts]) -> Excerpt[TaskChange]:
            return Excerpt(
                len(members), [self._describe_task(match, own) for match in members[:shown]]
            )

        ranked = sorted(matches, key=lambda each: (each.runs(0)[0].task in own, -each.weight()))
        return TaskComparison(
            group([match for match in ranked if match.gap() > margin]),
            group([match for match in ranked if match.gap() < -margin]),
            group([match for match in ranked if abs(match.gap()) <= margin and match.mean(1) < 1]),
            len(matches),
        )

    def _describe_task(self, match: _PairedRollouts, own: list[int]) -> TaskChange:
        rollout = match.runs(0)[0]
        rows = self._rows.get("sealed" if rollout.sealed else "unsealed")
        row = rows[rollout.task] if rows else None  # an older run did not record its split
        task = Task(**self._journal.task(row)) if row else None
        before, after = (self._summarize_side(match, side) for side in (0, 1))
        return TaskChange(row, task, before, after, rollout.task in own)

    def _summarize_side(self, match: _PairedRollouts, side: int) -> RolloutSummary:
        mean, runs = match.mean(side), match.runs(side)
        _, outcome = self._journal.step(min(runs, key=lambda run: abs(run.reward - mean)).step)
        assert outcome is not None
        return RolloutSummary(mean, len(runs), outcome.rollouts[0])
