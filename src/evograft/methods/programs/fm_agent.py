"""FM-Agent, rebuilt from its report: a cold start, then mutation and crossover on islands."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import combinations
from random import Random
from statistics import fmean

from evograft.core.artifact import Artifact
from evograft.core.protocols import Operator, OperatorContext
from evograft.core.settings import real, whole
from evograft.core.steps import IDEA, RATING, Step, StepOutcome, make_unrated_note
from evograft.core.text import split_words
from evograft.methods.base import Method, ProgramParts, ProgramProblem
from evograft.operators.programs import rate_program, recall_notes
from evograft.search.archive import (
    START,
    Archive,
    ArchiveOutput,
    Choice,
    Population,
    PopulationMember,
    min_max_scale,
    sample_by_rank,
)

SEED, MUTATE, CROSSOVER, JUDGE = "seed", "mutate", "crossover", "judge"
COLD_START = -1  # the `home` of a child of the cold start
CLUSTERS_PER_ISLAND, K_MEDOIDS_ROUNDS = 3, 10
CODE_WEIGHT = 0.7  # of the code in the distance between programs; the rest is their stated ideas
RECALLED = 2  # notes in a prompt
_TOKEN = re.compile(r"\w+|[^\w\s]")

_STRATEGIES = (
    "Use the best established method for this kind of problem.",
    "Use the simplest construction that could beat the current program.",
    "Use the structure of this particular problem, such as its symmetries, bounds or usual cases.",
    "Use an approach from another field, which an expert in this one would not try first.",
)
_SEED = "Write a new solution with the current program's interface. {strategy}"
_VARIANT = " Think of {count} ways to do that, and take the last."
_MUTATE = "Improve the current program with one focused change."
_CROSSOVER = "Bring what is best in the other program into the current one."


@dataclass(frozen=True)
class FmAgentSettings:
    seeds: int = whole(3, 1, 50)
    islands: int = whole(4, 1, 100)
    island_size: int = whole(25, 2, 200)
    elites: int = whole(10, 1, 200)
    crossover: float = real(0.2)
    migration_interval: int = whole(10)
    judge_weight: float = real(0.2, 0, 0.5)
    domain_weight: float = real(0.1, 0, 0.5)


@dataclass
class _FmAgentArchiveState:
    founders: list[int] = field(default_factory=list)  # the start and seeds, until islands form
    islands: list[list[int]] = field(default_factory=list)
    asked: int = 0  # seeds requested in the cold start
    awaited: int = 0  # seeds still in flight
    turn: int = 0
    children: int = 0
    unjudged: list[int] = field(default_factory=list)


class FmAgentArchive(Archive[_FmAgentArchiveState]):
    """Clusters the seeds of a cold start into islands, and explores more as an island converges."""

    def __init__(self, settings: FmAgentSettings) -> None:
        self._settings, self.state = settings, _FmAgentArchiveState()

    def held(self) -> Collection[int]:
        return {*self.state.founders, *(number for each in self.state.islands for number in each)}

    def remove(self, number: int) -> None:
        for group in (self.state.founders, *self.state.islands):
            if number in group:
                group.remove(number)

    def choose(self, population: Population, random: Random) -> Choice | None:
        state, held = self.state, self.held()
        if unjudged := [number for number in state.unjudged if number in held]:
            state.unjudged = unjudged[1:]
            return Choice(JUDGE, unjudged[0], errand=True)
        if state.asked < len(_STRATEGIES) * self._settings.seeds:
            variant, strategy = divmod(state.asked, len(_STRATEGIES))
            state.asked, state.awaited, base = state.asked + 1, state.awaited + 1, state.founders[0]
            inputs = {"strategy": strategy, "variant": variant}
            whole = population.is_rewritable(base)
            return Choice(SEED, base, home=COLD_START, whole=whole, told=inputs)
        if state.awaited:
            return None
        if not state.islands:
            # Cluster only the seeds: the base is equally far from all, so it would fill an island.
            (base, *seeds), state.founders = state.founders, []
            ranked, distance = population.ranked(seeds), _distance_function(population)
            state.islands = k_medoids(ranked, self._settings.islands, distance) if seeds else [[]]
            state.islands[-1].append(base)
        return self._choose_parent(population, random)

    def _choose_parent(self, population: Population, random: Random) -> Choice:
        state = self.state
        occupied = [home for home, island in enumerate(state.islands) if island]
        home, state.turn = occupied[state.turn % len(occupied)], state.turn + 1
        order = self.rank_by_mixed_score(population)
        local = [number for number in order if number in state.islands[home]]
        distance = _distance_function(population)
        if random.random() < exploration_rate(local, distance):
            parent = random.choice(random.choice(k_medoids(local, CLUSTERS_PER_ISLAND, distance)))
        else:
            parent = sample_by_rank(local[: self._settings.elites], random)
        mates = [number for number in order[: self._settings.elites] if number != parent]
        whole = population.prefers_rewrite(parent, random)
        if mates and random.random() < self._settings.crossover:
            return Choice(CROSSOVER, parent, [sample_by_rank(mates, random)], home, whole=whole)
        return Choice(MUTATE, parent, home=home, recall=True, whole=whole)

    def rank_by_mixed_score(self, population: Population) -> list[int]:
        """Rank by a mix of fitness, the judge's rating and other objectives, each from 0 to 1."""
        held, settings = population.ranked(self.held()), self._settings
        fitness, domain = population.scaled(held), _secondary_scores(population, held)
        rated = {n: float(text) for n in held if (text := population[n].notes.get(RATING))}
        mean_rating = fmean(rated.values() or [0])

        def mixed(number: int) -> float:
            rest = 1 - settings.judge_weight - settings.domain_weight
            judged = settings.judge_weight * rated.get(number, mean_rating)
            secondary = settings.domain_weight * domain.get(number, fitness[number])
            return rest * fitness[number] + judged + secondary

        return sorted(held, key=mixed, reverse=True)

    def on_no_child(
        self, population: Population, choice: Choice, notes: Mapping[str, str]
    ) -> ArchiveOutput:
        self.state.awaited -= choice.home == COLD_START
        population[choice.parent].notes.update(notes)
        is_unrated = choice.operator == JUDGE and RATING not in notes
        return [make_unrated_note(choice.parent)] if is_unrated else ()

    def admit(
        self, population: Population, member: PopulationMember, random: Random
    ) -> ArchiveOutput:
        state, settings = self.state, self._settings
        state.awaited -= member.home == COLD_START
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


def exploration_rate(island: Sequence[int], distance: Callable[[int, int], float]) -> float:
    diversity = fmean([distance(a, b) for a, b in combinations(island, 2)] or [0])
    return min(0.7, max(0.1, 1 - diversity))


def _distance_function(population: Population) -> Callable[[int, int], float]:
    start = population[START].artifact
    return cache(lambda a, b: program_distance(population[a], population[b], start))


def _secondary_scores(population: Population, ranked: Sequence[int]) -> dict[int, float]:
    """Return the mean of the scaled objectives after the first, or nothing if there are none."""
    objectives = population[ranked[0]].evaluation.objectives
    comparable = [n for n in ranked if population[n].evaluation.objectives == objectives]
    scales = [
        min_max_scale({n: population[n].evaluation.metrics[name] * sign for n in comparable})
        for name, sign in [(k, 1 if way == "max" else -1) for k, way in objectives.items()][1:]
    ]
    return {number: fmean(scale[number] for scale in scales) for number in comparable if scales}


def program_distance(a: PopulationMember, b: PopulationMember, start: Artifact) -> float:
    """Return a distance from 0 to 1. Ignore the start's lines, which all programs share."""
    code = _jaccard_distance(_new_trigrams(a.artifact, start), _new_trigrams(b.artifact, start))
    idea = _jaccard_distance(*({*split_words(each.notes.get(IDEA, ""))} for each in (a, b)))
    return CODE_WEIGHT * code + (1 - CODE_WEIGHT) * idea


@lru_cache(maxsize=256)
def _new_trigrams(artifact: Artifact, start: Artifact) -> frozenset[tuple[str, ...]]:
    old = {line for text in start.values() for line in text.splitlines()}
    new = (line for text in artifact.values() for line in text.splitlines() if line not in old)
    lines = [_TOKEN.findall(line) for line in new]
    return frozenset(tuple(line[at : at + 3]) for line in lines for at in range(len(line)))


def _jaccard_distance(a: Set[object], b: Set[object]) -> float:
    shared = len(a & b)
    return 1 - shared / (len(a) + len(b) - shared) if a or b else 0.0


def k_medoids(
    numbers: Sequence[int], k: int, distance: Callable[[int, int], float]
) -> list[list[int]]:
    """Cluster by k-medoids, seeded with the first number and then by farthest-first."""
    medoids = [numbers[0]]
    while len(medoids) < min(k, len(numbers)):
        rest = (number for number in numbers if number not in medoids)
        medoids.append(max(rest, key=lambda n: min(distance(n, each) for each in medoids)))
    for _ in range(K_MEDOIDS_ROUNDS):
        groups = {medoid: [medoid] for medoid in medoids}
        for number in numbers:
            if number not in groups:
                groups[min(groups, key=lambda medoid: distance(number, medoid))].append(number)
        medoids = [
            min(g, key=lambda n: sum(distance(n, each) for each in g)) for g in groups.values()
        ]
        if medoids == [*groups]:
            break
    return [*groups.values()]


async def vary(
    request: str, problem: ProgramProblem, step: Step, context: OperatorContext
) -> StepOutcome:
    inputs, knowledge = step.inputs, ""
    if problem.has_notes:
        query = "\n".join(
            [problem.coder.goal, *inputs["notes"].values(), inputs["feedback"], request]
        )
        knowledge = await recall_notes(context, [query], RECALLED)
    return await problem.coder.write(step, context, request, {"From the knowledge base": knowledge})


async def seed(problem: ProgramProblem, step: Step, context: OperatorContext) -> StepOutcome:
    request = _SEED.format(strategy=_STRATEGIES[step.inputs["strategy"]])
    if variant := step.inputs["variant"]:
        request += _VARIANT.format(count=variant + 1)
    return await vary(request, problem, step, context)


def assemble(problem: ProgramProblem) -> ProgramParts:
    operators: dict[str, Operator] = {
        SEED: partial(seed, problem),
        MUTATE: partial(vary, _MUTATE, problem),
        CROSSOVER: partial(vary, _CROSSOVER, problem),
        JUDGE: partial(rate_program, problem.coder),
    }
    return ProgramParts(FmAgentArchive(problem.settings), operators)


METHOD = Method(
    evolves="a program, on islands of differing approaches",
    feedback="the score, further objectives, a model's rating, and your notes and advice",
    pick_when="the start may be the wrong approach, and you want several kept alive",
    fidelity="reconstruction",
    departures=(
        "No engine or formula is published, so every default and formula is ours.",
        "Diversity compares tokens of code and words of rationale, not embeddings.",
        "The judge rates only elites, and steers selection but never the reported score.",
        "Code that you add as advice is shown to the model, not put on an island.",
    ),
    settings=FmAgentSettings,
    takes_notes=True,
    on_programs=assemble,
)
