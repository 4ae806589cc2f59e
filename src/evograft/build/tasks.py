"""From the arguments of `evolve` to a run."""

from __future__ import annotations

import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from evograft.agents import LLMAgent
from evograft.agents.harness import Harness
from evograft.agents.llm import measured_layout
from evograft.agents.solvers import PROMPT, Reflexion, SolverWrapper
from evograft.agents.tool_agent import ToolAgent, environment_reward
from evograft.config import check_function, checked_limits, checked_tasks, refuse_secrets
from evograft.core.artifact import INSTRUCTIONS_FILE, METHOD_KEY, Artifact
from evograft.core.errors import InputError, check_number, unknown_name
from evograft.core.paths import user_path
from evograft.core.protocols import Executor, Operator, Reward, Solver, SolverContext, Strategy
from evograft.core.serialization import from_json_data
from evograft.core.settings import parse_settings
from evograft.core.steps import MEASURE, RunLimits
from evograft.core.task import Output, Task, Trajectory
from evograft.dataloader.limits import check_tasks
from evograft.dataloader.source import SourceSnapshot
from evograft.engine.final_eval import SEALED, HeldOutEval
from evograft.engine.gateway import CallFailed, Runtime
from evograft.engine.plan import CostModel, describe_plan
from evograft.engine.resume import START_IS_FOLDER
from evograft.engine.run import Event, Run
from evograft.engine.split import BALANCED_LABELS, SearchInputs, TaskSplit, split_tasks
from evograft.executors import resolve_executor
from evograft.executors.threads import call_locally
from evograft.methods.base import Method, MethodParts, TaskProblem
from evograft.methods.registry import METHODS, get_method, resolve_methods
from evograft.operators.basic import measure
from evograft.scoring.base import Scorer
from evograft.storage.folder import new_run_dir
from evograft.storage.git import require_git
from evograft.strategies import FileTree, SingleSlot
from evograft.strategies.tree import FolderVersion


class AgentLike(Protocol):
    """Such as `LLMAgent`."""

    def run(self, rendered: Any, task: Task) -> Any: ...


def prepare(
    tasks: Iterable[Task],
    reward: Callable[[Task, str], Any] | None = None,
    *,
    run: Callable[[Any, Task], Any] | None = None,
    propose: Callable[[Any, Task, str, float], Any] | None = None,
    agent: AgentLike | None = None,
    strategy: Strategy | None = None,
    held_out: Iterable[Task] | None = None,
    held_out_frac: float = 0.3,
    method: str | Method = "default",
    settings: Mapping[str, Any] | None = None,
    solver: str | SolverWrapper | None = None,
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
    preset, settings = get_method(method), settings or {}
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
        RunLimits(n_workers, slots, rounds, patience, target_reward, *caps, call_timeout),
        by_rounds=method == "default",
    )
    check_tasks(every)
    start, folder = _start(cast.strategy), new_run_dir() if run_dir is None else user_path(run_dir)
    tree = cast.strategy if isinstance(cast.strategy, FileTree) else None
    exposure = SearchInputs(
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
    executor = resolve_executor(executor)
    chosen, trainable = parse_settings(preset.settings, settings), None
    if preset.trains != "never":
        from evograft.build.learners import pupil_of

        if rounds is not None:
            raise InputError(f"{method} has no rounds. Give a budget, or the setting `updates`.")
        scoring = cast.reward if cast.scores(split.unsealed) else None
        trainable = pupil_of(preset, cast.agent, chosen, folder, setting or "", scoring, executor)
        cast = cast.with_agent(trainable.agent)
    problem = TaskProblem(
        cast.strategy, start, split.unsealed, cast.propose, policies or {}, seed, method, chosen,
        getattr(cast.agent, "model", None), cast.actor, trainable,
    )  # fmt: skip
    parts, given = parts_of(preset, problem, solver is not None), solver_given(solver, problem)
    require_git()
    shape = shape_of(problem, cast, parts)
    identity = identity_of(problem, cast, settings, given) | {
        "agent": setting,
        "held-out share": held_out_frac if sealed is None else f"{len(sealed)} tasks given",
        BALANCED_LABELS: bool(split.labels) or None,
    }
    uneditable: dict[str, str] = {}
    if tree:
        uneditable = tree.uneditable
        identity |= {START_IS_FOLDER: True, "tasks' files": tree.check_tasks(every)}
    left_out = tree.notes if tree else []
    return Run(
        tasks=every,
        split=split,
        start=start,
        render=partial(rendered, cast.strategy),
        search=HeldOutEval(parts.search, start, split, shape, parts.epilogue),
        operators=operators_of(problem, cast, parts),
        world=world_of(problem, cast, parts, given, executor),
        limits=limits,
        seed=seed,
        lockstep=not asynchronous,
        identity=identity,
        models=known_models(cast),
        run_dir=folder,
        plan="\n".join([plan_with(describe_plan(split, limits, shape), problem, given), *left_out]),
        on_event=on_event,
        circumstances=uneditable,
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


@dataclass(frozen=True)
class Cast:
    """Only a method that needs no gold may be left with no `reward`."""

    strategy: Strategy
    agent: Any
    run: Callable[..., Any]
    propose: Callable[..., Any]
    reward: Reward | None
    needs_gold: bool

    @property
    def actor(self) -> ToolAgent | None:
        return self.agent if isinstance(self.agent, ToolAgent) else None

    def with_agent(self, agent: Any) -> Cast:
        return replace(self, agent=agent, run=agent.run)

    def checked_on(self, every: list[Task], split: TaskSplit) -> str | None:
        """Finds faults before they can cost anything. Returns what a resume keeps of the agent."""
        if isinstance(self.reward, Scorer):
            self.reward.check(every if self.scores(split.unsealed) else split.sealed)
        by_itself = self.reward is environment_reward and bool(every)
        first = [*split.unsealed[:1], *split.sealed[:1], Task("")][0]
        return self.actor.check(first, scores=by_itself) if self.actor else None

    def scores(self, tasks: list[Task]) -> bool:
        """The tasks to learn from may lack the gold that the sealed ones have."""
        unlabelled = not (self.needs_gold or all(task.gold_text.strip() for task in tasks))
        return self.reward is not None and not unlabelled


def cast_of(
    method: Method,
    settings: Mapping[str, Any],
    strategy: Strategy,
    agent: Any,
    run: Any,
    propose: Any,
    reward: Any,
) -> Cast:
    presets = resolve_methods(method, settings)
    if any(each.on_agents for each in presets):
        agent, strategy = tool_agent(method.name, agent), harness_of(method.name, strategy)
    acts, needs_gold = isinstance(agent, ToolAgent), presets[0].needs_gold
    if reward is None and acts and (needs_gold or agent.scores):
        reward = environment_reward
    if reward is None and needs_gold:
        raise InputError('evolve needs a reward, such as scorer("exact").')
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
    if reward is not None:
        check_function("reward", reward, "task", "output")
    if isinstance(strategy, FileTree) and agent is None:
        run = in_a_copy(run)
    return Cast(strategy, agent, run, propose, reward, needs_gold)


def world_of(
    problem: TaskProblem,
    cast: Cast,
    parts: MethodParts,
    given: SolverWrapper | None,
    executor: Executor,
) -> Runtime:
    wrappers = [each for each in (given, parts.wrapper) if each]
    models = {**parts.models, **{each.role: each.model for each in wrappers}}
    lookups = off_the_loop({**parts.lookups, **(parts.wrapper.lookups if parts.wrapper else {})})
    world = Runtime(
        {"run": cast.run, "propose": cast.propose, **models},
        models,
        executor,
        solver_of(problem, given, parts.wrapper),
        resources=[cast.actor] if cast.actor else [],
        lookups=lookups | (problem.trainable.lookups if problem.trainable else {}),
        trainer=problem.trainable and problem.trainable.trainer,
    )
    return replace(world, reward=cast.reward) if cast.reward else world


def operators_of(problem: TaskProblem, cast: Cast, parts: MethodParts) -> dict[str, Operator]:
    operators = {**parts.operators, MEASURE: measure, SEALED: measure}
    return (
        problem.trainable.enrolled(operators, bool(cast.reward)) if problem.trainable else operators
    )


def identity_of(
    problem: TaskProblem, cast: Cast, settings: Mapping[str, Any], given: SolverWrapper | None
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
        "first adapter": problem.trainable and problem.trainable.first_adapter,
    }


def known_models(cast: Cast) -> dict[str, Any]:
    users = {"run": cast.agent, "reward": cast.reward}
    found = {purpose: getattr(user, "model", None) for purpose, user in users.items()}
    return {purpose: model for purpose, model in found.items() if hasattr(model, "worst_case")}


def shape_of(problem: TaskProblem, cast: Cast, parts: MethodParts) -> CostModel:
    calls = parts.wrapper.calls if parts.wrapper else 1
    episode = cast.actor.max_steps if cast.actor else 1
    shape = CostModel(problem.method == "default", calls, parts.searches, episode)
    return shape if cast.reward else shape._replace(episode=2 * episode, measure="agreement")


def plan_with(opening: str, problem: TaskProblem, given: SolverWrapper | None) -> str:
    lines = [opening]
    if given:
        lines.append(
            f"With the solver, an answer takes up to {given.calls} calls, so expect fewer."
        )
    if problem.agent:
        lines.append(plan_for(problem.agent, problem.strategy, problem.start))
    return "\n".join(lines)


def caveats_of(
    cast: Cast, parts: MethodParts, given: SolverWrapper | None, split: TaskSplit
) -> list[str]:
    caveats = [f"Both scores are with the solver {given!r}."] if given else []
    if split.sealed and not cast.reward:
        caveats.append(
            "With no gold, the figures are how often two samples agree. That is not accuracy: a "
            "model that always says the same would score 1. To measure accuracy, add --held-out."
        )
    return [*caveats, *(said for each in (given, parts.wrapper) if each for said in each.caveats)]


def parts_of(method: Method, problem: TaskProblem, has_solver: bool) -> MethodParts:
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


def in_a_copy(run: Callable[[Path, Task], Any]) -> Callable[[FolderVersion, Task], Any]:
    """The copy is made inside the call, so a replayed call makes none."""

    async def finishing(output: Awaitable[Any], copy: ExitStack) -> Any:
        with copy:
            return await output

    def staged(tree: FolderVersion, task: Task) -> Any:
        with ExitStack() as copy:
            output = run(copy.enter_context(tree.staged(task)), task)
            return finishing(output, copy.pop_all()) if inspect.isawaitable(output) else output

    return staged


def solver_given(solver: Any, problem: TaskProblem) -> SolverWrapper | None:
    """One that is given by name has the reflector for its model."""
    if isinstance(solver, Reflexion) and isinstance(solver.check, Scorer):
        _require_no_gold(solver.check, problem.tasks)
    if solver is None or isinstance(solver, SolverWrapper):
        return solver
    method = get_method(solver) if isinstance(solver, str) and solver in METHODS else None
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
    return get_method(name).kind == "solver" and get_method(name).trains == "never"


def solver_of(
    problem: TaskProblem, given: SolverWrapper | None, recipe: SolverWrapper | None
) -> Solver:
    strategy, home = problem.strategy, problem.home

    async def plain(artifact: Artifact, task: Task, reach: SolverContext) -> str:
        text = strategy.render(artifact)
        output = await reach.effect("run", text, problem.restrict_fields(task, text))
        if output is None:
            raise CallFailed("`run` returned None")
        return output if isinstance(output, str) else Output.of(from_json_data(Trajectory, output))

    usual = given.around(plain, home) if given else plain
    if recipe is None:
        return usual

    async def from_prompt(artifact: Artifact, task: Task, reach: SolverContext) -> str:
        return await usual(Artifact({home: artifact[PROMPT]}), task, reach)

    cooked = recipe.around(from_prompt, PROMPT)

    async def either(artifact: Artifact, task: Task, reach: SolverContext) -> str:
        return await (cooked if METHOD_KEY in artifact else usual)(artifact, task, reach)

    return either


def rendered(strategy: Strategy, artifact: Artifact) -> Any:
    return dict(artifact.harness) if METHOD_KEY in artifact else strategy.render(artifact.harness)


def require_one_text(problem: TaskProblem) -> None:
    start = problem.start
    if len(start) != 1 or problem.strategy.render(start) != start[problem.home]:
        instead = f" Or pick another method, and give {problem.method} as its solver."
        raise InputError(
            f"{problem.method} starts from one prompt, not from a folder or several parts. "
            f"Give it one text.{instead * _serves_any_search(problem.method)}"
        )


def off_the_loop(lookups: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    return {name: partial(call_locally, function) for name, function in lookups.items()}


def tool_agent(method: str, agent: Any) -> ToolAgent:
    if isinstance(agent, LLMAgent):
        return ToolAgent(agent.model, propose=agent.propose)
    if not isinstance(agent, ToolAgent):
        raise InputError(
            f"{method} equips evograft's own agent, so it cannot use a run function or --run-cmd. "
            "Give agent=ToolAgent(model, environment), or --env."
        )
    return agent


def harness_of(method: str, strategy: Strategy) -> FileTree:
    """A text becomes the instructions of a new folder."""
    if isinstance(strategy, SingleSlot):
        (text,) = strategy.initial().values()
        strategy = FileTree(SourceSnapshot("agent", True, {INSTRUCTIONS_FILE: text}))
    if not isinstance(strategy, FileTree):
        raise InputError(f"{method} starts from one text or a folder: SingleSlot or FileTree.")
    return strategy.uncapped()


def plan_for(agent: ToolAgent, strategy: Strategy, start: Artifact) -> str:
    """Checks the start too."""
    lines = [f"An episode takes up to {agent.max_steps} calls, so expect fewer tasks than that."]
    if isinstance(strategy, FileTree):
        Harness(strategy.render(start)).check()
        lines.append(agent.tool_runtime.sandbox.describe())
    return "\n".join(lines)
