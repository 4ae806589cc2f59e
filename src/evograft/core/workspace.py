"""The folder in which an agent works on one task, and the files that it leaves there."""

from __future__ import annotations

import hashlib
import os
import stat
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from evograft.core.errors import InputError
from evograft.core.paths import matches_patterns, user_path
from evograft.core.secrets import is_secret_file, redact_bytes

MAX_KEPT_BYTES, MAX_KEPT_FILES = 5_000_000, 1_000  # of what one rollout changed
MAX_ENTRIES = 100_000  # that are looked at in one folder
MAX_UNPACKED_BYTES = 2**28  # of one file in a journal, which may come from anyone
MAX_LEFT_OUT = 20  # that are named
_CACHES = (".git", ".hg", "node_modules", "__pycache__", ".*_cache")
_CACHE_MARKERS = ("pyvenv.cfg", "CACHEDIR.TAG")
# Python or pytest loads these unasked, so with one an agent could make any test pass.
_TEST_HOOKS = (
    "conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "sitecustomize*",
    "usercustomize*", "*.pyc", "*.dist-info", "*.egg-info",
)  # fmt: skip
_TEST_RUNNERS = ("pytest", "_pytest", "pluggy", "unittest")  # `python -m` looks in the folder first
_FOLDER = ("folder",)


@dataclass(frozen=True, eq=False)
class OutputFiles(Mapping[str, bytes]):
    """The files that an agent wrote or changed, as bytes by relative name.

    Attributes:
        deleted: The files and folders that it removed.
        left_out: For each change that was not kept, the reason.

    Example:
        reward = lambda task, output: float(output.files.get("total.txt") == b"42")
    """

    written: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    executable: Sequence[str] = ()
    folders: Sequence[str] = ()
    deleted: Sequence[str] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)
    agent: str = ""  # the command that the copy was laid out for
    # Writes the copy that the agent started in under a folder, and returns it. It is not saved.
    stage: Callable[[Path], Path] | None = field(default=None, repr=False)

    def __getitem__(self, name: str) -> bytes:
        return self.written[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.written)

    def __len__(self) -> int:
        return len(self.written)

    @property
    def has_changes(self) -> bool:
        return bool(self.written or self.folders or self.deleted or self.left_out)

    def restore(self, scratch: str | os.PathLike[str]) -> Path:
        """Rebuild the agent's whole working folder under the empty folder `scratch`. Return it."""
        root = user_path(scratch)
        work = self.stage(root) if self.stage else root
        work.mkdir(parents=True, exist_ok=True)
        for name in (*self.deleted, *self.folders, *self.written):
            if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
                raise InputError(f"An output names the file {name!r}, outside its folder.")
        for name in sorted(self.deleted, reverse=True):
            with suppress(OSError):  # a folder stays if it holds a frozen file
                (work / name).rmdir() if (work / name).is_dir() else (work / name).unlink()
        for name in self.folders:
            with suppress(FileExistsError, NotADirectoryError):  # a frozen file is in the way
                (work / name).mkdir(parents=True)
        for name, data in self.written.items():
            with suppress(FileExistsError, NotADirectoryError, IsADirectoryError):
                (file := work / name).parent.mkdir(parents=True, exist_ok=True)
                file.unlink(missing_ok=True)  # it may be read-only
                file.write_bytes(data)
                file.chmod(0o755 if name in self.executable else 0o644)
        return work

    def to_record(self) -> dict[str, Any]:
        packed = {name: _pack(data) for name, data in self.items()}
        record = {**vars(self), "written": packed, "stage": None}
        return {name: value for name, value in record.items() if value}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> OutputFiles:
        written = {
            name: zlib.decompressobj().decompress(b64decode(packed), MAX_UNPACKED_BYTES)
            for name, packed in record.get("written", {}).items()
        }
        return cls(**{**record, "written": written})


def _pack(data: bytes) -> str:
    """Redact first, since the journal cannot find a secret in what is compressed."""
    return b64encode(zlib.compress(redact_bytes(data))).decode()


class Workspace:
    """A staged copy that an agent is about to work in.

    Args:
        folder: Where the agent starts.
        agent: The command that the copy was laid out for.
        frozen: Patterns of the files whose changes are not kept.
        skill: The name by which the agent must be told to load the skill, if the copy is one.
        instructions: Text that the agent must be given, since it would not find it in the copy.
    """

    def __init__(
        self,
        folder: Path,
        agent: str = "",
        frozen: Sequence[str] = (),
        skill: str = "",
        instructions: str = "",
    ) -> None:
        self.folder, self.skill, self.instructions = folder, skill, instructions
        self._agent, self._frozen = agent, frozen
        self.readable: Sequence[Path] = ()  # beside the folder
        self.environment: Mapping[str, str] = {}  # for the agent's commands
        self._before = dict(_scan(folder))

    def collect(self) -> OutputFiles:
        """Return what has changed. Call it only once every process of the agent has ended.

        No link is followed, since it could lead to a file that was hidden from the agent.
        """
        before, after = self._before, dict(_scan(self.folder))
        left_out: dict[str, str] = {}
        changed: list[str] = []
        for name in sorted(before.keys() | after.keys()):
            if before.get(name) == after.get(name):
                continue
            if reason := self._find_reason_to_drop(name, after.get(name)):
                left_out[name] = reason
            else:
                changed.append(name)
        folders = [name for name in changed if after.get(name) == _FOLDER][:MAX_KEPT_FILES]
        files = [name for name in changed if after.get(name) not in (None, _FOLDER)]
        # A file that has become a folder, or the reverse, has to go first.
        deleted = [
            name
            for name in changed
            if name in before and (name not in after or _FOLDER in (before[name], after[name]))
        ]
        written: dict[str, bytes] = {}
        room = MAX_KEPT_BYTES
        for name in sorted(files, key=lambda name: after[name][1]):
            if (room := room - after[name][1]) < 0 or len(written) == MAX_KEPT_FILES:
                left_out[name] = f"past {MAX_KEPT_BYTES:,} bytes or {MAX_KEPT_FILES:,} files in all"
            elif is_secret_file(file := self.folder / name):
                left_out[name] = "it holds a key, or is named like a file that does"
            else:
                written[name] = file.read_bytes()
        executable = [name for name in written if after[name][2]]
        named = dict([*left_out.items()][:MAX_LEFT_OUT])
        return OutputFiles(written, executable, folders, deleted, named, self._agent)

    def _find_reason_to_drop(self, name: str, state: tuple[Any, ...] | None) -> str:
        """Return why a change is not kept. A new file is frozen only if its folder is."""
        parent = name.rpartition("/")[0]
        if matches_patterns(name if name in self._before else parent, self._frozen):
            return "it is frozen"
        if matches_patterns(name, _TEST_HOOKS) or (
            name.partition("/")[0].partition(".")[0] in _TEST_RUNNERS
        ):
            return "it could change how tests run"
        return "it is a link, or no readable file" if state == ("other",) else ""


def _scan(root: Path) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Yield each entry's name and state: for a file, its size, executable bit and content."""
    folders, seen = [root] if root.resolve() == root.parent.resolve() / root.name else [], 0
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if (seen := seen + 1) > MAX_ENTRIES:
                    return
                path, state = Path(entry.path), _read_state(entry)
                if matches_patterns(entry.name, _CACHES):
                    continue
                if state == _FOLDER:
                    if any(os.path.lexists(path / marker) for marker in _CACHE_MARKERS):
                        continue
                    folders.append(path)
                yield path.relative_to(root).as_posix(), state


def _read_state(entry: os.DirEntry[str]) -> tuple[Any, ...]:
    with suppress(OSError):
        found = entry.stat(follow_symlinks=False)
        if stat.S_ISDIR(found.st_mode):
            return _FOLDER
        if stat.S_ISREG(found.st_mode):
            version: object = found.st_ctime_ns  # too coarse for small files, which change quickly
            if found.st_size <= MAX_KEPT_BYTES:
                version = hashlib.sha256(Path(entry.path).read_bytes()).digest()
            return "file", found.st_size, bool(found.st_mode & stat.S_IXUSR), version
    return ("other",)
