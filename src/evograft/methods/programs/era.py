"""ERA: pick any node of the tree by rank and visits, rewrite it, and keep everything."""

from __future__ import annotations

from dataclasses import dataclass

from evograft.core.settings import real
from evograft.methods.parts import Method, ProgramParts, ProgramProblem
from evograft.search.archives.ranks import Ranks


@dataclass(frozen=True)
class Settings:
    exploration: float = real(1.0, 0, 1_000)


def assemble(problem: ProgramProblem) -> ProgramParts:
    return ProgramParts(Ranks(problem.settings.exploration))


METHOD = Method(
    evolves="a program, by whole rewrites in a tree",
    feedback="only the order of the scores",
    pick_when="scores are on an awkward scale, and the program is short enough to rewrite",
    departures=(
        "Visits are counted when a node is chosen, so that parallel workers spread out.",
        "A program of over 12,000 characters is edited, not rewritten.",
        "The prompt also shows the evaluator's feedback and the parent's error.",
    ),
    settings=Settings,
    on_programs=assemble,
)
