"""CSV and its relatives."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from evograft.core.errors import InputError
from evograft.dataloader.limits import (
    MAX_BYTES,
    MAX_CELLS,
    MAX_ROWS,
    Row,
    check_columns,
    check_limit,
)
from evograft.dataloader.table import SAMPLE, Record, table_rows

SEPARATORS = ",\t;|"
SAMPLE_CHARACTERS = 1_000_000
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n ])"?[,;\t ]*(?=\n)', re.IGNORECASE)
_QUOTED = re.compile(r' *"((?:[^"]|"")*+)" *')


def delimited_rows(text: str, usual_separator: str) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    head = text[:SAMPLE_CHARACTERS]
    if declared := _SEPARATOR_LINE.match(text):
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = _separator(head, usual_separator)
    for cells in _sample(head, separator):
        check_columns(sum(map(bool, cells)))
    lines = text.count("\n")
    if lines > MAX_ROWS:  # a cell may have many lines, so count rows, but keep none
        filled = filter(any, csv.reader(_lines(text), delimiter=separator))
        check_limit(sum(1 for _ in islice(filled, 1, MAX_ROWS + 2)), MAX_ROWS, "rows")
    check_limit(lines + text.count(separator), MAX_CELLS, "cells")
    plain = separator == "\t" and _is_plain_tsv(text)
    return table_rows(
        _plain_records(text) if plain else _records(text, separator),
        "Line",
        f"Name that column, or put double quotes around a cell that contains {separator!r}.",
    )


def _lines(text: str) -> Iterator[str]:
    """Lazily, and only at `\\n`: `splitlines` also breaks at characters that cells may hold."""
    return map(re.Match.group, re.finditer(r".*\n|.+", text))


def _sample(head: str, separator: str) -> Iterator[list[str]]:
    reader = csv.reader(_lines(head), delimiter=separator, skipinitialspace=True)
    return islice(filter(None, reader), SAMPLE)


def _separator(head: str, usual: str) -> str:
    """The one that splits most lines, and splits them most evenly."""

    def evenness(separator: str) -> tuple[int, int]:
        widths = [len(cells) for cells in _sample(head, separator)]
        split = Counter(width for width in widths if width > 1)
        if 2 * split.total() <= len(widths):
            return 0, 0
        return max(split.values()), split.total()

    return max(usual + SEPARATORS, key=evenness)


def _records(text: str, separator: str) -> Iterator[Record]:
    reader = csv.reader(_lines(text), delimiter=separator, skipinitialspace=True, strict=True)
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
    """Whether each line is a whole row. Many programs write TSV with no quoting at all."""
    tabs = {line.count("\t") for line in _lines(text) if line.strip(" \n")}
    return len(tabs) == 1 and tabs != {0}


def _plain_records(text: str) -> Iterator[Record]:
    def unquoted(cell: str) -> str:
        quoted = _QUOTED.fullmatch(cell)
        return quoted[1].replace('""', '"') if quoted else cell

    for number, line in enumerate(_lines(text), 1):
        yield number, [unquoted(cell) for cell in line.removesuffix("\n").split("\t")]
