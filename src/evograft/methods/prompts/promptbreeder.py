"""PromptBreeder: tournaments among prompts, whose mutation prompts evolve with them."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import Rejected
from evograft.core.privacy import find_private_values
from evograft.core.prompts import format_example
from evograft.core.settings import whole
from evograft.core.steps import RunLimits
from evograft.core.text import split_words, truncate
from evograft.methods.base import Method
from evograft.methods.routine import Proposal, Routine, collect_scores, mean_score
from evograft.operators.ask import parse_new_text
from evograft.operators.edits import insert_example_block
from evograft.operators.reflect import MAX_EXAMPLE_CHARS, example_answer

MOST_LISTED, LISTED_CHARS, ALIKE = 20, 4_000, 0.9
MUTATION_PROMPTS = (
    "Rewrite this instruction so that a newcomer could not get it wrong.",
    "Rewrite this instruction to be as short as it can be while losing nothing.",
    "Add to this instruction the advice that an expert would give first.",
    "Rewrite this instruction as a short procedure with numbered steps.",
    "Rewrite this instruction so that it guards against the likeliest mistake.",
    "Say the same thing as this instruction, from a quite different angle.",
    "Rewrite this instruction so that it is exact about the form of the answer.",
    "Find the weakest sentence of this instruction, and put a better one in its place.",
)
THINKING_STYLES = (
    "Break the problem into parts, and take them in turn.",
    "Work backwards from what a good answer looks like.",
    "Ask which assumptions could be false.",
    "Look for a simpler problem of the same kind.",
    "Think of the cases that are easiest to confuse.",
    "Check the answer a second way before giving it.",
    "Decide what matters most, and ignore the rest.",
    "Think of who will use the answer, and what for.",
)

POPULATION, SAMPLE = 50, 100
FEWEST_UNITS, FEWEST_TASKS, AFFORDED_POPULATIONS = 4, 5, 4
KEPT_WORKINGS = 5


@dataclass(frozen=True)
class PromptGenome:
    """`examples` are right workings, as they are shown."""

    prompts: Artifact
    mutation: str
    examples: tuple[str, ...] = ()


@dataclass(frozen=True)
class ScoredGenome:
    genes: PromptGenome
    fitness: float
    number: int = 0
    workings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class MutationContext:
    """What an operator works from. `key` is the task prompt that it changes."""

    routine: Routine[Any]
    winner: ScoredGenome
    key: str
    population: Sequence[ScoredGenome] = ()
    elites: Sequence[ScoredGenome] = ()

    @property
    def problem(self) -> str:
        start = self.routine.start.artifact.get(self.key, "")
        return f"<problem>\n{start}\n</problem>"

    async def written(self, *paragraphs: str) -> PromptGenome:
        genes = self.winner.genes
        prompts = await self.routine.rewrite(genes.prompts, self.key, *paragraphs)
        return replace(genes, prompts=prompts)

    async def mutated_by(self, mutation: str, style: str = "") -> PromptGenome:
        current = f"<instructions>\n{self.winner.genes.prompts.get(self.key, '')}\n</instructions>"
        return replace(await self.written(mutation, style, current), mutation=mutation)

    async def new_mutation(self, *paragraphs: str) -> str:
        order = "Reply with that one sentence inside <new>...</new>."
        return truncate(
            await self.routine.ask_for(parse_new_text, *paragraphs, order), LISTED_CHARS
        )

    def listed(self, units: Sequence[ScoredGenome]) -> str:
        """Of prompts that are nearly the same, the last is shown."""
        kept: dict[str, set[str]] = {}
        for unit in reversed(units):
            said = set(split_words(text := unit.genes.prompts.get(self.key, "")))
            if all(len(said & other) < ALIKE * len(said | other) for other in kept.values()):
                kept[text] = said
        texts = [truncate(text, LISTED_CHARS) for text in kept][:MOST_LISTED][::-1]
        return "\n".join(f"<instructions>\n{text}\n</instructions>" for text in texts)


async def afresh(it: MutationContext) -> PromptGenome:
    return await it.written(it.problem, "Write new instructions for this problem.")


async def first_order(it: MutationContext) -> PromptGenome:
    return await it.mutated_by(it.winner.genes.mutation)


async def distribution(it: MutationContext) -> PromptGenome:
    shuffled = it.routine.random.sample(it.population, len(it.population))
    return await it.written(it.listed(shuffled), "Write one more that is unlike all of these.")


async def ranking(it: MutationContext) -> PromptGenome:
    ordered = it.listed(sorted(it.population, key=lambda unit: unit.fitness))
    return await it.written(ordered, "These run from worst to best. Write a still better one.")


async def lineage(it: MutationContext) -> PromptGenome:
    return await it.written(it.listed(it.elites), "Each was the best of its day. Write the next.")


async def new_mutation(it: MutationContext) -> PromptGenome:
    style = it.routine.random.choice(THINKING_STYLES)
    order = "In that spirit, write a sentence that tells someone how to improve an instruction."
    return await it.mutated_by(await it.new_mutation(it.problem, style, order))


async def hyper_mutation(it: MutationContext) -> PromptGenome:
    order = "That sentence tells someone how to improve an instruction. Write a better one."
    return await it.mutated_by(await it.new_mutation(it.winner.genes.mutation, order))


async def lamarckian(it: MutationContext) -> PromptGenome:
    routine = it.routine
    task = routine.problem.tasks[routine.random.choice(routine.training)]
    given = [format_example(task.prompt, answer)] if (answer := example_answer(task)) else []
    if not (workings := it.winner.workings or given):
        raise Rejected("no_example", "no right answer is known yet")
    order = "Write the instructions that would lead to this right answer, and to others like it."
    return await it.written(routine.random.choice(workings), order)


async def crossover(it: MutationContext) -> PromptGenome:
    random, genes = it.routine.random, it.winner.genes
    others = [unit for unit in it.population if unit is not it.winner]
    (donor,) = random.choices(others, [unit.fitness + math.ulp(1) for unit in others])
    prompts = genes.prompts.apply(Diff({it.key: donor.genes.prompts.get(it.key)}))
    pool = [*dict.fromkeys([*genes.examples, *it.winner.workings])]
    return PromptGenome(prompts, genes.mutation, tuple(random.sample(pool, len(genes.examples))))


OPERATORS: Sequence[Callable[[MutationContext], Awaitable[PromptGenome]]] = (
    afresh, first_order, distribution, ranking, lineage, new_mutation, hyper_mutation, lamarckian,
    crossover,
)  # fmt: skip


@dataclass(frozen=True)
class PromptBreederSettings:
    population: int | None = whole(None, low=2, high=10_000)
    generations: int = whole(20)
    sample: int | None = whole(None)
    examples: int = whole(2, low=0, high=100)


@dataclass
class PromptBreederState:
    size: int = 2
    sample: int = 0
    units: list[ScoredGenome] = field(default_factory=list)
    elites: list[ScoredGenome] = field(default_factory=list)
    busy: set[int] = field(default_factory=set)
    seeded: int = 1
    tournaments: int = 0


class PromptBreeder(Routine[PromptBreederState]):
    async def begin(self) -> None:
        """The paper's sizes, unless the budget could not then measure the population four times."""
        state, settings = self.state, self.settings
        left = (
            POPULATION * SAMPLE * AFFORDED_POPULATIONS
            if self.steps_left is None
            else self.steps_left
        )
        sample = settings.sample or min(SAMPLE, max(FEWEST_TASKS, math.isqrt(left)))
        state.sample = min(sample, len(self.training))
        afforded = left // (state.sample * AFFORDED_POPULATIONS)
        state.size = settings.population or min(POPULATION, max(FEWEST_UNITS, afforded))
        genes = PromptGenome(self.start.artifact, self.random.choice(MUTATION_PROMPTS))
        state.units.append(await self._measured(genes, self.start))

    def max_open_turns(self, limits: RunLimits) -> int:
        """The tournaments of one generation share no unit, so they can all run at once."""
        return min(self.state.size // 2, limits.n_workers) if self.status.begun else 1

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
        if child := await self.catch_rejection(self._breed(state.units[pair[0]])):
            state.units[pair[1]] = child
        state.busy.difference_update(pair)

    async def _seed(self) -> ScoredGenome:
        """If the model writes nothing usable, the start takes the place."""
        first, choice = self.state.units[0], self.random.choice
        mutation, plain = (
            choice(MUTATION_PROMPTS),
            ScoredGenome(PromptGenome(self.start.artifact, ""), 0),
        )
        seeding = MutationContext(self, plain, self._key()).mutated_by(
            mutation, choice(THINKING_STYLES)
        )
        if genes := await self.catch_rejection(seeding):
            return await self._measured(genes, self.propose(self.start, genes.prompts, "seed"))
        return replace(first, genes=replace(first.genes, mutation=mutation))

    async def _breed(self, winner: ScoredGenome) -> ScoredGenome:
        state, operator = self.state, self.random.choice(OPERATORS)
        genes = await operator(
            MutationContext(self, winner, self._key(), state.units, state.elites)
        )
        examples = [*dict.fromkeys([*genes.examples, *winner.workings])][: self.settings.examples]
        genes = replace(genes, examples=tuple(examples))
        self.check(artifact := self._artifact(genes))
        parent = Proposal(self._artifact(winner.genes), winner.number)
        return await self._measured(genes, self.propose(parent, artifact, operator.__name__))

    async def _measured(self, genes: PromptGenome, proposal: Proposal) -> ScoredGenome:
        state, tasks = self.state, self.problem.tasks
        rollouts = await self.run(
            proposal.artifact, self.random.sample(self.training, state.sample)
        )
        quotable = (r for r in rollouts if not find_private_values(tasks[r.task]))
        right = (format_example(tasks[r.task].prompt, r.output) for r in quotable if r.reward == 1)
        workings = [each for each in right if len(each) <= MAX_EXAMPLE_CHARS][:KEPT_WORKINGS]
        unit = ScoredGenome(
            genes, mean_score(scores := collect_scores(rollouts)), proposal.number, workings
        )
        if not state.elites or unit.fitness > state.elites[-1].fitness:
            state.elites = [*state.elites, unit][-MOST_LISTED:]
        self.admit(proposal, scores, "training")
        return unit

    def _key(self) -> str:
        keys: list[str] = [*self.start.artifact] or [self.problem.default_key]
        return self.random.choice(keys)

    def _artifact(self, genes: PromptGenome) -> Artifact:
        home = self.problem.default_key
        text = reduce(insert_example_block, genes.examples, genes.prompts.get(home, ""))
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
    settings=PromptBreederSettings,
    on_tasks=PromptBreeder.assembler(PromptBreederState),
)
