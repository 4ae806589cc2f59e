"""The state that the policies of `EditSearch` see: the live edits and the evidence about them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from random import Random
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.errors import Rejected
from evograft.core.merge import EditComposer
from evograft.core.protocols import ArtifactCheck
from evograft.core.steps import MEASURE, REFLECT, TIDY, Step
from evograft.core.task import Rollout
from evograft.search.edits.effects import EditEffectModel

BUSY_TASK_DIVISOR = 6  # divides a task's sampling weight, once for each rollout in flight or lost
RESERVE_SHARE, RESERVE_STEPS = 0.04, 10  # the end of the search, kept for trying the last edits


@dataclass
class Edit:
    """One part of a proposal, which is being tried or has been accepted.

    `author` names the operator that wrote it, `summary` and `patch` say what it changes, and
    `tasks` are the indices of the tasks that it was written for.
    """

    id: int
    author: str
    summary: str
    patch: str
    why: str
    tasks: tuple[int, ...]
    base: frozenset[int]  # the edits that were on in the version that it was written against
    needs: set[int]  # the edits whose lines it changes, and those that they need
    rivals: set[int]  # conflicting edits: they change the same lines, so are never on with it
    fingerprint: str
    adds_only: bool
    removes_only: bool
    is_example: bool
    reply: int  # the id of the first edit of the same reply
    lines: tuple[str, ...] = ()  # the lines that it adds, normalised
    before: float = 0.0  # the reward of the failure that it was written for
    accepted: bool = False
    ran: bool = False  # a rollout with it on has ended without an error
    crashed: bool = False  # a rollout with it on has ended with an error, and none without

    @property
    def is_exclusive(self) -> bool:
        """Whether it competes for its lines, as a rewrite from a plain `propose` always does."""
        return bool(self.rivals) or not (self.adds_only or self.author in (REFLECT, TIDY))

    @property
    def needs_screen(self) -> bool:
        """Whether it must raise the reward of its source task before it gets trials.

        A reflector's edit may be about any task of its minibatch, and a deletion teaches no answer.
        A strong model copies a worked example, and a weak one fails with it on the hard tasks that
        most need examples. So those three are not screened.
        """
        exempt = self.author == REFLECT or self.removes_only or self.is_example or self.accepted
        return bool(self.tasks) and not exempt

    def is_compatible(self, on: Set[int]) -> bool:
        return self.needs <= on and self.rivals.isdisjoint(on)


@dataclass(frozen=True)
class Trial:
    """Asks for one rollout of the task with index `task`, with the edits whose ids are in `edits`.

    `chances` holds the inclusion probability of each edit that was switched on or off at random.
    `screens` is the id of an edit that this trial tests on the task that it was written for.

        Trial(0, board.head | {edit.id})
    """

    task: int
    edits: frozenset[int]
    chances: Mapping[int, float] = field(default_factory=dict)
    screens: int | None = None


@dataclass(frozen=True)
class Ruling:
    """A decision to accept or drop the edit whose id is `edit`. A drop reverts an accepted edit.

    `reason` labels a drop in `Result.outcomes()`, and `evidence` goes into the history.

        Ruling(edit.id, False, "wordy", "It adds 900 characters.")
    """

    edit: int
    accept: bool
    reason: str = "no_gain"
    evidence: str = ""


@dataclass
class OperatorStats:
    """Counts what became of one operator's proposals."""

    proposed: int = 0  # edits, and replies that held none
    tried: int = 0  # those of the edits that were admitted to trials
    accepted: int = 0
    crashed: int = 0
    ran: bool = False  # one of its edits has run without an error
    parts: float | None = None  # a moving average of the number of edits in a reply
    retested: int = 0  # failures that were run again with its reply's edits on
    raised: int = 0  # those of them that then scored higher
    price: float = 1.0  # the cost of a reply, in rollouts


@dataclass
class Board:
    """The state of the search, which is passed to every policy.

    `edits` holds the live edits by id, and `effects.edits` their estimated effects. A policy draws
    from `random`, and writes only to `memory`, which holds JSON and is saved with the run.

        best = max(board.pending, key=lambda edit: board.effects.edits[edit.id].value)
    """

    tasks: int
    weave: EditComposer  # builds the artifact for any subset of the edits
    effects: EditEffectModel
    edits: dict[int, Edit] = field(default_factory=dict)
    records: dict[str, OperatorStats] = field(default_factory=dict)
    attempts: dict[int, float] = field(default_factory=dict)  # by task: edits that did not help
    busy: dict[int, int] = field(default_factory=dict)  # by task: rollouts in flight
    on_trial: dict[int, int] = field(default_factory=dict)  # by edit: randomised trials in flight
    lost: dict[int, int] = field(default_factory=dict)  # by task: rollouts in a row with no answer
    passed: set[int] = field(default_factory=set)  # tasks with full reward since the last failure
    recent: list[float] = field(default_factory=list)  # the latest minibatch rollouts' rewards
    crashing: set[int] = field(default_factory=set)  # tasks that crash with no new edit on
    memory: dict[str, Any] = field(default_factory=dict)
    steps: int = 0  # started so far
    left: int | None = None  # the estimated number of steps that remain
    drafts: int = 0  # proposals in progress, from the start of the minibatch to the reply
    misses: int = 0  # attempts in a row at a new edit whose task passed, or whose diff was unusable
    counts_rounds: bool = False
    budgeted: bool = False
    timed: bool = False
    promoted: bool = False  # `stable` is no longer the start
    may_propose: bool = True
    collecting: bool = False  # a minibatch needs more rollouts
    reflecting: bool = False  # the next minibatch has to wait for a reply
    probes: int = 0  # minibatch rollouts started so far
    random: Random = field(init=False)
    check: ArtifactCheck = field(init=False)

    @property
    def head(self) -> frozenset[int]:
        """The ids of the accepted edits."""
        return frozenset(edit.id for edit in self.edits.values() if edit.accepted)

    @property
    def dev(self) -> Artifact:
        """The start with the accepted edits applied."""
        return self.weave.compose(self.head)

    @property
    def pending(self) -> list[Edit]:
        """The edits that are neither accepted nor dropped yet."""
        return [edit for edit in self.edits.values() if not edit.accepted]

    @property
    def proposed(self) -> int:
        return sum(stats.proposed for stats in self.records.values())

    @property
    def total_steps(self) -> int:
        """The steps of the whole search, as far as is known."""
        return self.steps + (self.left or 0)

    @property
    def spare_steps(self) -> float:
        """The steps that remain before it is too late to test a new edit."""
        if self.left is None:
            return math.inf
        total = self.total_steps
        return self.left - max(RESERVE_SHARE * total, min(RESERVE_STEPS, total / 8))

    def count_in_flight(self, step: Step, change: int) -> None:
        """Record that a rollout has started, with 1, or ended, with -1."""
        randomised = [edit for edit, _ in step.note.get("chances", ())]
        for counts, keys in ((self.busy, step.tasks), (self.on_trial, randomised)):
            for key in keys:
                if number := counts.pop(key, 0) + change:
                    counts[key] = number

    def end_rollout(self, step: Step, rollout: Rollout) -> None:
        self.count_in_flight(step, -1)
        lost = self.lost.pop(rollout.task, 0)
        if rollout.status == "lost":
            self.lost[rollout.task] = lost + 1

    def downweight_busy(self, weights: dict[int, float]) -> dict[int, float]:
        """Lower the weights of tasks that are running or unanswered, so none takes every worker."""
        for counts in (self.busy, self.lost):
            for task in counts.keys() & weights.keys():
                weights[task] /= BUSY_TASK_DIVISOR ** min(counts[task], 20)
        return weights

    def observe(self, step: Step, rollout: Rollout) -> bool:
        """Pass a rollout to the effect model. Return whether a new edit may have crashed it."""
        on = frozenset(step.note["on"])
        crashed = self._attribute_crash(on, rollout)
        if rollout.status != "lost" and not crashed:
            chances = dict(step.note.get("chances", ()))
            self.effects.observe(rollout.task, on, chances, rollout.reward)
        return crashed

    def _attribute_crash(self, on: Set[int], rollout: Rollout) -> bool:
        new = [edit for edit in self.edits.values() if edit.id in on and not edit.ran]
        if rollout.status == "ok":
            self.crashing.discard(rollout.task)
            for edit in new:
                edit.ran, edit.crashed, self.records[edit.author].ran = True, False, True
        if rollout.status != "failed" or rollout.task in self.crashing:
            return False
        if not new:
            self.crashing.add(rollout.task)
        for edit in new:
            edit.crashed = True
        return bool(new)

    def dependants(self, edit: int) -> list[Edit]:
        return [other for other in self.edits.values() if edit in other.needs]

    def combine(self, wanted: Iterable[int]) -> tuple[frozenset[int], Artifact]:
        """Switch on as many of these edits as can go together, in order. Return ids and text."""
        order = [self.edits[number] for number in wanted if number in self.edits]
        on: set[int] = set()
        for edit in order:
            if edit.is_compatible(on):
                on.add(edit.id)
        if self.is_valid(artifact := self.weave.compose(on)):
            return frozenset(on), artifact
        on = set()
        for edit in order:
            if edit.is_compatible(on) and self.is_valid(self.weave.compose(on | {edit.id})):
                on.add(edit.id)
        return frozenset(on), self.weave.compose(on)

    def trial_step(self, trial: Trial) -> Step:
        screened = self.edits.get(trial.screens or 0)
        first = [*sorted(screened.needs), screened.id] if screened else []
        on, artifact = self.combine([*first, *sorted(trial.edits)])
        chances = [*map(list, trial.chances.items())]
        note = {"role": "trial", "on": sorted(on), "chances": chances, "screens": trial.screens}
        return Step(MEASURE, artifact, (trial.task,), note=note)

    def is_valid(self, artifact: Artifact) -> bool:
        """Whether an artifact meets the run's constraints, such as protected text and length."""
        try:
            self.check(artifact)
        except Rejected:
            return False
        return True
