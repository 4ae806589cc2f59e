"""The SQLite journal: a run's calls, steps, decisions and saved state."""

from __future__ import annotations

import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from evograft.core.artifact import Artifact
from evograft.core.errors import EvograftError, InputError, RunStopped
from evograft.core.secrets import redact
from evograft.core.serialization import dumps, loads
from evograft.core.steps import Decision, PastStep, Step, StepOutcome
from evograft.core.text import one_line

FORMAT = 2
PAGE_BYTES = 4096
SCHEMA = (
    "CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE tasks (id INTEGER PRIMARY KEY, digest TEXT NOT NULL, task TEXT NOT NULL)",
    "CREATE TABLE artifacts (id TEXT PRIMARY KEY, texts TEXT NOT NULL)",
    """CREATE TABLE steps (
        id INTEGER PRIMARY KEY, artifact TEXT NOT NULL, step TEXT NOT NULL, outcome TEXT)""",
    "CREATE INDEX open_steps ON steps (id) WHERE outcome IS NULL",
    """CREATE TABLE turns (
        id INTEGER PRIMARY KEY, step INTEGER, in_flight INTEGER, steps_left INTEGER,
        reserve INTEGER, spent REAL NOT NULL)""",
    """CREATE TABLE calls (
        id INTEGER PRIMARY KEY, step INTEGER NOT NULL, request TEXT NOT NULL, name TEXT NOT NULL,
        status TEXT NOT NULL, calls INTEGER NOT NULL, tokens INTEGER, cost REAL,
        started REAL NOT NULL, ended REAL, reply TEXT)""",
    "CREATE INDEX calls_by_step ON calls (step)",
    """CREATE TABLE decisions (
        id INTEGER PRIMARY KEY, step INTEGER NOT NULL, time REAL NOT NULL, calls INTEGER NOT NULL,
        decision TEXT NOT NULL)""",
)
_NOTHING = Artifact({})
# Malformed JSON, and a missing table, are plain errors.
_DAMAGE = sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
_LOG_HEADER, _FRAME_HEADER = 32, 24


@dataclass(frozen=True)
class HistoryEntry:
    """A decision, with the time and the count of calls at which it was made."""

    decision: Decision
    time: float
    calls: int


class AskOrTell(NamedTuple):
    """An ask, with the progress that it was given; or, with `in_flight` None, a tell."""

    step: int | None
    in_flight: int | None = None
    left: int | None = None
    reserve: int | None = None
    spent: float = 0.0


class Journal:
    """One connection, shared by all threads. Every write commits before it returns."""

    def __init__(self, path: Path, *, write: bool) -> None:
        self.path = path
        self._lock = threading.RLock()
        log = path.with_name(f"{path.name}-wal")
        self.had_log = log.exists() and log.stat().st_size > 0
        self.was_torn = write and _is_torn(log)
        commits = _commits(log) if write else []
        try:
            self._db, self.format = _connect(path, "rwc") if write else self._connect_to_read()
        except sqlite3.Error as error:
            raise InputError(f"{path} cannot be opened as a run's journal: {error}.") from error
        if self.format > FORMAT:
            self._db.close()
            raise InputError(
                f"{path.parent} has format {self.format}, and this evograft reads up to {FORMAT}. "
                "Upgrade evograft."
            )
        valid = self.checkpoint() if commits else 0
        dropped = sum(0 <= valid < frame for frame in commits)  # a kill may cut the last one short
        self.was_torn, self.was_damaged = self.was_torn or dropped == 1, dropped > 1
        if write:
            self.execute("PRAGMA synchronous = OFF")  # only a new, empty file changes its mode
            self.execute(f"PRAGMA page_size = {PAGE_BYTES}")
            self.execute("PRAGMA journal_mode = WAL")
            self.execute(
                "PRAGMA synchronous = NORMAL"
            )  # safe against a kill, with no wait at a commit
            if 0 < self.format < FORMAT:
                self._migrate()

    def _connect_to_read(self) -> tuple[sqlite3.Connection, int]:
        try:
            return _connect(self.path, "ro")
        except sqlite3.OperationalError:
            # SQLite could not make its index of the log, as in a read-only folder. A writer would
            # have made one, so there is none, and no lock is needed.
            if self.had_log:
                return _connect(self.path, "ro&vfs=unix-none", "PRAGMA locking_mode = EXCLUSIVE")
            return _connect(self.path, "ro&immutable=1")

    def checkpoint(self) -> int:
        """Copy the log into the main file. Returns how many frames the log has."""
        return int(self.query("PRAGMA wal_checkpoint(PASSIVE)")[0][1])

    def _migrate(self) -> None:
        """The tables are the same. The search's state is not, until a resume has saved it anew."""
        with self.transaction():
            self.set_facts(state_format=self.fact("state_format") or self.format)
            self.execute(f"PRAGMA user_version = {FORMAT}")
        self.format = FORMAT

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _failure(self, error: sqlite3.Error) -> EvograftError:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_OK) & 0xFF
        not_utf8 = code == sqlite3.SQLITE_OK and isinstance(error, sqlite3.OperationalError)
        if code == sqlite3.SQLITE_FULL:
            return RunStopped(f"The disk of {self.path} is full. Make room, and resume the run.")
        if code in _DAMAGE or not_utf8:
            return self._damaged(one_line(str(error), 100))
        check = "can be written" if code == sqlite3.SQLITE_READONLY else "has room"
        return RunStopped(f"The journal {self.path} failed: {error}. Check that its disk {check}.")

    def _damaged(self, how: str) -> InputError:
        return InputError(
            f"{self.path} is damaged: {how}. Restore it from a copy, or start a new run folder. "
            f"The accepted edits are also in the git repository {self.path.parent / 'ledger'}."
        )

    @contextmanager
    def parsing(self, what: str) -> Iterator[None]:
        """Around code that interprets stored values, which fails in these ways if they are bad."""
        try:
            yield
        except EvograftError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._damaged(f"{what} cannot be read") from error

    def execute(self, sql: str, *values: Any) -> int:
        """Write, and return the id of the row that was inserted."""
        clean = [redact(value) if type(value) is str else value for value in values]
        try:
            with self._lock:
                return self._db.execute(sql, clean).lastrowid or 0
        except sqlite3.Error as error:
            raise self._failure(error) from error

    def query(self, sql: str, *values: Any) -> list[Any]:
        try:
            with self._lock:
                return self._db.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from error

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """What is written inside commits as one, or not at all."""
        try:
            with self._lock, self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.Error as error:
            raise self._failure(error) from error

    def create(self, tasks: Iterable[tuple[str, str]], **facts: Any) -> None:
        with self.transaction():
            for statement in (*SCHEMA, f"PRAGMA user_version = {FORMAT}"):
                self.execute(statement)
            rows = ((digest, redact(task)) for digest, task in tasks)
            self._db.executemany("INSERT INTO tasks (digest, task) VALUES (?, ?)", rows)
            self.set_facts(**facts)
        self.format = FORMAT

    def set_facts(self, **facts: Any) -> None:
        for name, value in facts.items():
            self.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, dumps(value))

    def fact(self, name: str) -> Any:
        found = self.query("SELECT value FROM facts WHERE name = ?", name)
        with self.parsing(f"the fact `{name}`"):
            return json.loads(found[0][0]) if found else None

    def task_digests(self) -> list[str]:
        return [digest for (digest,) in self.query("SELECT digest FROM tasks ORDER BY id")]

    def task(self, number: int) -> str:
        with self.parsing(f"task {number}"):
            ((text,),) = self.query("SELECT task FROM tasks WHERE id = ?", number)
            json.loads(text).keys()
            return str(text)

    def begin_step(self, step: Step) -> int:
        artifact = step.artifact
        self.execute("INSERT OR IGNORE INTO artifacts VALUES (?, ?)", artifact.id, dumps(artifact))
        bare = dumps(replace(step, artifact=_NOTHING))
        return self.execute("INSERT INTO steps (artifact, step) VALUES (?, ?)", artifact.id, bare)

    def end_step(
        self,
        number: int,
        outcome: StepOutcome,
        decisions: Sequence[Decision],
        time: float,
        calls: int,
    ) -> None:
        self.execute("UPDATE steps SET outcome = ? WHERE id = ?", dumps(outcome), number)
        self.add_turn(AskOrTell(number))
        for decision in decisions:
            sql = "INSERT INTO decisions (step, time, calls, decision) VALUES (?, ?, ?, ?)"
            self.execute(sql, number, time, calls, dumps(decision))

    def step(self, number: int) -> tuple[Step, StepOutcome | None]:
        sql = "SELECT step, texts, outcome FROM steps JOIN artifacts a ON a.id = artifact"
        with self.parsing(f"step {number}"):
            ((step, texts, outcome),) = self.query(f"{sql} WHERE steps.id = ?", number)
            whole = replace(loads(Step, step), artifact=loads(Artifact, texts))
            return whole, None if outcome is None else loads(StepOutcome, outcome)

    def open_steps(self) -> list[int]:
        return [n for (n,) in self.query("SELECT id FROM steps WHERE outcome IS NULL ORDER BY id")]

    def add_turn(self, turn: AskOrTell) -> None:
        self.execute("INSERT INTO turns VALUES (NULL, ?, ?, ?, ?, ?)", *turn)

    def turns(self) -> list[AskOrTell]:
        """What the search has been asked and told since its state was last saved."""
        return [AskOrTell(*row[1:]) for row in self.query("SELECT * FROM turns ORDER BY id")]

    def save_state(self, state: str) -> None:
        self.set_facts(state=state)
        self.execute("DELETE FROM turns")

    def past(self) -> list[PastStep]:
        """Every step in the order of telling, and then the open ones.

        Before the last save, only the order of decisions is recorded. A step that caused none is
        put before the first that did and that was asked for after it.
        """
        decided: dict[int, list[Decision]] = {}
        for number, *row in self.query("SELECT step, id, decision FROM decisions ORDER BY id"):
            decided.setdefault(number, []).append(self._decision(*row))
        late = [turn.step for turn in self.turns() if turn.in_flight is None and turn.step]
        late += self.open_steps()
        early = {number for (number,) in self.query("SELECT id FROM steps")}.difference(late)
        quiet, order = sorted(early - decided.keys(), reverse=True), []
        for number in filter(early.__contains__, decided):
            while quiet and quiet[-1] < number:
                order.append(quiet.pop())
            order.append(number)
        shared: dict[str, Artifact] = {}  # most steps have the artifact of an earlier one
        past = []
        for number in (*order, *reversed(quiet), *late):
            step, outcome = self.step(number)
            step = replace(step, artifact=shared.setdefault(step.artifact.id, step.artifact))
            past.append(PastStep(step, outcome, tuple(decided.get(number, ()))))
        return past

    def history(self) -> list[HistoryEntry]:
        rows = self.query("SELECT time, calls, id, decision FROM decisions ORDER BY id")
        return [HistoryEntry(self._decision(*row), time, calls) for time, calls, *row in rows]

    def _decision(self, number: int, text: str) -> Decision:
        with self.parsing(f"decision {number}"):
            return loads(Decision, text)


def _connect(path: Path, mode: str, *pragmas: str) -> tuple[sqlite3.Connection, int]:
    """A connection, and the journal's format."""
    uri = f"{path.resolve().as_uri()}?mode={mode}"
    db = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
    try:
        for pragma in pragmas:
            db.execute(pragma)
        return db, db.execute("PRAGMA user_version").fetchone()[0]
    except sqlite3.Error:
        db.close()
        raise


def _is_torn(log: Path) -> bool:
    """Whether SQLite's log ends inside a record. SQLite drops such a record without a word."""
    size = log.stat().st_size if log.exists() else 0
    return max(0, size - _LOG_HEADER) % (_FRAME_HEADER + PAGE_BYTES) != 0


def _commits(log: Path) -> list[int]:
    """The frames of the log that end a transaction. SQLite drops all from a damaged one onwards."""
    size = _FRAME_HEADER + PAGE_BYTES
    with suppress(OSError), log.open("rb") as file:
        salt = file.read(_LOG_HEADER)[16:24]  # frames with another are left from an older log
        frames = enumerate(iter(lambda: file.read(size), b""), 1)
        return [number for number, frame in frames if frame[8:16] == salt and any(frame[4:8])]
    return []
