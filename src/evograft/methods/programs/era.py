"""ERA: a tree search that picks any node by its rank and visits, and rewrites it."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from random import Random

from evograft.core.settings import real
from evograft.methods.base import Method, ProgramParts, ProgramProblem
from evograft.search.archive import (
    EDIT,
    REWRITE,
    Archive,
    ArchiveOutput,
    Choice,
    Population,
    PopulationMember,
)


@dataclass(frozen=True)
class EraSettings:
    exploration: float = real(1.0, 0, 1_000)


@dataclass
class _EraArchiveState:
    visits: dict[int, int] = field(default_factory=dict)


class EraArchive(Archive[_EraArchiveState]):
    """Keeps every program, and picks parents by PUCT on ranks. A failure ranks below the rest."""

    def __init__(self, exploration: float = 1.0) -> None:
        self._exploration, self.state = exploration, _EraArchiveState()

    def held(self) -> Collection[int]:
        return self.state.visits.keys()

    def puct_scores(self, population: Population) -> dict[int, float]:
        visits = self.state.visits
        size = len(visits)
        prior = self._exploration / size * math.sqrt(sum(visits.values()))
        return {
            number: (rank / (size - 1) if size > 1 else 0.5) + prior / (1 + visits[number])
            for rank, number in enumerate(reversed(population.ranked(visits)))
        }

    def choose(self, population: Population, random: Random) -> Choice:
        scores = self.puct_scores(population)
        parent = max(scores, key=scores.__getitem__)
        # Count the visit now, not when the child arrives, so that workers spread over the tree.
        ancestor: int | None = parent
        while ancestor is not None:
            self.state.visits[ancestor] += 1
            ancestor = population[ancestor].parent
        return Choice(REWRITE if population.is_rewritable(parent) else EDIT, parent)

    def admit(
        self, population: Population, member: PopulationMember, random: Random
    ) -> ArchiveOutput:
        self.state.visits[member.number] = 1
        return ()


def assemble(problem: ProgramProblem) -> ProgramParts:
    return ProgramParts(EraArchive(problem.settings.exploration))


METHOD = Method(
    evolves="a program, by whole rewrites in a tree",
    feedback="only the order of the scores",
    pick_when="scores are on an awkward scale, and the program is short enough to rewrite",
    departures=(
        "Visits are counted when a node is chosen, so that parallel workers spread out.",
        "A program of over 12,000 characters is edited, not rewritten.",
        "The prompt also shows the evaluator's feedback and the parent's error.",
    ),
    settings=EraSettings,
    on_programs=assemble,
)
