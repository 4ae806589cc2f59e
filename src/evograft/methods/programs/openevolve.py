"""OpenEvolve: take an island, sample a parent and inspirations, edit, evaluate, insert, migrate."""

from __future__ import annotations

from evograft.methods.parts import Method, ProgramParts, ProgramProblem
from evograft.search.archives.islands import Islands
from evograft.search.archives.layout import Layout


def assemble(problem: ProgramProblem) -> ProgramParts:
    return ProgramParts(Islands(problem.settings))


METHOD = Method(
    evolves="a program, in grids on a ring of islands",
    feedback="an evaluator's metrics and artifacts",
    pick_when="you have an OpenEvolve project, or thousands of calls and a use for variety",
    departures=(
        "A diff applies whole or not at all, and an unusable reply gets a second request.",
        "A failed program has no score and enters no island.",
        "The prompts are ours. There is no novelty check by embedding.",
    ),
    settings=Layout,
    on_programs=assemble,
)
