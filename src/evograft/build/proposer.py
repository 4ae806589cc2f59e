"""Decides whether an agent writes the proposals, and assembles it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from evograft.build.common import make_sandbox
from evograft.config import ProgramRunConfig, RunConfig, TaskRunConfig
from evograft.core.errors import InputError, unknown_name
from evograft.core.paths import matches_patterns
from evograft.core.steps import REFLECT, RunLimits
from evograft.core.text import as_list
from evograft.dataloader.repository import find_untracked, list_ignored
from evograft.dataloader.source import FolderTooLarge, SourceSnapshot, find_packages, read_source
from evograft.engine.resume import read_identity
from evograft.evaluators.benchmark.commands import USUALLY_FROZEN
from evograft.evaluators.benchmark.copies import RepositoryLayout
from evograft.methods.base import MethodParts
from evograft.models.base import Model
from evograft.models.providers.coding_agents import CodingAgent, confine_agents
from evograft.operators.ask import REFLECTOR_ROLE
from evograft.operators.programs import ProgramWriter, read_frozen_code
from evograft.operators.reflect import ReflectOperator
from evograft.strategies.text import MAX_CHARS

if TYPE_CHECKING:
    from evograft.agents.proposer import AgentRunner

AGENT, MODEL = "agent", "model"
AGENT_ITERATIONS = 12  # for a run that is given no limit, since each takes many requests
REPOSITORY_CHARS = 100_000  # of editable text, past which --bench gets an agent
Config = TypeVar("Config", bound=RunConfig)


def choose_proposer(config: Config, needs_agent: bool = False) -> Config:
    """Return the config with its proposer. A run that has begun keeps the one that it had."""
    if config.proposer not in (None, AGENT, MODEL):
        raise unknown_name("proposer", config.proposer, (MODEL, AGENT))
    recorded = read_identity(config.folder)
    if config.proposer is None and (recorded.get("proposer") == AGENT if recorded else needs_agent):
        config = config.with_inferred(proposer=AGENT)
    if config.proposer != AGENT and config.changed("proposer_steps"):
        raise InputError("--proposer-steps is for --proposer agent. Leave it out.")
    return config


def make_agent_runner(
    config: RunConfig, models: Iterable[Any], hidden: Sequence[Path]
) -> tuple[AgentRunner, list[str]]:
    """Return the runner of these models as agents, and its lines for the plan."""
    from evograft.agents.proposer import AgentRunner

    models, hidden = [*models], [path.absolute() for path in hidden]
    if not all(isinstance(each, Model) for each in models):
        raise InputError(
            'An agent needs a model, such as "openai:NAME" or "claude-code", and not a function. '
            'Name one, or give proposer="model".'
        )
    # What --allow-read and --allow-write open to an evaluator may hold its answers.
    sandbox = replace(make_sandbox(config), read=(), write=())
    plan = ["An agent writes each proposal, in a copy, with the run's history beside it."]
    if not all(isinstance(each, CodingAgent) for each in models):
        plan[0] += f" Each takes up to {config.proposer_steps:,} calls."
    plan += confine_agents(models, sandbox, hidden)
    return AgentRunner(sandbox, hidden, config.proposer_steps), plan


def limit_agents(config: RunConfig, limits: RunLimits, models: Iterable[Any]) -> RunLimits:
    """Start no more agents at once than a cap on calls lets finish."""
    if limits.max_calls is None or all(isinstance(each, CodingAgent) for each in models):
        return limits
    workers = max(1, min(limits.n_workers, limits.max_calls // config.proposer_steps))
    return replace(limits, n_workers=workers, max_concurrency=workers + limits.evaluators)


def is_too_large(config: ProgramRunConfig, path: Path | None) -> bool:
    """Return whether a start is a folder that is too large to send in every request."""
    if path is None or not path.is_dir():
        return False
    usual, ignored = (USUALLY_FROZEN, list_ignored(path.resolve())) if config.bench else ((), [])
    frozen, untracked = as_list(config.frozen), find_untracked(path, as_list(config.editable))
    try:
        texts = read_source(path, [*frozen, *usual], ignored, usual, untracked).texts
    except InputError as error:
        return isinstance(error, FolderTooLarge)
    return sum(map(len, texts.values())) > (REPOSITORY_CHARS if config.bench else MAX_CHARS)


def make_agent_writer(
    config: ProgramRunConfig,
    writer: ProgramWriter,
    models: Mapping[str, Any],
    source: SourceSnapshot,
) -> tuple[ProgramWriter, list[str]]:
    """Return a writer like `writer` whose children an agent writes, and its lines for the plan."""
    from evograft.agents.proposer import AgentProgramWriter

    runner, plan = make_agent_runner(config, models.values(), [config.folder, *config.hidden])
    # An agent reads what it likes in its copy, so that has an untracked file only if it is named.
    untracked = {n for n in source.untracked if not matches_patterns(n, as_list(config.frozen))}
    if untracked:
        plan.append("Its copy lacks the untracked files, unless --frozen names them.")
    # An evaluator's frozen data may hold its answers.
    code = read_frozen_code(replace(source, untracked=untracked), as_list(config.private), math.inf)
    withheld = {n for n in source.uneditable if matches_patterns(n, source.frozen)} - code.keys()
    packages = find_packages(source.path, source.files) if source.path and source.is_folder else {}
    environment = {"PYTHONDONTWRITEBYTECODE": ""}  # or every run of its code would compile it
    if config.bench and source.path:  # it runs the repository's own tests, with their data
        layout, inherited = RepositoryLayout(source, source.path), runner.sandbox.environment()
        withheld, packages = set(), layout.links
        bins = [*(f"{name}/bin" for name in layout.venvs[:1]), "node_modules/.bin"]
        for name, own in (("PYTHONPATH", layout.import_roots), ("PATH", bins)):
            environment[name] = os.pathsep.join(filter(None, [*own, inherited.get(name)]))
    withheld |= untracked
    files = {name: file for name, file in source.files.items() if name not in withheld}
    agent = AgentProgramWriter(
        **{each.name: getattr(writer, each.name) for each in fields(writer)},
        runner=runner,
        models=models,
        source=replace(source, files=files),
        packages=packages,
        variables=environment,
        run_dir=config.folder.absolute(),
    )
    return agent, plan


def with_agent_reflector(
    config: TaskRunConfig, parts: MethodParts, hidden: Sequence[Path]
) -> tuple[MethodParts, list[str]]:
    """Put an agent in the place of the default method's reflector, if the config asks for one."""
    if config.proposer != AGENT:
        return parts, []
    from evograft.agents.proposer import AgentReflectOperator

    reflect = parts.operators.get(REFLECT)
    if not isinstance(reflect, ReflectOperator) or config.minimize:
        raise InputError(
            "On tasks, --proposer agent takes the place of the default method's reflector. Leave "
            "out --method, --minimize and your own propose=."
        )
    model = parts.models[REFLECTOR_ROLE]
    runner, plan = make_agent_runner(config, [model], hidden)
    agent = AgentReflectOperator(
        runner, model, reflect.goal, reflect.files, config.folder.absolute()
    )
    return replace(parts, operators={**parts.operators, REFLECT: agent}), plan
