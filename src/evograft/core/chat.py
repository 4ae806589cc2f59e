"""Requests to a model, its replies, and the tools that it may call."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from evograft.core.text import as_text, one_line

Message = Mapping[str, Any]
"""A chat message in OpenAI's shape: `role`, `content` and, around tools, the call fields."""

BRIEF_CHARS = 600

current_sampling_params: ContextVar[Any] = ContextVar("evograft_steering", default=None)
"""How a learner samples its policy. A copy goes with each call, and comes back to `absorb`."""


@dataclass(frozen=True)
class Request:
    """`tools` are in OpenAI's shape. A setting left at None takes the model's own."""

    messages: tuple[Message, ...]
    tools: tuple[Mapping[str, Any], ...] = ()
    max_tokens: int | None = None
    temperature: float | None = None


@dataclass(frozen=True)
class ReplyUsage:
    """One request's tokens, cached and reasoning ones included, and its cost in US dollars.

    None means unknown, never zero.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None

    @property
    def tokens(self) -> int | None:
        if self.input_tokens is None or self.output_tokens is None:
            return None
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True)
class ToolCall:
    """`arguments` is the JSON text that the model wrote, which may be malformed."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Reply:
    """`text` is the answer alone. Reasoning is kept apart, so that it is never scored.

    `tokens` are all that a local model wrote, which is what a learner trains on.
    """

    text: str
    finish_reason: Literal["stop", "length", "tool_calls", "refusal"] = "stop"
    usage: ReplyUsage = field(default_factory=ReplyUsage)
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: tuple[int, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Tool:
    """`parameters` is a JSON schema. `use` takes the arguments as one mapping."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    use: Callable[[Mapping[str, Any]], Any]

    @property
    def spec(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    def named(self, values: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments that were given by position take their names."""
        names = [*self.parameters.get("properties", ())]
        if len(values) > len(names):
            raise ValueError(f"Too many arguments for {self}")
        return {**dict(zip(names, values, strict=False)), **named}

    def __str__(self) -> str:
        needed = self.parameters.get("required", ())
        parts = [
            f"{name}: {_kind(schema)}{'' if name in needed else ' (optional)'}"
            for name, schema in self.parameters.get("properties", {}).items()
        ]
        return f"{self.name}({', '.join(parts)}): {one_line(self.description, BRIEF_CHARS)}"


def _kind(schema: Any) -> str:
    if not isinstance(schema, Mapping):
        return "any"
    if "enum" in schema:
        return " | ".join(map(json.dumps, schema["enum"]))
    return " | ".join(map(_kind, schema.get("anyOf", ()))) or str(schema.get("type", "any"))


def format_tool_result(value: Any) -> str:
    return "Done." if value is None else as_text(value)
