"""Anthropic's messages API, translated to and from OpenAI's shapes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from evograft.core.chat import Message, Reply, Request, ToolCall
from evograft.core.errors import missing_extra
from evograft.core.retries import Retries
from evograft.models.base import DEFAULT_MAX_TOKENS, Model, content_text, parse_finish_reason
from evograft.models.hosted import DEFAULT_TIMEOUT, HostedModel, ServerConfig
from evograft.models.prices import Price, TokenCounts, price_tokens

DEFAULT_URL = "https://api.anthropic.com"
_SYSTEM_ROLES = ("system", "developer")


class ClaudeModel(HostedModel):
    sdk, client_class, route = "anthropic", "Anthropic", "/v1(/messages)?"

    def _resource(self, client: Any) -> Any:
        return client.messages

    def _body(self, request: Request) -> dict[str, Any]:
        system: list[str] = []
        turns: list[dict[str, Any]] = []
        for message in request.messages:
            role = "assistant" if message["role"] == "assistant" else "user"
            if message["role"] in _SYSTEM_ROLES:
                system.append(content_text(message.get("content")))
            elif turns and turns[-1]["role"] == role:  # results of parallel calls share one turn
                turns[-1]["content"] += _blocks(message)
            elif blocks := _blocks(message):
                turns.append({"role": role, "content": blocks})
        return {
            "model": self.name,
            "messages": turns,
            "max_tokens": self._token_limit(request),
            **({"system": "\n\n".join(system)} if any(system) else {}),
            **({"tools": list(map(_tool, request.tools))} if request.tools else {}),
        }

    def _reply(self, answer: dict[str, Any]) -> Reply:
        blocks = list(answer["content"])
        calls = tuple(
            ToolCall(block["id"], block["name"], json.dumps(block["input"], ensure_ascii=False))
            for block in blocks
            if block["type"] == "tool_use"
        )
        return Reply(
            text=content_text(blocks),
            finish_reason=parse_finish_reason(answer.get("stop_reason"), calls),
            usage=price_tokens(anthropic_tokens(answer.get("usage") or {}), self._price),
            reasoning="\n".join(each["thinking"] for each in blocks if each["type"] == "thinking"),
            tool_calls=calls,
        )


def claude(
    model: str,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    temperature: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    price: Price | None = None,
    retries: Retries | None = None,
    headers: Mapping[str, str] | None = None,
    extra_body: Mapping[str, Any] | None = None,
) -> Model:
    """A model on Anthropic's API, with the settings of `openai_compatible`.

    `base_url` and `api_key` default to ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY.
    """
    if not find_spec("anthropic"):
        raise missing_extra("A Claude model", "anthropic")
    server = ServerConfig.find("ANTHROPIC", DEFAULT_URL, base_url, api_key, timeout, headers)
    server.require_key()
    return ClaudeModel(
        model,
        server,
        max_tokens=max_tokens,
        temperature=temperature,
        price=price,
        retries=retries,
        extra_body=extra_body,
    )


def anthropic_tokens(usage: Mapping[str, Any]) -> TokenCounts | None:
    """Anthropic leaves cached tokens out of `input_tokens`."""
    fresh, output = usage.get("input_tokens"), usage.get("output_tokens")
    if fresh is None or output is None:
        return None
    read = usage.get("cache_read_input_tokens") or 0
    written = usage.get("cache_creation_input_tokens") or 0
    return TokenCounts(fresh + read + written, output, read, written)


def _blocks(message: Message) -> list[dict[str, Any]]:
    text = content_text(message.get("content"))
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}]
    said = [{"type": "text", "text": text}] if text.strip() else []  # blank blocks are refused
    return [*said, *map(_tool_use, message.get("tool_calls") or ())]


def _tool_use(call: Mapping[str, Any]) -> dict[str, Any]:
    function, arguments = call["function"], None
    with suppress(ValueError):  # malformed arguments in the history must not end the dialogue
        arguments = json.loads(function.get("arguments") or "{}")
    given = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": given}


def _tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    return {
        "name": function["name"],
        "description": function.get("description", ""),
        "input_schema": function.get("parameters") or {"type": "object", "properties": {}},
    }
