"""Assembles the run of a program, from whichever interface it was asked for."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evograft.api.checks import MAX_WORKERS, check_function, check_limits, refuse_secrets
from evograft.core.artifact import Artifact
from evograft.core.errors import HUGE, InputError, check_number
from evograft.core.protocols import Executor
from evograft.core.secrets import remember_secrets_in
from evograft.core.steps import EVALUATE, Limits
from evograft.core.text import counted, listed
from evograft.dataloader.source import Source, read_source
from evograft.engine.afresh import ThenAfresh
from evograft.engine.budget import CAPS
from evograft.engine.door import World
from evograft.engine.events import Event
from evograft.engine.finale import SEALED
from evograft.engine.identity import FOLDER
from evograft.engine.run import Run
from evograft.engine.split import Split
from evograft.evaluators.kinds import Kind, kind_of
from evograft.evaluators.program import ProgramEvaluator
from evograft.evaluators.reading import LARGEST, Contract
from evograft.executors import executor_from
from evograft.executors.sandbox.settings import Sandbox
from evograft.ledger.folder import new_run_dir
from evograft.ledger.repository import require_git
from evograft.methods import PROGRAM_METHODS, method_named
from evograft.methods.parts import ProgramProblem
from evograft.models.base import Model
from evograft.operators.evaluate import Evaluate, Review
from evograft.search.population.search import PopulationSearch, Tuning
from evograft.strategies.program import Program

WORKERS = 4
DEFAULT_ITERATIONS = 100
MAX_REPEATS = 1_000
LONGEST_PATH = 1_000
FIRST_CALLS = 3  # if so many fail before any is answered, the model is not set up right
_LIKE_A_PATH = re.compile(r"[\w~.:/\\-]*[./][\w/\\-]*")
_INSIDE = (
    "\nThe evaluator lies in the program's folder, where its imports find your original files. "
    "It has to load each candidate from the path that it is given."
)
_MEND = "Mend the evaluator or, to have the model mend the start, add --repair-start."


@dataclass(frozen=True)
class ProgramJob:
    """Paths in `evaluate` are relative to `base`. `private` are files that may hold keys."""

    start: Any
    evaluate: Any
    model: Any
    limits: Limits = field(default_factory=lambda: Limits(WORKERS, slots(WORKERS, None)))
    contract: Contract = field(default_factory=Contract)
    tuning: Tuning = field(default_factory=Tuning)
    sandbox: Sandbox = field(default_factory=Sandbox)
    goal: str = ""
    frozen: Iterable[str] = ()
    repair_start: bool = False
    method: str = "default"
    settings: Mapping[str, Any] = field(default_factory=dict)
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
    review: Review = field(default_factory=Review)


def slots(n_workers: int, evaluators: int | None) -> int:
    check_number("n_workers", n_workers, 1, MAX_WORKERS // 2, whole=True)
    if evaluators is None:
        evaluators = min(n_workers, os.cpu_count() or 1)
    check_number("evaluators", evaluators, 1, MAX_WORKERS // 2, whole=True)
    return n_workers + evaluators


def contract(objectives: Any, private: Iterable[str], thresholds: Sequence[float]) -> Contract:
    objectives = objectives or {}
    if not isinstance(objectives, Mapping) or not {*map(str, objectives.values())} <= {
        "max",
        "min",
    }:
        raise InputError(
            f'objectives must be like {{"accuracy": "max", "seconds": "min"}}, not {objectives!r}.'
        )
    for each in (gates := listed(thresholds)):
        check_number("A threshold", each, -LARGEST, LARGEST)
    return Contract(dict(objectives), listed(private), gates)


def assemble(job: ProgramJob) -> Run:
    """Loads the evaluator once, in the sandbox, so that its faults are found before any spend."""
    limits = _checked(job)
    folder = new_run_dir() if job.run_dir is None else Path(job.run_dir)
    private = [folder.absolute(), *job.private]
    path = path_of(job.start)
    kind = kind_of(job.evaluate, path and path.resolve(), job.base)
    source, program = _start(job, path, [*private, *kind.files])
    if source.path in kind.files and kind.identity != "function":
        raise InputError("The start and the evaluator are the same file. Keep them apart.")
    inside = source.is_folder and source.path is not None and kind.home.is_relative_to(source.path)
    refuse_secrets(start := Artifact(program.initial()))
    models, writers = _roles("writer", job.model)
    problem = ProgramProblem(program, writers, job.goal, job.settings)
    parts = method_named(job.method, PROGRAM_METHODS)(problem)
    review = None
    if job.judges:
        judging, weights = _roles("judge", job.judges)
        models, review = models | judging, replace(job.review, judges=weights)
    executor = executor_from(job.executor)
    for model in models.values():
        if isinstance(model, Model) and limits.iterations != 0:
            model.get_ready()
    evaluator = ProgramEvaluator(kind, source, job.contract, job.sandbox, private)
    level = evaluator.cells.level
    advice = f"{_MEND}\n{evaluator.walls}" if level == "bubblewrap" else _MEND
    evaluate = Evaluate(None if job.repair_start else advice, review)
    search = PopulationSearch(start, parts.archive, program.check, job.tuning, job.seed)
    watched = {str(file): held for file, held in evaluator.watch.digests.items()}
    stages = len(evaluator.stages)
    return Run(
        tasks=(),
        split=Split([], [], []),
        start=start,
        render=source.render,
        search=ThenAfresh(search, source.render, job.tuning.repeats, level),
        operators={**parts.operators, EVALUATE: evaluate, SEALED: evaluate},
        world=World(
            {**models, EVALUATE: evaluator},
            models,
            executor,
            resources=[evaluator.cells],
            trial_calls=FIRST_CALLS,
        ),
        limits=limits,
        seed=job.seed,
        lockstep=job.lockstep,
        identity=_identity(job, program, kind, stages),
        models={},
        run_dir=folder,
        plan=_plan(job, limits, program, stages) + _INSIDE * inside,
        on_event=job.on_event,
        circumstances={"the sandbox's level": level, **watched, **source.carried_digests},
    )


def _identity(job: ProgramJob, program: Program, kind: Kind, stages: int) -> dict[str, Any]:
    """What a resume may not change."""
    return {
        "method": job.method,
        "method's settings": job.settings,
        "strategy": program.identity,
        FOLDER: program.is_folder,
        "evaluator": kind.identity,
        "objectives": [*job.contract.objectives.items()],
        "cascade": job.contract.thresholds[: stages - 1],
        "private metrics": job.contract.private,
        "repeats": job.tuning.repeats,
        "seed": job.seed,
    }


def _checked(job: ProgramJob) -> Limits:
    remember_secrets_in(os.environ)
    require_git()
    check_limits(limits := job.limits)
    check_number("seed", job.seed, 0, 2**64, whole=True)
    check_number("repeats", job.tuning.repeats, 0, MAX_REPEATS, whole=True)
    if limits.iterations is not None:
        check_number("iterations", limits.iterations, 0, HUGE, whole=True)
    if limits.target_score is not None:
        check_number("target_score", limits.target_score, -LARGEST, LARGEST)
    if job.on_event is not None:
        check_function("on_event", job.on_event, "event")
    if not isinstance(job.sandbox, Sandbox):
        raise InputError(f"sandbox must be like Sandbox(timeout=60), not {job.sandbox!r:.60}.")
    unbounded = all(getattr(limits, name) is None for name in ("iterations", *CAPS))
    return replace(limits, iterations=DEFAULT_ITERATIONS) if unbounded else limits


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


def _start(job: ProgramJob, path: Path | None, apart: Sequence[Path]) -> tuple[Source, Program]:
    frozen = listed(job.frozen)
    if path is not None:
        source = read_source(path, frozen, apart)
        if job.recorded_start is not None:
            source = source.as_it_was(job.recorded_start)
        texts = source.texts if source.is_folder else source.texts[source.name]
        return source, Program(texts, name=source.name, frozen=frozen, **job.program_options)
    if frozen:
        raise InputError("frozen= is for the files of a folder. In a text, use evolve blocks.")
    program = (
        job.start if isinstance(job.start, Program) else Program(job.start, **job.program_options)
    )
    name = "program" if program.is_folder else next(iter(program.initial()))
    return Source(name, program.is_folder, program.initial()), program


def _roles(kind: str, given: Any) -> tuple[dict[str, Any], dict[str, float]]:
    """The model and the weight of each role."""
    pairs = [*given.items()] if isinstance(given, Mapping) else [(given, 1.0)]
    for model, weight in pairs:
        if not callable(model):
            raise InputError(
                f'model must be like openai_compatible("NAME"), or a function from text to text, '
                f"not {model!r:.60}."
            )
        check_number("A model's weight", weight, 0, HUGE)
    if not (drawn := [(model, weight) for model, weight in pairs if weight]):
        raise InputError("At least one model needs a weight above 0.")
    roles = {f"{kind} {n}" if n > 1 else kind: pair for n, pair in enumerate(drawn, 1)}
    return {r: model for r, (model, _) in roles.items()}, {r: w for r, (_, w) in roles.items()}


def _plan(job: ProgramJob, limits: Limits, program: Program, stages: int) -> str:
    files = counted(len(program.initial()), "file")
    scope = f"The evolve blocks of {files}" if program.enforced else f"All of {files}"
    lines = [f"{scope} may change."]
    if stages > 1:
        gates = ", ".join(f"{gate:g}" for gate in job.contract.thresholds[: stages - 1])
        lines.append(f"The evaluator is a cascade of {stages} stages, with thresholds {gates}.")
    bounds = [bound for bound in (limits.iterations, limits.max_calls) if bound is not None]
    most = f"Up to {counted(min(bounds), 'iteration')}, with " if bounds else "It has "
    evaluators = counted(limits.evaluators, "evaluator")
    lines.append(f"{most}{counted(limits.n_workers, 'writer')} and {evaluators}.")
    return "\n".join([" ".join(lines), job.sandbox.describe()])
