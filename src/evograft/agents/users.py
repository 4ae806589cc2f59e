"""The users that answer a `ToolAgent`: one that follows a script, and one that a model plays."""

from __future__ import annotations

import re
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evograft.core.attachments import message_text
from evograft.core.errors import InputError
from evograft.core.task import Task
from evograft.core.text import one_line, tag_block
from evograft.dataloader import cells
from evograft.dataloader.task_format import TaskFormat, find_source
from evograft.models import Model

MAX_CELL_CHARS = 100_000
UNMISTAKABLE_CHARS = 40  # a shorter text may stand in a prompt by chance
PREVIEWED_OPENING = "[the user's first message]"

_PLAY = """\
You are a person who is talking to an assistant. Your situation is in <scenario>, which the \
assistant cannot see. Write your next message, and nothing else.
- Speak for yourself, briefly and in your own words. Never do the assistant's work.
- Say what you want, and give details when you are asked for them or the scenario says so.
- Keep to the scenario. If you are asked for something that it does not tell you, you do not know.
- Once the assistant has reported all that you wanted as done, or cannot help, reply with <end/> \
alone, and no thanks. If it is still waiting for your answer or consent, give that instead."""
_LIST_START = re.compile(r"\[\s*[\"'“‘{[]")  # noqa: RUF001
_END = re.compile(r"<end\s*/?>|###STOP###", re.IGNORECASE)  # tau-bench's scenarios name the second


class ColumnUser:
    """A user whose part is in a column of each task, which the agent is never shown.

    If that column is the task's prompt, the user writes the first message too.
    """

    column: str

    def next_message(self, task: Task, said: Sequence[str], sent: int) -> str | None:
        """Return the user's next message, or None to end.

        `said` has the messages so far, the user's and the agent's in turn. `sent` counts this
        user's own among them, since the task's prompt and the environment's turns are not.
        """
        raise NotImplementedError

    def read(self, task: Task) -> Any:
        cell = cells.get_cell(task.fields, self._find_column(task))
        return cell.strip() if isinstance(cell, str) else cell

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuse a column that no task has, or that is too long in one."""
        given = [cell for task in tasks if not cells.is_empty(cell := self.read(task))]
        if tasks and not given and self._find_column(tasks[0]) not in tasks[0].fields:
            names = one_line(", ".join(map(str, tasks[0].fields)), 600) or "none"
            raise InputError(
                f"No task has the user's column, {self.column!r}. Name one of: {names}."
            )
        if any(len(cells.cell_to_text(each)) > MAX_CELL_CHARS for each in given):
            raise InputError(
                f"A task's {self.column!r} is past the limit of {MAX_CELL_CHARS:,} characters. "
                "Shorten it."
            )

    def withhold(self, form: TaskFormat) -> TaskFormat:
        """Return a format that sends neither the column, nor a part of it, nor what holds it."""
        ours = f"{self.column.strip()}.".casefold()
        names = {name: f"{str(name).strip()}.".casefold() for name in form.sent}
        return form.without(
            {n for n, e in names.items() if e.startswith(ours) or ours.startswith(e)}
        )

    def hide(self, task: Task) -> Task:
        """Return the task with the column in none of its fields, and not joined to its prompt."""
        source = find_source(task)
        if source and (form := self.withhold(source.format)) != source.format:
            remade = form.make_task(source.row, source.folder, task.group)
            task = source.keep_additions(task, remade)
        fields: Any = copy(task.fields) if isinstance(task.fields, dict) else {}
        fields.clear()  # a copy, since a subclass of `dict` carries the prompt's format
        fields.update(cells.replace_cell(task.fields, self._find_column(task)))
        return replace(task, fields=fields)

    def opening(self, task: Task, first: str | None = None) -> str | None:
        """If the prompt holds the column, return it with `first` or the user's opening instead."""
        if cells.is_empty(cell := self.read(task)):
            return None
        prompt, text = self.hide(task).prompt, cells.cell_to_text(cell).strip()
        if prompt.strip() and not self._stands_in(prompt, text):
            return None
        if not (first := first or self.next_message(task, [], 0)):
            raise ConnectionError(f"The user of {self.column!r} did not open the conversation.")
        return prompt.replace(text, first) if prompt.strip() else first

    def _stands_in(self, prompt: str, text: str) -> bool:
        is_whole = f"\n{prompt.strip()}".endswith((f"\n{text}", f": {text}"))
        return is_whole or (len(text) >= UNMISTAKABLE_CHARS and text in prompt)

    def _find_column(self, task: Task) -> str:
        wanted = self.column.strip().casefold()
        return next((e for e in task.fields if str(e).strip().casefold() == wanted), self.column)


@dataclass(frozen=True)
class ScriptedUser(ColumnUser):
    """Answers each of the agent's replies with the next message in a column of the task.

    Args:
        column: Holds a list of texts, a chat whose user turns are taken, or one text.

    Example:
        ToolAgent(model, "shop", user=ScriptedUser("follow_ups"))
    """

    column: str

    def __str__(self) -> str:
        return f"scripted user from {self.column!r}"

    def check(self, tasks: Sequence[Task]) -> None:
        super().check(tasks)
        for cell in map(cells.parse_cell, map(self.read, tasks)):
            if isinstance(cell, str) and _LIST_START.match(cell):
                raise InputError(
                    f"A list in {self.column!r} cannot be read: {one_line(cell)}. Write it as "
                    'JSON, like ["first", "second"].'
                )

    def next_message(self, task: Task, said: Sequence[str], sent: int) -> str | None:
        items = cells.list_items(self.read(task))
        chat = [
            message
            for item in items
            for message in cells.read_chat([item] if cells.is_chat([item]) else item, Path())
        ]
        texts = (message_text(each).strip() for each in chat if each["role"] == "user")
        return next(iter([*filter(None, texts)][sent:]), None)

    def _stands_in(self, prompt: str, text: str) -> bool:
        """One later message may well repeat the first."""
        return isinstance(cells.parse_cell(text), list) and text in prompt


@dataclass(frozen=True)
class SimulatedUser(ColumnUser):
    """Has a model play the user, from a scenario that the agent never sees.

    Args:
        model: Writes the user's messages. In a run, its calls count against the budget.
        column: Holds the scenario: who the user is, what they want and what they know.

    Example:
        ToolAgent(model, "shop", user=SimulatedUser(openai_compatible("gpt-6.1-terra"), "scenario"))
    """

    model: Model
    column: str

    def __post_init__(self) -> None:
        if not isinstance(self.model, Model):
            raise InputError(
                f"SimulatedUser takes a model, such as openai_compatible(...), "
                f"not {self.model!r:.60}."
            )

    def __str__(self) -> str:
        return f"user that {self.model.name} plays from {self.column!r}"

    def next_message(self, task: Task, said: Sequence[str], sent: int) -> str | None:
        if cells.is_empty(scenario := self.read(task)):
            return None
        # The agent's text must not be able to pass for the user's, or for the scenario.
        turns = (
            tag_block(("you", "assistant")[n % 2], text.replace("</", "< /") or "...")
            for n, text in enumerate(said)
        )
        blocks = [tag_block("scenario", cells.cell_to_text(scenario), MAX_CELL_CHARS), *turns]
        closing = "Write your next message, or <end/>." if said else "Write your first message."
        reply = self.model("\n\n".join([_PLAY, *blocks, closing]))
        if not (text := re.sub(r"</?you>", "", reply).strip()):
            raise ConnectionError("The user's model wrote nothing. Raise its max_tokens.")
        return None if _END.search(text) else text
