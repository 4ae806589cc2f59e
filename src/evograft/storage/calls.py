"""Records every call and what it cost, and returns recorded replies to a resumed run.

A row is written as `open`, with its worst-case tokens and cost, before the call is made. It ends
as:

- `answered`: a model's reply, with its real tokens and cost;
- `returned` or `failed`: what a user's function returned or raised;
- `unmetered`: like `returned`, from a function that used no evograft model;
- `reported`: like `returned`, with the usage that the function reported in its `Output`;
- `evaluated`: an evaluation of a program, which is free;
- `looked_up`: a search of the run's memory or a read of its advice, which are free too;
- `refused`: a request that the provider rejected, at no cost;
- `aborted`: no answer came, but the provider said what the attempt used;
- `lost`: no answer came, so the worst case stays charged against the caps;
- `waived`: neither charged nor replayed: an evaluation that was lost, a function whose request
  bears the charge, or a request whose limit the server refused.

SQLite silently drops its latest records if its write-ahead log is damaged or missing. The totals
are therefore also kept in a small spend file, from which a resume charges what the journal lacks.
"""

from __future__ import annotations

import json
import os
import threading
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from evograft.core.chat import Reply, ReplyUsage
from evograft.core.errors import RunStopped
from evograft.core.secrets import redact
from evograft.core.serialization import dumps, loads
from evograft.core.text import format_count
from evograft.storage.journal import Journal

CallStatus = Literal[
    "open", "answered", "returned", "unmetered", "evaluated", "looked_up", "failed", "refused",
    "lost", "waived", "reported", "aborted",
]  # fmt: skip
NO_STEP = 0  # in place of a step, for spend that belongs to none
QUICK_SECONDS = 5.0  # an attempt that fails so soon was not cut off for the length of its reply
BILLED: tuple[CallStatus, ...] = "answered", "reported", "aborted"  # not at their worst case
_FUNCTION_ENDS = "returned", "unmetered", "reported", "failed"
_REPLAYABLE = f"status IN {('answered', 'evaluated', 'looked_up', *_FUNCTION_ENDS)}"

SPEND = "spend"
_LINE_BYTES, _FAULT_BYTES = 256, 3_840
_LOG = "its write-ahead log, journal.sqlite-wal,"


class Spend(NamedTuple):
    """An amount of calls, tokens and US dollars."""

    calls: float = 0
    tokens: float = 0
    cost: float = 0.0

    def plus(self, other: Spend, times: float = 1) -> Spend:
        calls, tokens, cost = other
        return Spend(
            self.calls + times * calls, self.tokens + times * tokens, self.cost + times * cost
        )


class RecordedCall(NamedTuple):
    """A finished call, whose reply a resume uses in place of making it again.

    If it `is_format_1`, its request's digest covers the model's name, but none of its settings.
    """

    status: CallStatus
    reply: str
    spend: Spend
    saved: float = 0.0
    is_format_1: bool = False


class InheritedCall(NamedTuple):
    """A call that an earlier release finished. `function` is empty for a model's request."""

    request: str
    function: str


@dataclass(frozen=True)
class Usage:
    """What a run has spent, over all its resumes. None means unknown, never zero.

    `tokens` and `cost` (US dollars) cover the requests that evograft's models answered, and the
    usage that an `Output` reported. `unmetered` counts the calls with neither, `failed` those that
    raised, and `lost` the attempts that got no answer. `evaluations` counts evaluations of
    programs, which are not calls. `cached_tokens` of the `tokens` were read from providers' caches,
    and `saved` is how far `cost` is below the price without caching, net of the writes.
    """

    calls: int = 0
    tokens: int | None = None
    cost: float | None = None
    seconds: float = 0.0
    unmetered: int = 0
    failed: int = 0
    lost: int = 0
    evaluations: int = 0
    cached_tokens: int = 0
    saved: float | None = 0.0


class CallLog:
    """The journal's table of calls, with running totals. Any thread may write to it.

    `latest` is the id of the last row. `tokens` and `cost` are those of the `BILLED` rows.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal, self.lock = journal, threading.Lock()
        self.latest: int = journal.query("SELECT ifnull(max(id), 0) FROM calls")[0][0]
        self.calls = 0
        self.tokens: int | None = 0
        self.cost: float | None = 0.0
        self._statuses: Counter[CallStatus] = Counter()
        for status, rows, calls, tokens, cost in journal.query(
            """SELECT status, count(*), sum(calls),
                iif(count(tokens) = count(*), sum(tokens), NULL),
                iif(count(cost) = count(*), sum(cost), NULL)
            FROM calls GROUP BY status"""
        ):
            self.calls += calls
            self._count(status, rows, tokens, cost)
        ((self._cached_tokens, self._saved),) = journal.query(
            """SELECT total(json_extract(reply, '$.usage.cached_tokens')),
                total(json_extract(reply, '$.usage.saved'))
            FROM calls WHERE status = 'answered' AND json_valid(reply)"""
        )

    def count_caching(self, usage: ReplyUsage) -> None:
        with self.lock:
            self._cached_tokens += usage.cached_tokens
            self._saved += usage.saved

    def _count(self, status: CallStatus, rows: int, tokens: int | None, cost: float | None) -> None:
        self._statuses[status] += rows
        if status in BILLED:
            self.tokens = None if self.tokens is None or tokens is None else self.tokens + tokens
            self.cost = None if self.cost is None or cost is None else self.cost + cost

    def count_lost_records(self, lost: LostRecords) -> None:
        """Add their spend to the totals alone, for a reader that may not write the journal."""
        self.calls += int(lost.billed.calls)
        if lost.billed.tokens:
            self._count("answered", 1, int(lost.billed.tokens), lost.cost)

    def usage(self, seconds: float) -> Usage:
        rows = self._statuses
        is_known = any(rows[each] for each in BILLED) or not (rows["unmetered"] or rows["lost"])
        return Usage(
            self.calls,
            self.tokens if is_known else None,
            self.cost if is_known else None,
            round(seconds, 3),
            unmetered=rows["unmetered"],
            failed=rows["failed"],
            lost=rows["lost"] + rows["refused"] + rows["aborted"],
            evaluations=rows["evaluated"],
            cached_tokens=int(self._cached_tokens),
            saved=self._saved if is_known and self.cost is not None else None,
        )

    def begin(self, step: int, request: str, name: str, worst: Spend, time: float) -> int:
        sql = "INSERT INTO calls VALUES (NULL, ?, ?, ?, 'open', ?, ?, ?, ?, NULL, NULL)"
        call = self._journal.execute(sql, step, request, name, *worst, time)
        with self.lock:
            self.calls += int(worst.calls)
            self.latest = max(self.latest, call)
        return call

    def waive(self, call: int) -> None:
        """Remove a function call's own charge, once a request inside it has been charged."""
        self._journal.execute("UPDATE calls SET calls = 0 WHERE id = ?", call)
        with self.lock:
            self.calls -= 1

    def move_charge(self, source: int, target: int) -> None:
        sql = "UPDATE calls SET calls = (id = ?) WHERE id IN (?, ?)"
        self._journal.execute(sql, target, source, target)

    def end(
        self, call: int, status: CallStatus, extra_calls: int, tokens: int | None,
        cost: float | None, reply: str, time: float,
    ) -> None:  # fmt: skip
        sql = """UPDATE calls SET status = ?, calls = calls + ?, tokens = ?, cost = ?, reply = ?,
            ended = ? WHERE id = ?"""
        self._journal.execute(sql, status, extra_calls, tokens, cost, reply, time, call)
        with self.lock:
            self.calls += extra_calls
            self._count(status, 1, tokens, cost)

    def finished(self, step: int) -> dict[str, list[RecordedCall]]:
        """Return a step's finished calls by request digest, each list in the order made."""
        found: dict[str, list[RecordedCall]] = {}
        last_old = self._journal.fact("format_1_calls") or 0
        for call, request, status, reply, *spend in self._journal.query(
            f"""SELECT id, request, status, reply, calls, ifnull(tokens, 0), ifnull(cost, 0)
            FROM calls WHERE step = ? AND {_REPLAYABLE} ORDER BY id""",
            step,
        ):
            with self._journal.parsing(f"a reply in step {step}"):
                json.loads(reply)
                saved = loads(Reply, reply).usage.saved if status == "answered" else 0.0
            recorded = RecordedCall(status, reply, Spend(*spend), saved, call <= last_old)
            found.setdefault(request, []).append(recorded)
        return found

    def hand_over(self, source: int, target: int) -> None:
        """Give a step the replies that an earlier attempt at the same work was cut off after."""
        sql = f"UPDATE calls SET step = ? WHERE step = ? AND {_REPLAYABLE}"
        self._journal.execute(sql, target, source)

    def inherited(self, step: int) -> list[InheritedCall]:
        """Return a step's paid calls from before an upgrade, as far as they were sequential.

        After a request with no reply, or two at once, the order no longer identifies a request.
        """
        rows = self._journal.query(
            """SELECT request, name, status, started, ended FROM calls WHERE step = ? AND id <= ?
            AND status NOT IN ('evaluated', 'looked_up', 'waived') ORDER BY id""",
            step,
            self._journal.fact("inherited_calls") or 0,
        )
        functions = [row for row in rows if row[2] in _FUNCTION_ENDS]
        finished = functions or [row for row in rows if row[2] == "answered"]
        replied = {row[0] for row in finished}
        found: list[InheritedCall] = []
        free_at = 0.0
        for row in functions or rows:
            request, name, status, started, ended = row
            if started < free_at:
                return found[:-1]
            if request not in replied:
                break
            if status not in ("lost", "refused", "aborted"):
                found.append(InheritedCall(request, name if functions else ""))
                free_at = ended
        return found

    def has_spent(self) -> bool:
        """Return whether a call has ended with a charge. An open one may yet be waived."""
        sql = "SELECT 1 FROM calls WHERE calls > 0 AND status != 'open' LIMIT 1"
        return bool(self._journal.query(sql))

    def has_answered(self, model: str) -> bool:
        sql = "SELECT 1 FROM calls WHERE status = 'answered' AND name = ? LIMIT 1"
        return bool(self._journal.query(sql, model))

    def last_failure(self) -> str:
        sql = "SELECT reply FROM calls WHERE status = 'failed' ORDER BY id DESC LIMIT 1"
        with self._journal.parsing("the last failed call"):
            return str(json.loads(self._journal.query(sql)[0][0])[1])

    def input_tokens(self, operator: str, artifact: str) -> dict[int, list[int | None]]:
        """Return, by task, the input tokens of each request of `run` in this operator's steps.

        A judge's requests are in the same steps, but begin after `run` has returned.
        """
        found: dict[int, list[int | None]] = {}
        for task, tokens in self._journal.query(
            """SELECT json_extract(steps.step, '$.tasks[0]'),
                json_extract(request.reply, '$.usage.input_tokens')
            FROM steps JOIN calls request ON request.step = steps.id
            WHERE artifact = ? AND json_extract(steps.step, '$.operator') = ?
                AND request.status = 'answered' AND EXISTS (
                    SELECT 1 FROM calls run WHERE run.step = steps.id AND run.name = 'run'
                        AND run.id < request.id AND request.ended <= run.ended)""",
            artifact,
            operator,
        ):
            found.setdefault(task, []).append(tokens)
        return found

    def charged(self, only_open_steps: bool = False) -> Spend:
        """Return all that counts against the caps, or only what a resume will replay."""
        sql = "SELECT total(calls), total(tokens), total(cost) FROM calls"
        if only_open_steps:
            sql += f" WHERE step IN (SELECT id FROM steps WHERE outcome IS NULL) AND {_REPLAYABLE}"
        return Spend(*self._journal.query(sql)[0])

    def excess_holds(self, margin: float) -> Spend:
        """Return how far lost attempts are charged above `margin` times a comparable bill.

        That is the bill of the same request, or else the model's largest. An attempt that lasted
        longer than any answered one may have been a runaway reply, and stays at its worst case.
        """
        ((tokens, cost),) = self._journal.query(
            """WITH bills AS (
                SELECT name, request, max(tokens) AS tokens, max(cost) AS cost,
                    max(ended - started) AS seconds
                FROM calls WHERE status = 'answered' GROUP BY request
            ), models AS (
                SELECT name, max(tokens) AS tokens, max(cost) AS cost, max(seconds) AS seconds
                FROM bills GROUP BY name
            )
            SELECT total(max(0, lost.tokens - ? * ifnull(bills.tokens, models.tokens))),
                total(max(0, lost.cost - ? * ifnull(bills.cost, models.cost)))
            FROM calls lost JOIN models USING (name) LEFT JOIN bills USING (request)
            WHERE status = 'lost' AND ended - started <= max(?, models.seconds)""",
            margin,
            margin,
            QUICK_SECONDS,
        )
        return Spend(0, tokens, cost)


@dataclass(frozen=True)
class _SavedSpend:
    """The totals in the spend file: the run's creation time, then the totals of `CallLog`.

    `charged` is what counts against the caps.
    """

    created: float
    latest: int
    calls: int
    tokens: int | None
    cost: float | None
    charged: Spend


class SpendFile:
    """Keeps a copy of the totals, with a checksum, and the last fault, beside the journal.

    The file is overwritten in place and needs no new space, so it can record why a run stopped even
    when the disk is full.
    """

    def __init__(self, journal: Journal, calls: CallLog) -> None:
        self._path, self._created = journal.path.with_name(SPEND), journal.fact("created")
        self._calls = calls
        try:
            self._path.touch()
            self._file = self._path.open("r+b", buffering=0)
        except OSError as error:
            raise self._failure(error) from error
        self.write(calls.charged())
        self.write_fault("")

    def write(self, charged: Spend) -> None:
        log = self._calls
        with log.lock:  # so that older totals never overwrite newer ones
            saved = _SavedSpend(self._created, log.latest, log.calls, log.tokens, log.cost, charged)
            text = dumps(saved).encode()
            self._write_at(0, _LINE_BYTES, b"%08x %s" % (zlib.crc32(text), text))

    def write_fault(self, fault: str) -> None:
        self._write_at(_LINE_BYTES, _FAULT_BYTES, redact(fault).encode(errors="replace"))

    def close(self) -> None:
        self._file.close()

    def _write_at(self, offset: int, size: int, data: bytes) -> None:
        try:
            os.pwrite(self._file.fileno(), data[: size - 1].ljust(size - 1) + b"\n", offset)
        except OSError as error:
            raise self._failure(error) from error
        except ValueError:  # from a thread that has outlasted the run
            raise RunStopped("The run has ended.") from None

    def _failure(self, error: OSError) -> RunStopped:
        return RunStopped(f"{self._path} cannot be written: {error.strerror}.")


class LostRecords(NamedTuple):
    """The spend that a damaged journal lacks. `billed` was answered, and `held` was not."""

    message: str
    latest: int = 0
    billed: Spend = Spend()
    held: Spend = Spend()
    cost: float | None = 0.0  # that of `billed`, or None if it is unknown


def read_spend(run_dir: Path) -> bytes:
    """Read the spend file. Call this before reading the journal, which must not seem behind it."""
    with suppress(OSError), (run_dir / SPEND).open("rb") as file:
        return file.read(_LINE_BYTES + _FAULT_BYTES)
    return b""


def read_fault(spend: bytes) -> str | None:
    return spend[_LINE_BYTES:].decode(errors="replace").strip() or None


def find_lost_records(journal: Journal, calls: CallLog, spend: bytes) -> LostRecords | None:
    """Compare the journal with the content of the spend file."""
    checksum, _, text = spend[:_LINE_BYTES].strip().partition(b" ")
    is_intact = text and checksum == b"%08x" % zlib.crc32(text)
    saved = loads(_SavedSpend, text.decode()) if is_intact else None
    if saved and saved.created == journal.fact("created"):
        if saved.latest > calls.latest:
            return _subtract_journal(saved, calls)
        if journal.was_damaged:
            return LostRecords(f"The journal lost its last records, as {_LOG} was damaged.")
    elif journal.was_damaged or (journal.fact("closed") is False and not journal.had_log):
        return LostRecords(
            f"The journal may have lost its last records, as {_LOG} was damaged or missing. What "
            "they spent is unknown, so the true spend may be above these figures and the caps."
        )
    return None


def repair_calls(journal: Journal) -> str | None:
    """Close the calls that a crash left open, and charge the spend of any lost records.

    Returns a message for the user if records were lost.
    """
    lost = find_lost_records(journal, CallLog(journal), read_spend(journal.path.parent))
    journal.execute(  # they lasted until the last moment that the journal knows of
        """UPDATE calls SET status = iif(calls OR tokens OR cost, 'lost', 'waived'),
            ended = (SELECT max(ifnull(ended, started)) FROM calls) WHERE status = 'open'"""
    )
    if lost is None:
        return None
    sql = f"INSERT INTO calls VALUES (?, {NO_STEP}, '', 'lost records', ?, ?, ?, ?, 0, NULL, NULL)"
    with journal.transaction():
        if lost.latest:
            status = "answered" if lost.billed.tokens else "lost"
            journal.execute(sql, lost.latest, status, *lost.billed[:2], lost.cost)
        if any(lost.held):
            journal.execute(sql, None, "lost", *lost.held)
        journal.set_facts(losses=[*(journal.fact("losses") or ()), lost.message])
    return lost.message


def _subtract_journal(saved: _SavedSpend, calls: CallLog) -> LostRecords:
    def excess(then: Spend, now: Spend) -> Spend:
        return Spend(*(max(0, round(each, 12)) for each in then.plus(now, -1)))

    def billed(totals: _SavedSpend | CallLog) -> Spend:
        return Spend(totals.calls, totals.tokens or 0, totals.cost or 0)

    lost = excess(billed(saved), billed(calls))
    held = excess(saved.charged, calls.charged().plus(lost))._replace(calls=0)
    cost = f" and ${lost.cost:,.4f}" if lost.cost else ""
    return LostRecords(
        f"The journal lost its last records, as {_LOG} was damaged or missing. Their work is gone, "
        f"but their spend of {format_count(int(lost.calls), 'call')}{cost} is counted.",
        saved.latest,
        lost,
        held,
        None if saved.cost is None else lost.cost,
    )
