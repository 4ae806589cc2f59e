"""One version of a repository in a sandbox process of its own, where its commands are run."""

from __future__ import annotations

import json
import math
import os
import pickle
import re
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from evograft.core.errors import Rejected
from evograft.core.secrets import is_secret_file
from evograft.core.text import truncate
from evograft.dataloader.repository import MAX_FILES, list_ignored
from evograft.dataloader.source import (
    HOUR,
    SourceSnapshot,
    find_packages,
    walk_all_files,
    write_file,
)
from evograft.evaluators.benchmark import tracer
from evograft.evaluators.benchmark.commands import VENVS, RepositoryCommand, find_import_roots
from evograft.evaluators.benchmark.timer import time_command
from evograft.evaluators.benchmark.traces import BenchmarkTrace, read_trace
from evograft.evaluators.results import ERROR_CHARS
from evograft.evaluators.tampering import FileStamp, file_stamp
from evograft.sandbox.pool import SandboxPool

_MISSING_MODULE = re.compile(r"(?:No module named|cannot import name|find module) '([\w./-]+)")
_MODULE_SUFFIXES = (".py", ".so", ".js", ".mjs", ".cjs", ".ts", ".json", ".node")
_PATH = re.compile(r"[\w-]*(?:[./]+[\w-]+)+")


class TimedOutput(NamedTuple):
    output: str
    seconds: float


class RepositoryLayout:
    """What a copy needs besides its files: the repository's environment and its import roots."""

    def __init__(self, source: SourceSnapshot, root: Path) -> None:
        self.venvs = venvs = [name for name in VENVS if (root / name / "pyvenv.cfg").is_file()]
        self.links = find_packages(root, source.files) | {name: root / name for name in venvs}
        self.bins = [*(root / name / "bin" for name in venvs[:1]), root / "node_modules/.bin"]
        self.import_roots = find_import_roots(source.files)


def find_needed_file(error: str, source: SourceSnapshot) -> str | None:
    """Return a file or folder that git ignores, and that an error names as a path or a module."""
    if not (root := source.path) or not root.is_dir():
        return None
    ignored = {*list_ignored(root, source.frozen)}
    paths = {word.lstrip("./") for word in _PATH.findall(error)}
    paths -= {each for each in paths if any(f"/{n}".endswith(f"/{each}") for n in source.files)}
    modules = {word.lstrip("./").replace(".", "/") for word in _MISSING_MODULE.findall(error)}
    for file in islice(walk_all_files(root, (), hidden=True), MAX_FILES):
        name = file.relative_to(root).as_posix()
        if name in source.files or ignored.isdisjoint([file, *file.parents]):
            continue
        folder, _, leaf = name.rpartition("/")
        module = f"/{folder}/{leaf.partition('.')[0]}" if leaf.endswith(_MODULE_SUFFIXES) else ""
        if file.parent in ignored and any(f"/{folder}".endswith(f"/{each}") for each in modules):
            return folder
        is_named = any(f"/{name}".endswith(f"/{each}") for each in paths)
        is_named |= any(module.endswith(f"/{each}") for each in modules)
        if is_named and not is_secret_file(file):
            return name
    return None


class RepositoryCopy:
    """A staged version. It holds its sandbox process until `close`, or until the pool closes."""

    def __init__(
        self, pool: SandboxPool, source: SourceSnapshot, layout: RepositoryLayout,
        texts: Mapping[str, str], extra: Mapping[str, tuple[bytes, int]],
    ) -> None:  # fmt: skip
        self._held = ExitStack()
        self._process = self._held.enter_context(pool.borrow())
        self.texts, self._layout = texts, layout
        self.folder = self._process.scratch / source.name
        self._inside = self._process.inside / source.name
        source.stage(texts, self.folder)
        for name, (data, mode) in extra.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_file(self.folder / name, data, mode, age=HOUR)
        for name, target in layout.links.items():
            if not os.path.lexists(link := self.folder / name):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)
        self._stamps = dict(self._list_entries())

    @property
    def is_usable(self) -> bool:
        return self._process.alive and self.folder.exists()

    def close(self) -> None:
        if self._process.scratch.exists():
            self._held.close()

    def run(
        self, command: RepositoryCommand, deadline: float = math.inf, stdin: str = "",
        variables: Mapping[str, str] | None = None, imports: Sequence[Path] = (),
    ) -> TimedOutput:  # fmt: skip
        """Run a command in a fresh process. Raise `Rejected`, with its output, if it fails."""
        roots = [*imports, *(self._inside / each for each in self._layout.import_roots)]
        paths = {"PYTHONPATH": _join_paths(roots), "PATH": _join_paths(self._layout.bins)}
        # With a fixed seed, a benchmark prints a set in the same order each time.
        variables = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"), **(variables or {})}
        job, began = partial(time_command, command.line, variables, paths), time.monotonic()
        result = self._process.run(pickle.dumps(job), deadline, folder=self._inside, stdin=stdin)
        output, errors = (
            text.replace(f"{self._inside}/", "") for text in (result.stdout, result.stderr)
        )
        failure, why = result.failure, result.why
        if failure == "timeout":
            why = f"It was stopped after {time.monotonic() - began:.3g} s."
        elif not failure:
            status, seconds = json.loads(result.reply)
            if not status:
                return TimedOutput(output, seconds)
            failure, why = "failed", f"It exited with status {status}."
        shown = (truncate(text.strip(), ERROR_CHARS // 2) for text in (output, errors))
        raise Rejected(
            failure, "\n".join(filter(None, [f"`{command.line}` failed. {why}", *shown]))
        )

    def run_check(
        self, check: RepositoryCommand, output: str, expected: str, deadline: float
    ) -> None:
        """Give the check a benchmark's output on standard input, and the start's in a file."""
        with self._temporary_folder() as (folder, inside):
            (folder / "expected").write_text(expected, "utf-8", "replace")
            self.run(check, deadline, output, {"START_OUTPUT": str(inside / "expected")})

    def trace(
        self, bench: RepositoryCommand, frozen: Iterable[str], hashes: bool, deadline: float
    ) -> BenchmarkTrace | None:
        """Run the benchmark under the tracer. Return None if it ran no frozen Python code."""
        own = [*(self._inside / name for name in frozen if name.endswith(".py")), *bench.outside]
        rules = {"root": str(self._inside), "benchmark": [*map(str, own)], "hashes": hashes}
        with self._temporary_folder() as (folder, inside):
            (folder / tracer.RULES).write_text(json.dumps(rules))
            shutil.copy(tracer.__file__, folder / "sitecustomize.py")
            self.run(bench, deadline, imports=[inside])
            return read_trace(folder.glob("*.trace"))

    @contextmanager
    def _temporary_folder(self) -> Iterator[tuple[Path, Path]]:
        folder = self._process.scratch / f".{os.urandom(8).hex()}"
        folder.mkdir()
        try:
            yield folder, self._process.inside / folder.name
        finally:
            _remove(folder)

    def accept_changes(self) -> set[str]:
        """Keep what commands wrote, and return its paths. A new folder stands for its content."""
        old, self._stamps = self._stamps, dict(self._list_entries())
        return self._compare(old, self._stamps)

    def undo_changes(self, allowed: Collection[str]) -> None:
        """Delete what commands wrote, but for `allowed` paths, so that no run helps the next."""
        for name in sorted(self._compare(self._stamps, dict(self._list_entries()))):
            if name in allowed:
                continue
            if name in self._stamps:
                raise Rejected(
                    "tampered", f"It changed {Path(name).name} as it ran, which the start does not."
                )
            _remove(self._process.scratch.parent / name)

    def entry_name(self, file: str) -> str:
        """Return the path by which `accept_changes` names a file of the repository."""
        return str((self.folder / file).relative_to(self._process.scratch.parent))

    @staticmethod
    def _compare(old: Mapping[str, FileStamp], new: Mapping[str, FileStamp]) -> set[str]:
        added = {
            name
            for name in new.keys() - old.keys()
            if name.rpartition("/")[0].removesuffix("/__pycache__") in old
        }
        return added | {name for name, stamp in old.items() if new.get(name, ()) != stamp}

    def _list_entries(self) -> Iterator[tuple[str, FileStamp]]:
        """Yield what a job can write, in scratch and the temporary folder, except for bytecode."""
        home, folders = self._process.scratch.parent, [self._process.scratch.name, "tmp"]
        for folder in folders:
            is_cache = folder.endswith("/__pycache__")
            parent = folder.rpartition("/")[0] if is_cache else folder
            if not is_cache:
                yield folder, None
            with suppress(OSError), os.scandir(home / folder) as entries:
                for entry in entries:
                    module = entry.name.partition(".")[0]
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(f"{folder}/{entry.name}")
                    elif not (is_cache and _is_bytecode(entry.name, home / parent / module)):
                        yield f"{folder}/{entry.name}", file_stamp(Path(entry), follow=False)


def _is_bytecode(name: str, module: Path) -> bool:
    return name.endswith(".pyc") and os.path.isfile(f"{module}.py")


def _join_paths(paths: Iterable[Path]) -> str:
    return os.pathsep.join(map(os.path.normpath, paths))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()
    if os.path.lexists(path):
        raise Rejected("tampered", f"It left {path.name}, which cannot be deleted.")
