"""What lies beside the evaluator, put in each job's working folder for relative paths to find."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path

from evograft.dataloader.source import HOUR, write_file
from evograft.executors.sandbox.private import is_private

MAX_ENTRIES = 200
MAX_COPIED_BYTES = 2**22


class Surroundings:
    """Small things are copies, which an evaluator may overwrite. Large ones are links."""

    def __init__(
        self, folder: Path | None, apart: Collection[Path], shared: Collection[Path]
    ) -> None:
        self._links: dict[str, Path] = {}
        self._folders: list[str] = []
        self._files: dict[str, tuple[bytes, int]] = {}
        self._room = MAX_COPIED_BYTES
        entries = sorted(folder.iterdir(), key=Path.is_dir) if folder else []
        wanted = (
            e for e in entries if e.name[0] != "." and e.name != "__pycache__" and e not in apart
        )
        for entry in islice(wanted, MAX_ENTRIES):
            special = any(path.is_relative_to(entry) for path in (*apart, *shared))
            if special or not self._copy(entry):
                self._links[entry.name] = entry

    def _copy(self, entry: Path) -> bool:
        with suppress(OSError):
            spare = MAX_ENTRIES - len(self._files) - len(self._folders)
            tree = [entry, *islice(entry.rglob("*"), spare)]
            named = {str(path.relative_to(entry.parent)): path for path in tree}
            files = {name: path for name, path in named.items() if path.is_file()}
            size = sum(path.stat().st_size for path in files.values())
            if len(tree) > spare or size > self._room or any(map(Path.is_symlink, tree)):
                return False
            if any(map(is_private, tree)):  # behind a link, the sandbox keeps it hidden
                return False
            self._files |= {
                n: (path.read_bytes(), path.stat().st_mode) for n, path in files.items()
            }
            self._folders += [name for name, path in named.items() if path.is_dir()]
            self._room -= size
            return True
        return False

    @property
    def names(self) -> list[str]:
        return [*self._links, *self._files]

    def put(self, scratch: Path) -> None:
        for name in self._folders:
            (scratch / name).mkdir(parents=True, exist_ok=True)
        for name, (data, mode) in self._files.items():
            write_file(scratch / name, data, mode, age=HOUR)
        for name, target in self._links.items():
            (scratch / name).symlink_to(target)
