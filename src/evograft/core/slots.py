"""Limits the columns that a prompt's slots are filled from to those that the start names.

Another column may hold the answer, as a worked solution does. An edit that named it would have it
filled from the sealed rows, and would score without solving anything.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unicodedata import normalize

from evograft.core.examples import apart
from evograft.core.task import Task
from evograft.core.text import PLACEHOLDER

# The slots of str.format, Jinja, string.Template and the % operator. JSON's keys are not slots.
_OPENING = r"(?:\{\{?[-\s]*+(?:\w++[.\[]['\"]?){0,3}|%\()"
_CLOSING = r"(?:['\"]?\]|[.\[!)]|:\S|[-\s]*+[}|])"


class Row(dict[str, Any]):
    """A task's fields. Environments and rewards read them all, and slots only the `fillable`."""

    fillable: frozenset[str] = frozenset()


def filling_only(task: Task, columns: Iterable[str]) -> Task:
    fields = Row(task.fields)
    fields.fillable = frozenset(columns)
    return replace(task, fields=fields) if task.fields else task


def fillable(task: Task) -> Mapping[str, Any]:
    fields = task.fields
    if isinstance(fields, Row):
        return {name: value for name, value in fields.items() if name in fields.fillable}
    return fields


def placeholders(template: str) -> set[str]:
    """The names that our own agents would fill in."""
    return {found[1] or found[2] for found in PLACEHOLDER.finditer(template)}


def slots(template: str, columns: Iterable[str]) -> dict[str, str]:
    """Map each slot of any common syntax that names one of these columns to that column.

    Taking the worked examples out may join the two halves of a slot, so that text is read too.
    """
    found: dict[str, str] = {}
    for column in columns:
        if (name := str(column)) and name in template:
            slot = rf"{_OPENING}{re.escape(name)}{_CLOSING}|\${re.escape(name)}(?!\w)"
            for text in (template, apart(template)[0]):
                found |= dict.fromkeys(re.findall(slot, text), column)
    return found


def input_columns(tasks: Sequence[Task]) -> set[str]:
    """Those that only repeat the input, in every task that has them."""
    repeats: dict[str, bool] = {}
    for task in tasks:
        prompt = normalize("NFC", task.prompt)
        for name, value in task.fields.items():
            repeats[name] = repeats.get(name, True) and normalize("NFC", str(value)) == prompt
    return {name for name, same in repeats.items() if same}
