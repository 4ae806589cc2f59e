"""FM-Agent's islands: founded by clustering a cold start, and explored more as they grow alike."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations
from random import Random
from statistics import fmean

from evograft.core.notes import RATING, unrated
from evograft.core.settings import real, whole
from evograft.search.archives.likeness import clusters, distance
from evograft.search.population.archive import Archive, Choice, Yield
from evograft.search.population.forms import form_for, is_rewritable
from evograft.search.population.members import REWRITE, START, Member, Population, by_rank, to_unit

SEED, MUTATE, CROSSOVER, JUDGE = "seed", "mutate", "crossover", "judge"
STRATEGIES = 4
COLD = -1  # the `home` of a child of the cold start
FAMILIES = 3  # clusters within an island


@dataclass(frozen=True)
class Settings:
    seeds: int = whole(3, 1, 50)
    islands: int = whole(4, 1, 100)
    island_size: int = whole(25, 2, 200)
    elites: int = whole(10, 1, 200)
    crossover: float = real(0.2)
    migration_interval: int = whole(10)
    judge_weight: float = real(0.2, 0, 0.5)
    domain_weight: float = real(0.1, 0, 0.5)


@dataclass
class _State:
    founders: list[int] = field(default_factory=list)
    islands: list[list[int]] = field(default_factory=list)
    asked: int = 0  # for the cold start
    awaited: int = 0
    turn: int = 0
    children: int = 0
    unjudged: list[int] = field(default_factory=list)


class Clusters(Archive[_State]):
    def __init__(self, settings: Settings) -> None:
        self._settings, self.state = settings, _State()

    @property
    def islands(self) -> Sequence[Sequence[int]]:
        return self.state.islands

    def held(self) -> Collection[int]:
        return {*self.state.founders, *(number for each in self.islands for number in each)}

    def remove(self, number: int) -> None:
        for group in (self.state.founders, *self.state.islands):
            if number in group:
                group.remove(number)

    def choose(self, population: Population, random: Random) -> Choice | None:
        state, held = self.state, self.held()
        if unjudged := [number for number in state.unjudged if number in held]:
            state.unjudged = unjudged[1:]
            return Choice(JUDGE, unjudged[0], errand=True)
        if state.asked < STRATEGIES * self._settings.seeds:
            variant, strategy = divmod(state.asked, STRATEGIES)
            state.asked, state.awaited, base = state.asked + 1, state.awaited + 1, state.founders[0]
            told = {"strategy": strategy, "variant": variant}
            return Choice(SEED, base, home=COLD, whole=is_rewritable(population, base), told=told)
        if state.awaited:
            return None
        if not state.islands:
            # The base is equally far from all its seeds, and would take an island for itself.
            (base, *seeds), state.founders = state.founders, []
            ranked, apart = population.ranked(seeds), _metric(population)
            state.islands = clusters(ranked, self._settings.islands, apart) if seeds else [[]]
            state.islands[-1].append(base)
        return self._offspring(population, random)

    def _offspring(self, population: Population, random: Random) -> Choice:
        state = self.state
        peopled = [home for home, island in enumerate(state.islands) if island]
        home, state.turn = peopled[state.turn % len(peopled)], state.turn + 1
        order = self.mixed_order(population)
        natives = [number for number in order if number in state.islands[home]]
        apart = _metric(population)
        if random.random() < exploration(natives, apart):
            parent = random.choice(random.choice(clusters(natives, FAMILIES, apart)))
        else:
            parent = by_rank(natives[: self._settings.elites], random)
        mates = [number for number in order[: self._settings.elites] if number != parent]
        whole = form_for(population, parent, random) == REWRITE
        if mates and random.random() < self._settings.crossover:
            return Choice(CROSSOVER, parent, [by_rank(mates, random)], home, whole=whole)
        return Choice(MUTATE, parent, home=home, recall=True, whole=whole)

    def mixed_order(self, population: Population) -> list[int]:
        """By fitness, the judge's rating and the further objectives, each scaled from 0 to 1."""
        held, settings = population.ranked(self.held()), self._settings
        fitness, domain = population.scaled(held), _domain(population, held)
        rated = {n: float(said) for n in held if (said := population[n].notes.get(RATING))}
        usual = fmean(rated.values() or [0])

        def mixed(number: int) -> float:
            rest = 1 - settings.judge_weight - settings.domain_weight
            judged = settings.judge_weight * rated.get(number, usual)
            further = settings.domain_weight * domain.get(number, fitness[number])
            return rest * fitness[number] + judged + further

        return sorted(held, key=mixed, reverse=True)

    def hear(self, population: Population, choice: Choice, notes: Mapping[str, str]) -> Yield:
        self.state.awaited -= choice.home == COLD
        population[choice.parent].notes.update(notes)
        return [unrated(choice.parent)] if choice.operator == JUDGE and RATING not in notes else ()

    def admit(self, population: Population, member: Member, random: Random) -> Yield:
        state, settings = self.state, self._settings
        state.awaited -= member.home == COLD
        if member.evaluation.failure:
            return ()
        (state.islands[member.home] if state.islands else state.founders).append(member.number)
        # The judge costs a call, so it sees only the programs that may be drawn as elites.
        elite = member.number in population.ranked(self.held())[: settings.elites]
        if elite and settings.judge_weight and member.number != START:
            state.unjudged.append(member.number)
        state.children += bool(state.islands)
        if state.islands and state.children % settings.migration_interval == 0:
            leaders = [population.ranked(island)[:1] for island in state.islands]
            for island, migrants in zip(state.islands, [leaders[-1], *leaders], strict=False):
                island += [number for number in migrants if number not in island]
        for island in state.islands:
            island[:] = population.ranked(island)[: settings.island_size]
        return ()


def exploration(island: Sequence[int], apart: Callable[[int, int], float]) -> float:
    diversity = fmean([apart(a, b) for a, b in combinations(island, 2)] or [0])
    return min(0.7, max(0.1, 1 - diversity))


def _metric(population: Population) -> Callable[[int, int], float]:
    start = population[START].artifact
    return cache(lambda a, b: distance(population[a], population[b], start))


def _domain(population: Population, ranked: Sequence[int]) -> dict[int, float]:
    """The mean of the objectives after the first. Empty if there are none."""
    objectives = population[ranked[0]].evaluation.objectives
    alike = [n for n in ranked if population[n].evaluation.objectives == objectives]
    scales = [
        to_unit({n: population[n].evaluation.metrics[name] * sign for n in alike})
        for name, sign in [(k, 1 if way == "max" else -1) for k, way in objectives.items()][1:]
    ]
    return {number: fmean(scale[number] for scale in scales) for number in alike if scales}
