"""The server's side of OpenAI's and Anthropic's APIs: reads requests, and writes answers."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from evograft.core.attachments import content_parts
from evograft.core.chat import Message, Reply, ToolCall
from evograft.core.text import as_text
from evograft.models.prices import TokenCounts
from evograft.models.providers.anthropic import MessagesFormat, parse_arguments
from evograft.models.providers.openai import ChatFormat, ResponsesFormat
from evograft.models.providers.wire_format import Fields, WireFormat


class Api:
    """One route of a provider. This class is for those that write no reply, such as embeddings.

    `path` is the route as the client of `sdk` takes it, and `limit_fields` may limit a reply.
    """

    limit_fields: ClassVar[tuple[str, ...]] = ()
    wire_format: ClassVar[WireFormat | None] = None

    def __init__(self, sdk: str, path: str) -> None:
        self.sdk, self.path = sdk, path

    def read_messages(self, body: Fields) -> list[Message]:
        """Return what a request sends, as a chat in OpenAI's shape."""
        return []

    def read_tools(self, body: Fields) -> list[Fields]:
        """Return a request's functions, each with its name, description and parameters."""
        return []

    def read_response_format(self, body: Fields) -> Mapping[str, Any] | None:
        return None

    def read_reply(self, answer: Fields) -> tuple[Reply, TokenCounts | None]:
        usage = answer.get("usage") or {}
        if self.wire_format:
            return self.wire_format.parse_reply(answer), self.wire_format.parse_tokens(usage)
        is_free = not self.path.endswith("embeddings")
        tokens = 0 if is_free else usage.get("prompt_tokens", usage.get("total_tokens"))
        return Reply(self.path), None if tokens is None else TokenCounts(tokens, 0)

    def write_answer(self, model: str, reply: Reply) -> Fields:
        """Return the body of the response that gives this reply."""
        raise NotImplementedError

    def split_answer(self, body: Fields, answer: Fields) -> Iterator[Fields | str]:
        """Yield the events of a stream that adds up to the answer."""
        raise NotImplementedError


class ChatApi(Api):
    limit_fields = "max_completion_tokens", "max_tokens"
    wire_format = ChatFormat("max_tokens")

    def read_messages(self, body: Fields) -> list[Message]:
        return [
            {**each, "content": _read_content(each.get("content"))} for each in body["messages"]
        ]

    def read_tools(self, body: Fields) -> list[Fields]:
        return [each["function"] for each in body.get("tools") or () if "function" in each]

    def read_response_format(self, body: Fields) -> Mapping[str, Any] | None:
        return body.get("response_format")

    def write_answer(self, model: str, reply: Reply) -> Fields:
        calls = {"tool_calls": [each.as_json() for each in reply.tool_calls]}
        message = {"role": "assistant", "content": reply.text} | (calls if reply.tool_calls else {})
        reason = "content_filter" if reply.finish_reason == "refusal" else reply.finish_reason
        read, written = _count_tokens(reply)
        return {
            "id": _new_id("chatcmpl"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": model,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written,
            },
        }  # fmt: skip

    def split_answer(self, body: Fields, answer: Fields) -> Iterator[Fields | str]:
        chunk = {"id": _new_id("chatcmpl"), "model": body["model"], "created": 0} | answer
        chunk |= {"object": "chat.completion.chunk", "usage": None}
        for index, choice in enumerate(answer["choices"]):
            delta = {key: value for key, value in choice["message"].items() if value is not None}
            if calls := delta.pop("tool_calls", None):
                delta["tool_calls"] = [{**call, "index": n} for n, call in enumerate(calls)]
            whole = {"index": index, "delta": delta, "logprobs": choice.get("logprobs")}
            yield chunk | {"choices": [whole | {"finish_reason": None}]}
            last = {"index": index, "delta": {}, "finish_reason": choice.get("finish_reason")}
            yield chunk | {"choices": [last]}
        if (body.get("stream_options") or {}).get("include_usage"):
            yield chunk | {"choices": [], "usage": answer.get("usage")}
        yield "[DONE]"


class ResponsesApi(Api):
    limit_fields = ("max_output_tokens",)
    wire_format = ResponsesFormat()

    def read_messages(self, body: Fields) -> list[Message]:
        items = body.get("input") or ()
        chat: list[dict[str, Any]] = []
        if body.get("instructions"):
            chat.append({"role": "system", "content": body["instructions"]})
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            if item.get("type") == "function_call":
                if not chat or chat[-1]["role"] != "assistant":
                    chat.append({"role": "assistant", "content": ""})
                call = ToolCall(item["call_id"], item["name"], item["arguments"])
                chat[-1].setdefault("tool_calls", []).append(call.as_json())
            elif item.get("type") == "function_call_output":
                chat.append(_tool_result(item["call_id"], item["output"]))
            elif "role" in item:
                chat.append({"role": item["role"], "content": _read_content(item["content"])})
        return [*chat]

    def read_tools(self, body: Fields) -> list[Fields]:
        functions = (each for each in body.get("tools") or () if each.get("type") == "function")
        return [_function(each, each.get("parameters")) for each in functions]

    def read_response_format(self, body: Fields) -> Mapping[str, Any] | None:
        wanted = (body.get("text") or {}).get("format")
        return wanted and (wanted.get("schema") or wanted)

    def write_answer(self, model: str, reply: Reply) -> Fields:
        text = {"type": "output_text", "text": reply.text, "annotations": []}
        items: list[Fields] = [{"type": "message", "role": "assistant", "content": [text]}]
        items = items if reply.text or not reply.tool_calls else []
        items += [
            {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
            for c in reply.tool_calls
        ]
        is_cut, (read, written) = reply.finish_reason == "length", _count_tokens(reply)
        return {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [{"id": _new_id("item"), "status": "completed", **each} for each in items],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": reply.usage.cached_tokens},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            },
        }

    def split_answer(self, body: Fields, answer: Fields) -> Iterator[Fields | str]:
        for number, (kind, fields) in enumerate(self._list_events(answer)):
            yield {"type": f"response.{kind}", "sequence_number": number, **fields}

    def _list_events(self, answer: Fields) -> Iterator[tuple[str, Fields]]:
        yield "created", {"response": answer | {"output": [], "status": "in_progress"}}
        for index, item in enumerate(answer["output"]):
            where = {"output_index": index, "item_id": item.get("id")}
            empty: Fields = {"message": {"content": []}, "function_call": {"arguments": ""}}
            opening = {**item, **empty.get(item["type"], {})}
            yield "output_item.added", {"output_index": index, "item": opening}
            if item["type"] == "function_call":
                yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
                whole = {"arguments": item["arguments"], "name": item["name"]}
                yield "function_call_arguments.done", where | whole
            for number, part in enumerate(item["content"] if item["type"] == "message" else ()):
                at = where | {"content_index": number}
                kind, field = part["type"], "refusal" if part["type"] == "refusal" else "text"
                yield "content_part.added", at | {"part": part | {field: ""}}
                logprobs = {"logprobs": part.get("logprobs") or []}
                yield f"{kind}.delta", at | logprobs | {"delta": part[field]}
                yield f"{kind}.done", at | logprobs | {field: part[field]}
                yield "content_part.done", at | {"part": part}
            yield "output_item.done", {"output_index": index, "item": item}
        yield answer.get("status") or "completed", {"response": answer}


class MessagesApi(Api):
    limit_fields = ("max_tokens",)
    wire_format = MessagesFormat()
    _STOP_REASONS: ClassVar = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}

    def read_messages(self, body: Fields) -> list[Message]:
        system = _read_content(body.get("system"))
        chat: list[Message] = [{"role": "system", "content": system}] if system else []
        for turn in body["messages"]:
            blocks, calls = [], []
            for block in content_parts(turn["content"]):
                if block["type"] == "tool_result":
                    chat.append(_tool_result(block["tool_use_id"], block.get("content")))
                elif block["type"] == "tool_use":
                    call = ToolCall(block["id"], block["name"], as_text(block["input"]))
                    calls.append(call.as_json())
                elif "thinking" not in block["type"]:
                    blocks.append(block)
            if blocks or calls:
                message = {"role": turn["role"], "content": _read_content(blocks)}
                chat.append(message | {"tool_calls": calls} if calls else message)
        return chat

    def read_tools(self, body: Fields) -> list[Fields]:
        tools = body.get("tools") or ()
        return [_function(each, each["input_schema"]) for each in tools if "input_schema" in each]

    def read_response_format(self, body: Fields) -> Mapping[str, Any] | None:
        return ((body.get("output_config") or {}).get("format") or {}).get("schema")

    def write_answer(self, model: str, reply: Reply) -> Fields:
        blocks: list[Fields] = [{"type": "text", "text": reply.text}]
        blocks = blocks if reply.text or not reply.tool_calls else []
        blocks += [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": parse_arguments(c.arguments)}
            for c in reply.tool_calls
        ]
        read, written = _count_tokens(reply)
        return {
            "id": _new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": blocks,
            "stop_reason": self._STOP_REASONS.get(reply.finish_reason, reply.finish_reason),
            "stop_sequence": None,
            "usage": {"input_tokens": read, "output_tokens": written},
        }

    def split_answer(self, body: Fields, answer: Fields) -> Iterator[Fields | str]:
        ending = {key: answer.get(key) for key in ("stop_reason", "stop_sequence")}
        yield {"type": "message_start", "message": answer | dict.fromkeys(ending) | {"content": []}}
        for index, block in enumerate(answer["content"]):
            opening, deltas = dict(block), []
            if "input" in block:
                opening["input"] = {}
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            for field in ("text", "thinking", "signature"):
                if field in block:
                    opening[field] = ""
                    deltas.append({"type": f"{field}_delta", field: block[field]})
            yield {"type": "content_block_start", "index": index, "content_block": opening}
            yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": ending, "usage": answer.get("usage") or {}}
        yield {"type": "message_stop"}


APIS = (
    ChatApi("openai", "/chat/completions"),
    ResponsesApi("openai", "/responses"),
    MessagesApi("anthropic", "/v1/messages"),
    Api("openai", "/embeddings"),
    Api("openai", "/moderations"),
    Api("anthropic", "/v1/messages/count_tokens"),
)


def find_api(path: str) -> Api | None:
    """Return the API that a URL's path ends in."""
    return next((api for api in APIS if path.rstrip("/").endswith(api.path)), None)


def encode_event(event: Fields | str) -> bytes:
    """Return a server-sent event. OpenAI's chat API names none, and the others name all."""
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


def _read_content(content: Any) -> str | list[Fields]:
    """Return any API's content as text or, if it has images, as parts in OpenAI's shape."""
    parts = [*map(_read_part, content_parts(content))]
    return parts if any("text" not in p for p in parts) else "\n".join(p["text"] for p in parts)


def _read_part(part: Mapping[str, Any]) -> Fields:
    if "text" in part:
        return {"type": "text", "text": str(part["text"])}
    if "image" not in part["type"]:
        return {"type": "text", "text": f"[{part['type']}]"}
    source = part.get("image_url") or part.get("source") or {}
    if isinstance(source, Mapping):
        source = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
    return {"type": "image_url", "image_url": {"url": source}}


def _tool_result(call_id: str, content: Any) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": call_id, "content": _read_content(content)}


def _function(tool: Fields, parameters: Any) -> Fields:
    description = tool.get("description") or ""
    return {"name": tool["name"], "description": description, "parameters": parameters or {}}


def _count_tokens(reply: Reply) -> tuple[int, int]:
    return reply.usage.input_tokens or 0, reply.usage.output_tokens or 0


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
