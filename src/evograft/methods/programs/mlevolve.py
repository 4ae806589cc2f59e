"""MLEvolve: select a node, generate a child, review its code, run it, backpropagate."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from evograft.core.artifact import Artifact
from evograft.core.errors import Rejected
from evograft.core.notes import PLAN
from evograft.core.parsing import declines, says
from evograft.core.protocols import Context, Operator
from evograft.core.steps import Outcome, Step
from evograft.methods.parts import Method, ProgramParts, ProgramProblem
from evograft.operators.ask import unreadable
from evograft.operators.recall import GIVEN, recall
from evograft.operators.write import Coder
from evograft.search.archives import expansions
from evograft.search.archives.graph import Graph, Settings
from evograft.search.archives.lessons import FIX, REGRESSION, SUCCESS
from evograft.strategies.program.replies import has_edits

RECALLED = 2
_STAGES = "its stages, such as the preparation of data, the model and its training"
_DRAFT = f"""\
Write a new solution with the current program's interface, by an approach that no earlier draft \
took. Work through {_STAGES}, one by one. Keep it simple: it will be refined."""
_DEBUG = "The current program fails. Find the cause of its error and mend that, keeping its plan."
_IMPROVE = f"Plan an improvement to the current program, in one to three of {_STAGES}."
_BOLD = "Small changes have stopped paying here, so plan a different technique, not new settings."
_EVOLUTION = "This line of work has stalled. Find what its steps show, and plan a way on from that."
_FUSION = "This line of work has stalled. Plan to bring in what works in the other programs."
_AGGREGATION = """\
Each other program is the best of one line of work, and all have stalled. Write a new solution, \
with the current program's interface, that joins their strengths."""
_PLAN_ONLY = "Give the plan in at most 150 words, with its reason. Write no code."
_FOLLOW = "Carry out the plan."
_REVIEW = """\
Review the current program before it runs. Look only for faults that would crash it or make its \
score false, such as a wrong call or training on what it is tested on. If it has none, reply \
APPROVED and nothing else. Otherwise mend them."""


async def draft(problem: ProgramProblem, step: Step, context: Context) -> Outcome:
    coder, hints = problem.coder, ""
    if problem.has_notes:
        hints = await recall(context, [coder.goal or step.inputs["metrics"]], 2 * RECALLED, GIVEN)
    sections = {"Hints": hints, "Earlier drafts": step.inputs["steps"]}
    return await coder.write(step, context, _DRAFT, sections)


async def debug(problem: ProgramProblem, step: Step, context: Context) -> Outcome:
    fixes = await recall(context, [step.inputs["error"]], RECALLED, {"kind": FIX})
    sections = {"How similar errors were mended": fixes}
    return await problem.coder.write(step, context, _DEBUG, sections, attempts=3)


async def planned(order: str, problem: ProgramProblem, step: Step, context: Context) -> Outcome:
    """Improvement, evolution and fusion: a plan that draws on the memory, and then a diff."""
    coder, told = problem.coder, step.inputs
    query = ["\n".join([*told["notes"].values(), told["feedback"], told["metrics"]])]
    sections = {
        "Changes that helped": await recall(context, query, RECALLED, {"kind": SUCCESS}),
        "Changes that did harm": await recall(context, query, RECALLED, {"kind": REGRESSION}),
        "The steps that led to the current program": told.get("steps", ""),
    }
    orders = filter(None, [order, told.get("bold") and _BOLD, _PLAN_ONLY])
    plan = await coder.say(step, context, " ".join(orders), sections)
    step = replace(step, inputs={**told, "shown_notes": []})
    written = await coder.write(step, context, _FOLLOW, {"The plan": plan})
    return replace(written, notes={**written.notes, PLAN: plan})


async def aggregation(problem: ProgramProblem, step: Step, context: Context) -> Outcome:
    return await problem.coder.write(step, context, _AGGREGATION)


async def reviewed(generate: Operator, coder: Coder, step: Step, context: Context) -> Outcome:
    """A review that fails or cannot be applied leaves the child as it was written."""
    outcome = await generate(step, context)
    if (diff := outcome.diff) and diff.changes:
        child = Step(step.operator, step.artifact.apply(diff))
        read, order = partial(_mended, coder, child.artifact), coder.form(whole=False)
        try:
            mended = await coder.ask_for(read, child, context, f"{_REVIEW}\n{order}")
            diff = replace(diff, changes={**diff.changes, **mended})
        except Rejected as fault:
            if fault.reason not in ("budget", "lost", "failed"):
                reason = f"{diff.reason} (Its review could not be used: {fault.reason}.)"
                diff = replace(diff, reason=reason.strip())
        return replace(outcome, diff=diff)
    return outcome


def _mended(coder: Coder, child: Artifact, reply: str) -> Mapping[str, str | None]:
    if has_edits(reply):
        return coder.read(child, reply).changes
    if not says(reply, "APPROVED") and not declines(reply):
        raise unreadable("APPROVED or SEARCH/REPLACE block", reply)
    return {}


def assemble(problem: ProgramProblem) -> ProgramParts:
    operators: dict[str, Operator] = {
        expansions.DRAFT: partial(draft, problem),
        expansions.DEBUG: partial(debug, problem),
        expansions.IMPROVE: partial(planned, _IMPROVE, problem),
        expansions.EVOLUTION: partial(planned, _EVOLUTION, problem),
        expansions.FUSION: partial(planned, _FUSION, problem),
        expansions.AGGREGATION: partial(aggregation, problem),
    }
    if problem.settings.review:
        operators = {k: partial(reviewed, each, problem.coder) for k, each in operators.items()}
    return ProgramParts(Graph(problem.settings, problem.ensemble), operators, recalls=True)


METHOD = Method(
    evolves="whole solutions, in several branches that borrow from each other",
    feedback="metrics and errors, and a memory of which plans helped",
    pick_when="there are several quite different ways to solve it, as with a table to predict",
    departures=(
        "Its schedule follows the share of the budget that is spent, not hours.",
        "The evaluator computes the metric, so no model parses output or reviews perfect scores.",
        "The root is your start. A draft takes one call, not one for each stage.",
        "The memory holds each plan with its diff, not a model's summary of the code.",
        "Ensembles need the ML evaluator. Each is evaluated as a child, and wins only on merit.",
    ),
    settings=Settings,
    takes_notes=True,
    on_programs=assemble,
)
