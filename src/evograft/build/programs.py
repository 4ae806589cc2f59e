"""Builds the run of a program: its models, its search, its operators and its memory."""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from evograft.agents.memory import Memory, read_notes
from evograft.build.common import (
    Notify,
    make_executor,
    make_limits,
    make_sandbox,
    refuse_secrets,
    with_bounds,
)
from evograft.build.program_setup import ProgramEvaluatorSetup, find_start, set_up_program
from evograft.build.proposer import (
    AGENT,
    AGENT_ITERATIONS,
    choose_proposer,
    is_too_large,
    limit_agents,
    make_agent_writer,
)
from evograft.build.roles import USES_DEFAULT_MODEL, make_model, model_shorthands, resolve_role
from evograft.config import DEFAULT_ITERATIONS, PathLike, ProgramRunConfig
from evograft.core.artifact import Artifact
from evograft.core.errors import UNBOUNDED, InputError, check_number
from evograft.core.paths import user_path
from evograft.core.protocols import Executor, Operator
from evograft.core.settings import parse_settings
from evograft.core.steps import ADVICE, EVALUATE, RECALL, Note, RunLimits
from evograft.core.text import as_list, format_count, one_line
from evograft.core.threads import run_in_thread
from evograft.dataloader.repository import Repository, find_untracked
from evograft.dataloader.source import SourceSnapshot, describe_untracked
from evograft.engine.earlier_splits import EarlierRunsOnData
from evograft.engine.final_eval import SEALED
from evograft.engine.gateway import Runtime
from evograft.engine.resume import START_IS_FOLDER, read_identity
from evograft.engine.run import Run
from evograft.engine.split import TaskSplit
from evograft.evaluators.benchmark.verdict import SEARCH_PLAN
from evograft.evaluators.dataset import DatasetEvaluator
from evograft.evaluators.results import MAX_METRIC_VALUE, MetricsConfig
from evograft.evaluators.shortcuts import InspectedEvaluator
from evograft.executors import Threads
from evograft.methods.base import Method, ProgramParts, ProgramProblem
from evograft.methods.registry import METHODS, get_method
from evograft.models.base import Model
from evograft.models.providers.coding_agents import CodingAgent, confine_agents
from evograft.models.providers.local import LocalModel
from evograft.operators.program_evaluation import CodeJudgeConfig, EvaluateProgram
from evograft.operators.programs import (
    USER_NOTES,
    ProgramWriter,
    describe_environment,
    read_frozen_code,
    write_first,
    write_guidance,
)
from evograft.sandbox.settings import Sandbox
from evograft.search.archive import EDIT, REPAIR
from evograft.search.guidance import GUIDANCE_INTERVAL, GUIDE, GuidedSearch
from evograft.search.population import PopulationConfig, PopulationSearch
from evograft.storage.folder import MEMORY, read_advice
from evograft.strategies.program import Program, RepositoryProgram

FIRST_CALLS = 3  # if so many fail before any is answered, the model is not set up right
LOCAL_SETTINGS = {"max_tokens": 1024, "temperature": 0.7}  # its own defaults suit short answers
SHOWN_SKIPS = 5  # of the files of notes that cannot be read
_FIX_START = "Fix the start or its evaluator. To have the model fix the start, add --repair-start."


def build_program_run(config: ProgramRunConfig, notify: Notify, load_models: bool) -> Run:
    writers = _make_writers(config, notify)
    config = choose_proposer(config, _needs_agent(config, writers))
    has_agents = config.proposer == AGENT
    config = with_bounds(config, iterations=AGENT_ITERATIONS if has_agents else DEFAULT_ITERATIONS)
    method, notes = _get_method(config), as_list(config.notes)
    settings = parse_settings(method.settings, config.settings or {})
    executor, sandbox, metrics = make_executor(config), make_sandbox(config), _make_metrics(config)
    limits = _make_limits(config, is_local=isinstance(executor, Threads))
    models, weights = _assign_roles("writer", writers)
    setup = set_up_program(config, sandbox, metrics, [model for model, _ in writers])
    refuse_secrets(start := Artifact(setup.program.initial()))

    writer = _make_writer(config, setup, weights, metrics, sandbox)
    plan = [*_describe_untracked(setup.source), *setup.plan, sandbox.describe()]
    if has_agents:
        hiding = replace(config, hidden=[*config.hidden, *setup.sealed])
        writer, agent_plan = make_agent_writer(hiding, writer, models, setup.source)
        limits, plan = limit_agents(config, limits, models.values()), [*plan, *agent_plan]
    dataset = setup.dataset
    ensemble = dataset.ensemble if dataset and not setup.program.enforced else None
    assert method.on_programs
    parts = method.on_programs(ProgramProblem(writer, settings, bool(notes), ensemble))
    if review := config.review:
        judges, judges_weights = _assign_roles("judge", [*config.judges.items()] or writers)
        models, review = models | judges, replace(review, judges=judges_weights)

    runtime = _make_runtime(config, setup, models, executor)
    plan = [_describe_search(config, limits, setup.program), *plan]
    plan += _describe_blank_start(start, writer.goal)
    if method.takes_notes:
        memory = RunMemory(config, notes, parts.recalls)
        runtime, plan = memory.added_to(runtime), [*plan, *memory.plan]
    if limits.iterations != 0:
        _prepare_models([*models.values()], Sandbox() if has_agents else sandbox, load_models)
    earlier = EarlierRunsOnData(config.folder, dataset.data) if dataset and dataset.data else None
    watched = {**setup.watched, **setup.source.uneditable_digests}
    return Run(
        tasks=(),
        split=TaskSplit([], [], [], earlier=earlier),
        start=start,
        render=setup.source.render,
        search=setup.final_eval(_make_search(config, setup.program, parts)),
        operators=_make_operators(config, setup, writer, parts, review, metrics),
        runtime=runtime,
        limits=limits,
        seed=config.seed,
        lockstep=not config.asynchronous,
        identity=_identity(config, method, setup),
        models={},
        run_dir=config.folder,
        plan="\n".join([*plan, *setup.source.notes]),
        caveats=setup.source.notes,
        on_event=config.on_event,
        command=config.with_inferred(iterations=limits.iterations).command,
        circumstances={"the sandbox's level": setup.evaluator.pool.level, **watched},
        settings=settings,
        proposer_steps=config.proposer_steps * has_agents,
    )


def _make_writer(
    config: ProgramRunConfig, setup: ProgramEvaluatorSetup, weights: Mapping[str, float],
    metrics: MetricsConfig, sandbox: Sandbox,
) -> ProgramWriter:  # fmt: skip
    goal = f"{setup.brief}\n\n{config.goal}".strip()
    frozen = read_frozen_code(setup.source, metrics.private)
    environment = describe_environment(setup.program.initial(), sandbox.timeout, setup.command)
    return (config.make_writer or ProgramWriter)(setup.program, weights, goal, frozen, environment)


def _make_search(
    config: ProgramRunConfig, program: Program, parts: ProgramParts
) -> PopulationSearch:
    # One evaluation of a benchmark already repeats it.
    repeats = math.ceil(config.repeats / SEARCH_PLAN.least) if config.bench else config.repeats
    population = config.population or PopulationConfig()
    population = replace(population, repeats=repeats, has_agents=config.proposer == AGENT)
    search = GuidedSearch if config.evolve_prompts else PopulationSearch
    start = Artifact(program.initial())
    return search(start, parts.archive, program.check, population, config.seed)


def _make_operators(
    config: ProgramRunConfig, setup: ProgramEvaluatorSetup, writer: ProgramWriter,
    parts: ProgramParts, review: CodeJudgeConfig | None, metrics: MetricsConfig,
) -> dict[str, Operator]:  # fmt: skip
    evaluator = setup.evaluator
    advice = "Fix the start or its commands." if config.bench else _FIX_START
    if evaluator.pool.level != "process":
        advice += f"\n{evaluator.sandbox_hint}"
    repairs = config.repair_start or Artifact(setup.program.initial()).is_blank
    inspects = isinstance(evaluator, InspectedEvaluator)
    evaluate = EvaluateProgram(None if repairs else advice, review, metrics.averages, inspects)
    operators = {**writer.operators(), **parts.operators}
    operators |= {name: partial(write_first, writer, operators[name]) for name in (EDIT, REPAIR)}
    operators[GUIDE] = partial(write_guidance, writer)
    return {**operators, EVALUATE: evaluate, SEALED: evaluate}


def _make_runtime(
    config: ProgramRunConfig,
    setup: ProgramEvaluatorSetup,
    models: dict[str, Any],
    executor: Executor,
) -> Runtime:
    async def advice() -> str:
        return read_advice(config.folder)

    source = setup.source
    archive = [source.archived(config.folder)] if isinstance(source, Repository) else []
    return Runtime(
        {**models, EVALUATE: setup.evaluator},
        models,
        executor,
        resources=[setup.evaluator.pool, *archive],
        max_initial_failures=FIRST_CALLS,
        lookups={ADVICE: advice},
    )


def _needs_agent(config: ProgramRunConfig, writers: Sequence[tuple[Any, float]]) -> bool:
    if config.proposer or isinstance(config.evaluate, DatasetEvaluator):
        return False
    is_coding_agent = all(isinstance(model, CodingAgent) for model, _ in writers)
    return is_coding_agent or is_too_large(config, find_start(config.start))


def _get_method(config: ProgramRunConfig) -> Method:
    method = get_method(config.method)
    if method.on_programs is None:
        raise InputError(f"{method.name} learns from tasks. Use `evograft evolve`, or evolve.")
    if config.notes and not method.takes_notes:
        those = ", ".join(name for name in METHODS if get_method(name).takes_notes)
        raise InputError(f"The {method.name} method reads no notes. These do: {those}.")
    return method


def _make_limits(config: ProgramRunConfig, is_local: bool) -> RunLimits:
    if config.target_score is not None:
        check_number("target_score", config.target_score, -MAX_METRIC_VALUE, MAX_METRIC_VALUE)
    workers = config.n_workers
    if config.bench and is_local:  # timings take turns
        return make_limits(config, workers, workers + 1)
    evaluators = config.evaluators or (min(workers, os.cpu_count() or 1) if is_local else workers)
    return make_limits(config, workers, workers + evaluators)


def _make_metrics(config: ProgramRunConfig) -> MetricsConfig:
    objectives = config.objectives or {}
    if not isinstance(objectives, Mapping) or {*map(str, objectives.values())} - {"max", "min"}:
        raise InputError(
            f'objectives must be like {{"accuracy": "max", "seconds": "min"}}, not {objectives!r}.'
        )
    for each in (thresholds := as_list(config.thresholds)):
        check_number("A threshold", each, -MAX_METRIC_VALUE, MAX_METRIC_VALUE)
    return replace(
        config.metrics or MetricsConfig(),
        objectives=dict(objectives),
        private=as_list(config.private),
        thresholds=thresholds,
    )


def _make_writers(config: ProgramRunConfig, notify: Notify) -> list[tuple[Any, float]]:
    """Return each model that writes programs, with its weight."""
    given, settings = resolve_role(config, "reflector", shares_sampling=True)
    if not config.model:
        settings = model_shorthands(config) | settings
    if not (config.reflector or config.model):
        notify(USES_DEFAULT_MODEL)

    def make(model: Any) -> Any:
        is_local = isinstance(model, str) and model.startswith("local:")
        return make_model(model, (LOCAL_SETTINGS if is_local else {}) | settings, "model")

    pairs = given.items() if isinstance(given, Mapping) else [(given, 1.0)]
    return [(make(model), weight) for model, weight in pairs]


def _assign_roles(
    kind: str, given: Sequence[tuple[Any, float]]
) -> tuple[dict[str, Any], dict[str, float]]:
    """Name a role for each model with a weight. Return the model and the weight of each role."""
    for model, weight in given:
        if not callable(model):
            raise InputError(
                f'model must be like openai_compatible("NAME"), or a function from text to text, '
                f"not {model!r:.60}."
            )
        check_number("A model's weight", weight, 0, UNBOUNDED)
    if not (drawn := [(model, weight) for model, weight in given if weight]):
        raise InputError("At least one model needs a weight above 0.")
    roles = [kind, *(f"{kind} {number}" for number in range(2, len(drawn) + 1))]
    models, weights = zip(*drawn, strict=True)
    return dict(zip(roles, models, strict=True)), dict(zip(roles, weights, strict=True))


def _prepare_models(models: Sequence[Any], sandbox: Sandbox, load: bool) -> None:
    if sandbox.level:  # what is opened to candidates is not opened to the models
        confine_agents(models, Sandbox(sandbox.level))
    for model in models:
        if isinstance(model, Model):
            model.get_ready()
        if isinstance(model, LocalModel) and load:
            model.load()


def _identity(
    config: ProgramRunConfig, method: Method, setup: ProgramEvaluatorSetup
) -> dict[str, Any]:
    """Return what a resume may not change."""
    return {
        "method": method.name,
        "method's settings": config.settings or {},
        "strategy": setup.program.identity,
        START_IS_FOLDER: setup.program.is_folder,
        **setup.identity,
        **config.identity(read_identity(config.folder)),
    }


def _describe_search(config: ProgramRunConfig, limits: RunLimits, program: Program) -> str:
    names = [*program.initial()]
    listed = f"{format_count(len(names), 'file')} ({one_line(', '.join(names), 1_000)})"
    files = names[0] if len(names) == 1 else listed
    files = "the folder" if isinstance(program, RepositoryProgram) else files
    scope = f"The evolve blocks of {files}" if program.enforced else f"All of {files}"
    bounds = [bound for bound in (limits.iterations, limits.max_calls) if bound is not None]
    most = f"Up to {format_count(min(bounds), 'iteration')}, with" if bounds else "It has"
    writers = format_count(limits.n_workers, "writer")
    evaluators = format_count(limits.evaluators, "evaluator")
    text = f"{scope} may change. {most} {writers} and {evaluators}."
    if config.evolve_prompts:
        text += f" Prompts evolve too, for one more call in every {GUIDANCE_INTERVAL} iterations."
    return text


def _describe_untracked(source: SourceSnapshot) -> list[str]:
    if not (source.path and source.untracked):
        return []
    names = filter(find_untracked(source.path), source.untracked)  # a resume may hold back more
    return describe_untracked(names, "--editable or `git add`")


def _describe_blank_start(start: Artifact, goal: str) -> list[str]:
    """Return the plan's line about a blank start, which is refused if it has no goal."""
    if not start.is_blank:
        return []
    if not goal:
        raise InputError(
            "The start is empty. Give a --goal that says what to write, and how the evaluator "
            "calls it."
        )
    return ["There is no program yet, so the first is written from the goal, with no baseline."]


class RunMemory:
    """The notes that a user gives a run, and the lessons that the run adds.

    Making it reads the notes and loads the embedding model, so that their faults cost nothing.
    """

    def __init__(self, config: ProgramRunConfig, notes: Sequence[PathLike], recalls: bool) -> None:
        self._path, self._embedder = config.folder / MEMORY, config.embedder
        self._lockstep = not config.asynchronous
        self.plan: list[str] = []
        found = [note for path in notes for note in self._read(path)]
        self._given = [Note(note.text, {**note.tags, **USER_NOTES}) for note in found]
        with Memory(embedder=self._embedder) as probe:
            if notes or recalls:
                probe.get_ready()
                by = f"keywords and {probe.embedder}" if probe.embedder else "keywords alone"
                self.plan.append(
                    f"Memory: {format_count(len(found), 'note')} given, searched by {by}."
                )

    def _read(self, path: PathLike) -> list[Note]:
        if self._path.exists() and not os.path.exists(user_path(path)):
            self.plan.append(f"{path} is not there. The run keeps the notes that it was given.")
            return []
        skipped: list[str] = []
        notes = read_notes(path, on_skip=skipped.append)
        self.plan += skipped[:SHOWN_SKIPS]
        if more := skipped[SHOWN_SKIPS:]:
            self.plan.append(f"{format_count(len(more), 'more file')} in {path} could not be read.")
        return notes

    def __enter__(self) -> None:
        self._memory = Memory(self._path, embedder=self._embedder)
        self._memory.extend(self._given)

    def __exit__(self, *_: object) -> None:
        self._memory.close()

    def added_to(self, runtime: Runtime) -> Runtime:
        resources, lookups = [*runtime.resources, self], {**runtime.lookups, RECALL: self._recall}
        return replace(runtime, resources=resources, lookups=lookups, learn=self._learn)

    def _learn(self, notes: Sequence[Note]) -> None:
        self._memory.extend(notes)

    async def _recall(self, query: str, k: int, how: Mapping[str, Any]) -> list[str]:
        search = partial(self._memory.search, query, k, **how)
        # From threads, the steps of a lockstep batch would reach the model in any order.
        found = search() if self._lockstep else await asyncio.wrap_future(run_in_thread(search))
        return [each.text for each in found]
