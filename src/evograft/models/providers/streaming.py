"""Reads a response as it arrives, within limits on its size and its time."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from evograft.core.retries import LimitedRetryError
from evograft.models.base import MAX_REPLY_BYTES, reply_size_error
from evograft.models.caching import report_first_token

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
