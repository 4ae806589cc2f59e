"""Sends a run's journal as OpenTelemetry spans, under the GenAI semantic conventions.

Each step is a trace, with a span for each of its calls, since stores limit the size of one trace.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import islice
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from evograft.core import VERSION
from evograft.core.artifact import digest
from evograft.core.chat import Reply
from evograft.core.errors import EvograftError, InputError, missing_extra
from evograft.core.paths import user_path
from evograft.core.secrets import (
    quote_error,
    redact,
    redact_url,
    remember_env_secrets,
    remember_header_secrets,
)
from evograft.core.serialization import dumps, loads
from evograft.core.text import format_count, replace_surrogates, truncate
from evograft.engine.final_eval import SEALED
from evograft.engine.result import Result, SavedRun, read_run
from evograft.report.metrics import describe_verdict, identify_run, list_scores, list_settings
from evograft.storage.calls import BILLED, NO_STEP
from evograft.storage.folder import open_journal, write_atomically
from evograft.storage.journal import Journal

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

__all__ = ["send_spans"]

SENT = "sent-spans.json"  # in the run's folder: the spans that each receiver has taken
BATCH_SPANS, MAX_TEXT_CHARS = 200, 10_000  # a batch stays near the 4 MB that receivers accept
_ERRORS = "failed", "refused", "aborted", "lost", "waived"
_FINISH_REASONS = {"tool_calls": "tool_call", "refusal": "content_filter"}
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
}


def send_spans(
    run_dir: str | os.PathLike[str], *, content: bool = False, again: bool = False
) -> int:
    """Send a finished, stopped or running run over OTLP/HTTP, and return the number of spans.

    The SDK's own variables say where and how, such as `OTEL_EXPORTER_OTLP_ENDPOINT`.

    Args:
        run_dir: The run's folder.
        content: Whether to add the text of tasks, replies and errors.
        again: Whether to send the spans that this receiver has already taken.

    Example:
        send_spans(result.run_dir)
    """
    endpoint = redact_url(check_setup())
    remember_env_secrets(os.environ)
    headers = (unquote(each).partition("=") for each in _read_setting("HEADERS").split(","))
    remember_header_secrets({name: value for name, _, value in headers})
    run, receiver, count = read_run(folder := user_path(run_dir)), digest(endpoint), 0
    record: dict[str, list[str]] = {}
    with suppress(OSError, ValueError, TypeError):
        record = {**json.loads((folder / SENT).read_bytes())}
    sent = record[receiver] = [] if again else record.get(receiver, [])
    with open_journal(folder) as journal, closing(_SpanSender(endpoint, run, journal)) as sender:
        spans = _SpanReader(run, journal, content).read({*sent})
        try:
            while batch := [*islice(spans, BATCH_SPANS)]:
                sender.send(batch)
                sent += [each.key for each in batch]
                count += len(batch)
        except EvograftError as error:
            if count:
                error.add_note(f"It took {format_count(count, 'span')}, which are not sent again.")
            raise
        finally:
            if count:
                with suppress(EvograftError):  # in a read-only folder, only the ids show a repeat
                    write_atomically(folder / SENT, json.dumps(record))
    return count


def check_setup() -> str:
    """Return the receiver's address, or raise `InputError` if spans cannot be sent."""
    try:
        is_installed = find_spec("opentelemetry.exporter.otlp.proto.http") is not None
    except ModuleNotFoundError:
        is_installed = False
    if not is_installed:
        raise missing_extra("Sending spans", "otel")
    endpoint = _read_setting("ENDPOINT")
    if not endpoint.startswith(("http://", "https://")) or _read_setting("PROTOCOL") == "grpc":
        raise InputError(
            "Spans are sent over OTLP/HTTP. Set OTEL_EXPORTER_OTLP_ENDPOINT to an address such as "
            "http://localhost:4318, and leave OTEL_EXPORTER_OTLP_PROTOCOL unset."
        )
    return endpoint


def _read_setting(name: str) -> str:
    values = (os.environ.get(f"OTEL_EXPORTER_OTLP_{each}{name}") for each in ("TRACES_", ""))
    return next(filter(None, values), "")


@dataclass
class _JournalSpan:
    """A span, timed on the run's clock. `key` names it in the run, and `root` its trace's root."""

    key: str
    root: str
    name: str
    started: float
    ended: float
    attributes: dict[str, Any] = field(default_factory=dict)


class _CallRow(NamedTuple):
    id: int
    step: int
    name: str
    status: str
    tokens: int | None
    cost: float | None
    started: float
    ended: float


class _SpanReader:
    """Makes a span of each call and step that has ended, since a span cannot change once sent."""

    def __init__(self, run: SavedRun, journal: Journal, content: bool) -> None:
        self._run, self._journal, self._content = run, journal, content
        self._rows = journal.fact("split") or {}
        requests = "SELECT DISTINCT name FROM calls WHERE status IN ('answered', 'refused')"
        self._models = {name for (name,) in journal.query(requests)}
        labels = (each for used in (journal.fact("models") or {}).values() for each in used)
        self._models |= {label.partition(" ")[0] for label in labels}
        # Only a command's specs tell the provider.
        specs = (
            (run.command or {}).get(role) for role in ("teacher", "judge", "reflector", "model")
        )
        parts = (spec.partition(":") for spec in specs if isinstance(spec, str))
        self._providers = {name: _PROVIDERS.get(provider, provider) for provider, _, name in parts}

    def read(self, sent: set[str]) -> Iterator[_JournalSpan]:
        """Yield the spans whose keys are not in `sent`. Sealed steps wait for the run's result."""
        journal, is_finished = self._journal, self._run.state == "finished"
        with journal.parsing("a record that the export holds"):
            for step, operator, is_closed, started, ended in journal.query(
                """SELECT calls.step, json_extract(steps.step, '$.operator'), outcome IS NOT NULL,
                    min(started), max(ended)
                FROM calls LEFT JOIN steps ON steps.id = calls.step WHERE ended IS NOT NULL
                GROUP BY calls.step"""
            ):
                if operator == SEALED and not is_finished:
                    continue
                root, columns = f"step {step}", ", ".join(_CallRow._fields)
                sql = f"SELECT {columns} FROM calls WHERE step = ? AND ended IS NOT NULL"
                for call in map(_CallRow._make, journal.query(sql, step)):
                    if (key := f"call {call.id}") not in sent:
                        yield self._read_call(call, key, key if step == NO_STEP else root)
                if is_closed and root not in sent:
                    yield _JournalSpan(root, root, operator, started, ended, self._read_step(step))
            if is_finished and (result := self._run.result):
                # Labels may correct a result later, with no call.
                key = f"result {result.usage.calls} {len(result.history)} {result.gain_interval}"
                if key not in sent:
                    attributes = self._read_result(result)
                    yield _JournalSpan(key, key, "run", 0, result.usage.seconds, attributes)

    def _read_call(self, call: _CallRow, key: str, root: str) -> _JournalSpan:
        found: dict[str, Any] = {"evograft.call.status": call.status}
        name = f"call {call.name}"
        if call.status in BILLED:  # any other row holds its worst case
            found |= {"evograft.tokens": call.tokens, "evograft.cost": call.cost}
        ((saved,),) = self._journal.query("SELECT reply FROM calls WHERE id = ?", call.id)
        if call.status in _ERRORS:
            found["error.type"] = call.status
            found["evograft.error"] = _cut(saved or "") if self._content else None
        if call.name in self._models:
            name = f"chat {call.name}"
            found |= {"gen_ai.operation.name": "chat", "gen_ai.request.model": call.name}
            found["gen_ai.provider.name"] = self._providers.get(call.name, "unknown")
        if call.status == "answered":
            found |= self._read_reply(loads(Reply, saved))
        return _JournalSpan(key, root, name, call.started, call.ended, found)

    def _read_reply(self, reply: Reply) -> dict[str, Any]:
        usage, reason = reply.usage, _FINISH_REASONS.get(reply.finish_reason, reply.finish_reason)
        parts = [{"type": "text", "content": _cut(reply.text)}] * bool(reply.text)
        for call in reply.tool_calls:
            named = {"id": call.id, "name": call.name, "arguments": _cut(call.arguments)}
            parts.append({"type": "tool_call", **named})
        message = {"role": "assistant", "parts": parts, "finish_reason": reason}
        return {
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
            "gen_ai.usage.cache_creation.input_tokens": usage.written_tokens or None,
            "gen_ai.response.finish_reasons": [reason],
            "gen_ai.output.messages": dumps([message]) if self._content else None,
        }

    def _read_step(self, number: int) -> dict[str, Any]:
        step, outcome = self._journal.step(number)
        found: dict[str, Any] = {"evograft.step": number, "evograft.artifact": step.artifact.id}
        if outcome and outcome.evaluation and not outcome.evaluation.failure:
            found["evograft.score"] = outcome.evaluation.score
        if outcome and len(outcome.rollouts) == 1 and outcome.rollouts[0].status != "lost":
            [rollout] = outcome.rollouts
            rows = self._rows.get("sealed" if step.operator == SEALED else "unsealed", ())
            row = rows[rollout.task] if 0 <= rollout.task < len(rows) else None
            found |= {"evograft.reward": rollout.reward, "evograft.task.row": row}
            if self._content:
                found["evograft.task.prompt"] = row and _cut(self._journal.task(row)["prompt"])
                found["evograft.output"] = _cut(rollout.output)
        return found

    def _read_result(self, result: Result) -> dict[str, Any]:
        settings = list_settings(self._run, self._journal)
        found = {k: v for k, v in settings.items() if not k.startswith("method.")}  # may be prompts
        found |= list_scores(result) | {f"usage.{k}": v for k, v in vars(result.usage).items()}
        found["verdict"] = describe_verdict(result)
        found["stop_reason"] = result.stop_reason
        return {f"evograft.{name}": value for name, value in found.items()}


def _cut(text: str) -> str:
    return truncate(redact(text), MAX_TEXT_CHARS)


class _SpanSender:
    """Sends a run's spans with the SDK's exporter, which tells why it failed only in its log."""

    def __init__(self, endpoint: str, run: SavedRun, journal: Journal) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource

        self._endpoint, self._name = endpoint, run.run_dir.resolve().name
        self._run_id, self._created = identify_run(journal), journal.fact("created")
        self._resource = Resource.create()
        if str(self._resource.attributes["service.name"]).startswith("unknown_service"):
            self._resource = self._resource.merge(Resource({"service.name": "evograft"}))
        self._log, self._logger = BufferingHandler(sys.maxsize), logging.getLogger("opentelemetry")
        self._logger.addHandler(self._log)
        try:
            self._exporter = OTLPSpanExporter()
        except Exception as error:  # it has no class of its own for a bad setting
            self._logger.removeHandler(self._log)
            raise self._failure(str(error)) from None

    def send(self, spans: list[_JournalSpan]) -> None:
        from opentelemetry.sdk.trace.export import SpanExportResult

        self._log.flush()
        if self._exporter.export([*map(self._convert, spans)]) != SpanExportResult.SUCCESS:
            raise self._failure(" ".join(each.getMessage() for each in self._log.buffer[-2:]))

    def close(self) -> None:
        self._exporter.shutdown()  # type: ignore[no-untyped-call]
        self._logger.removeHandler(self._log)

    def _failure(self, cause: str) -> EvograftError:
        return EvograftError(
            f"Spans could not be sent to {self._endpoint}: "
            f"{quote_error(cause, 400).rstrip('.')}. "
            "Check OTEL_EXPORTER_OTLP_ENDPOINT and OTEL_EXPORTER_OTLP_HEADERS."
        )

    def _convert(self, span: _JournalSpan) -> ReadableSpan:
        from opentelemetry.sdk.trace import ReadableSpan
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope
        from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

        def make_id(key: str, size: int) -> int:
            return int.from_bytes(hashlib.sha256(f"{self._run_id} {key}".encode()).digest()[:size])

        def locate(key: str) -> SpanContext:
            flags = TraceFlags(TraceFlags.SAMPLED)
            return SpanContext(make_id(span.root, 16), make_id(key, 8), False, flags)

        given = {"evograft.run.id": self._run_id, "evograft.run.name": self._name}
        attributes = {
            re.sub(r"[^\w.]+", "_", name): _clean(value)
            for name, value in (given | span.attributes).items()
            if value is not None
        }
        return ReadableSpan(
            _clean(span.name),
            locate(span.key),
            None if span.key == span.root else locate(span.root),
            self._resource,
            attributes,
            kind=SpanKind.CLIENT if "gen_ai.request.model" in attributes else SpanKind.INTERNAL,
            status=Status(StatusCode.ERROR if "error.type" in attributes else StatusCode.UNSET),
            start_time=round(1e9 * (self._created + span.started)),
            end_time=round(1e9 * (self._created + span.ended)),
            instrumentation_scope=InstrumentationScope("evograft", VERSION),
        )


def _clean(value: Any) -> Any:
    """Return a value that OTLP can hold: valid text with no secret, or a number of 64 bits."""
    if isinstance(value, str) or (isinstance(value, int) and abs(value) >= 2**63):
        return replace_surrogates(redact(str(value)))
    return value
