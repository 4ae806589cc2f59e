"""The notes' vectors: each made when a search first needs it, saved, and read from disk once."""

from __future__ import annotations

import math
import operator
import struct
import threading
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from typing import TypeVar

from evograft.agents.memory.database import Database
from evograft.agents.memory.embedders import Embedder
from evograft.core.errors import InputError

T = TypeVar("T")
BATCH = 128
BLOCK = 1024  # vectors that are multiplied at once
SAME = 0.999  # above rounding, and below the likeness of two models


class Vectors:
    """A vector has length 1, and is held as little-endian 32-bit floats."""

    def __init__(self, database: Database, embedder: Embedder) -> None:
        self._database = database
        self._embedder = embedder
        self._lock = threading.Lock()  # two searches at once must not embed the same notes
        self._held: dict[int, bytes] = {}
        self._size = 0
        self._checked = False

    def similarities(self, query: str, numbers: Sequence[int]) -> dict[int, float]:
        """The cosine of `query` with each of these notes, less any that was deleted meanwhile."""
        if not numbers:
            return {}
        with self._lock:
            if not self._checked:
                self._drop_if_stale()
                self._checked = True
            for batch in _batches([n for n in numbers if n not in self._held], BATCH):
                self._fetch(batch)
            (wanted,) = self._embed([query])
        held = {n: vector for n in numbers if (vector := self._held.get(n))}
        return dict(zip(held, _cosines(wanted, list(held.values())), strict=True))

    def forget(self, number: int) -> None:
        self._held.pop(number, None)

    def _drop_if_stale(self) -> None:
        """A function can be edited, and a folder trained further, under the same name."""
        name = self._embedder.name
        sql = "SELECT text, vector FROM vectors JOIN notes ON number = note WHERE model = ? LIMIT 3"
        if rows := self._database.rows(sql, name):
            texts, saved = zip(*rows, strict=True)
            if not all(map(_alike, saved, self._embed(list(texts)))):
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
        self._held.update({number: vector for number, _, vector in rows if vector})
        if texts := {number: text for number, text, vector in rows if not vector}:
            made = dict(zip(texts, self._embed(list(texts.values())), strict=True))
            with self._database.writing() as db:
                db.executemany(
                    "REPLACE INTO vectors SELECT number, ?, ? FROM notes WHERE number = ?",
                    [(name, vector, number) for number, vector in made.items()],
                )
            self._held.update(made)

    def _embed(self, texts: list[str]) -> list[bytes]:
        given = self._embedder.embed(texts)
        try:
            vectors = [_packed(vector) for vector in given]
        except (TypeError, ValueError):
            vectors = []
        self._size = self._size or len(vectors and vectors[0])
        if not self._size or [len(vector) for vector in vectors] != [self._size] * len(texts):
            raise InputError(
                f"The embedder {self._embedder.name} must return one list of finite numbers for "
                "each text that it is given, and all of one length."
            )
        return vectors


def _packed(vector: Iterable[float]) -> bytes:
    values = [float(value) for value in vector]
    if not math.isfinite(length := math.hypot(*values) or 1):
        raise ValueError
    return struct.pack(f"<{len(values)}f", *(value / length for value in values))


def _alike(one: bytes, other: bytes) -> bool:
    return one == other or (len(one) == len(other) and next(_cosines(one, [other])) > SAME)


def _cosines(wanted: bytes, vectors: Sequence[bytes]) -> Iterator[float]:
    if find_spec("numpy"):
        import numpy as np

        query = np.frombuffer(wanted, "<f4")
        for block in _batches(vectors, BLOCK):
            matrix = np.frombuffer(b"".join(block), "<f4").reshape(len(block), -1)
            # Unlike `@`, einsum rounds every row alike, so equal vectors tie.
            yield from np.einsum("ij,j->i", matrix, query).clip(-1, 1).tolist()
    else:  # the user's own function needs no extra
        unpack = struct.Struct(f"<{len(wanted) // 4}f").unpack
        values = unpack(wanted)
        for vector in vectors:
            yield max(-1.0, min(1.0, sum(map(operator.mul, values, unpack(vector)))))


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
