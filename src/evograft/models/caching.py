"""Decides which prefixes of a request a provider should cache, from the model's recent requests.

Writing a prefix to the cache costs more than sending it, so a prefix is marked only if it is likely
to be sent again. It is if earlier prefixes that ended in the same line were: a new version of a
prompt mostly ends as the old ones did.

Claude takes `cache_control` on up to four blocks, and keeps an unused entry for 5 minutes. GPT-5.6
and later take `prompt_cache_breakpoint`, and keep one for 30. Both charge 1.25 times the price of
input for a write, and 0.05 to 0.1 times for a read. Other models are sent no marks.
"""

from __future__ import annotations

import json
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from evograft.core.attachments import content_parts, message_text
from evograft.core.chat import Message, Reply, ReplyUsage, Request

LIFETIME = 290.0  # seconds since an entry's last use: a little under the shortest, Anthropic's
MAX_CACHE_MARKS = 4  # in one request, on every API
MIN_BYTES = 2_048  # no provider caches fewer than 512 tokens
MIN_STEP_BYTES = 256  # that a new entry must add to the one that it extends
IMAGE_BYTES = 4_096  # of text, which has about as many tokens as an image
MAX_WAIT = 30.0  # seconds that requests wait for an entry that another one is writing
MAX_MISSES = 3  # reads in a row that found nothing, after which no request waits
OVERRIDING_REPEATS = 3  # of a prefix, which outweigh any record of others that ended like it
READ_SAVING, WRITE_PREMIUM = 0.9, 0.25  # as shares of the price of input
MAX_PREFIXES = 50_000  # that are remembered, and as many endings

# A line with the blank lines after it, or a piece of a long line. It is never blank.
_SEGMENT = re.compile(r"\s*\S.{0,400}\S{0,100}(?:\s*\Z|\s*\n)?")
_MARKS = {"cache", "cache_control", "prompt_cache_breakpoint"}
_first_token: ContextVar[threading.Event] = ContextVar("evograft_first_token")


def report_first_token() -> None:
    """Release the requests that wait for this one's cache entries, which can now be read."""
    if began := _first_token.get(None):
        began.set()


class _MessagePlace(NamedTuple):
    """The place after `offset` characters of a part of a message or, for 0, at that part's end."""

    message: int
    part: int
    offset: int = 0


class _CacheBoundary(NamedTuple):
    """A place where a prefix can end."""

    place: _MessagePlace
    size: int  # of the prefix, in bytes
    digest: int  # of the prefix
    ending: int | None  # what similar prefixes have in common, if anything


@dataclass(slots=True)
class _CacheEntry:
    """A prefix in the provider's cache. It is found only by a request with the same `cuts`."""

    cuts: tuple[int, ...]  # indices of boundaries, ending with its own
    used: float
    readable: threading.Event


@dataclass(slots=True)
class _SentPrefix:
    ending: int | None
    last_sent: float
    times: int = 0
    entry: _CacheEntry | None = None


@dataclass
class _CachePlan:
    """The indices of the boundaries at which one request reads, writes and is cut into parts."""

    read: int | None = None
    writes: Sequence[int] = ()
    cuts: tuple[int, ...] = ()
    began: threading.Event = field(default_factory=threading.Event)


class PromptCache:
    """Marks one model's requests for caching. It keeps hashes of their prefixes, and no text."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._prefixes: OrderedDict[int, _SentPrefix] = OrderedDict()
        # By ending: the prefixes that were sent again, less those that were not.
        self._repeats: OrderedDict[int, int] = OrderedDict()
        self._saved = 0.0  # in tokens, net of writes
        self._unpaid_writes = 0  # since `_saved` fell below zero
        self._misses = 0

    def __reduce__(self) -> tuple[type[PromptCache], tuple[()]]:
        return PromptCache, ()

    def send(self, request: Request, send: Callable[[Request], Reply]) -> Reply:
        """Call `send` with the request marked, once any entry that it needs can be read."""
        boundaries = _find_boundaries(request)
        if not boundaries or boundaries[-1].size < MIN_BYTES:
            return send(request)
        with self._lock:
            prefixes = [*map(self._record, boundaries)]
        plan = self._wait_and_plan([each.size for each in boundaries], prefixes)
        token = _first_token.set(plan.began)
        try:
            reply = send(_mark(request, [each.place for each in boundaries], plan))
        except BaseException:
            with self._lock:
                for prefix in prefixes:  # or a retry would look like a repeat
                    self._count(prefix, -1)
                for index in () if plan.began.is_set() else plan.writes:
                    prefixes[index].entry = None
            raise
        else:
            with self._lock:
                self._learn_from_bill(
                    reply.usage, None if plan.read is None else prefixes[plan.read]
                )
            return reply
        finally:
            plan.began.set()
            _first_token.reset(token)

    def _record(self, boundary: _CacheBoundary) -> _SentPrefix:
        prefix, now = self._prefixes.pop(boundary.digest, None), time.monotonic()
        if prefix is None or not prefix.times or now - prefix.last_sent > LIFETIME:
            prefix = _SentPrefix(boundary.ending, now)
        self._prefixes[boundary.digest], prefix.last_sent = prefix, now
        self._count(prefix, 1)
        for table in (self._prefixes, self._repeats):
            if len(table) > MAX_PREFIXES:
                table.popitem(last=False)
        return prefix

    def _count(self, prefix: _SentPrefix, change: int) -> None:
        """Count a request, or take it back. A prefix adds -1 to its ending, or 1 if repeated."""
        before, prefix.times = prefix.times, prefix.times + change
        if prefix.ending is not None:
            old, new = ((0, -1, 1)[min(2, times)] for times in (before, prefix.times))
            self._repeats[prefix.ending] = self._repeats.pop(prefix.ending, 0) + new - old

    def _is_likely_to_repeat(self, prefix: _SentPrefix) -> bool:
        """Weigh the evidence. While writes have cost more than they saved, more is needed."""
        similar = 0 if prefix.ending is None else self._repeats.get(prefix.ending, 0)
        return max(similar, -OVERRIDING_REPEATS) + max(0, prefix.times - 2) > self._unpaid_writes**2

    def _wait_and_plan(self, sizes: list[int], prefixes: list[_SentPrefix]) -> _CachePlan:
        """Plan a request. Those that are sent while an entry is being written would each pay."""
        while True:
            with self._lock:
                now = time.monotonic()
                entries = {
                    index: each.entry
                    for index, each in enumerate(prefixes)
                    if each.entry and now - each.entry.used < LIFETIME
                }
                read = max((n for n in entries if entries[n].readable.is_set()), default=None)
                covered = 0 if read is None else sizes[read]
                if (longest := max(entries, default=None)) is None or longest == read:
                    return self._plan(prefixes, read, self._choose_writes(sizes, prefixes, covered))
                wait = entries[longest].used + MAX_WAIT - now
                if sizes[longest] - covered < MIN_BYTES or wait <= 0 or self._misses >= MAX_MISSES:
                    return self._plan(prefixes, read, ())
            entries[longest].readable.wait(wait)

    def _choose_writes(self, sizes: list[int], prefixes: list[_SentPrefix], read: int) -> list[int]:
        """Choose the longest prefix that is likely to repeat, and shorter ones that others share.

        Those cost nothing more. One ends where this request leaves the earlier ones, and the
        rest at even steps from there, for a later version that differs only further down.
        """
        floor = max(MIN_BYTES, read + MIN_STEP_BYTES)
        new = [index for index, size in enumerate(sizes) if size >= floor]
        last = next((n for n in reversed(new) if self._is_likely_to_repeat(prefixes[n])), None)
        if last is None:
            return []
        shared = [n for n in new if n < last and prefixes[n].times > prefixes[last].times][-1:]
        start = sizes[shared[0]] if shared else read
        span = sizes[last] - start
        spare = min(MAX_CACHE_MARKS - bool(read) - len(shared) - 1, span // MIN_STEP_BYTES)
        steps = (start + span * step / (spare + 1) for step in range(1, spare + 1))
        between = (next(n for n in new if sizes[n] >= size) for size in steps)
        return sorted({*shared, *between, last})

    def _plan(
        self, prefixes: list[_SentPrefix], read: int | None, writes: Sequence[int]
    ) -> _CachePlan:
        plan, now = _CachePlan(read, writes), time.monotonic()
        if read is not None and (entry := prefixes[read].entry):
            entry.used, plan.cuts = now, entry.cuts
        for index in writes:
            plan.cuts += (index,)
            prefixes[index].entry = _CacheEntry(plan.cuts, now, plan.began)
        return plan

    def _learn_from_bill(self, usage: ReplyUsage, read: _SentPrefix | None) -> None:
        """Track what marks have saved, since a server may have no cache, or keep nothing in it."""
        cached, written = usage.cached_tokens or 0, usage.written_tokens or 0
        self._saved += READ_SAVING * cached - WRITE_PREMIUM * written
        self._unpaid_writes = self._unpaid_writes + bool(written) if self._saved < 0 else 0
        if read:
            self._misses = 0 if cached else self._misses + 1
            if self._unpaid_writes and not cached:
                read.entry = None


def _find_boundaries(request: Request) -> list[_CacheBoundary]:
    """List where a prefix can end, or nowhere if the caller has marked the request itself."""
    parts = (part for each in request.messages for part in content_parts(each.get("content")))
    if any(_MARKS & part.keys() for part in parts):
        return []
    found: list[_CacheBoundary] = []
    digest = size = opening = 0
    for text, place in _split_request(request):
        digest = hash((digest, text))
        size += IMAGE_BYTES if isinstance(text, int) else len(text.encode(errors="replace"))
        if place is None:
            continue
        opening = opening or digest
        # The end of a message is likened to the same place in chats of the same kind and length.
        like = str(text).strip() if place.offset else (opening, *place, len(request.messages))
        # Claude's signed thinking fits only the very blocks that it followed, so the text of a
        # tool loop is never cut.
        if not (place.offset and request.tools):
            found.append(_CacheBoundary(place, size, digest, hash(like)))
    # A line that occurs twice stands for its last place alone, since the task may lie between.
    last = {each.ending: each for each in found}
    return [each if last[each.ending] is each else each._replace(ending=None) for each in found]


def _split_request(request: Request) -> Iterator[tuple[str | int, _MessagePlace | None]]:
    """Yield each piece of text or hash of an image, with its end if a mark can go there."""
    yield json.dumps(request.tools, default=dict), None
    for number, message in enumerate(request.messages):
        role, parts = message["role"], content_parts(message.get("content"))
        yield repr((role, message.get("tool_call_id"), message.get("tool_calls"))), None
        for index, part in enumerate(parts):
            if (text := part.get("text")) is None:
                yield hash(repr(part)), None
            elif role == "assistant" or not text.strip():  # OpenAI ignores a mark on its own turn
                yield text, None
            elif role == "tool":  # Anthropic takes a result as one block
                yield text, _MessagePlace(number, index) if index == len(parts) - 1 else None
            else:
                for line in _SEGMENT.finditer(text):
                    yield line[0], _MessagePlace(number, index, line.end() % len(text))


def _mark(request: Request, places: Sequence[_MessagePlace], plan: _CachePlan) -> Request:
    """Cut the text into parts, and mark those that end a prefix that is read or written."""
    marked = {places[index] for index in (plan.read, *plan.writes) if index is not None}
    cuts = marked | {places[index] for index in plan.cuts if places[index].offset}

    def cut(number: int) -> Iterator[Mapping[str, object]]:
        for index, part in enumerate(content_parts(request.messages[number]["content"])):
            if not (offsets := {each.offset for each in cuts if each[:2] == (number, index)}):
                yield part
                continue
            for start, end in pairwise([*sorted({0, *offsets}), 0]):
                mark = {"cache": True} if (number, index, end) in marked else {}
                yield {**part, "text": part["text"][start : end or None], **mark}

    messages = [*request.messages]
    for number in {place.message for place in cuts}:
        messages[number] = {**messages[number], "content": [*cut(number)]}
    return replace(request, messages=tuple(messages))


def limit_cache_marks(messages: Sequence[Message], most: int) -> list[Message]:
    """Keep the last `most` cache marks. With none allowed, rejoin the text that was split."""
    contents = [content_parts(message.get("content")) for message in messages]
    marked = [(parts, at) for parts in contents for at, part in enumerate(parts) if "cache" in part]
    if not marked:
        return [*messages]
    kept = [(parts, at) for parts, at in marked if parts[at]["cache"]][-most:] if most else []
    for parts, at in marked:
        parts[at] = {key: value for key, value in parts[at].items() if key != "cache"}
    for parts, at in kept:
        parts[at] = {**parts[at], "cache": True}
    return [
        {**message, "content": parts if most else _join_text(parts)}
        if isinstance(message.get("content"), list | tuple)
        else message
        for message, parts in zip(messages, contents, strict=True)
    ]


def _join_text(parts: list[Mapping[str, Any]]) -> str | list[Mapping[str, Any]]:
    joined: list[Mapping[str, Any]] = []
    for kind, group in groupby(parts, lambda part: part["type"]):
        if kind == "text":
            joined.append({"type": kind, "text": "".join(part["text"] for part in group)})
        else:
            joined += group
    has_image = any("text" not in part for part in joined)
    return joined if has_image else message_text({"content": joined})
