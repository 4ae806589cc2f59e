"""`Memory`, which keeps notes in SQLite, and searches them by keyword and by embedding."""

from __future__ import annotations

import hashlib
import json
import math
import operator
import os
import re
import sqlite3
import struct
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import find_spec
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args

from evograft.core.errors import (
    EvograftError,
    InputError,
    check_number,
    missing_extra,
    unknown_name,
)
from evograft.core.paths import user_path
from evograft.core.secrets import quote_error, redact
from evograft.core.steps import Note
from evograft.core.text import replace_surrogates, truncate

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

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
Embed = Callable[[list[str]], Iterable[Iterable[float]]]
EmbedderChoice = str | os.PathLike[str] | Embed | None
_model_lock = threading.Lock()  # memories share a model, whose tokenizer is not thread-safe

T = TypeVar("T")
EMBED_BATCH = 128
MULTIPLY_BATCH = 1024  # vectors that are multiplied at once
SAME_VECTOR_COSINE = 0.999  # allows for rounding, but not for another model

SearchBy = Literal["both", "meaning", "keywords"]
FUSION_OFFSET = 60


@dataclass(frozen=True)
class StoredNote(Note):
    """A note with the id that a memory gave it."""

    id: str = field(kw_only=True)


@dataclass(frozen=True)
class Found:
    """A note that a search found.

    `score` is what the search ranked by. `similarity` is the cosine with the query, or None without
    an embedder. `bm25` is 0 for a note that shares no word with the query.
    """

    id: str
    text: str
    tags: Mapping[str, str]
    score: float
    similarity: float | None
    bm25: float


class Memory:
    """Stores notes, and searches them by keyword and by meaning.

    Args:
        path: An SQLite file, or None to keep the notes in this process alone.
        embedder: "auto" for a small model if the `memory` extra is installed, None for keywords
            alone, a model's name or folder, or a function from a list of texts to their vectors.

    Example:
        memory = Memory("notes.sqlite")
        memory.add("Refunds take five days.", topic="billing")
        memory.search("When do I get my money back?", k=1)
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, embedder: EmbedderChoice = "auto"
    ) -> None:
        self._embedder = chosen = choose_embedder(embedder)
        self.embedder = chosen.name if chosen else None
        self._database = MemoryDatabase(None if path is None else user_path(path), write=True)
        self._vectors = VectorIndex(self._database, chosen) if chosen else None

    def get_ready(self) -> None:
        """Load the embedding model now, and not at the first search."""
        if self._embedder:
            self._embedder.get_ready()

    def add(self, text: str, **tags: str) -> str:
        """Add a note, and return its id. The same text with the same tags is one note."""
        return self._add([Note(text, tags)])[0]

    def extend(self, notes: Iterable[Note]) -> None:
        """Add all of the notes or, if one is refused, none."""
        self._add(notes)

    def update(self, id: str, text: str) -> None:
        """Change a note's text, keeping its id, tags and place. A duplicate of it is deleted."""
        text = _clean_note_text(text)
        with self._database.writing() as db:
            sql = "SELECT number, coalesce(first_number, number), tags FROM notes WHERE id = ?"
            if not (row := db.execute(sql, [id]).fetchone()):
                raise InputError(f"There is no note {id!r}. Use an id that `add` or `search` gave.")
            note = Note(text, json.loads(row[2]))
            db.execute("DELETE FROM notes WHERE id = ? OR digest = ?", [id, _digest(note)])
            _insert(db, note, id, first_number=row[1])
        if self._vectors:
            self._vectors.forget(row[0])

    def delete(self, id: str) -> None:
        """Delete a note, if it exists."""
        with self._database.writing() as db:
            row = db.execute("SELECT number FROM notes WHERE id = ?", [id]).fetchone()
            db.execute("DELETE FROM notes WHERE id = ?", [id])
        if self._vectors and row:
            self._vectors.forget(row[0])

    def notes(self, **tags: str) -> list[StoredNote]:
        """Return every note that has all these tags, oldest first."""
        return self._database.notes(*_tag_condition(tags, "number"))

    def search(
        self,
        query: str,
        k: int = 5,
        *,
        where: Mapping[str, str] | None = None,
        by: SearchBy = "both",
        min_similarity: float | None = None,
    ) -> list[Found]:
        """Return the `k` notes that best match `query`, best first.

        Without an embedder, the search is by keywords, and `by` and `min_similarity` are ignored.

        Args:
            query: The text to match.
            k: The most notes to return.
            where: Tags that a note must all have.
            by: "keywords" for BM25, "meaning" for cosine similarity, or "both" to fuse the two.
            min_similarity: The lowest cosine, from -1 to 1, that a note may have.
        """
        check_number("k", k, 0, MAX_NOTES, whole=True)
        floor = -1 if min_similarity is None else min_similarity
        check_number("min_similarity", floor, -1, 1)
        if by not in get_args(SearchBy):
            raise unknown_name("search by", by, get_args(SearchBy))
        query, where = clean_text("A query", query), {} if where is None else where
        condition, *values = _tag_condition(where, "number")
        ids = dict(self._database.rows(f"SELECT number, id FROM notes WHERE {condition}", *values))
        if not (ids and k and query.strip()):
            return []
        bm25 = {n: score for n, score in self._bm25(query, where).items() if n in ids}
        scores, cosines = bm25, {}
        if self._vectors:
            cosines = self._vectors.similarities(query, list(bm25 if by == "keywords" else ids))
            cosines = {n: cosine for n, cosine in cosines.items() if cosine >= floor}
            bm25 = {n: score for n, score in bm25.items() if n in cosines}
            if by == "both":
                scores = _fuse_rankings(_rank(bm25, cosines, ids), _rank(cosines, bm25, ids))
            else:
                scores = cosines if by == "meaning" else bm25
        found = (
            Found(note.id, note.text, note.tags, scores[n], cosines.get(n), bm25.get(n, 0.0))
            for n in _rank(scores, cosines, ids)
            for note in self._database.notes("number = ?", n)  # none, if it was deleted meanwhile
        )
        return list(islice(found, k))

    def close(self) -> None:
        self._database.close()

    def __len__(self) -> int:
        return int(self._database.rows("SELECT count(*) FROM notes")[0][0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add(self, notes: Iterable[Note]) -> list[str]:
        clean = [_clean_note(note) for note in notes]
        with self._database.writing() as db:
            ids = [_find_id(db, note) or _insert(db, note, _new_id(db, note)) for note in clean]
            (newest,) = db.execute("SELECT max(number) FROM notes").fetchone()
            # Counting reads a whole index, so it is done only near the limit.
            if (newest or 0) > MAX_NOTES < db.execute("SELECT count(*) FROM notes").fetchone()[0]:
                raise InputError(f"A memory holds up to {MAX_NOTES:,} notes. Delete some.")
            return ids

    def _bm25(self, query: str, tags: Mapping[str, str]) -> dict[int, float]:
        """Return the score of each note that shares a word with `query`. Higher is better."""
        # Without the +, FTS5 starts its search again at each row.
        condition, *values = _tag_condition(tags, "+rowid")
        sql = f"SELECT rowid, -bm25(keywords) FROM keywords WHERE keywords MATCH ? AND {condition}"
        return dict(self._database.rows(sql, _match_expression(query), *values))


def _rank(scores: dict[int, float], then: dict[int, float], ids: dict[int, str]) -> list[int]:
    """Sort by `scores`, `then` and id, so that the order of adding notes does not matter."""
    return sorted(scores, key=lambda n: (-scores[n], -then.get(n, 0), ids[n]))


def _fuse_rankings(*rankings: list[int]) -> dict[int, float]:
    """Score notes by reciprocal rank fusion, with equal weights."""
    scores: dict[int, float] = defaultdict(float)
    for ranking in rankings:
        for rank, number in enumerate(ranking, 1):
            scores[number] += 1 / (FUSION_OFFSET + rank)
    return scores


# Storage


def clean_text(what: str, text: object) -> str:
    """Check a text, redact its secrets, and replace the lone surrogates that UTF-8 cannot hold."""
    if not isinstance(text, str):
        raise InputError(f"{what} must be a string, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{what} is past the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
    return replace_surrogates(redact(text))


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
    terms = _index_terms(note.text)
    db.execute("INSERT INTO keywords (rowid, terms) VALUES (?, ?)", [number, terms])
    return id


class MemoryDatabase:
    """Opens a memory's SQLite file, which threads and processes may share.

    Reads and writes use separate connections, so that a search never delays a write. Users know a
    note by its id, and this module by its row number.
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

    def notes(self, condition: str = "1", *values: object) -> list[StoredNote]:
        """Return the notes that meet an SQL condition, oldest first."""
        sql = f"SELECT id, text, tags FROM notes WHERE {condition}"
        rows = self.rows(f"{sql} ORDER BY coalesce(first_number, number)", *values)
        return [StoredNote(text, json.loads(tags), id=id) for id, text, tags in rows]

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


# Keywords


def _index_terms(text: str) -> str:
    """Prepare a text for FTS5. In scripts without spaces, each character is also a term."""
    return " ".join([*_split_terms(text), *re.findall(f"[{_UNSPACED}]", text)])


def _match_expression(query: str) -> str:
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


# Embeddings


@dataclass(frozen=True)
class Embedder:
    """A function from texts to vectors. Its vectors are saved under `name`."""

    name: str
    embed: Embed
    get_ready: Callable[[], object] = lambda: None


def choose_embedder(choice: EmbedderChoice) -> Embedder | None:
    """Resolve the `embedder` argument of `Memory`. None means a search by keywords alone."""
    if callable(choice):
        return Embedder(getattr(choice, "__name__", type(choice).__name__), choice)
    if choice is None or choice == "none":
        return None
    if not isinstance(choice, str | os.PathLike) or not choice:
        raise InputError(
            f'embedder must be "auto", None, a model\'s name or folder, or a function, '
            f"not {choice!r}."
        )
    if not find_spec("sentence_transformers"):
        if choice == "auto":
            return None
        raise missing_extra(f"The embedding model {choice}", "memory")
    name = DEFAULT_MODEL if choice == "auto" else os.path.expanduser(choice)  # noqa: PTH111
    return Embedder(name, partial(_embed, name), partial(_embed, name, ["ready"]))


def _embed(name: str, texts: list[str]) -> Any:
    with _model_lock:
        model = _load_model(name)
        fitted = [_fit_to_window(model, text) for text in texts]
        return model.encode(fitted, show_progress_bar=False).tolist()


def _fit_to_window(model: Any, text: str) -> str:
    """Keep both ends of a text that is too long, so that a traceback keeps its last line."""
    window = model.max_seq_length
    if not window or len(text) <= window:
        return text
    tokens = model.tokenizer.tokenize(truncate(text, 20 * window), verbose=False)
    half = window // 2 - 2  # the model adds tokens of its own
    if len(tokens) <= 2 * half:
        return text
    return str(model.tokenizer.convert_tokens_to_string(tokens[:half] + tokens[-half:]))


@cache
def _load_model(name: str) -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        from sentence_transformers import SentenceTransformer

        from evograft.models.open_weights import silence_transformers

        load = partial(SentenceTransformer, name, device="cpu", trust_remote_code=False)
        with silence_transformers():
            with suppress(Exception):  # what is already on disk needs no look-up on the Hub
                return load(local_files_only=True)
            return load()
    except Exception as error:  # the loaders share no error class
        raise InputError(
            f"Could not load the embedding model {name!r}. Check its name and the network, or "
            "search by keywords alone with `--embedder none` (in Python, `embedder=None`). "
            f"The cause: {quote_error(error, 400)}"
        ) from error


class VectorIndex:
    """Embeds each note when a search first needs it, saves the vector, and caches it.

    A vector has length 1, and is stored as little-endian 32-bit floats.
    """

    def __init__(self, database: MemoryDatabase, embedder: Embedder) -> None:
        self._database = database
        self._embedder = embedder
        self._lock = threading.Lock()  # two searches at once must not embed the same notes
        self._cache: dict[int, bytes] = {}
        self._size = 0
        self._checked = False

    def similarities(self, query: str, numbers: Sequence[int]) -> dict[int, float]:
        """Return the cosine of `query` with each of these notes that still exists."""
        if not numbers:
            return {}
        with self._lock:
            if not self._checked:
                self._drop_if_stale()
                self._checked = True
            for batch in _batches([n for n in numbers if n not in self._cache], EMBED_BATCH):
                self._fetch(batch)
            (wanted,) = self._embed([query])
        vectors = {n: vector for n in numbers if (vector := self._cache.get(n))}
        return dict(zip(vectors, _cosines(wanted, list(vectors.values())), strict=True))

    def forget(self, number: int) -> None:
        self._cache.pop(number, None)

    def _drop_if_stale(self) -> None:
        """Delete the saved vectors if the embedder has been edited or trained under its name."""
        name = self._embedder.name
        sql = "SELECT text, vector FROM vectors JOIN notes ON number = note WHERE model = ? LIMIT 3"
        if rows := self._database.rows(sql, name):
            texts, saved = zip(*rows, strict=True)
            if not all(map(_same_vector, saved, self._embed(list(texts)))):
                with self._database.writing() as db:
                    db.execute("DELETE FROM vectors WHERE model = ?", [name])

    def _fetch(self, numbers: Sequence[int]) -> None:
        name = self._embedder.name
        rows = self._database.rows(
            "SELECT number, text, vector FROM notes LEFT JOIN vectors ON note = number "
            f"AND model = ? WHERE number IN ({', '.join('?' * len(numbers))})",
            name,
            *numbers,
        )
        self._cache.update({number: vector for number, _, vector in rows if vector})
        if texts := {number: text for number, text, vector in rows if not vector}:
            made = dict(zip(texts, self._embed(list(texts.values())), strict=True))
            with self._database.writing() as db:
                db.executemany(
                    "REPLACE INTO vectors SELECT number, ?, ? FROM notes WHERE number = ?",
                    [(name, vector, number) for number, vector in made.items()],
                )
            self._cache.update(made)

    def _embed(self, texts: list[str]) -> list[bytes]:
        given = self._embedder.embed(texts)
        try:
            vectors = [_pack_vector(vector) for vector in given]
        except (TypeError, ValueError):
            vectors = []
        self._size = self._size or len(vectors and vectors[0])
        if not self._size or [len(vector) for vector in vectors] != [self._size] * len(texts):
            raise InputError(
                f"The embedder {self._embedder.name} must return one list of finite numbers for "
                "each text that it is given, and all of one length."
            )
        return vectors


def _pack_vector(vector: Iterable[float]) -> bytes:
    values = [float(value) for value in vector]
    if not math.isfinite(length := math.hypot(*values) or 1):
        raise ValueError
    return struct.pack(f"<{len(values)}f", *(value / length for value in values))


def _same_vector(one: bytes, other: bytes) -> bool:
    return one == other or (
        len(one) == len(other) and next(_cosines(one, [other])) > SAME_VECTOR_COSINE
    )


def _cosines(wanted: bytes, vectors: Sequence[bytes]) -> Iterator[float]:
    if find_spec("numpy"):
        import numpy as np

        query = np.frombuffer(wanted, "<f4")
        for block in _batches(vectors, MULTIPLY_BATCH):
            matrix = np.frombuffer(b"".join(block), "<f4").reshape(len(block), -1)
            # Unlike `@`, einsum rounds every row alike, so equal vectors tie.
            yield from np.einsum("ij,j->i", matrix, query).clip(-1, 1).tolist()
    else:  # a user's own embedder works without the `memory` extra, and so without numpy
        unpack = struct.Struct(f"<{len(wanted) // 4}f").unpack
        values = unpack(wanted)
        for vector in vectors:
            yield max(-1.0, min(1.0, sum(map(operator.mul, values, unpack(vector)))))


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
