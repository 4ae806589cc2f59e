"""What an agent's episodes share: the sandbox, MCP servers and embeddings, started on use."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evograft.agents.tools.experience import LESSONS_SHOWN
from evograft.agents.tools.harness import Harness, Retrieval
from evograft.agents.tools.modules import Function
from evograft.agents.tools.servers import connected
from evograft.core.errors import InputError
from evograft.core.text import one_line, trimmed
from evograft.core.tools import Tool
from evograft.core.travel import Luggage
from evograft.executors.sandbox.host import Host
from evograft.executors.sandbox.settings import Sandbox

if TYPE_CHECKING:
    from evograft.agents.memory.shelf import Shelf

INDEXED_CHARS, QUERY_CHARS = 1_000, 20_000


class Workshop:
    """`hidden` are the paths that hold answers or do the scoring."""

    def __init__(self, functions: Sequence[Tool], servers: Sequence[Any], sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.hidden: list[Path] = []
        self._functions, self._servers = functions, servers
        self._lock, self._held = threading.RLock(), ExitStack()
        self._host: Host | None = None
        self._served: list[Tool] | None = None
        self._shelves: dict[str, Shelf] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy on a worker starts servers and a sandbox of its own."""
        return Workshop, (self._functions, self._servers, self.sandbox), {"hidden": self.hidden}

    def travels_with(self) -> list[Luggage]:
        return [Luggage(Path(path), None, tuple(self.hidden)) for path in self.sandbox.read]

    @property
    def host(self) -> Host:
        with self._lock:
            if self._host is None:
                self._host = self._held.enter_context(Host(self.sandbox, self.hidden))
            return self._host

    @property
    def tools(self) -> list[Tool]:
        with self._lock:
            if self._served is None and self._servers:
                self._served = self._held.enter_context(connected(self._servers))
            return [*self._functions, *(self._served or ())]

    def recall(self, harness: Harness, query: str) -> list[Function]:
        """The functions and tools that a harness offers for this task."""
        every, rule = harness.functions | harness.tools, harness.retrieval
        if not rule or not every or (rule.threshold is None and len(every) <= rule.top):
            return [*every.values()]
        lines = {
            one_line(f"{name.replace('_', ' ')}: {each.about}", INDEXED_CHARS): each
            for name, each in every.items()
        }
        most, floor = (rule.top, -1.0) if rule.threshold is None else (len(lines), rule.threshold)
        shelf = self.shelf(rule)
        return [
            lines[line] for line in shelf.nearest("\n".join(lines), query, most, "paper", floor)
        ]

    def lessons(self, harness: Harness, query: str) -> list[str]:
        """Those of a harness's experience that are nearest to this task, nearest first."""
        if not harness.lessons:
            return []
        rule = harness.retrieval or Retrieval(top=LESSONS_SHOWN)
        lines = "\n".join(harness.lessons)
        return self.shelf(rule).nearest(lines, trimmed(query, QUERY_CHARS), rule.top, "paper")

    def shelf(self, rule: Retrieval) -> Shelf:
        from evograft.agents.memory.shelf import Shelf

        with self._lock:
            shelf = self._shelves.get(rule.embedder) or Shelf(rule.embedder)
            self._shelves[rule.embedder] = shelf
        if rule.threshold is not None and not shelf.memory.embedder:
            raise InputError("A threshold needs an embedding model. Install the `memory` extra.")
        return shelf

    def close(self) -> None:
        with self._lock:
            self._host = self._served = None
            self._held.close()
