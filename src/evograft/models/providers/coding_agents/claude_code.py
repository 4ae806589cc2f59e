"""Claude Code: its options, the part of its settings that is its login, and its events."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from evograft.core.attachments import message_text
from evograft.core.chat import ReplyUsage
from evograft.core.errors import ProviderError
from evograft.core.secrets import quote_error
from evograft.models.hosted import ErrorResponse
from evograft.models.prices import Price, TokenCounts
from evograft.models.providers.anthropic import parse_anthropic_tokens
from evograft.models.providers.coding_agents.base import (
    PLAIN_INSTRUCTIONS,
    AgentCall,
    AgentTranscript,
    CodingAgent,
)
from evograft.models.providers.coding_agents.home import (
    CloudLogin,
    CodingAgentLogin,
    read_json,
    remember_login,
)

MAX_STATE_BYTES = 2**28
# What the command's aliases stand for. Only estimates use these, since a bill names its model.
ALIASES = {
    "default": "claude-opus-5-6",
    "opus": "claude-opus-5-6",
    "sonnet": "claude-sonnet-5-6",
    "haiku": "claude-haiku-5-5",
    "fable": "claude-fable-5-1",
}
_STATE = ".claude.json"
_LOGIN_STATE = (
    "oauthAccount", "primaryApiKey", "customApiKeyResponses", "hasCompletedOnboarding", "userID",
)  # fmt: skip
_LOGIN_SETTINGS = (
    "apiKeyHelper", "awsAuthRefresh", "awsCredentialExport", "gcpAuthRefresh", "forceLoginMethod",
    "forceLoginOrgUUID", "model", "modelOverrides",
)  # fmt: skip
_LOGIN_VARIABLES = re.compile(
    r"ANTHROPIC_\w+|API_TIMEOUT_MS|CLAUDE_CODE_(USE_(BEDROCK|VERTEX|FOUNDRY|MANTLE)|SKIP_\w+_AUTH"
    r"|(OAUTH|CLIENT|API_KEY|CERT|PROXY)_\w+|MAX_RETRIES|MAX_OUTPUT_TOKENS"
    r"|DISABLE_(NONESSENTIAL_TRAFFIC|EXPERIMENTAL_BETAS))"
)
_OPTIONS = (
    "-p", "--output-format=stream-json", "--verbose", "--include-partial-messages",
    "--no-session-persistence",
)  # fmt: skip
_TOOLS, _WEB_TOOLS = "Bash,Edit,Write,NotebookEdit,Read,Skill", "WebFetch,WebSearch"
_VARIABLES = {
    "CLAUDE_CODE_NO_MODEL_FALLBACK": "1",  # or another model would be measured, with no word
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    "DISABLE_AUTOUPDATER": "1",
    "ENABLE_CLAUDEAI_MCP_SERVERS": "false",  # the account's connectors
}


class ClaudeCodeTranscript(AgentTranscript):
    """Reads `stream-json`. `result` is the last event, which has the whole bill."""

    def __init__(self, call: AgentCall, output: Path, price: Price | None) -> None:
        super().__init__(call, output, price)
        self.result: Mapping[str, Any] = {}
        self.last_text = ""
        self._open_calls: dict[str, str] = {}
        self._streaming = ""

    def _read_event(self, event: Mapping[str, Any]) -> None:
        kind = event.get("type")
        if kind == "result" or "result" in event:
            self._read_result(event)
        elif kind == "stream_event":
            self._read_stream(event["event"])
        elif kind in ("assistant", "user"):
            self._count(event["message"])  # a subagent's requests are not streamed
            for block in event["message"]["content"]:
                self._read_block(block)

    def _read_stream(self, event: Mapping[str, Any]) -> None:
        if event["type"] == "message_start":
            self._streaming, self.continues = event["message"]["id"], False
            self._count(event["message"])
        elif event["type"] == "message_delta":
            model, tokens = self.requests[self._streaming]
            whole = parse_anthropic_tokens(event["usage"])  # some gateways count the input last
            tokens = whole if whole and whole.input > tokens.input else tokens
            output = event["usage"]["output_tokens"]
            self.requests[self._streaming] = model, replace(tokens, output=output)
            self.continues = event["delta"].get("stop_reason") == "tool_use"

    def _count(self, message: Mapping[str, Any]) -> None:
        if (tokens := parse_anthropic_tokens(message.get("usage") or {})) and any(
            vars(tokens).values()
        ):
            self.requests.setdefault(message["id"], (message["model"], tokens))

    def _read_block(self, block: Mapping[str, Any]) -> None:
        if block["type"] == "text":
            self.steps.append(text := block["text"])
            self.last_text = text
        elif block["type"] == "tool_use":
            given = block["input"].get("command") or json.dumps(block["input"], ensure_ascii=False)
            self._open_calls[block["id"]] = f"{block['name']}: {given}"
        elif block["type"] == "tool_result":
            self.add_action(self._open_calls.pop(block["tool_use_id"]), message_text(block))

    def _read_result(self, result: Mapping[str, Any]) -> None:
        self.result, self.continues = result, False
        for tool in sorted({each["tool_name"] for each in result.get("permission_denials") or ()}):
            self.notices.append(
                f"Claude Code refused some of its own calls of {tool}, as the traces show. It does "
                "not write under .claude or .git, and it needs --allow-network for the web."
            )
        bills = {}
        for model, used in (result.get("modelUsage") or {}).items():
            read, written = used["cacheReadInputTokens"], used["cacheCreationInputTokens"]
            whole = used["inputTokens"] + read + written
            bills[model] = model, TokenCounts(whole, used["outputTokens"], read, written)
        if "modelUsage" not in result and (tokens := parse_anthropic_tokens(result["usage"])):
            bills[""] = "", tokens
        self.requests = bills or self.requests

    def usage(self) -> ReplyUsage:
        usage = super().usage()
        if self._price or "total_cost_usd" not in self.result:
            return usage
        return replace(usage, cost=self.result["total_cost_usd"])


class ClaudeCode(CodingAgent):
    spec, program = "claude-code", "claude"
    transcript_class = ClaudeCodeTranscript
    login = CodingAgentLogin(
        ".claude",
        "CLAUDE_CONFIG_DIR",
        ".credentials.json",
        _LOGIN_VARIABLES,
        clouds=(
            CloudLogin("CLAUDE_CODE_USE_BEDROCK", ("AWS_",), ".aws"),
            CloudLogin(
                "CLAUDE_CODE_USE_VERTEX", ("GOOGLE_", "CLOUD_ML_", "VERTEX_"), ".config/gcloud"
            ),
            CloudLogin("CLAUDE_CODE_USE_FOUNDRY", ("AZURE_",), ".azure"),
        ),
    )
    plain_tokens, task_tokens, shared_tokens = 530, 12_700, 9_400
    reports_cost = True

    def _read_settings(self) -> dict[str, Any]:
        given = read_json(self.login.locate() / "settings.json")
        clouds = tuple(prefix for cloud in self.login.clouds for prefix in cloud.prefixes)
        variables = {
            name: value
            for name, value in (given["env"] if isinstance(given.get("env"), dict) else {}).items()
            if self.login.is_login_variable(name) or name.startswith(clouds)
        }
        return {name: given[name] for name in _LOGIN_SETTINGS if name in given} | {"env": variables}

    def _resolve_model(self) -> str:
        settings = self._read_settings()
        variables = {**os.environ, **settings["env"]}
        name = self._model or variables.get("ANTHROPIC_MODEL") or settings.get("model") or "default"
        name = str(name).removesuffix("[1m]")
        return variables.get(f"ANTHROPIC_DEFAULT_{name.upper()}_MODEL") or ALIASES.get(name, name)

    def _prepare(self, call: AgentCall) -> tuple[list[str], str]:
        home, workspace = call.home, call.workspace
        (home.folder / "settings.json").write_text(json.dumps(call.settings))
        is_moved = self.login.variable in home.variables
        real, own = (self.login.locate(), home.folder) if is_moved else (Path.home(), home.path)
        state = read_json(real / _STATE, MAX_STATE_BYTES)
        remember_login(state := {name: state[name] for name in _LOGIN_STATE if name in state})
        (own / _STATE).write_text(json.dumps(state))
        home.variables |= _VARIABLES

        options = [*_OPTIONS]
        options += [f"--model={self._model}"] if self._model else []
        options += [f"--effort={self.reasoning_effort}"] if self.reasoning_effort else []
        if call.stop_cost is not None and not self._own_price:  # it knows only its own prices
            options.append(f"--max-budget-usd={max(call.stop_cost, 1e-6):.6f}")
        # After a space, a slash does not start one of the command's own commands.
        prompt = f" {call.prompt}" if call.prompt.startswith("/") else call.prompt
        if workspace is None:
            home.variables["CLAUDE_CODE_DISABLE_ATTACHMENTS"] = "1"  # or `@name` would read a file
            plain = "--tools=", f"--system-prompt={PLAIN_INSTRUCTIONS}", "--safe-mode"
            return [*options, *plain], prompt

        (home.folder / "CLAUDE.md").write_text(workspace.instructions, "utf-8", "replace")
        home.variables["CLAUDE_CODE_SHELL"] = shutil.which("bash") or "/bin/bash"
        home.variables["CLAUDE_CODE_SHELL_PREFIX"] = str(call.shell)
        tools = f"{_TOOLS},{_WEB_TOOLS}" if self.sandbox.network else _TOOLS
        options += ["--permission-mode=dontAsk", f"--allowedTools={tools}"]
        return options, f"/{workspace.skill} {call.prompt}" if workspace.skill else prompt

    def _read_answer(self, transcript: ClaudeCodeTranscript) -> str | None:
        result = transcript.result
        if result.get("subtype") == "error_max_budget_usd":
            if result.get("stop_reason") == "end_turn":  # the request that passed it was the last
                return transcript.last_text
            raise self._make_cost_error(transcript.call.stop_cost)
        if result.get("is_error") or result.get("subtype", "success") != "success":
            cause = str(result.get("result") or result.get("errors") or result.get("subtype"))
            error = self._make_error(cause)
            if (status := result.get("api_error_status")) and error.kind != "fatal":
                response = ErrorResponse.parse(int(status), cause, {})
                raise response.to_error(self.name, "the `claude` login")
            raise error
        if result.get("modelUsage") == {}:  # it has answered by itself, as to an unknown skill
            said = quote_error(result.get("result") or transcript.last_text)
            raise ProviderError(
                f"{self.name} sent nothing to its model. It said: {said}", "request"
            )
        return answer if isinstance(answer := result.get("result"), str) else None
