"""Reads text, and rows from CSV, TSV, JSON, JSON Lines and xlsx files."""

from __future__ import annotations

import csv
import io
import json
import math
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from itertools import chain, dropwhile, islice
from pathlib import Path
from statistics import median_high
from typing import TYPE_CHECKING, Any

from evograft.core.errors import InputError, unknown_name
from evograft.core.paths import user_path
from evograft.core.text import format_count, one_line
from evograft.dataloader.columns import is_header
from evograft.dataloader.limits import (
    MAX_BYTES,
    MAX_CELL_CHARS,
    MAX_CELLS,
    MAX_COLUMNS,
    MAX_DEPTH,
    MAX_ROWS,
    MAX_UNPACKED_BYTES,
    Row,
    check_cells,
    check_columns,
    check_limit,
)

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch
    from python_calamine import CalamineSheet, CalamineWorkbook

EXTENSIONS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx")


def read_rows(path: str | os.PathLike[str], *, sheet: str | None = None) -> list[Row]:
    """Read the rows of a CSV, TSV, JSON, JSON Lines or xlsx file, as in `read_rows("data.csv")`.

    Each row is a dict of column name to value. The cells of a table are text, and JSON values keep
    their types. `sheet` names the worksheet, if a workbook has several with data.
    """
    with _explain_errors(path) as file:
        extension = file.suffix.lower()
        if extension not in EXTENSIONS:
            raise InputError(
                f"Its extension is not one of {', '.join(EXTENSIONS)}. Save it as one of these."
            )
        if extension == ".xlsx":
            rows = _read_workbook(_read_bytes(file), sheet)
        elif sheet is not None:
            raise InputError("Only an xlsx workbook has sheets. Leave the sheet name out.")
        elif extension in (".csv", ".tsv"):
            rows = _read_delimited(_read_normalised(file), "," if extension == ".csv" else "\t")
        else:
            rows = _read_json(_read_normalised(file), lines=extension != ".json")
        if not rows:
            raise InputError("It holds no rows of data. Add some, or name another file.")
        return rows


def read_text(path: str | os.PathLike[str]) -> str:
    """Read a file in UTF-8, UTF-16 or Windows-1252, with every kind of line end as `\\n`."""
    with _explain_errors(path) as file:
        return _read_normalised(file)


@contextmanager
def _explain_errors(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield the file's path, and turn any failure into an `InputError` that names the file."""
    file = user_path(path)
    try:
        if not file.exists():
            raise InputError("There is no such file. Check the path.")
        if file.is_dir():
            raise InputError("It is a folder. Name a file inside it.")
        yield file
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}. {error.strerror}.") from None
    except MemoryError:
        raise InputError(f"Cannot read {path}. Memory ran out. Use a part of it.") from None


def _read_bytes(file: Path) -> bytes:
    check_limit(file.stat().st_size, MAX_BYTES, "bytes")
    with file.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)  # a pipe reports no size
    check_limit(len(data), MAX_BYTES, "bytes")
    return data


def _read_normalised(file: Path) -> str:
    text = str(detect_encoding(_read_bytes(file))).replace("\r\n", "\n").replace("\r", "\n")
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise InputError(
            f"Line {line} holds a NUL character, so it is not plain text. Save it as UTF-8 text."
        )
    return text


def detect_encoding(data: bytes) -> CharsetMatch:
    from charset_normalizer import from_bytes

    # With nothing sampled, the first encoding that fits wins: a byte-order mark's, then UTF-8,
    # then Windows-1252. Statistics would misread short files and UTF-8 that is full of symbols.
    match = from_bytes(
        data,
        steps=1,
        chunk_size=0,
        cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"],
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise InputError("It is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8 text.")
    return match


# Tables: a header and the records below it

Record = tuple[int, list[str]]
"""A line or row number, as the user's editor shows it, and its cells."""
SAMPLE_RECORDS = 50  # the records that decide the separator and the header


def _build_rows(records: Iterator[Record], unit: str, overflow_fix: str) -> list[Row]:
    """Find the header, and make a row of each record below it.

    Errors call a record a `unit`, and suggest `overflow_fix` for a cell that has no column.
    """
    records = ((number, _strip_cells(cells, unit, number)) for number, cells in records)
    sample = list(islice(dropwhile(lambda record: not any(record[1]), records), SAMPLE_RECORDS))
    if not sample:
        return []
    start = _find_header([cells for _, cells in sample])
    number, header = sample[start]
    heading = f"header ({unit.lower()} {number})"
    names = _read_column_names(header, heading)
    if not names[0] and any(cells and cells[0] for _, cells in sample[start + 1 :]):
        names[0] = "(index)"  # data frames are saved with an unnamed first column
    rows: list[Row] = []
    for number, cells in chain(sample[start + 1 :], records):
        if not any(cells) or cells == header:  # concatenated files repeat their header
            continue
        if len(cells) != len(names) or "" in names:
            _check_row_width(cells, names, f"{unit} {number}", heading, overflow_fix)
            cells += [""] * (len(names) - len(cells))
        row = dict(zip(names, cells, strict=False))
        row.pop("", None)
        rows.append(row)
        check_limit(len(rows) * len(names), MAX_CELLS, "cells")
    check_limit(len(rows), MAX_ROWS, "rows")
    return rows


def _strip_cells(cells: list[str], unit: str, number: int) -> list[str]:
    """Strip each cell, except one of several lines, which may be indented code."""
    if sum(map(len, cells)) > MAX_CELL_CHARS:
        check_cells(enumerate(cells, 1), f"{unit} {number}")
    return [cell if "\n" in cell and not cell.isspace() else cell.strip() for cell in cells]


def _measure_width(cells: list[str]) -> int:
    """Count the cells up to the last that is not empty."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1]), 0)


def _find_header(sample: list[list[str]]) -> int:
    """Return the index of the header: the first row with the usual names, if a blank precedes it.

    Failing that, skip the rows that are narrower than the table, if they have one cell or an empty
    row separates them from it.
    """
    named = next((index for index, cells in enumerate(sample) if is_header(cells)), 0)
    if named and not any(sample[named - 1]):
        return named
    widths = [_measure_width(cells) for cells in sample]
    for index, cells in enumerate(sample):
        if not any(cells):
            continue
        below = widths[index + 1 :]
        width = median_high([each for each in below if each] or [0])
        if widths[index] >= width:
            return index
        is_separated = 0 in below[: below.index(width)]
        if sum(map(bool, cells)) > 1 and not is_separated:
            return index
    return 0


def _read_column_names(header: list[str], heading: str) -> list[str]:
    check_columns(_measure_width(header))
    names = [" ".join(cell.split()) for cell in header[: _measure_width(header)]]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise InputError(
                f"The {heading} has {count} columns named {one_line(name)!r}. "
                "Give each column its own name."
            )
    return names


def _check_row_width(
    cells: list[str], names: list[str], where: str, heading: str, overflow_fix: str
) -> None:
    if len(cells) == 1 < len(names):
        raise InputError(
            f"{where} has one cell, {one_line(cells[0])!r}, but the {heading} has "
            f"{format_count(len(names), 'column')}. Complete or delete it, or put double quotes "
            "around a cell that runs over several lines."
        )
    for index, cell in enumerate(cells):
        if cell and (index >= len(names) or not names[index]):
            raise InputError(
                f"{where} has {one_line(cell)!r} in column {index + 1}, which has no name in the "
                f"{heading}. {overflow_fix}"
            )


# CSV and TSV

SEPARATORS = ",\t;|"
SAMPLE_CHARACTERS = 1_000_000
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n ])"?[,;\t ]*(?=\n)', re.IGNORECASE)
_QUOTED = re.compile(r' *"((?:[^"]|"")*+)" *')


def _read_delimited(text: str, usual_separator: str) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    head = text[:SAMPLE_CHARACTERS]
    if declared := _SEPARATOR_LINE.match(text):
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = _detect_separator(head, usual_separator)
    for cells in _sample_records(head, separator):
        check_columns(sum(map(bool, cells)))
    lines = text.count("\n")
    if lines > MAX_ROWS:  # a cell may have many lines, so count rows, but keep none
        filled = filter(any, csv.reader(_iterate_lines(text), delimiter=separator))
        check_limit(sum(1 for _ in islice(filled, 1, MAX_ROWS + 2)), MAX_ROWS, "rows")
    check_limit(lines + text.count(separator), MAX_CELLS, "cells")
    plain = separator == "\t" and _is_plain_tsv(text)
    return _build_rows(
        _parse_plain_tsv(text) if plain else _parse_quoted(text, separator),
        "Line",
        f"Name that column, or put double quotes around a cell that contains {separator!r}.",
    )


def _iterate_lines(text: str) -> Iterator[str]:
    """Split only at `\\n`, because `splitlines` also splits at characters that cells may hold."""
    return map(re.Match.group, re.finditer(r".*\n|.+", text))


def _sample_records(head: str, separator: str) -> Iterator[list[str]]:
    reader = csv.reader(_iterate_lines(head), delimiter=separator, skipinitialspace=True)
    return islice(filter(None, reader), SAMPLE_RECORDS)


def _detect_separator(head: str, usual: str) -> str:
    """Return the separator that splits most lines, and splits them most evenly."""

    def evenness(separator: str) -> tuple[int, int]:
        widths = [len(cells) for cells in _sample_records(head, separator)]
        split = Counter(width for width in widths if width > 1)
        if 2 * split.total() <= len(widths):
            return 0, 0
        return max(split.values()), split.total()

    return max(usual + SEPARATORS, key=evenness)


def _parse_quoted(text: str, separator: str) -> Iterator[Record]:
    reader = csv.reader(
        _iterate_lines(text), delimiter=separator, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"Line {line} opens a double quote that does not close at the end of its cell. "
            'Put quotes around the whole cell, and write each quote inside it twice ("").'
        ) from None


def _is_plain_tsv(text: str) -> bool:
    """Return whether each line is a whole row. Many programs write TSV with no quoting at all."""
    tabs = {line.count("\t") for line in _iterate_lines(text) if line.strip(" \n")}
    return len(tabs) == 1 and tabs != {0}


def _parse_plain_tsv(text: str) -> Iterator[Record]:
    def unquote(cell: str) -> str:
        quoted = _QUOTED.fullmatch(cell)
        return quoted[1].replace('""', '"') if quoted else cell

    for number, line in enumerate(_iterate_lines(text), 1):
        yield number, [unquote(cell) for cell in line.removesuffix("\n").split("\t")]


# JSON and JSON Lines

_OBJECT = re.compile(r'\{\s*+["}]')  # inside a string, the quote would be escaped
_GAP = re.compile(r"[\s\ufeff]*")  # concatenated files keep their byte-order marks
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_ROW_FORMAT = 'Write each row as an object, such as {"question": "...", "answer": "..."}.'
_TOO_DEEP = f"is past the limit of {MAX_DEPTH} levels of nesting. Flatten it."


def _read_json(text: str, *, lines: bool) -> list[Row]:
    """Read JSON or JSON Lines, whichever the text is.

    `lines` decides only whether a single object is a row or a wrapper around the rows.
    """
    _check_json_size(text)
    values = _parse_json_values(text)
    first = list(islice(values, 2))
    found = _unwrap_rows(first[0], lines) if len(first) == 1 else chain(first, values)
    rows = []
    columns: set[str] = set()
    for number, row in enumerate(found, 1):
        if not isinstance(row, dict):
            raise InputError(f"Row {number} is not a JSON object. {_ROW_FORMAT}")
        columns.update(row)
        check_columns(len(columns))
        _check_values(row, number, 1)
        if len(text) > MAX_CELL_CHARS:
            check_cells(row.items(), f"Row {number}")
        rows.append(row)
    return rows


def _check_json_size(text: str) -> None:
    """Check the limits by counting punctuation, as parsing takes many times the text's memory."""
    objects = sum(1 for _ in islice(_OBJECT.finditer(text), MAX_ROWS + 1))
    check_limit(objects, MAX_ROWS, "rows, nested objects included")
    keys = text.count('":') - text.count('\\":')
    check_columns(keys // max(objects, 1))
    check_limit(keys + text.count(",") + text.count("["), MAX_CELLS, "keys and values")


def _parse_json_values(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder(object_pairs_hook=_build_object, parse_constant=_parse_constant)
    position = 0
    while (gap := _GAP.match(text, position)) and (start := gap.end()) < len(text):
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(_describe_syntax_error(error, start)) from None
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, start) + 1
            cause = _TOO_DEEP if isinstance(error, RecursionError) else f"is unreadable: {error}"
            raise InputError(f"The value that starts on line {line} {cause}") from None
        yield value


def _describe_syntax_error(error: json.JSONDecodeError, start: int) -> str:
    near = one_line(error.doc[max(start, error.pos - 30) : error.pos + 30])
    return (
        f"Line {error.lineno}, column {error.colno} is not valid JSON, near {near!r}: "
        f"{error.msg.removesuffix(' at')}. Look there and just before for a missing bracket or "
        "double quote, a trailing comma, a comment or a code fence."
    )


def _build_object(pairs: list[tuple[str, Any]]) -> Row:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {one_line(key)!r} twice. Keep one.")
    return result


def _parse_constant(name: str) -> float | None:
    return None if name == "NaN" else math.inf  # data frames write NaN for a missing value


def _unwrap_rows(value: Any, lines: bool) -> list[Any]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    nested = [key for key, item in value.items() if isinstance(item, list | dict)]
    arrays = [
        key
        for key, item in value.items()
        if isinstance(item, list) and item and isinstance(item[0], dict)
    ]
    if not nested or (lines and len(value) > len(arrays)):
        return [value] if value else []
    if len(arrays) == 1:
        return list(value[arrays[0]])
    if arrays:
        raise InputError(
            f"It holds several arrays of rows: {one_line(', '.join(map(repr, arrays)))}. "
            "Save the one that you want as a file of its own."
        )
    raise InputError(f"It holds no array of objects. {_ROW_FORMAT}")


def _check_values(value: Any, row: int, depth: int) -> None:
    """Refuse the values that a run could not save."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise InputError(
                f"Row {row} holds half of a character (a lone \\ud800 to \\udfff escape). "
                "Delete that escape."
            )
    elif isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise InputError(f"Row {row} {_TOO_DEEP}")
        for item in value.values() if isinstance(value, dict) else value:
            _check_values(item, row, depth + 1)
    elif isinstance(value, float) and math.isinf(value):
        raise InputError(f"Row {row} holds an infinite number. Write it as text, or as null.")


# xlsx workbooks

_FILLED_COLUMN = re.compile(rb' r="([A-Z]{1,7})\d++"[^<>/]*+>')
_FILLED_ROW = re.compile(rb' r="[A-Z]++(\d{1,10})"[^<>/]*+>')
_SHARED_TEXT = re.compile(rb"<(?:\w+:)?si[ />]")
_SHARED_USE = re.compile(rb' t="s"[^<>]*+>\s*+<[\w:]++>(\d{1,10})<')
_STRAY_CELLS = "Use a part of the data, and delete stray cells far from the table."


def _read_workbook(data: bytes, sheet: str | None) -> list[Row]:
    from python_calamine import CalamineError, CalamineWorkbook

    if not data:
        return []
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_workbook_size(archive)
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
            chosen = _choose_sheet(book, sheet)
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        raise InputError(
            "It is not an xlsx workbook, or it is damaged or has a password. "
            "Save it again as xlsx with no password, or as CSV."
        ) from None
    if chosen is None:
        return []
    grid = chosen.to_python(skip_empty_area=False)
    records = ((number, list(map(_format_cell, cells))) for number, cells in enumerate(grid, 1))
    return _build_rows(records, "Row", f"Name or clear that column of sheet {chosen.name!r}.")


def _choose_sheet(book: CalamineWorkbook, name: str | None) -> CalamineSheet | None:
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


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return format(Decimal(f"{value:.15g}"), "f")  # a spreadsheet shows 15 digits
    return str(value).replace("\r\n", "\n")


def _check_workbook_size(archive: zipfile.ZipFile) -> None:
    """Check the limits before the reader runs, because a small file can need any amount of memory.

    The reader fills in the whole rectangle up to the furthest cell, and copies a shared text into
    every cell that uses it.
    """
    parts = archive.infolist()
    check_limit(sum(part.file_size for part in parts), MAX_UNPACKED_BYTES, "bytes once unpacked")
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
            check_limit(width, MAX_COLUMNS, "columns", _STRAY_CELLS)
            check_limit(height - 1, MAX_ROWS, "rows", _STRAY_CELLS)
            check_limit(cells + height * width, MAX_CELLS, "cells", _STRAY_CELLS)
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
