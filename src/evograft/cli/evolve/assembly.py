"""From the flags of `evograft evolve` to a run that is ready to start."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.tool_agent import ToolAgent
from evograft.build.tasks import prepare
from evograft.cli.evolve import acting, folders
from evograft.cli.evolve.job import DEFAULT_CALLS, EvolveFlags
from evograft.cli.flags.config import base_of, names_a_file, settings_in
from evograft.cli.flags.models import DEFAULT_MODEL, price_of
from evograft.cli.output import say
from evograft.core.errors import InputError
from evograft.core.paths import user_path
from evograft.core.prompts import chat_to_prompt
from evograft.core.protocols import Strategy
from evograft.core.settings import parse_settings
from evograft.core.task import Task
from evograft.core.text import format_count
from evograft.dataloader import infer_columns, read_rows, read_text, tasks_from
from evograft.dataloader.attachments import find_attachments
from evograft.dataloader.roles import NO_COLUMN
from evograft.engine.result import read_run
from evograft.engine.run import Run
from evograft.evaluators.commands import CommandScorer, CommandSolver
from evograft.methods.registry import get_method
from evograft.models import Model, model_from_spec
from evograft.models.providers.coding_agents import CodingAgent
from evograft.models.providers.local import LocalModel
from evograft.operators.reflect import reflector
from evograft.scoring import infer_scorer, scorer
from evograft.scoring.base import Scorer
from evograft.storage.folder import new_run_dir
from evograft.strategies import SingleSlot

WORKERS, LOCAL_WORKERS = 8, 16  # a local model is quicker in larger batches
SPARE_TOKENS = 3  # after the longest label: room for a quote, a full stop and the end of the turn


def with_start_read(job: EvolveFlags) -> EvolveFlags:
    job = replace(
        acting.located(job), run_base=str(base_of("run_cmd")), score_base=str(base_of("score_cmd"))
    )
    data, held_out = (path and str(user_path(path)) for path in (job.data, job.held_out))
    job = replace(job, data=data or "", held_out=held_out)
    if job.start.strip() and os.path.isdir(folder := os.path.expanduser(job.start)):  # noqa: PTH111
        folder = str(Path(folder).resolve())
        return replace(job, start=folder, start_file=folder, is_folder=True)
    if job.frozen:
        raise InputError("--frozen is for the files of a folder. In a text, use --protect.")
    if not names_a_file(job.start, Path()):
        return job
    try:
        text, file = read_text(job.start), user_path(job.start).resolve()
        return replace(job, start=chat_to_prompt(text) or text, start_file=str(file))
    except InputError as error:
        if os.path.lexists(job.start):
            raise
        raise InputError(f"{error} If that is the prompt itself, put it in a file.") from None


def assemble(job: EvolveFlags, run_dir: Path | None, *, load: bool) -> tuple[Run, Any]:
    """Cheap checks come first, so that a typo is not reported after a model has been downloaded."""
    preset = get_method(job.method)
    if not (job.data or job.env) and preset.needs_tasks:
        raise InputError("Name a file of tasks, as in `evograft evolve cases.csv`, or give --env.")
    job, tasks = _tasks(job, job.data) if job.data else (job, [])
    held_out = _tasks(job, job.held_out)[1] if job.held_out else None
    if job.score and job.score_cmd:
        raise InputError("Give either --score or --score-cmd.")
    job = job if job.env else _with_scorer(job, tasks, held_out)
    if not any(cap is not None for cap in _caps(job).values()):
        job = replace(job, **_default_caps(run_dir))
    spec, price = job.model or DEFAULT_MODEL, price_of(job.price)
    model = model_from_spec(spec, max_tokens=job.reply_tokens, price=price)
    author = model_from_spec(job.reflector or spec, price=None if job.reflector else price)
    run_dir = run_dir or new_run_dir()
    if (actor := acting.agent_of(job, model, author, run_dir)) and job.env:
        if not (tasks := tasks or actor.tasks()) and preset.needs_tasks:
            raise InputError(f"{job.env} has no tasks of its own. Name a file of them too.")
        job = job if actor.scores else _with_scorer(job, tasks, held_out)
    every = [*tasks, *(held_out or ())]
    strategy, agent, reward = _parts(job, every, model, author, run_dir, actor)
    workers = LOCAL_WORKERS if isinstance(model, LocalModel) and not job.run_cmd else WORKERS
    run = prepare(
        tasks,
        reward,
        agent=agent,
        strategy=strategy,
        held_out=held_out,
        held_out_frac=job.held_out_frac,
        method=job.method,
        settings=settings_in(job.setting),
        solver=job.solver,
        asynchronous=not job.lockstep,
        n_workers=workers if job.workers is None else job.workers,
        run_dir=run_dir,
        executor=job.chosen_executor(),
        seed=job.seed,
        **_caps(job),
    )
    run = _with_commands(job, run, agent, reward)
    confinement = folders.confine_coding_agents(job, [model, author], run_dir)
    run = replace(run, plan="\n".join([run.plan, *confinement]))
    say(_described(job, len(tasks), run))
    if job.model is None:
        say(f"No --model was given, so this uses the small local model {spec}.")
    if load:
        _load(job, model, author, run, plain=not (actor or job.run_cmd))
    circumstances = {**run.circumstances, **acting.watched(job)}
    return replace(run, command=_to_resume(job), circumstances=circumstances), agent


def _with_commands(job: EvolveFlags, run: Run, *parts: Any) -> Run:
    """The run holds their sandboxes, and watches their scripts."""
    if not (
        commands := [each for each in parts if isinstance(each, CommandSolver | CommandScorer)]
    ):
        return run
    scripts = {name: held for each in commands for name, held in each.command.digests().items()}
    resources = [*run.world.resources, *(each.cells for each in commands)]
    return replace(
        run,
        world=replace(run.world, resources=resources),
        identity={**run.identity, "--run-cmd": job.run_cmd},
        circumstances={**run.circumstances, **scripts},
        plan=f"{run.plan}\n{commands[0].cells.sandbox.describe()}",
    )


def _to_resume(job: EvolveFlags) -> dict[str, Any]:
    files = {name: path for name in ("data", "held_out") if (path := getattr(job, name))}
    paths = {name: str(Path(path).resolve()) for name, path in files.items()}
    return asdict(job) | paths | job.opened_paths() | job.shipped_paths() | {"resumed": True}


def _with_scorer(job: EvolveFlags, tasks: list[Task], held_out: list[Task] | None) -> EvolveFlags:
    """A method that needs no gold goes by whichever tasks have some, or else has no scorer."""
    if job.score or job.score_cmd:
        return job
    sides = [tasks or held_out or []]
    if not get_method(job.method).needs_gold:
        sides = [side for side in (held_out, tasks) if side and any(t.gold_text for t in side)]
    return replace(job, score=infer_scorer(sides[0])) if sides and sides[0] else job


def _described(job: EvolveFlags, tasks: int, run: Run) -> str:
    if not tasks:
        return f"No task was given to learn from, so {job.method} makes up its own."
    gold, named = f"gold {job.gold!r}" if job.gold else "no gold", job.score or job.score_cmd
    scoring = f"scorer {named!r}" if named else "scored by the environment"
    if run.shape.measure == "agreement":
        scoring = "so it measures agreement"
    origin = f"prompt {job.prompt!r}, {gold}" if job.data else "the environment's own"
    return f"{format_count(tasks, 'row' if job.data else 'task')}: {origin}, {scoring}."


def _parts(
    job: EvolveFlags,
    tasks: list[Task],
    model: Model,
    author: Model,
    run_dir: Path,
    actor: ToolAgent | None,
) -> tuple[Strategy, Any, Scorer | None]:
    """The strategy, the agent and the reward."""
    # A script ignores examples, and trying them would use up the budget before a model replies.
    examples = not job.run_cmd if job.examples is None else job.examples
    propose = reflector(author, goal=job.goal, examples=examples)
    options = {"model": author, "rubric": job.goal} if job.score == "judge" else {}
    built_in = scorer(job.score, **options) if job.score else None
    if job.is_folder and not (actor or job.run_cmd or isinstance(model, CodingAgent)):
        if any(find_attachments(task, Path(job.data).parent) for task in tasks):
            raise InputError("A plain model cannot open the files that tasks name. Add --run-cmd.")
        say("With no --run-cmd, the folder's texts are sent as one prompt, and no script runs.")
    strategy: Strategy = (
        folders.tree_of(job, tasks, run_dir)
        if job.is_folder
        else SingleSlot(job.start, protect=job.protect)
    )
    return (
        strategy,
        folders.runner_of(job, strategy, tasks, run_dir, propose)
        if job.run_cmd
        else actor or LLMAgent(model, propose=propose),
        folders.scorer_of(job, run_dir) if job.score_cmd else built_in,
    )


def _caps(job: EvolveFlags) -> dict[str, Any]:
    names = ("rounds", "max_calls", "max_tokens", "max_cost", "max_seconds")
    return {name: getattr(job, name) for name in names}


def _default_caps(run_dir: Path | None) -> dict[str, Any]:
    """To leave out the caps of an existing run must not lift them."""
    with suppress(InputError):
        if run_dir and "data" in (command := read_run(run_dir).command or {}):
            return _caps(EvolveFlags(**command))
    return {"max_calls": DEFAULT_CALLS}


def _tasks(job: EvolveFlags, path: str) -> tuple[EvolveFlags, list[Task]]:
    rows = read_rows(path, sheet=job.sheet if path == job.data else None)
    try:
        prompt, gold = infer_columns(rows, job.prompt, job.gold)
        named = path == job.data or job.group in (*rows[0], NO_COLUMN)
        group = job.group if named else None
        tasks = tasks_from(rows, prompt=prompt, gold=gold, group=group)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return replace(job, prompt=prompt, gold=gold), tasks


def _load(job: EvolveFlags, model: Model, author: Model, run: Run, plain: bool) -> None:
    for each in (model, author):
        if isinstance(each, LocalModel):
            each.load()
    answers = _only_answers(job, run) if plain and job.reply_tokens is None else ()
    if isinstance(model, LocalModel) and answers:
        # A longer reply cannot match, and on a CPU rambling would take most of the run's time.
        model.max_tokens = max(map(model.count_tokens, answers)) + SPARE_TOKENS
        say(f"Replies are cut at {model.max_tokens} tokens, past any answer (--reply-tokens).")


def _only_answers(job: EvolveFlags, run: Run) -> Iterable[str]:
    preset = get_method(job.method)
    settings = parse_settings(preset.settings, settings_in(job.setting))
    if not preset.needs_gold:  # so not even the gold's length may shape its training
        return getattr(settings, "labels", ())
    reasons = getattr(settings, "format", "")
    return {task.gold_text for task in run.split.unsealed if job.score == "exact" and not reasons}
