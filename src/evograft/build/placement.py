"""Finds which of a row's columns a start writes out itself, and how it labels the options."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from evograft.core.errors import InputError
from evograft.core.prompts import find_column_slots, read_template
from evograft.core.task import Task
from evograft.dataloader.cells import get_cell, is_empty, parse_cell, replace_cell
from evograft.dataloader.options import SHOWN_LABELS, list_keys, read_options
from evograft.dataloader.task_format import PROMPTFOO_VARS, TaskFormat, find_source

SAMPLE = 20  # rows that the start is filled with
_ASKS_FOR_PLACE = re.compile(r"(?i)\b(?:index|indices|number|position|integer|digit)\b")


class StartSlots:
    """The slots of a start. To name a column is not to send it, as `{% if context %}` shows.

    Args:
        syntax: The start's template syntax, unless that is to be detected.
        is_filled_here: False if the user's own code fills the start. Every slot is then trusted.
    """

    def __init__(self, start: str, syntax: str | None, is_filled_here: bool) -> None:
        self._start, self._is_filled_here = start, is_filled_here
        self._template = read_template(start, syntax)

    def find_named(self, columns: Iterable[str], prompt: str) -> set[str]:
        """Return those that the start names, of the prompt column and some others.

        `{input}` is the task. It is a column only beside the prompt's own slot, as in Alpaca.
        """
        names = {_slot_name(name): name for name in (prompt, *columns)}
        slots = {*find_column_slots(self._start, names).values()}
        if prompt == "input" or not (self._is_filled_here and _slot_name(prompt) in slots):
            slots.discard("input")
        return {names[slot] for slot in slots}

    def find_placed(self, form: TaskFormat, tasks: Sequence[Task]) -> set[str]:
        """Return the columns of a format whose cells the start writes out. Options go together."""
        columns = [*form.context, *form.options, *filter(None, [form.system])]
        named = self.find_named(columns, form.prompt)
        placed = {name for name in named if self._writes(name, tasks)}
        return placed if placed >= {*form.options} else placed - {*form.options}

    def find_gold_form(self, form: TaskFormat, tasks: Sequence[Task]) -> str | None:
        """Return how a reply will name one of the placed options, or None for as the gold does."""
        shown: Counter[str] = Counter()
        for task in tasks[:SAMPLE]:
            source, text = find_source(task), self._fill(task, task.fields) or ""
            if source and (options := read_options(source.row, form.options)):
                for kind in SHOWN_LABELS:
                    pairs = zip(list_keys(options, kind), options, strict=False)
                    shown[kind] += all(_is_labelled(text, key, each) for key, (_, each) in pairs)
        if shown.total():
            kind = max(SHOWN_LABELS, key=shown.__getitem__)
            return None if form.gold_is == "text" and kind.startswith("index") else kind
        is_index = form.gold_is in ("index0", "index1")
        is_asked = not self._is_filled_here or _ASKS_FOR_PLACE.search(self._start)
        return "text" if is_index and not is_asked else None

    def _writes(self, column: str, tasks: Sequence[Task]) -> bool:
        """Return whether the filled start changes with the text of a column's cells."""
        name = column if get_cell(tasks[0].fields, column) is not None else _slot_name(column)
        having = (task for task in tasks if not is_empty(get_cell(task.fields, name)))
        sample = [*islice(having, SAMPLE)]
        for task in sample:
            other = replace_cell(task.fields, name, _alter(get_cell(task.fields, name)))
            if (text := self._fill(task, task.fields)) is None or text != self._fill(task, other):
                return True
        return not sample

    def _fill(self, task: Task, fields: Mapping[str, Any]) -> str | None:
        if not self._is_filled_here:
            return None
        try:
            return self._template.fill(self._start, {"input": task.question, **fields})
        except InputError:  # `check_slots` reports it
            return None


def _slot_name(column: str) -> str:
    return str(column).removeprefix(f"{PROMPTFOO_VARS}.")


def _is_labelled(text: str, label: str, option: str) -> bool:
    before = re.compile(rf"(?i)(?<!\w){re.escape(label)}(?:[^\w\n]{{1,6}}|\W{{1,3}}\n)\Z")
    places = islice(re.finditer(re.escape(option[:100]), text), 1_000)
    return any(before.search(text, max(0, at.start() - 20), at.start()) for at in places)


def _alter(cell: Any) -> Any:
    """Return a cell of the same shape and length, with other letters and digits."""
    if isinstance(cell, Mapping):
        return {key: _alter(each) for key, each in cell.items()}
    if isinstance(cell, list | tuple):
        return [*map(_alter, cell)]
    if isinstance(cell, int | float):
        return cell + 1
    if isinstance(parsed := parse_cell(cell), list | dict):
        return json.dumps(_alter(parsed), default=str)
    return re.sub(r"\S", lambda found: "2" if found[0] == "1" else "1", str(cell))
