"""PromptBreeder: tournaments among prompts, whose mutation prompts evolve with them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import reduce

from evograft.core.artifact import Artifact, Diff
from evograft.core.examples import marked
from evograft.core.privacy import private_values
from evograft.core.settings import whole
from evograft.core.steps import Limits
from evograft.methods.parts import Method
from evograft.methods.prompts.mutations import (
    MOST_LISTED,
    MUTATION_PROMPTS,
    OPERATORS,
    THINKING_STYLES,
    Breeding,
    Genes,
    Unit,
)
from evograft.methods.routine import Proposal, Routine, scores_of
from evograft.operators.examples import LONGEST
from evograft.operators.placing import with_marked
from evograft.search.frontier import mean

POPULATION, SAMPLE = 50, 100
FEWEST_UNITS, FEWEST_TASKS, AFFORDED_POPULATIONS = 4, 5, 4
KEPT_WORKINGS = 5


@dataclass(frozen=True)
class Settings:
    population: int | None = whole(None, low=2, high=10_000)
    generations: int = whole(20)
    sample: int | None = whole(None)
    examples: int = whole(2, low=0, high=100)


@dataclass
class _State:
    size: int = 2
    sample: int = 0
    units: list[Unit] = field(default_factory=list)
    elites: list[Unit] = field(default_factory=list)
    busy: set[int] = field(default_factory=set)
    seeded: int = 1
    tournaments: int = 0


class PromptBreeder(Routine[_State]):
    async def begin(self) -> None:
        """The paper's sizes, unless the budget could not then measure the population four times."""
        state, settings = self.state, self.settings
        left = POPULATION * SAMPLE * AFFORDED_POPULATIONS if self.left is None else self.left
        sample = settings.sample or min(SAMPLE, max(FEWEST_TASKS, math.isqrt(left)))
        state.sample = min(sample, len(self.training))
        afforded = left // (state.sample * AFFORDED_POPULATIONS)
        state.size = settings.population or min(POPULATION, max(FEWEST_UNITS, afforded))
        genes = Genes(self.start.artifact, self.random.choice(MUTATION_PROMPTS))
        state.units.append(await self._measured(genes, self.start))

    def width(self, limits: Limits) -> int:
        """The tournaments of one generation share no unit, so they can all run at once."""
        return min(self.state.size // 2, limits.n_workers) if self.standing.begun else 1

    async def turn(self) -> None:
        state = self.state
        if state.seeded < state.size:
            state.seeded += 1
            unit = await self._seed()
            state.units.append(unit)
            return
        state.tournaments += 1
        if state.tournaments >= self.settings.generations * (state.size // 2):
            self.end()
        free = [place for place in range(len(state.units)) if place not in state.busy]
        pair = sorted(self.random.sample(free, 2), key=lambda place: -state.units[place].fitness)
        state.busy.update(pair)
        if child := await self.trying(self._breed(state.units[pair[0]])):
            state.units[pair[1]] = child
        state.busy.difference_update(pair)

    async def _seed(self) -> Unit:
        """If the model writes nothing usable, the start takes the place."""
        first, choice = self.state.units[0], self.random.choice
        mutation, plain = choice(MUTATION_PROMPTS), Unit(Genes(self.start.artifact, ""), 0)
        seeding = Breeding(self, plain, self._key()).mutated_by(mutation, choice(THINKING_STYLES))
        if genes := await self.trying(seeding):
            return await self._measured(genes, self.propose(self.start, genes.prompts, "seed"))
        return replace(first, genes=replace(first.genes, mutation=mutation))

    async def _breed(self, winner: Unit) -> Unit:
        state, operator = self.state, self.random.choice(OPERATORS)
        genes = await operator(Breeding(self, winner, self._key(), state.units, state.elites))
        examples = [*dict.fromkeys([*genes.examples, *winner.workings])][: self.settings.examples]
        genes = replace(genes, examples=tuple(examples))
        self.check(artifact := self._artifact(genes))
        parent = Proposal(self._artifact(winner.genes), winner.number)
        return await self._measured(genes, self.propose(parent, artifact, operator.__name__))

    async def _measured(self, genes: Genes, proposal: Proposal) -> Unit:
        state, tasks = self.state, self.problem.tasks
        rollouts = await self.run(
            proposal.artifact, self.random.sample(self.training, state.sample)
        )
        quotable = (r for r in rollouts if not private_values(tasks[r.task]))
        right = (marked(tasks[r.task].prompt, r.output) for r in quotable if r.reward == 1)
        workings = [each for each in right if len(each) <= LONGEST][:KEPT_WORKINGS]
        unit = Unit(genes, mean(scores := scores_of(rollouts)), proposal.number, workings)
        if not state.elites or unit.fitness > state.elites[-1].fitness:
            state.elites = [*state.elites, unit][-MOST_LISTED:]
        self.admit(proposal, scores, "training")
        return unit

    def _key(self) -> str:
        keys: list[str] = [*self.start.artifact] or [self.problem.home]
        return self.random.choice(keys)

    def _artifact(self, genes: Genes) -> Artifact:
        home = self.problem.home
        text = reduce(with_marked, genes.examples, genes.prompts.get(home, ""))
        return genes.prompts.apply(Diff({home: text}))


METHOD = Method(
    evolves="prompts, and the prompts that mutate them",
    feedback="only the mean reward on a random sample of tasks",
    pick_when="the wording matters more than knowledge, and calls are very cheap",
    departures=(
        "No code is published. The mutation prompts and thinking styles are ours.",
        "The population and the sample shrink to fit a small budget, unless you set them.",
        "A unit has one task prompt for each part of your artifact, and the start is one unit.",
        "Lists are kept diverse by shared words, not by embeddings.",
        "A mutation that cannot be used leaves the loser in its place.",
    ),
    settings=Settings,
    on_tasks=PromptBreeder.assembler(_State),
)
