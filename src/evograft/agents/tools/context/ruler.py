"""Measures requests in a model's tokens, and cuts text to a size."""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from string import ascii_letters
from typing import Any

from evograft.core.chat import Message
from evograft.core.errors import Crashed
from evograft.models import Model

# What a chat template adds: a system prompt of its own, marks of roles, and how to call tools.
PER_REQUEST, PER_MESSAGE, FOR_TOOLS = 48, 8, 100
LONGEST_PIECE = 4_096  # tokens of one observation, of the notes, or of what is recalled
LONGEST_TOKEN = 16  # characters, on average over any text that is worth showing
_PROSE = f"{ascii_letters} ".encode()
Specs = Sequence[Mapping[str, Any]]


class TooLarge(Crashed):
    """Not even an episode's first request fits. In a run, that counts against the candidate."""


class Ruler:
    """`limit` is the most tokens in a request, or None."""

    def __init__(self, model: Model, limit: int | None) -> None:
        self.count: Callable[[str], int] = getattr(model, "count_tokens", estimate)
        self.limit = limit

    def size(self, messages: Iterable[Message]) -> int:
        return sum(
            PER_MESSAGE + self.count(each["content"] or "") + self._json(each.get("tool_calls"))
            for each in messages
        )

    def request(self, messages: Iterable[Message], specs: Specs = ()) -> int:
        return PER_REQUEST + self.size(messages) + FOR_TOOLS * bool(specs) + self._json(specs)

    def fits(self, messages: Iterable[Message], specs: Specs = ()) -> bool:
        return self.limit is None or self.request(messages, specs) <= self.limit

    def require(self, opening: Iterable[Message], specs: Specs = (), spare: int = 0) -> None:
        if self.limit and (needed := self.request(opening, specs) + spare) > self.limit:
            raise TooLarge(
                f"The instructions, the tools and the task need a window of {needed:,} tokens, and "
                f"it has {self.limit:,}. Shorten them, or raise the window's tokens (--window)."
            )

    def cut(self, text: str, tokens: int) -> str:
        """As much of both ends as fits."""
        most = max(tokens, 0) * LONGEST_TOKEN
        if len(text) <= most and self.count(text) <= tokens:
            return text

        def ends(length: int) -> str:
            return f"{text[:length]} [cut] {text[len(text) - length :]}"

        lengths = range(min(len(text), most) // 2)
        fitting = bisect_right(lengths, tokens, key=lambda length: self.count(ends(length)))
        return ends(fitting - 1) if fitting else ""

    def _json(self, value: object) -> int:
        return self.count(json.dumps(value, ensure_ascii=False)) if value else 0


def estimate(text: str) -> int:
    """On the high side: letters go three to a token, and each digit or sign is one or more."""
    encoded = text.encode(errors="replace")
    prose = len(encoded) - len(encoded.translate(None, _PROSE))
    return len(text) - prose + (prose + len(encoded) - len(text) + 2) // 3
