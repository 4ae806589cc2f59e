"""xlsx workbooks."""

from __future__ import annotations

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from decimal import Decimal
from typing import TYPE_CHECKING

from evograft.core.errors import InputError, unknown_name
from evograft.dataloader.limits import (
    MAX_CELLS,
    MAX_COLUMNS,
    MAX_ROWS,
    MAX_UNPACKED_BYTES,
    Row,
    check_limit,
)
from evograft.dataloader.table import table_rows

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

_FILLED_COLUMN = re.compile(rb' r="([A-Z]{1,7})\d++"[^<>/]*+>')
_FILLED_ROW = re.compile(rb' r="[A-Z]++(\d{1,10})"[^<>/]*+>')
_SHARED_TEXT = re.compile(rb"<(?:\w+:)?si[ />]")
_SHARED_USE = re.compile(rb' t="s"[^<>]*+>\s*+<[\w:]++>(\d{1,10})<')
_STRAY_CELLS = "Use a part of the data, and delete stray cells far from the table."


def workbook_rows(data: bytes, sheet: str | None) -> list[Row]:
    from python_calamine import CalamineError, CalamineWorkbook

    if not data:
        return []
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_size(archive)
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
            chosen = _chosen_sheet(book, sheet)
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        raise InputError(
            "It is not an xlsx workbook, or it is damaged or has a password. "
            "Save it again as xlsx with no password, or as CSV."
        ) from None
    if chosen is None:
        return []
    grid = chosen.to_python(skip_empty_area=False)
    records = ((number, list(map(_as_text, cells))) for number, cells in enumerate(grid, 1))
    return table_rows(records, "Row", f"Name or clear that column of sheet {chosen.name!r}.")


def _chosen_sheet(book: CalamineWorkbook, name: str | None) -> CalamineSheet | None:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    if name is not None:
        if name not in book.sheet_names:
            raise unknown_name("sheet", name, book.sheet_names)
        return book.get_sheet_by_name(name)
    shown = (
        book.get_sheet_by_name(sheet.name)
        for sheet in book.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
    )
    filled = [sheet for sheet in shown if sheet.height > 1]
    # A sheet of notes has one column and few rows. A longer one may be the data.
    tables = [sheet for sheet in filled if sheet.width > 1]
    longest = max((sheet.height for sheet in tables), default=0)
    tables += [sheet for sheet in filled if sheet.width == 1 and sheet.height > longest]
    if len(tables) > 1:
        raise InputError(
            f"Several sheets hold data: {', '.join(repr(sheet.name) for sheet in tables)}. "
            "Name one with --sheet (sheet= in Python)."
        )
    return tables[0] if tables else None


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return format(Decimal(f"{value:.15g}"), "f")  # a spreadsheet shows 15 digits
    return str(value).replace("\r\n", "\n")


def _check_size(archive: zipfile.ZipFile) -> None:
    """A small file can ask for any amount of memory, so measure it before the reader sees it.

    The reader fills in the whole rectangle up to the furthest cell, and copies a shared text into
    every cell that uses it.
    """
    parts = archive.infolist()
    check_limit(sum(part.file_size for part in parts), MAX_UNPACKED_BYTES, "bytes once unpacked")
    sheets = [part for part in parts if "worksheets/" in part.filename.lower()]
    for part in sheets:  # counting is quick, so a long sheet is refused before the full scan
        rows = sum(xml.count(b"</c></row>") for xml in _pieces(archive, part))
        check_limit(rows - 1, MAX_ROWS, "rows")
    shared = [part for part in parts if part.filename.lower().endswith("sharedstrings.xml")]
    lengths = [len(text) for part in shared for text in _SHARED_TEXT.split(archive.read(part))[1:]]
    cells = expanded = 0
    for part in sheets:
        height = width = 0
        for xml in _pieces(archive, part):
            height = max([height, *map(int, _FILLED_ROW.findall(xml))])
            width = max([width, *map(_column_number, set(_FILLED_COLUMN.findall(xml)))])
            uses = map(int, _SHARED_USE.findall(xml))
            expanded += sum(lengths[use] for use in uses if use < len(lengths))
            check_limit(width, MAX_COLUMNS, "columns", _STRAY_CELLS)
            check_limit(height - 1, MAX_ROWS, "rows", _STRAY_CELLS)
            check_limit(cells + height * width, MAX_CELLS, "cells", _STRAY_CELLS)
            check_limit(expanded, MAX_UNPACKED_BYTES, "bytes of text in its cells")
        cells += height * width


def _pieces(archive: zipfile.ZipFile, part: zipfile.ZipInfo) -> Iterator[bytes]:
    """The XML a megabyte at a time, cut between rows."""
    pending: list[bytes] = []
    with archive.open(part) as stream:
        while block := stream.read(1 << 20):
            rows, end, unfinished = block.rpartition(b"row>")
            if end:
                yield b"".join([*pending, rows, end])
                pending.clear()
            pending.append(unfinished)
    yield b"".join(pending)


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(letters[::-1]))
