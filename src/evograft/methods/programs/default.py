"""The default program archive: it mostly improves the leader, and merges other gains into it.

Programs that differ only in their numbers have the same *structure*. A new idea seldom wins before
it is tuned, so each structure keeps its best program, and is chosen less as it stops gaining.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from random import Random
from statistics import median

from evograft.core.artifact import digest
from evograft.core.merge import merge_artifacts
from evograft.search.archive import (
    EDIT,
    REPAIR,
    REWRITE,
    START,
    Archive,
    Choice,
    MergedChild,
    Population,
    PopulationMember,
    sample_up_to,
)

MAX_STRUCTURES, RUNNERS_UP = 24, 8
RANK_EXPONENT = 5.0  # a structure's weight as a parent falls with this power of its rank
IDLE_SCALE = 4.0  # it also falls by a factor of e for so many children without a gain
MIN_GAIN = 0.25  # a gain is this share of the median difference between a child and its parent
DIFFERENCE_WINDOW = 30  # recent children over which that median is taken
FRONT_SHARE = 0.5  # of parents that come from the Pareto front, if there are several objectives
_REPAIRABLE = ("failed", "crashed")
_NUMBER = re.compile(r"-?\b\d[\d.]*(e-?\d+)?")


@dataclass
class _EliteArchiveState:
    elites: dict[int, str] = field(default_factory=dict)  # with the structure of each
    idle: dict[str, int] = field(default_factory=dict)  # children since a structure gained
    differences: list[float] = field(default_factory=list)
    broken: list[int] = field(default_factory=list)  # each gets one repair


class EliteArchive(Archive[_EliteArchiveState]):
    """Keeps the best program of each structure, and gives each broken child one repair."""

    def __init__(self) -> None:
        self.state = _EliteArchiveState()

    def held(self) -> Collection[int]:
        return [*self.state.elites, *self.state.broken]

    def remove(self, number: int) -> None:
        self.state.elites.pop(number, None)

    def _best_by_structure(self, population: Population) -> dict[str, int]:
        """Return the best program of each structure, best first."""
        leaders: dict[str, int] = {}
        for number in population.ranked(self.state.elites):
            leaders.setdefault(self.state.elites[number], number)
        return leaders

    def choose(self, population: Population, random: Random) -> Choice:
        state = self.state
        if state.broken:
            parent = state.broken.pop()
            return Choice(REPAIR, parent, whole=population.prefers_rewrite(parent, random))
        leaders = self._best_by_structure(population)
        if len(population.front) > 1 and random.random() < FRONT_SHARE:
            parent = random.choice(population.front)
        else:
            least_idle = min(state.idle.values())
            weights = [
                place**-RANK_EXPONENT * math.exp((least_idle - state.idle[structure]) / IDLE_SCALE)
                for place, structure in enumerate(leaders, 1)
            ]
            (structure,) = random.choices([*leaders], weights)
            parent = leaders[structure]
            state.idle[structure] += 1
        rest = [number for number in leaders.values() if number != parent]
        others = rest[:1] + sample_up_to(rest[1:], 1, random)
        operator = REWRITE if population.prefers_rewrite(parent, random) else EDIT
        return Choice(operator, parent, others, recall=True)

    def admit(
        self, population: Population, member: PopulationMember, random: Random
    ) -> Sequence[MergedChild]:
        state, evaluation = self.state, member.evaluation
        if evaluation.failure:
            if evaluation.failure in _REPAIRABLE and member.author in (EDIT, REWRITE):
                state.broken.append(member.number)
            return ()
        leader = next(iter(self._best_by_structure(population).values()), None)
        self._place(population, member)
        if member.parent is None or leader in (None, member.parent):
            return ()
        parent = population[member.parent]
        if parent.evaluation.failure or evaluation.rank <= parent.evaluation.rank:
            return ()
        merged = merge_artifacts(
            parent.artifact, ours := population[leader].artifact, member.artifact
        )
        summary = f"Graft #{member.number} onto #{leader}"
        return [MergedChild(merged, leader, summary)] if merged != ours else ()

    def _place(self, population: Population, member: PopulationMember) -> None:
        state, evaluation = self.state, member.evaluation
        structure = digest([_NUMBER.sub("0", text) for text in member.artifact.values()])
        parent = population[member.parent or START].evaluation
        if parent.tier == evaluation.tier and (difference := evaluation.fitness - parent.fitness):
            state.differences = [*state.differences[-DIFFERENCE_WINDOW:], abs(difference)]
        incumbent = self._best_by_structure(population).get(structure)
        margin = MIN_GAIN * median(state.differences or [0])
        if incumbent is None or population.beats(member.number, incumbent, margin):
            state.idle[structure] = 0
        state.elites[member.number] = structure
        leaders = [*self._best_by_structure(population).values()][:MAX_STRUCTURES]
        kept = [*leaders, *population.ranked(state.elites)[:RUNNERS_UP]]
        state.elites = {number: state.elites[number] for number in kept}
        state.idle = {structure: state.idle[structure] for structure in state.elites.values()}
