"""The structure of a prompt: worked examples, placeholders and chat layout.

Limits the columns that a prompt's slots are filled from to those that the start names.

Another column may hold the answer, as a worked solution does. An edit that named it would have it
filled from the sealed rows, and would score without solving anything.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unicodedata import normalize

from evograft.core.task import Task

PLACEHOLDER = re.compile(r"\{\{\s*([^\W\d]\w*)\s*\}\}|\{([^\W\d]\w*)\}")
"""`{name}` or `{{ name }}`. Other braces, such as those of JSON, are ordinary text."""

EXAMPLE_START, _EXAMPLE_MIDDLE, _EXAMPLE_END = "<example>\nInput: ", "\nOutput: ", "\n</example>"

# The slots of str.format, Jinja, string.Template and the % operator. JSON's keys are not slots.
_OPENING = r"(?:\{\{?[-\s]*+(?:\w++[.\[]['\"]?){0,3}|%\()"
_CLOSING = r"(?:['\"]?\]|[.\[!)]|:\S|[-\s]*+[}|])"

_LAST_TURN = {"role": "user", "content": "Input: {input}\nOutput:"}


def format_example(prompt: str, answer: str) -> str:
    return _format_example_verbatim(prompt.strip(), answer.strip())


def _format_example_verbatim(prompt: str, answer: str) -> str:
    return f"{EXAMPLE_START}{prompt}{_EXAMPLE_MIDDLE}{answer}{_EXAMPLE_END}"


def split_examples(text: str) -> tuple[str, list[tuple[str, str]]]:
    """A prompt's instructions, and the input and output of each of its worked examples."""
    first, *rest = text.split(EXAMPLE_START)
    instructions, examples = [first], []
    for piece in rest:
        body, closed, after = piece.partition(_EXAMPLE_END)
        prompt, whole, answer = body.rpartition(_EXAMPLE_MIDDLE)
        if closed and whole:
            examples.append((prompt, answer))
        instructions.append(after if closed and whole else EXAMPLE_START + piece)
    return "\n".join(filter(None, (part.strip("\n") for part in instructions))), examples


class RestrictedTaskFields(dict[str, Any]):
    """A task's fields. Environments and rewards read them all, and slots only the `fillable`."""

    fillable: frozenset[str] = frozenset()


def restrict_fillable_fields(task: Task, columns: Iterable[str]) -> Task:
    fields = RestrictedTaskFields(task.fields)
    fields.fillable = frozenset(columns)
    return replace(task, fields=fields) if task.fields else task


def get_fillable_fields(task: Task) -> Mapping[str, Any]:
    fields = task.fields
    if isinstance(fields, RestrictedTaskFields):
        return {name: value for name, value in fields.items() if name in fields.fillable}
    return fields


def find_placeholders(template: str) -> set[str]:
    """The names that our own agents would fill in."""
    return {found[1] or found[2] for found in PLACEHOLDER.finditer(template)}


def find_column_slots(template: str, columns: Iterable[str]) -> dict[str, str]:
    """Map each slot of any common syntax that names one of these columns to that column.

    Taking the worked examples out may join the two halves of a slot, so that text is read too.
    """
    found: dict[str, str] = {}
    for column in columns:
        if (name := str(column)) and name in template:
            slot = rf"{_OPENING}{re.escape(name)}{_CLOSING}|\${re.escape(name)}(?!\w)"
            for text in (template, split_examples(template)[0]):
                found |= dict.fromkeys(re.findall(slot, text), column)
    return found


def find_input_columns(tasks: Sequence[Task]) -> set[str]:
    """Those that only repeat the input, in every task that has them."""
    repeats: dict[str, bool] = {}
    for task in tasks:
        prompt = normalize("NFC", task.prompt)
        for name, value in task.fields.items():
            repeats[name] = repeats.get(name, True) and normalize("NFC", str(value)) == prompt
    return {name for name, same in repeats.items() if same}


@dataclass(frozen=True)
class PromptLayout:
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


def chat_to_prompt(text: str) -> str | None:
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
        _format_example_verbatim(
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
