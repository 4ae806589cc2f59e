"""Makes rows of a grid of cells by finding its header, and reads CSV and TSV into such a grid."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, dropwhile, islice, starmap
from statistics import median_high
from string import ascii_uppercase

from evograft.core.dates import parse_date
from evograft.core.errors import InputError
from evograft.core.numbers import is_missing, parse_number
from evograft.core.text import format_count, one_line
from evograft.dataloader.columns import is_header
from evograft.dataloader.limits import (
    MAX_BYTES,
    MAX_CELL_CHARS,
    MAX_CELLS,
    MAX_ROWS,
    Row,
    TableRows,
    check_cells,
    check_columns,
    check_limit,
)

Record = tuple[int, list[str]]
"""A line or row number, as the user's editor shows it, and its cells."""
SAMPLE_RECORDS = 50  # the records that decide the separator and the header
MAX_TITLE_ROWS = 5  # directly above a header, with no empty row between


def build_rows(records: Iterator[Record], unit: str, overflow_fix: str) -> list[Row]:
    """Find the header, and make a row of each record below it.

    Errors call a record a `unit`, and suggest `overflow_fix` for a cell that has no column.
    """
    row_numbers: dict[int, int] = {}  # by line, since a cell may have several lines

    def strip(row_number: int, record: Record) -> Record:
        number, cells = record
        if unit == "Line" and row_number != number:
            row_numbers[number] = row_number
        return number, _strip_cells(cells, unit, number)

    records = starmap(strip, enumerate(records, 1))
    sample = list(islice(dropwhile(lambda record: not any(record[1]), records), SAMPLE_RECORDS))
    if not sample:
        return []
    if names := _name_choice_columns([cells for _, cells in sample if any(cells)]):
        sample.insert(0, (sample[0][0], names))
    start = _find_header([cells for _, cells in sample])
    number, header = sample[start]
    heading = f"header ({unit.lower()} {number})"
    names = _read_column_names(header, heading)
    if not names[0] and any(cells and cells[0] for _, cells in sample[start + 1 :]):
        names[0] = "(index)"  # data frames are saved with an unnamed first column
    rows = TableRows()
    for number, cells in chain(sample[start + 1 :], records):
        if not any(cells) or cells == header:  # concatenated files repeat their header
            continue
        if len(cells) != len(names) or "" in names:
            _check_row_width(cells, names, f"{unit} {number}", heading, overflow_fix)
            cells += [""] * (len(names) - len(cells))
        row = dict(zip(names, cells, strict=False))
        row.pop("", None)
        rows.append(row)
        rows.places.append((row_numbers.get(number, number), number))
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


def _name_choice_columns(sample: list[list[str]]) -> list[str]:
    """Name the columns of MMLU's CSV, which has no header: a question, options and a letter."""
    width = _measure_width(sample[0])
    letters = [*ascii_uppercase[: max(width - 2, 0)]]
    fits = all(_measure_width(cells) == width and cells[width - 1] in letters for cells in sample)
    return ["question", *letters, "answer"] if fits and len(letters) > 2 else []


def _find_header(sample: list[list[str]]) -> int:
    """Return the index of the header: the first row with the usual names, if titles precede it.

    Failing that, skip the rows that are narrower than the table, if they have one cell, or if an
    empty row or a row of names separates them from its values.
    """
    named = next((index for index, cells in enumerate(sample) if is_header(cells)), None)
    if named is not None and (named <= MAX_TITLE_ROWS or not any(sample[named - 1])):
        return named
    widths = [_measure_width(cells) for cells in sample]
    for index, cells in enumerate(sample):
        if not any(cells):
            continue
        below = widths[index + 1 :]
        width = median_high([each for each in below if each] or [0])
        if widths[index] >= width:
            return index
        first = index + 1 + below.index(width)
        is_title = 0 in widths[index:first] or _is_row_of_names(sample[first:])
        if sum(map(bool, cells)) > 1 and not is_title:
            return index
    return 0


def _is_row_of_names(rows: list[list[str]]) -> bool:
    """Return whether the first row has distinct words, over numbers, dates or repeated labels."""
    names, *below = (cells for cells in rows if any(cells))
    if len(below) < 2 or len({*names} - {""}) < _measure_width(names) - (not names[0]):
        return False
    if any(_is_value(name) or (name and is_missing(name)) for name in names):
        return False
    for index, name in enumerate(names):
        column = [cells[index] for cells in below if cells[index:] and not is_missing(cells[index])]
        are_labels = name not in column and 3 * len({*column}) <= len(column)
        if name and column and (are_labels or all(map(_is_value, column))):
            return True
    return False


def _is_value(cell: str) -> bool:
    return bool(parse_number(cell) or parse_date(cell, True) or parse_date(cell, False))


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


def read_delimited(text: str, usual_separator: str) -> tuple[list[Row], str]:
    """Return the rows, and the separator that was found."""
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
    if separator == "," and _starts_with_title(head):
        text = text[text.index("\n") :]
    rows = build_rows(
        _parse_plain_tsv(text) if plain else _parse_quoted(text, separator),
        "Line",
        f"Name that column, or put double quotes around a cell that contains {separator!r}.",
    )
    return rows, separator


def _starts_with_title(head: str) -> bool:
    """Tell a typed title, as in `Sales, May 2024`, from a header of the same width.

    It has a space after each comma, and the line below has names and no such space.
    """
    title, _, rest = head.partition("\n")
    if ", " not in title or re.search(r'"|,[^ ,]', title) or ", " in rest.partition("\n")[0]:
        return False
    if not re.search(r"\w \w|\d", title):  # single words, as in `q, a`, are names
        return False
    below = [*_sample_records(rest, ",")]
    return any(map(any, below)) and not is_header(title.split(",")) and _is_row_of_names(below)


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
