"""`TaskFormat`, which turns a row into the task that the model is sent."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evograft.core.attachments import Attachment, add_text, load_file, message_text
from evograft.core.chat import Message
from evograft.core.errors import InputError
from evograft.core.task import SYSTEM_ROLES, RowFields, Task
from evograft.core.text import one_line
from evograft.dataloader import cells
from evograft.dataloader.cells import cell_to_text, get_cell, is_empty
from evograft.dataloader.options import (
    Options,
    are_usable,
    gold_letters,
    letter_options,
    list_keys,
    read_options,
    shuffle_options,
)

Row = Mapping[str, Any]
PROMPTFOO_VARS = "vars"
ASSERTIONS = re.compile(r"assert|__expected\d*")
"""The columns that hold promptfoo's assertions."""


@dataclass(frozen=True)
class TaskFormat:
    """Which columns of a row are sent, and as what. A name may be nested, as `inputs.question`.

    The text of a task is each `context` column under its name, the prompt, and lettered options.
    """

    prompt: str
    gold: str | None = None
    context: Sequence[str] = ()
    options: Sequence[str] = ()  # one column that lists them, or a column for each
    distractors: Sequence[str] = ()  # wrong answers, which are mixed with the gold as options
    images: Sequence[str] = ()
    files: Sequence[str] = ()
    system: str | None = None  # a column with each row's system message
    gold_is: str | None = None  # how the gold names an option, or else "assertions" or "reply"
    is_chat: bool = False  # the prompt column holds messages
    is_nested: bool = False  # the prompt or the gold is a nested field
    labels_prompt: bool = False  # the prompt is under its name too, as a hypothesis has to be
    drops_system: bool = False  # the start takes the place of the rows' system message
    prompt_is_slot: bool = False  # the start's slot for the prompt column takes the whole text
    placed_options: Sequence[str] = ()  # options that the start writes out itself
    gold_as: str | None = None  # how the start has a reply name one of those

    @property
    def sent(self) -> list[str]:
        """The columns that are sent beside the prompt."""
        system = [self.system] if self.system and not self.drops_system else []
        others = *self.context, *self.options, *self.distractors, *self.images, *self.files
        return [name for name in (*system, *others) if name != self.prompt]

    @property
    def is_plain(self) -> bool:
        """Whether a task is just the text of one column, with the cell of another as its gold."""
        return self == TaskFormat(self.prompt, self.gold)

    @property
    def is_joined(self) -> bool:
        """Whether a task's text is joined from several columns."""
        return bool(self.context or self.options or self.distractors)

    def without(self, columns: Collection[str]) -> TaskFormat:
        """Return a format that sends none of these columns. Options go all together."""
        kept: dict[str, Any] = {
            role: tuple(name for name in getattr(self, role) if name not in columns)
            for role in ("context", "images", "files")
        }
        if any(name in columns for name in (*self.options, *self.distractors)):
            kept |= {"options": (), "distractors": (), "gold_is": None}
        kept["labels_prompt"] = self.labels_prompt and bool(kept["context"])
        return replace(self, system=None if self.system in columns else self.system, **kept)

    def make_task(self, row: Row, folder: Path, group: str | None = None) -> Task:
        """Make a row's task. The paths in it are relative to `folder`."""
        chat, gold = self._read_chat_and_gold(row, folder)
        options = self._read_options(row)
        gold, choices = self._name_option(gold, options or self._read_placed_options(row))
        question = message_text(chat[-1])
        context = {name: _format_context(get_cell(row, name)) for name in self.context}
        lettered = letter_options(options)
        before = "".join(f"{_heading(name)}: {text}\n\n" for name, text in context.items() if text)
        before += f"{_heading(self.prompt)}: " * self.labels_prompt
        after = "".join(f"\n{letter}. {text}" for letter, text in lettered.items())
        if before or after:
            chat[-1] = add_text(chat[-1], before, after and f"\n{after}")
        images, files = self._read_attachments(row, folder)

        fields = RowFields(self._list_fields(row, message_text(chat[-1])))
        fields.question, fields.options, fields.attached = question, choices, self.images
        # In sorted order, since a question with its options shuffled is the same task.
        listed = "\n".join(sorted(lettered.values()))
        fields.sent = context | ({"its options": listed} if lettered else {})
        is_chat = self.is_chat or len(chat) > 1
        task = Task(
            "" if is_chat else message_text(chat[-1]), gold, group, fields,
            messages=chat if is_chat else (), images=images, files=files,
        )  # fmt: skip
        fields.source = TaskSource(self, row, folder, task.prompt, task.gold)
        return task

    def make_input(self, prompt: Any, given: Row, folder: Path) -> Task:
        """Make a task with no gold from a new input, and the other columns `given` by name."""
        form = replace(self, gold=None, gold_is=None, is_nested=False, distractors=())
        if self.distractors or (self.options[1:] and given.keys() & {"options", "choices"}):
            form = replace(form, options=("choices" if "choices" in given else "options",))
        row = {**given, self.prompt: prompt}
        by_heading = {_heading(name).casefold(): cell for name, cell in given.items()}
        for name in form.sent:
            if (cell := get_cell(given, name)) is None and name not in given:
                if (key := _heading(name).casefold()) not in by_heading:
                    raise InputError(
                        f"The run sent {', '.join(map(repr, form.sent))} with each input. Pass "
                        f"each by name, as in agent(text, {key.replace(' ', '_')}=...), or pass "
                        "Task(text) if the text is complete."
                    )
                cell = by_heading[key]
            row[name] = cell
        return form.make_task(row, folder)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> TaskFormat:
        """Rebuild a format from the JSON that a run's result holds."""
        values: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in record.items()
        }
        return cls(**values)

    def template(self) -> str:
        """Return the text of a task, with a slot in place of each cell."""
        lines = [f"{_heading(name)}: {{{name}}}" for name in self.context]
        lines.append(f"{_heading(self.prompt)}: " * self.labels_prompt + f"{{{self.prompt}}}")
        options = ["A. {first option}\nB. {second option}"] * bool(self.options or self.distractors)
        return "\n\n".join([*lines, *options])

    def _read_chat_and_gold(self, row: Row, folder: Path) -> tuple[list[Message], Any]:
        cell = "" if self.prompt in self.images else _require(row, self.prompt)
        chat: list[Message] = [{"role": "user", "content": cell_to_text(cell)}]
        reply = None
        if self.is_chat:
            chat = cells.read_chat(cell, folder)
            if self.gold_is == "reply":  # what the user says after the last reply is not needed
                while len(chat) > 1 and chat[-1]["role"] == "user":
                    chat.pop()
            if len(chat) > 1 and chat[-1]["role"] == "assistant":
                reply = chat.pop()
        if self.system and not is_empty(system := get_cell(row, self.system)):
            chat.insert(0, {"role": "system", "content": cell_to_text(system)})
        if self.drops_system and len(chat) > 1 and chat[0]["role"] in SYSTEM_ROLES:
            del chat[0]
        if self.gold_is == "reply":
            if not reply or not (text := cells.read_reply(reply)).strip():
                raise InputError(
                    "Its chat has no reply of the assistant's to be the gold answer. Add one, or "
                    "delete the row."
                )
            return chat, text
        if self.gold_is == "assertions":
            return chat, _read_assertions(row)
        gold = None if self.gold is None else _require(row, self.gold)
        if self.is_chat and cells.is_chat(gold):
            gold = cells.read_reply(cells.read_chat(gold, folder)[-1])
        return chat, cell_to_text(gold) if isinstance(gold, str) else gold

    def _read_options(self, row: Row) -> Options:
        if self.distractors and self.gold:
            return shuffle_options(row, self.distractors, self.gold)
        options = read_options(row, self.options) if self.options else []
        if options and not are_usable(options):
            raise InputError(
                f"It needs 2 to 26 options, none of them blank, in {self.options[0]!r}. Correct "
                "it, or delete the row."
            )
        return options

    def _read_placed_options(self, row: Row) -> Options:
        return read_options(row, self.placed_options) if self.placed_options and self.gold else []

    def _name_option(self, gold: Any, options: Options) -> tuple[Any, dict[str, str]]:
        """Return the gold as a reply will name it, and the options if that is by their letters."""
        lettered = letter_options(options)
        if not (options and self.gold_is):
            return gold, lettered
        if not (letters := gold_letters(gold, options, self.gold_is)):
            raise InputError(
                f"Its gold answer, {gold!r:.60}, names none of its {len(options)} options. "
                "Correct it, or delete the row."
            )
        keys = dict(zip(lettered, list_keys(options, self.gold_as or "letter"), strict=True))
        if self.gold_as != "text" and all(key.upper() == each for each, key in keys.items()):
            return letters, lettered
        return ", ".join(keys[letter] for letter in letters.split(", ")), {}

    def _read_attachments(
        self, row: Row, folder: Path
    ) -> tuple[list[Attachment], list[Attachment]]:
        items = (each for name in self.images for each in cells.list_items(get_cell(row, name)))
        images, files = [cells.read_image(each, folder) for each in items], {}
        for column in self.files:
            for name, path in cells.list_named_files(get_cell(row, column), folder).items():
                if cells.IMAGE_NAME.search(name):
                    images.append(cells.read_image(path, Path()))
                else:
                    files[name] = load_file(path)
        if len({file.name for file in files.values()}) < len(files):
            files = {name: replace(file, name=name) for name, file in files.items()}
        return images, [*files.values()]

    def _list_fields(self, row: Row, text: str) -> Row:
        """Return the columns that a slot or the user's own code may read, without the gold."""
        if self.gold_is == "assertions":
            row = {name: cell for name, cell in row.items() if not ASSERTIONS.fullmatch(str(name))}
        if self.gold is not None and self.gold != self.prompt:  # a chat is replaced below
            row = cells.replace_cell(row, self.gold)
        if self.is_chat or self.prompt_is_slot:
            row = cells.replace_cell(row, self.prompt, text)
        for name in self.images:  # the task holds their content, and need not hold it twice
            items = cells.list_items(get_cell(row, name))
            if not all(isinstance(each, str) and len(each) < 4_096 for each in items):
                row = cells.replace_cell(row, name)
        if self.is_nested and self.prompt.startswith(f"{PROMPTFOO_VARS}."):
            rest = {name: cell for name, cell in row.items() if name != PROMPTFOO_VARS}
            row = rest | cells.parse_cell(row[PROMPTFOO_VARS])  # its templates name them bare
        return row


@dataclass(frozen=True)
class TaskSource:
    """The row and the format that a task was made from, with the prompt and the gold it got."""

    format: TaskFormat
    row: Row
    folder: Path
    prompt: str
    gold: Any

    def keep_additions(self, task: Task, remade: Task) -> Task:
        """Return `remade` with the weight, slices, images and files that were added to `task`."""
        if task.weight is not None or task.slices:
            remade = replace(remade, weight=task.weight, slices=task.slices)
        if self.format.images or self.format.files or not (task.images or task.files):
            return remade
        return replace(remade, images=task.images, files=task.files)


def find_source(task: Task) -> TaskSource | None:
    """Return what a task was made from, unless it is from no row or has been changed since."""
    source: TaskSource | None = getattr(task.fields, "source", None)
    return source if source and (source.prompt, source.gold) == (task.prompt, task.gold) else None


def _require(row: Row, column: str) -> Any:
    if is_empty(cell := get_cell(row, column)):
        raise InputError(
            f"It has nothing in the column {column!r}: {one_line(repr(dict(row)), 120)}. "
            "Fill it in, or delete the row."
        )
    return cell


def _heading(column: str) -> str:
    name = str(column).rstrip(".").rpartition(".")[2]
    return " ".join(name.replace("_", " ").split()).capitalize()


def _format_context(cell: Any) -> str:
    """Write a cell as text. A list of passages becomes paragraphs."""
    if is_empty(cell):
        return ""
    if isinstance(cell, list | tuple) and all(isinstance(each, str) for each in cell):
        return "\n\n".join(map(cell_to_text, cell))
    return cell_to_text(cell).strip()


def _read_assertions(row: Row) -> dict[str, Any]:
    items = [*cells.list_items(row.get("assert"))]
    for name, cell in row.items():
        if name != "assert" and ASSERTIONS.fullmatch(str(name)) and not is_empty(cell):
            items.append(cell_to_text(cell))
    if not items:
        raise InputError("It has no assertion, so nothing can score it. Add one, or delete it.")
    threshold = row.get("threshold", row.get("__threshold"))
    return {"assert": items} | ({} if is_empty(threshold) else {"threshold": threshold})
