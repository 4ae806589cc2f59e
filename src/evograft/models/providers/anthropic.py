"""The provider for Anthropic's messages API, translated to and from OpenAI's shapes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from evograft.core.attachments import content_parts, message_text, split_data_url
from evograft.core.chat import Message, Reply, Request, ToolCall
from evograft.core.errors import missing_extra
from evograft.core.retries import Retries
from evograft.models.base import Model, parse_finish_reason
from evograft.models.hosted import DEFAULT_TIMEOUT
from evograft.models.prices import Price, TokenCounts
from evograft.models.providers.sdk import SdkModel, ServerConfig
from evograft.models.providers.streaming import Events, add_delta
from evograft.models.providers.wire_format import SYSTEM_ROLES, Fields, WireFormat

DEFAULT_URL = "https://api.anthropic.com"
_CACHE_MARK = {"cache_control": {"type": "ephemeral"}}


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
        model = claude("claude-sonnet-5-6", max_tokens=1024)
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

    def _choose_format(self, request: Request, refused: Mapping[str, set[str]]) -> WireFormat:
        return MessagesFormat()


class MessagesFormat(WireFormat):
    name = resource = "messages"

    def build_body(self, model: str, request: Request, refused: set[str]) -> Fields:
        system: list[dict[str, Any]] = []
        turns: list[dict[str, Any]] = []
        for message in request.messages:
            role = "assistant" if message["role"] == "assistant" else "user"
            blocks = [*(self.find_turn(message) or _to_blocks(message))]
            if message["role"] in SYSTEM_ROLES:
                if system and blocks:
                    system[-1]["text"] += "\n\n"
                system += blocks
            elif turns and turns[-1]["role"] == role:  # results of parallel calls share one turn
                turns[-1]["content"] += blocks
            elif blocks:
                turns.append({"role": role, "content": blocks})
        is_marked = any("cache_control" in block for block in system)
        instructions = system if is_marked else message_text({"content": system})
        return {
            "model": model,
            "messages": turns,
            "max_tokens": request.max_tokens,
            **({"system": instructions} if system else {}),
            **({"tools": list(map(_to_tool, request.tools))} if request.tools else {}),
        }

    def build_settings(
        self, model: str, effort: str | None, response_format: Mapping[str, Any] | None
    ) -> dict[str, Fields]:
        from anthropic import transform_schema

        settings: dict[str, Fields] = {"cache": {}}
        if effort:
            settings["thinking"] = {"thinking": {"type": "adaptive"}}
            if effort == "none":
                settings["thinking"] = {"thinking": {"type": "disabled"}}
            else:
                level = "low" if effort == "minimal" else effort
                settings["reasoning_effort"] = {"output_config": {"effort": level}}
        if response_format and "json_schema" in response_format:
            schema = dict(response_format["json_schema"]["schema"])
            with suppress(ValueError):  # the server says what is wrong with such a schema
                schema = transform_schema(schema)
            wanted = {"type": "json_schema", "schema": schema}
            settings["response_format"] = {"output_config": {"format": wanted}}
        return settings

    def join_events(self, events: Events) -> dict[str, Any]:
        answer: dict[str, Any] = {}
        blocks: dict[int, dict[str, Any]] = {}
        usage: dict[str, Any] = {}
        for event in events:
            if event["type"] == "message_start":
                add_delta(usage, event["message"].get("usage") or {})
            elif event["type"] == "content_block_start":
                add_delta(blocks.setdefault(event["index"], {}), event["content_block"])
            elif event["type"] == "content_block_delta" and "citation" not in event["delta"]:
                add_delta(blocks[event["index"]], event["delta"] | {"type": None})
            elif event["type"] == "message_delta":
                answer |= event["delta"]
                add_delta(usage, event.get("usage") or {})  # its counts are totals
            elif event["type"] == "message_stop":
                break
        if "stop_reason" not in answer:
            raise EOFError
        return answer | {"content": [*blocks.values()], "usage": usage}

    def parse_reply(self, answer: dict[str, Any]) -> Reply:
        blocks, calls = [dict(each) for each in answer["content"]], []
        for block in blocks:
            if streamed := block.pop("partial_json", ""):
                block["input"] = parse_arguments(streamed)
            if block["type"] == "tool_use":
                # Arguments that were cut off stay as written, so that the tool is not called.
                is_whole = block["input"] or not streamed
                whole = json.dumps(block["input"], ensure_ascii=False)
                calls.append(ToolCall(block["id"], block["name"], whole if is_whole else streamed))
        kept = [each for each in blocks if each["type"] != "text" or each["text"].strip()]
        has_state = any(each["type"] not in ("text", "tool_use") for each in blocks)
        return Reply(
            text="".join(block["text"] for block in blocks if block["type"] == "text"),
            finish_reason=parse_finish_reason(answer.get("stop_reason"), tuple(calls)),
            reasoning="\n".join(each["thinking"] for each in blocks if each["type"] == "thinking"),
            tool_calls=tuple(calls),
            provider_state=kept if has_state else None,
        )

    def parse_tokens(self, usage: Mapping[str, Any]) -> TokenCounts | None:
        return parse_anthropic_tokens(usage)


def parse_anthropic_tokens(usage: Mapping[str, Any]) -> TokenCounts | None:
    """Read a `usage` object, whose `input_tokens` leaves out the cached ones."""
    fresh, output = usage.get("input_tokens"), usage.get("output_tokens")
    if fresh is None or output is None:
        return None
    read = usage.get("cache_read_input_tokens") or 0
    written = usage.get("cache_creation_input_tokens") or 0
    return TokenCounts(fresh + read + written, output, read, written)


def _to_blocks(message: Message) -> list[dict[str, Any]]:
    parts = content_parts(message.get("content"))
    if message["role"] == "tool":
        result = {"tool_use_id": message["tool_call_id"], "content": message_text(message)}
        mark = _CACHE_MARK if any(part.get("cache") for part in parts) else {}
        return [{"type": "tool_result", **result, **mark}]
    blocks: list[dict[str, Any]] = []
    for part in parts:
        if part["type"] != "text" or part["text"].strip():
            blocks.append(_to_block(part))
        elif blocks and "text" in blocks[-1]:  # the API refuses a blank block
            blocks[-1]["text"] += part["text"]
    return [*blocks, *map(_to_tool_use, message.get("tool_calls") or ())]


def _to_block(part: Mapping[str, Any]) -> dict[str, Any]:
    if part["type"] == "text":
        own = {"cache_control": part["cache_control"]} if "cache_control" in part else {}
        return {"type": "text", "text": part["text"], **(_CACHE_MARK if part.get("cache") else own)}
    media_type, data = split_data_url(part["image_url"]["url"])
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def _to_tool_use(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call["function"]
    given = parse_arguments(function.get("arguments") or "{}")
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": given}


def parse_arguments(text: str) -> dict[str, Any]:
    with suppress(ValueError):  # malformed arguments in the history must not end the dialogue
        if isinstance(arguments := json.loads(text), dict):
            return arguments
    return {}


def _to_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    return {
        "name": function["name"],
        "description": function.get("description", ""),
        "input_schema": function.get("parameters") or {"type": "object", "properties": {}},
    }
