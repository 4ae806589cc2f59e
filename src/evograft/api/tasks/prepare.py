"""Checks the arguments of `evolve`, and assembles the parts of a run."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Protocol

from evograft.agents import LLMAgent
from evograft.agents.layout import measured_layout
from evograft.agents.wrappers import Wrapper
from evograft.api.checks import check_function, checked_limits, checked_tasks, refuse_secrets
from evograft.api.tasks.answering import (
    rendered,
    solver_given,
)
from evograft.api.tasks.assembly import (
    caveats_of,
    identity_of,
    known_models,
    operators_of,
    parts_of,
    plan_with,
    shape_of,
    world_of,
)
from evograft.api.tasks.casting import cast_of
from evograft.core.artifact import Artifact
from evograft.core.errors import InputError, check_number
from evograft.core.paths import user_path
from evograft.core.protocols import Executor, Strategy
from evograft.core.settings import settings_of
from evograft.core.steps import Limits
from evograft.core.task import Task
from evograft.dataloader.limits import check_tasks
from evograft.engine.events import Event
from evograft.engine.finale.sealed import ThenSealed
from evograft.engine.identity import FOLDER
from evograft.engine.plan import plan_of
from evograft.engine.run import Run
from evograft.engine.split import BALANCED, Exposure, split_tasks
from evograft.executors import executor_from
from evograft.ledger.folder import new_run_dir
from evograft.ledger.repository import require_git
from evograft.methods.parts import Method, Problem
from evograft.methods.registry import method_named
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
    method: str | Method = "default",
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
    method = preset.name
    strategy = SingleSlot() if strategy is None else strategy
    cast = cast_of(preset, settings, strategy, agent, run, propose, reward)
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
    check_tasks(every)
    start, folder = _start(cast.strategy), new_run_dir() if run_dir is None else user_path(run_dir)
    tree = cast.strategy if isinstance(cast.strategy, FileTree) else None
    exposure = Exposure(
        start,
        folder,
        frozen=tree.render(start).with_frozen() if tree else {},
        weights=_weights(cast.agent, settings),
        reads_columns=not isinstance(cast.agent, LLMAgent),
        reads_gold=cast.needs_gold,
    )
    split = split_tasks(learning, sealed, held_out_frac, seed, exposure)
    setting = cast.checked_on(every, split)
    refuse_secrets(start, every)
    executor = executor_from(executor)
    chosen, pupil = settings_of(preset.settings, settings), None
    if preset.trains != "never":
        from evograft.api.tasks.enrolling import pupil_of

        if rounds is not None:
            raise InputError(f"{method} has no rounds. Give a budget, or the setting `updates`.")
        scoring = cast.reward if cast.scores(split.unsealed) else None
        pupil = pupil_of(preset, cast.agent, chosen, folder, setting or "", scoring, executor)
        cast = cast.with_agent(pupil.agent)
    problem = Problem(
        cast.strategy, start, split.unsealed, cast.propose, policies or {}, seed, method, chosen,
        getattr(cast.agent, "model", None), cast.actor, pupil,
    )  # fmt: skip
    parts, given = parts_of(preset, problem, solver is not None), solver_given(solver, problem)
    require_git()
    shape = shape_of(problem, cast, parts)
    identity = identity_of(problem, cast, settings, given) | {
        "agent": setting,
        "held-out share": held_out_frac if sealed is None else f"{len(sealed)} tasks given",
        BALANCED: bool(split.labels) or None,
    }
    carried: dict[str, str] = {}
    if tree:
        carried = tree.carried
        identity |= {FOLDER: True, "tasks' files": tree.check_tasks(every)}
    left_out = tree.notes if tree else []
    return Run(
        tasks=every,
        split=split,
        start=start,
        render=partial(rendered, cast.strategy),
        search=ThenSealed(parts.search, start, split, shape, parts.epilogue),
        operators=operators_of(problem, cast, parts),
        world=world_of(problem, cast, parts, given, executor),
        limits=limits,
        seed=seed,
        lockstep=not asynchronous,
        identity=identity,
        models=known_models(cast),
        run_dir=folder,
        plan="\n".join([plan_with(plan_of(split, limits, shape), problem, given), *left_out]),
        on_event=on_event,
        circumstances=carried,
        caveats=[*caveats_of(cast, parts, given, split), *left_out],
        shape=shape,
        layout=partial(measured_layout, cast.agent, given, every),
        settings=chosen,
    )


def _weights(agent: Any, settings: Mapping[str, Any]) -> str:
    """The earlier run that a learner goes on from, or the adapter that its model has."""
    adapter = getattr(getattr(agent, "model", None), "adapter", None)
    return str(settings.get("earlier") or adapter or "")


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
