"""The structure of a prompt: worked examples, placeholders and chat layout."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unicodedata import normalize

from evograft.core.attachments import message_text
from evograft.core.task import Task

# Worked examples

EXAMPLE_START, _EXAMPLE_MIDDLE, _EXAMPLE_END = "<example>\nInput: ", "\nOutput: ", "\n</example>"


def format_example(prompt: str, answer: str) -> str:
    return _format_example_verbatim(prompt.strip(), answer.strip())


def _format_example_verbatim(prompt: str, answer: str) -> str:
    return f"{EXAMPLE_START}{prompt}{_EXAMPLE_MIDDLE}{answer}{_EXAMPLE_END}"


def split_examples(text: str) -> tuple[str, list[tuple[str, str]]]:
    """Split a prompt into its instructions and the (input, output) pair of each worked example."""
    first, *rest = text.split(EXAMPLE_START)
    instructions, examples = [first], []
    for piece in rest:
        body, closed, after = piece.partition(_EXAMPLE_END)
        prompt, separator, answer = body.rpartition(_EXAMPLE_MIDDLE)
        if closed and separator:
            examples.append((prompt, answer))
        instructions.append(after if closed and separator else EXAMPLE_START + piece)
    return "\n".join(filter(None, (part.strip("\n") for part in instructions))), examples


# Placeholders

PLACEHOLDER = re.compile(r"\{\{\s*([^\W\d]\w*)\s*\}\}|\{([^\W\d]\w*)\}")
"""`{name}` or `{{ name }}`. Other braces, such as those of JSON, are ordinary text."""

# The slots of str.format, Jinja, string.Template and the % operator. JSON's keys are not slots.
_SLOT_START = r"(?:\{\{?[-\s]*+(?:\w++[.\[]['\"]?){0,3}|%\()"
_SLOT_END = r"(?:['\"]?\]|[.\[!)]|:\S|[-\s]*+[}|])"


def find_placeholders(template: str) -> set[str]:
    """Return the names of the placeholders that evograft's agents would fill in."""
    return {found[1] or found[2] for found in PLACEHOLDER.finditer(template)}


def find_column_slots(template: str, columns: Iterable[str]) -> dict[str, str]:
    """Map each slot, in any common template syntax, that names one of these columns to its column.

    The text without its worked examples is searched too, since removing one may join a split slot.
    """
    found: dict[str, str] = {}
    for column in columns:
        if (name := str(column)) and name in template:
            slot = rf"{_SLOT_START}{re.escape(name)}{_SLOT_END}|\${re.escape(name)}(?!\w)"
            for text in (template, split_examples(template)[0]):
                found |= dict.fromkeys(re.findall(slot, text), column)
    return found


def find_input_columns(tasks: Sequence[Task]) -> set[str]:
    """Return the columns that equal the task's input in every task that has them."""
    repeats: dict[str, bool] = {}
    for task in tasks:
        prompt = normalize("NFC", task.prompt)
        for name, value in task.fields.items():
            repeats[name] = repeats.get(name, True) and normalize("NFC", str(value)) == prompt
    return {name for name, same in repeats.items() if same}


class RestrictedTaskFields(dict[str, Any]):
    """A task's fields, of which only the `fillable` ones may be put in a prompt's slots.

    Environments and rewards can still read them all.
    """

    fillable: frozenset[str] = frozenset()


def restrict_fillable_fields(task: Task, columns: Iterable[str]) -> Task:
    """Return a copy of the task in which only these columns can fill a prompt's slots.

    Another column may hold the answer, as a worked solution does. An edit that named it would have
    it filled in from the sealed rows, and would score well without solving anything.
    """
    fields = RestrictedTaskFields(task.fields)
    fields.fillable = frozenset(columns)
    return replace(task, fields=fields) if task.fields else task


def get_fillable_fields(task: Task) -> Mapping[str, Any]:
    fields = task.fields
    if isinstance(fields, RestrictedTaskFields):
        return {name: value for name, value in fields.items() if name in fields.fillable}
    return fields


# Chat layout

_LAST_TURN = {"role": "user", "content": "Input: {input}\nOutput:"}


@dataclass(frozen=True)
class PromptLayout:
    """How a result was sent to the model when it was measured, so that it is used in the same way.

    Args:
        messages: The chat that `LLMAgent` sent, with its slots unfilled. Empty for other agents.
        fields: The slots that were filled from a task's columns.
        input_fields: Those of `fields` that hold the task's input.
        solver: The class name of the solver, if there was one.
    """

    messages: tuple[Mapping[str, str], ...] = ()
    fields: tuple[str, ...] = ()
    input_fields: tuple[str, ...] = ()
    solver: str | None = None

    @property
    def has_turns(self) -> bool:
        """Whether worked examples were separate chat turns, which a single text cannot express."""
        return len(self.messages) > 1


def chat_to_prompt(text: str) -> str | None:
    """Convert a chat that was exported as JSON back to its prompt. Return None for other text."""
    try:
        chat = json.loads(text) if text.lstrip().startswith("[") else []
    except (ValueError, RecursionError):
        return None
    if not _is_alternating_chat(chat) or chat[-1] != _LAST_TURN:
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


def _is_alternating_chat(chat: Sequence[object]) -> bool:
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


def distinctive_text(task: Task) -> str:
    """Return the text by which a task is recognised in a prompt, a file or another task.

    That is its prompt or, for a chat, the user's longest turn. Nobody quotes a whole transcript,
    and its system message is often shared.
    """
    turns = [message_text(each) for each in task.messages if each["role"] == "user"]
    return max(turns, key=len, default=task.prompt)
