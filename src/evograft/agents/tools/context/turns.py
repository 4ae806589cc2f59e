"""The parts of an episode, and the messages that each becomes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from evograft.agents.tools.calls import opening_text
from evograft.agents.tools.experience import experience_block
from evograft.core.chat import Message, ToolCall
from evograft.core.tools import Tool
from evograft.core.trajectory import Action


@dataclass(frozen=True)
class Opening:
    """What every request starts with."""

    instructions: str
    task: str
    tools: Mapping[str, Tool]
    native: bool

    @property
    def specs(self) -> list[dict[str, Any]]:
        tools = self.tools.values() if self.native else ()
        return [{"type": "function", "function": each.spec} for each in tools]

    def messages(self, lessons: Sequence[str] = ()) -> list[Message]:
        task = experience_block(lessons) + self.task
        if not self.native:
            return [from_user(opening_text(self.instructions, task, self.tools))]
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [*system, from_user(task)]


@dataclass(frozen=True)
class Turn:
    """A reply that called tools. `results` are what is shown of the results of `actions`.

    `calls` are native ones. A call in text is part of `said`.
    """

    number: int
    said: str
    calls: tuple[ToolCall, ...]
    actions: tuple[Action, ...]
    results: tuple[str, ...]
    label: str = ""

    def __str__(self) -> str:
        return f"{self.turned_to_text().said} -> {' '.join(self.results)}"

    @property
    def remark(self) -> str:
        """What the model said besides its calls."""
        return self.said if self.calls else self.said.rpartition("\n")[0]

    def turned_to_text(self) -> Turn:
        """A native call cannot be cut short, since its arguments must stay JSON."""
        if not self.calls:
            return self
        said = "\n".join([self.said, *(f"Call: {each}" for each in self.actions)]).strip()
        return replace(self, said=said, calls=(), results=("\n".join(self.results),))

    def messages(self) -> list[Message]:
        if not self.calls:
            result = from_user(f"{self.label}Result: {self.results[0]}")
            return [{"role": "assistant", "content": self.said}, result]
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.calls
        ]
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": self.label + result}
            for call, result in zip(self.calls, self.results, strict=True)
        ]
        return [{"role": "assistant", "content": self.said or None, "tool_calls": calls}, *results]


def from_user(text: str) -> Message:
    return {"role": "user", "content": text}
