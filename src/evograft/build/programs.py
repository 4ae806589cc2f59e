"""Builds the run of a program: its start, its evaluator, its models and its memory."""

from __future__ import annotations

import asyncio
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evograft.agents.memory import Memory, read_notes
from evograft.build.benchmark import BenchmarkSetup, uses_benchmark
from evograft.build.blank import describe_blank_start, read_new_file
from evograft.build.common import (
    Notify,
    make_executor,
    make_limits,
    make_proxy,
    make_sandbox,
    names_a_client,
    refuse_secrets,
    with_bounds,
)
from evograft.build.proposer import (
    AGENT,
    AGENT_ITERATIONS,
    choose_proposer,
    is_too_large,
    limit_agents,
    make_agent_writer,
)
from evograft.build.roles import (
    USES_DEFAULT_MODEL,
    make_model,
    make_role,
    model_shorthands,
    resolve_role,
)
from evograft.config import DEFAULT_ITERATIONS, PathLike, ProgramRunConfig
from evograft.core.artifact import Artifact
from evograft.core.errors import UNBOUNDED, InputError, check_number
from evograft.core.evaluation import DEFAULT_THRESHOLDS
from evograft.core.paths import user_path
from evograft.core.protocols import Operator
from evograft.core.settings import parse_settings
from evograft.core.steps import ADVICE, EVALUATE, RECALL, Note, RunLimits
from evograft.core.text import as_list, format_count
from evograft.core.threads import run_in_thread
from evograft.dataloader.repository import Repository, read_repository
from evograft.dataloader.source import SourceSnapshot, read_source
from evograft.engine.earlier_splits import EarlierRunsOnData
from evograft.engine.final_eval import SEALED, FinalEval
from evograft.engine.gateway import Runtime
from evograft.engine.program_eval import BenchmarkEval, Reevaluation, TestSetEval
from evograft.engine.result import read_run
from evograft.engine.resume import START_IS_FOLDER, read_identity
from evograft.engine.run import Run
from evograft.engine.split import TaskSplit
from evograft.evaluators.benchmark.evaluator import BenchmarkEvaluator
from evograft.evaluators.benchmark.verdict import SEARCH_PLAN, BenchmarkVerdict
from evograft.evaluators.cases import find_case_file, split_cases
from evograft.evaluators.dataset import DatasetEvaluator, SandboxedDatasetEvaluator
from evograft.evaluators.program import ProgramEvaluator, resolve_evaluator
from evograft.evaluators.results import MAX_METRIC_VALUE, MetricsConfig
from evograft.evaluators.shortcuts import InspectedEvaluator
from evograft.executors import Threads
from evograft.methods.base import Method, ProgramProblem
from evograft.methods.registry import METHODS, get_method
from evograft.models.base import Model
from evograft.models.providers.coding_agents import CodingAgent, confine_agents
from evograft.models.providers.local import LocalModel
from evograft.operators.inspection import evaluate_and_inspect, write_first
from evograft.operators.program_context import describe_environment, read_frozen_code
from evograft.operators.programs import (
    USER_NOTES,
    EvaluateProgram,
    ProgramWriter,
    write_guidance,
)
from evograft.sandbox.settings import Sandbox
from evograft.search.archive import EDIT, REPAIR
from evograft.search.guidance import GUIDANCE_INTERVAL, GUIDE, GuidedSearch
from evograft.search.population import PopulationConfig, PopulationSearch
from evograft.storage.folder import MEMORY, read_advice
from evograft.strategies.program import Program, RepositoryProgram

if TYPE_CHECKING:
    from evograft.models.proxy.server import ModelProxy

FIRST_CALLS = 3  # if so many fail before any is answered, the model is not set up right
LOCAL_SETTINGS = {"max_tokens": 1024, "temperature": 0.7}  # its own defaults suit short answers
LONGEST_PATH = 1_000
SHOWN_SKIPS = 5  # of the files of notes that cannot be read
_DATA = "data or settings"  # the name of a dataset evaluator's identity
_VARIABLES = "the evaluator's variables"  # older runs did not record them
_LIKE_A_PATH = re.compile(r"[\w~.:/\\-]*[./][\w/\\-]*")
_FIX_START = "Fix the start or its evaluator. To have the model fix the start, add --repair-start."
_INSIDE = (
    "The evaluator lies in the program's folder, where its imports find your original files. "
    "It has to load each candidate from the path that it is given."
)


@dataclass(frozen=True)
class ProgramEvaluatorSetup:
    """The start of a program, with its evaluator and its final evaluation."""

    source: SourceSnapshot
    program: Program
    evaluator: InspectedEvaluator | SandboxedDatasetEvaluator | BenchmarkEvaluator
    identity: Mapping[str, Any]
    final_eval: Callable[[PopulationSearch], FinalEval]
    plan: Sequence[str]
    watched: Mapping[str, str] = field(default_factory=dict)  # a changed digest is noted
    dataset: DatasetEvaluator | None = None
    sealed: Sequence[Path] = ()  # files of the start's folder that no agent may read
    command: str = ""  # shows which Python runs the program, if the identity does not
    brief: str = ""  # what the model is told of the evaluator, before the goal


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
    setup = _set_up(config, sandbox, metrics, [model for model, _ in writers])
    program, evaluator, dataset = setup.program, setup.evaluator, setup.dataset
    refuse_secrets(start := Artifact(program.initial()))

    goal = f"{dataset.brief if dataset else setup.brief}\n\n{config.goal}".strip()
    make_writer = config.make_writer or ProgramWriter
    writer = make_writer(program, weights, goal, read_frozen_code(setup.source, metrics.private))
    command = setup.command or str(setup.identity.get("evaluator"))
    environment = describe_environment(start, sandbox.timeout, command)
    writer = replace(writer, environment=environment)
    agent_plan: list[str] = []
    if has_agents:
        writer, agent_plan = make_agent_writer(
            replace(config, hidden=[*config.hidden, *setup.sealed]), writer, models, setup.source
        )
        limits = limit_agents(config, limits, models.values())
    ensemble = dataset.ensemble if dataset and not program.enforced else None
    assert method.on_programs
    parts = method.on_programs(ProgramProblem(writer, settings, bool(notes), ensemble))
    # One evaluation of a benchmark already repeats it.
    repeats = math.ceil(config.repeats / SEARCH_PLAN.least) if config.bench else config.repeats
    population = replace(
        config.population or PopulationConfig(), repeats=repeats, has_agents=has_agents
    )
    search_class = GuidedSearch if config.evolve_prompts else PopulationSearch
    search = search_class(start, parts.archive, program.check, population, config.seed)

    review = config.review
    if review:
        judges, judges_weights = _assign_roles("judge", [*config.judges.items()] or writers)
        models, review = models | judges, replace(review, judges=judges_weights)
    level = evaluator.pool.level
    advice = f"{_FIX_START}\n{evaluator.sandbox_hint}" if level != "process" else _FIX_START
    repairs = config.repair_start or start.is_blank
    evaluate: Operator = EvaluateProgram(None if repairs else advice, review, metrics.averages)
    if isinstance(evaluator, InspectedEvaluator):
        evaluate = partial(evaluate_and_inspect, evaluate)
    operators = {**writer.operators(), **parts.operators}
    operators |= {name: partial(write_first, writer, operators[name]) for name in (EDIT, REPAIR)}
    operators[GUIDE] = partial(write_guidance, writer)

    runtime = Runtime(
        {**models, EVALUATE: evaluator},
        models,
        executor,
        resources=[evaluator.pool, *_archive(setup.source, config.folder)],
        max_initial_failures=FIRST_CALLS,
        lookups={ADVICE: partial(_read_advice, config.folder)},
    )
    plan = [_describe_search(config, limits, program), *setup.plan, sandbox.describe()]
    plan += agent_plan
    plan += describe_blank_start(start, goal)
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
        search=setup.final_eval(search),
        operators={**operators, EVALUATE: evaluate, SEALED: evaluate},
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
        circumstances={"the sandbox's level": level, **watched},
        settings=settings,
        proposer_steps=config.proposer_steps * has_agents,
    )


def _needs_agent(config: ProgramRunConfig, writers: Sequence[tuple[Any, float]]) -> bool:
    if config.proposer or isinstance(config.evaluate, DatasetEvaluator):
        return False
    is_coding_agent = all(isinstance(model, CodingAgent) for model, _ in writers)
    return is_coding_agent or is_too_large(config, find_start(config.start))


def _archive(source: SourceSnapshot, run_dir: Path) -> list[AbstractContextManager[None]]:
    return [source.archived(run_dir)] if isinstance(source, Repository) else []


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


def find_start(start: Any) -> Path | None:
    """Return the start's path, if it has one. What looks like a path is one, even with a typo."""
    if isinstance(start, Program):
        return None
    if not isinstance(start, str | os.PathLike):
        raise InputError(f"start must be a text, a path or a Program, not {start!r:.60}.")
    if isinstance(start, str) and len(start) > LONGEST_PATH:
        return None
    like_one = not isinstance(start, str) or _LIKE_A_PATH.fullmatch(start)
    exists = os.path.isfile(start) or os.path.isdir(start)
    return user_path(start) if like_one or exists else None


def _read_start(
    config: ProgramRunConfig, excluded: Sequence[Path], optional: Sequence[str] = ()
) -> tuple[SourceSnapshot, Program]:
    start: Any = config.start
    frozen, options = as_list(config.frozen), config.program_options or {}
    if (path := find_start(start)) and path.is_dir() and config.proposer == AGENT:
        source = read_repository(path, frozen, excluded, config.folder if config.resumed else None)
        return source, RepositoryProgram(source, **options)
    if path:
        source = read_new_file(path, config) or read_source(path, frozen, excluded, optional)
        if config.resumed:
            source = source.with_texts(read_run(config.folder).start)
        texts = source.texts if source.is_folder else source.texts[source.name]
        return source, Program(texts, name=source.name, frozen=frozen, **options)
    if frozen:
        raise InputError("frozen= is for the files of a folder. In a text, use evolve blocks.")
    program = start if isinstance(start, Program) else Program(start, **options)
    name = "program" if program.is_folder else next(iter(program.initial()))
    return SourceSnapshot(name, program.is_folder, program.initial()), program


def _set_up(
    config: ProgramRunConfig, sandbox: Sandbox, metrics: MetricsConfig, models: Sequence[Any]
) -> ProgramEvaluatorSetup:
    """Load a user's evaluator once, in the sandbox, so that its faults are found at no cost."""
    sealed = find_case_file(config.cases)
    hidden = [config.folder.absolute(), *config.hidden, *sealed]
    is_benchmark = uses_benchmark(config)
    has_own_data = is_benchmark or isinstance(config.evaluate, DatasetEvaluator)
    if has_own_data and config.cases is not None:
        raise InputError("Cases need an evaluator of your own, with evaluate(path, case).")
    if is_benchmark:
        return _set_up_benchmark(config, sandbox, hidden)
    if isinstance(config.evaluate, DatasetEvaluator):
        if metrics.objectives or metrics.private or metrics.thresholds != [*DEFAULT_THRESHOLDS]:
            raise InputError(
                "This evaluator has its own metrics. Leave out objectives, private and thresholds."
            )
        return _set_up_dataset(config, sandbox, hidden)
    path = find_start(config.start)
    kind = resolve_evaluator(config.evaluate, path and path.resolve(), Path(config.base))
    source, program = _read_start(config, [*hidden, *kind.files])
    if source.path in kind.files and kind.identity != "function":
        raise InputError("The start and the evaluator are the same file. Keep them apart.")

    def connect(code: Iterable[bytes]) -> ModelProxy | None:
        if not names_a_client(code):
            return None
        own = (
            [make_role(config, "model")]
            if isinstance(config.model, str) and config.reflector
            else []
        )
        return make_proxy(config, [*own, *models], source.texts.values())

    evaluator = ProgramEvaluator(
        kind, source, metrics, sandbox, hidden, connect, config.file_suffix
    )
    gates, plan = metrics.thresholds[: len(evaluator.stages) - 1], evaluator.needs.describe()
    if evaluator.proxy:
        plan.append(f"The evaluator's model requests {evaluator.proxy.router.describe()}.")
    if gates:
        stages, listing = len(gates) + 1, ", ".join(f"{gate:g}" for gate in gates)
        plan.append(f"The evaluator is a cascade of {stages} stages, with thresholds {listing}.")
    if source.is_folder and source.path is not None and kind.home.is_relative_to(source.path):
        plan.append(_INSIDE)
    identity: dict[str, Any] = {
        "evaluator": kind.identity,
        "objectives": [*metrics.objectives.items()],
        "cascade": gates,
        "private metrics": metrics.private,
    }
    if not (recorded := read_identity(config.folder)) or _VARIABLES in recorded:
        identity[_VARIABLES] = evaluator.needs.variables
    watched = {str(file): digest for file, digest in evaluator.watcher.digests.items()}

    cases = None if config.cases is None else split_cases(config.cases, config.seed)
    identity["cases"] = cases and cases.identity
    if cases:
        plan.append(cases.describe())
    allowed = as_list(config.allow_shortcuts)
    inspected = InspectedEvaluator(evaluator, program.initial(), cases, allowed)

    def final_eval(search: PopulationSearch) -> FinalEval:
        if cases:
            return TestSetEval(search, source.render, cases, evaluator.pool.level)
        return Reevaluation(search, source.render, config.repeats, evaluator.pool.level)

    return ProgramEvaluatorSetup(
        source, program, inspected, identity, final_eval, plan, watched, sealed=sealed
    )


def _set_up_benchmark(
    config: ProgramRunConfig, sandbox: Sandbox, hidden: Sequence[Path]
) -> ProgramEvaluatorSetup:
    bench = BenchmarkSetup(config, find_start(config.start))
    hidden = [*hidden, *bench.sealed_paths]
    source, program = _read_start(bench.config, [*hidden, *bench.ignored], bench.default_frozen)
    evaluator = BenchmarkEvaluator(bench.spec, source, sandbox, hidden)
    verdict = BenchmarkVerdict(bench.spec.held_out is not None)

    def final_eval(search: PopulationSearch) -> FinalEval:
        return BenchmarkEval(search, source.render, verdict, evaluator.pool.level)

    plan, brief = bench.describe(evaluator.frozen), bench.write_brief()
    return ProgramEvaluatorSetup(
        source,
        program,
        evaluator,
        bench.identity,
        final_eval,
        plan,
        sealed=bench.sealed_paths,
        brief=brief,
        command=" ".join([bench.spec.bench.line, *(f"{v}/python" for v in evaluator.layout.venvs)]),
    )


def _set_up_dataset(
    config: ProgramRunConfig, sandbox: Sandbox, hidden: Sequence[Path]
) -> ProgramEvaluatorSetup:
    dataset = config.evaluate.for_run(read_identity(config.folder).get(_DATA))
    source, program = _read_start(config, hidden)
    if source.is_folder:
        raise InputError("This evaluator takes one Python file as the start, not a folder.")
    evaluator = SandboxedDatasetEvaluator(dataset, source, sandbox, hidden)

    def final_eval(search: PopulationSearch) -> FinalEval:
        return TestSetEval(search, source.render, dataset, evaluator.pool.level)

    identity, plan = {_DATA: dataset.identity}, [dataset.plan]
    return ProgramEvaluatorSetup(
        source, program, evaluator, identity, final_eval, plan, {}, dataset
    )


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
    files = names[0] if len(names) == 1 else format_count(len(names), "file")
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


async def _read_advice(run_dir: Path) -> str:
    return read_advice(run_dir)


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
