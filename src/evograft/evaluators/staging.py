"""Stages the files beside an evaluator in a job's scratch folder."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from evograft.dataloader.source import HOUR, write_file
from evograft.evaluators.job import OVERLAY
from evograft.sandbox.access import is_private

MAX_ENTRIES, MAX_COPIED_BYTES = 200, 2**22  # of the evaluator's folder, staged for each job
MAX_LINKS = 2_000


class EvaluatorFiles:
    """The files beside the evaluator, staged in each job's folder so that relative paths work.

    Small files are copied, so the evaluator may overwrite them. Large ones are linked.
    """

    def __init__(
        self, folder: Path | None, excluded: Collection[Path], writable: Collection[Path]
    ) -> None:
        self._links: dict[str, Path] = {}
        self.folders: list[str] = []
        self._files: dict[str, tuple[bytes, int]] = {}
        self._bytes_left = MAX_COPIED_BYTES
        entries = sorted(folder.iterdir(), key=Path.is_dir) if folder else []
        wanted = (
            e for e in entries if e.name[0] != "." and e.name != "__pycache__" and e not in excluded
        )
        for entry in islice(wanted, MAX_ENTRIES):
            special = any(path.is_relative_to(entry) for path in (*excluded, *writable))
            if special or not self._copy(entry):
                self._links[entry.name] = entry

    def _copy(self, entry: Path) -> bool:
        """Read a file or folder into memory, unless it has to be linked. Return whether it was."""
        with suppress(OSError):
            room = MAX_ENTRIES - len(self._files) - len(self.folders)
            tree = [entry, *islice(entry.rglob("*"), room)]
            named = {str(path.relative_to(entry.parent)): path for path in tree}
            files = {name: path for name, path in named.items() if path.is_file()}
            size = sum(path.stat().st_size for path in files.values())
            if len(tree) > room or size > self._bytes_left or any(map(Path.is_symlink, tree)):
                return False
            if any(map(is_private, tree)):  # link it instead, so that the sandbox still hides it
                return False
            self._files |= {
                n: (path.read_bytes(), path.stat().st_mode) for n, path in files.items()
            }
            self.folders += [name for name, path in named.items() if path.is_dir()]
            self._bytes_left -= size
            return True
        return False

    @property
    def names(self) -> list[str]:
        return [*self._links, *self._files]

    @property
    def modules(self) -> Iterator[bytes]:
        return (data for name, (data, _) in self._files.items() if name.endswith((".py", "js")))

    def stage(self, scratch: Path) -> None:
        for name in self.folders:
            (scratch / name).mkdir(parents=True, exist_ok=True)
        for name, (data, mode) in self._files.items():
            write_file(scratch / name, data, mode, age=HOUR)
        for name, target in self._links.items():
            (scratch / name).symlink_to(target)


class FolderOverlay:
    """A writable stand-in for the evaluator's folder, at its own path under `OVERLAY` in scratch.

    What is not copied is linked. So are the `opened` paths around the folder, so that `..` works.
    """

    def __init__(
        self,
        home: Path,
        hidden: Collection[Path],
        writable: Collection[Path],
        opened: Collection[Path],
    ) -> None:
        self._files = EvaluatorFiles(home, hidden, writable)
        self._home, self.folder = home, f"{OVERLAY}{home}"
        around = {*home.iterdir()}
        for folder in home.parents:
            inside = (each for each in opened if folder in each.parents)
            around.update(folder / each.relative_to(folder).parts[0] for each in inside)
            if any(map(folder.is_relative_to, opened)):
                around.update(islice(folder.iterdir(), MAX_LINKS + 1))
        staged = {home / Path(name).parts[0] for name in self._files.names}
        staged.update(home / name for name in self._files.folders)
        linked = sorted(around - staged - {home, *home.parents})
        self._links = {f"{OVERLAY}{path}": path for path in linked}

    @property
    def is_too_large(self) -> bool:
        return len(self._links) > MAX_LINKS

    @property
    def names(self) -> list[str]:
        return [*(f"{self.folder}/{name}" for name in self._files.names), *self._links]

    def locate(self, word: str, inside: Path) -> str:
        """Return a word of a command, or its place in the overlay if it is a file in the folder."""
        is_own = word.startswith("/") and Path(word).parent.resolve() == self._home
        return str(inside / self.folder / Path(word).name) if is_own else word

    def stage(self, scratch: Path) -> None:
        (scratch / self.folder).mkdir(parents=True)
        self._files.stage(scratch / self.folder)
        for name, target in self._links.items():
            (scratch / name).symlink_to(target)
