"""The journal's table of calls: what was charged, and the replies that a resume replays.

A row is written as `open`, at its worst-case tokens and cost, before the call is made. It ends as:

- `answered`: a model's reply, with its real tokens and cost;
- `returned` or `failed`: what a user's function returned or raised;
- `unmetered`: as `returned`, from a function that used none of our models;
- `evaluated`: an evaluation of a program, which is free;
- `looked_up`: a search of the run's memory or a reading of its advice, which are free too;
- `refused`: a request that the provider turned down, at no cost;
- `lost`: no answer came, so the worst case stays charged against the caps;
- `waived`: lost, with no charge of its own: an evaluation, or a function whose request has it.

Notices when the journal has lost its latest records, and puts their spend back.

SQLite keeps those in its write-ahead log, and drops them without a word if the log is damaged or
missing. So the totals are also kept in a small file. It is overwritten in place, which takes no
new space, and so it can also say why a run stopped when the disk is full.
"""

from __future__ import annotations

import json
import os
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from evograft.core.chat import Reply
from evograft.core.errors import RunStopped
from evograft.core.secrets import redact
from evograft.core.serialization import dumps, loads
from evograft.core.text import format_count
from evograft.storage.journal import Journal

CallStatus = Literal[
    "open", "answered", "returned", "unmetered", "evaluated", "looked_up", "failed", "refused",
    "lost", "waived",
]  # fmt: skip
NO_STEP = 0  # in place of a step, for spend that belongs to none
QUICK_SECONDS = 5.0  # an attempt that fails so soon was not cut off for the length of its reply
_REPLAYABLE = "status IN ('answered', 'returned', 'unmetered', 'evaluated', 'looked_up', 'failed')"

SPEND = "spend"
_LINE_BYTES, _FAULT_BYTES = 256, 3_840
_LOG = "its write-ahead log, journal.sqlite-wal,"


class Spend(NamedTuple):
    calls: float = 0
    tokens: float = 0
    cost: float = 0.0

    def plus(self, other: Spend, times: float = 1) -> Spend:
        calls, tokens, cost = other
        return Spend(
            self.calls + times * calls, self.tokens + times * tokens, self.cost + times * cost
        )


class RecordedCall(NamedTuple):
    status: CallStatus
    reply: str
    spend: Spend


class InheritedCall(NamedTuple):
    """A call that an earlier release finished. `function` is empty for a model's request."""

    request: str
    function: str


@dataclass(frozen=True)
class Usage:
    """What a run has spent, over all its resumes. None means unknown, never zero.

    `tokens` and `cost` (US dollars) cover the requests that evograft's models answered.
    `unmetered` counts the calls that used none of them, `failed` those that raised, and `lost` the
    attempts that got no answer. `evaluations` are those of programs, and are not calls.
    """

    calls: int = 0
    tokens: int | None = None
    cost: float | None = None
    seconds: float = 0.0
    unmetered: int = 0
    failed: int = 0
    lost: int = 0
    evaluations: int = 0


@dataclass
class CallTotals:
    calls: int = 0
    rows: dict[str, int] = field(default_factory=dict)
    tokens: int | None = 0
    cost: float | None = 0.0

    def add(self, status: CallStatus, rows: int, tokens: int | None, cost: float | None) -> None:
        self.rows[status] = self.rows.get(status, 0) + rows
        if status == "answered":
            self.tokens = None if self.tokens is None or tokens is None else self.tokens + tokens
            self.cost = None if self.cost is None or cost is None else self.cost + cost

    def usage(self, seconds: float) -> Usage:
        def count(*statuses: CallStatus) -> int:
            return sum(self.rows.get(status, 0) for status in statuses)

        known = count("answered") or not count("unmetered", "lost")
        tokens, cost = (self.tokens, self.cost) if known else (None, None)
        return Usage(
            self.calls, tokens, cost, round(seconds, 3),
            count("unmetered"), count("failed"), count("lost", "refused"), count("evaluated"),
        )  # fmt: skip


class CallLog:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def begin(self, step: int, request: str, name: str, worst: Spend, time: float) -> int:
        sql = "INSERT INTO calls VALUES (NULL, ?, ?, ?, 'open', ?, ?, ?, ?, NULL, NULL)"
        return self._journal.run(sql, step, request, name, *worst, time)

    def waive(self, call: int) -> None:
        """The first request inside a function's call takes over its charge."""
        self._journal.run("UPDATE calls SET calls = 0 WHERE id = ?", call)

    def move_charge(self, source: int, target: int) -> None:
        sql = "UPDATE calls SET calls = (id = ?) WHERE id IN (?, ?)"
        self._journal.run(sql, target, source, target)

    def end(
        self, call: int, status: CallStatus, tokens: int | None, cost: float | None, reply: str,
        time: float,
    ) -> None:  # fmt: skip
        sql = "UPDATE calls SET status = ?, tokens = ?, cost = ?, reply = ?, ended = ? WHERE id = ?"
        self._journal.run(sql, status, tokens, cost, reply, time, call)

    def abandon_open(self) -> None:
        self._journal.run(
            "UPDATE calls SET status = iif(calls OR tokens, 'lost', 'waived') WHERE status = 'open'"
        )

    def finished(self, step: int) -> dict[str, list[RecordedCall]]:
        """A step's finished calls by request, in the order of their occurrence."""
        found: dict[str, list[RecordedCall]] = {}
        for request, status, reply, *spend in self._journal.rows(
            f"""SELECT request, status, reply, calls, ifnull(tokens, 0), ifnull(cost, 0) FROM calls
            WHERE step = ? AND {_REPLAYABLE} ORDER BY id""",
            step,
        ):
            with self._journal.parsing(f"a reply in step {step}"):
                loads(Reply, reply) if status == "answered" else json.loads(reply)
            found.setdefault(request, []).append(RecordedCall(status, reply, Spend(*spend)))
        return found

    def inherited(self, step: int) -> list[InheritedCall]:
        """A step's paid calls from before an upgrade, for as long as each followed the last.

        Past a request that got no reply, or two at once, their order no longer says which is which.
        """
        rows = self._journal.rows(
            """SELECT request, name, status, started, ended FROM calls WHERE step = ? AND id <= ?
            AND status NOT IN ('evaluated', 'looked_up', 'waived') ORDER BY id""",
            step,
            self._journal.fact("inherited_calls") or 0,
        )
        functions = [row for row in rows if row[2] in ("returned", "unmetered", "failed")]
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
            if status not in ("lost", "refused"):
                found.append(InheritedCall(request, name if functions else ""))
                free_at = ended
        return found

    def latest(self) -> int:
        return int(self._journal.rows("SELECT ifnull(max(id), 0) FROM calls")[0][0])

    def last_failure(self) -> str:
        sql = "SELECT reply FROM calls WHERE status = 'failed' ORDER BY id DESC LIMIT 1"
        with self._journal.parsing("the last failed call"):
            return str(json.loads(self._journal.rows(sql)[0][0])[1])

    def input_tokens(self, operator: str, artifact: str) -> dict[int, list[int | None]]:
        """By task, the input tokens of each request that `run` made in this operator's steps.

        A judge's requests are in the same steps, but begin after `run` has returned.
        """
        found: dict[int, list[int | None]] = {}
        for task, tokens in self._journal.rows(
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
        """All that counts against the caps, or only what a resume gets back by replaying it."""
        sql = "SELECT total(calls), total(tokens), total(cost) FROM calls"
        if only_open_steps:
            sql += f" WHERE step IN (SELECT id FROM steps WHERE outcome IS NULL) AND {_REPLAYABLE}"
        return Spend(*self._journal.rows(sql)[0])

    def overheld(self, margin: float) -> Spend:
        """By how much lost attempts are charged above `margin` times the bill of their like.

        That is the bill of the same request or else the model's largest. An attempt that lasted
        longer than any answer may have been a runaway reply, and is left at its worst case.
        """
        ((tokens, cost),) = self._journal.rows(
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

    def totals(self) -> CallTotals:
        totals = CallTotals()
        for status, rows, calls, tokens, cost in self._journal.rows(
            """SELECT status, count(*), sum(calls),
                iif(count(tokens) = count(*), sum(tokens), NULL),
                iif(count(cost) = count(*), sum(cost), NULL)
            FROM calls GROUP BY status"""
        ):
            totals.calls += calls
            totals.add(status, rows, tokens, cost)
        return totals


@dataclass(frozen=True)
class _SavedSpend:
    """`created` tells runs apart, and `latest` is the id of the last call.

    `tokens` and `cost` are those of answered requests, and `charged` is what the caps count.
    """

    created: float
    latest: int
    calls: int
    tokens: int | None
    cost: float | None
    charged: Spend


class SpendFile:
    """One line of totals with its checksum, and then a fault that the journal could not take."""

    def __init__(self, journal: Journal) -> None:
        self._path, self._created = journal.path.with_name(SPEND), journal.fact("created")
        calls = CallLog(journal)
        try:
            self._path.touch()
            self._file = self._path.open("r+b", buffering=0)
        except OSError as error:
            raise self._failure(error) from error
        self.write(calls.latest(), calls.totals(), calls.charged())
        self.write_fault("")

    def write(self, latest: int, totals: CallTotals, charged: Spend) -> None:
        text = dumps(
            _SavedSpend(self._created, latest, totals.calls, totals.tokens, totals.cost, charged)
        ).encode()
        self._put(b"%08x %s" % (zlib.crc32(text), text), _LINE_BYTES, 0)

    def write_fault(self, fault: str) -> None:
        self._put(redact(fault).encode(errors="replace"), _FAULT_BYTES, _LINE_BYTES)

    def close(self) -> None:
        self._file.close()

    def _put(self, data: bytes, size: int, offset: int) -> None:
        try:
            os.pwrite(self._file.fileno(), data[: size - 1].ljust(size - 1) + b"\n", offset)
        except OSError as error:
            raise self._failure(error) from error
        except ValueError:  # from a thread that has outlasted the run
            raise RunStopped("The run has ended.") from None

    def _failure(self, error: OSError) -> RunStopped:
        return RunStopped(f"{self._path} cannot be written: {error.strerror}.")


@dataclass(frozen=True)
class LostRecords:
    """What the journal lacks. `billed` was answered, and `held` is charged beyond that."""

    message: str
    latest: int = 0
    billed: Spend = Spend()  # noqa: RUF009 (a named tuple is immutable)
    held: Spend = Spend()  # noqa: RUF009
    priced: bool = True

    @property
    def cost(self) -> float | None:
        return self.billed.cost if self.priced else None

    def added_to(self, totals: CallTotals) -> CallTotals:
        totals = replace(totals, calls=totals.calls + int(self.billed.calls), rows={**totals.rows})
        if self.billed.tokens:
            totals.add("answered", 1, int(self.billed.tokens), self.cost)
        return totals


def read_spend(run_dir: Path) -> bytes:
    """Read it before the journal, which is then at least as far on unless it has lost records."""
    with suppress(OSError), (run_dir / SPEND).open("rb") as file:
        return file.read(_LINE_BYTES + _FAULT_BYTES)
    return b""


def read_fault(spend: bytes) -> str | None:
    return spend[_LINE_BYTES:].decode(errors="replace").strip() or None


def find_loss(journal: Journal, spend: bytes) -> LostRecords | None:
    calls, saved = CallLog(journal), _parsed(spend)
    if saved and saved.created == journal.fact("created"):
        if saved.latest > calls.latest():
            return _difference(saved, calls)
        if journal.was_damaged:
            return LostRecords(f"The journal lost its last records, as {_LOG} was damaged.")
    elif journal.was_damaged or (journal.fact("closed") is False and not journal.had_log):
        return LostRecords(
            f"The journal may have lost its last records, as {_LOG} was damaged or missing. What "
            "they spent is unknown, so the true spend may be above these figures and the caps."
        )
    return None


def restore_spend(journal: Journal) -> str | None:
    """Charge what lost records had spent. Returns what to tell the user, if any were lost."""
    if not (loss := find_loss(journal, read_spend(journal.path.parent))):
        return None
    sql = "INSERT INTO calls VALUES (?, ?, '', ?, ?, ?, ?, ?, 0, NULL, NULL)"
    with journal.together():
        if loss.latest:
            status = "answered" if loss.billed.tokens else "lost"
            spend = *loss.billed[:2], loss.cost
            journal.run(sql, loss.latest, NO_STEP, "lost records", status, *spend)
        if any(loss.held):
            journal.run(sql, None, NO_STEP, "lost records", "lost", *loss.held)
        journal.note(losses=[*(journal.fact("losses") or ()), loss.message])
    return loss.message


def _parsed(spend: bytes) -> _SavedSpend | None:
    checksum, _, text = spend[:_LINE_BYTES].strip().partition(b" ")
    return (
        loads(_SavedSpend, text.decode())
        if checksum == b"%08x" % zlib.crc32(text) and text
        else None
    )


def _difference(saved: _SavedSpend, calls: CallLog) -> LostRecords:
    def above(then: Spend, now: Spend) -> Spend:
        return Spend(*(max(0, round(each, 12)) for each in then.plus(now, -1)))

    def billed(totals: _SavedSpend | CallTotals) -> Spend:
        return Spend(totals.calls, totals.tokens or 0, totals.cost or 0)

    lost = above(billed(saved), billed(calls.totals()))
    held = above(saved.charged, calls.charged().plus(lost))._replace(calls=0)
    cost = f" and ${lost.cost:,.4f}" if lost.cost else ""
    return LostRecords(
        f"The journal lost its last records, as {_LOG} was damaged or missing. Their work is gone, "
        f"but their spend of {format_count(int(lost.calls), 'call')}{cost} is counted.",
        saved.latest,
        lost,
        held,
        saved.cost is not None,
    )
