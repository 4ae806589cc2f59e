"""A program on disk: read once, and written out again with a candidate's changes."""

from __future__ import annotations

import hashlib
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from pathlib import Path

from evograft.core.errors import InputError
from evograft.core.paths import matches
from evograft.core.secret_files import is_secret_file
from evograft.core.text import one_line
from evograft.dataloader.files import read_text
from evograft.dataloader.rewriting import rewritten_or_utf8

HOUR = 3600
MAX_FILES = 2_000
MAX_BYTES = 200_000_000
_LITTER = ("__pycache__", "node_modules", "openevolve_output", ".DS_Store", ".*_cache", ".*.swp")


@dataclass(frozen=True)
class Source:
    """`files` holds the bytes and mode of each file. The model sees and edits only `texts`."""

    name: str
    is_folder: bool
    texts: Mapping[str, str]
    files: Mapping[str, tuple[bytes, int]] = field(default_factory=dict)
    path: Path | None = None
    frozen: Sequence[str] = ()
    secret_files: Sequence[str] = ()  # they were left out

    @property
    def notes(self) -> list[str]:
        return left_out_notes(self.secret_files)

    @property
    def carried(self) -> list[str]:
        return [name for name in self.files if name not in self.texts]

    @property
    def carried_digests(self) -> dict[str, str]:
        return {name: hashlib.sha256(self.files[name][0]).hexdigest()[:16] for name in self.carried}

    def as_it_was(self, texts: Mapping[str, str]) -> Source:
        files = {
            name: (
                data
                if texts.get(name) == self.texts.get(name)
                else rewritten_or_utf8(data or b"", texts[name]),
                mode,
            )
            for name, (data, mode) in self.files.items()
            if name in texts or name not in self.texts
        }
        return replace(self, texts=texts, files=files)

    def render(self, texts: Mapping[str, str]) -> str | Files:
        return Files(self, texts) if self.is_folder else texts[self.name]

    def stage(self, texts: Mapping[str, str], target: Path) -> None:
        """Write a candidate as the file or folder `target`. What it left alone is byte for byte.

        Changed files are the newest and binaries the oldest, so that `make` builds them again.
        """
        for name in dict.fromkeys([*self.carried, *texts]):
            data, mode = self.files.get(name) or (None, mode_for(texts[name]))
            if data is None or texts.get(name) != self.texts.get(name):
                data, age = rewritten_or_utf8(data or b"", texts[name]), 0
            else:
                age = 2 * HOUR if b"\0" in data[:1024] else HOUR
            file = target / name if self.is_folder else target
            file.parent.mkdir(parents=True, exist_ok=True)
            write_file(file, data, mode, age=age if self.is_folder else 0)


def left_out_notes(secret_files: Sequence[str]) -> list[str]:
    names = one_line(", ".join(secret_files), 2_000)
    return [f"Left out, since they hold keys or are named like it: {names}."] if names else []


def mode_for(text: str) -> int:
    return 0o755 if text.startswith("#!") else 0o644


def write_file(file: Path, data: bytes, mode: int, *, age: float) -> None:
    file.write_bytes(data)
    file.chmod(mode & 0o777 | 0o600)
    os.utime(file, (then := time.time() - age, then))


class Files(dict[str, str]):
    """A folder's editable texts by name, which can be written out with all its other files."""

    def __init__(self, source: Source, texts: Mapping[str, str]) -> None:
        super().__init__(texts)
        self._source = source

    def with_frozen(self) -> dict[str, str]:
        source = self._source
        held = (name for name in source.carried if matches(name, source.frozen))
        return {n: source.files[n][0].decode("utf-8-sig", "replace") for n in held} | self

    def write_to(self, target: Path) -> None:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(
                f"{target} is not an empty folder. Name a new one, or merge with `evograft apply`."
            )
        self._source.stage(self, target)


def read_source(path: Path, frozen: Sequence[str], apart: Sequence[Path]) -> Source:
    """`apart` are paths that are no part of the program, even if they lie in its folder."""
    if not path.is_dir():
        if frozen:
            raise InputError("Only a folder has files to freeze. In one file, use evolve blocks.")
        text = read_text(path)
        return Source(path.name, False, {path.name: text}, {path.name: _held(path)}, path.resolve())
    root, size = path.resolve(), 0
    texts: dict[str, str] = {}
    files: dict[str, tuple[bytes, int]] = {}
    secret_files = []
    for file in all_files_under(root, apart, hidden=True):
        if is_secret_file(file):
            secret_files.append(file.relative_to(root).as_posix())
            continue
        if len(files) == MAX_FILES or (size := size + file.stat().st_size) > MAX_BYTES:
            raise InputError(
                f"{path} is past the limit of {MAX_FILES:,} files or {MAX_BYTES:,} bytes. "
                "Keep data beside the evaluator, and name only the program's folder."
            )
        files[name := file.relative_to(root).as_posix()] = _held(file)
        if not matches(name, [*frozen, ".*"]) and not file.is_symlink():
            with suppress(InputError):  # it is not text
                texts[name] = read_text(file)
    for pattern in frozen:
        if not any(matches(name, [pattern]) for name in [*files, *secret_files]):
            raise InputError(f"The pattern to freeze, {pattern!r}, matches no file in {path}.")
    if not texts:
        cause = f"{path} holds no text file that may be edited."
        raise InputError(" ".join([cause, *left_out_notes(secret_files)]))
    return Source(root.name, True, texts, files, root, frozen, secret_files)


def files_under(root: Path, apart: Sequence[Path], hidden: bool = False) -> Iterator[Path]:
    """Nearest first, less environments, caches, run folders and the files that hold keys."""
    return filterfalse(is_secret_file, all_files_under(root, apart, hidden))


def all_files_under(root: Path, apart: Sequence[Path], hidden: bool = False) -> Iterator[Path]:
    """With the files that hold keys, for a caller that names those and reads none of them."""
    skipped = [*_LITTER, *([".git", ".hg", ".evograft"] if hidden else [".*"])]
    left_out = {path.resolve() for path in apart}
    folders = [root]
    for folder in folders:
        with suppress(PermissionError):
            for entry in sorted(folder.iterdir()):
                if matches(entry.name, skipped) or entry in left_out:
                    continue
                if entry.is_file():
                    yield entry
                elif entry.is_dir() and not entry.is_symlink() and not _is_generated(entry):
                    folders.append(entry)


def is_broad(folder: Path) -> bool:
    """Whether a folder holds too much to be opened without being named."""
    wide = Path.home(), Path(tempfile.gettempdir())
    return any(each.resolve().is_relative_to(folder.resolve()) for each in wide)


def _is_generated(folder: Path) -> bool:
    signs = "pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "journal.sqlite"
    return any(os.path.lexists(folder / sign) for sign in signs)


def _held(file: Path) -> tuple[bytes, int]:
    try:
        return file.read_bytes(), file.stat().st_mode
    except OSError as error:
        raise InputError(f"Cannot read {file}. {error.strerror}.") from None
