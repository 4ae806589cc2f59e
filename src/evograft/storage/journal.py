"""The SQLite journal, which holds a run's facts, tasks, calls, steps, decisions and saved state."""

from __future__ import annotations

import json
import sqlite3
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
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
UNRECORDED = " (other settings not recorded)"  # ends the label of a model in format 1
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
_EMPTY_ARTIFACT = Artifact({})
# SQLite reports malformed JSON and a missing table as SQLITE_ERROR.
_DAMAGE_CODES = sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
_LOG_HEADER, _FRAME_HEADER = 32, 24


@dataclass(frozen=True)
class HistoryEntry:
    """A decision, with the time and the number of calls at which it was made."""

    decision: Decision
    time: float
    calls: int


class AskOrTell(NamedTuple):
    """One `ask` of the search, with the progress that it was given, or one `tell`.

    `in_flight` is None for a `tell`. `step` is None for an `ask` that returned no step.
    """

    step: int | None
    in_flight: int | None = None
    left: int | None = None
    reserve: int | None = None
    spent: float = 0.0


def step_key(step: Step) -> str:
    """Identify the work of a step that measures, apart from the search's own notes on it."""
    return dumps([step.artifact.id, step.tasks, step.note.get("variant", 0)])


class Journal:
    """A connection to a run's journal, shared by all threads.

    A write outside `transaction` commits before it returns. A fact is a JSON value stored under a
    name. `format` is 0 until `create` is called. `was_torn` says that the write-ahead log had lost
    its last record, and `was_damaged` that it had lost more.
    """

    def __init__(self, path: Path, *, write: bool) -> None:
        self.path = path
        self._lock = threading.RLock()
        log = path.with_name(f"{path.name}-wal")
        self.had_log = log.exists() and log.stat().st_size > 0
        self.was_torn = write and _is_torn(log)
        commits = _find_commits(log) if write else []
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
            self.execute("PRAGMA synchronous = OFF")  # only while a new file is switched to WAL
            self.execute(f"PRAGMA page_size = {PAGE_BYTES}")
            self.execute("PRAGMA journal_mode = WAL")
            self.execute("PRAGMA synchronous = NORMAL")  # survives a kill, and commits do not wait
            if 0 < self.format < FORMAT:
                self._migrate()

    def _connect_to_read(self) -> tuple[sqlite3.Connection, int]:
        try:
            return _connect(self.path, "ro")
        except sqlite3.OperationalError:
            # SQLite could not create the log's index, as in a read-only folder. A writer would have
            # created it, so there is no writer, and no lock is needed.
            if self.had_log:
                return _connect(self.path, "ro&vfs=unix-none", "PRAGMA locking_mode = EXCLUSIVE")
            return _connect(self.path, "ro&immutable=1")

    def checkpoint(self) -> int:
        """Copy the write-ahead log into the main file, and return the log's number of frames."""
        return int(self.query("PRAGMA wal_checkpoint(PASSIVE)")[0][1])

    def _migrate(self) -> None:
        """Upgrade an older format. A resume rewrites the search's state."""
        with self.transaction():
            if self.format == 1:  # its requests' digests and models' labels lack some settings
                used = (self.fact("models") or {}).items()
                self.set_facts(
                    models={key: [each + UNRECORDED for each in labels] for key, labels in used},
                    format_1_calls=self.query("SELECT ifnull(max(id), 0) FROM calls")[0][0],
                )
            self.set_facts(state_format=self.fact("state_format") or self.format)
            self.execute(f"PRAGMA user_version = {FORMAT}")
        self.format = FORMAT

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _explain_error(self, error: sqlite3.Error) -> EvograftError:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_OK) & 0xFF
        not_utf8 = code == sqlite3.SQLITE_OK and isinstance(error, sqlite3.OperationalError)
        if code == sqlite3.SQLITE_FULL:
            return RunStopped(f"The disk of {self.path} is full. Make room, and resume the run.")
        if code in _DAMAGE_CODES or not_utf8:
            return self._damage_error(one_line(str(error), 100))
        check = "can be written" if code == sqlite3.SQLITE_READONLY else "has room"
        return RunStopped(f"The journal {self.path} failed: {error}. Check that its disk {check}.")

    def _damage_error(self, how: str) -> InputError:
        return InputError(
            f"{self.path} is damaged: {how}. Restore it from a copy, or start a new run folder. "
            f"The accepted edits are also in the git repository {self.path.parent / 'ledger'}."
        )

    @contextmanager
    def parsing(self, what: str) -> Iterator[None]:
        """Report an error in interpreting the stored value `what` as damage to the journal."""
        try:
            yield
        except EvograftError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._damage_error(f"{what} cannot be read") from error

    def execute(self, sql: str, *values: Any) -> int:
        """Run a statement with its text values redacted, and return the inserted row's id."""
        clean = [redact(value) if type(value) is str else value for value in values]
        try:
            with self._lock:
                return self._db.execute(sql, clean).lastrowid or 0
        except sqlite3.Error as error:
            raise self._explain_error(error) from error

    def query(self, sql: str, *values: Any) -> list[Any]:
        try:
            with self._lock:
                return self._db.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise self._explain_error(error) from error

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit all the writes in the block together, or none of them."""
        try:
            with self._lock, self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.Error as error:
            raise self._explain_error(error) from error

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

    def task(self, number: int) -> dict[str, Any]:
        """Return the `prompt` and `gold` of a task. Tasks are numbered from 1."""
        with self.parsing(f"task {number}"):
            ((text,),) = self.query("SELECT task FROM tasks WHERE id = ?", number)
            return {**json.loads(text)}

    def begin_step(self, step: Step) -> int:
        artifact = step.artifact
        self.execute("INSERT OR IGNORE INTO artifacts VALUES (?, ?)", artifact.id, dumps(artifact))
        bare = dumps(replace(step, artifact=_EMPTY_ARTIFACT))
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

    def find_steps(self, operator: str, errors: Collection[str]) -> dict[str, int]:
        """Return, by `step_key`, the latest steps whose rollouts had one of the errors."""
        sql = """SELECT id FROM steps WHERE json_extract(step, '$.operator') = ?
            AND json_extract(outcome, '$.rollouts[0].error') IN (SELECT value FROM json_each(?))"""
        found = self.query(f"{sql} ORDER BY id", operator, dumps([*errors]))
        return {step_key(self.step(number)[0]): number for (number,) in found}

    def outcomes(self, operator: str, artifact: Artifact) -> list[StepOutcome]:
        """Return the outcomes of the steps that gave an artifact to this operator, in order."""
        sql = """SELECT outcome FROM steps WHERE json_extract(step, '$.operator') = ?
            AND artifact = ? AND outcome IS NOT NULL ORDER BY id"""
        return [loads(StepOutcome, row) for (row,) in self.query(sql, operator, artifact.id)]

    def add_turn(self, turn: AskOrTell) -> None:
        self.execute("INSERT INTO turns VALUES (NULL, ?, ?, ?, ?, ?)", *turn)

    def turns(self) -> list[AskOrTell]:
        """Return what the search has been asked and told since its state was last saved."""
        return [AskOrTell(*row[1:]) for row in self.query("SELECT * FROM turns ORDER BY id")]

    def save_state(self, state: str) -> None:
        self.set_facts(state=state)
        self.execute("DELETE FROM turns")

    def past_steps(self) -> list[PastStep]:
        """Return every step in the order in which it was told, followed by the open ones.

        Before the last save, only the order of decisions is recorded. A step with no decision is
        therefore put before the first later-asked step that has one.
        """
        decided: dict[int, list[Decision]] = {}
        for number, *row in self.query("SELECT step, id, decision FROM decisions ORDER BY id"):
            decided.setdefault(number, []).append(self._parse_decision(*row))
        late = [turn.step for turn in self.turns() if turn.in_flight is None and turn.step]
        late += self.open_steps()
        early = {number for (number,) in self.query("SELECT id FROM steps")}.difference(late)
        undecided, order = sorted(early - decided.keys(), reverse=True), []
        for number in filter(early.__contains__, decided):
            while undecided and undecided[-1] < number:
                order.append(undecided.pop())
            order.append(number)
        shared: dict[str, Artifact] = {}  # most steps have the artifact of an earlier one
        past_steps = []
        for number in (*order, *reversed(undecided), *late):
            step, outcome = self.step(number)
            step = replace(step, artifact=shared.setdefault(step.artifact.id, step.artifact))
            past_steps.append(PastStep(step, outcome, tuple(decided.get(number, ()))))
        return past_steps

    def history(self) -> list[HistoryEntry]:
        rows = self.query("SELECT time, calls, id, decision FROM decisions ORDER BY id")
        return [HistoryEntry(self._parse_decision(*row), time, calls) for time, calls, *row in rows]

    def _parse_decision(self, number: int, text: str) -> Decision:
        with self.parsing(f"decision {number}"):
            return loads(Decision, text)


def _connect(path: Path, mode: str, *pragmas: str) -> tuple[sqlite3.Connection, int]:
    """Return a connection, and the journal's format."""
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
    """Return whether the write-ahead log ends inside a record, which SQLite silently drops."""
    size = log.stat().st_size if log.exists() else 0
    return max(0, size - _LOG_HEADER) % (_FRAME_HEADER + PAGE_BYTES) != 0


def _find_commits(log: Path) -> list[int]:
    """Return the log's frames that end a transaction. SQLite drops all from a damaged one on."""
    size = _FRAME_HEADER + PAGE_BYTES
    with suppress(OSError), log.open("rb") as file:
        salt = file.read(_LOG_HEADER)[16:24]  # frames with another salt are from an older log
        frames = enumerate(iter(lambda: file.read(size), b""), 1)
        return [number for number, frame in frames if frame[8:16] == salt and any(frame[4:8])]
    return []
