"""Checks the arguments of `evolve`, and assembles the parts of a run."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from evograft.agents.tools.agent import ToolAgent, by_the_environment
from evograft.agents.wrappers import Wrapper
from evograft.api.answering import (
    in_a_copy,
    off_the_loop,
    rendered,
    require_one_text,
    solver_given,
    solver_of,
)
from evograft.api.checks import check_function, checked_limits, checked_tasks, refuse_secrets
from evograft.api.equipping import harness_of, plan_for, tool_agent
from evograft.core.artifact import Artifact
from evograft.core.errors import InputError, check_number
from evograft.core.protocols import Executor, Strategy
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
from evograft.engine.split import split_tasks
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
    strategy = SingleSlot() if strategy is None else strategy
    preset = method_named(method)
    if preset.on_agents:
        agent, strategy = tool_agent(method, agent), harness_of(method, strategy)
    actor = agent if isinstance(agent, ToolAgent) else None
    if reward is None:
        if not actor:
            raise InputError('evolve needs a reward, such as scorer("exact").')
        reward = by_the_environment
    run, propose = _functions(run, propose, agent, reward, on_event)
    learning = checked_tasks("tasks", tasks, preset.needs_tasks)
    sealed = None if held_out is None else checked_tasks("held_out", held_out)
    every = [*learning, *(sealed or ())]
    if isinstance(reward, Scorer):
        reward.check(every)
    if sealed is None:
        check_number("held_out_frac", held_out_frac, 0.001, 0.999)
    check_number("seed", seed, 0, 2**64, whole=True)
    slots = n_workers if max_concurrency is None else max_concurrency
    caps = max_calls, max_tokens, max_cost, max_seconds
    limits = checked_limits(
        Limits(n_workers, slots, rounds, patience, target_reward, *caps, call_timeout),
        by_rounds=method == "default",
    )
    start, split = _start(strategy), split_tasks(learning, sealed, held_out_frac, seed)
    refuse_secrets(start, every)
    chosen = settings_of(preset.settings, settings or {})
    folder = new_run_dir() if run_dir is None else Path(run_dir)
    probe = [*split.unsealed, *split.sealed, Task("")][0]
    setting = actor and actor.check(probe, scores=reward is by_the_environment and bool(every))
    pupil = None
    if preset.trains != "never":
        from evograft.api.enrolling import identity_of, pupil_of

        if rounds is not None:
            raise InputError(f"{method} has no rounds. Give a budget, or the setting `updates`.")
        pupil = pupil_of(method, agent, chosen, folder, setting or "", reward)
        agent = pupil.agent
        run, _ = _functions(None, propose, agent, reward, on_event)
        actor = agent if isinstance(agent, ToolAgent) else None
    problem = Problem(
        strategy, start, split.unsealed, propose, policies or {}, seed, method, chosen,
        getattr(agent, "model", None), actor, pupil,
    )  # fmt: skip
    parts, given = _parts(problem, solver is not None), solver_given(solver, problem)
    wrappers = [each for each in (given, parts.wrapper) if each]
    require_git()
    if isinstance(strategy, FileTree) and agent is None:
        run = in_a_copy(run)
    models = {**parts.models, **{each.role: each.model for each in wrappers}}
    operators = {**parts.operators, MEASURE: measure, SEALED: measure}
    lookups = off_the_loop({**parts.lookups, **(parts.wrapper.lookups if parts.wrapper else {})})
    if pupil:
        operators = {name: pupil.under_its_weights(each) for name, each in operators.items()}
        lookups["train"] = pupil.train
    world = World(
        {"run": run, "propose": propose, **models},
        models,
        executor_from(executor),
        solver_of(problem, given, parts.wrapper),
        reward,
        resources=[actor] if actor else [],
        lookups=lookups,
    )
    identity: dict[str, Any] = {
        "method": method,
        "method's settings": {k: getattr(v, "name", v) for k, v in (settings or {}).items()}
        or None,
        "solver": given and repr(given),
        "strategy": getattr(strategy, "identity", type(strategy).__name__),
        "scorer": reward.identity if isinstance(reward, Scorer) else "function",
        "policies": {slot: type(policy).__name__ for slot, policy in (policies or {}).items()},
        "agent": setting,
        "seed": seed,
        "held-out share": held_out_frac if sealed is None else f"{len(sealed)} tasks given",
        **(identity_of(pupil) if pupil else {}),
    }
    carried: dict[str, str] = {}
    if isinstance(strategy, FileTree):
        strategy.check_seal(split.sealed)
        carried = strategy.carried
        identity |= {FOLDER: True, "tasks' files": strategy.check_tasks(every)}
    users = {"run": agent, "reward": reward}
    found: dict[str, Any] = {
        purpose: getattr(user, "model", None) for purpose, user in users.items()
    }
    known = {purpose: model for purpose, model in found.items() if hasattr(model, "worst_case")}
    calls = parts.wrapper.calls if parts.wrapper else 1
    shape = Shape(method == "default", calls, parts.searches, actor.max_steps if actor else 1)
    caveats = [f"Both scores are with the solver {given!r}."] if given else []
    plan = plan_of(split, limits, shape)
    if given:
        plan += f"\nWith the solver, an answer takes up to {given.calls} calls, so expect fewer."
    if actor:
        plan += f"\n{plan_for(actor, strategy, start)}"
    return Run(
        every, split, start, partial(rendered, strategy),
        ThenSealed(parts.search, start, split, shape, parts.epilogue), operators, world, limits,
        seed, not asynchronous, identity, known, folder, plan, on_event,
        circumstances=carried, shape=shape,
        caveats=[*caveats, *(caveat for each in wrappers for caveat in each.caveats)],
    )  # fmt: skip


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


def _functions(run: Any, propose: Any, agent: Any, reward: Any, on_event: Any) -> tuple[Any, Any]:
    if agent is not None:
        if run is not None:
            raise InputError("Give either agent= or run=, not both.")
        run, propose = getattr(agent, "run", None), propose or getattr(agent, "propose", None)
    if run is None or propose is None:
        raise InputError(
            "evolve needs a way to run a task and a way to propose a change. "
            "Give agent=LLMAgent(model), or both run= and propose=."
        )
    check_function("run", run, "rendered", "task")
    check_function("propose", propose, "rendered", "task", "output", "reward")
    check_function("reward", reward, "task", "output")
    if on_event is not None:
        check_function("on_event", on_event, "event")
    return run, propose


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
