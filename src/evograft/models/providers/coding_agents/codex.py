"""Codex: its options, the part of its settings that is its login, and its events."""

from __future__ import annotations

import json
import re
import shlex
import subprocess
import tempfile
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from evograft.core.errors import InputError, ProviderError
from evograft.models.prices import Price, TokenCounts
from evograft.models.providers.coding_agents.base import (
    PLAIN_INSTRUCTIONS,
    AgentCall,
    AgentTranscript,
    CodingAgent,
    JsonLines,
)
from evograft.models.providers.coding_agents.home import CodingAgentLogin
from evograft.sandbox.settings import search_path

CATALOG_SECONDS = 60.0
_LOGIN_SETTINGS = (
    "model", "model_provider", "model_providers", "model_catalog_json", "model_context_window",
    "openai_base_url", "chatgpt_base_url", "oss_provider", "cli_auth_credentials_store",
    "forced_login_method", "forced_chatgpt_workspace_id",
)  # fmt: skip
_SETTINGS = {
    "approval_policy": "never",
    "allow_login_shell": False,  # which would replace the PATH
    "check_for_update_on_startup": False,
    "project_doc_max_bytes": 2**30,  # by default it cuts AGENTS.md at 32 KiB
    "analytics.enabled": False,
    "features.apps": False,  # the account's connectors
    "features.plugins": False,
    "features.shell_snapshot": False,
}
_PLAIN_SETTINGS = dict.fromkeys(
    (
        "include_permissions_instructions", "include_environment_context",
        "include_collaboration_mode_instructions", "skills.include_instructions",
        "skills.bundled.enabled", "agents.enabled", "tools.experimental_request_user_input.enabled",
        "features.shell_tool", "features.view_image", "features.sleep_tool", "features.goals",
        "features.image_generation",
    ),
    False,
)  # fmt: skip
# A model's entry in the catalog gives it tools that no setting removes.
_NO_TOOLS: dict[str, Any] = {
    "tool_mode": None,
    "apply_patch_tool_type": None,
    "multi_agent_version": None,
    "experimental_supported_tools": [],
    "supports_search_tool": False,
}


class CodexTranscript(AgentTranscript):
    """Reads the printed events and, for the tokens of each request, the session's own files.

    The printed events give the tokens only at the end, which is too late for a cap.
    """

    def __init__(self, call: AgentCall, output: Path, price: Price | None) -> None:
        super().__init__(call, output, price)
        self.sessions: dict[Path, JsonLines] = {}
        self.answer, self.error = "", ""
        self.is_complete = self.has_skill = self._called = False

    def update(self) -> None:
        for file in self.call.home.folder.glob("sessions/*/*/*/*.jsonl"):
            if file.is_file() and file.resolve() == file:  # the agent can write here
                for record in self.sessions.setdefault(file, JsonLines(file)).read_new():
                    with suppress(AttributeError, LookupError, TypeError):
                        self._read_record(record["type"], record["payload"])
        super().update()

    def _read_record(self, kind: str, payload: Mapping[str, Any]) -> None:
        if kind == "token_usage_record":
            key = f"{len(self.requests)}"
            self.requests[key] = payload["model"], _parse_tokens(payload["usage"])
            self.continues, self._called = self._called, False
        elif kind == "response_item" and payload["type"].endswith("_call"):
            self._called = True
        elif kind == "response_item" and payload["role"] == "user":
            self.has_skill |= any(part["text"].startswith("<skill>") for part in payload["content"])

    def _read_event(self, event: Mapping[str, Any]) -> None:
        if event["type"] == "item.completed":
            self._read_item(event["item"])
        elif event["type"] in ("error", "turn.failed"):
            self.error = str(event.get("error", event)["message"])
        elif event["type"] == "turn.completed":  # so it has recovered from any earlier error
            self.is_complete, self.continues = True, False
            if not self.requests:
                model = self.call.settings.get("model", "")
                self.requests[""] = model, _parse_tokens(event["usage"])

    def _read_item(self, item: Mapping[str, Any]) -> None:
        if item["type"] == "agent_message":
            self.steps.append(text := item["text"])
            self.answer = text
        elif item["type"] == "command_execution":
            status = f" (exit status {item['exit_code']})" if item.get("exit_code") else ""
            self.add_action(item["command"], item["aggregated_output"].strip() + status)
        elif item["type"] not in ("reasoning", "error"):
            given = {k: v for k, v in item.items() if k not in ("id", "type", "status")}
            self.add_action(f"{item['type']}: {json.dumps(given)}", item.get("status", "done"))


class Codex(CodingAgent):
    spec = program = "codex"
    transcript_class = CodexTranscript
    login = CodingAgentLogin(
        ".codex",
        "CODEX_HOME",
        "auth.json",
        re.compile(r"OPENAI_\w+|CODEX_(API_KEY|ACCESS_TOKEN|CA_CERTIFICATE)"),
    )
    plain_tokens, task_tokens = 600, 11_300

    def _read_settings(self) -> dict[str, Any]:
        file = self.login.locate() / "config.toml"
        try:
            given = tomllib.loads(file.read_text("utf-8")) if file.exists() else {}
            given |= given.get("profiles", {}).get(given.get("profile"), {})
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise InputError(f"Cannot read {file}: {error}. Correct it.") from None
        settings = {name: given[name] for name in _LOGIN_SETTINGS if name in given}
        return settings | ({"model": self._model} if self._model else {})

    def _resolve_model(self) -> str:
        if named := self._read_settings().get("model"):
            return str(named)
        listed = (each for each in _read_catalog(self._path) if each.get("visibility") == "list")
        first = min(listed, key=lambda each: each["priority"], default=None)
        return first["slug"] if first else ""

    def _prepare(self, call: AgentCall) -> tuple[list[str], str]:
        home, workspace, prompt = call.home, call.workspace, call.prompt
        settings = {**call.settings, **_SETTINGS}
        if self.reasoning_effort:
            settings["model_reasoning_effort"] = self.reasoning_effort
        if not (workspace and self.sandbox.network):
            settings["web_search"] = "disabled"
        mode = "read-only"
        if workspace is None:
            (instructions := home.path / "instructions.md").write_text(PLAIN_INSTRUCTIONS)
            settings |= _PLAIN_SETTINGS | {"model_instructions_file": str(instructions)}
            if "model_catalog_json" not in settings and (models := _read_catalog(self._path)):
                catalog = home.path / "models.json"
                catalog.write_text(json.dumps({"models": [each | _NO_TOOLS for each in models]}))
                settings["model_catalog_json"] = str(catalog)
        else:
            # Its own sandbox cannot start inside ours, so ours has to confine its commands.
            mode = "workspace-write" if call.level == "process" else "danger-full-access"
            settings["sandbox_workspace_write.network_access"] = self.sandbox.network
            settings |= _redirect_shell(call)
            (home.folder / "AGENTS.md").write_text(workspace.instructions, "utf-8", "replace")
            prompt = f"${workspace.skill} {prompt}" if workspace.skill else prompt
        lines = (f"{name} = {_format_toml(value)}\n" for name, value in settings.items())
        (home.folder / "config.toml").write_text("".join(lines), "utf-8")
        return ["exec", "--json", "--skip-git-repo-check", f"--sandbox={mode}", "-"], prompt

    def _read_answer(self, transcript: CodexTranscript) -> str | None:
        if not transcript.is_complete:
            if transcript.error:
                raise self._make_error(transcript.error)
            return None
        workspace = transcript.call.workspace
        if workspace and workspace.skill and transcript.sessions and not transcript.has_skill:
            raise ProviderError(
                f"{self.name} did not load the skill ${workspace.skill}. Its SKILL.md needs "
                "front matter with a description, and a name of letters, digits and hyphens.",
                "fatal",
            )
        return transcript.answer


def _redirect_shell(call: AgentCall) -> dict[str, Any]:
    """Return settings under which Bash and Zsh, as they start, hand their command to our script."""
    command = '"${BASH_EXECUTION_STRING:-$ZSH_EXECUTION_STRING}"'
    (startup := call.home.path / ".zshenv").write_text(
        f"exec {shlex.quote(str(call.shell))} {command}\n"
    )
    return {
        "shell_environment_policy.set": {"BASH_ENV": str(startup), "ZDOTDIR": str(startup.parent)},
        "shell_environment_policy.exclude": call.home.keys,
    }


@cache
def _read_catalog(program: str) -> list[dict[str, Any]]:
    """Return the models that this release of Codex knows. It needs no login and no network."""
    with (
        suppress(OSError, LookupError, TypeError, ValueError, subprocess.TimeoutExpired),
        tempfile.TemporaryDirectory(prefix="evograft-", ignore_cleanup_errors=True) as home,
    ):
        done = subprocess.run(
            [program, "debug", "models", "--bundled"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=home,
            env={"HOME": home, "PATH": search_path()},
            timeout=CATALOG_SECONDS,
        )
        return [*json.loads(done.stdout)["models"]]
    return []


def _parse_tokens(usage: Mapping[str, Any]) -> TokenCounts:
    read, written = (usage.get(f"{n}_input_tokens") or 0 for n in ("cached", "cache_write"))
    return TokenCounts(usage["input_tokens"], usage["output_tokens"], read, written)


def _format_toml(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_format_toml(key)} = {_format_toml(each)}" for key, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_toml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)
