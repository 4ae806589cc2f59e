"""The examples and hyperparameters of an update, as they are saved in a run's journal."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from evograft.core.chat import Message
from evograft.core.errors import unknown_name
from evograft.core.serialization import dumps

Loss = Literal["policy", "supervised", "preference"]
CLIP = 0.2


@dataclass(frozen=True)
class TrainExample:
    """A chat and a reply to it. Only the reply is trained on, never a prompt or a tool's result.

    Args:
        chat: The messages, each with a `role` and a `content`.
        reply: The text to train on.
        tokens: The reply as it was sampled, reasoning included. By default `reply` is tokenised.
        reasoning: What the model thought before it replied.
        advantage: The weight of each of the reply's tokens in a policy gradient.
        ceiling: How far above 1 a token's probability ratio may rise before it is clipped.
        worse: The rejected reply, for the preference loss.

    Example:
        TrainExample(({"role": "user", "content": "2 + 2?"},), "4", worse="5")
    """

    chat: tuple[Message, ...]
    reply: str
    tokens: tuple[int, ...] = ()
    reasoning: str = ""
    advantage: float = 0.0
    ceiling: float = CLIP
    worse: str = ""


@dataclass(frozen=True)
class UpdateConfig:
    """The loss and the hyperparameters of one update."""

    loss: Loss
    learning_rate: float
    rank: int = 8
    epochs: int = 1
    batch: int = 8  # examples per optimiser step. A policy gradient takes one step per epoch.
    beta: float = 0.0  # the weight of the distance from the reference
    clip: float = CLIP  # how far below 1 a token's probability ratio may fall
    cap: float | None = None  # a token's loss is at most this multiple of a negative advantage
    temperature: float = 1.0
    optimiser: Literal["AdamW", "RMSprop"] = "AdamW"
    replay: float = 0.0  # the share of the loss that comes from earlier runs' examples

    def __post_init__(self) -> None:
        if self.loss not in get_args(Loss):
            raise unknown_name("loss", self.loss, get_args(Loss))


def user_message(text: str) -> tuple[Message, ...]:
    """Returns a chat that holds one message, from the user."""
    return ({"role": "user", "content": text},)


def pack_examples(examples: Iterable[TrainExample]) -> dict[str, Any]:
    """Returns JSON that holds each message once, since an episode's steps repeat earlier ones."""
    numbers: dict[str, int] = {}
    rows = [
        vars(each) | {"chat": [numbers.setdefault(dumps(m), len(numbers)) for m in each.chat]}
        for each in examples
    ]
    return {"messages": [*map(json.loads, numbers)], "examples": json.loads(dumps(rows))}


def unpack_examples(data: dict[str, Any]) -> list[TrainExample]:
    return [
        replace(
            TrainExample(**row),
            chat=tuple(data["messages"][number] for number in row["chat"]),
            tokens=tuple(row["tokens"]),
        )
        for row in data["examples"]
    ]
