"""How a run answers a task: by `run` alone, under a solver, or as a result's recipe says."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from evograft.agents.solvers import Reflexion
from evograft.agents.wrappers import PROMPT, Wrapper
from evograft.core.artifact import RECIPE, Artifact
from evograft.core.errors import InputError, unknown_name
from evograft.core.protocols import Reach, Solver, Strategy
from evograft.core.records import rebuild
from evograft.core.task import Task
from evograft.core.trajectory import Answer, Trajectory
from evograft.engine.faults import Failed
from evograft.executors.threads import here
from evograft.methods.parts import Problem
from evograft.methods.registry import METHODS, method_named
from evograft.scoring.base import Scorer
from evograft.strategies.tree import Tree


def in_a_copy(run: Callable[[Path, Task], Any]) -> Callable[[Tree, Task], Any]:
    """The copy is made inside the call, so a replayed call makes none."""

    async def finishing(output: Awaitable[Any], copy: ExitStack) -> Any:
        with copy:
            return await output

    def staged(tree: Tree, task: Task) -> Any:
        with ExitStack() as copy:
            output = run(copy.enter_context(tree.staged(task)), task)
            return finishing(output, copy.pop_all()) if inspect.isawaitable(output) else output

    return staged


def solver_given(solver: Any, problem: Problem) -> Wrapper | None:
    """One that is given by name has the reflector for its model."""
    if isinstance(solver, Reflexion) and isinstance(solver.check, Scorer):
        _require_no_gold(solver.check, problem.tasks)
    if solver is None or isinstance(solver, Wrapper):
        return solver
    method = method_named(solver) if isinstance(solver, str) and solver in METHODS else None
    if not method or not method.wrapper or not _serves_any_search(solver):
        names = [*filter(_serves_any_search, METHODS)]
        raise unknown_name("solver", solver, names)
    return method.wrapper(problem.model, method.settings())


def _require_no_gold(check: Scorer, tasks: Sequence[Task]) -> None:
    try:
        check.check(replace(task, gold=None) for task in tasks)
    except InputError:
        raise InputError(
            "Reflexion's check is not given the gold answer, since you will not have it when you "
            "use the result. Give a check that needs none, or leave it out: the model then judges."
        ) from None


def _serves_any_search(name: str) -> bool:
    return method_named(name).kind == "solver" and method_named(name).trains == "never"


def solver_of(problem: Problem, given: Wrapper | None, recipe: Wrapper | None) -> Solver:
    strategy, home = problem.strategy, problem.home

    async def plain(artifact: Artifact, task: Task, reach: Reach) -> str:
        text = strategy.render(artifact)
        output = await reach.effect("run", text, problem.as_given_to_run(task, text))
        if output is None:
            raise Failed("`run` returned None")
        return output if isinstance(output, str) else Answer.of(rebuild(Trajectory, output))

    usual = given.around(plain, home) if given else plain
    if recipe is None:
        return usual

    async def from_prompt(artifact: Artifact, task: Task, reach: Reach) -> str:
        return await usual(Artifact({home: artifact[PROMPT]}), task, reach)

    cooked = recipe.around(from_prompt, PROMPT)

    async def either(artifact: Artifact, task: Task, reach: Reach) -> str:
        return await (cooked if RECIPE in artifact else usual)(artifact, task, reach)

    return either


def rendered(strategy: Strategy, artifact: Artifact) -> Any:
    return dict(artifact.harness) if RECIPE in artifact else strategy.render(artifact.harness)


def require_one_text(problem: Problem) -> None:
    start = problem.start
    if len(start) != 1 or problem.strategy.render(start) != start[problem.home]:
        instead = f" Or pick another method, and give {problem.method} as its solver."
        raise InputError(
            f"{problem.method} starts from one prompt, not from a folder or several parts. "
            f"Give it one text.{instead * _serves_any_search(problem.method)}"
        )


def off_the_loop(lookups: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    return {name: partial(here, function) for name, function in lookups.items()}
