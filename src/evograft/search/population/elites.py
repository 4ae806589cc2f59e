"""The default archive: it spends its calls on the leader, and grafts other gains onto it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from random import Random

from evograft.core.artifact import Artifact
from evograft.core.merge import merge
from evograft.core.records import dumps, loads
from evograft.search.population.members import (
    EDIT,
    REPAIR,
    REWRITE,
    Choice,
    Graft,
    Member,
    Population,
)

SIZE = 32
GREED = 4.0  # a parent's weight falls with this power of its place
WEAR = 20  # children that halve a parent's weight, so that a stuck leader gives way
FRONT_SHARE = 0.5  # of parents, if there are several objectives
REWRITE_CHARS = 8_000  # a rewrite this long is taken to cost twice as much as an edit
LONGEST_REWRITE = 12_000
_REPAIRABLE = ("failed", "crashed")


@dataclass
class _State:
    elites: list[int] = field(default_factory=list)
    broken: list[int] = field(default_factory=list)  # each gets one repair


class Elites:
    def __init__(self) -> None:
        self._state = _State()

    def held(self) -> Collection[int]:
        return [*self._state.elites, *self._state.broken]

    def remove(self, number: int) -> None:
        self._state.elites = [each for each in self._state.elites if each != number]

    def state(self) -> str:
        return dumps(self._state)

    def restore(self, state: str) -> None:
        self._state = loads(_State, state)

    def choose(self, population: Population, random: Random) -> Choice:
        if self._state.broken:
            return Choice(REPAIR, self._state.broken.pop())
        ranked = population.ranked(self._state.elites)
        if len(population.front) > 1 and random.random() < FRONT_SHARE:
            parent = random.choice(population.front)
        else:
            weights = [
                place**-GREED / (1 + population[number].children / WEAR)
                for place, number in enumerate(ranked, 1)
            ]
            (parent,) = random.choices(ranked, weights)
        rest = [number for number in ranked if number != parent]
        others = rest[:1] + random.sample(rest[1:], min(1, len(rest[1:])))
        return Choice(_form(population, parent, random), parent, others, recall=True)

    def admit(self, population: Population, member: Member, random: Random) -> Sequence[Graft]:
        state, found = self._state, member.evaluation
        if found.failure:
            if found.failure in _REPAIRABLE and member.author in (EDIT, REWRITE):
                state.broken = [member.number]
            return ()
        ranked = population.ranked(state.elites)
        state.elites = population.ranked([*ranked, member.number])[:SIZE]
        if member.parent is None or not ranked or ranked[0] == member.parent:
            return ()
        parent, leader = population[member.parent], population[ranked[0]]
        if parent.evaluation.failure or found.rank <= parent.evaluation.rank:
            return ()
        grafted = _merged(parent.artifact, leader.artifact, member.artifact)
        summary = f"Graft #{member.number} onto #{leader.number}"
        return [Graft(grafted, leader.number, summary)] if grafted else ()


def _form(population: Population, parent: int, random: Random) -> str:
    """The form of reply that this model gets right, for the tokens that it takes."""
    size = population[parent].artifact.size

    def worth(operator: str) -> float:
        usable, unusable = population.usable.get(operator, (0, 0))
        cost = 1 + size / REWRITE_CHARS if operator == REWRITE else 1
        return random.betavariate(usable + 4, unusable + 1) / cost

    return EDIT if size > LONGEST_REWRITE else max((EDIT, REWRITE), key=worth)


def _merged(base: Artifact, ours: Artifact, theirs: Artifact) -> Artifact | None:
    texts = dict(ours)
    for name, text in theirs.items():
        if text != base.get(name):
            if (both := merge(base.get(name, ""), ours.get(name, ""), text)) is None:
                return None
            texts[name] = both
    return Artifact(texts)
