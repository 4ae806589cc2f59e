"""Reads rows from JSON, JSON Lines and YAML."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, islice
from typing import Any

from evograft.core.errors import InputError
from evograft.core.text import one_line
from evograft.dataloader.limits import (
    MAX_CELL_CHARS,
    MAX_CELLS,
    MAX_DEPTH,
    MAX_ROWS,
    MAX_UNPACKED_BYTES,
    MAX_YAML_CHARS,
    Row,
    check_cells,
    check_columns,
    check_limit,
)

_OBJECT = re.compile(r'\{\s*+["}]')  # inside a string, the quote would be escaped
_GAP = re.compile(r"[\s\ufeff]*")  # concatenated files keep their byte-order marks
# A string, which is kept, or else a comment or a trailing comma.
_TYPED_EXTRAS = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|//.*|,(?=\s*+[]}])')
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_ROW_FORMAT = 'Write each row as an object, such as {"question": "...", "answer": "..."}.'
_TOO_DEEP = f"is past the limit of {MAX_DEPTH} levels of nesting. Flatten it."


def parse_json(text: str, *, lines: bool) -> Any:
    """Parse JSON, or JSON Lines as a list, whichever the text is.

    `lines` decides only whether a single object is a row or a wrapper around the rows.
    """
    _check_json_size(text)
    try:
        values = list(_parse_json_values(text))
    except InputError:  # spaces replace what people add, so that an error keeps its position
        lenient = _TYPED_EXTRAS.sub(lambda found: found[1] or " " * len(found[0]), text)
        values = list(_parse_json_values(lenient))
    if len(values) != 1:
        return values
    [value] = values
    is_row = lines and isinstance(value, dict) and not all(map(_holds_rows, value.values()))
    return [value] if is_row else value


def list_rows(value: Any) -> list[Row]:
    """Return the rows of a parsed document: a list, or an object around one."""
    rows: list[Row] = []
    for row in _unwrap_rows(value):
        rows += _flatten_squad(row) if _is_squad_article(row) else [row]
    return rows


def check_rows(rows: Iterable[Any]) -> None:
    columns: set[str] = set()
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f"Row {number} is not a JSON object. {_ROW_FORMAT}")
        columns.update(row)
        check_columns(len(columns))
        if _check_values(row, number, 1) > MAX_CELL_CHARS:
            check_cells(row.items(), f"Row {number}")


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
        f"{error.msg.removesuffix(' at')}. Look there and just before for a missing bracket, "
        "comma or double quote."
    )


def _build_object(pairs: list[tuple[str, Any]]) -> Row:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {one_line(key)!r} twice. Keep one.")
    return result


def _parse_constant(name: str) -> float | None:
    return None if name == "NaN" else math.inf  # data frames write NaN for a missing value


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _unwrap_rows(value: Any) -> list[Any]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [] if value is None else [value]
    if not any(isinstance(item, list | dict) for item in value.values()):
        return [value] if value else []
    arrays = [key for key, item in value.items() if _holds_rows(item)]
    if len(arrays) == 1:
        return list(value[arrays[0]])
    if arrays:
        raise InputError(
            f"It holds several arrays of rows: {one_line(', '.join(map(repr, arrays)))}. "
            "Save the one that you want as a file of its own."
        )
    raise InputError(f"It holds no array of objects. {_ROW_FORMAT}")


def _is_squad_article(row: Any) -> bool:
    if not isinstance(row, dict) or not _holds_rows(row.get("paragraphs")):
        return False
    return {"context", "qas"} <= {*row["paragraphs"][0]}


def _flatten_squad(article: Row) -> list[Row]:
    """Return a row for each question, with the columns that Hugging Face gives SQuAD."""
    try:
        return [
            {
                **({"id": asked["id"]} if "id" in asked else {}),
                **({"title": article["title"]} if "title" in article else {}),
                "context": paragraph["context"],
                "question": asked["question"],
                "answers": {
                    "text": [answer["text"] for answer in asked["answers"]],
                    "answer_start": [answer.get("answer_start") for answer in asked["answers"]],
                },
            }
            for paragraph in article["paragraphs"]
            for asked in paragraph["qas"]
        ]
    except (KeyError, TypeError):
        raise InputError(
            f"The article {article.get('title', '')!r:.60} is not in SQuAD's form. Give each "
            "paragraph a context and qas, and each of those a question and answers with a text."
        ) from None


def _check_values(value: Any, row: int, depth: int) -> int:
    """Refuse the values that a run could not save, and return the length of the text in them."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise InputError(
                f"Row {row} holds half of a character (a lone \\ud800 to \\udfff escape). "
                "Delete that escape."
            )
        return len(value)
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise InputError(f"Row {row} {_TOO_DEEP}")
        items = chain(value, value.values()) if isinstance(value, dict) else value
        return sum([_check_values(item, row, depth + 1) for item in items])
    if isinstance(value, float) and math.isinf(value):
        raise InputError(f"Row {row} holds an infinite number. Write it as text, or as null.")
    return 1


# YAML

# Only what JSON would also read is typed, so that `no`, `007`, `12:30` and dates stay text.
_YAML_TYPES = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(?:0|[1-9][0-9]{0,30})",
    "float": r"-?(?:0|[1-9][0-9]{0,30})\.[0-9]+",
    "merge": r"<<",
}


def parse_yaml(text: str) -> Any:
    """Parse a YAML document, or several as a list, into the values that JSON has."""
    import yaml

    check_limit(len(text), MAX_YAML_CHARS, "characters of YAML", "Save it as JSON Lines.")
    try:
        _check_yaml_size(text)
        loaded = [each for each in yaml.load_all(text, _make_yaml_loader()) if each is not None]
        return json.loads(json.dumps(loaded[0] if len(loaded) == 1 else loaded, default=str))
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:
        cause = one_line(str(error).replace('in "<unicode string>", ', "at "), 300)
        raise InputError(
            f"It is not valid YAML: {cause}. Check the indentation there, and put quotes around "
            "text that holds a colon or starts with a bracket."
        ) from None


@cache
def _make_yaml_loader() -> Any:
    import yaml

    base = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    loader: Any = type("RowLoader", (base,), {"yaml_implicit_resolvers": {}})
    for name, pattern in _YAML_TYPES.items():
        loader.add_implicit_resolver(
            f"tag:yaml.org,2002:{name}", re.compile(rf"(?:{pattern})\Z"), None
        )
    return loader


def _check_yaml_size(text: str) -> None:
    """Check the limits with each alias expanded, since a few lines can stand for gigabytes."""
    import yaml

    anchored: dict[str | None, tuple[int, int]] = {}
    opened: list[tuple[str | None, int, int]] = []
    values = chars = 0
    for event in yaml.parse(text, _make_yaml_loader()):
        size = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, chars))
            size = 1, 0
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, chars_before = opened.pop()
            anchored[anchor] = values - values_before, chars - chars_before
        elif isinstance(event, yaml.ScalarEvent):
            size = anchored[event.anchor] = 1, len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            size = anchored.get(event.anchor, size)
        values, chars = values + size[0], chars + size[1]
        check_limit(len(opened), MAX_DEPTH, "levels of nesting", "Flatten it.")
        check_limit(values, MAX_CELLS, "keys and values")
        check_limit(chars, MAX_UNPACKED_BYTES, "characters once its aliases are expanded")
