"""Finds, checks and copies the files that a task names in its `files` column."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path, PurePosixPath

from evograft.core.artifact import digest
from evograft.core.errors import InputError
from evograft.core.paths import FileDependency
from evograft.core.secrets import is_secret_file
from evograft.core.task import Task, column_value
from evograft.core.text import one_line
from evograft.dataloader.source import MAX_SOURCE_BYTES, walk_all_files

FILES_COLUMN = "files"
MAX_ATTACHMENTS = 1_000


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
    for written in _parse_file_names(column_value(task, FILES_COLUMN), base):
        name = PurePosixPath(written.replace("\\", "/"))
        if not _exists(path := base / name):
            raise InputError(
                f"The task {one_line(task.prompt)!r} names the file {one_line(written)!r}, "
                f"which is not in {base}."
            )
        is_inside = not name.is_absolute() and ".." not in name.parts
        found[str(name) if is_inside else name.name] = path.resolve()
    return found


def _parse_file_names(value: object, base: Path) -> list[str]:
    if isinstance(value, str):
        text = value.strip()
        value = [text] if text and _exists(base / text) else re.split(r"[;,\n]", text)
        with suppress(ValueError, RecursionError):
            value = json.loads(text) if text.startswith("[") else value
    if not isinstance(value, list | tuple | None) or len(value or ()) > MAX_ATTACHMENTS:
        raise InputError(
            f"The column {FILES_COLUMN!r} must list up to {MAX_ATTACHMENTS:,} names of files."
        )
    return [name for each in value or () if (name := str(each).strip())]


def _exists(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return path.is_file() or path.is_dir()
    return False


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
