"""The provider for Anthropic's messages API, translated to and from OpenAI's shapes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from evograft.core.attachments import content_parts, image_urls, message_text, split_data_url
from evograft.core.chat import Message, Reply, Request, ToolCall
from evograft.core.errors import missing_extra
from evograft.core.retries import Retries
from evograft.models.base import Model, parse_finish_reason
from evograft.models.hosted import DEFAULT_TIMEOUT
from evograft.models.prices import Price, TokenCounts, price_tokens
from evograft.models.providers.sdk import SdkModel, ServerConfig

DEFAULT_URL = "https://api.anthropic.com"
_SYSTEM_ROLES = ("system", "developer")


def claude(
    model: str,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    price: Price | None = None,
    retries: Retries | None = None,
    headers: Mapping[str, str] | None = None,
    extra_body: Mapping[str, Any] | None = None,
    reasoning_effort: str | None = None,
    response_format: str | Mapping[str, Any] | None = None,
    cache: bool = True,
) -> Model:
    """Create a model on Anthropic's API. It needs the `anthropic` extra.

    The arguments are those of `openai_compatible`. `base_url` and `api_key` default to
    ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY.

    Example:
        model = claude("claude-sonnet-4-5", max_tokens=1024)
    """
    if not find_spec("anthropic"):
        raise missing_extra("A Claude model", "anthropic")
    server = ServerConfig.resolve("ANTHROPIC", DEFAULT_URL, base_url, api_key, headers)
    server.require_key()
    return ClaudeModel(
        model,
        server,
        extra_body,
        max_tokens=max_tokens,
        temperature=temperature,
        timeout=timeout,
        price=price,
        retries=retries,
        reasoning_effort=reasoning_effort,
        response_format=response_format,
        cache=cache,
    )


class ClaudeModel(SdkModel):
    sdk, client_class, route = "anthropic", "Anthropic", "/v1(/messages)?"

    def _get_resource(self, client: Any) -> Any:
        return client.messages

    def _build_body(self, request: Request) -> dict[str, Any]:
        system: list[str] = []
        turns: list[dict[str, Any]] = []
        for message in request.messages:
            role = "assistant" if message["role"] == "assistant" else "user"
            if message["role"] in _SYSTEM_ROLES:
                system.append(message_text(message))
            elif turns and turns[-1]["role"] == role:  # results of parallel calls share one turn
                turns[-1]["content"] += _to_blocks(message)
            elif blocks := _to_blocks(message):
                turns.append({"role": role, "content": blocks})
        return {
            "model": self.name,
            "messages": turns,
            "max_tokens": request.max_tokens,
            **({"system": "\n\n".join(system)} if any(system) else {}),
            **({"tools": list(map(_to_tool, request.tools))} if request.tools else {}),
        }

    def _parse_reply(self, answer: dict[str, Any]) -> Reply:
        blocks = list(answer["content"])
        calls = tuple(
            ToolCall(block["id"], block["name"], json.dumps(block["input"], ensure_ascii=False))
            for block in blocks
            if block["type"] == "tool_use"
        )
        return Reply(
            text="".join(block["text"] for block in blocks if block["type"] == "text"),
            finish_reason=parse_finish_reason(answer.get("stop_reason"), calls),
            usage=price_tokens(parse_anthropic_tokens(answer.get("usage") or {}), self._price),
            reasoning="\n".join(each["thinking"] for each in blocks if each["type"] == "thinking"),
            tool_calls=calls,
        )


def parse_anthropic_tokens(usage: Mapping[str, Any]) -> TokenCounts | None:
    """Read a `usage` object, whose `input_tokens` leaves out the cached ones."""
    fresh, output = usage.get("input_tokens"), usage.get("output_tokens")
    if fresh is None or output is None:
        return None
    read = usage.get("cache_read_input_tokens") or 0
    written = usage.get("cache_creation_input_tokens") or 0
    return TokenCounts(fresh + read + written, output, read, written)


def _to_blocks(message: Message) -> list[dict[str, Any]]:
    text = message_text(message)
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}]
    parts = content_parts(message["content"] if image_urls([message]) else text)
    # The API refuses a blank text block.
    blocks = [_to_block(part) for part in parts if part["type"] != "text" or part["text"].strip()]
    return [*blocks, *map(_to_tool_use, message.get("tool_calls") or ())]


def _to_block(part: Mapping[str, Any]) -> dict[str, Any]:
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    media_type, data = split_data_url(part["image_url"]["url"])
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def _to_tool_use(call: Mapping[str, Any]) -> dict[str, Any]:
    function, arguments = call["function"], None
    with suppress(ValueError):  # malformed arguments in the history must not end the dialogue
        arguments = json.loads(function.get("arguments") or "{}")
    given = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": given}


def _to_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    return {
        "name": function["name"],
        "description": function.get("description", ""),
        "input_schema": function.get("parameters") or {"type": "object", "properties": {}},
    }
