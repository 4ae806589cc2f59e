"""Builds a run on tasks: splits them, and joins a method to the agent and the reward."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.harness import Harness
from evograft.agents.llm import check_attachments, check_cost_cap, measured_layout
from evograft.agents.solvers import PROMPT, Reflexion, SolverWrapper
from evograft.agents.tool_agent import ToolAgent, collect_descriptions, environment_reward
from evograft.agents.users import PREVIEWED_OPENING, SimulatedUser
from evograft.build.audit import RunLabels
from evograft.build.common import (
    Notify,
    make_executor,
    make_limits,
    meter_sdks,
    refuse_secrets,
    with_bounds,
)
from evograft.build.earlier import SourceRun, describe_inheritance
from evograft.build.goals import TaskGoals
from evograft.build.inputs import TaskInputs, read_start
from evograft.build.preview import format_preview, preview_task
from evograft.build.prompt_format import check_slots, choose_format, format_identity
from evograft.build.proposer import choose_proposer, with_agent_reflector
from evograft.build.rows import SENT_COLUMNS, find_format, keeps_plain_tasks
from evograft.build.training import (
    check_training,
    list_training_resources,
    make_policy,
    with_training_solver,
)
from evograft.config import DEFAULT_CALLS, TaskRunConfig, check_function
from evograft.core.artifact import INSTRUCTIONS_FILE, METHOD_KEY, Artifact
from evograft.core.errors import InputError, check_number, unknown_name
from evograft.core.metering import reaches_user_code
from evograft.core.prompts import PromptFormat, PromptLayout
from evograft.core.protocols import Operator, Solver, SolverContext, Strategy
from evograft.core.settings import parse_settings
from evograft.core.steps import MEASURE, RunLimits
from evograft.core.task import Task
from evograft.core.tool_descriptions import DESCRIPTIONS_FILE
from evograft.dataloader.limits import check_tasks
from evograft.dataloader.source import SourceSnapshot
from evograft.engine.final_eval import SEALED, HeldOutEval
from evograft.engine.gateway import CallFailed, Runtime
from evograft.engine.inheritance import INHERITANCE
from evograft.engine.plan import MIN_CALLS, CostModel, describe_plan
from evograft.engine.resume import START_IS_FOLDER, read_identity
from evograft.engine.run import Run
from evograft.engine.split import BALANCED_LABELS, SearchInputs, TaskSplit, seal_every_task
from evograft.evaluators.commands import CommandSolver
from evograft.executors.threads import call_locally
from evograft.methods.base import Method, MethodParts, TaskProblem
from evograft.methods.registry import METHODS, get_method, resolve_methods
from evograft.models.open_weights import OpenWeightsModel
from evograft.operators import measure
from evograft.scoring import Scorer, make_bare_check
from evograft.scoring.judge import JudgeScorer
from evograft.strategies import FileTree, SingleSlot
from evograft.strategies.tree import FolderVersion, attach_start

WORKERS, LOCAL_WORKERS, SERVER_WORKERS = 8, 16, 64  # an open model is quicker in larger batches
TEMPLATE_CALLS = "tool calls by the chat template"
_AGREEMENT = (
    "With no gold, the figures are how often two samples agree. That is not accuracy: a "
    "model that always says the same would score 1. To measure accuracy, add --held-out."
)


def build_task_run(config: TaskRunConfig, notify: Notify, load_models: bool) -> Run:
    return _TaskRunBuilder(config, notify).build(load_models)


class _TaskRunBuilder:
    """Makes and checks a run's parts in stages, each from those of the stages before it."""

    def __init__(self, config: TaskRunConfig, notify: Notify) -> None:
        earlier = SourceRun(choose_proposer(config))
        self._read_inputs(earlier.config, notify)
        self._prepare_start(earlier)
        self._make_problem()
        self._make_search()

    def _read_inputs(self, config: TaskRunConfig, notify: Notify) -> None:
        self.method = get_method(config.method)
        settings = parse_settings(self.method.settings, config.settings or {})
        self.inputs = TaskInputs(with_bounds(config, max_calls=DEFAULT_CALLS), notify)
        self.settings = self.inputs.with_teachers(settings)
        self.config, self.tasks = _with_functions(self.inputs, self.method), self.inputs.all_tasks
        self.limits, self.executor = _make_limits(self.config), make_executor(self.config)
        check_tasks(self.tasks)

    def _prepare_start(self, earlier: SourceRun) -> None:
        """Find the start, and split the tasks by it. Tools' descriptions need that split."""
        config = self.config
        strategy: Any = config.strategy
        if config.evolve_descriptions and (text := earlier.given.get(DESCRIPTIONS_FILE)):
            strategy = strategy.with_file(DESCRIPTIONS_FILE, text)
        start, model = read_start(strategy), self.inputs.model or _known_models(config).get("run")
        self.inherited = earlier.inherit(start, strategy, model)
        start = self.inherited.start if self.inherited else start
        self.goals = TaskGoals(config, self.method.name, self.inputs.must_pass)
        self.split = self._split(start)
        self.agent_identity = self._check_scoring()
        if config.evolve_descriptions and DESCRIPTIONS_FILE not in start:
            if self.inherited:
                raise InputError(
                    "The run in --from evolved no descriptions. To add them, `evograft apply` it, "
                    "and give that as --start."
                )
            text = collect_descriptions(config.agent, self.split.unsealed)
            start = read_start(strategy := strategy.with_file(DESCRIPTIONS_FILE, text))
        check_attachments(config.agent, self.tasks, _render(strategy, start))
        check_cost_cap(config.agent, _render(strategy, start), self.limits.max_cost)
        refuse_secrets(start, self.tasks)
        self.strategy, self.start = strategy, start

    def _split(self, start: Artifact) -> TaskSplit:
        """Split the tasks, so that none is sealed which the start or its weights have seen."""
        config, inputs, strategy = self.config, self.inputs, self.config.strategy
        if inputs.held_out is None:
            check_number("held_out_frac", config.held_out_frac, 0.001, 0.999)
        adapter = getattr(getattr(config.agent, "model", None), "adapter", None)
        seen = SearchInputs(
            start,
            config.folder,
            frozen=strategy.render(start).with_frozen() if isinstance(strategy, FileTree) else {},
            weights=str((config.settings or {}).get("earlier") or adapter or ""),
            reads_columns=not isinstance(config.agent, LLMAgent),
            reads_gold=self.method.needs_gold,
            ancestors=self.inherited.splits if self.inherited else (),
        )
        if config.measures_only:
            return seal_every_task(inputs.tasks, seen)
        return self.goals.split(inputs.tasks, inputs.held_out, seen)

    def _can_score_unsealed(self) -> bool:
        """The tasks to learn from may lack the gold that the sealed ones have."""
        golds = (task.gold_text.strip() for task in self.split.unsealed)
        return self.config.reward is not None and (self.method.needs_gold or all(golds))

    def _check_scoring(self) -> str | None:
        """Try the scorer and any tool agent before they cost anything. Return its identity."""
        reward, split = self.config.reward, self.split
        if isinstance(reward, Scorer):
            reward.check(self.tasks if self._can_score_unsealed() else split.sealed)
        if not (agent := _tool_agent(self.config)):
            return None
        first = [*split.unsealed[:1], *split.sealed[:1], Task("")][0]
        return agent.check(first, scores=reward is environment_reward and bool(self.tasks))

    def _make_problem(self) -> None:
        """Make what the method is given. For a learner, the agent gets a trainable model."""
        method, policy = self.method, None
        config = with_training_solver(self.config, method, self.tasks)
        if method.trains != "never":
            reward = config.reward if self._can_score_unsealed() else None
            policy = make_policy(
                config, method, self.settings, self.inputs.model, reward,
                self.agent_identity or "", self.executor,
            )  # fmt: skip
            config = replace(config, agent=policy.agent, run=policy.agent.run)
        self.config, to_learn = config, self.split.unsealed if self.inputs.tasks else []
        self.problem = TaskProblem(
            self.strategy, self.start, to_learn, config.propose, config.policies or {}, config.seed,
            method.name, self.settings, getattr(config.agent, "model", None), _tool_agent(config),
            policy, *choose_format(config),
            inherited=self.inherited.search if self.inherited else None,
            command=config.agent if isinstance(config.agent, CommandSolver) else None,
        )  # fmt: skip
        _check_prompt_format(config, self.problem, self.tasks)

    def _make_search(self) -> None:
        """Assemble the method's search, inside those of the goals and of the labels."""
        config, problem, goals, split = self.config, self.problem, self.goals, self.split
        has_solver = config.solver is not None
        parts = goals.minimizer(problem, split) or _assemble(self.method, problem, has_solver)
        parts, self.agent_plan = with_agent_reflector(config, parts, self.inputs.private_paths())
        self.parts = goals.wrap(parts, problem, split)
        self.solver = _resolve_solver(config.solver, problem)
        self.costs = goals.add_costs(_cost_model(config, problem, self.parts))
        self.labels = RunLabels(config, split, self.parts.search)

    def build(self, load_models: bool) -> Run:
        config, inputs, problem, split = self.config, self.inputs, self.problem, self.split
        identity = self._identity()
        tree = self.strategy if isinstance(self.strategy, FileTree) else None
        left_out = tree.notes if tree else []  # checking the tasks' files has added to them
        plan = [describe_plan(split, self.limits, self.costs), *self._describe_agent()]
        plan += [*(tree.describe() if tree else ()), *left_out]
        plan += [*describe_inheritance(self.inherited), *self.goals.describe(), *self.agent_plan]
        is_bare = make_bare_check(config.reward, self.tasks)
        shown = [preview_task(problem, config.agent, t, config.reward) for t in split.unsealed[:1]]
        plan += check_training(config, problem, split.unsealed, is_dry=not load_models)
        inputs.announce(has_reward=config.reward is not None)
        if load_models:
            inputs.load_models(split.unsealed, self.settings)
        search, extras = self.labels.search, self.parts.result_extras
        return Run(
            tasks=self.tasks,
            split=split,
            start=self.start,
            render=partial(_render, self.strategy),
            search=HeldOutEval(search, self.start, split, self.costs, extras, is_bare),
            operators=self._make_operators(),
            runtime=self._make_runtime(),
            limits=self.limits,
            seed=config.seed,
            lockstep=not config.asynchronous,
            identity=identity,
            models=_known_models(config),
            run_dir=config.folder,
            plan="\n".join([*plan, *self.labels.plan, *inputs.plan, *map(format_preview, shown)]),
            on_event=config.on_event,
            command=config.command,
            circumstances={**(tree.uneditable if tree else {}), **inputs.watched},
            caveats=[*self._list_caveats(), *inputs.caveats, *left_out],
            cost_model=self.costs,
            layout=partial(_layout, config.agent, self.solver, self.tasks, problem.prompt_format),
            preview={"task": shown[0] if shown else None, "columns": inputs.columns},
            settings=self.settings,
            proposer_steps=config.proposer_steps * bool(self.agent_plan),
            agent=inputs.agent,
            facts={INHERITANCE: self.inherited} if self.inherited else {},
            grading=self.labels.grading,
            ask_for_labels=self.labels.ask,
            amendments=self.goals.amendments,
        )

    def _make_operators(self) -> Mapping[str, Operator]:
        operators: dict[str, Operator] = {**self.parts.operators, **self.labels.operators}
        operators |= {MEASURE: measure, SEALED: measure, **self.goals.operators}
        policy = self.problem.trainable
        return policy.wrap_operators(operators, bool(self.config.reward)) if policy else operators

    def _make_runtime(self) -> Runtime:
        config, inputs, problem = self.config, self.inputs, self.problem
        parts, solver = self.parts, self.solver
        wrappers = [each for each in (solver, parts.wrapper) if each]
        models = {**parts.models, **{each.role: each.model for each in wrappers}}
        if (
            (agent := problem.agent)
            and agent.context.template == "clipping"
            and agent.context.model
        ):
            models["summariser"] = agent.context.model
        if agent and isinstance(agent.user, SimulatedUser):
            models["user"] = agent.user.model
        user = agent and agent.user
        if wrappers and user and any(user.opening(t, PREVIEWED_OPENING) for t in problem.tasks[:1]):
            raise InputError(
                f"A solver reads the prompt, and would pass {user.column!r} on to the agent. Give "
                "the user's first message in a column of its own, as --prompt."
            )
        blocking = {**parts.lookups, **{k: v for each in wrappers for k, v in each.lookups.items()}}
        lookups: dict[str, Any] = {name: partial(call_locally, v) for name, v in blocking.items()}
        run, own = config.run, inputs.config
        if own.run or own.propose or reaches_user_code([own.agent, own.reward]):
            run = meter_sdks(config, run)
        runtime = Runtime(
            {"run": run, "propose": config.propose, **models},
            models,
            self.executor,
            _compose_solver(problem, solver, parts.wrapper),
            resources=[
                *filter(None, [problem.agent]),
                *inputs.resources,
                *list_training_resources(problem),
            ],
            lookups=lookups | (problem.trainable.lookups if problem.trainable else {}),
            trainer=problem.trainable and problem.trainable.trainer,
        )
        return replace(runtime, reward=config.reward) if callable(config.reward) else runtime

    def _identity(self) -> dict[str, Any]:
        """Return what a resume may not change."""
        config, problem = self.config, self.problem
        strategy, given = self.strategy, self.inputs.held_out
        settings = {key: getattr(v, "name", v) for key, v in (config.settings or {}).items()}
        share = config.held_out_frac if given is None else f"{len(given)} tasks given"
        recorded = read_identity(config.folder)
        scorer = config.reward.identity if isinstance(config.reward, Scorer) else "function"
        if str(recorded.get("scorer")).startswith(f"{scorer[:-1]}, _labels="):
            scorer = recorded["scorer"]  # format 1 saved the `choice` scorer's caches too
        identity = {
            "method": problem.method,
            "method's settings": settings or None,
            "solver": self.solver and repr(self.solver),
            "strategy": getattr(strategy, "identity", type(strategy).__name__),
            "scorer": scorer,
            "policies": {slot: type(policy).__name__ for slot, policy in problem.policies.items()},
            "first adapter": problem.trainable and problem.trainable.first_adapter,
            **config.identity(recorded),
            **format_identity(config),
            "held-out share": share,
            BALANCED_LABELS: bool(self.split.labels) or None,
            TEMPLATE_CALLS: _has_template_calls(config.agent) or None,
        }
        if not keeps_plain_tasks(config):
            form = find_format(self.tasks)
            identity[SENT_COLUMNS] = form and form.sent
        if isinstance(strategy, FileTree):
            identity |= {START_IS_FOLDER: True, "tasks' files": strategy.check_tasks(self.tasks)}
        identity |= {"agent": self.agent_identity, "labels": self.labels.identity}
        return identity | self.goals.identity

    def _describe_agent(self) -> list[str]:
        """Return the plan's lines on the solver and the tool agent, and check the agent's start."""
        problem, solver, lines = self.problem, self.solver, []
        if solver:
            lines.append(
                f"With the solver, an answer takes up to {solver.calls} calls, so expect fewer."
            )
        if (calls := _episode_calls(problem)) > 1:
            lines.append(f"An episode takes up to {calls} calls, so expect fewer tasks than that.")
        if problem.agent and isinstance(problem.strategy, FileTree):
            Harness(problem.strategy.render(problem.start)).check()
            lines.append(problem.agent.tool_runtime.sandbox.describe())
        return lines

    def _list_caveats(self) -> list[str]:
        solver, parts = self.solver, self.parts
        caveats = [f"Both scores are with the solver {solver!r}."] if solver else []
        if self.split.sealed and not self.config.reward:
            caveats.append(_AGREEMENT)
        return [
            *caveats,
            *(text for each in (solver, parts.wrapper) if each for text in each.caveats),
        ]


def _layout(
    agent: Any, solver: Any, tasks: Sequence[Task], sent_as: PromptFormat, rendered: Any
) -> PromptLayout | None:
    layout, form = measured_layout(agent, solver, tasks, sent_as, rendered), find_format(tasks)
    return replace(layout, task_format=asdict(form)) if layout and form else layout


def _with_functions(inputs: TaskInputs, method: Method) -> TaskRunConfig:
    """Return the config with a strategy and checked `run`, `propose` and `reward` functions.

    Only a method that needs no gold may be left with no reward.
    """
    config, strategy, agent, reward = inputs.config, inputs.strategy, inputs.agent, inputs.reward
    run, propose = config.run, inputs.propose
    if method.on_agents and method.takes_command and isinstance(agent, CommandSolver):
        strategy = _as_harness(method.name, strategy)
    elif any(each.on_agents for each in resolve_methods(method, config.settings or {})):
        agent, strategy = _as_tool_agent(method.name, agent), _as_harness(method.name, strategy)
    if _has_template_calls(agent) and (recorded := read_identity(config.folder)):
        # A run keeps the kind of calls that it began with, since its scores were measured so.
        agent = agent if recorded.get(TEMPLATE_CALLS) else agent.with_text_calls()
    if config.evolve_descriptions:
        if not (isinstance(agent, ToolAgent) and agent.has_tools):
            raise InputError("--evolve-descriptions is for an agent's tools. Add --env or --mcp.")
        strategy = _as_harness("--evolve-descriptions", strategy)
    if (
        reward is None
        and isinstance(agent, ToolAgent)
        and (method.needs_gold or agent.has_evaluate)
    ):
        reward = environment_reward
    if reward is None and method.needs_gold:
        raise InputError('evolve needs a reward, such as scorer("exact").')
    if agent is not None:
        if run is not None:
            raise InputError("Give either agent= or run=, not both.")
        run, propose = getattr(agent, "run", None), propose or getattr(agent, "propose", None)
    if run is None or propose is None:
        raise InputError(
            "evolve needs a way to run a task and a way to propose a change. "
            'Give model="openai:NAME", agent=LLMAgent(model), or both run= and propose=.'
        )
    check_function("run", run, "rendered", "task")
    check_function("propose", propose, "rendered", "task", "output", "reward")
    if reward is not None:
        check_function("reward", reward, "task", "output")
    if isinstance(strategy, FileTree) and agent is None:
        run = _in_a_copy(run)
    return replace(config, strategy=strategy, agent=agent, run=run, propose=propose, reward=reward)


def _has_template_calls(agent: Any) -> bool:
    is_native = isinstance(agent, ToolAgent) and agent.has_native_calls
    return is_native and isinstance(getattr(agent.model, "base", agent.model), OpenWeightsModel)


def _as_tool_agent(method: str, agent: Any) -> ToolAgent:
    if isinstance(agent, LLMAgent):
        return ToolAgent(agent.model, propose=agent.propose)
    if not isinstance(agent, ToolAgent):
        raise InputError(
            f"{method} equips evograft's own agent, so it cannot use a run function or --run-cmd. "
            "Give agent=ToolAgent(model, environment), or --env."
        )
    return agent


def _as_harness(method: str, strategy: Strategy) -> FileTree:
    """Return the folder that an agent method evolves. A text becomes its instructions."""
    if isinstance(strategy, SingleSlot):
        (text,) = strategy.initial().values()
        strategy = FileTree(SourceSnapshot("agent", True, {INSTRUCTIONS_FILE: text}))
    if not isinstance(strategy, FileTree):
        raise InputError(f"{method} starts from one text or a folder: SingleSlot or FileTree.")
    return strategy.uncapped()


def _tool_agent(config: TaskRunConfig) -> ToolAgent | None:
    return config.agent if isinstance(config.agent, ToolAgent) else None


def _in_a_copy(run: Callable[[Path, Task], Any]) -> Callable[[FolderVersion, Task], Any]:
    """Give `run` a fresh copy of the folder. It is made inside the call, so a replay makes none."""

    async def finish(output: Awaitable[Any], copy: ExitStack) -> Any:
        with copy:
            return await output

    def staged(tree: FolderVersion, task: Task) -> Any:
        with ExitStack() as copy:
            output = run(copy.enter_context(tree.staged(task)), task)
            return finish(output, copy.pop_all()) if inspect.isawaitable(output) else output

    return staged


def _make_limits(config: TaskRunConfig) -> RunLimits:
    if config.max_calls is not None and config.max_calls < MIN_CALLS:
        raise InputError(
            f"A budget of {config.max_calls} calls is too small to buy a result. Trying one edit "
            f"and measuring it takes {MIN_CALLS}; a useful run takes a few hundred."
        )
    workers = WORKERS
    if isinstance(model := getattr(config.agent, "model", None), OpenWeightsModel):
        workers = SERVER_WORKERS if model.is_remote else LOCAL_WORKERS
    workers = config.n_workers or workers
    return make_limits(config, workers, config.max_concurrency or workers)


def _render(strategy: Strategy, artifact: Artifact) -> Any:
    return dict(artifact.harness) if METHOD_KEY in artifact else strategy.render(artifact.harness)


def _check_prompt_format(
    config: TaskRunConfig, problem: TaskProblem, tasks: Sequence[Task]
) -> None:
    """Check the start's slots, if evograft fills them. The user's own code may know more."""
    agent, start = config.agent, _render(problem.strategy, problem.start)
    if problem.agent or (
        getattr(type(agent), "run", None) is LLMAgent.run and not agent.works_in_a_folder(start)
    ):
        check_slots(problem.prompt_format, tasks, config.gold)
    if config.prompt_role == "system" and problem.method == "ttt":
        raise InputError("ttt trains on prompts in the user's turn. Leave --prompt-role out.")


def _assemble(method: Method, problem: TaskProblem, has_solver: bool) -> MethodParts:
    name, start = method.name, problem.start
    if (assemble := method.on_tasks or method.on_agents) is None:
        raise InputError(f"{name} evolves programs. Use `evograft program`, or evolve_program.")
    if problem.policies and name != "default":
        raise InputError(f"Policies are for the default method. {name} has rules of its own.")
    if has_solver and method.kind == "solver":
        raise InputError(f"{name} is itself a solver. Give it as the method or as the solver.")
    if has_solver and method.on_agents:
        raise InputError(f"{name} decides how its agent answers, so it takes no solver.")
    if method.wrapper and (
        len(start) != 1 or problem.strategy.render(start) != start[problem.default_key]
    ):
        instead = f" Or pick another method, and give {name} as its solver."
        raise InputError(
            f"{name} starts from one prompt, not from a folder or several parts. "
            f"Give it one text.{instead * (method.kind == 'solver')}"
        )
    return assemble(problem)


def _resolve_solver(solver: Any, problem: TaskProblem) -> SolverWrapper | None:
    """Return the solver that was asked for. One that is named uses the reflector's model."""
    if isinstance(solver, Reflexion) and isinstance(solver.check, Scorer):
        try:
            solver.check.check(replace(task, gold=None) for task in problem.tasks)
        except InputError:
            raise InputError(
                "Reflexion's check is not given the gold answer, since you will not have it when "
                "you use the result. Give a check that needs none, or leave it out: the model "
                "then judges."
            ) from None
    if solver is None or isinstance(solver, SolverWrapper):
        return solver
    method = get_method(solver) if isinstance(solver, str) and solver in METHODS else None
    if not method or not method.wrapper or method.kind != "solver":
        names = [name for name in METHODS if get_method(name).kind == "solver"]
        raise unknown_name("solver", solver, names)
    return method.wrapper(problem.model, method.settings())


def _compose_solver(
    problem: TaskProblem, given: SolverWrapper | None, methods_own: SolverWrapper | None
) -> Solver:
    """Wrap `run` in the user's solver and, for artifacts that name it, in the method's."""

    async def plain(artifact: Artifact, task: Task, context: SolverContext) -> str:
        text = problem.strategy.render(artifact)
        output: str | None = await context.effect("run", text, problem.restrict_fields(task, text))
        if output is None:
            raise CallFailed("`run` returned None")
        return attach_start(output, text, task)

    key = problem.default_key
    usual = given.wrap(plain, key) if given else plain
    if methods_own is None:
        return usual

    async def from_prompt(artifact: Artifact, task: Task, context: SolverContext) -> str:
        return await usual(Artifact({key: artifact[PROMPT]}), task, context)

    wrapped = methods_own.wrap(from_prompt, PROMPT)

    async def either(artifact: Artifact, task: Task, context: SolverContext) -> str:
        return await (wrapped if METHOD_KEY in artifact else usual)(artifact, task, context)

    return either


def _episode_calls(problem: TaskProblem) -> int:
    """Return the most calls for one task. With no tools, user or harness, an agent makes one."""
    agent, has_harness = problem.agent, isinstance(problem.strategy, FileTree)
    return agent.max_calls if agent and (agent.has_tools or agent.user or has_harness) else 1


def _cost_model(config: TaskRunConfig, problem: TaskProblem, parts: MethodParts) -> CostModel:
    calls = parts.wrapper.calls if parts.wrapper else 1
    episode = _episode_calls(problem)
    judging = int(isinstance(config.reward, JudgeScorer))
    costs = CostModel(problem.method == "default", calls, parts.searches, episode, judging=judging)
    return costs if config.reward else costs._replace(episode=2 * episode, measure="agreement")


def _known_models(config: TaskRunConfig) -> dict[str, Any]:
    users = {"run": config.agent, "reward": config.reward}
    found = {purpose: getattr(user, "model", None) for purpose, user in users.items()}
    return {purpose: model for purpose, model in found.items() if hasattr(model, "worst_case")}
