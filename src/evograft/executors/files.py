"""Copies the driver's modules, variables and files to a worker's node."""

from __future__ import annotations

import fcntl
import os
import shutil
import site
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from evograft.core.errors import InputError
from evograft.core.paths import FileDependency
from evograft.core.secrets import known_secrets
from evograft.dataloader.source import is_too_broad, walk_files
from evograft.executors.channel import Channel

MAX_FILES, CHUNK_BYTES = 50_000, 2**23
_PROVIDERS = "OPENAI_", "ANTHROPIC_"
_SYSTEM = [Path("/", name) for name in ("bin", "sbin", "lib", "dev", "etc", "nix")]

MAX_BYTES = 4_000_000_000
_PREFIX = "evograft-on-"

_SYSTEM += [Path("/usr", name) for name in ("bin", "sbin", "lib", "share", "local/bin")]


class RemoteFileInfo(NamedTuple):
    path: Path
    size: int
    modified: int
    mode: int


def installed() -> list[Path]:
    """What every node has of its own, though perhaps in another place. The innermost come first."""
    places = site.getuserbase() + "/lib", sys.prefix, sys.base_prefix
    return [Path(__file__).parents[1], *map(Path, places)]


def is_everywhere(path: Path) -> bool:
    """A Python in /usr does not make a project in /usr/src a part of the system."""
    if path in (wide := (Path("/usr"), Path("/usr/local"))):
        return True
    return any(path.is_relative_to(each) for each in (*_SYSTEM, *installed()) if each not in wide)


@dataclass(frozen=True)
class DriverEnvironment:
    """`token` is a file that only a worker on the same machine can see.

    The user's own folders of modules come `before` or `after` the installed ones.
    """

    token: Path
    cwd: Path
    before: list[Path]
    after: list[Path]
    luggage: list[FileDependency]
    installed: list[Path]
    version: str
    variables: dict[str, str] = field(repr=False)
    secrets: list[str] = field(repr=False)

    @classmethod
    def here(cls, token: Path, ship: Iterable[Path], variables: Iterable[str]) -> DriverEnvironment:
        path = [each for each in (Path(entry).absolute() for entry in sys.path) if each.is_dir()]
        first = next((at for at, each in enumerate(path) if is_everywhere(each)), len(path))
        before, after = (
            [each for each in part if not is_everywhere(each) and each != installed()[0].parent]
            for part in (path[:first], path[first:])
        )
        luggage = [*map(_modules_in, dict.fromkeys([*before, *after])), *map(FileDependency, ship)]
        wanted = {*variables}
        values = {k: v for k, v in os.environ.items() if k in wanted or k.startswith(_PROVIDERS)}
        return cls(
            token, Path.cwd(), before, after, luggage, installed(), version("evograft"), values,
            known_secrets(),
        )  # fmt: skip


def _modules_in(folder: Path) -> FileDependency:
    """Of a folder as wide as the home, only those that have been imported."""
    files = {getattr(each, "__dict__", {}).get("__file__") for each in [*sys.modules.values()]}
    paths = (
        Path(each) for each in files if isinstance(each, str) and each.startswith(f"{folder}/")
    )
    found = {each for each in paths if not is_everywhere(each)}
    if not is_too_broad(folder):
        found |= {f for f in islice(walk_files(folder, ()), MAX_FILES) if f.suffix == ".py"}
    return FileDependency(folder, tuple(sorted(found)))


def listing(luggage: FileDependency) -> list[RemoteFileInfo]:
    """It stops just past the limit."""
    found = ((file, file.stat()) for file in islice(_files(luggage), MAX_FILES + 1))
    return [
        RemoteFileInfo(file, it.st_size, it.st_mtime_ns, it.st_mode & 0o777) for file, it in found
    ]


def _files(luggage: FileDependency) -> Iterator[Path]:
    for path in [luggage.root] if luggage.only is None else luggage.only:
        if path.is_dir():
            yield from walk_files(path, luggage.apart, hidden=True)
        elif path.is_file():
            yield path


def chunk(file: Path, offset: int) -> bytes:
    with file.open("rb") as stream:
        stream.seek(offset)
        return stream.read(CHUNK_BYTES)


class FileMirror:
    """What the node has already, as on a shared disk, is used where it is."""

    def __init__(self, origin: DriverEnvironment, line: Channel) -> None:
        self._origin, self._line = origin, line
        self._same_machine = origin.token.exists()
        self.folder = Path(tempfile.gettempdir(), _PREFIX + origin.token.name[-8:]).resolve()
        self._claim = _claimed(self.folder)
        self._fetched: set[FileDependency] = set()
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

    def fetch(self, luggage: Iterable[FileDependency]) -> None:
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

    def _bring(self, piece: FileDependency) -> None:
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

    def _download(self, entry: RemoteFileInfo) -> None:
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


def _holds(file: Path, entry: RemoteFileInfo) -> bool:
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
