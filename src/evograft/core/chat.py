"""Requests to a model, its replies, and the tools that it may call."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from evograft.core.text import as_text, one_line
from evograft.core.tool_schemas import (
    check_arguments,
    check_tool_function,
    read_tool_schema,
    walk_parameters,
)

Message = Mapping[str, Any]
"""A chat message in OpenAI's format: `role`, `content` and any tool-call fields.

An assistant's message may carry its reply's `provider_state` under that key. A text part with
`"cache": True` ends a prefix that later requests will repeat.
"""

MAX_DESCRIPTION_CHARS = 4_000
_OMIT_IF_EMPTY = {"omit_if_empty": True}

current_sampling_params: ContextVar[Any] = ContextVar("evograft_sampling", default=None)
"""The sampling parameters of a policy in training. A remote call takes a copy, and returns it."""


@dataclass(frozen=True)
class Request:
    """A request to a model. `tools` are in OpenAI's format, and None means the model's default.

    With `min_tokens`, `max_tokens` is the model's own choice, which a budget may lower that far.
    `max_cost` is the US dollars that a budget grants a model whose worst case is infinite.
    """

    messages: tuple[Message, ...]
    tools: tuple[Mapping[str, Any], ...] = ()
    max_tokens: int | None = None
    temperature: float | None = None
    min_tokens: int = field(default=0, metadata=_OMIT_IF_EMPTY)
    max_cost: float | None = field(default=None, metadata=_OMIT_IF_EMPTY)


@dataclass(frozen=True)
class ReplyUsage:
    """The tokens of one request, including cached and reasoning ones, and its cost in US dollars.

    None means unknown, never zero. `cached_tokens` were read from the provider's cache, and
    `written_tokens` were written to it. `saved` is how far `cost` is below the price without
    caching. It is negative if the writes cost more than the reads saved.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    cached_tokens: int = field(default=0, metadata=_OMIT_IF_EMPTY)
    written_tokens: int = field(default=0, metadata=_OMIT_IF_EMPTY)
    saved: float = field(default=0.0, metadata=_OMIT_IF_EMPTY)

    @property
    def tokens(self) -> int | None:
        if self.input_tokens is None or self.output_tokens is None:
            return None
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True)
class ToolCall:
    """A model's call of a tool. `arguments` is the JSON text as written, which may be malformed."""

    id: str
    name: str
    arguments: str

    def as_json(self) -> dict[str, Any]:
        """Return the call as an assistant's message holds it."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Reply:
    """A model's reply. `text` excludes the `reasoning`, so that reasoning is never scored.

    `tokens` holds the ids of all tokens that an open model generated, for a learner to train on,
    and `log_probs` their log-probabilities at temperature 1, if a server reported them.
    `provider_state` is JSON that the provider needs back with this turn in a tool loop, such as
    signed reasoning. `notices` are what the user should be told once, such as a dropped parameter.
    """

    text: str
    finish_reason: Literal["stop", "length", "tool_calls", "refusal"] = "stop"
    usage: ReplyUsage = field(default_factory=ReplyUsage)
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: tuple[int, ...] = field(default=(), repr=False)
    provider_state: Any = field(default=None, repr=False, hash=False, metadata=_OMIT_IF_EMPTY)
    notices: tuple[str, ...] = field(default=(), metadata=_OMIT_IF_EMPTY)
    log_probs: tuple[float, ...] = field(default=(), repr=False, metadata=_OMIT_IF_EMPTY)


@dataclass(frozen=True)
class Tool:
    """A function that a model may call.

    Args:
        name: What the model calls it by.
        description: Tells the model what it does.
        parameters: The JSON schema of its arguments.
        use: Makes a call, given the arguments as one mapping, as the model wrote them.

    Example:
        Tool("greet", "Greet someone.", {"type": "object"}, lambda given: f"Hi, {given['name']}")
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    use: Callable[[Mapping[str, Any]], Any]

    @classmethod
    def from_schema(cls, schema: Any, function: Callable[..., Any]) -> Tool:
        """Make a tool that checks each call against a schema, and then passes it to `function`.

        Args:
            schema: The tool's definition, in OpenAI's, Anthropic's or MCP's shape.
            function: Takes the arguments by name.

        Example:
            Tool.from_schema({"name": "now", "description": "Tell the time."}, time.ctime)
        """
        name, description, parameters = read_tool_schema(schema)
        check_tool_function(name, function)
        return cls(
            name, description, parameters, lambda it: function(**check_arguments(parameters, it))
        )

    @property
    def spec(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    def named(self, values: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """Return all arguments by name, matching the positional `values` to the parameters."""
        names = [*self.parameters.get("properties", ())]
        if len(values) > len(names):
            raise ValueError(f"Too many arguments for {self}")
        return {**dict(zip(names, values, strict=False)), **named}

    def __str__(self) -> str:
        required = self.parameters.get("required", ())
        parts = [
            f"{name}: {format_type(schema)}{'' if name in required else ' (optional)'}"
            for name, schema in self.parameters.get("properties", {}).items()
        ]
        notes = [
            f" [{path}: {one_line(str(about), MAX_DESCRIPTION_CHARS)}]"
            for path, schema in walk_parameters(self.parameters)
            if (about := schema.get("description"))
        ]
        description = one_line(self.description, MAX_DESCRIPTION_CHARS)
        return f"{self.name}({', '.join(parts)}): {description}{''.join(notes)}"


def format_type(schema: Any) -> str:
    if not isinstance(schema, Mapping):
        return "any"
    if "enum" in schema:
        return " | ".join(map(json.dumps, schema["enum"]))
    return " | ".join(map(format_type, schema.get("anyOf", ()))) or str(schema.get("type", "any"))


def format_tool_result(value: Any) -> str:
    return "Done." if value is None else as_text(value)
