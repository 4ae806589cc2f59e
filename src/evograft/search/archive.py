"""The population of programs, and the `Archive` interface that selects parents from it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Generic, NamedTuple, TypeVar

from evograft.core.artifact import Artifact
from evograft.core.evaluation import Evaluation
from evograft.core.serialization import dumps, loads
from evograft.core.steps import Note
from evograft.core.text import one_line

START = 0
"""The number of the program that the user brought."""
NOT_EVALUATED = "waiting"
"""The `failure` of a member that has not been evaluated yet."""
EDIT, REWRITE, REPAIR = "edit", "rewrite", "repair"
"""The operators that have a model write a program."""
GRAFT = "graft"
"""The author of a program that took no call."""

REWRITE_CHARS = 8_000  # a rewrite this long is taken to cost twice as much as an edit
MAX_REWRITE_CHARS = 12_000
_PRIOR_USABLE = {EDIT: 4, REWRITE: 12}  # usable replies for each unusable one: quoting is harder

State = TypeVar("State")


@dataclass(frozen=True)
class ChildAttempt:
    """What became of one child, in words that a prompt may show."""

    text: str
    scored: bool


@dataclass
class PopulationMember:
    """`evaluation` is the mean of the `rechecks` once there are any.

    The first evaluation is left out of that mean, since its luck is why the program was rechecked.
    `home` is where the archive wanted it, such as an island. `notes` is what models said of it.
    """

    number: int
    artifact: Artifact
    parent: int | None = None
    author: str = ""
    summary: str = "the start"
    home: int = 0
    evaluation: Evaluation = field(default_factory=lambda: Evaluation(failure=NOT_EVALUATED))
    rechecks: list[Evaluation] = field(default_factory=list)
    displaced: list[int] = field(default_factory=list)  # from the front, lest its score not hold
    attempts: list[ChildAttempt] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)


@dataclass
class Population:
    """`best` is the member that is believed to be best.

    `front` lists the members that no other dominates, if there are several objectives. `usable`
    counts, for each form of reply, the first replies that could be used and those that could not.
    `spent` is the share of the run that is over, and `room` how many children may yet be asked for.
    """

    members: dict[int, PopulationMember]
    best: int = START
    front: list[int] = field(default_factory=list)
    usable: dict[str, list[int]] = field(default_factory=dict)
    spent: float = 0.0
    room: int | None = None

    def __getitem__(self, number: int) -> PopulationMember:
        return self.members[number]

    def ranked(self, numbers: Iterable[int]) -> list[int]:
        """The best first and, among equals, the newest, so that a search can cross a plateau."""
        return sorted(numbers, key=lambda n: (self[n].evaluation.rank, n), reverse=True)

    def working(self, numbers: Iterable[int]) -> list[int]:
        return [number for number in numbers if not self[number].evaluation.failure]

    def beats(self, number: int, other: int, margin: float = 0.0) -> bool:
        found, rank = self[number].evaluation, self[other].evaluation.rank
        return not found.failure and (*found.standing, found.fitness - margin) > rank

    def scaled(self, numbers: Iterable[int]) -> dict[int, float]:
        """From 0 for the worst to 1 for the best. A failure, or a lower standing, is 0 too."""
        found = {number: self[number].evaluation for number in numbers}
        top = max((each.standing for each in found.values() if not each.failure), default=None)
        return dict.fromkeys(found, 0.0) | min_max_scale(
            {number: each.fitness for number, each in found.items() if each.standing == top}
        )

    def update_front(self, number: int) -> None:
        displaced, self[number].displaced = self[number].displaced, []
        for each in (number, *displaced, self.best):
            if each in self.members:
                self._offer(each)

    def _offer(self, number: int) -> None:
        found = self[number].evaluation
        others = {n: self[n].evaluation for n in self.front if n != number}
        matched = (each.dominates(found) or each.repeats(found) for each in others.values())
        if len(found.objectives) > 1 and not any(matched):
            for beaten in [n for n, each in others.items() if found.dominates(each)]:
                self[number].displaced.append(beaten)
                del others[beaten]
            others[number] = found
        self.front = [*others]


def sample_by_rank(numbers: Sequence[int], random: Random) -> int:
    """One of them, with the weight 1 / its place."""
    return random.choices(numbers, [1 / place for place in range(1, len(numbers) + 1)])[0]


def min_max_scale(values: Mapping[int, float]) -> dict[int, float]:
    low, high = min(values.values(), default=0), max(values.values(), default=0)
    return {n: (value - low) / (high - low) if high > low else 1.0 for n, value in values.items()}


def is_rewritable(population: Population, parent: int) -> bool:
    """A longer program may not fit in a reply, so it is edited even by a method that rewrites."""
    return population[parent].artifact.size <= MAX_REWRITE_CHARS


def choose_operator(population: Population, parent: int, random: Random) -> str:
    size = population[parent].artifact.size

    def worth(form: str) -> float:
        usable, unusable = population.usable.get(form, (0, 0))
        cost = 1 + size / REWRITE_CHARS if form == REWRITE else 1
        return random.betavariate(usable + _PRIOR_USABLE[form], unusable + 1) / cost

    return max(_PRIOR_USABLE, key=worth) if is_rewritable(population, parent) else EDIT


def describe_result(evaluation: Evaluation) -> str:
    """Its metrics, or the last line of its error."""
    if evaluation.failure:
        return one_line(evaluation.error.rpartition("\n")[2], 200)
    return evaluation.public()


@dataclass(frozen=True)
class Choice:
    """The next work for a model: a child of `parent` or, on an `errand`, only notes about it.

    `others` are shown beside the parent. With `recall`, the model is also told how the parent's
    earlier children scored. With `whole`, it is asked for whole files rather than edits. `told`
    joins the step's inputs. `home` comes back with the child.
    """

    operator: str
    parent: int
    others: Sequence[int] = ()
    home: int = 0
    recall: bool = False
    whole: bool = False
    errand: bool = False
    told: Mapping[str, Any] = field(default_factory=dict)


class MergedChild(NamedTuple):
    """A child that takes no model call. One that is `pooled` holds whole programs, unchanged."""

    artifact: Artifact
    parent: int
    summary: str
    pooled: bool = False


ArchiveOutput = Sequence[MergedChild | Note]
"""What an archive hands back: children to evaluate, and notes for the run's memory."""


class Archive(ABC, Generic[State]):
    """Holds members by number. All that it learns is in `state`, a dataclass of JSON values."""

    state: State

    @abstractmethod
    def choose(self, population: Population, random: Random) -> Choice | None:
        """Asked only while it holds a member that works. None waits for a step in flight."""

    @abstractmethod
    def admit(
        self, population: Population, member: PopulationMember, random: Random
    ) -> ArchiveOutput:
        """Told of every evaluated program: failures too, and repairs that it did not choose."""

    @abstractmethod
    def held(self) -> Collection[int]:
        """The members that it may yet use. The population forgets the others."""

    def on_no_child(
        self, population: Population, choice: Choice, notes: Mapping[str, str]
    ) -> ArchiveOutput:
        """Told of each choice that left no child, its own or not. A failed one has no `notes`."""
        return ()

    def remove(self, number: int) -> None:
        """The member has failed a recheck, and its evaluation now says so."""
        return

    def conclude(self, population: Population) -> Sequence[MergedChild]:
        """Last children, once no more are asked for. It must not change the state."""
        return ()

    def checkpoint(self) -> str:
        return dumps(self.state)

    def restore(self, state: str) -> None:
        self.state = loads(type(self.state), state)
