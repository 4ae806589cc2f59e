"""The interface of an API's wire format, what the three formats share, and reading responses."""

from __future__ import annotations

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, groupby
from typing import Any, ClassVar

from evograft.core.attachments import content_parts, message_text
from evograft.core.chat import Message, Reply, Request
from evograft.core.errors import InputError
from evograft.core.retries import LimitedRetryError
from evograft.models.base import MAX_REPLY_BYTES, reply_size_error
from evograft.models.caching import report_first_token
from evograft.models.prices import TokenCounts

SYSTEM_ROLES = "system", "developer"
_GPT_VERSION = re.compile(r"gpt-?(\d)(?:\.(\d{1,2}))?(?!\d)", re.I)

Fields = dict[str, Any]
"""Top-level fields of a request's body."""

MAX_STREAM_BYTES = 8 * MAX_REPLY_BYTES  # each token comes in an event of a few hundred bytes
MAX_STREAM_SECONDS = 7_200.0
KEEP_ALIVE_TIMEOUTS = 4  # servers send nothing but keep-alives while a model reasons unseen
_KEEP_ALIVES = "ping", "keepalive"
_OPENINGS = "response.created", "response.queued", "response.in_progress"
_TEXT_FIELDS = {
    "arguments", "content", "partial_json", "reasoning", "reasoning_content", "refusal", "summary",
    "text", "thinking",
}  # fmt: skip

Events = Iterator[dict[str, Any]]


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


class ResponseReader:
    """Reads one response, which is a stream of events or one JSON object.

    It raises `TimeoutError` after `timeout` seconds of silence or blank lines, and after
    `KEEP_ALIVE_TIMEOUTS` times as long of keep-alives. `has_begun` says that the model has started
    on its reply, and `start` holds the first bytes, for error messages.
    """

    def __init__(self, model: str, timeout: float) -> None:
        self._model, self._timeout = model, timeout
        self._sent_at = self._heard_at = self._event_at = time.monotonic()
        self._bytes = self._bytes_at_event = 0
        self._chunks: Iterator[bytes] = iter(())
        self.is_stream = self.has_begun = False
        self.start = b""

    def read(self, chunks: Iterable[bytes], decoder: Any, join: Callable[[Events], Any]) -> Any:
        """Return the response as parsed JSON. `join` makes one answer of `decoder`'s events."""
        self._chunks = self._limit(chunks)
        first = next((chunk.lstrip() for chunk in self._chunks if chunk.strip()), b"")
        self.start, body = first[:1_000], chain([first], self._chunks)
        # The first byte decides, since servers ignore `stream` and mislabel their content.
        self.is_stream = first[:1] not in b"{[<"
        if not self.is_stream:
            return json.loads(b"".join(body).decode(errors="replace"))
        try:
            answer = _join_pieces(join(self._parse_events(decoder.iter_bytes(body))))
        except _StreamedError as error:
            return {"error": error.args[0]}
        if len(json.dumps(answer, ensure_ascii=False)) > MAX_REPLY_BYTES:
            raise reply_size_error(self._model)
        return answer

    def drain(self) -> None:
        """Read past a stream's last event, without which its connection cannot be used again."""
        with suppress(Exception):  # the reply is already complete
            for _ in self._chunks:
                pass

    def _limit(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        longest = max(self._timeout, MAX_STREAM_SECONDS)
        for chunk in chunks:
            now, self._bytes = time.monotonic(), self._bytes + len(chunk)
            if chunk.strip():
                self._heard_at = now
            idle = max(now - self._heard_at, (now - self._event_at) / KEEP_ALIVE_TIMEOUTS)
            if idle > self._timeout:
                raise TimeoutError
            pending = self._bytes - self._bytes_at_event
            if pending > MAX_REPLY_BYTES or self._bytes > MAX_STREAM_BYTES:
                raise reply_size_error(self._model)
            if now - self._sent_at > longest:
                raise LimitedRetryError(
                    f"{self._model} was still answering after the limit of {longest:,g} s. "
                    "Lower its max_tokens or its reasoning_effort.",
                    maybe_billed=True,
                )
            yield chunk

    def _parse_events(self, events: Iterable[Any]) -> Events:
        for each in events:
            if not each.data.strip():
                continue
            event = {"type": "done"} if each.data.startswith("[DONE]") else json.loads(each.data)
            if (kind := event.setdefault("type", each.event)) in _KEEP_ALIVES:
                continue
            if kind == "error" or event.get("error"):
                raise _StreamedError(event.get("error") or event)
            self._event_at, self._bytes_at_event = time.monotonic(), self._bytes
            if kind not in _OPENINGS and not self.has_begun:
                self.has_begun = True
                report_first_token()
            yield event


class _StreamedError(Exception):
    """The server sent an error, which is the argument, in place of the rest of a stream."""


class _TextPieces(list[str]):
    """Text that is joined once, at the end, since appending to a string takes quadratic time."""


def add_delta(whole: dict[str, Any], delta: Mapping[str, Any]) -> None:
    """Add a part of a streamed object. Text is appended, and any other value is replaced."""
    for key, value in delta.items():
        if key in _TEXT_FIELDS and isinstance(value, str):
            if not isinstance(whole.get(key), _TextPieces):
                whole[key] = _TextPieces()
            whole[key].append(value)
        elif key == "function" and value:
            add_delta(whole.setdefault(key, {}), value)
        elif value is not None and (value or key not in whole):
            whole[key] = value


def _join_pieces(value: Any) -> Any:
    """Return a value with the text that `add_delta` has collected in it joined."""
    if isinstance(value, _TextPieces):  # the round trip joins a surrogate pair that was split
        return "".join(value).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    if isinstance(value, dict):
        return {key: _join_pieces(each) for key, each in value.items()}
    return [*map(_join_pieces, value)] if isinstance(value, list) else value
