"""Retrieval from facts that are held in an artifact, one to a line."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

from evograft.agents.memory.facts import Mode, ranked
from evograft.agents.memory.memory import Memory
from evograft.agents.wrappers import PROMPT, Case, Wrapper
from evograft.core.notes import Note
from evograft.core.protocols import Context
from evograft.core.steps import NEAREST, Outcome, Step

FACTS = "memories"
_OPENING = "What you remember that may bear on this input:"


class Shelf:
    """One memory serves every version of the facts, so each is embedded once."""

    def __init__(self, embedder: str) -> None:
        self.memory = Memory(embedder=embedder)
        self._held: set[str] = set()
        self._lock = threading.Lock()

    def nearest(self, facts: str, query: str, k: int, mode: Mode, floor: float = -1) -> list[str]:
        wanted = {line: None for line in facts.split("\n") if line.strip()}
        with self._lock:
            self.memory.extend(Note(line) for line in wanted if line not in self._held)
            self._held.update(wanted)
            found = ranked(self.memory, query, k + len(self._held) - len(wanted), {}, mode)
        return [f.text for f in found if f.text in wanted and (f.similarity or 0) >= floor][:k]


async def nearest(step: Step, context: Context) -> Outcome:
    """The operator, whose `inputs["asked"]` are the arguments that follow the facts."""
    found = await context.effect(NEAREST, step.artifact[FACTS], *step.inputs["asked"])
    return Outcome(notes={FACTS: "\n".join(found)})


class Recalling(Wrapper):
    role = "memory"
    needs = frozenset({PROMPT, FACTS})

    def __init__(self, model: Any, k: int, mode: Mode, embedder: str) -> None:
        super().__init__(model)
        self._k, self._mode, self.shelf = k, mode, Shelf(embedder)

    @property
    def calls(self) -> int:
        return 1

    @property
    def lookups(self) -> Mapping[str, Callable[..., Any]]:
        return {NEAREST: self.shelf.nearest}

    async def solve(self, case: Case) -> str:
        asked = case.artifact[FACTS], case.task.prompt, self._k, self._mode
        facts = await case.reach.effect(NEAREST, *asked)
        return await case.attempt("\n- ".join([_OPENING, *facts]) if facts else "")
