"""Reflexion: the model retries one task, with lessons from its failed attempts.

A run only measures the start with the solver and without. The solver is `evograft.Reflexion`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from evograft.agents.solvers import MAX_ROUNDS, Reflexion
from evograft.methods import Method, real, whole
from evograft.methods.routine import assemble_solver


@dataclass(frozen=True)
class ReflexionSettings:
    trials: int = whole(5, high=MAX_ROUNDS)
    lessons: int = whole(3, high=MAX_ROUNDS)
    success: float = real(1.0)


def make_solver(model: Any, settings: ReflexionSettings) -> Reflexion:
    return Reflexion(model, **vars(settings))


METHOD = Method(
    kind="solver",
    evolves="lessons about one task, for its next attempts",
    feedback="the model's own judgement of each attempt, or a check of yours",
    pick_when="an answer can be checked without the gold, as with tests for code",
    departures=("It is never told the run's reward, which you will not have when you use it.",),
    settings=ReflexionSettings,
    wrapper=make_solver,
    on_tasks=lambda problem: assemble_solver(problem, make_solver(problem.model, problem.settings)),
)
