"""A memory of short facts about users, agents and runs, which a model keeps up to date."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self, get_args

from evograft.agents.memory.embedders import Choice
from evograft.agents.memory.facts import NEIGHBOURS, Change, Mode, extract, ranked, reconcile
from evograft.agents.memory.memory import Found, Memory
from evograft.agents.memory.store import MAX_NOTES, Kept, cleaned
from evograft.agents.wrappers import at_once, chat_with
from evograft.core.errors import InputError, Rejected, check_number, unknown_name
from evograft.core.text import trimmed

RECENT = 10  # messages that are shown beside a new exchange
CONTEXT_CHARS = 4_000  # of each of those, and of the summary
_SCOPES = ("user", "agent", "run")
_SUMMARISE = "Bring the summary up to date with these messages. Reply with the summary alone."


class Mem0:
    """Facts in one SQLite file, or in this process alone if `path` is None.

    Every method takes a scope: one or more of `user=`, `agent=` and `run=`. A user's facts are
    seen only by a call that names that user. `embedder` is that of `Memory`.
    """

    def __init__(
        self,
        model: Any,
        path: str | os.PathLike[str] | None = None,
        *,
        mode: Mode = "paper",
        embedder: Choice = "auto",
    ) -> None:
        if not callable(model):
            raise InputError(
                f"Mem0 takes a model, such as openai_compatible(...), not {model!r:.60}."
            )
        if mode not in get_args(Mode):
            raise unknown_name("mode", mode, get_args(Mode))
        self._model, self._mode = model, mode
        self._memory = Memory(path, embedder=embedder)
        self._adding: dict[str, threading.Lock] = {}  # by user

    def add(
        self, messages: str | Sequence[Mapping[str, Any]], *, infer: bool = True, **scope: str
    ) -> list[Change]:
        """Learns from a text, or a chat's newest messages. Without `infer`, that is the fact."""
        where, lines = _where(scope), _lines(messages)
        if not infer:
            text = messages if isinstance(messages, str) else "\n".join(lines)
            self._memory.add(text, **where)
            return [Change("add", text)]
        with self._adding.setdefault(where["user"], threading.Lock()):
            return at_once(self._learn(lines, where)) if lines else []

    def search(self, query: str, k: int = 5, **scope: str) -> list[Found]:
        check_number("k", k, 0, MAX_NOTES // 4, whole=True)
        return ranked(self._memory, query, k, _where(scope), self._mode)

    def facts(self, **scope: str) -> list[Kept]:
        """Oldest first."""
        return self._memory.notes(**_where(scope))

    def update(self, id: str, text: str, **scope: str) -> None:
        self._memory.update(self._own(id, scope), text)

    def delete(self, id: str, **scope: str) -> None:
        self._memory.delete(self._own(id, scope))

    def forget(self, **scope: str) -> None:
        """Deletes the scope's facts, with the messages and the summary kept for it."""
        tags = {name: value for name, value in _where(scope).items() if name != "kind"}
        for note in self._memory.notes(**tags):
            self._memory.delete(note.id)

    def close(self) -> None:
        self._memory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _own(self, id: str, scope: Mapping[str, str]) -> str:
        if all(fact.id != id for fact in self.facts(**scope)):
            raise InputError(f"This scope has no fact {id!r}. Use an id that `search` gave for it.")
        return id

    async def _ask(self, *paragraphs: str) -> str:
        prompt = "\n\n".join(filter(None, paragraphs))
        return chat_with(self._model, [{"role": "user", "content": prompt}])

    async def _learn(self, lines: list[str], where: dict[str, str]) -> list[Change]:
        memory, changes = self._memory, []
        talk = {**dict.fromkeys(_SCOPES, ""), **where}
        said, summaries = (memory.notes(**talk | {"kind": kind}) for kind in ("message", "summary"))
        summary = "".join(f"<summary>\n{each.text}\n</summary>" for each in summaries[-1:])
        try:
            facts = await extract(self._ask, "\n".join(lines), summary, _earlier(said[-RECENT:]))
        except Rejected as fault:  # the messages are still stored
            warnings.warn(f"No facts were drawn from these messages: {fault}", stacklevel=2)
            facts = []
        for fact in facts:
            found = memory.search(fact, NEIGHBOURS, where=where, by="meaning")
            nearest = {each.text: each.id for each in found}
            changes.append(change := await reconcile(self._ask, fact, [*nearest], self._mode))
            if change.action == "update":
                memory.update(nearest[str(change.old)], change.text)
            elif change.action != "none":
                memory.add(change.text, **where)
            if change.action == "delete":
                memory.delete(nearest[str(change.old)])
        for number, line in enumerate(lines, int(said[-1].tags["number"]) + 1 if said else 0):
            tags = talk | {"kind": "message", "number": str(number)}
            memory.add(trimmed(line, CONTEXT_CHARS), **tags)
        await self._tidy(talk, summary, summaries)
        return changes

    async def _tidy(self, talk: dict[str, str], summary: str, summaries: list[Kept]) -> None:
        """Older messages go, ten or more at a time. The paper's mode sums them up first."""
        old = self._memory.notes(**talk | {"kind": "message"})[:-RECENT]
        if len(old) < RECENT:
            return
        new = ""
        if self._mode == "paper" and (text := await self._ask(summary, _earlier(old), _SUMMARISE)):
            text = trimmed(text.strip() or "Nothing yet.", CONTEXT_CHARS)
            new = self._memory.add(text, **talk | {"kind": "summary"})
        for note in [*old, *(each for each in summaries if new and each.id != new)]:
            self._memory.delete(note.id)


def _where(scope: Mapping[str, str]) -> dict[str, str]:
    for name, value in scope.items():
        if name not in _SCOPES:
            raise unknown_name("scope", name, _SCOPES)
        if not isinstance(value, str) or not value:
            raise InputError(f"{name} must be text that is not empty, not {value!r:.60}.")
        if cleaned(name, value) != value:  # or two users could come to share one name
            raise InputError(f"{name} holds a secret key or a broken character. Use another id.")
    if not scope:
        raise InputError('Say whose facts these are, with user="...", agent="..." or run="...".')
    return {"kind": "fact", "user": "", **scope}


def _lines(messages: Any) -> list[str]:
    chat = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not isinstance(chat, Sequence) or not all(isinstance(each, Mapping) for each in chat):
        raise InputError('Give text, or a list like [{"role": "user", "content": "..."}].')
    texts = ((each.get("role", "user"), _text(each.get("content"))) for each in chat)
    return [f"{role}: {text}" for role, text in texts if text.strip() and role != "system"]


def _text(content: Any) -> str:
    if isinstance(content, list):
        content = "\n".join(part.get("text", "") for part in content if isinstance(part, Mapping))
    return cleaned("A message", content or "")


def _earlier(messages: Sequence[Kept]) -> str:
    return "\n".join(["<earlier>", *(m.text for m in messages), "</earlier>"]) if messages else ""
