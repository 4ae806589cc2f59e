"""LoongFlow: plan with the lineage at hand, execute the plan, summarise what came of it."""

from __future__ import annotations

from functools import partial

from evograft.core.notes import PLAN
from evograft.core.protocols import Context, Operator
from evograft.core.steps import Outcome, Step
from evograft.methods.parts import Method, ProgramParts, ProgramProblem
from evograft.operators.recall import GIVEN, recall
from evograft.search.archives.cycles import EXECUTE, REFINE, REFLECTION, SUMMARISE, Cycles, Settings
from evograft.search.archives.lineages import QUERIES

RECALLED = 2
_PLAN = """\
Plan the next version of the current program, which is solution {number}. Outline three different \
ideas in a line each. Then choose one, and expand it into steps that a programmer can follow. \
Write no code."""
_MAY_ASK = f"""\
To see what was tried before you plan, reply instead with only lines like `LOOK UP: ancestors 7`. \
You may look up {QUERIES}."""
_EXECUTE = "Write the next version of the current program, as the plan says."
_REFINE = "The current program was written from the plan, and falls short. Mend or improve it."
_SUMMARISE = """\
The current program was written from the plan, starting from the other program. Its outcome is \
labelled {label}. In at most 150 words, reflect for later planners: was the plan or its execution \
the cause, and what should they keep or avoid? Write no code."""


async def plan(problem: ProgramProblem, step: Step, context: Context) -> Outcome:
    told, notes = step.inputs, ""
    if problem.has_notes:
        notes = await recall(context, [f"{problem.coder.goal}\n{told['lineage']}"], RECALLED, GIVEN)
    order = _PLAN.format(number=told["number"]) + f"\n{_MAY_ASK}" * told["may_ask"]
    sections = {"Notes": notes, "From the record of solutions": told["lineage"]}
    return Outcome(notes={PLAN: await problem.coder.say(step, context, order, sections)})


async def execute(order: str, problem: ProgramProblem, step: Step, context: Context) -> Outcome:
    sections = {
        "The plan": step.inputs[PLAN],
        "The result to beat": step.inputs["to_beat"],
        "Attempts at this plan that fell short": step.inputs["failures"],
    }
    return await problem.coder.write(step, context, order, sections)


async def summarise(problem: ProgramProblem, step: Step, context: Context) -> Outcome:
    order, sections = _SUMMARISE.format(label=step.inputs["label"]), {"The plan": step.inputs[PLAN]}
    return Outcome(notes={REFLECTION: await problem.coder.say(step, context, order, sections)})


def assemble(problem: ProgramProblem) -> ProgramParts:
    operators: dict[str, Operator] = {
        PLAN: partial(plan, problem),
        EXECUTE: partial(execute, _EXECUTE, problem),
        REFINE: partial(execute, _REFINE, problem),
        SUMMARISE: partial(summarise, problem),
    }
    return ProgramParts(Cycles(problem.settings), operators)


METHOD = Method(
    evolves="a program, with the plan and reflection of each version",
    feedback="metrics and errors, and its own reflections along a lineage",
    pick_when="progress takes reasoning more than tuning, and the model is a strong planner",
    departures=(
        "Its formulas take a score as a share of the `target` setting, so any metric will do.",
        "The planner asks in plain lines, not tool calls, and outlines and expands in one reply.",
        "The executing agent is a chain of up to two refinements, each evaluated.",
        "Exploration is fourfold when scores move by under 0.001, which upstream cannot reach.",
        "Only failures stay off the islands. The staged variant for ML is not included.",
    ),
    settings=Settings,
    takes_notes=True,
    on_programs=assemble,
)
