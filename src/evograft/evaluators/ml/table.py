"""A table's cells as text, and which of its columns are numbers."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from evograft.core.errors import InputError, unknown_name
from evograft.core.text import one_line, words
from evograft.dataloader import read_rows
from evograft.dataloader.limits import (
    MAX_CELL_CHARS,
    MAX_CELLS,
    MAX_ROWS,
    check_cells,
    check_columns,
    check_limit,
)

_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\u2013", "\u2014", "inf", "-inf"}
_TOTAL = r"(?i)(grand )?(totals?|sum):?"
_ORNAMENTS = r"[$€£¥₹]|\s(?=%|[$€£¥₹])|(?<=\d)[\s'\u2019](?=\d{3}(?!\d))"
_STYLES = {
    mark: re.compile(
        rf"[-+]?(?=\{mark}?\d)(?:\d*|[1-9]\d{{0,2}}(?:\{other}\d{{2,3}})*\{other}\d{{3}})"
        rf"(?:\{mark}\d*)?(?:[eE][-+]?\d+)?%?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}


def read_cells(table: Any) -> pd.DataFrame:
    """Rows are numbered from 1, and an empty cell is NaN."""
    if isinstance(table, str | os.PathLike):
        table = pd.DataFrame(read_rows(table), dtype=object)
    elif not isinstance(table, pd.DataFrame):
        raise InputError(f"A table must be a path or a pandas DataFrame, not {table!r:.60}.")
    check_columns(table.shape[1])
    check_limit(len(table), MAX_ROWS, "rows")
    check_limit(table.size, MAX_CELLS, "cells")
    cells: pd.DataFrame = table.astype("str").rename(columns=str)
    if cells.empty or cells.columns.has_duplicates:
        raise InputError("The DataFrame needs rows, and columns that each have their own name.")
    if (lengths := cells.apply(lambda column: column.str.len()).max(axis=1)).max() > MAX_CELL_CHARS:
        row = int(lengths.argmax())
        check_cells(cells.iloc[row].items(), f"Row {row + 1}")
    cells = cells.mask(cells == "").set_axis(range(1, len(cells) + 1))
    for name in cells.columns[cells.iloc[-1].str.fullmatch(_TOTAL)]:
        if (cells[name] == cells[name].iloc[-1]).sum() == 1:
            raise InputError(
                f"{cell_at(cells[name][-1:])} looks like a row of totals. "
                "Delete that row or, if it is data, move it up."
            )
    return cells


def column_named(name: object, cells: pd.DataFrame) -> str:
    if str(name) in cells:
        return str(name)
    alike = [column for column in cells.columns if words(column) == words(str(name))]
    if len(alike) != 1:
        raise unknown_name("column", name, cells.columns)
    return alike[0]


def typed(cells: pd.DataFrame) -> pd.DataFrame:
    """A column becomes floats if every cell in it is a number or missing.

    Whether 1,234 has a decimal comma is told by its column or, failing that, by the others.
    """
    readings = {name: _readings(cells[name]) for name in cells.columns}
    proven = {mark for found in readings.values() if len(found) == 1 for mark in found}
    columns = {}
    for name, found in readings.items():
        if len(found) == 2 and len(proven) == 1:
            found = {mark: found[mark] for mark in proven}
        elif len(found) == 2 and (commas := cells[name].str.contains(",")).any():
            raise InputError(
                f"It is not clear whether the comma in {cell_at(cells[name][commas])} marks "
                "decimals or thousands. Save the numbers like 1234.5."
            )
        columns[name] = next(iter(found.values()), cells[name])
    return pd.DataFrame(columns, index=cells.index)


def strays(column: pd.Series[Any]) -> pd.Series[Any]:
    """The cells that keep a column of text from being one of numbers."""
    bare = _bare(column)
    misfits = (bare.index[~bare.str.fullmatch(style)] for style in _STYLES.values())
    return column[min(misfits, key=len)]


def cell_at(cells: pd.Series[Any]) -> str:
    """The first of these, for a message."""
    return f"{one_line(str(cells.iloc[0]), 40)!r} (row {cells.index[0]}, column {cells.name!r})"


def _bare(column: pd.Series[Any]) -> pd.Series[Any]:
    given = column[column.notna() & ~column.str.strip().str.lower().isin(_MISSING)]
    plain = given.str.replace(_ORNAMENTS, "", regex=True).str.strip()
    return plain.str.replace(r"^\u2212(.*)|^\((.*)\)$|^(.*)-$", r"-\1\2\3", regex=True)


def _readings(column: pd.Series[Any]) -> dict[str, pd.Series[Any]]:
    """Its numbers under each decimal mark that fits it."""
    with suppress(ValueError):  # the usual case, which needs no patterns
        numbers, text = column.astype(float), " ".join(column.dropna())
        if "_" not in text and re.search(r"\.(?!\d{3}\b)|\b0\.", text):
            return {".": numbers.where(np.isfinite(numbers))}
    bare = _bare(column)
    found: dict[str, pd.Series[Any]] = {}
    for mark, other in (".,", ",."):
        if all(map(_STYLES[mark].fullmatch, bare)):
            digits = bare.str.replace(other, "").str.replace(mark, ".")
            numbers = digits.str.rstrip("%").astype(float) / np.where(bare.str[-1:] == "%", 100, 1)
            found[mark] = numbers.where(np.isfinite(numbers)).reindex(column.index)
    return found
