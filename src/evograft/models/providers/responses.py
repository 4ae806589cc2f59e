"""The wire format of OpenAI's Responses API, without which its newer models take no tools."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from evograft.core.attachments import content_parts, message_text
from evograft.core.chat import Message, Reply, Request, ToolCall
from evograft.models.base import parse_finish_reason
from evograft.models.providers.streaming import Events
from evograft.models.providers.wire_format import Fields, WireFormat, build_breakpoint_settings

MIN_OUTPUT_TOKENS = 16  # the API refuses a lower limit
_LAST_EVENTS = "response.completed", "response.incomplete", "response.failed"


class ResponsesFormat(WireFormat):
    """Stores nothing on the server. Each request carries the earlier reasoning, encrypted."""

    name = "responses"

    def get_resource(self, client: Any) -> Any:
        return client.responses

    def build_body(self, model: str, request: Request, refused: set[str]) -> Fields:
        return {
            "model": model,
            "input": [item for message in request.messages for item in self._to_items(message)],
            "max_output_tokens": max(request.max_tokens or 0, MIN_OUTPUT_TOKENS),
            "store": False,
            **({"tools": [*map(_to_tool, request.tools)]} if request.tools else {}),
        }

    def build_settings(
        self, model: str, effort: str | None, response_format: Mapping[str, Any] | None
    ) -> dict[str, Fields]:
        settings = build_breakpoint_settings(model)
        settings["include"] = {"include": ["reasoning.encrypted_content"]}
        if effort:
            settings["reasoning_effort"] = {"reasoning": {"effort": effort}}
        if response_format:
            flat = {"type": response_format["type"], **response_format.get("json_schema", {})}
            settings["response_format"] = {"text": {"format": flat}}
        return settings

    def join_events(self, events: Events) -> dict[str, Any]:
        items = []
        for event in events:
            if event["type"] == "response.output_item.done":
                items.append(event["item"])
            elif event["type"] in _LAST_EVENTS:
                return {**event["response"], "output": items or event["response"].get("output")}
        raise EOFError

    def parse_reply(self, answer: dict[str, Any]) -> Reply:
        if answer.get("status") in ("failed", "cancelled"):
            raise ValueError("the server gave up part-way")
        items = [*answer["output"]]

        def read(kind: str, field: str, key: str) -> list[str]:
            lists = (item.get(field) or () for item in items if item["type"] == kind)
            return [part[key] for parts in lists for part in parts if part.get(key)]

        calls = tuple(
            ToolCall(item["call_id"], item["name"], item.get("arguments") or "{}")
            for item in items
            if item["type"] == "function_call"
        )
        refusal = "".join(read("message", "content", "refusal"))
        reason = (answer.get("incomplete_details") or {}).get("reason")
        if answer.get("status") == "incomplete" and reason != "content_filter":
            reason = "length"
        thoughts = read("reasoning", "content", "text") or read("reasoning", "summary", "text")
        return Reply(
            text=_read_answer(items) or refusal,
            finish_reason=parse_finish_reason("refusal" if refusal else reason, calls),
            reasoning="\n".join(thoughts),
            tool_calls=calls,
            provider_state=items,
        )

    def _to_items(self, message: Message) -> Iterator[Mapping[str, Any]]:
        role, parts = message["role"], content_parts(message.get("content"))
        if turn := self.find_turn(message):
            yield from turn
        elif role == "assistant":
            if text := message_text(message):
                yield {"role": role, "content": text}
            for call in message.get("tool_calls") or ():
                yield {"type": "function_call", "call_id": call["id"], **call["function"]}
        else:
            is_plain = not isinstance(message.get("content"), list | tuple)
            content = message_text(message) if is_plain else [*map(_to_part, parts)]
            if role == "tool":
                result = {"call_id": message["tool_call_id"], "output": content}
                yield {"type": "function_call_output", **result}
            else:
                yield {"role": role, "content": content}


def _read_answer(items: list[dict[str, Any]]) -> str:
    """Return the text of the final answer, or else of the commentary that comes before one."""
    messages = [item for item in items if item["type"] == "message"]
    final = [each for each in messages if each.get("phase") != "commentary"]
    return "".join(map(message_text, final or messages))


def _to_part(part: Mapping[str, Any]) -> dict[str, Any]:
    if part["type"] == "image_url":
        image = part["image_url"]
        detail = image.get("detail", "auto")
        return {"type": "input_image", "image_url": image["url"], "detail": detail}
    mark = {"mode": "explicit"} if part.get("cache") else part.get("prompt_cache_breakpoint")
    text = {"type": "input_text", "text": part["text"]}
    return text | {"prompt_cache_breakpoint": mark} if mark else text


def _to_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """This API is strict by default, which would make every optional argument a required one."""
    return {"type": "function", "strict": False, "parameters": None, **tool["function"]}
