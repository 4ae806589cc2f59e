"""From the flags of `evograft program` to a finished run."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import evograft.evaluators
from evograft.build.programs import DEFAULT_ITERATIONS, ProgramJob, assemble, contract_of, slots
from evograft.cli.execute import finish
from evograft.cli.flags.config import settings_in
from evograft.cli.flags.executor import ExecutorFlags
from evograft.cli.flags.models import DEFAULT_MODEL, price_of
from evograft.cli.flags.sandbox import SandboxFlags
from evograft.cli.output import say
from evograft.core.artifact import Artifact
from evograft.core.errors import InputError
from evograft.core.paths import user_path
from evograft.core.steps import RunLimits
from evograft.engine.budget import CAPS
from evograft.engine.result import read_run
from evograft.evaluators.results import MetricsConfig
from evograft.integrations import openevolve
from evograft.integrations.openevolve import OpenEvolveConfig, job_of, models_of
from evograft.models import Model, model_from_spec
from evograft.models.providers.local import LocalModel

T = TypeVar("T", ProgramJob, RunLimits, MetricsConfig)
LOCAL_TOKENS, LOCAL_TEMPERATURE = 1024, 0.7  # its defaults suit short answers that do not vary


@dataclass(frozen=True)
class ProgramFlags(SandboxFlags, ExecutorFlags):
    """A run's folder keeps them, so that `resume` needs none. None leaves a default in force."""

    initial: str
    evaluator: str
    exam: Mapping[str, Any] | None = None  # the arguments of an `evaluator` that is one of ours
    base: str = "."
    yaml: str | None = None
    start_file: str | None = None
    goal: str | None = None
    objective: Sequence[str] = ()
    private: Sequence[str] = ()
    frozen: Sequence[str] = ()
    threshold: Sequence[float] = ()
    repeats: int = 3
    repair_start: bool = False
    model: str | None = None
    reflector: str | None = None
    api_base: str | None = None
    primary_model: str | None = None
    secondary_model: str | None = None
    reply_tokens: int | None = None
    price: str | None = None
    iterations: int | None = None
    target_score: float | None = None
    patience: int | None = None
    max_calls: int | None = None
    max_tokens: int | None = None
    max_cost: float | None = None
    max_seconds: float | None = None
    workers: int | None = None
    evaluators: int | None = None
    method: str | None = None
    setting: Sequence[str] = ()
    notes: Sequence[str] = ()
    embedder: str | None = None
    evolve_prompts: bool = False
    seed: int | None = None
    lockstep: bool = False
    output: str | None = None
    log_level: str | None = None


def begin(
    flags: ProgramFlags,
    run_dir: Path | None,
    dry_run: bool,
    as_json: bool,
    checkpoint: Path | None = None,
) -> None:
    initial, folder = (path and str(user_path(path)) for path in (flags.initial, flags.output))
    flags = replace(flags, initial=initial or "", output=folder)
    if checkpoint and run_dir:
        raise InputError("--checkpoint and --run-dir both name the run's folder. Give one.")
    if flags.output is None and (flags.yaml or flags.primary_model or checkpoint):
        flags = replace(flags, output=str(openevolve.beside(Path(flags.initial))))
    start, done = None, 0
    if checkpoint:
        stored = read_run(run_dir := openevolve.run_in(checkpoint))
        start, done = stored.start, openevolve.iterations_of(stored)
    elif run_dir:
        flags = _with_old_caps(flags, run_dir)
    elif flags.output:
        run_dir = openevolve.new_run_in(Path(flags.output))
    carry_out(flags, run_dir, as_json, recorded_start=start, done=done, dry_run=dry_run)


def carry_out(
    flags: ProgramFlags,
    run_dir: Path | None,
    as_json: bool,
    *,
    recorded_start: Artifact | None,
    done: int = 0,
    dry_run: bool = False,
) -> None:
    """`done` iterations are added to those that are asked for."""
    config = OpenEvolveConfig.read(Path(flags.yaml)) if flags.yaml else None
    job = replace(_job(flags, config), run_dir=run_dir, recorded_start=recorded_start)
    if done:
        more = DEFAULT_ITERATIONS if job.limits.iterations is None else job.limits.iterations
        job = replace(job, limits=replace(job.limits, iterations=done + more))
    run = assemble(job)
    configured = config.get("log_level", "INFO") if config else "INFO"
    quiet = (flags.log_level or configured).upper() not in ("DEBUG", "INFO")
    if config and (warning := config.warning()):
        say(warning)
    if dry_run:
        from evograft.cli.program.preview import preview

        preview(run, as_json)
        return
    for model in job.model:
        if isinstance(model, LocalModel):
            model.load()
    command = asdict(_anchored(replace(flags, iterations=run.limits.iterations)))
    export = partial(openevolve.write_best, Path(flags.output), config) if flags.output else None
    finish(replace(run, command=command), as_json, quiet=quiet, export=export)


def _job(flags: ProgramFlags, config: OpenEvolveConfig | None) -> ProgramJob:
    """A flag that is given overrides the config."""
    start, models = Path(flags.initial), _models(flags, config)
    if flags.exam is not None:
        examiner = getattr(evograft.evaluators, flags.evaluator)(**flags.exam)
        job = ProgramJob(start if flags.initial else examiner.start, examiner, models)
    elif config:
        job = job_of(config, start, flags.evaluator, models, flags.api_base)
    else:
        job = ProgramJob(start, flags.evaluator, models)
    workers = job.limits.n_workers if flags.workers is None else flags.workers
    pool = job.limits.evaluators if flags.evaluators is None and config else flags.evaluators
    bounds = {
        name: getattr(flags, name) for name in (*CAPS, "iterations", "patience", "target_score")
    }
    at_once = slots(workers, pool, executor := flags.chosen_executor())
    asked = contract_of(_objectives(flags.objective), flags.private, flags.threshold)
    method = flags.method or job.method
    if flags.embedder:
        job = replace(job, embedder=None if flags.embedder.lower() == "none" else flags.embedder)
    return _overridden(
        job,
        limits=_overridden(job.limits, n_workers=workers, max_concurrency=at_once, **bounds),
        contract=_overridden(
            job.contract,
            objectives=asked.objectives,
            private=asked.private,
            thresholds=asked.thresholds or None,
        ),
        tuning=replace(job.tuning, repeats=flags.repeats),
        sandbox=flags.applied_to(job.sandbox),
        goal=flags.goal,
        frozen=flags.frozen,
        repair_start=flags.repair_start or None,
        method=method,
        settings={**(job.settings if method == job.method else {}), **settings_in(flags.setting)},
        notes=flags.notes,
        evolve_prompts=flags.evolve_prompts,
        lockstep=flags.lockstep,
        executor=executor,
        seed=flags.seed,
        base=Path(flags.base),
        private=[*job.private, *([Path(flags.output)] if flags.output else ())],
    )


def _overridden(original: T, **changes: Any) -> T:
    return replace(original, **{k: value for k, value in changes.items() if value is not None})


def _models(flags: ProgramFlags, config: OpenEvolveConfig | None) -> Mapping[Model, float]:
    settings: dict[str, Any] = {"max_tokens": flags.reply_tokens, "price": price_of(flags.price)}
    spec = flags.reflector or flags.model
    if not spec and (config or flags.primary_model):
        named = flags.primary_model, flags.secondary_model
        return models_of(config or OpenEvolveConfig({}), flags.api_base, *named, **settings)
    if flags.secondary_model or (spec and flags.primary_model):
        raise InputError("Give either --model, or --primary-model and --secondary-model.")
    if not spec:
        if flags.api_base:
            raise InputError("--api-base needs the name of a model there: add --model openai:NAME.")
        say(f"No --model was given, so this uses the small local model {(spec := DEFAULT_MODEL)}.")
    if spec.startswith("local:"):
        settings.update(
            max_tokens=flags.reply_tokens or LOCAL_TOKENS, temperature=LOCAL_TEMPERATURE
        )
    return {model_from_spec(spec, base_url=flags.api_base, **settings): 1.0}


def _objectives(given: Sequence[str]) -> dict[str, str]:
    pairs = [text.partition(":")[::2] for text in given]
    for (way, name), text in zip(pairs, given, strict=True):
        if way not in ("max", "min") or not name:
            raise InputError(f"--objective is like max:accuracy or min:seconds, not {text!r}.")
    return {name: way for way, name in pairs}


def _with_old_caps(flags: ProgramFlags, run_dir: Path) -> ProgramFlags:
    """To leave out the caps of an existing run must not lift them."""
    names = (*CAPS, "iterations")
    with suppress(InputError):
        if all(getattr(flags, name) is None for name in names):
            limits = read_run(run_dir).limits
            return replace(flags, **{name: getattr(limits, name) for name in names})
    return flags


def _anchored(flags: ProgramFlags) -> ProgramFlags:
    """With absolute paths, so that the run can be resumed from any folder."""

    def whole(path: str) -> str:
        return str(Path(path).expanduser().absolute())

    single = ("initial", "base", "yaml", "output")
    paths: dict[str, Any] = {k: whole(path) for k in single if (path := getattr(flags, k))}
    paths |= {**flags.opened_paths(), **flags.shipped_paths(), "notes": [*map(whole, flags.notes)]}
    if flags.embedder and os.path.isdir(flags.embedder):
        paths["embedder"] = whole(flags.embedder)
    return replace(flags, start_file=paths.get("initial"), **paths)
