"""The default for programs: a greedy archive, repairs, and grafts that cost no call."""

from __future__ import annotations

from evograft.core.errors import InputError
from evograft.methods.parts import ProgramParts, ProgramProblem
from evograft.operators.write import writing
from evograft.search.population.elites import Elites


def assemble(problem: ProgramProblem) -> ProgramParts:
    if problem.settings:
        raise InputError(
            f"The default method takes no settings. Remove {', '.join(problem.settings)}."
        )
    operators = writing(problem.program, problem.writers, problem.goal)
    return ProgramParts(Elites(), operators)
