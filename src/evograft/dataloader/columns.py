"""Infers the prompt and gold columns, and turns rows into tasks."""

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

QUESTION_NAMES = {"question", "prompt", "instruction", "problem"}
PROMPT_NAMES = QUESTION_NAMES | {"input", "text", "query", "sentence", "utterance", "message"}
ANSWER_NAMES = {"answer", "gold", "output", "target", "expected", "reference", "completion"} | {
    "correct answer",
    "expected answer",
    "expected output",
    "gold answer",
    "ground truth",
}
LABEL_NAMES = {
    "label",
    "label text",
    "category",
    "intent",
    "class",
    "sentiment",
    "solution",
    "response",
}
"""Names of the gold column only if none is in `ANSWER_NAMES`, which these would only describe."""

Rows = Iterable[Mapping[str, Any]]


def infer_columns(
    rows: Rows, prompt: str | None = None, gold: str | None = None
) -> tuple[str, str | None]:
    """Return the names of the prompt and gold columns. Raise `InputError` if either is unclear.

    A name that is given is matched whatever its case. The gold is None if no column looks like one.

    >>> infer_columns([{"Question": "2 + 2?", "Answer": "4"}])
    ('Question', 'Answer')
    """
    columns = _list_columns(_check_rows(rows))
    prompt, golds = _find_prompt_and_golds(columns, prompt, gold)
    if len(golds) > 1:
        raise _unclear_column("gold", columns)
    return prompt, golds[0] if golds else None


def tasks_from(
    rows: Rows, *, prompt: str | None = None, gold: str | None = None, group: str | None = None
) -> list[Task]:
    """Make one task from each row.

    Args:
        rows: Mappings of column name to value, such as those from `read_rows`.
        prompt: The column of inputs. By default it is inferred.
        gold: The column of right answers. By default it is inferred. If no column is clearly the
            gold one, the tasks have no gold answers.
        group: The column whose equal values keep rows on one side of the split. "none" puts each
            row in its own group, so that the run does not split by identifiers or by date.

    >>> tasks_from([{"question": "2 + 2?", "answer": "4"}])[0].gold
    '4'
    """
    listed = _check_rows(rows)
    columns = _list_columns(listed)
    prompt, golds = _find_prompt_and_golds(columns, prompt, gold)
    gold = golds[0] if len(golds) == 1 else None
    is_ungrouped = group == NO_COLUMN and NO_COLUMN not in columns
    group = None if group is None or is_ungrouped else _resolve_column(group, columns)
    tasks = [_build_task(row, number, prompt, gold, group) for number, row in enumerate(listed, 1)]
    if is_ungrouped:
        return [replace(task, group=digest([n, task.prompt])) for n, task in enumerate(tasks)]
    return tasks


def is_header(cells: Sequence[str]) -> bool:
    """Return whether the cells include the usual names of a prompt column and a gold column."""
    names = set(map(_normalise_name, cells))
    return bool(names & PROMPT_NAMES and names & (ANSWER_NAMES | LABEL_NAMES))


def _check_rows(rows: Rows) -> list[Mapping[str, Any]]:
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


def _list_columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _normalise_name(name: object) -> str:
    text = unicodedata.normalize("NFC", str(name))
    return " ".join(text.replace("_", " ").casefold().split())


def _resolve_column(name: str, columns: Sequence[str]) -> str:
    if name in columns:
        return name
    matches = [column for column in columns if _normalise_name(column) == _normalise_name(name)]
    if len(matches) != 1:
        raise unknown_name("column", name, map(str, columns))
    return matches[0]


def _find_prompt_and_golds(
    columns: Sequence[str], prompt: str | None, gold: str | None
) -> tuple[str, list[str]]:
    """Return the prompt column, and every column that may be the gold one."""

    def find_named(names: set[str]) -> list[str]:
        return [
            name
            for name in columns
            if _normalise_name(name) in names and name not in (prompt, gold)
        ]

    gold = None if gold is None else _resolve_column(gold, columns)
    if prompt is None:
        prompts = find_named(PROMPT_NAMES)
        if len(prompts) != 1:
            raise _unclear_column("prompt", columns)
        prompt = prompts[0]
    prompt = _resolve_column(prompt, columns)
    if prompt == gold:
        raise InputError(f"The column {gold!r} cannot be both prompt and gold. Name two columns.")
    if gold is not None:
        return prompt, [gold]
    # A question's category is its topic, not its answer.
    labels = (
        LABEL_NAMES - {"category"} if _normalise_name(prompt) in QUESTION_NAMES else LABEL_NAMES
    )
    return prompt, find_named(ANSWER_NAMES) or find_named(labels)


def _unclear_column(role: str, columns: Sequence[str]) -> InputError:
    listed = one_line(", ".join(map(repr, columns)), 600)
    return InputError(
        f"It is not clear which column is the {role}. The columns are: {listed}. "
        "Name them with --prompt and --gold (prompt= and gold= in Python)."
    )


def _build_task(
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
        prompt=_cell_to_text(row[prompt]),
        gold=_cell_to_text(answer) if isinstance(answer, str) else answer,
        group=None
        if group is None or _is_empty(row.get(group))
        else _cell_to_text(row[group]).strip(),
        fields={name: value for name, value in row.items() if name != gold},
    )


def _is_empty(value: object) -> bool:
    """Return whether a cell is blank or missing. 0, false and an empty list are valid answers."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _cell_to_text(value: object) -> str:
    if isinstance(value, dict | list | tuple | bool):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return unicodedata.normalize("NFC", str(value))
