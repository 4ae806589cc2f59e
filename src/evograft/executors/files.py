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

MAX_FILES, MAX_BYTES, CHUNK_BYTES = 50_000, 4_000_000_000, 2**23
_PROVIDER_PREFIXES = "OPENAI_", "ANTHROPIC_"
_SYSTEM_FOLDERS = [Path("/", name) for name in ("bin", "sbin", "lib", "dev", "etc", "nix")]
_SYSTEM_FOLDERS += [Path("/usr", name) for name in ("bin", "sbin", "lib", "share", "local/bin")]
_FOLDER_PREFIX = "evograft-on-"


class RemoteFileInfo(NamedTuple):
    """A file on the driver's machine. `modified` is in nanoseconds."""

    path: Path
    size: int
    modified: int
    mode: int


@dataclass(frozen=True)
class DriverEnvironment:
    """The driver's folders, modules and variables, which each worker takes on.

    `marker` is a file that only a worker on the same machine can see. `path_before` and
    `path_after` are the user's own folders on `sys.path`, before and after the installed ones.
    """

    marker: Path
    cwd: Path
    path_before: list[Path]
    path_after: list[Path]
    files: list[FileDependency]
    install_folders: list[Path]
    variables: dict[str, str] = field(repr=False)
    secrets: list[str] = field(repr=False, default_factory=known_secrets)
    version: str = field(default_factory=lambda: version("evograft"))

    @classmethod
    def capture(cls, marker: Path, ship: Iterable[Path], names: Iterable[str]) -> DriverEnvironment:
        """Describe this process, with the files in `ship` and the variables in `names`."""
        path = [each for each in (Path(entry).absolute() for entry in sys.path) if each.is_dir()]
        first = next((at for at, each in enumerate(path) if _is_on_every_node(each)), len(path))
        installed = _install_folders()
        before, after = (
            [each for each in part if not _is_on_every_node(each) and each != installed[0].parent]
            for part in (path[:first], path[first:])
        )
        files = [*map(_list_modules, dict.fromkeys([*before, *after])), *map(FileDependency, ship)]
        wanted = {*names, *(name for name in os.environ if name.startswith(_PROVIDER_PREFIXES))}
        variables = {name: value for name, value in os.environ.items() if name in wanted}
        return cls(marker, Path.cwd(), before, after, files, installed, variables)


def list_files(dependency: FileDependency) -> list[RemoteFileInfo]:
    """List a dependency's files, and stop just past the limit."""
    found = ((file, file.stat()) for file in islice(_walk(dependency), MAX_FILES + 1))
    return [
        RemoteFileInfo(file, stat.st_size, stat.st_mtime_ns, stat.st_mode & 0o777)
        for file, stat in found
    ]


def _walk(dependency: FileDependency) -> Iterator[Path]:
    for path in [dependency.root] if dependency.only is None else dependency.only:
        if path.is_dir():
            yield from walk_files(path, dependency.excluded, hidden=True)
        elif path.is_file():
            yield path


class FileMirror:
    """A node's copy of the driver's files, shared by the workers of one run.

    A file that the node already has, as on a shared disk, is used where it is.
    """

    def __init__(self, driver: DriverEnvironment, channel: Channel) -> None:
        self._driver, self._channel = driver, channel
        self._same_machine = driver.marker.exists()
        name = _FOLDER_PREFIX + driver.marker.name[-8:]
        self.folder = Path(tempfile.gettempdir(), name).resolve()
        self._claim = _claim_folder(self.folder)
        self._fetched: set[FileDependency] = set()
        self._copied: set[Path] = set()
        self._lock = threading.Lock()
        _remove_unclaimed(self.folder.parent)

    def locate(self, text: str) -> Path:
        """Return the path on this node for a path on the driver's machine."""
        path = Path(text)
        copy = self._to_local_path(path)
        if not self._copied.isdisjoint((path, *path.parents)) and copy.exists():
            return copy
        for theirs, ours in zip(self._driver.install_folders, _install_folders(), strict=True):
            if path.is_relative_to(theirs) and _is_on_every_node(path):
                return ours / path.relative_to(theirs)
        return path

    def to_driver_path(self, path: Path) -> Path:
        top = self._to_local_path(Path("/"))
        return Path("/", path.relative_to(top)) if path.is_relative_to(top) else path

    def make_working_folder(self) -> Path:
        """Return the folder from which the driver's relative paths lead to its files."""
        cwd, copy = self._driver.cwd, self._to_local_path(self._driver.cwd)
        if not cwd.is_dir():
            copy.mkdir(parents=True, exist_ok=True)
        return copy if copy.is_dir() else cwd

    def fetch(self, dependencies: Iterable[FileDependency]) -> None:
        for dependency in dependencies:
            if dependency in self._fetched or (self._same_machine and dependency.root.exists()):
                continue
            with self._lock, self._lock_folder():
                if dependency not in self._fetched and not _is_on_every_node(dependency.root):
                    self._copy(dependency)
                self._fetched.add(dependency)

    def close(self) -> None:
        os.close(self._claim)
        _remove_unclaimed(self.folder.parent)

    def _copy(self, dependency: FileDependency) -> None:
        entries, gone = self._channel.call("list_files", dependency, [*self._copied]).result()
        for root in gone:  # such as the adapters that a learner has discarded
            shutil.rmtree(self._to_local_path(root), ignore_errors=True)
            self._copied.discard(root)
        too_much = len(entries) > MAX_FILES or sum(each.size for each in entries) > MAX_BYTES
        if dependency.root.exists() and (too_much or all(_is_current(e.path, e) for e in entries)):
            return
        if too_much:
            raise InputError(
                f"{dependency.root} is past the limit of {MAX_FILES:,} files or {MAX_BYTES:,} "
                "bytes for a copy to another machine. Put it on every node, at that same path."
            )
        for entry in entries:
            if not _is_current(self._to_local_path(entry.path), entry):
                self._download(entry)
        if not entries:
            self._to_local_path(dependency.root).mkdir(parents=True, exist_ok=True)
        self._copied.add(dependency.root)

    def _download(self, entry: RemoteFileInfo) -> None:
        draft, target = self.folder / "draft", self._to_local_path(entry.path)
        with draft.open("wb") as stream:
            for offset in range(0, entry.size, CHUNK_BYTES):
                stream.write(self._channel.call("read_chunk", entry.path, offset).result())
        draft.chmod(entry.mode | 0o600)
        os.utime(draft, ns=(entry.modified, entry.modified))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(target)

    def _to_local_path(self, path: Path) -> Path:
        return self.folder / "files" / os.path.normpath(path).lstrip("/")

    @contextmanager
    def _lock_folder(self) -> Iterator[None]:
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _is_current(file: Path, entry: RemoteFileInfo) -> bool:
    with suppress(OSError):
        return ((found := file.stat()).st_size, found.st_mtime_ns) == (entry.size, entry.modified)
    return False


def _claim_folder(folder: Path) -> int:
    """Create a folder, and return a descriptor that holds a shared lock on it.

    The lock ends with its process, however that ends, so a folder with no lock can be removed.
    """
    while True:
        folder.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError):  # another worker has just removed it
            fcntl.flock(claim := os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(claim), folder.stat()):
                return claim
            os.close(claim)


def _remove_unclaimed(place: Path) -> None:
    for folder in place.glob(f"{_FOLDER_PREFIX}*"):
        with suppress(OSError):
            claim = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(claim)


def _list_modules(folder: Path) -> FileDependency:
    """List a folder's Python files. In one as broad as the home, list only the imported ones."""
    files = {getattr(each, "__dict__", {}).get("__file__") for each in [*sys.modules.values()]}
    paths = (
        Path(each) for each in files if isinstance(each, str) and each.startswith(f"{folder}/")
    )
    found = {each for each in paths if not _is_on_every_node(each)}
    if not is_too_broad(folder):
        found |= {f for f in islice(walk_files(folder, ()), MAX_FILES) if f.suffix == ".py"}
    return FileDependency(folder, tuple(sorted(found)))


def _install_folders() -> list[Path]:
    """List evograft's and Python's folders, innermost first. Every node has its own copies."""
    places = site.getuserbase() + "/lib", sys.prefix, sys.base_prefix
    return [Path(__file__).parents[1], *map(Path, places)]


def _is_on_every_node(path: Path) -> bool:
    """Return whether a path belongs to the system or to Python, and so is never copied.

    A Python installed in /usr does not make a project in /usr/src a part of the system.
    """
    if path in (wide := (Path("/usr"), Path("/usr/local"))):
        return True
    folders = (*_SYSTEM_FOLDERS, *_install_folders())
    return any(path.is_relative_to(each) for each in folders if each not in wide)
