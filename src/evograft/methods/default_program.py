"""The default for programs: a greedy archive, repairs, and grafts that cost no call."""

from __future__ import annotations

from evograft.core.errors import InputError
from evograft.methods.parts import ProgramParts, ProgramProblem
from evograft.operators.write import Write
from evograft.search.population.elites import Elites
from evograft.search.population.members import EDIT, REPAIR, REWRITE


def assemble(problem: ProgramProblem) -> ProgramParts:
    if problem.settings:
        raise InputError(
            f"The default method takes no settings. Remove {', '.join(problem.settings)}."
        )
    shared = problem.program, problem.writers, problem.goal
    operators = {
        EDIT: Write("edit", *shared),
        REWRITE: Write("rewrite", *shared, whole=True),
        REPAIR: Write("repair", *shared),
    }
    return ProgramParts(Elites(), operators)
