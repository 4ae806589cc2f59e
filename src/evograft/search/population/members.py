"""The programs of a population, and what an archive is."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple, Protocol

from evograft.core.artifact import Artifact
from evograft.core.evaluation import Evaluation

START = 0
"""The number of the program that the user brought."""
WAITING = "waiting"
"""The `failure` of a member that has not been evaluated yet."""
EDIT, REWRITE, REPAIR = "edit", "rewrite", "repair"
"""The operators that have a model write a program."""


@dataclass(frozen=True)
class Attempt:
    """What became of one child, in words that a prompt may show."""

    text: str
    scored: bool


@dataclass
class Member:
    """`evaluation` is the mean of the `rechecks` once there are any.

    The first evaluation is left out of that mean, since its luck is why the program was rechecked.
    `home` is where the archive wanted it, such as an island.
    """

    number: int
    artifact: Artifact
    parent: int | None = None
    author: str = ""
    summary: str = "the start"
    home: int = 0
    evaluation: Evaluation = field(default_factory=lambda: Evaluation(failure=WAITING))
    rechecks: list[Evaluation] = field(default_factory=list)
    displaced: list[int] = field(default_factory=list)  # from the front, lest its score not hold
    attempts: list[Attempt] = field(default_factory=list)


@dataclass
class Population:
    """`best` is the member that is believed to be best.

    `front` lists the members that no other dominates, if there are several objectives. `usable`
    counts, for each form of reply, the first replies that could be used and those that could not.
    """

    members: dict[int, Member]
    best: int = START
    front: list[int] = field(default_factory=list)
    usable: dict[str, list[int]] = field(default_factory=dict)

    def __getitem__(self, number: int) -> Member:
        return self.members[number]

    def ranked(self, numbers: Iterable[int]) -> list[int]:
        """The best first and, among equals, the newest, so that a search can cross a plateau."""
        return sorted(numbers, key=lambda n: (self[n].evaluation.rank, n), reverse=True)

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


class Choice(NamedTuple):
    """The next child to ask a model for. `others` are shown to it beside the parent.

    With `recall`, it is also told how the parent's earlier children scored. With `whole`, it is
    asked for whole files rather than edits.
    """

    operator: str
    parent: int
    others: Sequence[int] = ()
    home: int = 0
    recall: bool = False
    whole: bool = False


class Graft(NamedTuple):
    """A child that takes no model call."""

    artifact: Artifact
    parent: int
    summary: str


class Archive(Protocol):
    """Selects parents and admits children. It holds members by number, and its state is JSON."""

    def choose(self, population: Population, random: Random) -> Choice:
        """Asked only while it holds a member that works."""

    def admit(self, population: Population, member: Member, random: Random) -> Sequence[Graft]:
        """Told of every evaluated program, failures included."""

    def remove(self, number: int) -> None:
        """The member has failed a recheck."""

    def held(self) -> Collection[int]: ...

    def state(self) -> str: ...

    def restore(self, state: str) -> None: ...
