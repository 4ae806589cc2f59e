"""What is asked of the run of a program, from whichever interface."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from evograft.config import MAX_WORKERS, check_function, check_limits, refuse_secrets
from evograft.core.artifact import Artifact
from evograft.core.errors import UNBOUNDED, InputError, check_number
from evograft.core.paths import user_path
from evograft.core.protocols import Executor
from evograft.core.secrets import remember_env_secrets
from evograft.core.settings import parse_settings
from evograft.core.steps import ADVICE, EVALUATE, RunLimits
from evograft.core.text import as_list, format_count
from evograft.dataloader.source import SourceSnapshot, read_source
from evograft.engine.budget import CAPS
from evograft.engine.earlier_runs import EarlierRunsOnData
from evograft.engine.final_eval import SEALED, FinalEval, Reevaluation, TestSetEval
from evograft.engine.gateway import Runtime
from evograft.engine.resume import START_IS_FOLDER, read_identity
from evograft.engine.run import Event, Run
from evograft.engine.split import TaskSplit
from evograft.evaluators.dataset import DatasetEvaluator, SandboxedDatasetEvaluator
from evograft.evaluators.program import ProgramEvaluator, resolve_evaluator
from evograft.evaluators.results import MAX_METRIC_VALUE, MetricsConfig
from evograft.executors import Threads, resolve_executor
from evograft.methods.base import Method, ProgramProblem
from evograft.methods.registry import METHODS, get_method
from evograft.models.base import Model
from evograft.models.providers.coding_agents import confine_agents
from evograft.operators.programs import (
    CodeJudgeConfig,
    EvaluateProgram,
    ProgramWriter,
    write_guidance,
)
from evograft.sandbox.settings import Sandbox
from evograft.search.guidance import GUIDANCE_INTERVAL, GUIDE, GuidedSearch
from evograft.search.population import PopulationConfig, PopulationSearch
from evograft.storage.folder import new_run_dir, read_advice
from evograft.storage.git import require_git
from evograft.strategies.program import Program

WORKERS = 4
DEFAULT_ITERATIONS = 100

MAX_REPEATS = 1_000
FIRST_CALLS = 3  # if so many fail before any is answered, the model is not set up right
_MEND = "Mend the start or its evaluator. To have the model mend the start, add --repair-start."

LONGEST_PATH = 1_000
_DATA = "data or settings"
_LIKE_A_PATH = re.compile(r"[\w~.:/\\-]*[./][\w/\\-]*")
_INSIDE = (
    "The evaluator lies in the program's folder, where its imports find your original files. "
    "It has to load each candidate from the path that it is given."
)


@dataclass(frozen=True)
class ProgramJob:
    """Paths in `evaluate` are relative to `base`. `private` are files that may hold keys."""

    start: Any
    evaluate: Any
    model: Any
    limits: RunLimits = field(default_factory=lambda: RunLimits(WORKERS, slots(WORKERS, None)))
    contract: MetricsConfig = field(default_factory=MetricsConfig)
    tuning: PopulationConfig = field(default_factory=PopulationConfig)
    sandbox: Sandbox = field(default_factory=Sandbox)
    goal: str = ""
    frozen: Iterable[str] = ()
    repair_start: bool = False
    method: str | Method = "default"
    settings: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str | os.PathLike[str]] = ()
    embedder: Any = "auto"
    evolve_prompts: bool = False
    lockstep: bool = False
    run_dir: str | os.PathLike[str] | None = None
    executor: str | Executor = "threads"
    seed: int = 0
    on_event: Callable[[Event], None] | None = None
    base: Path = Path()
    private: Sequence[Path] = ()
    program_options: Mapping[str, Any] = field(default_factory=dict)
    recorded_start: Artifact | None = None  # on a resume, the result may have been applied since
    judges: Any = None
    review: CodeJudgeConfig = field(default_factory=CodeJudgeConfig)


def slots(n_workers: int, evaluators: int | None, executor: object = "threads") -> int:
    check_number("n_workers", n_workers, 1, MAX_WORKERS // 2, whole=True)
    if evaluators is None:
        is_here = executor == "threads" or isinstance(executor, Threads)
        evaluators = min(n_workers, os.cpu_count() or 1) if is_here else n_workers
    check_number("evaluators", evaluators, 1, MAX_WORKERS // 2, whole=True)
    return n_workers + evaluators


def contract_of(
    objectives: Any, private: Iterable[str], thresholds: Sequence[float]
) -> MetricsConfig:
    objectives = objectives or {}
    if not isinstance(objectives, Mapping) or not {*map(str, objectives.values())} <= {
        "max",
        "min",
    }:
        raise InputError(
            f'objectives must be like {{"accuracy": "max", "seconds": "min"}}, not {objectives!r}.'
        )
    for each in (gates := as_list(thresholds)):
        check_number("A threshold", each, -MAX_METRIC_VALUE, MAX_METRIC_VALUE)
    return MetricsConfig(dict(objectives), as_list(private), gates)


def assemble(job: ProgramJob) -> Run:
    limits = _checked(job)
    folder = new_run_dir() if job.run_dir is None else user_path(job.run_dir)
    method = get_method(job.method)
    if method.on_programs is None:
        raise InputError(f"{method.name} learns from tasks. Use `evograft evolve`, or evolve.")
    if job.notes and not method.takes_notes:
        those = ", ".join(name for name in METHODS if get_method(name).takes_notes)
        raise InputError(f"The {method.name} method reads no notes. These do: {those}.")
    settings = parse_settings(method.settings, job.settings)
    models, writers = _roles("writer", job.model)
    trial = trial_of(job, [folder.absolute(), *job.private])
    program, evaluator = trial.program, trial.evaluator
    refuse_secrets(start := Artifact(program.initial()))
    coder = ProgramWriter(program, writers, f"{trial.brief}\n\n{job.goal}".strip())
    parts = method.on_programs(ProgramProblem(coder, settings, bool(job.notes), trial.ensemble))
    review = None
    if job.judges:
        judging, weights = _roles("judge", job.judges)
        models, review = models | judging, replace(job.review, judges=weights)
    executor = resolve_executor(job.executor)
    for model in models.values():
        if isinstance(model, Model) and limits.iterations != 0:
            model.get_ready()
    if job.sandbox.level:  # what is opened to candidates is not opened to the models
        confine_agents(models.values(), Sandbox(job.sandbox.level))
    level = evaluator.cells.level
    advice = f"{_MEND}\n{evaluator.walls}" if level != "process" else _MEND
    evaluate = EvaluateProgram(None if job.repair_start else advice, review, job.contract.averages)
    operators = {**coder.operators(), **parts.operators}
    operators[GUIDE] = partial(write_guidance, coder)
    kind = GuidedSearch if job.evolve_prompts else PopulationSearch
    search = kind(start, parts.archive, program.check, job.tuning, job.seed)
    watched = {**trial.watched, **trial.source.uneditable_digests}
    world = Runtime(
        {**models, EVALUATE: evaluator},
        models,
        executor,
        resources=[evaluator.cells],
        max_initial_failures=FIRST_CALLS,
        lookups={ADVICE: partial(_advice, folder)},
    )
    plan = _plan(job, limits, trial)
    if method.takes_notes:
        from evograft.build.memory import RunMemory

        memory = RunMemory(folder, job.notes, job.embedder, parts.recalls)
        world, plan = memory.added_to(world), [*plan, *memory.plan]
    return Run(
        tasks=(),
        split=TaskSplit(
            [], [], [], earlier=EarlierRunsOnData(folder, trial.data) if trial.data else None
        ),
        start=start,
        render=trial.source.render,
        search=trial.finale(search),
        operators={**operators, EVALUATE: evaluate, SEALED: evaluate},
        world=world,
        limits=limits,
        seed=job.seed,
        lockstep=job.lockstep,
        identity=_identity(job, trial),
        models={},
        run_dir=folder,
        plan="\n".join([*plan, *trial.source.notes]),
        caveats=trial.source.notes,
        on_event=job.on_event,
        circumstances={"the sandbox's level": level, **watched},
        settings=settings,
    )


async def _advice(run_dir: Path) -> str:
    return read_advice(run_dir)


def _identity(job: ProgramJob, trial: ProgramSetup) -> dict[str, Any]:
    """What a resume may not change."""
    return {
        "method": get_method(job.method).name,
        "method's settings": job.settings,
        "strategy": trial.program.identity,
        START_IS_FOLDER: trial.program.is_folder,
        **trial.identity,
        "repeats": job.tuning.repeats,
        "evolve_prompts": job.evolve_prompts,
        "seed": job.seed,
    }


def _checked(job: ProgramJob) -> RunLimits:
    remember_env_secrets(os.environ)
    require_git()
    check_limits(limits := job.limits)
    check_number("seed", job.seed, 0, 2**64, whole=True)
    check_number("repeats", job.tuning.repeats, 0, MAX_REPEATS, whole=True)
    if limits.iterations is not None:
        check_number("iterations", limits.iterations, 0, UNBOUNDED, whole=True)
    if limits.target_score is not None:
        check_number("target_score", limits.target_score, -MAX_METRIC_VALUE, MAX_METRIC_VALUE)
    if job.on_event is not None:
        check_function("on_event", job.on_event, "event")
    if not isinstance(job.evolve_prompts, bool):
        raise InputError(f"evolve_prompts must be True or False, not {job.evolve_prompts!r:.60}.")
    if not isinstance(job.sandbox, Sandbox):
        raise InputError(f"sandbox must be like Sandbox(timeout=60), not {job.sandbox!r:.60}.")
    unbounded = all(getattr(limits, name) is None for name in ("iterations", *CAPS))
    return replace(limits, iterations=DEFAULT_ITERATIONS) if unbounded else limits


def _roles(kind: str, given: Any) -> tuple[dict[str, Any], dict[str, float]]:
    """The model and the weight of each role."""
    pairs = [*given.items()] if isinstance(given, Mapping) else [(given, 1.0)]
    for model, weight in pairs:
        if not callable(model):
            raise InputError(
                f'model must be like openai_compatible("NAME"), or a function from text to text, '
                f"not {model!r:.60}."
            )
        check_number("A model's weight", weight, 0, UNBOUNDED)
    if not (drawn := [(model, weight) for model, weight in pairs if weight]):
        raise InputError("At least one model needs a weight above 0.")
    roles = {f"{kind} {n}" if n > 1 else kind: pair for n, pair in enumerate(drawn, 1)}
    return {r: model for r, (model, _) in roles.items()}, {r: w for r, (_, w) in roles.items()}


def _plan(job: ProgramJob, limits: RunLimits, trial: ProgramSetup) -> list[str]:
    names = [*trial.program.initial()]
    files = names[0] if len(names) == 1 else format_count(len(names), "file")
    scope = f"The evolve blocks of {files}" if trial.program.enforced else f"All of {files}"
    bounds = [bound for bound in (limits.iterations, limits.max_calls) if bound is not None]
    most = f"Up to {format_count(min(bounds), 'iteration')}, with" if bounds else "It has"
    pools = f"{format_count(limits.n_workers, 'writer')} and {format_count(limits.evaluators, 'evaluator')}"
    opening = f"{scope} may change. {most} {pools}."
    if job.evolve_prompts:
        opening += (
            f" Prompts evolve too, for one more call in every {GUIDANCE_INTERVAL} iterations."
        )
    return [opening, *trial.plan, job.sandbox.describe()]


@dataclass(frozen=True)
class ProgramSetup:
    """`brief` is for the model, and `plan` for the user. A change in `watched` is noted."""

    source: SourceSnapshot
    program: Program
    evaluator: ProgramEvaluator | SandboxedDatasetEvaluator
    identity: Mapping[str, Any]
    finale: Callable[[PopulationSearch], FinalEval]
    plan: Sequence[str]
    watched: Mapping[str, str] = field(default_factory=dict)
    brief: str = ""
    ensemble: Callable[[Sequence[str]], str | None] | None = None
    data: str = ""  # names the data of which an examiner seals a part


def trial_of(job: ProgramJob, private: Sequence[Path]) -> ProgramSetup:
    """Loads a user's evaluator once, in the sandbox, so that its faults are found at no cost."""
    if isinstance(job.evaluate, DatasetEvaluator):
        recorded = {} if job.run_dir is None else read_identity(user_path(job.run_dir))
        return _examined(job, job.evaluate.for_run(recorded.get(_DATA)), private)
    path = path_of(job.start)
    kind = resolve_evaluator(job.evaluate, path and path.resolve(), job.base)
    source, program = _start(job, path, [*private, *kind.files])
    if source.path in kind.files and kind.identity != "function":
        raise InputError("The start and the evaluator are the same file. Keep them apart.")
    evaluator = ProgramEvaluator(kind, source, job.contract, job.sandbox, private)
    gates, plan = job.contract.thresholds[: len(evaluator.stages) - 1], []
    if gates:
        stages, listing = len(gates) + 1, ", ".join(f"{gate:g}" for gate in gates)
        plan.append(f"The evaluator is a cascade of {stages} stages, with thresholds {listing}.")
    if source.is_folder and source.path is not None and kind.home.is_relative_to(source.path):
        plan.append(_INSIDE)
    identity = {
        "evaluator": kind.identity,
        "objectives": [*job.contract.objectives.items()],
        "cascade": gates,
        "private metrics": job.contract.private,
    }
    watched = {str(file): held for file, held in evaluator.watch.digests.items()}

    def finale(search: PopulationSearch) -> FinalEval:
        return Reevaluation(search, source.render, job.tuning.repeats, evaluator.cells.level)

    return ProgramSetup(source, program, evaluator, identity, finale, plan, watched)


def _examined(job: ProgramJob, examiner: DatasetEvaluator, private: Sequence[Path]) -> ProgramSetup:
    plain = MetricsConfig()
    if (
        job.contract.objectives
        or job.contract.private
        or [*job.contract.thresholds] != [*plain.thresholds]
    ):
        raise InputError(
            "This evaluator has its own metrics. Leave out objectives, private and thresholds."
        )
    source, program = _start(job, path_of(job.start), private)
    if source.is_folder:
        raise InputError("This evaluator takes one Python file as the start, not a folder.")
    examination = SandboxedDatasetEvaluator(examiner, source, job.sandbox, private)

    def finale(search: PopulationSearch) -> FinalEval:
        return TestSetEval(search, source.render, examiner, examination.cells.level)

    identity, plan = {_DATA: examiner.identity}, [examiner.plan]
    ensemble = None if program.enforced else examiner.ensemble
    more = examiner.brief, ensemble, examiner.data
    return ProgramSetup(source, program, examination, identity, finale, plan, {}, *more)


def path_of(start: Any) -> Path | None:
    """A text that only looks like a path is one too, lest a typo be evolved as the program."""
    if isinstance(start, Program):
        return None
    if not isinstance(start, str | os.PathLike):
        raise InputError(f"start must be a text, a path or a Program, not {start!r:.60}.")
    if isinstance(start, str) and len(start) > LONGEST_PATH:
        return None
    like_one = not isinstance(start, str) or _LIKE_A_PATH.fullmatch(start)
    exists = os.path.isfile(start) or os.path.isdir(start)
    return Path(start).expanduser() if like_one or exists else None


def _start(
    job: ProgramJob, path: Path | None, apart: Sequence[Path]
) -> tuple[SourceSnapshot, Program]:
    frozen = as_list(job.frozen)
    if path is not None:
        source = read_source(path, frozen, apart)
        if job.recorded_start is not None:
            source = source.with_texts(job.recorded_start)
        texts = source.texts if source.is_folder else source.texts[source.name]
        return source, Program(texts, name=source.name, frozen=frozen, **job.program_options)
    if frozen:
        raise InputError("frozen= is for the files of a folder. In a text, use evolve blocks.")
    program = (
        job.start if isinstance(job.start, Program) else Program(job.start, **job.program_options)
    )
    name = "program" if program.is_folder else next(iter(program.initial()))
    return SourceSnapshot(name, program.is_folder, program.initial()), program
