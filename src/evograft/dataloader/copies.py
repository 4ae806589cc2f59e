"""Finds the backups and exports of a data file, which hold its gold answers too."""

from __future__ import annotations

import gzip
import html
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from evograft.core.task import Task
from evograft.dataloader.source import walk_all_files

MAX_LISTED_FILES, MAX_READ_FILES = 50_000, 2_000  # files that are checked by name, and by content
MAX_READ_BYTES, SCANNED_BYTES = 2**25, 2**21  # in total, and per file
MAX_SEARCHED_TASKS = 1_000  # tasks, spread evenly over the data
MIN_MATCHES = 5  # a file with this many of the tasks is a copy
MIN_DISTINCT_CHARS = 16  # characters: a shorter prompt may be in any text or word list
MAX_GOLD_DISTANCE = 60  # characters between a short prompt and its gold

_TABLE = re.compile(
    r"\.([ct]sv|jsonl?|ndjson|xls[xmb]?|ods|numbers|parquet|feather|arrow|pkl|pickle"
    r"|zip|7z|tar|t?gz|bz2|xz|zst|bak|old|orig)(?![a-z])"
)
_LIBRARIES = {"site-packages", "dist-packages"}
_WORD = re.compile(r"[^\W_]+")
_ESCAPE = re.compile(r"\\(?:u([\da-fA-F]{4})|[nrt])")
_TAG = re.compile(r"<[^<>]*>")


def find_data_copies(
    data: Sequence[Path], tasks: Sequence[Task], folders: Iterable[Path], excluded: Sequence[Path]
) -> list[Path]:
    """List the files under `folders`, except the `excluded` ones, that hold several of the tasks.

    A table, an archive or a backup also counts if its name has the stem of a file in `data`.
    """
    stems = [_normalise_words(file.stem) for file in data]
    matcher = _TaskMatcher(tasks[:: len(tasks) // MAX_SEARCHED_TASKS + 1])
    walks = (walk_all_files(root, excluded, hidden=True) for root in dict.fromkeys(folders))
    copies, read, size = [], 0, 0
    for file in dict.fromkeys(islice(chain.from_iterable(walks), MAX_LISTED_FILES)):
        if not _LIBRARIES.isdisjoint(file.parts):
            continue
        if _TABLE.search(file.name.lower()) and any(
            stem in _normalise_words(file.stem) for stem in stems
        ):
            copies.append(file)
        elif read < MAX_READ_FILES and size < MAX_READ_BYTES:
            text = _read_start(file)
            read, size = read + 1, size + len(text)
            if matcher.matches(text):
                copies.append(file)
    return copies


class _TaskMatcher:
    """Finds tasks in a text by their words alone, since each file format quotes differently."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        golds = {_normalise_words(task.prompt): task.gold_text for task in tasks}
        self._short = {
            p: _normalise_words(g) for p, g in golds.items() if len(p) < MIN_DISTINCT_CHARS
        }
        # A database joins a prompt's first and last word to the cells beside it.
        self._long = {p.strip(): {*p.split()[1:-1]} for p in golds if p not in self._short}

    def matches(self, text: str) -> bool:
        text = _normalise_words(text)
        words = {*text.split()}
        long = (p for p, inner in self._long.items() if inner <= words and p in text)
        if len([*islice(long, MIN_MATCHES)]) == MIN_MATCHES:
            return True
        short = sum(
            gold
            in text[
                max(0, at - MAX_GOLD_DISTANCE) : at + len(prompt) + len(gold) + MAX_GOLD_DISTANCE
            ]
            for prompt, gold in self._short.items()
            if gold.strip() and words.issuperset(prompt.split()) and (at := text.find(prompt)) >= 0
        )
        return short >= max(MIN_MATCHES, len(self._short) / 2)


def _normalise_words(text: str) -> str:
    """Return the words of a text, with a space on both sides of each."""
    text = _ESCAPE.sub(lambda found: chr(int(found[1] or "20", 16)), text)
    return f" {' '.join(_WORD.findall(text.casefold()))} "


def _read_start(file: Path) -> str:
    data = b""
    # If unpacking fails, the bytes that were read so far are searched.
    with suppress(OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error):
        with file.open("rb") as stream:
            data = stream.read(SCANNED_BYTES)
        if data.startswith(b"\x1f\x8b"):
            with gzip.open(file) as unpacked:
                data = unpacked.read(SCANNED_BYTES)
        elif data.startswith(b"PK\3\4"):
            return " ".join(_read_archive(file))
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return data.decode("utf-16", "replace")
    return data.decode(errors="replace")


def _read_archive(file: Path) -> Iterator[str]:
    """Yield each member's text, starting with `sharedStrings.xml`, which has a workbook's cells."""
    left = SCANNED_BYTES
    with zipfile.ZipFile(file) as archive:
        for name in sorted(archive.namelist(), key=lambda name: "sharedStrings" not in name):
            with archive.open(name) as member:
                text = member.read(left).decode(errors="replace")
            yield html.unescape(_TAG.sub(" ", text)) if name.endswith(".xml") else text
            if (left := left - len(text) - 1_000) <= 0:  # empty members take time too
                return
