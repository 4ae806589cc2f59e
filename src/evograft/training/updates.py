"""The examples, advantages and hyperparameters of an update."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean, mean, pstdev, stdev
from typing import Any, Literal

from evograft.core.chat import Message
from evograft.core.serialization import dumps

CLIP = 0.2

LABEL_REWARD = 0.2


@dataclass(frozen=True)
class TrainExample:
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
class UpdateConfig:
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


def pack_examples(examples: Iterable[TrainExample]) -> dict[str, Any]:
    """As JSON, with each message once: the steps of an episode repeat all those before them."""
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


def user_message(text: str) -> tuple[Message, ...]:
    return ({"role": "user", "content": text},)


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """GRPO's: each reward against the others for the same task."""
    if len(rewards) < 2:
        return [0.0] * len(rewards)
    centre, spread = mean(rewards), stdev(rewards)
    return [(each - centre) / (spread + 1e-6) for each in rewards]


def step_advantages(
    rewards: Sequence[float], labels: Sequence[Sequence[bool]], alpha: float
) -> list[list[float]]:
    """AgentEvolver's, for a group of trajectories whose steps are each labelled good or bad.

    Outcomes and labels are standardised apart, and each trajectory weighs the same.
    """
    marks = [[LABEL_REWARD if good else -LABEL_REWARD for good in each] for each in labels]
    centre = mean(map(mean, marks))
    variance = fmean(fmean((mark - centre) ** 2 for mark in each) for each in marks)
    usual, spread = mean(rewards), pstdev(rewards)
    found = []
    for reward, each in zip(rewards, marks, strict=True):
        outcome = (reward - usual) / spread if spread else 0.0
        to_come = accumulate((mark - centre) / math.sqrt(variance + 1e-8) for mark in each[::-1])
        found.append([outcome + alpha * total for total in to_come][::-1])
    return found
