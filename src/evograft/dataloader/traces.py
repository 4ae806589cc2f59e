"""Reads OpenTelemetry traces of model calls as rows of chats, one for each trace.

The file is OTLP JSON, or the output of the Python SDK's console exporters. The messages may be in
any generation of the GenAI conventions, on spans or in log records, or in OpenInference's.
"""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from evograft.core.artifact import digest
from evograft.core.attachments import message_text
from evograft.core.errors import InputError
from evograft.core.task import SYSTEM_ROLES
from evograft.core.text import format_count
from evograft.dataloader.cells import is_chat, parse_cell
from evograft.dataloader.limits import Row

UNCHECKED_GOLD = (
    "The gold of each trace is the reply that was logged, which nobody has checked. The score is "
    "agreement with those replies, and not accuracy."
)
_CAPTURE = (
    "Record new traces with OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=span_only and "
    "OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental. An older instrumentation takes "
    "`true`, and writes the messages as logs: export those to the same file. OpenLLMetry needs "
    "TRACELOOP_TRACE_CONTENT=true, and OpenInference needs its OPENINFERENCE_HIDE_* unset."
)
_NO_MESSAGES, _PARTIAL = "with no messages", "with messages that were recorded in part"
_MODEL_CALLS = "chat", "text_completion", "generate_content", "completion", "LLM"
_AGENT_CALLS = "invoke_agent", "invoke_workflow"
_KINDS = "gen_ai.operation.name", "llm.request.type", "openinference.span.kind"
_NUMBERED = re.compile(
    r"(?:gen_ai\.(prompt|completion)|llm\.(input|output)_messages)\.(\d{1,9})\.(?:message\.)?(.+)"
)
_PART = re.compile(r"contents\.(\d{1,9})\.message_content\.(?:.*\.)?(\w+)")
_EVENT = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message")
_ROLES = {"human": "user", "model": "assistant", "ai": "assistant"}
_TOOL_RESULTS = "tool_call_response", "tool_result"
_OMITTED_PARTS = re.compile("tool_|reasoning|thinking")  # by their type
_CONVERSATIONS = "gen_ai.conversation.id", "session.id"
_HIDDEN = "__REDACTED__"  # OpenInference's stand-in for a text


class _UnusableTrace(Exception):
    """A trace gives no task. The message completes "3 traces ..."."""


@dataclass
class _TraceSpan:
    """A span, with the log records that belong to it as `events`: each a name and its fields."""

    attributes: Row = field(default_factory=dict)
    events: list[tuple[str, Row]] = field(default_factory=list)
    start: float = 0.0
    end: float = 0.0
    failed: bool = False

    @property
    def kind(self) -> str:
        if found := next(filter(None, map(self.attributes.get, _KINDS)), None):
            return str(found)
        names = (*self.attributes, *(name for name, _ in self.events))
        is_call = any(re.match(r"gen_ai\.(prompt\.\d|input\.|request\.|choice)", e) for e in names)
        return "chat" if is_call else ""


def is_trace_export(parsed: Any) -> bool:
    records = parsed if isinstance(parsed, list) else [parsed]
    return any(_is_otlp(each) or _is_console(each) for each in records[:100])


def read_traces(parsed: Any, for_app: bool) -> tuple[list[Row], str]:
    """Return a row for each usable trace, in order of time, and a sentence on how they were read.

    A row's chat is that of the trace's last model call. `for_app` takes that of the first call
    without its system message, since an app makes the later calls itself. Both end with the last
    call's reply.
    """
    rows, left_out, used_tools = [], Counter[str](), 0
    try:
        for trace_id, spans in _group_spans(parsed if isinstance(parsed, list) else [parsed]):
            try:
                row, has_tools = _read_trace(spans, for_app)
            except _UnusableTrace as reason:
                left_out[str(reason)] += 1
            else:
                rows.append({"trace_id": trace_id, **row})
                used_tools += has_tools
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"It is not in the form of OpenTelemetry's JSON ({error!r:.80}). Export it again."
        ) from None
    unusable = ", ".join(f"{format_count(n, 'trace')} {why}" for why, n in left_out.most_common())
    if not rows:
        lacks_content = left_out.keys() & {_NO_MESSAGES, _PARTIAL}
        fix = _CAPTURE if lacks_content else "Export traces of GenAI calls that got a reply."
        raise InputError(f"None of its traces gives a task: it has {unusable or 'no spans'}. {fix}")
    which = "the input of its first" if for_app else "the messages of its last"
    said = f"Each trace is a task, with {which} model call: {len(rows):,} in all."
    if used_tools and not for_app:
        said += f" In {used_tools:,}, the reply used tools, whose results are not sent."
    said += f" Left out: {unusable}." * bool(left_out)
    return sorted(rows, key=lambda row: (row["time"], row["trace_id"])), said


def _read_trace(spans: list[_TraceSpan], for_app: bool) -> tuple[Row, bool]:
    """Return the trace's row, and whether its reply depended on tools."""
    calls = [each for each in spans if each.kind in _MODEL_CALLS]
    agents = [each for each in spans if each.kind in _AGENT_CALLS and (for_app or not calls)]
    agents = [each for each in agents if _read_messages(each)[0]]
    if not (calls := calls or agents):
        raise _UnusableTrace("with no model call")
    last = max(calls, key=lambda each: each.end)
    first = min([*agents, *calls], key=lambda each: each.start) if for_app else last
    (given, replies), asked = _read_messages(last), _read_messages(first)[0]
    if last.failed:
        raise _UnusableTrace("whose last call failed")
    if not any(message.get("content") not in (None, _HIDDEN) for message in asked):
        raise _UnusableTrace(_NO_MESSAGES)
    while asked and asked[-1]["role"] != "user":  # an agent's own turns follow the request
        asked.pop()
    chat = [
        _check_message(each)
        for each in asked
        if each["role"] in ("user", *SYSTEM_ROLES * (not for_app))
        or (each["role"] == "assistant" and each.get("content"))
    ]
    if not chat:
        raise _UnusableTrace("with no message of a user's")
    if not replies:
        raise _UnusableTrace(_PARTIAL)
    reply = replies[0] if last.kind in _MODEL_CALLS else replies[-1]
    reasons = last.attributes.get("gen_ai.response.finish_reasons") or [""]
    reason = reply.get("finish_reason") or last.attributes.get("llm.finish_reason") or reasons[0]
    if not reply.get("content") or re.search("(?i)length|max_|filter|tool|error", str(reason)):
        raise _UnusableTrace("with no whole text as the last reply")
    chat.append(_check_message(reply | {"role": "assistant"}))
    # A later turn of a conversation holds the earlier replies, so the split keeps them together.
    ids = (each.attributes.get(name) for each in spans for name in _CONVERSATIONS)
    opening = [message_text(each) for each in chat if each["role"] not in SYSTEM_ROLES][:2]
    row = {
        "time": datetime.fromtimestamp(first.start, UTC).strftime("%Y-%m-%d %H:%M:%S.%f"),
        "conversation_id": str(next(filter(None, ids), None) or digest(opening)),
        "messages": chat,
    }
    return row, any(each["role"] == "tool" for each in given)


def _check_message(message: Row) -> Row:
    """Return a message with only text and inline images. A trace may not name a file to read."""
    content, parts = message.get("content") or "", list[Row]()
    given: list[Row] = content if isinstance(content, list) else [{"text": content}]
    for part in given:
        text, image = part.get("text"), part.get("url") or part.get("image_url", {}).get("url")
        if isinstance(text, str) and text != _HIDDEN:
            parts.append({"type": "text", "text": text})
        elif str(image).startswith("data:image/"):
            parts.append({"type": "image_url", "image_url": {"url": image}})
        else:
            raise _UnusableTrace("with audio, a file or a link" if text is None else _PARTIAL)
    texts = [part["text"] for part in parts if "text" in part]
    if len(texts) < len(parts):
        return {"role": message["role"], "content": parts}
    if not "".join(texts).strip():
        raise _UnusableTrace(_PARTIAL)
    return {"role": message["role"], "content": "\n".join(texts)}


# Messages, in each convention


def _read_messages(span: _TraceSpan) -> tuple[list[Row], list[Row]]:
    """Return a call's input and output messages. A `content` is a text, a list of parts or None."""
    found, sides = dict(span.attributes), (list[Row](), list[Row]())
    for name, fields in span.events:
        if role := _EVENT.fullmatch(name):
            sides[0].append({**fields, "role": role[1]})
        elif name == "gen_ai.choice":
            sides[1].append({**fields, **parse_cell(fields.get("message", {}))})
        else:  # the event of an inference holds a span's attributes
            found |= fields
    for side, new, old in zip(
        sides, ("input", "output"), ("gen_ai.prompt", "gen_ai.completion"), strict=True
    ):
        if listed := found.get(f"gen_ai.{new}.messages"):
            side[:] = map(_read_parts, _parse_list(listed))
        elif is_chat(found.get(old)):
            side[:] = map(dict, parse_cell(found[old]))
        elif not side:
            side[:] = _read_numbered(found, (new, old.removeprefix("gen_ai.")))
    for message in (*sides[0], *sides[1]):
        role_name = str(message.get("role", "user")).lower()
        message["role"] = _ROLES.get(role_name, role_name)
        if isinstance(parts := message.get("content"), list):
            if any(part.get("type") in _TOOL_RESULTS for part in parts):
                message["role"] = "tool"  # some providers send it as the user's
            message["content"] = [e for e in parts if not _OMITTED_PARTS.search(str(e.get("type")))]
    system = found.get("gen_ai.system_instructions")
    if system and not any(each["role"] in SYSTEM_ROLES for each in sides[0]):
        is_text = isinstance(system, str) and not system.startswith("[{")
        parts = [{"type": "text", "content": system}] if is_text else _parse_list(system)
        sides[0].insert(0, _read_parts({"role": "system", "parts": parts}))
    return sides


def _parse_list(value: Any) -> list[Row]:
    if not isinstance(listed := parse_cell(value), list):  # a limit on attributes has cut its JSON
        raise _UnusableTrace(_PARTIAL)
    return listed


def _read_parts(message: Row) -> Row:
    """Convert a message of the current conventions, which has `parts` in place of `content`."""

    def convert(part: Row) -> Row:
        if part.get("type") == "blob":
            return {"url": f"data:{part.get('mime_type')};base64,{part.get('content')}"}
        if part.get("type") == "text":
            return {"text": part.get("content") or ""}
        return {"type": part.get("type"), "url": part.get("uri")}

    return {"content": [*map(convert, message.get("parts") or ())], **message}


def _read_numbered(attributes: Row, names: tuple[str, str]) -> list[Row]:
    """Read attributes such as `gen_ai.prompt.0.role` or `llm.input_messages.0.message.role`."""
    messages: dict[int, Row] = defaultdict(dict)
    parts: dict[int, dict[int, Row]] = defaultdict(lambda: defaultdict(dict))
    for key, value in attributes.items():
        if (found := _NUMBERED.fullmatch(key)) and (found[1] or found[2]) in names:
            messages[int(found[3])][found[4]] = value
            if part := _PART.fullmatch(found[4]):
                parts[int(found[3])][int(part[1])][part[2]] = value
    # The SDK drops the earliest of more than 128 attributes.
    has_gap = {*messages} != {*range(len(messages))}
    if has_gap or (len(messages) > 1 and "role" not in messages[0] and "role" in messages[1]):
        raise _UnusableTrace(_PARTIAL)
    for number, message in messages.items():
        if listed := [part for _, part in sorted(parts[number].items())]:
            message["content"] = listed
        elif re.match(r'\[\{"(type|text)": ', str(message.get("content"))):  # parts, as JSON
            message["content"] = parse_cell(message["content"])
    return [message for _, message in sorted(messages.items())]


# Spans, in each encoding


def _is_otlp(record: Any) -> bool:
    return isinstance(record, dict) and bool(record.keys() & {"resourceSpans", "resourceLogs"})


def _is_console(record: Any) -> bool:
    keys = record.keys() if isinstance(record, dict) else set()
    return keys >= {"resource", "attributes"} and (
        keys >= {"context", "parent_id"} or keys >= {"span_id", "observed_timestamp"}
    )


def _group_spans(records: list[Any]) -> Iterator[tuple[str, list[_TraceSpan]]]:
    """Yield each trace's id and spans. A record that was exported twice counts once."""
    traces: dict[str, dict[str, _TraceSpan]] = defaultdict(lambda: defaultdict(_TraceSpan))
    seen = set()
    for is_span, item in (each for record in records for each in _list_items(record)):
        ids = item.get("context") or item
        trace_id = ids.get("traceId") or ids.get("trace_id")
        if not trace_id or not trace_id.strip("0x") or (key := digest(json.dumps(item))) in seen:
            continue
        seen.add(key)
        span = traces[trace_id.removeprefix("0x")][ids.get("spanId") or ids["span_id"]]
        if is_span:
            span.attributes = _read_attributes(item.get("attributes"))
            span.start, span.end = _read_time(item, "start"), _read_time(item, "end")
            status = item.get("status") or {}
            code = status.get("code") or status.get("status_code")
            span.failed = code in (2, "STATUS_CODE_ERROR", "ERROR")
        for event in item.get("events") or () if is_span else [item]:
            fields, body = _read_attributes(event.get("attributes")), event.get("body")
            body = parse_cell(fields.get("gen_ai.event.content") or _read_value(body))
            names = event.get("eventName"), event.get("event_name"), fields.get("event.name")
            name = next(filter(None, names), event.get("name", ""))
            span.events.append((name, fields | (body if isinstance(body, dict) else {})))
    return ((trace_id, [*spans.values()]) for trace_id, spans in traces.items())


def _list_items(record: Any) -> Iterator[tuple[bool, Row]]:
    """Yield the spans and log records, each with whether it is a span. Metrics are skipped."""
    if _is_console(record):
        yield "context" in record, record
    for signal, items in (("Spans", "spans"), ("Logs", "logRecords")):
        for resource in record.get(f"resource{signal}") or ():
            for scope in resource.get(f"scope{signal}") or ():
                yield from ((signal == "Spans", item) for item in scope.get(items) or ())


def _read_time(span: Row, which: str) -> float:
    if text := span.get(f"{which}_time"):
        return datetime.fromisoformat(text).timestamp()
    return int(span.get(f"{which}TimeUnixNano", 0)) / 1e9


def _read_attributes(given: Any) -> Row:
    if isinstance(given, list):
        return {each["key"]: _read_value(each.get("value")) for each in given}
    return dict(given or {})


def _read_value(value: Any) -> Any:
    """Unwrap one of OTLP's typed values, such as `{"stringValue": "chat"}`."""
    if not isinstance(value, dict) or len(value) != 1:
        return value or None
    [(kind, inner)] = value.items()
    if kind == "kvlistValue":
        return _read_attributes(inner.get("values"))
    if kind == "arrayValue":
        return [*map(_read_value, inner.get("values", ()))]
    return inner if kind.endswith("Value") else value
