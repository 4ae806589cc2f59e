"""Self-Refine: the model critiques and revises one answer.

A run only measures the start with the solver and without. The solver is `evograft.SelfRefine`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from evograft.agents.solvers import MAX_ROUNDS, SelfRefine
from evograft.methods import Method, whole
from evograft.methods.routine import assemble_solver


@dataclass(frozen=True)
class SelfRefineSettings:
    rounds: int = whole(4, high=MAX_ROUNDS)


def make_solver(model: Any, settings: SelfRefineSettings) -> SelfRefine:
    return SelfRefine(model, **vars(settings))


METHOD = Method(
    kind="solver",
    evolves="one answer, by critique and revision",
    feedback="the model's own review, with no score",
    pick_when="the model can spot faults that it does not avoid, and an answer may take 9 calls",
    departures=("The critic is the reflector, which is the answering model unless you name one.",),
    settings=SelfRefineSettings,
    wrapper=make_solver,
    on_tasks=lambda problem: assemble_solver(problem, make_solver(problem.model, problem.settings)),
)
