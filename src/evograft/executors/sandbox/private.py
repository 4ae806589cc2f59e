"""Finds what has to stay hidden in an opened folder: secret files, histories and run folders."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from evograft.core.secret_files import is_secret_file

MAX_FOLDERS = 100_000
MAX_NAMED, MAX_READ = 50_000, 2_000  # entries judged by their name, and files by their content too
MAX_READ_BYTES, LARGEST_READ = 2**24, 2**18
_HISTORIES = (".git", ".hg", ".evograft")  # these hold earlier versions of data and keys
# Installed libraries are left whole, since their certificates and tests look like secret files.
_LIBRARIES = ("site-packages", "dist-packages", "node_modules", "__pycache__")
_GENERATED = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
_JOURNAL = "journal.sqlite"


def is_private(path: Path) -> bool:
    return path.name in _HISTORIES or os.path.exists(path / _JOURNAL) or is_secret_file(path)


def private_under(root: Path, installed: Collection[Path]) -> Iterator[Path]:
    """The nearest first. To open a folder of keys, such as ~/.aws, is to open what it holds."""
    folders = [] if is_secret_file(root / "any") else [root]
    named = read = size = 0
    for folder in folders:
        entries = _entries(folder)
        if folder != root and _JOURNAL in entries:
            yield folder
            continue
        if folder != root and (folder in installed or not _GENERATED.isdisjoint(entries)):
            continue
        for name, entry in entries.items():
            with suppress(OSError):
                is_folder, named = entry.is_dir(follow_symlinks=False), named + 1
                by_name = name in _HISTORIES or (named <= MAX_NAMED and _has_secret_name(name))
                if by_name and not os.path.exists(folder / name / "__init__.py"):
                    yield folder / name
                elif is_folder and name not in _LIBRARIES and len(folders) < MAX_FOLDERS:
                    folders.append(folder / name)
                elif read < MAX_READ and size < MAX_READ_BYTES and _is_small_file(entry):
                    found = entry.stat()
                    read, size = read + 1, size + found.st_size
                    if _holds_secret(entry.path, found.st_ctime_ns, found.st_size):
                        yield folder / name


def _is_small_file(entry: os.DirEntry[str]) -> bool:
    return entry.is_file() and entry.stat().st_size <= LARGEST_READ


def _entries(folder: Path) -> dict[str, os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return {entry.name: entry for entry in found}
    except OSError:
        return {}


@lru_cache(maxsize=MAX_NAMED)
def _has_secret_name(name: str) -> bool:
    return is_secret_file(Path(os.devnull, name))  # a path with no content to read


@lru_cache(maxsize=10 * MAX_READ)
def _holds_secret(path: str, *_version: int) -> bool:
    return is_secret_file(Path(path))
