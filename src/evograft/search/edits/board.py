"""What every policy of `EditSearch` can see: the live edits and the evidence about them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from random import Random
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.errors import Rejected
from evograft.core.protocols import Check
from evograft.core.steps import MEASURE, Step
from evograft.core.task import Rollout
from evograft.core.weave import Weave
from evograft.search.edits.effects import Effects

CROWDING = 6  # a task's weight is divided by this for each rollout that it already has out
OUT_PER_STRIDE = 64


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
    accepted: bool = False

    @property
    def needs_screen(self) -> bool:
        """A deletion teaches no answer. A strong model copies a worked example, and a weak one
        misses it on just the hard tasks that most need examples.
        """
        return not (self.removes_only or self.is_example)


@dataclass(frozen=True)
class Trial:
    """One rollout of `task` with `edits` on.

    `chances` holds, for each edit that a coin switched on or off, its probability of being on.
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
class Record:
    """How one operator's proposals have fared."""

    free: bool = False  # it makes no call
    proposed: int = 0
    writing: int = 0  # of those, how many are not back yet
    accepted: int = 0


@dataclass
class Board:
    """Policies read this, and write only to `memory`, which holds JSON and survives a resume."""

    tasks: int
    weave: Weave
    effects: Effects
    edits: dict[int, Edit] = field(default_factory=dict)
    records: dict[str, Record] = field(default_factory=dict)
    attempts: dict[int, int] = field(default_factory=dict)  # proposals made for each task
    busy: dict[int, int] = field(default_factory=dict)  # rollouts in flight on each task
    on_trial: dict[int, int] = field(default_factory=dict)  # those with a coin for each edit
    lost: dict[int, int] = field(default_factory=dict)  # rollouts in a row that got no answer
    passed: set[int] = field(default_factory=set)  # tasks probed since the last failure was found
    memory: dict[str, Any] = field(default_factory=dict)
    steps: int = 0  # started so far
    left: int | None = None  # steps that the search is likely to get still
    drafts: int = 0  # proposals under way
    misses: int = 0  # attempts in a row at a new edit whose task passed, or whose diff was unusable
    counts_rounds: bool = False
    budgeted: bool = False
    may_propose: bool = True
    random: Random = field(init=False)
    check: Check = field(init=False)

    @property
    def head(self) -> frozenset[int]:
        return frozenset(edit.id for edit in self.edits.values() if edit.accepted)

    @property
    def pending(self) -> list[Edit]:
        return [edit for edit in self.edits.values() if not edit.accepted]

    @property
    def proposed(self) -> int:
        return sum(record.proposed for record in self.records.values())

    @property
    def stride(self) -> int:
        """Rollouts that share one piece of upkeep. With hundreds out, one changes little."""
        return 1 + sum(self.busy.values()) // OUT_PER_STRIDE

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

    def failing(self, rollout: Rollout) -> bool:
        """Short of full marks, and no better than usual."""
        return rollout.reward < 1 and rollout.reward <= self.effects.levels.recent + 1e-9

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
        try:
            self.check(artifact)
        except Rejected:
            return None
        return artifact
