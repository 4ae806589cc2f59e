"""The structure of a prompt: worked examples, placeholders and chat layout."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from unicodedata import normalize

from evograft.core.attachments import message_text
from evograft.core.task import SYSTEM_ROLES, RowFields, Task
from evograft.core.templates import PLACEHOLDER, Template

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

# The slots of str.format, Jinja, string.Template and the % operator. JSON's keys are not slots.
_SLOT_START = r"(?:\{\{?[-\s]*+(?:\w++[.\[]['\"]?){0,3}|%\()"
_SLOT_END = r"(?:['\"]?\]|[.\[!)]|:\S|[-\s]*+[}|])"


def find_placeholders(template: str) -> set[str]:
    """Return the names of the placeholders that evograft's agents would fill in."""
    return {found[1] or found[2] for found in PLACEHOLDER.finditer(template)}


def read_template(text: str, syntax: str | None = None) -> Template:
    """Return a prompt's template. Braces in its worked examples alone do not make it one."""
    template = Template.read(split_examples(text)[0], syntax)
    return Template.read(text, template.syntax) if template.is_strict else template


def find_column_slots(template: str, columns: Iterable[str]) -> dict[str, str]:
    """Map each slot, in any common template syntax, that names one of these columns to its column.

    The text without its worked examples is searched too, since removing one may join a split slot.
    """
    columns = list(columns)
    found = read_template(template).find_columns(columns)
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


@dataclass(frozen=True)
class PromptFormat:
    """How every version of a prompt is filled in and sent. The start decides it, for a whole run.

    Args:
        template: The start's syntax and tags.
        role: The role that the instructions are sent in, `system` or `user`.
        columns: Those that may fill a slot. Another may hold the answer, as a worked solution
            does, and an edit that named it would score well without solving anything.
    """

    template: Template
    role: str
    columns: frozenset[str]

    @classmethod
    def read(cls, start: str, task: Task, role: str, syntax: str | None = None) -> PromptFormat:
        """Return the format that a task carries, or else that of this start."""
        if isinstance(task.fields, FormattedFields):
            return task.fields.format
        template = read_template(start, syntax)
        columns = {*template.find_columns(task.fields).values(), *find_placeholders(start)}
        return cls(template, role, frozenset(columns))

    def attach(self, task: Task) -> Task:
        """Return a copy of the task that carries this format to whichever agent answers it."""
        fields = FormattedFields(task.fields)
        fields.format, fields.attached = self, getattr(task.fields, "attached", ())
        return replace(task, fields=fields)

    def slot_values(self, task: Task) -> dict[str, Any]:
        values = {name: value for name, value in task.fields.items() if name in self.columns}
        # An image is sent itself, and its file's name may give the answer away.
        values |= dict.fromkeys(values.keys() & {*getattr(task.fields, "attached", ())}, "")
        if self.template.syntax != "plain":
            values |= {n: _without_marks(v) for n, v in values.items() if _OPTIONS.search(str(n))}
        if "input" in values and self.template.syntax != "plain":
            # `{input}` is the column if that is an object, or if another slot holds the task.
            others = {*self.template.find_columns(values).values()} - {"input"}
            if isinstance(values["input"], Mapping) or any(
                holds_text(values[name], task.question) for name in others
            ):
                return values
        return values | {"input": task.question}

    def fill(self, text: str, task: Task) -> str:
        return self.template.fill(text, self.slot_values(task))

    def places_input(self, text: str, task: Task) -> bool:
        """Return whether a slot in the text holds the task's input."""
        values = self.slot_values(task)
        placed = [values[name] for name in find_placeholders(text) & values.keys()]
        placed += Template.read(text, self.template.syntax).read_values(values)
        return any(holds_text(value, task.question) for value in placed)


class FormattedFields(dict[str, Any]):
    """A task's fields, with the format of its prompt. Environments and rewards read them all."""

    format: PromptFormat
    attached: Sequence[str]  # the columns that are sent as images


_OPTIONS = re.compile(r"(?i)choices|options|endings|alternatives|candidates|answers")
_MARK = re.compile(r"(?i)correct|right|gold|score|explanation|rationale|feedback|is_?answer")


def _without_marks(cell: Any) -> Any:
    """Drop the keys of a list's options that say which is right."""
    options = cell
    if isinstance(cell, str) and cell.startswith("[") and _MARK.search(cell):
        with suppress(ValueError, RecursionError):
            options = json.loads(cell)
    if not (isinstance(options, list) and all(isinstance(each, Mapping) for each in options)):
        return cell
    return [{k: v for k, v in each.items() if not _MARK.search(str(k))} for each in options]


def holds_text(value: Any, text: str) -> bool:
    """Return whether a cell, or a part of a nested one, is this text once both are normalised."""
    if normalize("NFC", str(value)) == normalize("NFC", text):
        return True
    parts = value.values() if isinstance(value, Mapping) else value
    return isinstance(value, Mapping | list) and any(holds_text(part, text) for part in parts)


# Chat layout

PROMPT_ROLES = ("system", "user")
LAST_TURN_START, LAST_TURN_END = '<message role="user">\n', "\n</message>"
_LABELLED_TURN = {"role": "user", "content": "Input: {input}\nOutput:"}


@dataclass(frozen=True)
class PromptLayout:
    """How a result was sent to the model when it was measured, so that it is used in the same way.

    Args:
        messages: The chat that `LLMAgent` sent, with its slots unfilled. Empty for other agents.
        fields: The slots that were filled from a task's columns.
        input_fields: Those of `fields` that hold the task's input.
        solver: The class name of the solver, if there was one.
        role: The role that the instructions were sent in, `system` or `user`.
        syntax: That of the template: `jinja`, `mustache`, `format` or `plain`.
        task_format: How an input was made from a row, if that took more than one column's text.
    """

    messages: tuple[Mapping[str, str], ...] = ()
    fields: tuple[str, ...] = ()
    input_fields: tuple[str, ...] = ()
    solver: str | None = None
    role: str = "user"  # these defaults are what a result that lacks the fields was measured with
    syntax: str = "plain"
    task_format: Mapping[str, Any] | None = None

    @property
    def has_turns(self) -> bool:
        """Whether it has worked examples or a user's template as turns, unlike a single text."""
        turns = [message["content"] for message in self.messages]
        return len(turns) > 2 or (len(turns) == 2 and turns[1] != "{input}")


def split_last_turn(text: str) -> tuple[str, str | None]:
    """Split a prompt into its instructions and, if it has one, the template of the user's turn."""
    before, opened, rest = text.rpartition(LAST_TURN_START)
    turn, closed, after = rest.rpartition(LAST_TURN_END)
    if not (opened and closed):
        return text, None
    return "\n".join(filter(None, [before.strip("\n"), after.strip("\n")])), turn


def read_chat(text: str) -> list[dict[str, Any]] | None:
    """Return the messages of a prompt that is written as a chat in JSON, or else None."""
    try:
        chat = json.loads(text) if text.lstrip().startswith("[") else None
    except (ValueError, RecursionError):
        return None
    is_chat = chat and all(isinstance(m, dict) and {"role", "content"} <= m.keys() for m in chat)
    return chat if is_chat else None


def is_chat_file(text: str) -> bool:
    """Return whether a text is a chat in JSON, alone or under `messages`."""
    return bool(read_chat(text) or re.match(r'\s*\{.{0,2000}?"messages"\s*:\s*\[', text, re.DOTALL))


def chat_role(text: str) -> str | None:
    """Return the role in which a chat in JSON has its instructions, or None for other text."""
    if not (chat := read_chat(text)):
        return None
    return "user" if chat[-1] == _LABELLED_TURN else "system"


def chat_to_prompt(text: str) -> str | None:
    """Convert a chat in JSON to the prompt that is sent as that chat. Return None for other text.

    The chat may have a system message, then pairs of turns, and then the user's last turn.
    """
    chat = read_chat(text)
    if not chat or not all(isinstance(message["content"], str) for message in chat):
        return None
    has_system = chat[0]["role"] in SYSTEM_ROLES
    if any(m["role"] != ("user", "assistant")[n % 2] for n, m in enumerate(chat[has_system:])):
        return None
    instructions = chat[0]["content"] if has_system else ""
    turns = [message["content"] for message in chat[has_system:]]
    last = turns.pop() if len(turns) % 2 else "{input}"
    if chat[-1] == _LABELLED_TURN and turns and not has_system:
        instructions, found, first = turns[0].rpartition("\n\nInput: ")
        turns[0], last = found.lstrip() + first, "{input}"
        if not all(
            each.startswith("Input: ") and each.endswith("\nOutput:") for each in turns[::2]
        ):
            return None
        turns[::2] = [each.removeprefix("Input: ").removesuffix("\nOutput:") for each in turns[::2]]
    examples = map(_format_example_verbatim, turns[::2], turns[1::2])
    prompt = "\n".join(filter(None, [instructions, *examples]))
    if last == "{input}":
        return prompt
    return f"{prompt}\n\n{LAST_TURN_START}{last}{LAST_TURN_END}".lstrip("\n")


def distinctive_text(task: Task) -> str:
    """Return the text by which a task is recognised in a prompt, a file or another task.

    That is its prompt or, for a chat, the user's longest turn. Nobody quotes a whole transcript,
    and its system message is often shared.
    """
    fields = task.fields
    if isinstance(fields, RowFields) and not task.messages and fields.question in task.prompt:
        return fields.question  # without the context and options, which rows may share
    turns = [message_text(each) for each in task.messages if each["role"] == "user"]
    return max(turns, key=len, default=task.prompt)
