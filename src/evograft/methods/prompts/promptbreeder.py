"""PromptBreeder: tournaments among prompts, whose mutation prompts evolve with them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import Rejected
from evograft.core.privacy import find_private_values
from evograft.core.prompts import format_example
from evograft.core.steps import RunLimits
from evograft.core.text import truncate
from evograft.methods import Method, Proposal, Routine, collect_scores, mean_score, whole
from evograft.methods.routine import is_new
from evograft.operators.ask import parse_new_text
from evograft.operators.edits import insert_example_block
from evograft.operators.reflect import MAX_EXAMPLE_CHARS, example_answer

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
_ZERO_ORDER = "Write new instructions for this problem."
_DISTRIBUTION = "Write one more that is unlike all of these."
_RANKING = "These run from worst to best. Write a still better one."
_LINEAGE = "Each was the best of its day. Write the next."
_NEW_MUTATION = "In that spirit, write a sentence that tells someone how to improve an instruction."
_HYPER_MUTATION = "That sentence tells someone how to improve an instruction. Write a better one."
_ONE_SENTENCE = "Reply with that one sentence inside <new>...</new>."
_LAMARCKIAN = "Write the instructions that would lead to this right answer, and to others like it."

POPULATION, SAMPLE = 50, 100  # the paper's sizes
MIN_POPULATION, MIN_SAMPLE, MIN_GENERATIONS = 4, 5, 4  # when a budget shrinks those
MAX_LISTED, LISTED_CHARS = 20, 4_000
MAX_SIMILARITY = 0.9  # Jaccard, of the words of two prompts in one list
KEPT_WORKINGS = 5


@dataclass(frozen=True)
class PromptBreederSettings:
    population: int | None = whole(None, low=2, high=10_000)
    generations: int = whole(20)
    sample: int | None = whole(None)
    examples: int = whole(2, low=0, high=100)


@dataclass(frozen=True)
class PromptGenome:
    """The task prompts, the prompt that mutates them, and formatted few-shot examples."""

    prompts: Artifact
    mutation: str
    examples: tuple[str, ...] = ()


@dataclass(frozen=True)
class ScoredGenome:
    """A member of the population, which the paper calls a unit."""

    genes: PromptGenome
    fitness: float
    number: int = 0  # of its proposal
    workings: list[str] = field(default_factory=list)  # right answers of its own, as examples


@dataclass
class PromptBreederState:
    size: int = 2
    sample: int = 0
    units: list[ScoredGenome] = field(default_factory=list)
    elites: list[ScoredGenome] = field(default_factory=list)  # each was the best when it was made
    busy: set[int] = field(default_factory=set)  # indexes of the units that are in a tournament
    seeded: int = 1
    tournaments: int = 0


@dataclass(frozen=True)
class PromptMutator:
    """The paper's nine mutation operators, applied to the task prompt `key` of one winner."""

    routine: Routine[PromptBreederState]
    winner: ScoredGenome
    key: str

    async def afresh(self) -> PromptGenome:
        return await self._rewrite(self._format_problem(), _ZERO_ORDER)

    async def first_order(self) -> PromptGenome:
        return await self.apply(self.winner.genes.mutation)

    async def distribution(self) -> PromptGenome:
        units = self.routine.state.units
        shuffled = self.routine.random.sample(units, len(units))
        return await self._rewrite(self._format_list(shuffled), _DISTRIBUTION)

    async def ranking(self) -> PromptGenome:
        ordered = sorted(self.routine.state.units, key=lambda unit: unit.fitness)
        return await self._rewrite(self._format_list(ordered), _RANKING)

    async def lineage(self) -> PromptGenome:
        return await self._rewrite(self._format_list(self.routine.state.elites), _LINEAGE)

    async def new_mutation(self) -> PromptGenome:
        style = self.routine.random.choice(THINKING_STYLES)
        return await self._apply_new(self._format_problem(), style, _NEW_MUTATION)

    async def hyper_mutation(self) -> PromptGenome:
        return await self._apply_new(self.winner.genes.mutation, _HYPER_MUTATION)

    async def lamarckian(self) -> PromptGenome:
        routine = self.routine
        task = routine.problem.tasks[routine.random.choice(routine.training)]
        answer = example_answer(task, routine.problem.tasks)
        given = [format_example(task.prompt, answer)] if answer else []
        if not (workings := self.winner.workings or given):
            raise Rejected("no_example", "no right answer is known yet")
        return await self._rewrite(routine.random.choice(workings), _LAMARCKIAN)

    async def crossover(self) -> PromptGenome:
        """Take the prompt of another unit, chosen by fitness, and resample the examples."""
        random, genes = self.routine.random, self.winner.genes
        others = [unit for unit in self.routine.state.units if unit is not self.winner]
        (donor,) = random.choices(others, [unit.fitness + math.ulp(1) for unit in others])
        prompts = genes.prompts.apply(Diff({self.key: donor.genes.prompts.get(self.key)}))
        pool = [*dict.fromkeys([*genes.examples, *self.winner.workings])]
        examples = tuple(random.sample(pool, len(genes.examples)))
        return PromptGenome(prompts, genes.mutation, examples)

    async def apply(self, mutation: str, style: str = "") -> PromptGenome:
        """Rewrite the task prompt by a mutation prompt, which the child inherits."""
        current = f"<instructions>\n{self.winner.genes.prompts.get(self.key, '')}\n</instructions>"
        return replace(await self._rewrite(mutation, style, current), mutation=mutation)

    async def _apply_new(self, *paragraphs: str) -> PromptGenome:
        """Ask for a new mutation prompt, and apply it."""
        mutation = await self.routine.ask_for(parse_new_text, *paragraphs, _ONE_SENTENCE)
        return await self.apply(truncate(mutation, LISTED_CHARS))

    async def _rewrite(self, *paragraphs: str) -> PromptGenome:
        genes = self.winner.genes
        prompts = await self.routine.rewrite(genes.prompts, self.key, *paragraphs)
        return replace(genes, prompts=prompts)

    def _format_problem(self) -> str:
        return f"<problem>\n{self.routine.start.artifact.get(self.key, '')}\n</problem>"

    def _format_list(self, units: Sequence[ScoredGenome]) -> str:
        """List the units' prompts. Of several that are nearly the same, list only the last."""
        kept: list[str] = []
        for unit in reversed(units):
            if is_new(text := unit.genes.prompts.get(self.key, ""), kept, MAX_SIMILARITY):
                kept.append(text)
        texts = [truncate(text, LISTED_CHARS) for text in kept][:MAX_LISTED][::-1]
        return "\n".join(f"<instructions>\n{text}\n</instructions>" for text in texts)


# The methods of `PromptMutator`, in the paper's order. The history names them as authors.
OPERATORS = (
    "afresh", "first_order", "distribution", "ranking", "lineage", "new_mutation", "hyper_mutation",
    "lamarckian", "crossover",
)  # fmt: skip


class PromptBreeder(Routine[PromptBreederState]):
    async def begin(self) -> None:
        """Use the paper's sizes, unless the budget could not measure the population four times."""
        state, settings, left = self.state, self.settings, self.steps_left
        left = POPULATION * SAMPLE * MIN_GENERATIONS if left is None else left
        sample = settings.sample or min(SAMPLE, max(MIN_SAMPLE, math.isqrt(left)))
        state.sample = min(sample, len(self.training))
        affordable = left // (state.sample * MIN_GENERATIONS)
        state.size = settings.population or min(POPULATION, max(MIN_POPULATION, affordable))
        genes = PromptGenome(self.start.artifact, self.random.choice(MUTATION_PROMPTS))
        state.units.append(await self._evaluate(genes, self.start))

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
        free = [index for index in range(len(state.units)) if index not in state.busy]
        pair = sorted(self.random.sample(free, 2), key=lambda index: -state.units[index].fitness)
        state.busy.update(pair)
        if child := await self.catch_rejection(self._breed(state.units[pair[0]])):
            state.units[pair[1]] = child
        state.busy.difference_update(pair)

    async def _seed(self) -> ScoredGenome:
        """Make a unit of the first population. If the reply is unusable, copy the start's."""
        first, mutation = self.state.units[0], self.random.choice(MUTATION_PROMPTS)
        start = ScoredGenome(PromptGenome(self.start.artifact, ""), 0)
        mutator = PromptMutator(self, start, self._choose_key())
        style = self.random.choice(THINKING_STYLES)
        if genes := await self.catch_rejection(mutator.apply(mutation, style)):
            return await self._evaluate(genes, self.propose(self.start, genes.prompts, "seed"))
        return replace(first, genes=replace(first.genes, mutation=mutation))

    async def _breed(self, winner: ScoredGenome) -> ScoredGenome:
        operator = self.random.choice(OPERATORS)
        genes = await getattr(PromptMutator(self, winner, self._choose_key()), operator)()
        examples = [*dict.fromkeys([*genes.examples, *winner.workings])][: self.settings.examples]
        genes = replace(genes, examples=tuple(examples))
        self.check(artifact := self._artifact(genes))
        parent = Proposal(self._artifact(winner.genes), winner.number)
        return await self._evaluate(genes, self.propose(parent, artifact, operator))

    async def _evaluate(self, genes: PromptGenome, proposal: Proposal) -> ScoredGenome:
        state, tasks = self.state, self.problem.tasks
        rollouts = await self.run(proposal.artifact, self.sample(state.sample))
        scores = collect_scores(rollouts)
        # Without its chat or its attachments, a task's text would teach a false pair.
        plain = (r for r in rollouts if tasks[r.task].is_plain_text)
        quotable = (r for r in plain if not find_private_values(tasks[r.task]))
        right = (format_example(tasks[r.task].prompt, r.output) for r in quotable if r.reward == 1)
        workings = [each for each in right if len(each) <= MAX_EXAMPLE_CHARS][:KEPT_WORKINGS]
        unit = ScoredGenome(genes, mean_score(scores), proposal.number, workings)
        if not state.elites or unit.fitness > state.elites[-1].fitness:
            state.elites = [*state.elites, unit][-MAX_LISTED:]
        self.admit(proposal, scores, "training")
        return unit

    def _choose_key(self) -> str:
        keys: list[str] = [*self.start.artifact] or [self.problem.default_key]
        return self.random.choice(keys)

    def _artifact(self, genes: PromptGenome) -> Artifact:
        key = self.problem.default_key
        text = reduce(insert_example_block, genes.examples, genes.prompts.get(key, ""))
        return genes.prompts.apply(Diff({key: text}))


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
