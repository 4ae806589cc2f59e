"""Self-Refine and Reflexion as methods: a run measures the start without the solver and with it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from evograft.agents.solvers import MAX_ROUNDS, Reflexion, SelfRefine, SolverWrapper
from evograft.core.settings import real, whole
from evograft.methods.base import Method, MethodParts, TaskProblem
from evograft.methods.routine import assemble_solver


@dataclass(frozen=True)
class _SolverFactory:
    kind: type[SolverWrapper]

    def wrapper(self, model: Any, settings: Any) -> SolverWrapper:
        return self.kind(model, **vars(settings))

    def assemble(self, problem: TaskProblem) -> MethodParts:
        return assemble_solver(problem, self.wrapper(problem.model, problem.settings))


@dataclass(frozen=True)
class SelfRefineSettings:
    rounds: int = whole(4, high=MAX_ROUNDS)


@dataclass(frozen=True)
class ReflexionSettings:
    trials: int = whole(5, high=MAX_ROUNDS)
    lessons: int = whole(3, high=MAX_ROUNDS)
    success: float = real(1.0)


SELF_REFINE = Method(
    kind="solver",
    evolves="one answer, by critique and revision",
    feedback="the model's own review, with no score",
    pick_when="the model can spot faults that it does not avoid, and an answer may take 9 calls",
    departures=("The critic is the reflector, which is the answering model unless you name one.",),
    settings=SelfRefineSettings,
    wrapper=_SolverFactory(SelfRefine).wrapper,
    on_tasks=_SolverFactory(SelfRefine).assemble,
)
REFLEXION = Method(
    kind="solver",
    evolves="lessons about one task, for its next attempts",
    feedback="the model's own judgement of each attempt, or a check of yours",
    pick_when="an answer can be checked without the gold, as with tests for code",
    departures=("It is never told the run's reward, which you will not have when you use it.",),
    settings=ReflexionSettings,
    wrapper=_SolverFactory(Reflexion).wrapper,
    on_tasks=_SolverFactory(Reflexion).assemble,
)
