"""OpenEvolve: take an island, sample a parent and inspirations, edit, evaluate, insert, migrate."""

from __future__ import annotations

from evograft.methods.parts import ProgramParts, ProgramProblem
from evograft.operators.write import Write
from evograft.search.population.islands import Islands
from evograft.search.population.layout import Layout
from evograft.search.population.members import EDIT, REPAIR, REWRITE


def assemble(problem: ProgramProblem) -> ProgramParts:
    layout = Layout.of(problem.settings)
    shared = problem.program, problem.writers, problem.goal
    operators = {
        EDIT: Write("edit", *shared),
        REWRITE: Write("rewrite", *shared, whole=True),
        # The method has no debugging. This is for a start that fails, and so is nobody's parent.
        REPAIR: Write("repair", *shared, whole=not layout.diff_based_evolution),
    }
    return ProgramParts(Islands(layout), operators)
