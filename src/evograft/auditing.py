"""`audit`, `write_label_sheet` and `apply_labels`: check a judge against the user's labels."""

from __future__ import annotations

import csv
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from evograft.api import block_on
from evograft.build import build
from evograft.config import DEFAULT_LABELS, PathLike, TaskRunConfig, check_function
from evograft.core.errors import InputError, check_number, unknown_name
from evograft.core.paths import user_path
from evograft.core.task import Task
from evograft.core.text import truncate
from evograft.dataloader.columns import ColumnFinder
from evograft.dataloader.files import read_table
from evograft.dataloader.labels import MAX_LABELLED, find_column, parse_labels
from evograft.engine.labelling import SealedAnswers
from evograft.engine.result import Result, escape_controls, read_result
from evograft.engine.run import execute
from evograft.storage.folder import open_for_writing, open_journal

SHEET = "labels.csv"
CELL_CHARS = 30_000  # a spreadsheet's cell holds 32,767
AUDIT_OPTIONS = (
    *("reward", "score_cmd", "choices", "goal", "prompt", "gold", "sheet", "api_base", "price"),
    *(role + end for role in ("judge", "reflector", "model") for end in ("", "_settings")),
    *("max_calls", "max_tokens", "max_cost", "max_seconds", "call_timeout", "n_workers"),
    *("sandbox", "timeout", "memory", "allow_read", "allow_write", "allow_network", "pass_env"),
)
"""The options of a run that decide how an answer is graded, and what that may cost."""


def audit(
    labels: PathLike | Iterable[Mapping[str, Any]],
    reward: Callable[[Task, str], Any] | str | None = None,
    *,
    answer: str | None = None,
    label: str | None = None,
    **options: Any,
) -> Result:
    """Have a judge grade labelled answers, and return a result whose `audit` compares the two.

    Args:
        labels: A file or a list of rows, each with an input, an answer, a label and maybe a gold.
        reward: A reward function or a scorer, to audit in place of a `judge`.
        answer, label: The names of those columns, if they are not the usual ones.
        options: Those of `evolve` that concern grading, such as `judge`, `goal` and `max_cost`.
            Naming an existing `run_dir` resumes it.

    Example:
        audit("labels.csv", judge="openai:gpt-6.1-terra").audit.agreement
    """
    for name in options.keys() - {*AUDIT_OPTIONS, "run_dir", "on_event"}:
        raise unknown_name("option of an audit", name, AUDIT_OPTIONS)
    columns: dict[str, Any] = {"answer_column": answer, "label_column": label}
    config = TaskRunConfig(reward=reward, labels=labels, is_audit=True, **columns, **options)
    return block_on(execute(build(config)))


def write_label_sheet(
    run_dir: PathLike, output: PathLike | None = None, *, count: int = DEFAULT_LABELS
) -> Path:
    """Write a CSV of `count` sealed answers that have no label yet, and return its path.

    They are both sides' answers to random tasks. The sheet shows neither the side nor the score.
    It is `labels.csv` in the run's folder by default, and never replaces a file.

    Example:
        sheet = write_label_sheet(result.run_dir)
    """
    check_number("count", count, 2, MAX_LABELLED, whole=True)
    folder = user_path(run_dir)
    path = folder / SHEET if output is None else user_path(output)
    if path.suffix.lower() != ".csv":
        raise InputError(f"The sheet is a CSV file. Name it like {SHEET}, not {path.name}.")
    with open_journal(folder) as journal, journal.parsing("a sealed answer"):
        drawn = SealedAnswers(journal).draw(count)
    if not drawn:
        raise InputError(f"Every sealed answer in {folder} has a label already.")
    has_gold = any(each.task.gold_text for each in drawn)
    rows = [["id", "row", "input", *["gold"] * has_gold, "answer", "label"]]
    for each in drawn:
        texts = each.task.prompt, *[each.task.gold_text] * has_gold, each.text
        rows.append([each.id, str(each.row), *map(_as_cell, texts), ""])
    try:
        with path.open("x", encoding="utf-8-sig", newline="") as file:  # Excel needs the mark
            csv.writer(file, quoting=csv.QUOTE_ALL).writerows(rows)
    except FileExistsError:
        raise InputError(
            f"{path} exists, and may hold your labels. Give it back with --labels, or name a new "
            "sheet with --output."
        ) from None
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Name another file with --output."
        ) from None
    return path


def _as_cell(text: str) -> str:
    """Keep a spreadsheet from running a text as a formula."""
    text = truncate(escape_controls(text), CELL_CHARS)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text


def apply_labels(
    run_dir: PathLike,
    labels: PathLike | Callable[[Task, str], Any],
    *,
    count: int = DEFAULT_LABELS,
) -> Result:
    """Correct a run's stored result by labels of its sealed answers, and return it.

    `labels` is a sheet from `write_label_sheet` that has been filled in, or a function of a task
    and an output, which is asked until `count` answers have a label.

    Example:
        apply_labels(result.run_dir, "labels.csv").verdict
    """
    folder = user_path(run_dir)
    with open_journal(folder):  # or a mistyped name would become a new folder
        given = _read_sheet(labels) if isinstance(labels, str | os.PathLike) else None
    with open_for_writing(folder) as (_, journal, _):
        with journal.parsing("a sealed answer"):
            answers = SealedAnswers(journal)
        if given is None:
            check_function("labels", function := labels, "task", "output")
            check_number("count", count, 2, MAX_LABELLED, whole=True)
            block_on(answers.ask(function, count))  # type: ignore[arg-type]
        else:
            answers.add(given)
        return read_result(journal)


def _read_sheet(path: PathLike) -> dict[str, float]:
    """Return the labels by id. Nothing else is read, since a spreadsheet may have changed it."""
    table = ColumnFinder(read_table(path).rows)
    try:
        if "id" not in (str(name).casefold() for name in table.columns):
            raise InputError(
                "It has no column `id`, so it is not a sheet that `evograft audit RUN` drew. Draw "
                "one. Labels of other answers are for `evograft evolve --labels`."
            )
        key, column = table.resolve("id"), find_column("label", table.columns)
        labels, _ = parse_labels((row.get(column) for row in table.rows), column, table.rows)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    found: dict[str, float] = {}
    for row, label in zip(table.rows, labels, strict=True):
        name = str(row.get(key)).strip().lower()
        if label is not None and found.setdefault(name, label) != label:
            raise InputError(f"{path} gives the id {name!r:.40} two labels. Keep one.")
    return found
