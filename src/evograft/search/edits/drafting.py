"""A proposal's way to the board: find a failure, have a diff written, and merge it in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import Rejected
from evograft.core.records import dumps, loads
from evograft.core.steps import FUSE, MEASURE, Decision, Outcome, Step
from evograft.core.task import Rollout
from evograft.search.edits.aggregator import Aggregator
from evograft.search.edits.board import Board, Edit
from evograft.search.edits.policies import Policies

OTHER_FAILURES = 3  # shown beside the main one, so that a reflector can see a pattern
UNANSWERABLE = 3  # rollouts lost in a row, after which a task cannot keep a run from ending
TASKS_PER_FAILURE_SHOWN = 8  # a task that was shown is no evidence, so most must stay unseen


@dataclass
class Drafts:
    queue: list[Step] = field(default_factory=list)
    failures: list[Rollout] = field(default_factory=list)
    probing: int = 0
    numbered: int = 0  # proposals and fusions


class Drafting:
    def __init__(
        self, drafts: Drafts, aggregator: Aggregator, policies: Policies, operators: Sequence[str]
    ) -> None:
        self._drafts, self._aggregator = drafts, aggregator
        self._policies, self._operators = policies, operators
        self._board: Board = aggregator.board

    def candidates(self) -> list[int]:
        return [task for task in self._board.effects.panel if task not in self._board.passed]

    def probe(self) -> Step | None:
        """Run a task that may fail, on the version that a proposal would be written against."""
        board = self._board
        if not (candidates := self.candidates()):
            return None
        task = self._policies.task_sampler.sample(board, candidates)
        board.drafts += 1
        self._drafts.probing += 1
        return self._on_base(task, role="probe")

    def _on_base(self, task: int, **note: object) -> Step:
        on, artifact = self._board.together(self._policies.selection.select(self._board))
        version = self._aggregator.version
        return Step(MEASURE, artifact, (task,), note={**note, "on": sorted(on), "dev": version})

    def probed(self, step: Step, rollout: Rollout) -> None:
        board, drafts = self._board, self._drafts
        drafts.probing -= 1
        if rollout.status == "lost" or not board.failing(rollout):
            if rollout.status != "lost" or board.lost[rollout.task] >= UNANSWERABLE:
                board.passed.add(rollout.task)
            board.misses += 1
            board.drafts -= 1
            return
        board.passed.clear()
        others = [failure for failure in drafts.failures if failure.task != rollout.task]
        drafts.failures = [rollout, *others][: OTHER_FAILURES + 1]
        shown = drafts.failures[: max(1, board.tasks // TASKS_PER_FAILURE_SHOWN)]
        operator = self._policies.proposal.choose(board, self._operators)
        record = board.records[operator]
        record.proposed, record.writing = record.proposed + 1, record.writing + 1
        board.attempts[rollout.task] = board.attempts.get(rollout.task, 0) + 1
        inputs = {"rejected": self._aggregator.rejections}
        self._enqueue(replace(step, operator=operator, evidence=tuple(shown), inputs=inputs))

    def _enqueue(self, step: Step) -> None:
        self._drafts.numbered += 1
        note = {**step.note, "role": "propose", "edit": self._drafts.numbered}
        self._drafts.queue.append(replace(step, note=note))

    def proposed(self, step: Step, outcome: Outcome) -> list[Decision]:
        self._board.drafts -= 1
        if step.operator != FUSE:
            self._board.records[step.operator].writing -= 1
        if outcome.diff is None:
            return self._refuse(step, Rejected(outcome.rejection or "no_proposal", outcome.detail))
        lag = self._aggregator.version - step.note["dev"]
        fate = self._policies.staleness.judge(lag) if lag else "use"
        if fate == "drop":
            return self._refuse(step, Rejected("stale", f"dev has moved {lag} times since"))
        if fate == "use":
            return self._admit(step, outcome.diff)
        held = {"step": dumps(replace(step, evidence=())), "diff": dumps(outcome.diff)}
        self._drafts.queue.append(self._on_base(step.tasks[0], role="verify", **held))
        self._board.drafts += 1
        number, author = step.note["edit"], step.operator
        return [Decision("proposed", "undecided", edit=number, author=author)]

    def verified(self, step: Step, rollout: Rollout) -> list[Decision]:
        self._board.drafts -= 1
        held = loads(Step, step.note["step"])
        if rollout.status == "ok" and not self._board.failing(rollout):
            return self._refuse(held, Rejected("stale", "its task now passes without it"))
        return self._admit(held, loads(Diff, step.note["diff"]))

    def _admit(self, step: Step, diff: Diff) -> list[Decision]:
        diff = replace(diff, author=step.operator, tasks=diff.tasks or step.tasks)
        try:
            edit = self._aggregator.admit(
                step.note["edit"], step.artifact, {*step.note["on"]}, diff
            )
        except Rejected as rejection:
            return self._refuse(step, rejection)
        self._board.misses = 0
        entry = Decision(
            "proposed", "undecided", edit.summary, edit.why, edit.id, edit.author, patch=edit.patch
        )
        return [entry, *self._settle_overlap(edit, may_fuse=step.operator != FUSE)]

    def _settle_overlap(self, edit: Edit, may_fuse: bool) -> list[Decision]:
        board = self._board
        if not edit.rivals:
            return []
        rival = min((board.edits[n] for n in edit.rivals), key=lambda e: (not e.accepted, e.id))
        fate = self._policies.conflict.resolve(board, edit, rival)
        overlap = f"It changes the same lines as edit {rival.id}."
        if fate == "fuse" and may_fuse and self._policies.fusion:
            self._fuse(edit, rival)
            return self._aggregator.drop(edit, "fused", overlap)
        if fate == "drop" or rival.accepted:
            return self._aggregator.drop(
                edit, "conflict" if fate == "drop" else "outraced", overlap
            )
        return []

    def _fuse(self, edit: Edit, rival: Edit) -> None:
        """The fused text is written as a change to the rival's, and has to earn its place too."""
        board = self._board
        common = edit.needs | rival.needs
        on = sorted(common | {rival.id})

        def version(edits: set[int]) -> Artifact:
            return board.weave.compose(edits)

        inputs = {"base": dict(version(common)), "theirs": dict(version(common | {edit.id}))}
        note = {"on": on, "dev": self._aggregator.version}
        board.drafts += 1
        self._enqueue(Step(FUSE, version({*on}), edit.tasks, inputs=inputs, note=note))

    def _refuse(self, step: Step, rejection: Rejected) -> list[Decision]:
        self._board.misses += 1
        if rejection.detail and rejection.reason not in ("failed", "lost", "no_change"):
            self._aggregator.remember(rejection.detail)
        number, author = step.note["edit"], step.operator
        return [Decision("rejected", rejection.reason, rejection.detail, "", number, author)]
