"""The examples, the hyperparameters and the result of an update. None of this needs torch."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from evograft.core.chat import Message
from evograft.core.errors import InputError, unknown_name
from evograft.core.serialization import dumps, from_json_data
from evograft.core.settings import real, whole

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
        tools: Those that the model was offered, in OpenAI's format.
        log_probs: Those of `tokens`, as a server reported them. A policy gradient then corrects
            for the difference between the server's policy and the one that it updates.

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
    tools: tuple[Mapping[str, Any], ...] = field(default=(), metadata={"omit_if_empty": True})
    log_probs: tuple[float, ...] = field(default=(), metadata={"omit_if_empty": True})


class TokenizedExample(NamedTuple):
    """A `TrainExample` after the chat template."""

    prompt: tuple[int, ...]
    reply: tuple[int, ...]
    worse: tuple[int, ...] = ()
    advantage: float = 0.0
    ceiling: float = CLIP
    log_probs: tuple[float, ...] = ()

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt + self.reply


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


@dataclass(frozen=True)
class TrainerSettings:
    """How updates are computed. None changes an update beyond rounding, so a resume may."""

    processes: int = whole(1, high=64)
    fsdp: bool = False
    checkpointing: bool | None = None  # by default, on a GPU
    pass_tokens: int = whole(1_024)  # per forward pass, unless one text is longer
    gpu_memory: float | None = real(None, low=0.001, high=1e6)  # GB, in place of what is free

    def __post_init__(self) -> None:
        if not isinstance(self.checkpointing, bool | None):
            raise InputError(
                f"checkpointing must be true or false, not {self.checkpointing!r:.60}."
            )
        if self.fsdp and self.processes == 1:
            raise InputError("fsdp shards a model over several processes. Add processes=N.")


@dataclass(frozen=True)
class UpdateJob:
    """All that a training process needs for one update. No adapter means the base model."""

    config: UpdateConfig
    examples: Sequence[TokenizedExample]
    replay: Sequence[TokenizedExample]
    seed: int
    parent: Path | None  # the run's previous update, with its optimiser's state
    start: Path | None  # that, or else the adapter that the model was given
    reference: Path | None
    base_name: str
    metadata: Mapping[str, str] = field(default_factory=dict)  # for the file of weights


@dataclass(frozen=True)
class TrainedAdapter:
    """The output of one update: the new adapter's files by name, and the loss."""

    files: dict[str, bytes]
    loss: float

    def save(self, folder: Path) -> None:
        for name, data in self.files.items():
            (folder / name).write_bytes(data)


def user_message(text: str) -> tuple[Message, ...]:
    """Returns a chat that holds one message, from the user."""
    return ({"role": "user", "content": text},)


def pack_examples(examples: Iterable[TrainExample]) -> dict[str, Any]:
    """Returns JSON that holds each message and tool once, since an episode's steps repeat them."""
    numbers: dict[str, int] = {}

    def number(items: Iterable[Any]) -> Any:
        return [numbers.setdefault(dumps(each), len(numbers)) for each in items]

    rows = [replace(each, chat=number(each.chat), tools=number(each.tools)) for each in examples]
    return {"messages": [*map(json.loads, numbers)], "examples": json.loads(dumps(rows))}


def unpack_examples(data: dict[str, Any]) -> list[TrainExample]:
    def unpack(row: dict[str, Any]) -> TrainExample:
        shared = {key: [data["messages"][n] for n in row.get(key, ())] for key in ("chat", "tools")}
        return from_json_data(TrainExample, row | shared)

    return [*map(unpack, data["examples"])]
