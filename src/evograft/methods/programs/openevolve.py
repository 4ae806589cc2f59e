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
    ArchiveOutput,
    Choice,
    Population,
    PopulationMember,
    sample_up_to,
)

MAX_ISLANDS, MAX_PROGRAMS, MAX_SHOWN = 1_000, 10_000_000, 100
BUILT_IN_FEATURES = ("complexity", "diversity", "score")
MIN_WEIGHT = 0.001  # of a program, when parents are drawn by fitness
NEARBY_BINS = 2  # the distance within which a cell is near the parent's


@dataclass(frozen=True)
class OpenEvolveSettings:
    """The settings of an `IslandArchive`, with OpenEvolve's names and defaults."""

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


@dataclass
class FeatureRanges:
    """Maps programs to grid cells, by the lowest and highest value seen for each feature."""

    extremes: dict[str, list[float]] = field(default_factory=dict)

    def cell(
        self, member: PopulationMember, references: list[PopulationMember], bins: dict[str, int]
    ) -> list[int] | None:
        """Return None for a program that lacks a feature, as after leaving a cascade early."""
        values = {name: _feature_value(name, member, references) for name in bins}
        found = [self._bin(k, value, bins[k]) for k, value in values.items() if value is not None]
        return found if len(found) == len(bins) else None

    def _bin(self, name: str, value: float, bins: int) -> int:
        known = [*self.extremes.get(name, ()), value]
        low, high = self.extremes[name] = [min(known), max(known)]
        return min(bins - 1, int(bins * ((value - low) / (high - low) if high > low else 0.5)))


@dataclass
class Island:
    """One MAP-Elites grid. `members` maps programs to cells, and `grid` cells to their best."""

    members: dict[int, list[int] | None] = field(default_factory=dict)
    grid: dict[str, int] = field(default_factory=dict)
    children: int = 0

    def add(self, population: Population, number: int, cell: list[int] | None) -> None:
        """Add a program. The loser of a contest for a cell stays on the island, off the grid."""
        self.members[number] = cell
        if cell is not None:
            holder = self.grid.setdefault(str(cell), number)
            if population[number].evaluation.rank > population[holder].evaluation.rank:
                self.grid[str(cell)] = number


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
    """Keeps MAP-Elites grids on a ring of islands, and one list of the fittest programs.

    Another archive can use it by passing a `state` that is part of its own.
    """

    def __init__(
        self, settings: OpenEvolveSettings, state: IslandArchiveState | None = None
    ) -> None:
        self._settings = settings
        self._bins = count_bins(
            settings.feature_dimensions, settings.feature_bins, settings.archive_size
        )
        self.state = state or IslandArchiveState([Island() for _ in range(settings.num_islands)])

    def held(self) -> Collection[int]:
        return {number for island in self.state.islands for number in island.members}

    def choose(self, population: Population, random: Random) -> Choice:
        state, settings = self.state, self._settings
        home, state.turn = state.turn % settings.num_islands, state.turn + 1
        island = state.islands[home]
        local = population.ranked(island.members) or population.ranked(self.held())[:1]
        if (draw := random.random()) < settings.exploration_ratio:
            parent = random.choice(local)
        elif draw < settings.exploration_ratio + settings.exploitation_ratio and state.fittest:
            parent = random.choice(
                [n for n in state.fittest if n in island.members] or state.fittest
            )
        else:
            weights = [max(population[n].evaluation.fitness, MIN_WEIGHT) for n in local]
            (parent,) = random.choices(local, weights)
        top, rest = local[: settings.num_top_programs], local[settings.num_top_programs :]
        diverse = sample_up_to(rest, settings.num_diverse_programs, random)
        inspirations = self._inspirations(island, local, parent, random)
        shown = dict.fromkeys([*top, *diverse, *inspirations])
        operator = EDIT if settings.diff_based_evolution else REWRITE
        return Choice(operator, parent, [n for n in shown if n != parent], home)

    def _inspirations(
        self, island: Island, ranked: list[int], parent: int, random: Random
    ) -> list[int]:
        """Pick the island's elite, then programs in cells near the parent's, then any."""
        wanted, cell = self._settings.num_diverse_programs, island.members.get(parent)
        elite = ranked[: max(1, int(wanted * self._settings.elite_selection_ratio))]
        near = [
            holder
            for holder in island.grid.values()
            if cell and (other := island.members[holder])
            if all(abs(a - b) <= NEARBY_BINS for a, b in zip(cell, other, strict=True))
        ]
        drawn = (sample_up_to(pool, wanted + 1, random) for pool in (near, ranked))
        offered = dict.fromkeys([*elite, *(number for pool in drawn for number in pool)])
        return [number for number in offered if number != parent][:wanted]

    def admit(
        self, population: Population, member: PopulationMember, random: Random
    ) -> ArchiveOutput:
        self.place(population, member, member.home)
        return ()

    def place(self, population: Population, member: PopulationMember, home: int) -> None:
        state, settings = self.state, self._settings
        island = state.islands[home]
        island.children += member.number != START
        if not member.evaluation.failure:
            cell = state.scales.cell(member, [population[n] for n in state.references], self._bins)
            if cell is None and member.number == START:
                raise self._missing_feature_error(member)
            island.add(population, member.number, cell)
            state.fittest = population.ranked([*state.fittest, member.number])[
                : settings.archive_size
            ]
            if len(state.references) < settings.diversity_reference_size:
                state.references.append(member.number)
        if island.children - state.migrated_at >= settings.migration_interval:
            state.migrated_at = island.children
            self._migrate(population)
        self._evict(population)

    def _missing_feature_error(self, start: PopulationMember) -> InitialProgramError:
        known = [*BUILT_IN_FEATURES, *start.evaluation.metrics]
        missing = next(name for name in self._bins if name not in known)
        return InitialProgramError(
            f"The feature dimension {missing!r} is not one of the evaluator's metrics. "
            f"Choose from: {', '.join(known)}."
        )

    def _migrate(self, population: Population) -> None:
        """Copy each island's best to both neighbours. A program migrates only once."""
        state = self.state
        leaving = []
        for home, island in enumerate(state.islands):
            share = max(1, int(len(island.members) * self._settings.migration_rate))
            top = population.ranked(island.members)[:share]
            leaving += [(home, n, island.members[n]) for n in top if n not in state.migrated]
        for home, number, cell in leaving:
            state.migrated.add(number)
            for step in (-1, 1):
                state.islands[(home + step) % len(state.islands)].add(population, number, cell)

    def _evict(self, population: Population) -> None:
        if (excess := len(held := self.held()) - self._settings.population_size) > 0:
            holders = {number for island in self.state.islands for number in island.grid.values()}
            worst_first = population.ranked(held)[:0:-1]
            for number in sorted(worst_first, key=holders.__contains__)[:excess]:
                self.remove(number)

    def remove(self, number: int) -> None:
        state = self.state
        for island in state.islands:
            if island.grid.get(cell := str(island.members.pop(number, None))) == number:
                del island.grid[cell]
        state.fittest = [each for each in state.fittest if each != number]
        state.references = [each for each in state.references if each != number]
        state.migrated.discard(number)


def count_bins(
    features: Sequence[str], bins: int | Mapping[str, int], archive_size: int
) -> dict[str, int]:
    """Return each feature's bins: enough for the whole archive, unless given for each feature."""
    fewest = math.ceil(archive_size ** (1 / len(features)) - 1e-9)
    if isinstance(bins, int):
        return dict.fromkeys(features, max(bins, fewest))
    return {name: bins.get(name, max(10, fewest)) for name in features}


def _feature_value(
    name: str, member: PopulationMember, references: list[PopulationMember]
) -> float | None:
    if name in member.evaluation.metrics or name not in BUILT_IN_FEATURES:
        return member.evaluation.metrics.get(name)
    if name == "diversity":
        return fmean([code_distance(member.code, each.code) for each in references] or [0])
    return member.artifact.size if name == "complexity" else member.evaluation.fitness


def code_distance(a: str, b: str) -> float:
    lines = abs(a.count("\n") - b.count("\n"))
    return 0.1 * abs(len(a) - len(b)) + 10 * lines + 0.5 * len(set(a) ^ set(b))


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
