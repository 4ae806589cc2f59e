"""PromptBreeder's nine operators, each of which makes new genes from those of a winner."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import Rejected
from evograft.core.examples import marked
from evograft.core.text import trimmed, words
from evograft.methods.routine import Routine
from evograft.operators.ask import new_text
from evograft.operators.examples import worked_answer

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


@dataclass(frozen=True)
class Genes:
    """`examples` are right workings, as they are shown."""

    prompts: Artifact
    mutation: str
    examples: tuple[str, ...] = ()


@dataclass(frozen=True)
class Unit:
    genes: Genes
    fitness: float
    number: int = 0
    workings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Breeding:
    """What an operator works from. `key` is the task prompt that it changes."""

    routine: Routine[Any]
    winner: Unit
    key: str
    population: Sequence[Unit] = ()
    elites: Sequence[Unit] = ()

    @property
    def problem(self) -> str:
        start = self.routine.start.artifact.get(self.key, "")
        return f"<problem>\n{start}\n</problem>"

    async def written(self, *paragraphs: str) -> Genes:
        genes = self.winner.genes
        prompts = await self.routine.rewrite(genes.prompts, self.key, *paragraphs)
        return replace(genes, prompts=prompts)

    async def mutated_by(self, mutation: str, style: str = "") -> Genes:
        current = f"<instructions>\n{self.winner.genes.prompts.get(self.key, '')}\n</instructions>"
        return replace(await self.written(mutation, style, current), mutation=mutation)

    async def new_mutation(self, *paragraphs: str) -> str:
        order = "Reply with that one sentence inside <new>...</new>."
        return trimmed(await self.routine.ask_for(new_text, *paragraphs, order), LISTED_CHARS)

    def listed(self, units: Sequence[Unit]) -> str:
        """Of prompts that are nearly the same, the last is shown."""
        kept: dict[str, set[str]] = {}
        for unit in reversed(units):
            said = set(words(text := unit.genes.prompts.get(self.key, "")))
            if all(len(said & other) < ALIKE * len(said | other) for other in kept.values()):
                kept[text] = said
        texts = [trimmed(text, LISTED_CHARS) for text in kept][:MOST_LISTED][::-1]
        return "\n".join(f"<instructions>\n{text}\n</instructions>" for text in texts)


async def afresh(it: Breeding) -> Genes:
    return await it.written(it.problem, "Write new instructions for this problem.")


async def first_order(it: Breeding) -> Genes:
    return await it.mutated_by(it.winner.genes.mutation)


async def distribution(it: Breeding) -> Genes:
    shuffled = it.routine.random.sample(it.population, len(it.population))
    return await it.written(it.listed(shuffled), "Write one more that is unlike all of these.")


async def ranking(it: Breeding) -> Genes:
    ordered = it.listed(sorted(it.population, key=lambda unit: unit.fitness))
    return await it.written(ordered, "These run from worst to best. Write a still better one.")


async def lineage(it: Breeding) -> Genes:
    return await it.written(it.listed(it.elites), "Each was the best of its day. Write the next.")


async def new_mutation(it: Breeding) -> Genes:
    style = it.routine.random.choice(THINKING_STYLES)
    order = "In that spirit, write a sentence that tells someone how to improve an instruction."
    return await it.mutated_by(await it.new_mutation(it.problem, style, order))


async def hyper_mutation(it: Breeding) -> Genes:
    order = "That sentence tells someone how to improve an instruction. Write a better one."
    return await it.mutated_by(await it.new_mutation(it.winner.genes.mutation, order))


async def lamarckian(it: Breeding) -> Genes:
    routine = it.routine
    task = routine.problem.tasks[routine.random.choice(routine.training)]
    given = [marked(task.prompt, answer)] if (answer := worked_answer(task)) else []
    if not (workings := it.winner.workings or given):
        raise Rejected("no_example", "no right answer is known yet")
    order = "Write the instructions that would lead to this right answer, and to others like it."
    return await it.written(routine.random.choice(workings), order)


async def crossover(it: Breeding) -> Genes:
    random, genes = it.routine.random, it.winner.genes
    others = [unit for unit in it.population if unit is not it.winner]
    (donor,) = random.choices(others, [unit.fitness + math.ulp(1) for unit in others])
    prompts = genes.prompts.apply(Diff({it.key: donor.genes.prompts.get(it.key)}))
    pool = [*dict.fromkeys([*genes.examples, *it.winner.workings])]
    return Genes(prompts, genes.mutation, tuple(random.sample(pool, len(genes.examples))))


OPERATORS: Sequence[Callable[[Breeding], Awaitable[Genes]]] = (
    afresh, first_order, distribution, ranking, lineage, new_mutation, hyper_mutation, lamarckian,
    crossover,
)  # fmt: skip
