"""Self-Refine and Reflexion as methods: a run measures the start without the solver and with it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from evograft.agents.solvers import MOST_ROUNDS, Reflexion, SelfRefine
from evograft.agents.wrappers import PROMPT, Wrapper
from evograft.core.artifact import Artifact
from evograft.core.settings import real, whole
from evograft.methods.parts import Method, Parts, Problem
from evograft.methods.routine import Proposal, Routine, Stateless


class _Adopt(Routine[Stateless]):
    recipe: Artifact

    async def turn(self) -> None:
        name = self.problem.method
        proposal = Proposal(self.recipe, 1, name, f"Answer with {name}")
        self.commit(proposal, "There is nothing to search for.")
        self.end()


def adopting(problem: Problem, wrapper: Wrapper, more: Mapping[str, str] | None = None) -> Parts:
    routine = _Adopt(problem, Stateless())
    routine.recipe = problem.as_recipe({PROMPT: problem.start[problem.home], **(more or {})})
    return routine.parts(wrapper=wrapper, searches=False)


@dataclass(frozen=True)
class _Solver:
    kind: type[Wrapper]

    def wrapper(self, model: Any, settings: Any) -> Wrapper:
        return self.kind(model, **vars(settings))

    def assemble(self, problem: Problem) -> Parts:
        return adopting(problem, self.wrapper(problem.model, problem.settings))


@dataclass(frozen=True)
class RefineSettings:
    rounds: int = whole(4, high=MOST_ROUNDS)


@dataclass(frozen=True)
class ReflexionSettings:
    trials: int = whole(5, high=MOST_ROUNDS)
    lessons: int = whole(3, high=MOST_ROUNDS)
    success: float = real(1.0)


SELF_REFINE = Method(
    kind="solver",
    evolves="one answer, by critique and revision",
    feedback="the model's own review, with no score",
    pick_when="the model can spot faults that it does not avoid, and an answer may take 9 calls",
    departures=("The critic is the reflector, which is the answering model unless you name one.",),
    settings=RefineSettings,
    wrapper=_Solver(SelfRefine).wrapper,
    on_tasks=_Solver(SelfRefine).assemble,
)
REFLEXION = Method(
    kind="solver",
    evolves="lessons about one task, for its next attempts",
    feedback="the model's own judgement of each attempt, or a check of yours",
    pick_when="an answer can be checked without the gold, as with tests for code",
    departures=("It is never told the run's reward, which you will not have when you use it.",),
    settings=ReflexionSettings,
    wrapper=_Solver(Reflexion).wrapper,
    on_tasks=_Solver(Reflexion).assemble,
)
