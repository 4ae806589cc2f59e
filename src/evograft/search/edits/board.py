"""What every policy of `EditSearch` can see: the live edits and the evidence about them."""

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

CROWDING = 6  # a task's weight is divided by this for each rollout that it already has out
LAST_SHARE, LAST_STEPS = 0.04, 10  # of the search, kept for trying the last edits


@dataclass
class Edit:
    """A proposal that is being tried or has been accepted."""

    id: int
    author: str
    summary: str
    patch: str
    why: str
    tasks: tuple[int, ...]  # what it was written for
    base: frozenset[int]  # the edits that were on in the version that it was written against
    needs: set[int]  # edits whose lines it changes, and what they need in turn
    rivals: set[int]  # edits that change the same lines; never on together with it
    fingerprint: str
    adds_only: bool
    removes_only: bool
    is_example: bool
    reply: int  # the first edit that came of the same reply
    lines: tuple[str, ...] = ()  # those that it adds, as they read
    before: float = 0.0  # the reward of the failure that it was written for
    accepted: bool = False
    ran: bool = False  # a rollout with it on has ended without an error
    crashed: bool = False  # one ended with an error, before any had run

    @property
    def takes_turns(self) -> bool:
        """Whether it competes for its lines, as a plain `propose` that rewrites always does."""
        return bool(self.rivals) or not (self.adds_only or self.author in (REFLECT, TIDY))

    @property
    def needs_screen(self) -> bool:
        """A reflector's edit is not screened, since it may be about any of its cases.

        A deletion teaches no answer. A strong model copies a worked example, and a weak one misses
        it on just the hard tasks that most need examples.
        """
        exempt = self.author == REFLECT or self.removes_only or self.is_example or self.accepted
        return bool(self.tasks) and not exempt


@dataclass(frozen=True)
class Trial:
    """One rollout of `task` with `edits` on.

    `chances` holds, for each edit that chance switched on or off, its probability of being on.
    `screens` names the edit that this trial tests on the task that it was written for.
    """

    task: int
    edits: frozenset[int]
    chances: Mapping[int, float] = field(default_factory=dict)
    screens: int | None = None


@dataclass(frozen=True)
class Ruling:
    """Accept an edit, or drop it for a named reason. To drop an accepted edit reverts it."""

    edit: int
    accept: bool
    reason: str = "no_gain"
    evidence: str = ""


@dataclass
class OperatorStats:
    """How one operator's proposals have fared."""

    proposed: int = 0  # edits, and replies that held none
    tried: int = 0  # of those, the edits that were worth a trial
    accepted: int = 0
    crashed: int = 0
    ran: bool = False  # one of its edits has
    parts: float | None = None  # the usual number of edits in a reply
    retested: int = 0  # failures that were run again with its reply's edits on
    raised: int = 0  # those of them that then scored higher
    price: float = 1.0  # of a reply, in rollouts


@dataclass
class Board:
    """Policies read this, and write only to `memory`, which holds JSON and survives a resume."""

    tasks: int
    weave: EditComposer
    effects: EditEffectModel
    edits: dict[int, Edit] = field(default_factory=dict)
    records: dict[str, OperatorStats] = field(default_factory=dict)
    attempts: dict[int, float] = field(default_factory=dict)  # edits tried in vain for each task
    busy: dict[int, int] = field(default_factory=dict)  # rollouts in flight on each task
    on_trial: dict[int, int] = field(
        default_factory=dict
    )  # those in which chance decides each edit
    lost: dict[int, int] = field(default_factory=dict)  # rollouts in a row that got no answer
    passed: set[int] = field(default_factory=set)  # with full reward, since the last failure
    recent: list[float] = field(default_factory=list)  # the rewards of the latest probes
    crashing: set[int] = field(default_factory=set)  # tasks that crash with no new edit on
    memory: dict[str, Any] = field(default_factory=dict)
    steps: int = 0  # started so far
    left: int | None = None  # steps that the search is likely to get still
    drafts: int = 0  # proposals under way
    misses: int = 0  # attempts in a row at a new edit whose task passed, or whose diff was unusable
    counts_rounds: bool = False
    budgeted: bool = False
    timed: bool = False
    promoted: bool = False  # `stable` is no longer the start
    may_propose: bool = True
    collecting: bool = False  # a batch of failures is short of probes
    reflecting: bool = False  # the next batch has to wait for a reply
    probes: int = 0  # started so far
    random: Random = field(init=False)
    check: ArtifactCheck = field(init=False)

    @property
    def head(self) -> frozenset[int]:
        return frozenset(edit.id for edit in self.edits.values() if edit.accepted)

    @property
    def dev(self) -> Artifact:
        return self.weave.compose(self.head)

    @property
    def pending(self) -> list[Edit]:
        return [edit for edit in self.edits.values() if not edit.accepted]

    @property
    def proposed(self) -> int:
        return sum(record.proposed for record in self.records.values())

    @property
    def total(self) -> int:
        """The steps of the whole search, as far as is known."""
        return self.steps + (self.left or 0)

    @property
    def spare(self) -> float:
        """Steps left before it is too late to test a new edit."""
        if self.left is None:
            return math.inf
        return self.left - max(LAST_SHARE * self.total, min(LAST_STEPS, self.total / 8))

    def count(self, step: Step, change: int) -> None:
        """Note that a rollout has started, with 1, or ended, with -1."""
        coins = [edit for edit, _ in step.note.get("chances", ())]
        for counts, keys in ((self.busy, step.tasks), (self.on_trial, coins)):
            for key in keys:
                if number := counts.pop(key, 0) + change:
                    counts[key] = number

    def ended(self, step: Step, rollout: Rollout) -> None:
        self.count(step, -1)
        task = rollout.task
        lost = self.lost.pop(task, 0)
        if rollout.status == "lost":
            self.lost[task] = lost + 1

    def make_way(self, weights: dict[int, float]) -> None:
        """Weigh down the tasks that are in use or getting no answer, lest one take every slot."""
        for counts in (self.busy, self.lost):
            for task in counts.keys() & weights.keys():
                weights[task] /= CROWDING ** min(counts[task], 20)

    def learn(self, step: Step, rollout: Rollout) -> bool:
        """Take in a rollout. Returns whether it crashed, perhaps for an edit that has never run."""
        on = frozenset(step.note["on"])
        crashed = self._note_crash(on, rollout)
        if rollout.status != "lost" and not crashed:
            chances = dict(step.note.get("chances", ()))
            self.effects.observe(rollout.task, on, chances, rollout.reward)
        return crashed

    def _note_crash(self, on: Set[int], rollout: Rollout) -> bool:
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

    def together(self, wanted: Iterable[int]) -> tuple[frozenset[int], Artifact]:
        """As many of these edits as can be on at once, earlier ones first, and their artifact."""
        order = [self.edits[number] for number in wanted if number in self.edits]
        on: set[int] = set()
        for edit in order:
            if self.fits(edit, on):
                on.add(edit.id)
        if (artifact := self.allowed(on)) is not None:
            return frozenset(on), artifact
        on = set()
        for edit in order:
            if self.fits(edit, on) and self.allowed(on | {edit.id}) is not None:
                on.add(edit.id)
        return frozenset(on), self.weave.compose(on)

    def step_for(self, trial: Trial) -> Step:
        screened = self.edits.get(trial.screens or 0)
        first = [*sorted(screened.needs), screened.id] if screened else []
        on, artifact = self.together([*first, *sorted(trial.edits)])
        chances = [*map(list, trial.chances.items())]
        note = {"role": "trial", "on": sorted(on), "chances": chances, "screens": trial.screens}
        return Step(MEASURE, artifact, (trial.task,), note=note)

    @staticmethod
    def fits(edit: Edit, on: Set[int]) -> bool:
        return edit.needs <= on and edit.rivals.isdisjoint(on)

    def allowed(self, on: Set[int]) -> Artifact | None:
        """The artifact with these edits on, unless together they break the frozen layer."""
        artifact = self.weave.compose(on)
        return artifact if self.permits(artifact) else None

    def permits(self, artifact: Artifact) -> bool:
        try:
            self.check(artifact)
        except Rejected:
            return False
        return True
