"""Reads each row's weight and slices from the columns that the user names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from evograft.core.errors import InputError
from evograft.core.numbers import find_decimal_mark, parse_number
from evograft.core.task import MAX_WEIGHT
from evograft.core.text import one_line
from evograft.dataloader.cells import cell_to_text, get_cell, is_empty, parse_cell

EMPTY_SLICE = "(empty)"


def read_weights(rows: Sequence[Mapping[str, Any]], column: str) -> list[float]:
    """Return the column's numbers, or raise `InputError` for the first that is no weight."""
    cells = [get_cell(row, column) for row in rows]
    mark = find_decimal_mark((cell for cell in cells if isinstance(cell, str)), column)
    weights = []
    for number, cell in enumerate(cells, 1):
        weight = -1.0
        with suppress(TypeError, ValueError, ArithmeticError):
            written: Any = parse_number(cell, mark) if isinstance(cell, str) else cell
            weight = float(written)
        if isinstance(cell, bool) or not 0 <= weight <= MAX_WEIGHT:
            found = "no weight" if is_empty(cell) else f"the weight {one_line(repr(cell), 40)}"
            raise InputError(
                f"Row {number} of the data has {found} in the column {column!r}. Give it a number "
                f"from 0 to {MAX_WEIGHT:g}, or delete the row."
            )
        weights.append(weight)
    return weights


def read_slices(row: Mapping[str, Any], columns: Sequence[str]) -> Iterator[str]:
    """Yield names such as `language=de`. A cell that is a list puts its row in several slices."""
    for column in columns:
        cell = parse_cell(get_cell(row, column))
        for value in (cell or [None]) if isinstance(cell, list | tuple) else [cell]:
            if isinstance(value, float) and value.is_integer():
                value = int(value)  # a data frame turns whole numbers into floats beside a gap
            text = EMPTY_SLICE if is_empty(value) else " ".join(cell_to_text(value).split())
            yield f"{column}={text}"
