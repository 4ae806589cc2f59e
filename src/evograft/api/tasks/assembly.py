"""Puts a method's parts together with the user's functions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from evograft.agents.wrappers import Wrapper
from evograft.api.tasks.answering import (
    off_the_loop,
    require_one_text,
    solver_of,
)
from evograft.api.tasks.casting import Cast
from evograft.api.tasks.equipping import plan_for
from evograft.core.errors import InputError
from evograft.core.protocols import Executor, Operator
from evograft.core.steps import MEASURE
from evograft.engine.door import World
from evograft.engine.finale import SEALED
from evograft.engine.plan import Shape
from evograft.engine.split import Split
from evograft.methods.parts import Method, Parts, Problem
from evograft.operators.basic import measure
from evograft.scoring.base import Scorer


def world_of(
    problem: Problem, cast: Cast, parts: Parts, given: Wrapper | None, executor: Executor
) -> World:
    wrappers = [each for each in (given, parts.wrapper) if each]
    models = {**parts.models, **{each.role: each.model for each in wrappers}}
    lookups = off_the_loop({**parts.lookups, **(parts.wrapper.lookups if parts.wrapper else {})})
    world = World(
        {"run": cast.run, "propose": cast.propose, **models},
        models,
        executor,
        solver_of(problem, given, parts.wrapper),
        resources=[cast.actor] if cast.actor else [],
        lookups=lookups | (problem.pupil.lookups if problem.pupil else {}),
        trainer=problem.pupil and problem.pupil.trainer,
    )
    return replace(world, reward=cast.reward) if cast.reward else world


def operators_of(problem: Problem, cast: Cast, parts: Parts) -> dict[str, Operator]:
    operators = {**parts.operators, MEASURE: measure, SEALED: measure}
    return problem.pupil.enrolled(operators, bool(cast.reward)) if problem.pupil else operators


def identity_of(
    problem: Problem, cast: Cast, settings: Mapping[str, Any], given: Wrapper | None
) -> dict[str, Any]:
    """What a resume may not change."""
    return {
        "method": problem.method,
        "method's settings": {k: getattr(v, "name", v) for k, v in settings.items()} or None,
        "solver": given and repr(given),
        "strategy": getattr(cast.strategy, "identity", type(cast.strategy).__name__),
        "scorer": cast.reward.identity if isinstance(cast.reward, Scorer) else "function",
        "policies": {slot: type(policy).__name__ for slot, policy in problem.policies.items()},
        "seed": problem.seed,
        "first adapter": problem.pupil and problem.pupil.first_adapter,
    }


def known_models(cast: Cast) -> dict[str, Any]:
    users = {"run": cast.agent, "reward": cast.reward}
    found = {purpose: getattr(user, "model", None) for purpose, user in users.items()}
    return {purpose: model for purpose, model in found.items() if hasattr(model, "worst_case")}


def shape_of(problem: Problem, cast: Cast, parts: Parts) -> Shape:
    calls = parts.wrapper.calls if parts.wrapper else 1
    episode = cast.actor.max_steps if cast.actor else 1
    shape = Shape(problem.method == "default", calls, parts.searches, episode)
    return shape if cast.reward else shape._replace(episode=2 * episode, measure="agreement")


def plan_with(opening: str, problem: Problem, given: Wrapper | None) -> str:
    lines = [opening]
    if given:
        lines.append(
            f"With the solver, an answer takes up to {given.calls} calls, so expect fewer."
        )
    if problem.agent:
        lines.append(plan_for(problem.agent, problem.strategy, problem.start))
    return "\n".join(lines)


def caveats_of(cast: Cast, parts: Parts, given: Wrapper | None, split: Split) -> list[str]:
    caveats = [f"Both scores are with the solver {given!r}."] if given else []
    if split.sealed and not cast.reward:
        caveats.append(
            "With no gold, the figures are how often two samples agree. That is not accuracy: a "
            "model that always says the same would score 1. To measure accuracy, add --held-out."
        )
    return [*caveats, *(said for each in (given, parts.wrapper) if each for said in each.caveats)]


def parts_of(method: Method, problem: Problem, has_solver: bool) -> Parts:
    name = method.name
    if (assemble := method.on_tasks or method.on_agents) is None:
        raise InputError(f"{name} evolves programs. Use `evograft program`, or evolve_program.")
    if problem.policies and name != "default":
        raise InputError(f"Policies are for the default method. {name} has rules of its own.")
    if has_solver and method.kind == "solver":
        raise InputError(f"{name} is itself a solver. Give it as the method or as the solver.")
    if has_solver and method.on_agents:
        raise InputError(f"{name} decides how its agent answers, so it takes no solver.")
    if method.wrapper:
        require_one_text(problem)
    return assemble(problem)
