"""The parts of `evograft evolve` that --env, --mcp and the methods for agents ask for."""

from __future__ import annotations

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from evograft.agents.context import ContextWindow
from evograft.agents.tool_agent import CODE_SECONDS, MAX_STEPS, ToolAgent
from evograft.cli.evolve.job import EvolveFlags
from evograft.cli.flags.config import base_of, settings_in
from evograft.core.artifact import digest
from evograft.core.errors import InputError
from evograft.core.paths import user_path
from evograft.dataloader import read_text
from evograft.environments.registry import parse_file_spec
from evograft.methods.registry import resolve_methods
from evograft.models import Model
from evograft.operators.reflect import reflector
from evograft.sandbox.settings import Sandbox


def located(job: EvolveFlags) -> EvolveFlags:
    """With absolute paths, so that the run can be resumed from any folder."""
    env, base = job.env, base_of("mcp")
    if env and parse_file_spec(env)[0]:
        env = str(base_of("env") / user_path(env))
    return replace(job, env=env, mcp=[_anchored(each, base) for each in job.mcp])


def _anchored(server: str, base: Path) -> str:
    try:
        words = shlex.split(server)
    except ValueError as error:
        raise InputError(f"--mcp is a command or a URL. {error}.") from None
    if "://" in server and len(words) == 1:
        return server
    return shlex.join(str(base / word) if os.path.isfile(base / word) else word for word in words)


def agent_of(job: EvolveFlags, model: Model, author: Model, run_dir: Path) -> ToolAgent | None:
    equips = any(each.on_agents for each in resolve_methods(job.method, settings_in(job.setting)))
    if not (job.env or job.mcp or equips):
        for name in ("max_steps", "tool_calls", "context", "window"):
            if getattr(job, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} is for an agent. Add --env or --mcp.")
        return None
    if job.run_cmd:
        raise InputError(
            "--env, --mcp and the methods for agents use evograft's own agent. Drop --run-cmd."
        )
    calls: Any = job.tool_calls or "auto"
    template: Any = job.context or "linear"
    examples = not (job.env or job.mcp) if job.examples is None else job.examples
    agent = ToolAgent(
        model,
        job.env,
        mcp=[*job.mcp],
        max_steps=MAX_STEPS if job.max_steps is None else job.max_steps,
        tool_calls=calls,
        context=ContextWindow(template, job.window, author if job.reflector else None),
        sandbox=job.applied_to(Sandbox(timeout=CODE_SECONDS)),
        propose=reflector(author, goal=job.goal, examples=examples),
    )
    agent.tool_runtime.hidden += [Path(path) for path in (job.data, job.held_out, run_dir) if path]
    return agent


def watched(job: EvolveFlags) -> dict[str, str]:
    file = parse_file_spec(job.env or "")[0]
    return {file.name: digest(read_text(file))} if file else {}
