"""A node's copy of the driver's files, shared by the workers of one run."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evograft.core.errors import InputError
from evograft.core.travel import Luggage
from evograft.executors.remote.line import Line
from evograft.executors.remote.origin import (
    CHUNK_BYTES,
    MAX_FILES,
    Entry,
    Origin,
    installed,
    is_everywhere,
)

MAX_BYTES = 4_000_000_000
_PREFIX = "evograft-on-"


class Mirror:
    """What the node has already, as on a shared disk, is used where it is."""

    def __init__(self, origin: Origin, line: Line) -> None:
        self._origin, self._line = origin, line
        self._same_machine = origin.token.exists()
        self.folder = Path(tempfile.gettempdir(), _PREFIX + origin.token.name[-8:]).resolve()
        self._claim = _claimed(self.folder)
        self._fetched: set[Luggage] = set()
        self._copied: set[Path] = set()
        self._lock = threading.Lock()
        _sweep(self.folder.parent)

    def locate(self, text: str) -> Path:
        path = Path(text)
        if not self._copied.isdisjoint((path, *path.parents)) and self._copy_of(path).exists():
            return self._copy_of(path)
        for theirs, ours in zip(self._origin.installed, installed(), strict=True):
            if path.is_relative_to(theirs) and is_everywhere(path):
                return ours / path.relative_to(theirs)
        return path

    def original_of(self, path: Path) -> Path:
        top = self._copy_of(Path("/"))
        return Path("/", path.relative_to(top)) if path.is_relative_to(top) else path

    def working_folder(self) -> Path:
        """The one from which the driver's relative paths lead to its files."""
        cwd = self._origin.cwd
        if not cwd.is_dir():
            self._copy_of(cwd).mkdir(parents=True, exist_ok=True)
        return self._copy_of(cwd) if self._copy_of(cwd).is_dir() else cwd

    def fetch(self, luggage: Iterable[Luggage]) -> None:
        for piece in luggage:
            if piece in self._fetched or (self._same_machine and piece.root.exists()):
                continue
            with self._lock, self._alone():
                if piece not in self._fetched and not is_everywhere(piece.root):
                    self._bring(piece)
                self._fetched.add(piece)

    def leave(self) -> None:
        os.close(self._claim)
        _sweep(self.folder.parent)

    def _bring(self, piece: Luggage) -> None:
        entries, gone = self._line.ask("list_files", piece, [*self._copied]).result()
        for root in gone:  # such as the adapters that a learner has discarded
            shutil.rmtree(self._copy_of(root), ignore_errors=True)
            self._copied.discard(root)
        too_much = len(entries) > MAX_FILES or sum(each.size for each in entries) > MAX_BYTES
        if piece.root.exists() and (too_much or all(_holds(e.path, e) for e in entries)):
            return
        if too_much:
            raise InputError(
                f"{piece.root} is past the limit of {MAX_FILES:,} files or {MAX_BYTES:,} bytes "
                "for a copy to another machine. Put it on every node, at that same path."
            )
        for entry in entries:
            if not _holds(self._copy_of(entry.path), entry):
                self._download(entry)
        if not entries:
            self._copy_of(piece.root).mkdir(parents=True, exist_ok=True)
        self._copied.add(piece.root)

    def _download(self, entry: Entry) -> None:
        draft, target = self.folder / "draft", self._copy_of(entry.path)
        with draft.open("wb") as stream:
            for offset in range(0, entry.size, CHUNK_BYTES):
                stream.write(self._line.ask("read_file", entry.path, offset).result())
        draft.chmod(entry.mode | 0o600)
        os.utime(draft, ns=(entry.modified, entry.modified))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(target)

    def _copy_of(self, path: Path) -> Path:
        return self.folder / "files" / os.path.normpath(path).lstrip("/")

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _holds(file: Path, entry: Entry) -> bool:
    with suppress(OSError):
        return ((found := file.stat()).st_size, found.st_mtime_ns) == (entry.size, entry.modified)
    return False


def _claimed(folder: Path) -> int:
    """The lock goes with its process, however that ends. So a folder with none can be swept."""
    while True:
        folder.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError):  # it was swept meanwhile
            fcntl.flock(claim := os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(claim), folder.stat()):
                return claim
            os.close(claim)


def _sweep(place: Path) -> None:
    for folder in place.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            claim = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(claim)
