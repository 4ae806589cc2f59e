"""The memory of a run: the notes that a user gives it, and the lessons that it draws."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from evograft.agents.memory import Memory, read_notes
from evograft.core.steps import RECALL, Note
from evograft.core.text import format_count
from evograft.core.threads import run_in_thread
from evograft.engine.gateway import Runtime
from evograft.operators.programs import USER_NOTES
from evograft.storage.folder import MEMORY

SHOWN_SKIPS = 5


class RunMemory:
    """Making it reads the notes and loads the embedding model, so that faults cost nothing."""

    def __init__(
        self, run_dir: Path, notes: Sequence[str | os.PathLike[str]], embedder: Any, recalls: bool
    ) -> None:
        self._path, self._embedder = run_dir / MEMORY, embedder
        self.plan: list[str] = []
        found = [note for path in notes for note in self._read(path)]
        self._given = [Note(note.text, {**note.tags, **USER_NOTES}) for note in found]
        with Memory(embedder=embedder) as trial:
            if notes or recalls:
                trial.get_ready()
                by = f"keywords and {trial.embedder}" if trial.embedder else "keywords alone"
                self.plan.append(
                    f"Memory: {format_count(len(found), 'note')} given, searched by {by}."
                )

    def _read(self, path: str | os.PathLike[str]) -> list[Note]:
        if self._path.exists() and not os.path.exists(Path(path).expanduser()):
            self.plan.append(f"{path} is not there. The run keeps the notes that it was given.")
            return []
        skipped: list[str] = []
        notes = read_notes(path, on_skip=skipped.append)
        self.plan += skipped[:SHOWN_SKIPS]
        if more := skipped[SHOWN_SKIPS:]:
            self.plan.append(f"{format_count(len(more), 'more file')} in {path} could not be read.")
        return notes

    def __enter__(self) -> None:
        self._memory = Memory(self._path, embedder=self._embedder)
        self._memory.extend(self._given)

    def __exit__(self, *_: object) -> None:
        self._memory.close()

    def added_to(self, world: Runtime) -> Runtime:
        resources, lookups = [*world.resources, self], {**world.lookups, RECALL: self._recall}
        return replace(world, resources=resources, lookups=lookups, learn=self._learn)

    def _learn(self, notes: Sequence[Note]) -> None:
        self._memory.extend(notes)

    async def _recall(self, query: str, k: int, how: Mapping[str, Any]) -> list[str]:
        found = await asyncio.wrap_future(
            run_in_thread(lambda: self._memory.search(query, k, **how))
        )
        return [each.text for each in found]
