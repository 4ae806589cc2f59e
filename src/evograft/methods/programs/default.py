"""The default archive: it spends its calls on the leader, and grafts other gains onto it.

Programs that differ only in their numbers have one *shape*. A new idea seldom wins before it has
been tuned, so each shape keeps its best program, and a shape that has stopped gaining gives way.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from random import Random
from statistics import median

from evograft.core.artifact import Artifact, digest
from evograft.core.merge import three_way_merge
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
    choose_operator,
)

MAX_STRUCTURES, RUNNERS_UP = 24, 8
RANK_EXPONENT = 5.0  # a shape's weight falls with this power of its place,
IDLE_SCALE = 4.0  # and by a factor of e with so many children that gained little
MIN_GAIN = 0.25  # of the usual difference between a child and its parent
FRONT_SHARE = 0.5  # of parents, if there are several objectives
_REPAIRABLE = ("failed", "crashed")
_NUMBER = re.compile(r"-?\b\d[\d.]*(e-?\d+)?")
DIFFERENCE_WINDOW = 30  # children over which that difference is followed


@dataclass
class _EliteArchiveState:
    elites: dict[int, str] = field(default_factory=dict)  # with the shape of each
    idle: dict[str, int] = field(default_factory=dict)  # children since a shape last gained
    differences: list[float] = field(default_factory=list)
    broken: list[int] = field(default_factory=list)  # each gets one repair


class EliteArchive(Archive[_EliteArchiveState]):
    def __init__(self) -> None:
        self.state = _EliteArchiveState()

    def held(self) -> Collection[int]:
        return [*self.state.elites, *self.state.broken]

    def remove(self, number: int) -> None:
        self.state.elites.pop(number, None)

    def _holders(self, population: Population) -> dict[str, int]:
        """The best program of each shape, the best first."""
        holders: dict[str, int] = {}
        for number in population.ranked(self.state.elites):
            holders.setdefault(self.state.elites[number], number)
        return holders

    def choose(self, population: Population, random: Random) -> Choice:
        state = self.state
        if state.broken:
            parent = state.broken.pop()
            return Choice(
                REPAIR, parent, whole=choose_operator(population, parent, random) == REWRITE
            )
        holders = self._holders(population)
        if len(population.front) > 1 and random.random() < FRONT_SHARE:
            parent = random.choice(population.front)
        else:
            freshest = min(state.idle.values())
            weights = [
                place**-RANK_EXPONENT * math.exp((freshest - state.idle[shape]) / IDLE_SCALE)
                for place, shape in enumerate(holders, 1)
            ]
            (shape,) = random.choices([*holders], weights)
            parent = holders[shape]
            state.idle[shape] += 1
        rest = [number for number in holders.values() if number != parent]
        others = rest[:1] + random.sample(rest[1:], min(1, len(rest[1:])))
        return Choice(choose_operator(population, parent, random), parent, others, recall=True)

    def admit(
        self, population: Population, member: PopulationMember, random: Random
    ) -> Sequence[MergedChild]:
        state, found = self.state, member.evaluation
        if found.failure:
            if found.failure in _REPAIRABLE and member.author in (EDIT, REWRITE):
                state.broken.append(member.number)
            return ()
        leader = next(iter(self._holders(population).values()), None)
        self._place(population, member)
        if member.parent is None or leader in (None, member.parent):
            return ()
        parent = population[member.parent]
        if parent.evaluation.failure or found.rank <= parent.evaluation.rank:
            return ()
        grafted = _merge_artifacts(parent.artifact, population[leader].artifact, member.artifact)
        summary = f"Graft #{member.number} onto #{leader}"
        return [MergedChild(grafted, leader, summary)] if grafted else ()

    def _place(self, population: Population, member: PopulationMember) -> None:
        state, found = self.state, member.evaluation
        shape = digest([_NUMBER.sub("0", text) for text in member.artifact.values()])
        parent = population[member.parent or START].evaluation
        if parent.standing == found.standing and (difference := found.fitness - parent.fitness):
            state.differences = [*state.differences[-DIFFERENCE_WINDOW:], abs(difference)]
        holder = self._holders(population).get(shape)
        margin = MIN_GAIN * median(state.differences or [0])
        if holder is None or population.beats(member.number, holder, margin):
            state.idle[shape] = 0
        state.elites[member.number] = shape
        holders = [*self._holders(population).values()][:MAX_STRUCTURES]
        kept = [*holders, *population.ranked(state.elites)[:RUNNERS_UP]]
        state.elites = {number: state.elites[number] for number in kept}
        state.idle = {shape: state.idle[shape] for shape in state.elites.values()}


def _merge_artifacts(base: Artifact, ours: Artifact, theirs: Artifact) -> Artifact | None:
    texts = dict(ours)
    for name, text in theirs.items():
        if text != base.get(name):
            if (both := three_way_merge(base.get(name, ""), ours.get(name, ""), text)) is None:
                return None
            texts[name] = both
    return Artifact(texts)
