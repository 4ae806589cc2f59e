"""JSON and JSON Lines. The content decides which it is."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from evograft.core.errors import InputError
from evograft.core.text import one_line
from evograft.dataloader.limits import (
    MAX_CELL_CHARS,
    MAX_CELLS,
    MAX_DEPTH,
    MAX_ROWS,
    Row,
    check_cells,
    check_columns,
    check_limit,
)

_OBJECT = re.compile(r'\{\s*+["}]')  # inside a string, the quote would be escaped
_GAP = re.compile(r"[\s\ufeff]*")  # joined files keep their byte-order marks
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_SHAPE = 'Write each row as an object, such as {"question": "...", "answer": "..."}.'
_TOO_DEEP = f"is past the limit of {MAX_DEPTH} levels of nesting. Flatten it."


def json_rows(text: str, *, lines: bool) -> list[Row]:
    """`lines` settles only whether a lone object is a row or a wrapper around the rows."""
    _check_size(text)
    values = _values(text)
    first = list(islice(values, 2))
    found = _unwrapped(first[0], lines) if len(first) == 1 else chain(first, values)
    rows = []
    columns: set[str] = set()
    for number, row in enumerate(found, 1):
        if not isinstance(row, dict):
            raise InputError(f"Row {number} is not a JSON object. {_SHAPE}")
        columns.update(row)
        check_columns(len(columns))
        _check_values(row, number, 1)
        if len(text) > MAX_CELL_CHARS:
            check_cells(row.items(), f"Row {number}")
        rows.append(row)
    return rows


def _check_size(text: str) -> None:
    """Counts punctuation, because parsing takes many times the memory of the text."""
    objects = sum(1 for _ in islice(_OBJECT.finditer(text), MAX_ROWS + 1))
    check_limit(objects, MAX_ROWS, "rows, nested objects included")
    keys = text.count('":') - text.count('\\":')
    check_columns(keys // max(objects, 1))
    check_limit(keys + text.count(",") + text.count("["), MAX_CELLS, "keys and values")


def _values(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant)
    position = 0
    while (gap := _GAP.match(text, position)) and (start := gap.end()) < len(text):
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(_syntax_message(error, start)) from None
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, start) + 1
            cause = _TOO_DEEP if isinstance(error, RecursionError) else f"is unreadable: {error}"
            raise InputError(f"The value that starts on line {line} {cause}") from None
        yield value


def _syntax_message(error: json.JSONDecodeError, start: int) -> str:
    near = one_line(error.doc[max(start, error.pos - 30) : error.pos + 30])
    return (
        f"Line {error.lineno}, column {error.colno} is not valid JSON, near {near!r}: "
        f"{error.msg.removesuffix(' at')}. Look there and just before for a missing bracket or "
        "double quote, a trailing comma, a comment or a code fence."
    )


def _object(pairs: list[tuple[str, Any]]) -> Row:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {one_line(key)!r} twice. Keep one.")
    return result


def _constant(name: str) -> float | None:
    return None if name == "NaN" else math.inf  # data frames write NaN for a missing value


def _unwrapped(value: Any, lines: bool) -> list[Any]:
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
    raise InputError(f"It holds no array of objects. {_SHAPE}")


def _check_values(value: Any, row: int, depth: int) -> None:
    """Refuses what a run could not save."""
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
