"""The memory that users and methods see, and how it ranks its notes."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, Self, get_args

from evograft.agents.memory.database import Database
from evograft.agents.memory.embedders import Choice, choose_embedder
from evograft.agents.memory.store import MAX_NOTES, Kept, Store, cleaned
from evograft.agents.memory.vectors import Vectors
from evograft.core.errors import check_number, unknown_name
from evograft.core.notes import Note

By = Literal["both", "meaning", "keywords"]
FUSION_OFFSET = 60


@dataclass(frozen=True)
class Found:
    """`score` is what the search ranked by. `bm25` is 0 for a note that shares no word."""

    id: str
    text: str
    tags: Mapping[str, str]
    score: float
    similarity: float | None
    bm25: float


class Memory:
    """Notes in one SQLite file, or in this process alone if `path` is None.

    `embedder` is "auto" (a small model if the `memory` extra is installed), None (keywords alone),
    a model's name or folder, or a function from a list of texts to their vectors.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, embedder: Choice = "auto"
    ) -> None:
        self._embedder = chosen = choose_embedder(embedder)
        self.embedder = chosen.name if chosen else None
        self._database = Database(None if path is None else Path(path).expanduser(), write=True)
        self._store = Store(self._database)
        self._vectors = Vectors(self._database, chosen) if chosen else None

    def get_ready(self) -> None:
        """Load the embedding model now, and not at the first search."""
        if self._embedder:
            self._embedder.get_ready()

    def add(self, text: str, **tags: str) -> str:
        """Returns the note's id. The same text with the same tags is one note."""
        return self._store.add([Note(text, tags)])[0]

    def extend(self, notes: Iterable[Note]) -> None:
        """Add all of them or, if one is refused, none."""
        self._store.add(notes)

    def update(self, id: str, text: str) -> None:
        """The note keeps its id, tags and place. Any other with this text and these tags goes."""
        self._forget(self._store.update(id, text))

    def delete(self, id: str) -> None:
        """A note that is already gone is no error."""
        self._forget(self._store.delete(id))

    def _forget(self, number: int | None) -> None:
        if self._vectors and number:
            self._vectors.forget(number)

    def notes(self, **tags: str) -> list[Kept]:
        """Every note that has all these tags, oldest first."""
        return self._store.notes(tags)

    def search(
        self,
        query: str,
        k: int = 5,
        *,
        where: Mapping[str, str] | None = None,
        by: By = "both",
        min_similarity: float | None = None,
    ) -> list[Found]:
        """The best `k` of the notes that have all the tags in `where`, best first.

        Without an embedder, the search is by keywords, whatever `by` and `min_similarity` say.
        """
        check_number("k", k, 0, MAX_NOTES, whole=True)
        floor = -1 if min_similarity is None else min_similarity
        check_number("min_similarity", floor, -1, 1)
        if by not in get_args(By):
            raise unknown_name("search by", by, get_args(By))
        query, where = cleaned("A query", query), {} if where is None else where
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
                scores = _fused(_ranked(bm25, cosines, ids), _ranked(cosines, bm25, ids))
            else:
                scores = cosines if by == "meaning" else bm25
        found = (
            Found(note.id, note.text, note.tags, scores[n], cosines.get(n), bm25.get(n, 0.0))
            for n in _ranked(scores, cosines, ids)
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


def _ranked(scores: dict[int, float], then: dict[int, float], ids: dict[int, str]) -> list[int]:
    """Ids break the last ties, so the order in which notes were added does not matter."""
    return sorted(scores, key=lambda n: (-scores[n], -then.get(n, 0), ids[n]))


def _fused(*rankings: list[int]) -> dict[int, float]:
    """Reciprocal rank fusion, with equal weights."""
    scores: dict[int, float] = defaultdict(float)
    for ranking in rankings:
        for rank, number in enumerate(ranking, 1):
            scores[number] += 1 / (FUSION_OFFSET + rank)
    return scores
