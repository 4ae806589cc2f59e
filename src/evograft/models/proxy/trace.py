"""Writes an app's model requests and their replies as a trace, for the reflector."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from evograft.core.attachments import content_parts
from evograft.core.chat import Message
from evograft.core.text import as_text, fit_texts, one_line

if TYPE_CHECKING:
    from evograft.models.proxy.forwarding import AppRequest, AppResponse

TRACE_CHARS = 8_000
QUOTED_CHARS = 24  # a shorter line may be in a file by chance
SHOWN_FILE_CHARS = 20_000  # a reflector may see only the ends of a longer file
_OPENING = "Request 1, to "
_SOURCE = re.compile(r"\[as in ([^\n]+?)\]")


def format_trace(
    exchanges: Sequence[tuple[AppRequest, AppResponse]], files: Mapping[str, str]
) -> str:
    """Return what each request added to the chat, and its reply.

    Lines that stand in one of `files`, which the reflector is shown, are cut short and given its
    name. That shortens the trace, and shows where each prompt comes from.
    """
    entries: list[str] = []
    seen: list[list[str]] = []  # each earlier chat
    replies: dict[int, str] = {}  # by index in `seen`
    offered: Sequence[object] = ()
    for number, (request, response) in enumerate(exchanges, 1):
        turns = [*map(_format_message, request.messages)]
        earlier = (n for n in reversed(range(len(seen))) if seen[n] == turns[: len(seen[n])])
        before = next((n for n in earlier if seen[n]), None)
        continues = "" if before is None else f", which continues request {before + 1}"
        entries.append(f"Request {number}, to {request.model}{continues}:")
        if request.tools and request.tools != offered:
            offered = request.tools
            entries += (f"tool {_describe_tool(each, files)}" for each in request.tools)
        new = turns[0 if before is None else len(seen[before]) :]
        if before is not None and new[:1] == [replies.get(before)]:
            new = new[1:]  # shown twice, a tool call would seem to have been made twice
        entries += (_cite_files(turn, files) for turn in new)
        seen.append(turns)
        if not (reply := response.reply):
            entries.append(f"error: {response.error}")
        elif not request.api.wire_format:
            entries.append(f"input: {one_line(as_text(request.body.get('input', '')), 200)}")
        else:
            calls = [each.as_json() for each in reply.tool_calls]
            said = _format_message(
                {"role": "assistant", "content": reply.text, "tool_calls": calls}
            )
            replies[number - 1] = said
            entries.append(said + " [cut off at its limit]" * (reply.finish_reason == "length"))
    return "\n".join(fit_texts(entries, TRACE_CHARS))


def is_app_trace(trace: str) -> bool:
    return trace.startswith(_OPENING)


def list_sources(trace: str) -> list[str]:
    """Return the files that a trace names as the sources of its prompts."""
    return _SOURCE.findall(trace)


def _format_message(message: Message) -> str:
    parts = [part.get("text", "[image]") for part in content_parts(message.get("content"))]
    for call in message.get("tool_calls") or ():
        function = call.get("function") or {}
        parts.append(f"calls {function.get('name')}({function.get('arguments')})")
    role = "tool result" if message.get("role") == "tool" else message.get("role")
    return f"{role}: {' '.join(parts).strip()}"


def _describe_tool(tool: Mapping[str, object], files: Mapping[str, str]) -> str:
    schema = tool.get("parameters")
    names = ", ".join(schema.get("properties") or ()) if isinstance(schema, dict) else ""
    return _cite_files(f"{tool.get('name')}({names}): {tool.get('description') or ''}", files)


def _cite_files(turn: str, files: Mapping[str, str]) -> str:
    role, _, text = turn.partition(": ")
    return f"{role}: " + "\n".join(_cite_lines(text.split("\n"), files))


def _cite_lines(lines: Sequence[str], files: Mapping[str, str]) -> Iterator[str]:
    sources, source = [], None
    for number, line in enumerate(map(str.strip, lines)):
        if len(line) >= QUOTED_CHARS and number < TRACE_CHARS // 8:
            names = [source, *files] if source else files
            source = next((name for name in names if line in files[name]), None)
        elif source and line not in files[source]:
            source = None
        sources.append(source)
    for source, group in groupby(zip(sources, lines, strict=True), lambda pair: pair[0]):
        text = "\n".join(line for _, line in group)
        is_shown = source and len(files[source]) <= SHOWN_FILE_CHARS
        yield (one_line(text, 100) if is_shown else text) + f" [as in {source}]" * bool(source)
