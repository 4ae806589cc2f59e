"""What has left an episode's window, to be found again when it matters."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain, zip_longest
from textwrap import wrap
from typing import TYPE_CHECKING, NamedTuple

from evograft.agents.tools.context.window import ContextWindow
from evograft.core.text import trimmed

if TYPE_CHECKING:
    from evograft.agents.memory.memory import Memory

KEPT_CHARS, QUERY_CHARS = 60_000, 4_000
_BREAK = re.compile(r"(?<=[.!?])\s+|\n")


class Entry(NamedTuple):
    step: int
    text: str


class Archive:
    """An entry has about `tokens` tokens, by `count`, so that it can be shown whole."""

    def __init__(self, window: ContextWindow, tokens: int, count: Callable[[str], int]) -> None:
        self._window, self._tokens, self._count = window, tokens, count
        self._steps: dict[str, int] = {}  # apart from the text, so that a repeat is one entry

    @cached_property
    def _memory(self) -> Memory:
        from evograft.agents.memory.memory import Memory

        return Memory(embedder=self._window.embedder)

    def keep(self, step: int, text: str) -> None:
        if self._window.recall:
            for piece in self._pieces(trimmed(text, KEPT_CHARS)):
                self._steps[self._memory.add(piece)] = step

    def nearest(self, queries: Sequence[str]) -> list[Entry]:
        """The queries take turns. As one, the wordiest would crowd out the others' entries."""
        if not self._steps:
            return []
        most = 2 * self._window.recall  # some will be in view already
        rankings = [self._memory.search(trimmed(each, QUERY_CHARS), most) for each in queries]
        found = filter(None, chain.from_iterable(zip_longest(*rankings)))
        return [*dict.fromkeys(Entry(self._steps[each.id], each.text) for each in found)]

    def close(self) -> None:
        if self._steps:
            self._memory.close()

    def _pieces(self, text: str) -> Iterator[str]:
        """Whole sentences where they fit, so that a fact stays in one entry."""
        held: list[str] = []
        for sentence in _BREAK.split(text):
            flat = " ".join(sentence.split())
            for part in wrap(flat, len(flat) * self._tokens // (self._count(flat) or 1) or 1):
                if held and self._count(" ".join([*held, part])) > self._tokens:
                    yield " ".join(held)
                    held = []
                held.append(part)
        if held:
            yield " ".join(held)
