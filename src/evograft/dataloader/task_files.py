"""Finds tasks' data on disk: the files that they name, and copies of the data file."""

from __future__ import annotations

import gzip
import hashlib
import html
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, filterfalse, islice
from pathlib import Path, PurePosixPath

from evograft.core.artifact import digest
from evograft.core.encoding import decode_text
from evograft.core.errors import InputError
from evograft.core.paths import FileDependency
from evograft.core.prompts import distinctive_text
from evograft.core.secrets import is_secret_file
from evograft.core.task import Task, column_value
from evograft.core.text import one_line
from evograft.dataloader.cells import FILES_COLUMN, parse_file_names, path_exists
from evograft.dataloader.files import read_rows
from evograft.dataloader.source import MAX_SOURCE_BYTES, walk_all_files

MAX_LISTED_FILES, MAX_READ_FILES = 50_000, 2_000  # files that are checked by name, and by content
MAX_READ_BYTES, SCANNED_BYTES = 2**25, 2**21  # in total, and per file
MAX_SEARCHED_TASKS = 1_000  # tasks, spread evenly over the data
MAX_SCANNED_ROWS = 50_000  # of a file whose bytes do not show its text
MIN_MATCHES = 5  # a file with this many of the tasks is a copy
MIN_DISTINCT_CHARS = 16  # characters: a shorter prompt may be in any text or word list
MAX_GOLD_DISTANCE = 60  # characters between a short prompt and its gold

_TABLE = re.compile(
    r"\.([ct]sv|jsonl?|ndjson|xls[xmb]?|ods|numbers|parquet|feather|arrow|pkl|pickle"
    r"|zip|7z|tar|t?gz|bz2|xz|zst|bak|old|orig)(?![a-z])"
)
_ENCODED = (".parquet", ".pq", ".arrow", ".feather", ".bz2", ".xz", ".zst", ".xls", ".xlsb")
_LIBRARIES = {"site-packages", "dist-packages"}
_WORD = re.compile(r"[^\W_]+")
_ESCAPE = re.compile(r"\\(?:u([\da-fA-F]{4})|[nrt])")
_TAG = re.compile(r"<[^<>]*>")


@dataclass(frozen=True)
class TaskFiles:
    """The paths that a run's tasks name, and the folder `base` that their names are relative to."""

    base: Path
    named: set[Path] = field(default_factory=set)

    def file_dependencies(self) -> list[FileDependency]:
        if outside := next((p for p in self.named if not p.is_relative_to(self.base)), None):
            raise InputError(
                f"A task's file, {outside}, cannot be copied to another machine, because it is not "
                f"in {self.base}. Move it there."
            )
        return [FileDependency(self.base, tuple(sorted(self.named)))] * bool(self.named)


def find_attachments(task: Task, base: Path) -> dict[str, Path]:
    """Map the relative name of each file or folder in the task's working copy to its real path."""
    found = {}
    for written in parse_file_names(column_value(task, FILES_COLUMN), base):
        name = PurePosixPath(written.replace("\\", "/"))
        if not path_exists(path := base / name):
            raise InputError(
                f"The task {one_line(task.prompt)!r} names the file {one_line(written)!r}, "
                f"which is not in {base}."
            )
        is_inside = not name.is_absolute() and ".." not in name.parts
        found[str(name) if is_inside else name.name] = path.resolve()
    return found


def _list_files(path: Path) -> Iterable[Path]:
    return walk_all_files(path, ()) if path.is_dir() else [path]


def check_attached_secrets(named: Mapping[str, Path]) -> list[str]:
    """Refuse an attached file that holds a key, and list such files in attached folders."""
    for name, path in named.items():
        if path.is_file() and is_secret_file(path):
            raise InputError(
                f"A task names the file {name}, which holds a key or is named like one that does. "
                "It would reach the model. Rename it, or take it out of the column "
                f"{FILES_COLUMN!r}."
            )
    return [
        f"{name}/{file.relative_to(path)}"
        for name, path in named.items()
        if path.is_dir()
        for file in filter(is_secret_file, _list_files(path))
    ]


def copy_attachments(named: Mapping[str, Path], folder: Path) -> None:
    for name, path in named.items():
        for file in filterfalse(is_secret_file, _list_files(path)):
            (target := folder / name / file.relative_to(path)).parent.mkdir(
                parents=True, exist_ok=True
            )
            target.unlink(missing_ok=True)  # an edit may have added a file of this name
            shutil.copy(file, target)


def hash_attachments(paths: Iterable[Path]) -> str:
    hashes = []
    for path in paths:
        size = 0
        for file in _list_files(path):
            if (size := size + file.stat().st_size) > MAX_SOURCE_BYTES:
                raise InputError(
                    f"{path} is past the limit of {MAX_SOURCE_BYTES:,} bytes for a task."
                )
            with file.open("rb") as stream:
                hashes.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return digest(hashes)


def find_data_copies(
    data: Sequence[Path], tasks: Sequence[Task], folders: Iterable[Path], excluded: Sequence[Path]
) -> list[Path]:
    """List the files under `folders`, except the `excluded` ones, that hold several of the tasks.

    A table, an archive or a backup also counts if its name has the stem of a file in `data`.
    """
    stems = [_normalise_words(file.stem) for file in data]
    matcher = _QuotedTaskFinder(tasks[:: len(tasks) // MAX_SEARCHED_TASKS + 1])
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


class _QuotedTaskFinder:
    """Finds tasks in a text by their words alone, since each file format quotes differently."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        golds = {_normalise_words(distinctive_text(task)): task.gold_text for task in tasks}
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
        short = 0
        for prompt, gold in self._short.items():
            if gold.strip() and words.issuperset(prompt.split()) and (at := text.find(prompt)) >= 0:
                end = at + len(prompt) + len(gold) + MAX_GOLD_DISTANCE
                short += gold in text[max(0, at - MAX_GOLD_DISTANCE) : end]
        return short >= max(MIN_MATCHES, len(self._short) / 2)


def _normalise_words(text: str) -> str:
    """Return the words of a text, with a space on both sides of each."""
    text = _ESCAPE.sub(lambda found: chr(int(found[1] or "20", 16)), text)
    return f" {' '.join(_WORD.findall(text.casefold()))} "


def _read_start(file: Path) -> str:
    with suppress(InputError, OSError):
        if file.suffix.lower() in _ENCODED and file.stat().st_size <= MAX_READ_BYTES:
            rows = read_rows(file)[:MAX_SCANNED_ROWS]
            return " ".join(str(cell) for row in rows for cell in row.values())[:SCANNED_BYTES]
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
    with suppress(InputError):
        return decode_text(data)
    return data.decode(errors="replace")  # a binary file, such as a database, may hold text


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
