"""Opens a user's file, and names it in whatever goes wrong."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from evograft.core.errors import InputError
from evograft.core.paths import user_path
from evograft.dataloader.delimited import delimited_rows
from evograft.dataloader.json_rows import json_rows
from evograft.dataloader.limits import MAX_BYTES, Row, check_limit
from evograft.dataloader.workbook import workbook_rows

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

EXTENSIONS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx")


def read_rows(path: str | os.PathLike[str], *, sheet: str | None = None) -> list[Row]:
    """The rows of a CSV, TSV, JSON, JSON Lines or xlsx file.

    A table's cells are text, and JSON values keep their types. `sheet` names the worksheet of a
    workbook that holds several tables.
    """
    with _reading(path) as file:
        extension = file.suffix.lower()
        if extension not in EXTENSIONS:
            raise InputError(
                f"Its extension is not one of {', '.join(EXTENSIONS)}. Save it as one of these."
            )
        if extension == ".xlsx":
            rows = workbook_rows(_bytes(file), sheet)
        elif sheet is not None:
            raise InputError("Only an xlsx workbook has sheets. Leave the sheet name out.")
        elif extension in (".csv", ".tsv"):
            rows = delimited_rows(_text(file), "," if extension == ".csv" else "\t")
        else:
            rows = json_rows(_text(file), lines=extension != ".json")
        if not rows:
            raise InputError("It holds no rows of data. Add some, or name another file.")
        return rows


def read_text(path: str | os.PathLike[str]) -> str:
    """A file's text, with `\\n` for every kind of line end."""
    with _reading(path) as file:
        return _text(file)


@contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[Path]:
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


def _bytes(file: Path) -> bytes:
    check_limit(file.stat().st_size, MAX_BYTES, "bytes")
    with file.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)  # a pipe has no size to ask for
    check_limit(len(data), MAX_BYTES, "bytes")
    return data


def _text(file: Path) -> str:
    text = str(decoded(_bytes(file))).replace("\r\n", "\n").replace("\r", "\n")
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise InputError(
            f"Line {line} holds a NUL character, so it is not plain text. Save it as UTF-8 text."
        )
    return text


def decoded(data: bytes) -> CharsetMatch:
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
