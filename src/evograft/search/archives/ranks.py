"""A flat tree search: any node may be expanded again, by its rank and its lack of visits."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from random import Random

from evograft.search.population.archive import Archive, Choice, Yield
from evograft.search.population.forms import is_rewritable
from evograft.search.population.members import EDIT, REWRITE, Member, Population


@dataclass
class _State:
    visits: dict[int, int] = field(default_factory=dict)


class Ranks(Archive[_State]):
    """It keeps every program. One that failed ranks below all that work."""

    def __init__(self, exploration: float = 1.0) -> None:
        self._exploration, self.state = exploration, _State()

    def held(self) -> Collection[int]:
        return self.state.visits.keys()

    def worths(self, population: Population) -> dict[int, float]:
        visits = self.state.visits
        size = len(visits)
        prior = self._exploration / size * math.sqrt(sum(visits.values()))
        return {
            number: (rank / (size - 1) if size > 1 else 0.5) + prior / (1 + visits[number])
            for rank, number in enumerate(reversed(population.ranked(visits)))
        }

    def choose(self, population: Population, random: Random) -> Choice:
        worths = self.worths(population)
        parent = max(worths, key=worths.__getitem__)
        # Counted now and not when the child arrives, so that workers spread over the tree.
        ancestor: int | None = parent
        while ancestor is not None:
            self.state.visits[ancestor] += 1
            ancestor = population[ancestor].parent
        return Choice(REWRITE if is_rewritable(population, parent) else EDIT, parent)

    def admit(self, population: Population, member: Member, random: Random) -> Yield:
        self.state.visits[member.number] = 1
        return ()
