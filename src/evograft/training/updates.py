"""What an update is made from."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from evograft.core.chat import Message
from evograft.core.records import dumps

CLIP = 0.2


@dataclass(frozen=True)
class Example:
    """A chat and a reply to it. Only the reply is trained on, so observations never are.

    `tokens` are the reply as it was sampled, reasoning included. For a policy gradient, each has
    the `advantage`, and its ratio may rise by `ceiling`. A preference is for `reply` over `worse`.
    """

    chat: tuple[Message, ...]
    reply: str
    tokens: tuple[int, ...] = ()
    reasoning: str = ""
    advantage: float = 0.0
    ceiling: float = CLIP
    worse: str = ""


@dataclass(frozen=True)
class Update:
    """A policy gradient takes one step in each epoch, and the others one for each `batch`.

    `beta` weighs the distance from the reference. `cap` bounds a token's loss at so many times a
    negative advantage. `replay` is the share of the loss that comes from earlier examples.
    """

    loss: Literal["policy", "supervised", "preference"]
    learning_rate: float
    rank: int = 8
    epochs: int = 1
    batch: int = 8
    beta: float = 0.0
    clip: float = CLIP
    cap: float | None = None
    temperature: float = 1.0
    optimiser: Literal["AdamW", "RMSprop"] = "AdamW"
    replay: float = 0.0


def packed(examples: Iterable[Example]) -> dict[str, Any]:
    """As JSON, with each message once: the steps of an episode repeat all those before them."""
    numbers: dict[str, int] = {}
    rows = [
        vars(each) | {"chat": [numbers.setdefault(dumps(m), len(numbers)) for m in each.chat]}
        for each in examples
    ]
    return {"messages": [*map(json.loads, numbers)], "examples": json.loads(dumps(rows))}


def unpacked(data: dict[str, Any]) -> list[Example]:
    return [
        replace(
            Example(**row),
            chat=tuple(data["messages"][number] for number in row["chat"]),
            tokens=tuple(row["tokens"]),
        )
        for row in data["examples"]
    ]


def asking(text: str) -> tuple[Message, ...]:
    return ({"role": "user", "content": text},)
