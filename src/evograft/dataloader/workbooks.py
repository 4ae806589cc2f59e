"""Reads the rows of a sheet from an xlsx, xlsm, xlsb, xls or ods workbook."""

from __future__ import annotations

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from evograft.core.errors import InputError, unknown_name
from evograft.core.numbers import parse_number
from evograft.dataloader.limits import (
    MAX_CELLS,
    MAX_COLUMNS,
    MAX_ROWS,
    MAX_UNPACKED_BYTES,
    Row,
    check_limit,
)
from evograft.dataloader.tables import build_rows

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

Formats = dict[tuple[int, int], str]
"""The number format, such as `0.00`, of the cell at each row and column, counted from 1."""

_FILLED_COLUMN = re.compile(rb' r="([A-Z]{1,7})\d++"[^<>/]*+>')
_FILLED_ROW = re.compile(rb' r="[A-Z]++(\d{1,10})"[^<>/]*+>')
_SHARED_TEXT = re.compile(rb"<(?:\w+:)?si[ />]")
_SHARED_USE = re.compile(rb' t="s"[^<>]*+>\s*+<[\w:]++>(\d{1,10})<')
_STRAY_CELLS = "Use a part of the data, and delete stray cells far from the table."
_DAMAGED = zipfile.BadZipFile, zlib.error, ElementTree.ParseError, EOFError, RuntimeError


def read_workbook(data: bytes, name: str | None, rounded: bool, padded: bool) -> list[Row]:
    """Read a sheet as text. Numbers are `rounded`, and `padded` with zeros, as the sheet shows."""
    from python_calamine import CalamineError, CalamineWorkbook

    if not data:
        return []
    try:
        archive = zipfile.ZipFile(io.BytesIO(data)) if data.startswith(b"PK") else None
        ods_formats = _check_archive(archive) if archive else None
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
            if (sheet := _choose_sheet(book, name)) is None:
                return []
        height, width = (last + 1 for last in sheet.end or (0, 0))
        _check_extent(height, width, 0)
        formats: Formats = {}
        if archive and padded:
            formats = (ods_formats or {}).get(sheet.name) or _read_formats(archive, sheet.name)
    except InputError:
        raise
    except (CalamineError, KeyError, ValueError, ArithmeticError, *_DAMAGED):
        raise InputError(
            "It is not a workbook, or it is damaged or has a password. "
            "Save it again as xlsx with no password, or as CSV."
        ) from None
    if not rounded:
        formats = {at: code for at, code in formats.items() if _PADDED.fullmatch(code)}
    records = (
        (row, [_format_cell(cell, formats.get((row, at), "")) for at, cell in enumerate(cells, 1)])
        for row, cells in enumerate(sheet.to_python(skip_empty_area=False), 1)
    )
    return build_rows(records, "Row", f"Name or clear that column of sheet {sheet.name!r}.")


def _choose_sheet(book: CalamineWorkbook, name: str | None) -> CalamineSheet | None:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    if name is not None:
        if name not in book.sheet_names:
            raise unknown_name("sheet", name, book.sheet_names)
        return book.get_sheet_by_name(name, load_merged_cells=False)
    shown = (
        book.get_sheet_by_name(sheet.name, load_merged_cells=False)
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


# Number formats, which calamine does not apply

_PADDED = re.compile(r"00[0 -]*0|00")  # a code, such as 00000 or 000-00-0000
_FIXED = re.compile(r"[#,]*0(?:\.(0+))?(%?)")
_DECORATION = re.compile(r'\[[^\]]*\]|"[^"]*"|[_*].|[\\$€£¥()]')
_BUILT_IN = {1: "0", 2: "0.00", 3: "0", 4: "0.00", 9: "0%", 10: "0.00%"}
_BUILT_IN |= dict.fromkeys((5, 6, 37, 38, 41, 42), "0")
_BUILT_IN |= dict.fromkeys((7, 8, 39, 40, 43, 44), "0.00")
_STYLED_CELL = re.compile(
    rb'<(?:\w+:)?c(?=[^<>]* r="([A-Z]{1,3})(\d{1,7})")[^<>]* s="(\d{1,9})"[^<>/]*+>'
)
_WIDE = Context(prec=400, rounding=ROUND_HALF_UP)


def _format_cell(value: object, code: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, float | int):
        return str(value).replace("\r\n", "\n")
    number = Decimal(f"{value:.15g}" if isinstance(value, float) else value)  # a sheet shows 15
    if code and number.is_finite():
        if fixed := _FIXED.fullmatch(code):
            step = Decimal(1).scaleb(-len(fixed[1] or ""))
            shown = _WIDE.quantize(number.scaleb(2 * len(fixed[2])), step)
            return f"{_WIDE.plus(shown):f}{fixed[2]}"
        if (digits := f"{number:f}").isdecimal():
            digits = digits.zfill(places := code.count("0"))
            return digits[:-places] + code.replace("0", "{}").format(*digits[-places:])
    return f"{number:f}"


def _simplify_format(code: str) -> str:
    """Return a format without its currency and colours, or "" unless it rounds or pads."""
    plain = _DECORATION.sub("", code[:200].replace('"-"', "-").partition(";")[0]).strip()
    return plain if _FIXED.fullmatch(plain) or _PADDED.fullmatch(plain) else ""


def _read_formats(archive: zipfile.ZipFile, name: str) -> Formats:
    if not {"xl/styles.xml", "xl/workbook.xml"} <= {*archive.namelist()}:
        return {}
    styles, book, links = (
        ElementTree.fromstring(archive.read(f"xl/{part}"))
        for part in ("styles.xml", "workbook.xml", "_rels/workbook.xml.rels")
    )
    codes = {str(number): code for number, code in _BUILT_IN.items()}
    for each in styles.iterfind("{*}numFmts/*"):
        codes[each.get("numFmtId", "")] = _simplify_format(each.get("formatCode", ""))
    used = enumerate(codes.get(xf.get("numFmtId", "")) for xf in styles.iterfind("{*}cellXfs/*"))
    if not (by_style := {str(style).encode(): code for style, code in used if code}):
        return {}
    targets = {link.get("Id"): link.get("Target", "") for link in links}
    ids = {each.get("name"): _attribute(each, "id") for each in book.iterfind("{*}sheets/*")}
    target = targets[ids[name]]
    part = archive.getinfo(target[1:] if target.startswith("/") else f"xl/{target}")
    return {
        (int(row), _parse_column_letters(column)): by_style[style]
        for xml in _read_xml_chunks(archive, part)
        for column, row, style in _STYLED_CELL.findall(xml)
        if style in by_style
    }


def _attribute(element: ElementTree.Element, name: str, default: str = "") -> str:
    """Return an attribute, whatever its namespace."""
    return next((v for key, v in element.items() if key.endswith(f"}}{name}")), default)


def _infer_format(shown: str, stored: str) -> str:
    """Work out an ods cell's format from the text that the cell shows."""
    if shown.startswith("0") and _PADDED.fullmatch(code := re.sub(r"\d", "0", shown)):
        return code
    value = Decimal(stored)
    for number in filter(None, (parse_number(shown, "."), parse_number(shown, ","))):
        places = -int(number.value.as_tuple().exponent)
        error = abs(number.value - value.scaleb(2 * number.percent))
        if places >= 0 and error < Decimal(1).scaleb(-places):
            return f"0.{'0' * places}".rstrip(".") + "%" * number.percent
    return ""


# Limits


def _check_archive(archive: zipfile.ZipFile) -> dict[str, Formats] | None:
    """Check the limits, and return the formats of an ods file's sheets, which one scan finds."""
    size = sum(part.file_size for part in archive.infolist())
    check_limit(size, MAX_UNPACKED_BYTES, "bytes once unpacked")
    if "content.xml" in archive.namelist():
        return _scan_ods(archive)
    _check_workbook_size(archive)
    return None


def _check_extent(height: int, width: int, other_cells: int) -> None:
    check_limit(width, MAX_COLUMNS, "columns", _STRAY_CELLS)
    check_limit(height - 1, MAX_ROWS, "rows", _STRAY_CELLS)
    check_limit(other_cells + height * width, MAX_CELLS, "cells", _STRAY_CELLS)


def _scan_ods(archive: zipfile.ZipFile) -> dict[str, Formats]:
    """Check each sheet's size with its repeated rows and cells expanded, and note its formats."""
    sheets: dict[str, Formats] = {}
    formats: Formats = {}
    row = height = width = cells = chars = 0
    with archive.open("content.xml") as stream:
        for _, element in ElementTree.iterparse(stream):
            if element.tag.endswith("}table"):
                sheets[_attribute(element, "name")], formats = formats, {}
                cells, row, height, width = cells + height * width, 0, 0, 0
            elif element.tag.endswith("}table-row"):
                rows = range(
                    row + 1, row + 1 + int(_attribute(element, "number-rows-repeated", "1"))
                )
                row, column = row + len(rows), 0
                for cell in element:
                    count = int(_attribute(cell, "number-columns-repeated", "1"))
                    columns, column = range(column + 1, column + count + 1), column + count
                    if not (len(cell) or _attribute(cell, "value-type")):
                        continue
                    height, width = row, max(width, column)
                    _check_extent(height, width, cells)
                    shown = "".join(cell.itertext())
                    chars += len(shown) * len(rows) * len(columns)
                    check_limit(chars, MAX_UNPACKED_BYTES, "bytes of text in its cells")
                    if (stored := _attribute(cell, "value")) and (
                        code := _infer_format(shown, stored)
                    ):
                        formats |= {(r, c): code for r in rows for c in columns}
                element.clear()
    return sheets


def _check_workbook_size(archive: zipfile.ZipFile) -> None:
    """Check the limits before the reader runs, because a small file can need any amount of memory.

    The reader fills in the whole rectangle up to the furthest cell, and copies a shared text into
    every cell that uses it.
    """
    parts = archive.infolist()
    sheets = [part for part in parts if "worksheets/" in part.filename.lower()]
    for part in sheets:  # counting is quick, so a long sheet is refused before the full scan
        rows = sum(xml.count(b"</c></row>") for xml in _read_xml_chunks(archive, part))
        check_limit(rows - 1, MAX_ROWS, "rows")
    shared = [part for part in parts if part.filename.lower().endswith("sharedstrings.xml")]
    lengths = [len(text) for part in shared for text in _SHARED_TEXT.split(archive.read(part))[1:]]
    cells = expanded = 0
    for part in sheets:
        height = width = 0
        for xml in _read_xml_chunks(archive, part):
            height = max([height, *map(int, _FILLED_ROW.findall(xml))])
            width = max([width, *map(_parse_column_letters, set(_FILLED_COLUMN.findall(xml)))])
            uses = map(int, _SHARED_USE.findall(xml))
            expanded += sum(lengths[use] for use in uses if use < len(lengths))
            _check_extent(height, width, cells)
            check_limit(expanded, MAX_UNPACKED_BYTES, "bytes of text in its cells")
        cells += height * width


def _read_xml_chunks(archive: zipfile.ZipFile, part: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield the XML a megabyte at a time, split between rows."""
    pending: list[bytes] = []
    with archive.open(part) as stream:
        while block := stream.read(1 << 20):
            rows, end, unfinished = block.rpartition(b"row>")
            if end:
                yield b"".join([*pending, rows, end])
                pending.clear()
            pending.append(unfinished)
    yield b"".join(pending)


def _parse_column_letters(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(letters[::-1]))
