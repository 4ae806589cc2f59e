"""The interface of an API's wire format, and what the three formats share."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar

from evograft.core.attachments import content_parts, message_text
from evograft.core.chat import Message, Reply, Request
from evograft.core.errors import InputError
from evograft.models.prices import TokenCounts
from evograft.models.providers.streaming import Events

SYSTEM_ROLES = "system", "developer"
_GPT_VERSION = re.compile(r"gpt-?(\d)(?:\.(\d{1,2}))?(?!\d)", re.I)

Fields = dict[str, Any]
"""Top-level fields of a request's body."""


class WireFormat(ABC):
    """Translates requests into one API's shape, and its answers into replies."""

    name: ClassVar[str]
    resource: ClassVar[str]
    """The path to the part of the SDK's client whose `create` makes a request."""
    stream_fields: ClassVar[Fields] = {"stream": True}

    @abstractmethod
    def build_body(self, model: str, request: Request, refused: set[str]) -> Fields:
        """Return the fields that a request cannot do without, given what the server has refused."""

    @abstractmethod
    def build_settings(
        self, model: str, effort: str | None, response_format: Mapping[str, Any] | None
    ) -> dict[str, Fields]:
        """Return the fields for each optional setting. "cache" is present if marks are taken."""

    @abstractmethod
    def join_events(self, events: Events) -> dict[str, Any]:
        """Return the answer that a stream adds up to. Raise `EOFError` if it ends too early."""

    @abstractmethod
    def parse_reply(self, answer: dict[str, Any]) -> Reply:
        """Return the reply without its usage, and with the turn to send back as its state."""

    def parse_tokens(self, usage: Mapping[str, Any]) -> TokenCounts | None:
        """Read a `usage` object of either of OpenAI's APIs."""
        prompt = usage.get("prompt_tokens", usage.get("input_tokens"))
        output = usage.get("completion_tokens", usage.get("output_tokens"))
        if not prompt or output is None:  # no prompt is empty, so 0 means not counted
            return None
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        cached = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0
        written = details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens") or 0
        # Some gateways count reasoning in the total alone.
        output = max(output, (usage.get("total_tokens") or 0) - prompt)
        return TokenCounts(prompt, output, read := min(cached, prompt), min(written, prompt - read))

    def find_turn(self, message: Message) -> Any:
        """Return the assistant's turn as this API sent it, or None if the message lacks it."""
        state = message.get("provider_state")
        return state["turn"] if isinstance(state, dict) and state.get("api") == self.name else None


def takes_breakpoints(model: str) -> bool:
    """Return whether a model is GPT-5.6 or later, which caches only up to a breakpoint."""
    found = _GPT_VERSION.search(model)
    return found is not None and (int(found[1]), int(found[2] or 0)) >= (5, 6)


def build_breakpoint_settings(model: str) -> dict[str, Fields]:
    """Switch off the implicit breakpoint, which pays to cache each whole prompt for no reader."""
    explicit = {"prompt_cache_options": {"mode": "explicit"}}
    return {"cache": explicit} if takes_breakpoints(model) else {}


def remove_state(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "provider_state"}


def rewrite_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Write earlier tool calls and results as plain text, which no server checks for signatures."""
    rewritten: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = "\n".join(f"Result: {message_text(each)}" for each in group)
            rewritten.append({"role": "user", "content": results})
        else:
            rewritten += map(_rewrite_calls, group)
    return rewritten


def _rewrite_calls(message: Message) -> Message:
    if not (calls := message.get("tool_calls")):
        return remove_state(message)
    written = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
    lines = [message_text(message), *(f"<tool_call>{each}</tool_call>" for each in written)]
    return {"role": "assistant", "content": "\n".join(lines).strip()}


def parse_response_format(given: str | Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Return "json", a JSON schema or OpenAI's own form as a `response_format` of OpenAI's."""
    if given is None:
        return None
    if given == "json":
        return {"type": "json_object"}
    if not (isinstance(given, Mapping) and given):
        raise InputError(f'response_format must be "json" or a JSON schema, not {given!r:.60}.')
    if (kind := given.get("type")) in ("json_object", "text"):
        return given if kind == "json_object" else None
    if kind == "json_schema":
        if not isinstance(inner := given.get(kind), Mapping) or "schema" not in inner:
            raise InputError("response_format lacks json_schema.schema. Give the schema itself.")
        return given
    named = {"name": "reply", "schema": given, "strict": _is_strict(given)}
    return {"type": "json_schema", "json_schema": named}


def _is_strict(schema: Any) -> bool:
    """Return whether every object is closed and has no optional field, as strict mode demands."""
    if isinstance(schema, list):
        return all(map(_is_strict, schema))
    if not isinstance(schema, Mapping):
        return True
    if schema.get("type") == "object" and not (
        schema.get("additionalProperties") is False
        and {*schema.get("required", ())} == {*schema.get("properties", ())}
    ):
        return False
    return all(map(_is_strict, schema.values()))


def ask_for_json(
    messages: Sequence[Message], response_format: Mapping[str, Any], is_enforced: bool
) -> list[Message]:
    """Ask for the format in words, unless the server enforces it and needs none.

    OpenAI refuses its JSON mode for a prompt that lacks the word "JSON".
    """
    schema = response_format.get("json_schema", {}).get("schema")
    if is_enforced and (schema or any("json" in message_text(m).lower() for m in messages)):
        return [*messages]
    wanted = "Answer with one JSON object and nothing else."
    wanted += f" It must follow this schema: {json.dumps(schema, default=dict)}" if schema else ""
    first, *rest = messages
    if first["role"] not in SYSTEM_ROLES:
        return [{"role": "system", "content": wanted}, *messages]
    if isinstance(content := first.get("content") or "", str):
        return [{**first, "content": f"{wanted}\n\n{content}"}, *rest]
    return [{**first, "content": [*content_parts(f"{wanted}\n\n"), *content]}, *rest]
