"""FM-Agent, rebuilt from its report: a cold start, then mutation and crossover on islands."""

from __future__ import annotations

from functools import partial

from evograft.core.protocols import Context, Operator
from evograft.core.steps import Outcome, Step
from evograft.methods.parts import Method, ProgramParts, ProgramProblem
from evograft.operators.rate import rate
from evograft.operators.recall import GIVEN, recall
from evograft.search.archives.clusters import CROSSOVER, JUDGE, MUTATE, SEED, Clusters, Settings

RECALLED = 2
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


async def vary(order: str, problem: ProgramProblem, step: Step, context: Context) -> Outcome:
    told, knowledge = step.inputs, ""
    if problem.has_notes:
        query = "\n".join([problem.coder.goal, *told["notes"].values(), told["feedback"], order])
        knowledge = await recall(context, [query], RECALLED, GIVEN)
    return await problem.coder.write(step, context, order, {"From the knowledge base": knowledge})


async def seed(problem: ProgramProblem, step: Step, context: Context) -> Outcome:
    order = _SEED.format(strategy=_STRATEGIES[step.inputs["strategy"]])
    if variant := step.inputs["variant"]:
        order += _VARIANT.format(count=variant + 1)
    return await vary(order, problem, step, context)


def assemble(problem: ProgramProblem) -> ProgramParts:
    operators: dict[str, Operator] = {
        SEED: partial(seed, problem),
        MUTATE: partial(vary, _MUTATE, problem),
        CROSSOVER: partial(vary, _CROSSOVER, problem),
        JUDGE: partial(rate, problem.coder),
    }
    return ProgramParts(Clusters(problem.settings), operators)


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
    settings=Settings,
    takes_notes=True,
    on_programs=assemble,
)
