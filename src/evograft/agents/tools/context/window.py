"""The settings that say what an agent's model is shown of an episode."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evograft.core.errors import InputError, check_number, unknown_name
from evograft.models import Model

if TYPE_CHECKING:
    from evograft.agents.memory.embedders import Choice

TEMPLATES = "linear", "thinking", "clipping", "memory"
FEWEST_TOKENS, MOST_TOKENS, MOST_RECALLED = 256, 10_000_000, 50


@dataclass(frozen=True)
class ContextWindow:
    """`template` builds each request from the episode so far, and none is larger than `tokens`.

    For "clipping", `model` marks the messages in place of the agent's own. For "clipping" and
    "memory", each request shows up to `recall` entries of what has left the window. They are
    searched with `embedder`, which is as for `Memory`.
    """

    template: str = "linear"
    tokens: int | None = None
    model: Model | None = None
    recall: int = 3
    embedder: Choice = "auto"

    def __post_init__(self) -> None:
        if self.template not in TEMPLATES:
            raise unknown_name("context template", self.template, TEMPLATES)
        if self.tokens is not None:
            name = "The window's tokens (--window)"
            check_number(name, self.tokens, FEWEST_TOKENS, MOST_TOKENS, whole=True)
        if not isinstance(self.model, Model | None):
            raise InputError(
                f"The window's model must be like openai_compatible(...), not {self.model!r:.60}."
            )
        check_number("recall", self.recall, 0, MOST_RECALLED, whole=True)
        if self.embedder != "auto":
            from evograft.agents.memory.embedders import choose_embedder

            choose_embedder(self.embedder)  # which refuses one that cannot work

    def __str__(self) -> str:
        """The settings that bear on this template's requests."""
        parts = [f"{self.template} context"]
        if self.tokens:
            parts.append(f"{self.tokens} tokens")
        if self.template == "clipping" and self.model:
            parts.append(f"marked by {self.model.name}")
        if self.template in ("clipping", "memory"):
            parts.append(f"recall {self.recall}{self._searched_by()}")
        return ", ".join(parts)

    def _searched_by(self) -> str:
        if callable(given := self.embedder):
            return f" by {getattr(given, '__name__', type(given).__name__)}"
        return "" if given == "auto" else f" by {os.fspath(given or 'none')}"


def window_of(context: object) -> ContextWindow:
    if not isinstance(context, str | ContextWindow):
        raise InputError(
            f'context must be like "memory" or ContextWindow("memory", 4000), not {context!r:.60}.'
        )
    return ContextWindow(context) if isinstance(context, str) else context
