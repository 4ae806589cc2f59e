"""A memory's SQLite file: its format, and how threads and processes share it."""

from __future__ import annotations

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from evograft.agents.memory.keywords import TOKENIZER
from evograft.core.errors import EvograftError, InputError

FORMAT = 1
APPLICATION = int.from_bytes(b"egmm")
WAIT_SECONDS = 60
_OF_A_NOTE = "note INTEGER NOT NULL REFERENCES notes ON DELETE CASCADE"
SCHEMA = (
    # A number is never used twice, and an update takes a new one, so no cached vector goes stale.
    """CREATE TABLE notes (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE,
        digest TEXT NOT NULL UNIQUE, first_number INTEGER, tags TEXT NOT NULL,
        text TEXT NOT NULL)""",
    f"CREATE TABLE tags ({_OF_A_NOTE}, name TEXT, value TEXT, PRIMARY KEY (note, name))",
    "CREATE INDEX scopes ON tags (name, value, note)",
    f"CREATE TABLE vectors ({_OF_A_NOTE}, model TEXT, vector BLOB, PRIMARY KEY (note, model))",
    f'CREATE VIRTUAL TABLE keywords USING fts5 (terms, tokenize = "{TOKENIZER}")',
    """CREATE TRIGGER unindex AFTER DELETE ON notes
        BEGIN DELETE FROM keywords WHERE rowid = old.number; END""",
    f"PRAGMA application_id = {APPLICATION}",
    f"PRAGMA user_version = {FORMAT}",
)


class Database:
    """A file has a connection to read and another to write, so that no search delays a write."""

    def __init__(self, path: Path | None, *, write: bool) -> None:
        self._name = str(path or "in this process")
        self._writing = threading.Lock()
        self._reading = threading.Lock() if path else self._writing
        try:
            self._writer = self._reader = _connect(path, write)
            try:
                self._prepare(write)
                if path and write:
                    self._reader = _connect(path, write)
            except BaseException:
                self.close()
                raise
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"{path} cannot be opened as a memory: {error}. Name another file."
            ) from error

    def _prepare(self, write: bool) -> None:
        db = self._writer
        if write and _is_blank(db):
            with db:
                db.execute("BEGIN IMMEDIATE")
                for statement in SCHEMA if _is_blank(db) else ():  # another process may be first
                    db.execute(statement)
        sql = "SELECT * FROM pragma_application_id, pragma_user_version"
        application, version = db.execute(sql).fetchone()
        if application != APPLICATION:
            raise InputError(f"{self._name} is not a memory of evograft's. Name another file.")
        if version > FORMAT:
            raise InputError(
                f"The memory {self._name} has format {version}, and this evograft reads up to "
                f"{FORMAT}. Upgrade evograft."
            )
        if write:
            with suppress(sqlite3.OperationalError):  # whoever is in the way makes the same switch
                db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA foreign_keys = ON")

    def rows(self, sql: str, *values: Any) -> list[Any]:
        with self._reading, self._explained():
            return self._reader.execute(sql, values).fetchall()

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """What is written inside commits as one, or not at all."""
        with self._writing, self._explained(), self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            yield self._writer

    def close(self) -> None:
        with self._reading:
            self._reader.close()
        with self._writing:
            self._writer.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise EvograftError(
                f"The memory {self._name} failed: {str(error).rstrip('.')}. "
                "Check that it is open, and that its disk can be written and has room."
            ) from error


def _connect(path: Path | None, write: bool) -> sqlite3.Connection:
    if path is None:
        uri = ":memory:"
    elif write:
        if path.is_file() and path.stat().st_size == 1:  # SQLite would take it for empty
            raise sqlite3.DatabaseError("file is not a database")
        path.parent.mkdir(parents=True, exist_ok=True)
        uri = f"{path.resolve().as_uri()}?mode=rwc"
    else:
        # SQLite reads through a log beside the file, and cannot make one in a read-only folder.
        frozen = not os.access(path.parent, os.W_OK) and not os.path.exists(f"{path}-wal")
        uri = f"{path.resolve().as_uri()}?mode=ro&immutable={frozen:d}"
    return sqlite3.connect(
        uri, timeout=WAIT_SECONDS, uri=True, isolation_level=None, check_same_thread=False
    )


def _is_blank(db: sqlite3.Connection) -> bool:
    return db.execute("SELECT 1 FROM sqlite_master").fetchone() is None
