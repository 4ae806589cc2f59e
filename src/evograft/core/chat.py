"""What is sent to a model and what comes back, and the meter that stands between."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Message = Mapping[str, Any]
"""A chat message in OpenAI's shape: `role`, `content` and, around tools, the call fields."""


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


class Endpoint(Protocol):
    """The side of a model that a meter sees."""

    @property
    def name(self) -> str: ...

    @property
    def temperature(self) -> float | None: ...

    def send(self, request: Request) -> Reply:
        """Make one attempt, or raise `ProviderError`."""

    def worst_case(self, request: Request) -> ReplyUsage:
        """The most that one attempt at this request can use."""


class Meter(Protocol):
    def send(self, endpoint: Endpoint, request: Request, *, retry: bool) -> Reply:
        """Budget, make and record one attempt. `retry` marks all but a request's first."""


current_meter: ContextVar[Meter | None] = ContextVar("evograft_meter", default=None)
"""Set around every call that a run makes, so a model inside a user's lambda finds the run."""
