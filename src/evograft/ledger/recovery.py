"""Notices when the journal has lost its latest records, and puts their spend back.

SQLite keeps those in its write-ahead log, and drops them without a word if the log is damaged or
missing. So the totals are also kept in a small file. It is overwritten in place, which takes no
new space, and so it can also say why a run stopped when the disk is full.
"""

from __future__ import annotations

import os
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from evograft.core.errors import RunStopped
from evograft.core.records import dumps, loads
from evograft.core.secrets import redact
from evograft.core.text import counted
from evograft.ledger.calls import NO_STEP, Calls, Spend, Totals
from evograft.ledger.journal import Journal

SPEND = "spend"
_LINE_BYTES, _FAULT_BYTES = 256, 3_840
_LOG = "its write-ahead log, journal.sqlite-wal,"


@dataclass(frozen=True)
class _Saved:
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
        calls = Calls(journal)
        try:
            self._path.touch()
            self._file = self._path.open("r+b", buffering=0)
        except OSError as error:
            raise self._failure(error) from error
        self.write(calls.latest(), calls.totals(), calls.charged())
        self.write_fault("")

    def write(self, latest: int, totals: Totals, charged: Spend) -> None:
        text = dumps(
            _Saved(self._created, latest, totals.calls, totals.tokens, totals.cost, charged)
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
class Loss:
    """What the journal lacks. `billed` was answered, and `held` is charged beyond that."""

    message: str
    latest: int = 0
    billed: Spend = Spend()  # noqa: RUF009 (a named tuple is immutable)
    held: Spend = Spend()  # noqa: RUF009
    priced: bool = True

    @property
    def cost(self) -> float | None:
        return self.billed.cost if self.priced else None

    def added_to(self, totals: Totals) -> Totals:
        totals = replace(totals, calls=totals.calls + int(self.billed.calls), rows={**totals.rows})
        if self.billed.tokens:
            totals.add("answered", 1, int(self.billed.tokens), self.cost)
        return totals


def read_spend(run_dir: Path) -> bytes:
    """Read it before the journal, which is then at least as far on unless it has lost records."""
    with suppress(OSError), (run_dir / SPEND).open("rb") as file:
        return file.read(_LINE_BYTES + _FAULT_BYTES)
    return b""


def fault_in(spend: bytes) -> str | None:
    return spend[_LINE_BYTES:].decode(errors="replace").strip() or None


def find_loss(journal: Journal, spend: bytes) -> Loss | None:
    calls, saved = Calls(journal), _parsed(spend)
    if saved and saved.created == journal.fact("created"):
        if saved.latest > calls.latest():
            return _difference(saved, calls)
        if journal.was_damaged:
            return Loss(f"The journal lost its last records, as {_LOG} was damaged.")
    elif journal.was_damaged or (journal.fact("closed") is False and not journal.had_log):
        return Loss(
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


def _parsed(spend: bytes) -> _Saved | None:
    checksum, _, text = spend[:_LINE_BYTES].strip().partition(b" ")
    return loads(_Saved, text.decode()) if checksum == b"%08x" % zlib.crc32(text) and text else None


def _difference(saved: _Saved, calls: Calls) -> Loss:
    def above(then: Spend, now: Spend) -> Spend:
        return Spend(*(max(0, round(each, 12)) for each in then.plus(now, -1)))

    def billed(totals: _Saved | Totals) -> Spend:
        return Spend(totals.calls, totals.tokens or 0, totals.cost or 0)

    lost = above(billed(saved), billed(calls.totals()))
    held = above(saved.charged, calls.charged().plus(lost))._replace(calls=0)
    cost = f" and ${lost.cost:,.4f}" if lost.cost else ""
    return Loss(
        f"The journal lost its last records, as {_LOG} was damaged or missing. Their work is gone, "
        f"but their spend of {counted(int(lost.calls), 'call')}{cost} is counted.",
        saved.latest,
        lost,
        held,
        saved.cost is not None,
    )
