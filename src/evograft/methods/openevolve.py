"""OpenEvolve: take an island, sample a parent and inspirations, edit, evaluate, insert, migrate."""

from __future__ import annotations

from evograft.methods.parts import ProgramParts, ProgramProblem
from evograft.operators.write import writing
from evograft.search.population.islands import Islands
from evograft.search.population.layout import Layout


def assemble(problem: ProgramProblem) -> ProgramParts:
    operators = writing(problem.program, problem.writers, problem.goal)
    return ProgramParts(Islands(Layout.of(problem.settings)), operators)
