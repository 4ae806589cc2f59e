"""Checks the arguments of `evolve`, and assembles the parts of a run."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from evograft.agents.wrappers import Wrapper
from evograft.api.answering import (
    off_the_loop,
    rendered,
    require_one_text,
    solver_given,
    solver_of,
)
from evograft.api.casting import Cast, cast_of
from evograft.api.checks import check_function, checked_limits, checked_tasks, refuse_secrets
from evograft.api.equipping import plan_for
from evograft.core.artifact import Artifact
from evograft.core.errors import InputError, check_number
from evograft.core.protocols import Executor, Operator, Strategy
from evograft.core.settings import settings_of
from evograft.core.steps import MEASURE, Limits
from evograft.core.task import Task
from evograft.engine.door import World
from evograft.engine.events import Event
from evograft.engine.finale import SEALED
from evograft.engine.identity import FOLDER
from evograft.engine.plan import Shape, plan_of
from evograft.engine.run import Run
from evograft.engine.sealed import ThenSealed
from evograft.engine.split import Split, split_tasks
from evograft.executors import executor_from
from evograft.ledger.folder import new_run_dir
from evograft.ledger.repository import require_git
from evograft.methods import method_named
from evograft.methods.parts import Parts, Problem
from evograft.operators.basic import measure
from evograft.scoring.base import Scorer
from evograft.strategies import FileTree, SingleSlot


class Agent(Protocol):
    """Such as `LLMAgent`."""

    def run(self, rendered: Any, task: Task) -> Any: ...


def prepare(
    tasks: Iterable[Task],
    reward: Callable[[Task, str], Any] | None = None,
    *,
    run: Callable[[Any, Task], Any] | None = None,
    propose: Callable[[Any, Task, str, float], Any] | None = None,
    agent: Agent | None = None,
    strategy: Strategy | None = None,
    held_out: Iterable[Task] | None = None,
    held_out_frac: float = 0.3,
    method: str = "default",
    settings: Mapping[str, Any] | None = None,
    solver: str | Wrapper | None = None,
    policies: Mapping[str, Any] | None = None,
    asynchronous: bool = True,
    rounds: int | None = None,
    n_workers: int = 8,
    max_concurrency: int | None = None,
    patience: int | None = None,
    target_reward: float | None = None,
    max_calls: int | None = None,
    max_tokens: int | None = None,
    max_cost: float | None = None,
    max_seconds: float | None = None,
    call_timeout: float = 600.0,
    run_dir: str | os.PathLike[str] | None = None,
    executor: str | Executor = "threads",
    seed: int = 0,
    on_event: Callable[[Event], None] | None = None,
) -> Run:
    """Improve an artifact on `tasks`, and measure the gain on tasks that the search never saw.

    `run(rendered, task)` gives an output, `reward(task, output)` scores it from 0 to 1, and
    `propose(rendered, task, output, reward)` answers a failure with a change. Each may be `async`.
    `agent` stands in for `run` and `propose`, and its environment for `reward`. Naming an existing
    `run_dir` resumes it. `docs/python.md` describes every argument.
    """
    preset, settings = method_named(method), settings or {}
    strategy = SingleSlot() if strategy is None else strategy
    cast = cast_of(method, settings, strategy, agent, run, propose, reward)
    if on_event is not None:
        check_function("on_event", on_event, "event")
    learning = checked_tasks("tasks", tasks, preset.needs_tasks)
    sealed = None if held_out is None else checked_tasks("held_out", held_out)
    every = [*learning, *(sealed or ())]
    if sealed is None:
        check_number("held_out_frac", held_out_frac, 0.001, 0.999)
    check_number("seed", seed, 0, 2**64, whole=True)
    slots = n_workers if max_concurrency is None else max_concurrency
    caps = max_calls, max_tokens, max_cost, max_seconds
    limits = checked_limits(
        Limits(n_workers, slots, rounds, patience, target_reward, *caps, call_timeout),
        by_rounds=method == "default",
    )
    start, split = _start(cast.strategy), split_tasks(learning, sealed, held_out_frac, seed)
    setting = cast.checked_on(every, split)
    refuse_secrets(start, every)
    folder = new_run_dir() if run_dir is None else Path(run_dir)
    executor = executor_from(executor)
    chosen, pupil = settings_of(preset.settings, settings), None
    if preset.trains != "never":
        from evograft.api.enrolling import pupil_of

        if rounds is not None:
            raise InputError(f"{method} has no rounds. Give a budget, or the setting `updates`.")
        scoring = cast.reward if cast.scores(split.unsealed) else None
        pupil = pupil_of(method, cast.agent, chosen, folder, setting or "", scoring, executor)
        cast = cast.with_agent(pupil.agent)
    problem = Problem(
        cast.strategy, start, split.unsealed, cast.propose, policies or {}, seed, method, chosen,
        getattr(cast.agent, "model", None), cast.actor, pupil,
    )  # fmt: skip
    parts, given = _parts(problem, solver is not None), solver_given(solver, problem)
    require_git()
    identity = {
        "method": method,
        "method's settings": {k: getattr(v, "name", v) for k, v in settings.items()} or None,
        "solver": given and repr(given),
        "strategy": getattr(cast.strategy, "identity", type(cast.strategy).__name__),
        "scorer": cast.reward.identity if isinstance(cast.reward, Scorer) else "function",
        "policies": {slot: type(policy).__name__ for slot, policy in (policies or {}).items()},
        "agent": setting,
        "seed": seed,
        "held-out share": held_out_frac if sealed is None else f"{len(sealed)} tasks given",
        "first adapter": pupil and pupil.first_adapter,
    }
    carried: dict[str, str] = {}
    if isinstance(tree := cast.strategy, FileTree):
        tree.check_seal(split.sealed)
        carried = tree.carried
        identity |= {FOLDER: True, "tasks' files": tree.check_tasks(every)}
    shape, world = _shape(problem, cast, parts), _world(problem, cast, parts, given, executor)
    return Run(
        every, split, start, partial(rendered, cast.strategy),
        ThenSealed(parts.search, start, split, shape, parts.epilogue),
        _operators(problem, cast, parts), world, limits, seed, not asynchronous, identity,
        _known_models(cast), folder, _plan(plan_of(split, limits, shape), problem, given), on_event,
        circumstances=carried, shape=shape, caveats=_caveats(cast, parts, given, split),
    )  # fmt: skip


def _world(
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


def _operators(problem: Problem, cast: Cast, parts: Parts) -> dict[str, Operator]:
    operators = {**parts.operators, MEASURE: measure, SEALED: measure}
    return problem.pupil.enrolled(operators, bool(cast.reward)) if problem.pupil else operators


def _known_models(cast: Cast) -> dict[str, Any]:
    users = {"run": cast.agent, "reward": cast.reward}
    found = {purpose: getattr(user, "model", None) for purpose, user in users.items()}
    return {purpose: model for purpose, model in found.items() if hasattr(model, "worst_case")}


def _shape(problem: Problem, cast: Cast, parts: Parts) -> Shape:
    calls = parts.wrapper.calls if parts.wrapper else 1
    episode = cast.actor.max_steps if cast.actor else 1
    shape = Shape(problem.method == "default", calls, parts.searches, episode)
    return shape if cast.reward else shape._replace(episode=2 * episode, measure="agreement")


def _plan(opening: str, problem: Problem, given: Wrapper | None) -> str:
    lines = [opening]
    if given:
        lines.append(
            f"With the solver, an answer takes up to {given.calls} calls, so expect fewer."
        )
    if problem.agent:
        lines.append(plan_for(problem.agent, problem.strategy, problem.start))
    return "\n".join(lines)


def _caveats(cast: Cast, parts: Parts, given: Wrapper | None, split: Split) -> list[str]:
    caveats = [f"Both scores are with the solver {given!r}."] if given else []
    if split.sealed and not cast.reward:
        caveats.append(
            "With no gold, the figures are how often two samples agree. That is not accuracy: a "
            "model that always says the same would score 1. To measure accuracy, add --held-out."
        )
    return [*caveats, *(said for each in (given, parts.wrapper) if each for said in each.caveats)]


def _parts(problem: Problem, has_solver: bool) -> Parts:
    name, method = problem.method, method_named(problem.method)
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


def _start(strategy: Strategy) -> Artifact:
    if isinstance(strategy, type) or not isinstance(strategy, Strategy):
        raise InputError(
            'strategy must be an object such as SingleSlot("..."), with initial, render and '
            f"to_diff, not {strategy!r:.60}."
        )
    texts = strategy.initial()
    if not isinstance(texts, Mapping) or not all(
        isinstance(part, str) for pair in texts.items() for part in pair
    ):
        raise InputError(f"A strategy's initial() must map names to texts, not be {texts!r:.60}.")
    return Artifact(texts)
