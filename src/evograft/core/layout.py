"""How a result was sent to the model when it was measured, so that it is used in the same way."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from evograft.core.examples import marked_exactly

_LAST_TURN = {"role": "user", "content": "Input: {input}\nOutput:"}


@dataclass(frozen=True)
class Layout:
    """`messages` is the chat that `LLMAgent` sent, with its slots unfilled, or else empty.

    `fields` are the slots that were filled from a task's columns, and `input_fields` those of
    them that hold the task's input. `solver` is the class name of the solver, if there was one.
    """

    messages: tuple[Mapping[str, str], ...] = ()
    fields: tuple[str, ...] = ()
    input_fields: tuple[str, ...] = ()
    solver: str | None = None

    @property
    def has_turns(self) -> bool:
        """Whether worked examples were turns of their own, which no single text can stand for."""
        return len(self.messages) > 1


def prompt_in_chat(text: str) -> str | None:
    """Read a chat that was written as JSON back into its prompt. Return None for any other text."""
    try:
        chat = json.loads(text) if text.lstrip().startswith("[") else []
    except (ValueError, RecursionError):
        return None
    if not _alternates(chat) or chat[-1] != _LAST_TURN:
        return None
    questions = [message["content"] for message in chat[:-1:2]]
    instructions, found, first = questions[0].rpartition("\n\nInput: ")
    questions[0] = found.lstrip() + first
    if not all(each.startswith("Input: ") and each.endswith("\nOutput:") for each in questions):
        return None
    examples = (
        marked_exactly(
            question.removeprefix("Input: ").removesuffix("\nOutput:"), answer["content"]
        )
        for question, answer in zip(questions, chat[1::2], strict=True)
    )
    return "\n".join(filter(None, [instructions, *examples]))


def _alternates(chat: Sequence[object]) -> bool:
    return (
        len(chat) > 1
        and len(chat) % 2 == 1
        and all(
            isinstance(message, dict)
            and message.get("role") == ("user", "assistant")[number % 2]
            and isinstance(message.get("content"), str)
            for number, message in enumerate(chat)
        )
    )
