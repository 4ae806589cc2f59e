"""Assembles the run of a program."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from evograft.api.checks import check_function, check_limits, refuse_secrets
from evograft.api.programs.job import DEFAULT_ITERATIONS, ProgramJob
from evograft.api.programs.trial import Trial, trial_of
from evograft.core.artifact import Artifact
from evograft.core.errors import HUGE, InputError, check_number
from evograft.core.paths import user_path
from evograft.core.secrets import remember_secrets_in
from evograft.core.settings import settings_of
from evograft.core.steps import ADVICE, EVALUATE, Limits
from evograft.core.text import counted
from evograft.engine.budget import CAPS
from evograft.engine.door import World
from evograft.engine.earlier import RunsOnData
from evograft.engine.finale import SEALED
from evograft.engine.identity import FOLDER
from evograft.engine.run import Run
from evograft.engine.split import Split
from evograft.evaluators.program.reading import LARGEST
from evograft.executors import executor_from
from evograft.executors.sandbox.settings import Sandbox
from evograft.ledger.advice import read_advice
from evograft.ledger.folder import new_run_dir
from evograft.ledger.repository import require_git
from evograft.methods.parts import ProgramProblem
from evograft.methods.registry import METHODS, method_named
from evograft.models.base import Model
from evograft.models.coding_agents import confine_agents
from evograft.operators.evaluate import Evaluate
from evograft.operators.guide import guide
from evograft.operators.write import Coder
from evograft.search.population.guided import EVERY, GUIDE, GuidedSearch
from evograft.search.population.search import PopulationSearch

MAX_REPEATS = 1_000
FIRST_CALLS = 3  # if so many fail before any is answered, the model is not set up right
_MEND = "Mend the start or its evaluator. To have the model mend the start, add --repair-start."


def assemble(job: ProgramJob) -> Run:
    limits = _checked(job)
    folder = new_run_dir() if job.run_dir is None else user_path(job.run_dir)
    method = method_named(job.method)
    if method.on_programs is None:
        raise InputError(f"{method.name} learns from tasks. Use `evograft evolve`, or evolve.")
    if job.notes and not method.takes_notes:
        those = ", ".join(name for name in METHODS if method_named(name).takes_notes)
        raise InputError(f"The {method.name} method reads no notes. These do: {those}.")
    settings = settings_of(method.settings, job.settings)
    models, writers = _roles("writer", job.model)
    trial = trial_of(job, [folder.absolute(), *job.private])
    program, evaluator = trial.program, trial.evaluator
    refuse_secrets(start := Artifact(program.initial()))
    coder = Coder(program, writers, f"{trial.brief}\n\n{job.goal}".strip())
    parts = method.on_programs(ProgramProblem(coder, settings, bool(job.notes), trial.ensemble))
    review = None
    if job.judges:
        judging, weights = _roles("judge", job.judges)
        models, review = models | judging, replace(job.review, judges=weights)
    executor = executor_from(job.executor)
    for model in models.values():
        if isinstance(model, Model) and limits.iterations != 0:
            model.get_ready()
    if job.sandbox.level:  # what is opened to candidates is not opened to the models
        confine_agents(models.values(), Sandbox(job.sandbox.level))
    level = evaluator.cells.level
    advice = f"{_MEND}\n{evaluator.walls}" if level != "process" else _MEND
    evaluate = Evaluate(None if job.repair_start else advice, review, job.contract.averages)
    operators = {**coder.operators(), **parts.operators}
    operators[GUIDE] = partial(guide, coder)
    kind = GuidedSearch if job.evolve_prompts else PopulationSearch
    search = kind(start, parts.archive, program.check, job.tuning, job.seed)
    watched = {**trial.watched, **trial.source.carried_digests}
    world = World(
        {**models, EVALUATE: evaluator},
        models,
        executor,
        resources=[evaluator.cells],
        trial_calls=FIRST_CALLS,
        lookups={ADVICE: partial(_advice, folder)},
    )
    plan = _plan(job, limits, trial)
    if method.takes_notes:
        from evograft.api.programs.remembering import RunMemory

        memory = RunMemory(folder, job.notes, job.embedder, parts.recalls)
        world, plan = memory.added_to(world), [*plan, *memory.plan]
    return Run(
        tasks=(),
        split=Split([], [], [], earlier=RunsOnData(folder, trial.data) if trial.data else None),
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


def _identity(job: ProgramJob, trial: Trial) -> dict[str, Any]:
    """What a resume may not change."""
    return {
        "method": method_named(job.method).name,
        "method's settings": job.settings,
        "strategy": trial.program.identity,
        FOLDER: trial.program.is_folder,
        **trial.identity,
        "repeats": job.tuning.repeats,
        "evolve_prompts": job.evolve_prompts,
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
        check_number("A model's weight", weight, 0, HUGE)
    if not (drawn := [(model, weight) for model, weight in pairs if weight]):
        raise InputError("At least one model needs a weight above 0.")
    roles = {f"{kind} {n}" if n > 1 else kind: pair for n, pair in enumerate(drawn, 1)}
    return {r: model for r, (model, _) in roles.items()}, {r: w for r, (_, w) in roles.items()}


def _plan(job: ProgramJob, limits: Limits, trial: Trial) -> list[str]:
    names = [*trial.program.initial()]
    files = names[0] if len(names) == 1 else counted(len(names), "file")
    scope = f"The evolve blocks of {files}" if trial.program.enforced else f"All of {files}"
    bounds = [bound for bound in (limits.iterations, limits.max_calls) if bound is not None]
    most = f"Up to {counted(min(bounds), 'iteration')}, with" if bounds else "It has"
    pools = f"{counted(limits.n_workers, 'writer')} and {counted(limits.evaluators, 'evaluator')}"
    opening = f"{scope} may change. {most} {pools}."
    if job.evolve_prompts:
        opening += f" Prompts evolve too, for one more call in every {EVERY} iterations."
    return [opening, *trial.plan, job.sandbox.describe()]
