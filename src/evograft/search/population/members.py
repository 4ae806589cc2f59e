"""The programs of a population."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random

from evograft.core.artifact import Artifact
from evograft.core.evaluation import Evaluation

START = 0
"""The number of the program that the user brought."""
WAITING = "waiting"
"""The `failure` of a member that has not been evaluated yet."""
EDIT, REWRITE, REPAIR = "edit", "rewrite", "repair"
"""The operators that have a model write a program."""
GRAFT = "graft"
"""The author of a program that took no call."""


@dataclass(frozen=True)
class Attempt:
    """What became of one child, in words that a prompt may show."""

    text: str
    scored: bool


@dataclass
class Member:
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
    evaluation: Evaluation = field(default_factory=lambda: Evaluation(failure=WAITING))
    rechecks: list[Evaluation] = field(default_factory=list)
    displaced: list[int] = field(default_factory=list)  # from the front, lest its score not hold
    attempts: list[Attempt] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)


@dataclass
class Population:
    """`best` is the member that is believed to be best.

    `front` lists the members that no other dominates, if there are several objectives. `usable`
    counts, for each form of reply, the first replies that could be used and those that could not.
    `spent` is the share of the run that is over, and `room` how many children may yet be asked for.
    """

    members: dict[int, Member]
    best: int = START
    front: list[int] = field(default_factory=list)
    usable: dict[str, list[int]] = field(default_factory=dict)
    spent: float = 0.0
    room: int | None = None

    def __getitem__(self, number: int) -> Member:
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
        return dict.fromkeys(found, 0.0) | to_unit(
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


def by_rank(numbers: Sequence[int], random: Random) -> int:
    """One of them, with the weight 1 / its place."""
    return random.choices(numbers, [1 / place for place in range(1, len(numbers) + 1)])[0]


def to_unit(values: Mapping[int, float]) -> dict[int, float]:
    low, high = min(values.values(), default=0), max(values.values(), default=0)
    return {n: (value - low) / (high - low) if high > low else 1.0 for n, value in values.items()}
