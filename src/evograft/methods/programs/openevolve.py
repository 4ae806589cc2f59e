"""OpenEvolve: MAP-Elites grids on a ring of islands, with migration between neighbours."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from statistics import fmean

from evograft.core.errors import InitialProgramError, InputError, check_number
from evograft.methods.base import Method, ProgramParts, ProgramProblem
from evograft.search.archive import (
    EDIT,
    REWRITE,
    START,
    Archive,
    Choice,
    MergedChild,
    Population,
    PopulationMember,
)

MAX_ISLANDS, MAX_PROGRAMS, MAX_SHOWN = 1_000, 10_000_000, 100

BUILT_IN_FEATURES = ("complexity", "diversity", "score")

MIN_WEIGHT = 0.001
NEARBY_BINS = 2  # bins


@dataclass(frozen=True)
class OpenEvolveSettings:
    """The names and defaults are OpenEvolve's."""

    population_size: int = 1000
    archive_size: int = 100
    num_islands: int = 5
    elite_selection_ratio: float = 0.1
    exploration_ratio: float = 0.2
    exploitation_ratio: float = 0.7
    feature_dimensions: Sequence[str] = ("complexity", "diversity")
    feature_bins: int | Mapping[str, int] = 10
    diversity_reference_size: int = 20
    migration_interval: int = 50
    migration_rate: float = 0.1
    num_top_programs: int = 3
    num_diverse_programs: int = 2
    diff_based_evolution: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith(("_ratio", "_rate")):
                check_number(name, value, 0, 1)
            elif name.endswith("_programs"):
                check_number(name, value, 0, MAX_SHOWN, whole=True)
            elif name.endswith(("_size", "_interval")):
                check_number(name, value, 1, MAX_PROGRAMS, whole=True)
        check_number("num_islands", self.num_islands, 1, MAX_ISLANDS, whole=True)
        bins, features = self.feature_bins, self.feature_dimensions
        for each in bins.values() if isinstance(bins, Mapping) else [bins]:
            check_number("feature_bins", each, 1, MAX_PROGRAMS, whole=True)
        if not isinstance(features, list | tuple) or {*map(type, features)} != {str}:
            raise InputError(f"feature_dimensions must be a list of names, not {features!r:.60}.")


def code_distance(a: str, b: str) -> float:
    lines = abs(a.count("\n") - b.count("\n"))
    return 0.1 * abs(len(a) - len(b)) + 10 * lines + 0.5 * len(set(a) ^ set(b))


def count_bins(
    features: Sequence[str], bins: int | Mapping[str, int], archive_size: int
) -> dict[str, int]:
    """A grid has room for the whole archive, unless bins are given for each feature."""
    least = math.ceil(archive_size ** (1 / len(features)) - 1e-9)
    if isinstance(bins, int):
        return dict.fromkeys(features, max(bins, least))
    return {name: bins.get(name, max(10, least)) for name in features}


@dataclass
class FeatureRanges:
    """The lowest and highest value that each feature has had."""

    extremes: dict[str, list[float]] = field(default_factory=dict)

    def cell(
        self,
        member: PopulationMember,
        references: Sequence[PopulationMember],
        bins: Mapping[str, int],
    ) -> list[int] | None:
        """None for a program that lacks a feature, as one that left a cascade early may."""
        values = {name: _feature_value(name, member, references) for name in bins}
        found = [self._bin(k, value, bins[k]) for k, value in values.items() if value is not None]
        return found if len(found) == len(bins) else None

    def _bin(self, name: str, value: float, bins: int) -> int:
        known = [*self.extremes.get(name, ()), value]
        low, high = self.extremes[name] = [min(known), max(known)]
        return min(bins - 1, int(bins * ((value - low) / (high - low) if high > low else 0.5)))


def _feature_value(
    name: str, member: PopulationMember, references: Sequence[PopulationMember]
) -> float | None:
    if name in member.evaluation.metrics or name not in BUILT_IN_FEATURES:
        return member.evaluation.metrics.get(name)
    if name == "diversity":
        code = "".join(member.artifact.values())
        return fmean([code_distance(code, "".join(r.artifact.values())) for r in references] or [0])
    return member.artifact.size if name == "complexity" else member.evaluation.fitness


@dataclass
class Island:
    """`members` gives each one's cell, and `grid` each cell's holder."""

    members: dict[int, list[int] | None] = field(default_factory=dict)
    grid: dict[str, int] = field(default_factory=dict)
    children: int = 0


@dataclass
class IslandArchiveState:
    islands: list[Island]
    fittest: list[int] = field(default_factory=list)
    scales: FeatureRanges = field(default_factory=FeatureRanges)
    references: list[int] = field(default_factory=list)
    migrated: set[int] = field(default_factory=set)
    migrated_at: int = 0
    turn: int = 0


class IslandArchive(Archive[IslandArchiveState]):
    """Another archive can keep its members here, by passing a `ring` from its own state."""

    def __init__(self, layout: OpenEvolveSettings, ring: IslandArchiveState | None = None) -> None:
        self._layout = layout
        self._bins = count_bins(layout.feature_dimensions, layout.feature_bins, layout.archive_size)
        self.state = ring or IslandArchiveState([Island() for _ in range(layout.num_islands)])

    @property
    def ring(self) -> IslandArchiveState:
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
            weights = [max(population[n].evaluation.fitness, MIN_WEIGHT) for n in natives]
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
            if all(abs(a - b) <= NEARBY_BINS for a, b in zip(cell, other, strict=True))
        ]
        drawn = (random.sample(pool, min(len(pool), wanted + 1)) for pool in (near, ranked))
        offered = dict.fromkeys([*elite, *(number for pool in drawn for number in pool)])
        return [number for number in offered if number != parent][:wanted]

    def admit(
        self, population: Population, member: PopulationMember, random: Random
    ) -> Sequence[MergedChild]:
        self.place(population, member, member.home)
        return ()

    def place(self, population: Population, member: PopulationMember, home: int) -> None:
        ring, layout = self.ring, self._layout
        island = ring.islands[home]
        island.children += member.number != START
        if not member.evaluation.failure:
            cell = ring.scales.cell(member, [population[n] for n in ring.references], self._bins)
            if cell is None and member.number == START:
                raise self._no_feature(member)
            _add_to_island(population, island, member.number, cell)
            ring.fittest = population.ranked([*ring.fittest, member.number])[: layout.archive_size]
            if len(ring.references) < layout.diversity_reference_size:
                ring.references.append(member.number)
        if island.children - ring.migrated_at >= layout.migration_interval:
            ring.migrated_at = island.children
            self._migrate(population)
        self._evict(population)

    def _no_feature(self, start: PopulationMember) -> InitialProgramError:
        known = [*BUILT_IN_FEATURES, *start.evaluation.metrics]
        missing = next(name for name in self._bins if name not in known)
        return InitialProgramError(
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
                _add_to_island(
                    population, ring.islands[(home + step) % len(ring.islands)], number, cell
                )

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


def _add_to_island(
    population: Population, island: Island, number: int, cell: list[int] | None
) -> None:
    """The loser of a cell stays on the island without one."""
    island.members[number] = cell
    if cell is not None:
        holder = island.grid.setdefault(str(cell), number)
        if population[number].evaluation.rank > population[holder].evaluation.rank:
            island.grid[str(cell)] = number


def assemble(problem: ProgramProblem) -> ProgramParts:
    return ProgramParts(IslandArchive(problem.settings))


METHOD = Method(
    evolves="a program, in grids on a ring of islands",
    feedback="an evaluator's metrics and artifacts",
    pick_when="you have an OpenEvolve project, or thousands of calls and a use for variety",
    departures=(
        "A diff applies whole or not at all, and an unusable reply gets a second request.",
        "A failed program has no score and enters no island.",
        "The prompts are ours. There is no novelty check by embedding.",
    ),
    settings=OpenEvolveSettings,
    on_programs=assemble,
)
