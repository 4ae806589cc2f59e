"""`Memory`, which searches notes by keyword and by embedding."""

from __future__ import annotations

import math
import operator
import os
import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from itertools import islice
from typing import Any, Literal, Self, TypeVar, get_args

from evograft.agents.memory.store import (
    MAX_NOTES,
    MemoryDatabase,
    NoteStore,
    StoredNote,
    clean_text,
)
from evograft.core.errors import InputError, check_number, missing_extra, unknown_name
from evograft.core.paths import user_path
from evograft.core.secrets import redact
from evograft.core.steps import Note
from evograft.core.text import one_line, truncate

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
        self._store = NoteStore(self._database)
        self._vectors = VectorIndex(self._database, chosen) if chosen else None

    def get_ready(self) -> None:
        """Load the embedding model now, and not at the first search."""
        if self._embedder:
            self._embedder.get_ready()

    def add(self, text: str, **tags: str) -> str:
        """Add a note, and return its id. The same text with the same tags is one note."""
        return self._store.add([Note(text, tags)])[0]

    def extend(self, notes: Iterable[Note]) -> None:
        """Add all of the notes or, if one is refused, none."""
        self._store.add(notes)

    def update(self, id: str, text: str) -> None:
        """Change a note's text, keeping its id, tags and place. A duplicate of it is deleted."""
        self._forget_vector(self._store.update(id, text))

    def delete(self, id: str) -> None:
        """Delete a note, if it exists."""
        self._forget_vector(self._store.delete(id))

    def _forget_vector(self, number: int | None) -> None:
        if self._vectors and number:
            self._vectors.forget(number)

    def notes(self, **tags: str) -> list[StoredNote]:
        """Return every note that has all these tags, oldest first."""
        return self._store.notes(tags)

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
        ids = self._store.ids(where)
        if not (ids and k and query.strip()):
            return []
        bm25 = {n: score for n, score in self._store.bm25(query, where).items() if n in ids}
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
            if (note := self._store.note(n))  # it may have been deleted meanwhile
        )
        return list(islice(found, k))

    def close(self) -> None:
        self._database.close()

    def __len__(self) -> int:
        return self._store.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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
            f"The cause: {one_line(redact(str(error)), 400)}"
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
