"""Writes and reads notes, with their tags and their keyword index."""

from __future__ import annotations

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

from evograft.agents.memory import keywords
from evograft.agents.memory.database import Database
from evograft.core.errors import InputError
from evograft.core.notes import Note
from evograft.core.secrets import redact

MAX_NOTES = 1_000_000
MAX_CHARACTERS = 1_000_000
MAX_TAGS = 100


@dataclass(frozen=True)
class Kept(Note):
    """A note that a memory holds."""

    id: str = field(kw_only=True)


class Store:
    """Within the package, a note goes by the number of its row."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, notes: Iterable[Note]) -> list[str]:
        clean = [_clean_note(note) for note in notes]
        with self._database.writing() as db:
            ids = [_id_of(db, note) or _insert(db, note, _new_id(db, note)) for note in clean]
            (newest,) = db.execute("SELECT max(number) FROM notes").fetchone()
            # Counting reads a whole index, which only a memory near its limit need do.
            if (newest or 0) > MAX_NOTES < db.execute("SELECT count(*) FROM notes").fetchone()[0]:
                raise InputError(f"A memory holds up to {MAX_NOTES:,} notes. Delete some.")
            return ids

    def update(self, id: str, text: str) -> int:
        """Returns the number that the note had."""
        text = _clean_text(text)
        with self._database.writing() as db:
            sql = "SELECT number, coalesce(first_number, number), tags FROM notes WHERE id = ?"
            if not (row := db.execute(sql, [id]).fetchone()):
                raise InputError(f"There is no note {id!r}. Use an id that `add` or `search` gave.")
            note = Note(text, json.loads(row[2]))
            db.execute("DELETE FROM notes WHERE id = ? OR digest = ?", [id, _digest(note)])
            _insert(db, note, id, first_number=row[1])
            return int(row[0])

    def delete(self, id: str) -> int | None:
        """Returns the number that the note had."""
        with self._database.writing() as db:
            row = db.execute("SELECT number FROM notes WHERE id = ?", [id]).fetchone()
            db.execute("DELETE FROM notes WHERE id = ?", [id])
            return int(row[0]) if row else None

    def count(self) -> int:
        return int(self._database.rows("SELECT count(*) FROM notes")[0][0])

    def note(self, number: int) -> Kept | None:
        return next(iter(self._notes("number = ?", number)), None)

    def notes(self, tags: Mapping[str, str]) -> list[Kept]:
        return self._notes(*_having(tags, "number"))

    def _notes(self, condition: str, *values: object) -> list[Kept]:
        sql = f"SELECT id, text, tags FROM notes WHERE {condition}"
        rows = self._database.rows(f"{sql} ORDER BY coalesce(first_number, number)", *values)
        return [Kept(text, json.loads(tags), id=id) for id, text, tags in rows]

    def ids(self, tags: Mapping[str, str]) -> dict[int, str]:
        condition, *values = _having(tags, "number")
        return dict(self._database.rows(f"SELECT number, id FROM notes WHERE {condition}", *values))

    def bm25(self, query: str, tags: Mapping[str, str]) -> dict[int, float]:
        """The score of each note that shares a word with `query`. Higher is better."""
        condition, *values = _having(tags, "+rowid")  # without the +, FTS5 starts anew at each row
        sql = f"SELECT rowid, -bm25(keywords) FROM keywords WHERE keywords MATCH ? AND {condition}"
        return dict(self._database.rows(sql, keywords.expression(query), *values))


def cleaned(what: str, text: object) -> str:
    """Less secrets, and less the halves of characters that UTF-8 cannot hold."""
    if not isinstance(text, str):
        raise InputError(f"{what} must be a string, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{what} is past the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
    return redact(text).encode(errors="replace").decode()


def _clean_note(note: Note) -> Note:
    if not isinstance(note, Note):
        raise InputError(f"Expected a Note, not {type(note).__name__}. Give plain text to `add`.")
    return Note(_clean_text(note.text), _clean_tags(note.tags))


def _clean_text(text: str) -> str:
    if not (text := cleaned("A note", text)).strip():
        raise InputError("A note is blank. Give it some text.")
    return text


def _clean_tags(tags: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(tags, Mapping) or len(tags) > MAX_TAGS:
        raise InputError(f"Give up to {MAX_TAGS} tags, as in {{'user': 'u1'}}.")
    return {cleaned("A tag's name", n): cleaned(f"The tag {n!r}", v) for n, v in tags.items()}


def _having(tags: Mapping[str, str], column: str) -> tuple[str, *tuple[str, ...]]:
    """The SQL condition that a note has all of `tags`, followed by its values."""
    pairs = _clean_tags(tags).items()
    each = f"{column} IN (SELECT note FROM tags WHERE name = ? AND value = ?)"
    return " AND ".join([each] * len(pairs)) or "1", *chain.from_iterable(pairs)


def _digest(note: Note) -> str:
    return _hash(json.dumps([note.text, note.tags], sort_keys=True))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _id_of(db: sqlite3.Connection, note: Note) -> str | None:
    row = db.execute("SELECT id FROM notes WHERE digest = ?", [_digest(note)]).fetchone()
    return str(row[0]) if row else None


def _new_id(db: sqlite3.Connection, note: Note) -> str:
    id = _digest(note)
    while db.execute("SELECT 1 FROM notes WHERE id = ?", [id]).fetchone():
        id = _hash(id)  # a note that once had this text keeps its id
    return id


def _insert(db: sqlite3.Connection, note: Note, id: str, first_number: int | None = None) -> str:
    row = id, _digest(note), first_number, json.dumps(note.tags), note.text
    number = db.execute("INSERT INTO notes VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
    db.executemany("INSERT INTO tags VALUES (?, ?, ?)", [(number, *t) for t in note.tags.items()])
    terms = keywords.indexed(note.text)
    db.execute("INSERT INTO keywords (rowid, terms) VALUES (?, ?)", [number, terms])
    return id
