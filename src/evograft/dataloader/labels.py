"""Reads labelled answers, with the labels as people type them."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evograft.core.errors import InputError, refuse_faults
from evograft.core.numbers import parse_number
from evograft.core.paths import user_path
from evograft.core.task import Task
from evograft.core.text import split_words
from evograft.dataloader.cells import cell_to_text, is_empty
from evograft.dataloader.columns import ANSWER_NAMES, OTHER_GOLD_NAMES, ColumnFinder
from evograft.dataloader.files import read_table
from evograft.dataloader.limits import check_limit, name_row

MAX_LABELLED = 10_000
_PASSES = "yes y true pass passed good correct right ok accept accepted 👍 ✓ ✔ ✅"
_FAILS = "no n false fail failed bad incorrect wrong reject rejected 👎 ✗ ✘ ❌"
_WORDS = dict.fromkeys(_PASSES.split(), 1.0) | dict.fromkeys(_FAILS.split(), 0.0)
_FRACTION = re.compile(r"(\d{1,3}(?:\.\d+)?) ?(?:/|out of) ?([1-9]\d{0,2})")
_SCALE = re.compile(r"(\d{1,3}) ?(?:-|\u2013|to) ?(\d{1,3})")
# The usual names of each column. A later set counts only if no column has a name of an earlier one.
_NAMES = {
    "label": (
        {"human", "human label", "human score", "human rating", "my label"},
        {"label", "labels"},
        {"rating", "grade", "verdict", "pass", "passed", "pass fail", "correct", "good"},
        {"score"},
    ),
    "answer": (
        {"model answer", "model output", "model response", "actual output", "prediction"},
        {"output", "response", "reply", "completion"},
        {"answer"},
    ),
}


@dataclass(frozen=True)
class LabelledAnswer:
    """An answer to a task, and the user's label for it, from 0 to 1."""

    task: Task
    answer: str
    label: float


def read_labelled(
    source: Any,
    *,
    answer: str | None = None,
    label: str | None = None,
    prompt: str | None = None,
    gold: str | None = None,
    sheet: str | None = None,
) -> tuple[dict[int, LabelledAnswer], str]:
    """Return the labelled rows of a file or a list by number, and a line on how they were read."""
    is_file = isinstance(source, str | os.PathLike)
    rows = read_table(source, sheet=sheet).rows if is_file else source
    try:
        table = ColumnFinder(rows)
        check_limit(len(table.rows), MAX_LABELLED, "labelled rows")
        label = table.resolve(label) if label else find_column("label", table.columns)
        answer = table.resolve(answer) if answer else find_column("answer", table.columns)
        labels, scale = parse_labels([row.get(label) for row in table.rows], label, table.rows)
        others = copy(table.rows)  # a table's copy keeps the places of its rows
        others[:] = ({k: v for k, v in row.items() if k not in (answer, label)} for row in others)
        rest = ColumnFinder(others, user_path(source).parent if is_file else Path())
        prompt, golds = rest.find_prompt_and_golds(prompt, gold)
        golds = [each for each in golds if gold or _is_named(each, ANSWER_NAMES | OTHER_GOLD_NAMES)]
        if golds[1:]:
            raise rest.unclear("gold")
        tasks = rest.make_tasks(rest.infer_format(prompt, gold := next(iter(golds), None)))
    except InputError as error:
        raise InputError(f"{source if is_file else 'labels'}: {error}") from None
    found = {
        number: LabelledAnswer(task, "" if is_empty(cell) else cell_to_text(cell), value)
        for number, (task, row, value) in enumerate(zip(tasks, table.rows, labels, strict=True), 1)
        for cell in [row.get(answer)]
        if value is not None
    }
    columns = f"prompt {prompt!r}, answer {answer!r}, label {label!r} from {scale}"
    columns += f", gold {gold!r}" if gold else ", no gold"
    return found, f"{len(found):,} of {len(tasks):,} rows have a label: {columns}."


def _is_named(column: object, names: Collection[str]) -> bool:
    return " ".join(split_words(_SCALE.sub("", str(column)).replace("_", " "))) in names


def find_column(role: str, columns: Sequence[str]) -> str:
    """Return the column that holds the `answer` or the `label`."""
    named = ([each for each in columns if _is_named(each, names)] for names in _NAMES[role])
    if len(found := next(filter(None, named), [])) != 1:
        listed = ", ".join(map(repr, found or columns))
        raise InputError(
            f"It is not clear which column is the {role}, among {listed:.600}. Name it {role!r}, "
            "and no other column like it."
        )
    return found[0]


def parse_labels(
    cells: Iterable[Any], column: str = "", rows: Iterable[Any] = ()
) -> tuple[list[float | None], str]:
    """Return each label from 0 to 1, or None for a blank, and the scale of the plain numbers.

    That scale is 0 to 1 or 1 to 5, unless the column's name gives another, as in `label (0-10)`.
    An error names a cell by its place in `rows`.
    """
    texts = [None if is_empty(cell) else cell_to_text(cell).strip() for cell in cells]
    if not any(texts):
        raise InputError(f"The column {column!r} has no label yet. Fill it in, and save the file.")
    numbers = {n: parse_number(text) for n, text in enumerate(texts) if text}
    plain = {n: float(number) for n, number in numbers.items() if number and not number.percent}
    low, high = (1, 5) if max(plain.values(), default=0) > 1 else (0, 1)
    if declared := _SCALE.search(str(column)):
        low, high = sorted(map(int, declared.groups()))
    elif len(plain) == sum(map(bool, texts)) and {*plain.values()} == {1}:
        raise InputError(
            "Every label is 1, which is the best from 0 to 1 and the worst from 1 to 5. Name the "
            "column 'label (0-1)' or 'label (1-5)'."
        )
    labels: list[float | None] = []
    faults = []
    for n, text in enumerate(texts):
        value = parse_label(text) if text else None
        if n in plain:
            value = (plain[n] - low) / (high - low) if low <= plain[n] <= high > low else None
        if text and value is None:
            cause = (
                f" has the label {text!r:.40}, in a column whose numbers "
                f"seem to run from {low} to {high}. Write yes or no, pass or fail, good or bad, 0 "
                "to 1, or 1 to 5. For another scale, name the column like 'label (0-10)'."
            )
            faults.append((name_row(rows, n + 1), cause))
        labels.append(value)
    refuse_faults(faults)
    return labels, f"{low} to {high}"


def parse_label(given: Any) -> float | None:
    """Return a word, a share such as 4/5 or a number from 0 to 1 as that number, or else None."""
    text = cell_to_text(given).casefold().strip(" .!\n\ufe0f")
    if fraction := _FRACTION.fullmatch(text):
        value = float(fraction[1]) / float(fraction[2])
    elif number := parse_number(cell_to_text(given).strip()):
        value = float(number)
    else:
        return _WORDS.get(text)
    return value if 0 <= value <= 1 else None
