"""The limits on the size of input data, and the checks that enforce them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from evograft.core.errors import InputError
from evograft.core.task import Task

Row = dict[str, Any]

MAX_BYTES = 100_000_000
MAX_UNPACKED_BYTES = 256_000_000
MAX_YAML_CHARS = 20_000_000
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1_000
MAX_CELLS = 10_000_000
MAX_DEPTH = 100
MAX_SLICES = 10_000
MAX_CELL_CHARS = 5_000_000  # over a million tokens


class TableRows(list[Row]):
    """A table's rows, with the row number that a spreadsheet shows and the line, for each."""

    def __init__(self) -> None:
        super().__init__()
        self.places: list[tuple[int, int]] = []


def name_row(rows: Iterable[Any], number: int) -> str:
    """Name the `number`th row so that it can be found in its file, counting a table's header."""
    row, line = rows.places[number - 1] if isinstance(rows, TableRows) else (number, number)
    return f"Row {row}" if row == line else f"Row {row} (line {line})"


def check_limit(count: int, limit: int, what: str, fix: str = "Use a part of the data.") -> None:
    if count > limit:
        raise InputError(f"It is past the limit of {limit:,} {what}. {fix}")


def check_shape(rows: int, columns: int) -> None:
    check_limit(rows, MAX_ROWS, "rows")
    check_limit(rows * columns, MAX_CELLS, "cells")


def check_columns(count: int) -> None:
    check_limit(count, MAX_COLUMNS, "columns", "Keep only the columns that you need.")


def check_cells(cells: Iterable[tuple[Any, Any]], where: str) -> None:
    """Refuse a (column, value) pair that is too long. A list or an object counts as one cell."""
    for name, value in cells:
        if max(len(str(name)), _count_chars(value, MAX_DEPTH)) > MAX_CELL_CHARS:
            raise InputError(
                f"{where} is past the limit of {MAX_CELL_CHARS:,} characters in a cell, in "
                f"column {name!r:.40}. Shorten that cell, or delete the row."
            )


def check_tasks(tasks: Sequence[Task]) -> None:
    if tasks and all(task.weight == 0 for task in tasks):
        raise InputError("Every weight is 0, so no row would count. Name another column.")
    if len({name for task in tasks for name in task.slices}) > MAX_SLICES:
        raise InputError(
            f"The rows are past the limit of {MAX_SLICES:,} slices. Slice by a column with fewer "
            "values."
        )
    for number, task in enumerate(tasks, 1):
        own = ("prompt", task.prompt), ("gold", task.gold), ("group", task.group)
        check_cells((*own, *task.fields.items()), f"Task {number}")


def _count_chars(value: Any, depth: int) -> int:
    if isinstance(value, str):
        return len(value)
    if depth and isinstance(value, Mapping):
        return sum(_count_chars(pair, depth - 1) for pair in value.items())
    if depth and isinstance(value, list | tuple):
        return sum(_count_chars(item, depth - 1) for item in value)
    return 1
