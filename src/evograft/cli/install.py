"""`evograft install`: gives a project's coding agent the skill and the MCP server."""

from __future__ import annotations

import json
import sys
import tomllib
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import click

from evograft.cli.apply import write_all
from evograft.cli.output import put, say
from evograft.core.errors import InputError, missing_extra
from evograft.dataloader import read_text

SKILL = Path(__file__).parents[1] / "integrations" / "skills" / "evograft"
SERVER = "evograft"
ARGUMENTS = ["-P", "-m", "evograft", "mcp"]  # with -P, no file of the project can stand in for ours
WATCH_SECONDS = 660  # longer than the tool `watch` may wait
# Codex passes a server only the variables that are named.
PROVIDER_VARIABLES = [
    f"{provider}_{part}"
    for provider in ("OPENAI", "ANTHROPIC", "GEMINI", "OPENROUTER", "VLLM")
    for part in ("API_KEY", "BASE_URL")
]


def _add_to_json(text: str) -> str | None:
    config = json.loads(text or "{}")
    if SERVER in (servers := config.setdefault("mcpServers", {})):
        return None
    servers[SERVER] = {"command": sys.executable, "args": ARGUMENTS}
    return json.dumps(config, indent=2, ensure_ascii=False) + "\n"


def _add_to_toml(text: str) -> str | None:
    """Append a table, so that the user's comments and layout stay."""
    if SERVER in tomllib.loads(text).get("mcp_servers", {}):
        return None
    entry = {"command": sys.executable, "args": ARGUMENTS, "env_vars": PROVIDER_VARIABLES}
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in entry.items()]
    table = "\n".join([f"[mcp_servers.{SERVER}]", *lines, f"tool_timeout_sec = {WATCH_SECONDS}\n"])
    tomllib.loads(added := f"{text.rstrip()}\n\n{table}".lstrip())  # an inline table is closed
    return added


class AgentFiles(NamedTuple):
    """Where an agent looks in a project. `add_server` returns None if the server is there."""

    skills: str
    config: str
    add_server: Callable[[str], str | None]
    next_step: str


AGENTS = {
    "claude-code": AgentFiles(
        ".claude/skills",
        ".mcp.json",
        _add_to_json,
        "Start Claude Code here, and approve the server.",
    ),
    "codex": AgentFiles(
        ".agents/skills",
        ".codex/config.toml",
        _add_to_toml,
        "Start Codex here, and trust the folder.",
    ),
}


@click.command()
@click.argument("agent", type=click.Choice([*AGENTS]))
@click.option("--force", is_flag=True, help="Replace a copy of the skill that differs.")
def install(agent: str, force: bool) -> None:
    """Give a coding agent the evograft skill and MCP server.

    Run it in your project's folder.
    """
    files, skill = AGENTS[agent], read_text(SKILL / "SKILL.md")
    target, config = Path(files.skills, SKILL.name, "SKILL.md"), Path(files.config)
    changes: dict[Path, str] = {}
    if not target.exists() or read_text(target) != skill:
        if target.exists() and not force:
            raise InputError(f"{target} differs from this release's. To replace it, add --force.")
        changes[target] = skill
    if not find_spec("mcp"):
        say(f"{missing_extra('The MCP server', 'mcp')}\nThe skill works without it.")
    elif text := _add_server(files, config):
        changes[config] = text
    write_all(changes)
    for file in changes:
        put(f"Wrote {file}")
    put(files.next_step if config in changes else "Done." if changes else "Nothing has changed.")


def _add_server(files: AgentFiles, config: Path) -> str | None:
    text = read_text(config) if config.exists() else ""
    try:
        return files.add_server(text if text.strip() else "")
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"The server cannot be added to {config}, and nothing was written. Fix that file, or "
            f"add the command `evograft mcp` to it by hand. The cause: {error}"
        ) from None
