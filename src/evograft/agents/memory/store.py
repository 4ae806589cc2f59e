"""Stores notes in SQLite, with their tags and a keyword index."""

from __future__ import annotations

import hashlib
import json
import os
import re
import sqlite3
import threading
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from evograft.core.errors import EvograftError, InputError
from evograft.core.secrets import redact
from evograft.core.steps import Note

TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
MAX_TERMS = 512
# Thai and Lao, Burmese, Khmer, kana, Han, and Hangul, whose particles join their words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD_OR_RUN = re.compile(rf"([{_UNSPACED}]+)|([^\W{_UNSPACED}][^\s{_UNSPACED}]*)")
_STOP_WORD_LIST = """
    a about after again all also am an and any are as at be because been before being both but by
    can could d did didn do does doesn doing don each for from had has have having he her here hers
    him his how i if in into is isn it its just ll m me more most my no nor not of on once only or
    other our ours own re s same she should so some such t than that the their theirs them then
    there these they this those through to too until ve very was wasn we were what when where which
    while who whom whose why will with would you your yours
"""
_STOP_WORDS = frozenset(_STOP_WORD_LIST.split())

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"egmm")
LOCK_TIMEOUT = 60
_NOTE_COLUMN = "note INTEGER NOT NULL REFERENCES notes ON DELETE CASCADE"
SCHEMA = (
    # A number is never reused, and an update takes a new one, so no cached vector goes stale.
    """CREATE TABLE notes (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE,
        digest TEXT NOT NULL UNIQUE, first_number INTEGER, tags TEXT NOT NULL,
        text TEXT NOT NULL)""",
    f"CREATE TABLE tags ({_NOTE_COLUMN}, name TEXT, value TEXT, PRIMARY KEY (note, name))",
    "CREATE INDEX scopes ON tags (name, value, note)",
    f"CREATE TABLE vectors ({_NOTE_COLUMN}, model TEXT, vector BLOB, PRIMARY KEY (note, model))",
    f'CREATE VIRTUAL TABLE keywords USING fts5 (terms, tokenize = "{TOKENIZER}")',
    """CREATE TRIGGER unindex AFTER DELETE ON notes
        BEGIN DELETE FROM keywords WHERE rowid = old.number; END""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)

MAX_NOTES = 1_000_000
MAX_CHARACTERS = 1_000_000
MAX_TAGS = 100


@dataclass(frozen=True)
class StoredNote(Note):
    """A note with the id that a memory gave it."""

    id: str = field(kw_only=True)


class NoteStore:
    """Writes and reads notes. Users know a note by its id, and this package by its row number."""

    def __init__(self, database: MemoryDatabase) -> None:
        self._database = database

    def add(self, notes: Iterable[Note]) -> list[str]:
        clean = [_clean_note(note) for note in notes]
        with self._database.writing() as db:
            ids = [_find_id(db, note) or _insert(db, note, _new_id(db, note)) for note in clean]
            (newest,) = db.execute("SELECT max(number) FROM notes").fetchone()
            # Counting reads a whole index, so it is done only near the limit.
            if (newest or 0) > MAX_NOTES < db.execute("SELECT count(*) FROM notes").fetchone()[0]:
                raise InputError(f"A memory holds up to {MAX_NOTES:,} notes. Delete some.")
            return ids

    def update(self, id: str, text: str) -> int:
        """Replace a note's text, and return the row number that it had."""
        text = _clean_note_text(text)
        with self._database.writing() as db:
            sql = "SELECT number, coalesce(first_number, number), tags FROM notes WHERE id = ?"
            if not (row := db.execute(sql, [id]).fetchone()):
                raise InputError(f"There is no note {id!r}. Use an id that `add` or `search` gave.")
            note = Note(text, json.loads(row[2]))
            db.execute("DELETE FROM notes WHERE id = ? OR digest = ?", [id, _digest(note)])
            _insert(db, note, id, first_number=row[1])
            return int(row[0])

    def delete(self, id: str) -> int | None:
        """Delete a note, and return its row number, or None if there was no such note."""
        with self._database.writing() as db:
            row = db.execute("SELECT number FROM notes WHERE id = ?", [id]).fetchone()
            db.execute("DELETE FROM notes WHERE id = ?", [id])
            return int(row[0]) if row else None

    def count(self) -> int:
        return int(self._database.rows("SELECT count(*) FROM notes")[0][0])

    def note(self, number: int) -> StoredNote | None:
        return next(iter(self._select("number = ?", number)), None)

    def notes(self, tags: Mapping[str, str]) -> list[StoredNote]:
        return self._select(*_tag_condition(tags, "number"))

    def _select(self, condition: str, *values: object) -> list[StoredNote]:
        sql = f"SELECT id, text, tags FROM notes WHERE {condition}"
        rows = self._database.rows(f"{sql} ORDER BY coalesce(first_number, number)", *values)
        return [StoredNote(text, json.loads(tags), id=id) for id, text, tags in rows]

    def ids(self, tags: Mapping[str, str]) -> dict[int, str]:
        condition, *values = _tag_condition(tags, "number")
        return dict(self._database.rows(f"SELECT number, id FROM notes WHERE {condition}", *values))

    def bm25(self, query: str, tags: Mapping[str, str]) -> dict[int, float]:
        """Return the score of each note that shares a word with `query`. Higher is better."""
        # Without the +, FTS5 starts its search again at each row.
        condition, *values = _tag_condition(tags, "+rowid")
        sql = f"SELECT rowid, -bm25(keywords) FROM keywords WHERE keywords MATCH ? AND {condition}"
        return dict(self._database.rows(sql, match_expression(query), *values))


def clean_text(what: str, text: object) -> str:
    """Check a text, redact its secrets, and replace the lone surrogates that UTF-8 cannot hold."""
    if not isinstance(text, str):
        raise InputError(f"{what} must be a string, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{what} is past the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
    return redact(text).encode(errors="replace").decode()


def _clean_note(note: Note) -> Note:
    if not isinstance(note, Note):
        raise InputError(f"Expected a Note, not {type(note).__name__}. Give plain text to `add`.")
    return Note(_clean_note_text(note.text), _clean_tags(note.tags))


def _clean_note_text(text: str) -> str:
    if not (text := clean_text("A note", text)).strip():
        raise InputError("A note is blank. Give it some text.")
    return text


def _clean_tags(tags: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(tags, Mapping) or len(tags) > MAX_TAGS:
        raise InputError(f"Give up to {MAX_TAGS} tags, as in {{'user': 'u1'}}.")
    return {clean_text("A tag's name", n): clean_text(f"The tag {n!r}", v) for n, v in tags.items()}


def _tag_condition(tags: Mapping[str, str], column: str) -> tuple[str, *tuple[str, ...]]:
    """Return the SQL condition that a note has all of `tags`, followed by its values."""
    pairs = _clean_tags(tags).items()
    each = f"{column} IN (SELECT note FROM tags WHERE name = ? AND value = ?)"
    return " AND ".join([each] * len(pairs)) or "1", *chain.from_iterable(pairs)


def _digest(note: Note) -> str:
    return _hash(json.dumps([note.text, note.tags], sort_keys=True))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _find_id(db: sqlite3.Connection, note: Note) -> str | None:
    row = db.execute("SELECT id FROM notes WHERE digest = ?", [_digest(note)]).fetchone()
    return str(row[0]) if row else None


def _new_id(db: sqlite3.Connection, note: Note) -> str:
    id = _digest(note)
    while db.execute("SELECT 1 FROM notes WHERE id = ?", [id]).fetchone():
        id = _hash(id)  # the id is taken by a note that once had this text
    return id


def _insert(db: sqlite3.Connection, note: Note, id: str, first_number: int | None = None) -> str:
    row = id, _digest(note), first_number, json.dumps(note.tags), note.text
    number = db.execute("INSERT INTO notes VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
    db.executemany("INSERT INTO tags VALUES (?, ?, ?)", [(number, *t) for t in note.tags.items()])
    terms = index_terms(note.text)
    db.execute("INSERT INTO keywords (rowid, terms) VALUES (?, ?)", [number, terms])
    return id


class MemoryDatabase:
    """Opens a memory's SQLite file, which threads and processes may share.

    Reads and writes use separate connections, so that a search never delays a write.
    """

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
        if application != APPLICATION_ID:
            raise InputError(f"{self._name} is not a memory of evograft's. Name another file.")
        if version > FORMAT:
            raise InputError(
                f"The memory {self._name} has format {version}, and this evograft reads up to "
                f"{FORMAT}. Upgrade evograft."
            )
        if write:
            with suppress(sqlite3.OperationalError):  # the lock's holder makes the same switch
                db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA foreign_keys = ON")

    def rows(self, sql: str, *values: Any) -> list[Any]:
        with self._reading, self._explaining_errors():
            return self._reader.execute(sql, values).fetchall()

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction, which commits all of its writes or none."""
        with self._writing, self._explaining_errors(), self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            yield self._writer

    def close(self) -> None:
        with self._reading:
            self._reader.close()
        with self._writing:
            self._writer.close()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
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
        if path.is_file() and path.stat().st_size == 1:  # SQLite would treat it as empty
            raise sqlite3.DatabaseError("file is not a database")
        path.parent.mkdir(parents=True, exist_ok=True)
        uri = f"{path.resolve().as_uri()}?mode=rwc"
    else:
        # SQLite reads through a log beside the file, and cannot make one in a read-only folder.
        read_only = not os.access(path.parent, os.W_OK) and not os.path.exists(f"{path}-wal")
        uri = f"{path.resolve().as_uri()}?mode=ro&immutable={read_only:d}"
    return sqlite3.connect(
        uri, timeout=LOCK_TIMEOUT, uri=True, isolation_level=None, check_same_thread=False
    )


def _is_blank(db: sqlite3.Connection) -> bool:
    return db.execute("SELECT 1 FROM sqlite_master").fetchone() is None


def index_terms(text: str) -> str:
    """Prepare a text for FTS5. In scripts without spaces, each character is also a term."""
    return " ".join([*_split_terms(text), *re.findall(f"[{_UNSPACED}]", text)])


def match_expression(query: str) -> str:
    """Build an FTS5 query for any word but the stop words or, if none is left, for the phrase."""
    terms = list(_split_terms(query))
    keywords = [term for term in dict.fromkeys(terms) if term not in _STOP_WORDS]
    if len(keywords) > MAX_TERMS:  # keep both ends, where a traceback or a log says most
        del keywords[MAX_TERMS // 2 : -MAX_TERMS // 2]
    return " OR ".join(f'"{term}"' for term in keywords or [" ".join(terms[:MAX_TERMS])])


def _split_terms(text: str) -> Iterator[str]:
    """Yield the words or, in scripts that have no spaces, overlapping pairs of characters."""
    plain = re.sub(r"[^\w\s]|_", _space_unless_mark, unicodedata.normalize("NFKC", text).casefold())
    for run, word in _WORD_OR_RUN.findall(plain):
        yield from map("".join, pairwise(run)) if len(run) > 1 else [run or word]


def _space_unless_mark(match: re.Match[str]) -> str:
    """Keep combining marks, such as Hindi's vowel signs, which Python's `\\w` does not match."""
    return match[0] if unicodedata.category(match[0]).startswith("M") else " "
