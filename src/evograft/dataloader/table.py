"""Finds the header in a grid of text cells, and makes rows of what lies below it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from statistics import median_high

from evograft.core.errors import InputError
from evograft.core.text import counted, one_line
from evograft.dataloader.columns import is_header
from evograft.dataloader.limits import (
    MAX_CELL_CHARS,
    MAX_CELLS,
    MAX_ROWS,
    Row,
    check_cells,
    check_columns,
    check_limit,
)

Record = tuple[int, list[str]]
"""A line or row number, as the user's editor shows it, and the cells there."""

SAMPLE = 50  # the records that decide the separator and the header


def table_rows(records: Iterator[Record], unit: str, overflow_fix: str) -> list[Row]:
    """`unit` is what a record is called, and `overflow_fix` the cure for a cell with no column."""
    records = ((number, _tidied(cells, unit, number)) for number, cells in records)
    sample = list(islice(dropwhile(lambda record: not any(record[1]), records), SAMPLE))
    if not sample:
        return []
    start = _header_index([cells for _, cells in sample])
    number, header = sample[start]
    heading = f"header ({unit.lower()} {number})"
    names = _column_names(header, heading)
    if not names[0] and any(cells and cells[0] for _, cells in sample[start + 1 :]):
        names[0] = "(index)"  # data frames are saved with an unnamed first column
    rows: list[Row] = []
    for number, cells in chain(sample[start + 1 :], records):
        if not any(cells) or cells == header:  # joined files repeat their header
            continue
        if len(cells) != len(names) or "" in names:
            _check_fit(cells, names, f"{unit} {number}", heading, overflow_fix)
            cells += [""] * (len(names) - len(cells))
        row = dict(zip(names, cells, strict=False))
        row.pop("", None)
        rows.append(row)
        check_limit(len(rows) * len(names), MAX_CELLS, "cells")
    check_limit(len(rows), MAX_ROWS, "rows")
    return rows


def _tidied(cells: list[str], unit: str, number: int) -> list[str]:
    """A cell of several lines may be code, so it keeps its indentation."""
    if sum(map(len, cells)) > MAX_CELL_CHARS:
        check_cells(enumerate(cells, 1), f"{unit} {number}")
    return [cell if "\n" in cell and not cell.isspace() else cell.strip() for cell in cells]


def _reach(cells: list[str]) -> int:
    """The number of cells up to the last that holds something."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1]), 0)


def _header_index(sample: list[list[str]]) -> int:
    """The first row with the usual names, if it opens a block. Failing that, skips what is
    narrower than the table, if it is a lone cell or an empty row sets it apart.
    """
    named = next((index for index, cells in enumerate(sample) if is_header(cells)), 0)
    if named and not any(sample[named - 1]):
        return named
    reaches = [_reach(cells) for cells in sample]
    for index, cells in enumerate(sample):
        if not any(cells):
            continue
        below = reaches[index + 1 :]
        width = median_high([reach for reach in below if reach] or [0])
        if reaches[index] >= width:
            return index
        set_apart = 0 in below[: below.index(width)]
        if sum(map(bool, cells)) > 1 and not set_apart:
            return index
    return 0


def _column_names(header: list[str], heading: str) -> list[str]:
    check_columns(_reach(header))
    names = [" ".join(cell.split()) for cell in header[: _reach(header)]]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise InputError(
                f"The {heading} has {count} columns named {one_line(name)!r}. "
                "Give each column its own name."
            )
    return names


def _check_fit(
    cells: list[str], names: list[str], where: str, heading: str, overflow_fix: str
) -> None:
    if len(cells) == 1 < len(names):
        raise InputError(
            f"{where} has one cell, {one_line(cells[0])!r}, but the {heading} has "
            f"{counted(len(names), 'column')}. Complete or delete it, or put double quotes "
            "around a cell that runs over several lines."
        )
    for index, cell in enumerate(cells):
        if cell and (index >= len(names) or not names[index]):
            raise InputError(
                f"{where} has {one_line(cell)!r} in column {index + 1}, which has no name in the "
                f"{heading}. {overflow_fix}"
            )
