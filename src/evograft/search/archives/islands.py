"""OpenEvolve's archive: MAP-Elites grids on a ring of islands, and one list of the fittest."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from random import Random

from evograft.core.errors import BadStart
from evograft.search.archives.grid import BUILT_IN, Scales, bins_of
from evograft.search.archives.layout import Layout
from evograft.search.population.archive import Archive, Choice, Graft
from evograft.search.population.members import EDIT, REWRITE, START, Member, Population

LEAST_WEIGHT = 0.001
NEARBY = 2  # bins


@dataclass
class Island:
    """`members` gives each one's cell, and `grid` each cell's holder."""

    members: dict[int, list[int] | None] = field(default_factory=dict)
    grid: dict[str, int] = field(default_factory=dict)
    children: int = 0


@dataclass
class Ring:
    islands: list[Island]
    fittest: list[int] = field(default_factory=list)
    scales: Scales = field(default_factory=Scales)
    references: list[int] = field(default_factory=list)
    migrated: set[int] = field(default_factory=set)
    migrated_at: int = 0
    turn: int = 0


class Islands(Archive[Ring]):
    """Another archive can keep its members here, by passing a `ring` from its own state."""

    def __init__(self, layout: Layout, ring: Ring | None = None) -> None:
        self._layout = layout
        self._bins = bins_of(layout.feature_dimensions, layout.feature_bins, layout.archive_size)
        self.state = ring or Ring([Island() for _ in range(layout.num_islands)])

    @property
    def ring(self) -> Ring:
        return self.state

    def held(self) -> Collection[int]:
        return {number for island in self.ring.islands for number in island.members}

    def choose(self, population: Population, random: Random) -> Choice:
        ring, layout = self.ring, self._layout
        home, ring.turn = ring.turn % layout.num_islands, ring.turn + 1
        island = ring.islands[home]
        natives = population.ranked(island.members) or population.ranked(self.held())[:1]
        if (draw := random.random()) < layout.exploration_ratio:
            parent = random.choice(natives)
        elif draw < layout.exploration_ratio + layout.exploitation_ratio and ring.fittest:
            parent = random.choice([n for n in ring.fittest if n in island.members] or ring.fittest)
        else:
            weights = [max(population[n].evaluation.fitness, LEAST_WEIGHT) for n in natives]
            (parent,) = random.choices(natives, weights)
        top, rest = natives[: layout.num_top_programs], natives[layout.num_top_programs :]
        diverse = random.sample(rest, min(len(rest), layout.num_diverse_programs))
        shown = dict.fromkeys(
            [*top, *diverse, *self._inspirations(island, natives, parent, random)]
        )
        operator = EDIT if layout.diff_based_evolution else REWRITE
        return Choice(operator, parent, [n for n in shown if n != parent], home)

    def _inspirations(
        self, island: Island, ranked: list[int], parent: int, random: Random
    ) -> list[int]:
        """The island's best, its elite, the holders of cells near the parent's, then anyone."""
        wanted, cell = self._layout.num_diverse_programs, island.members.get(parent)
        elite = ranked[: max(1, int(wanted * self._layout.elite_selection_ratio))]
        near = [
            holder
            for holder in island.grid.values()
            if cell and (other := island.members[holder])
            if all(abs(a - b) <= NEARBY for a, b in zip(cell, other, strict=True))
        ]
        drawn = (random.sample(pool, min(len(pool), wanted + 1)) for pool in (near, ranked))
        offered = dict.fromkeys([*elite, *(number for pool in drawn for number in pool)])
        return [number for number in offered if number != parent][:wanted]

    def admit(self, population: Population, member: Member, random: Random) -> Sequence[Graft]:
        self.place(population, member, member.home)
        return ()

    def place(self, population: Population, member: Member, home: int) -> None:
        ring, layout = self.ring, self._layout
        island = ring.islands[home]
        island.children += member.number != START
        if not member.evaluation.failure:
            cell = ring.scales.cell(member, [population[n] for n in ring.references], self._bins)
            if cell is None and member.number == START:
                raise self._no_feature(member)
            _settle(population, island, member.number, cell)
            ring.fittest = population.ranked([*ring.fittest, member.number])[: layout.archive_size]
            if len(ring.references) < layout.diversity_reference_size:
                ring.references.append(member.number)
        if island.children - ring.migrated_at >= layout.migration_interval:
            ring.migrated_at = island.children
            self._migrate(population)
        self._evict(population)

    def _no_feature(self, start: Member) -> BadStart:
        known = [*BUILT_IN, *start.evaluation.metrics]
        missing = next(name for name in self._bins if name not in known)
        return BadStart(
            f"The feature dimension {missing!r} is not one of the evaluator's metrics. "
            f"Choose from: {', '.join(known)}."
        )

    def _migrate(self, population: Population) -> None:
        """A program migrates once, so its copies never reach past the neighbours."""
        ring = self.ring
        leaving = []
        for home, island in enumerate(ring.islands):
            share = max(1, int(len(island.members) * self._layout.migration_rate))
            top = population.ranked(island.members)[:share]
            leaving += [(home, n, island.members[n]) for n in top if n not in ring.migrated]
        for home, number, cell in leaving:
            ring.migrated.add(number)
            for step in (-1, 1):
                _settle(population, ring.islands[(home + step) % len(ring.islands)], number, cell)

    def _evict(self, population: Population) -> None:
        if (excess := len(held := self.held()) - self._layout.population_size) > 0:
            holders = {number for island in self.ring.islands for number in island.grid.values()}
            worst_first = population.ranked(held)[:0:-1]
            for number in sorted(worst_first, key=holders.__contains__)[:excess]:
                self.remove(number)

    def remove(self, number: int) -> None:
        ring = self.ring
        for island in ring.islands:
            if island.grid.get(cell := str(island.members.pop(number, None))) == number:
                del island.grid[cell]
        ring.fittest = [each for each in ring.fittest if each != number]
        ring.references = [each for each in ring.references if each != number]
        ring.migrated.discard(number)


def _settle(population: Population, island: Island, number: int, cell: list[int] | None) -> None:
    """The loser of a cell stays on the island without one."""
    island.members[number] = cell
    if cell is not None:
        holder = island.grid.setdefault(str(cell), number)
        if population[number].evaluation.rank > population[holder].evaluation.rank:
            island.grid[str(cell)] = number
