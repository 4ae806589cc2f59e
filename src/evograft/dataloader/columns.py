"""Decides which column is which, and makes tasks of rows."""

from __future__ import annotations

import json
import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from evograft.core.artifact import digest
from evograft.core.errors import InputError, unknown_name
from evograft.core.task import Task
from evograft.core.text import one_line
from evograft.dataloader.limits import check_cells
from evograft.dataloader.roles import NO_COLUMN

REQUESTS = {"question", "prompt", "instruction", "problem"}
PROMPTS = REQUESTS | {"input", "text", "query", "sentence", "utterance", "message"}
ANSWERS = {"answer", "gold", "output", "target", "expected", "reference", "completion"} | {
    "correct answer",
    "expected answer",
    "expected output",
    "gold answer",
    "ground truth",
}
LABELS = {"label", "label text", "category", "intent", "class", "sentiment", "solution", "response"}
"""Gold only where no column is named like an answer: beside one, they describe it."""

Rows = Iterable[Mapping[str, Any]]


def infer_columns(
    rows: Rows, prompt: str | None = None, gold: str | None = None
) -> tuple[str, str | None]:
    """The prompt and gold columns, as the rows spell them. Refuses if either is in doubt.

    The gold column is None if no column looks like one.
    """
    columns = _columns(_listed(rows))
    prompt, golds = _candidates(columns, prompt, gold)
    if len(golds) > 1:
        raise _in_doubt("gold", columns)
    return prompt, golds[0] if golds else None


def tasks_from(
    rows: Rows, *, prompt: str | None = None, gold: str | None = None, group: str | None = None
) -> list[Task]:
    """One task for each row. `prompt`, `gold` and `group` name columns.

    A prompt or gold column that is left out is inferred. With no clear gold column, the tasks
    have no gold answers. `group="none"` makes each row a group of its own, so that a run does not
    split by identifiers or by date.
    """
    listed = _listed(rows)
    columns = _columns(listed)
    prompt, golds = _candidates(columns, prompt, gold)
    gold = golds[0] if len(golds) == 1 else None
    apart = group == NO_COLUMN and NO_COLUMN not in columns
    group = None if group is None or apart else _named(group, columns)
    tasks = [_task(row, number, prompt, gold, group) for number, row in enumerate(listed, 1)]
    return (
        [replace(t, group=digest([n, t.prompt])) for n, t in enumerate(tasks)] if apart else tasks
    )


def is_header(cells: Sequence[str]) -> bool:
    """Whether these are the usual names of a prompt column and a gold one."""
    names = set(map(_folded, cells))
    return bool(names & PROMPTS and names & (ANSWERS | LABELS))


def _listed(rows: Rows) -> list[Mapping[str, Any]]:
    listed = list(rows) if isinstance(rows, Iterable) else [rows]
    if not listed:
        raise InputError("There are no rows to make tasks from.")
    for number, row in enumerate(listed, 1):
        if not isinstance(row, Mapping):
            raise InputError(
                f"Row {number} is of type {type(row).__name__}. Pass a list of dicts, such as "
                "read_rows(path) or a data frame's to_dict('records')."
            )
    return listed


def _columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _folded(name: object) -> str:
    text = unicodedata.normalize("NFC", str(name))
    return " ".join(text.replace("_", " ").casefold().split())


def _named(name: str, columns: Sequence[str]) -> str:
    if name in columns:
        return name
    matches = [column for column in columns if _folded(column) == _folded(name)]
    if len(matches) != 1:
        raise unknown_name("column", name, map(str, columns))
    return matches[0]


def _candidates(
    columns: Sequence[str], prompt: str | None, gold: str | None
) -> tuple[str, list[str]]:
    """The prompt column, and every column that may be the gold one."""

    def among(names: set[str]) -> list[str]:
        return [name for name in columns if _folded(name) in names and name not in (prompt, gold)]

    gold = None if gold is None else _named(gold, columns)
    if prompt is None:
        prompts = among(PROMPTS)
        if len(prompts) != 1:
            raise _in_doubt("prompt", columns)
        prompt = prompts[0]
    prompt = _named(prompt, columns)
    if prompt == gold:
        raise InputError(f"The column {gold!r} cannot be both prompt and gold. Name two columns.")
    if gold is not None:
        return prompt, [gold]
    # A question's category is its topic, not its answer.
    labels = LABELS - {"category"} if _folded(prompt) in REQUESTS else LABELS
    return prompt, among(ANSWERS) or among(labels)


def _in_doubt(role: str, columns: Sequence[str]) -> InputError:
    listed = one_line(", ".join(map(repr, columns)), 600)
    return InputError(
        f"It is not clear which column is the {role}. The columns are: {listed}. "
        "Name them with --prompt and --gold (prompt= and gold= in Python)."
    )


def _task(
    row: Mapping[str, Any], number: int, prompt: str, gold: str | None, group: str | None
) -> Task:
    check_cells(row.items(), f"Row {number}")
    for column in (prompt, gold):
        if column is not None and _is_empty(row.get(column)):
            raise InputError(
                f"Row {number} of the data has nothing in the column {column!r}: "
                f"{one_line(repr(dict(row)), 120)}. Fill it in, or delete the row."
            )
    answer = None if gold is None else row[gold]
    return Task(
        prompt=_as_text(row[prompt]),
        gold=_as_text(answer) if isinstance(answer, str) else answer,
        group=None if group is None or _is_empty(row.get(group)) else _as_text(row[group]).strip(),
        fields={name: value for name, value in row.items() if name != gold},
    )


def _is_empty(value: object) -> bool:
    """0, false and an empty list are answers."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _as_text(value: object) -> str:
    if isinstance(value, dict | list | tuple | bool):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return unicodedata.normalize("NFC", str(value))
