"""ASI-Evolve: learn from the notes, design a change, run the experiment, analyse what it showed."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from evograft.core.errors import Rejected
from evograft.core.protocols import Context
from evograft.core.steps import Outcome, Step
from evograft.methods.parts import Method, ProgramParts, ProgramProblem
from evograft.operators.rate import rate
from evograft.operators.recall import GIVEN, recall
from evograft.search.archives.experiments import (
    ANALYSE,
    ANALYSIS,
    BRIEF,
    DESIGN,
    MANAGE,
    Experiments,
    Settings,
)

_MANAGE = """\
Researchers are about to improve this program, one experiment at a time. Write them a brief of at \
most 200 words: what decides the score, which kinds of change are worth trying, and what to \
avoid. Write no code."""
_DESIGN = """\
Design the next experiment, as a change to the current program. Build on what the analyses found. \
Give the change a short name, and say why it should work."""
_ANALYSE = """\
The current program has just been evaluated. In at most 150 words, draw the lesson for later \
experiments: what its result shows, why it did better or worse than any other program above, and \
what to try next. Write no code."""


async def manage(problem: ProgramProblem, step: Step, context: Context) -> Outcome:
    return Outcome(notes={BRIEF: await problem.coder.say(step, context, _MANAGE)})


async def design(problem: ProgramProblem, step: Step, context: Context) -> Outcome:
    settings, cognition = problem.settings, ""
    if problem.has_notes:
        queries = [query or problem.coder.goal for query in step.inputs["queries"]]
        how = {"by": "meaning", "min_similarity": settings.min_similarity}
        cognition = await recall(context, queries, settings.cognition_items, GIVEN, **how)
    sections = {"The brief": step.inputs[BRIEF], "What is known of this field": cognition}
    return await problem.coder.write(step, context, _DESIGN, sections, then_whole=True)


async def analyse(problem: ProgramProblem, step: Step, context: Context) -> Outcome:
    notes = {ANALYSIS: await problem.coder.say(step, context, _ANALYSE)}
    if problem.settings.judge and step.inputs["metrics"]:
        with suppress(Rejected):  # the analysis is paid for
            notes |= (await rate(problem.coder, step, context)).notes
    return Outcome(notes=notes)


def assemble(problem: ProgramProblem) -> ProgramParts:
    roles = {MANAGE: manage, DESIGN: design, ANALYSE: analyse}
    operators = {name: partial(role, problem) for name, role in roles.items()}
    return ProgramParts(Experiments(problem.settings), operators)


METHOD = Method(
    evolves="a program, with an analysis of every experiment",
    feedback="metrics and logs, a model's analysis of them, and your notes and papers",
    pick_when="evaluations cost far more than calls, and you have reading on the problem",
    departures=(
        "Visits count from the first draw. Upstream's UCB1 stays random in a fresh run.",
        "A failure counts as the worst score, not as 0, and a judge mixes with a scaled score.",
        "A program is never truncated. Edits match whole lines, not any substring.",
        "The manager writes one brief for the researchers, not each role's prompt.",
        "Without the memory extra, notes are found by keywords.",
    ),
    settings=Settings,
    takes_notes=True,
    on_programs=assemble,
)
