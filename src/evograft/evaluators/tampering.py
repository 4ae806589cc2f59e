"""Detects candidates that read or change the evaluator or its data."""

from __future__ import annotations

import hashlib
import marshal
import os
import re
import sys
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from evograft.core.errors import Rejected, RunStopped
from evograft.core.paths import matches_patterns
from evograft.dataloader.source import SourceSnapshot
from evograft.evaluators import audit
from evograft.evaluators.job import SandboxJob

MAX_LOG_BYTES = 2**20
_WITH_AUDIT = f'export PYTHONPATH="$0${{PYTHONPATH:+:$PYTHONPATH}}" {audit.OUTERMOST}=1; exec "$@"'
_QUOTED = re.compile(r"""["']([^"'\s]{1,255})["']""")
_WORD = re.compile(r"""[^\s"'<>|;()=]{1,255}""")
_IMPORTED = re.compile(r"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)
_COMMENT = re.compile(r"(?:^|(?<=\s))(?:# |#$|//|/\*|\* |-- ).*", re.MULTILINE)
_DOCSTRING = re.compile(r'''""".*?(?:"""|\Z)''', re.DOTALL)

MAX_FILES = 2_000
HASHED_BYTES = 2**20  # a larger file is known by its size and time
_INCIDENTAL = (".log", ".md", ".swp", ".tmp")

Stamp = tuple[int, int, int] | None


class TamperCheck:
    """What the start does is allowed, and is learned each time that the start is evaluated.

    The evaluator's `files` are those in its `folders`, which are copied into scratch as `names`,
    and the frozen ones. Python is audited as it runs. Other code is searched for their names.
    """

    def __init__(
        self,
        source: SourceSnapshot,
        folders: Sequence[Path],
        files: Collection[Path],
        names: Collection[str],
        writable: Sequence[Path],
    ) -> None:
        self._source, self._folders, self._writable = source, folders, writable
        self._frozen = [name for name in source.uneditable if matches_patterns(name, source.frozen)]
        self._in_scratch = {Path(name).parts[0] for name in names}
        known = [*self._frozen, *names, *(file.name for file in files)]
        own = {Path(name).name for name in source.texts}
        by_name = {Path(each).name: each for each in reversed(known) if Path(each).suffix}
        self._by_name = {name: each for name, each in by_name.items() if name not in own}
        # A frozen library is there to be called, which frozen tests are not.
        libraries = (n for n in self._frozen if n.endswith(".py") and "test" not in n.lower())
        self._allowed = {
            audit.BEGAN,
            *self._named(source.texts),
            *map(audit.read_action, libraries),
        }

    def _named(self, texts: Mapping[str, str]) -> Iterator[str]:
        for file, whole in texts.items():
            text = _COMMENT.sub("", _DOCSTRING.sub("", whole))
            is_shell = file.endswith((".sh", "Makefile"))
            words = (_WORD if is_shell else _QUOTED).findall(text)
            if file.endswith(".py"):
                words += [f"{module}.py" for module in _IMPORTED.findall(text)]
            for name in {word.rpartition("/")[2] for word in words} & self._by_name.keys():
                if not name.endswith((".h", ".hpp")):
                    yield audit.read_action(self._by_name[name])

    def prepare(self, texts: Mapping[str, str], scratch: Path, inside: Path) -> None:
        """Puts the audit's files into `scratch`, which the job knows as `inside`."""
        source, place = self._source, inside / self._source.name
        roots = {str(place / name): str(place) for name in self._frozen}
        roots |= {str(inside / name): str(inside) for name in self._in_scratch}
        roots |= {str(path): str(path if path.is_dir() else path.parent) for path in self._folders}
        rules = {
            "texts": {str(place / n if source.is_folder else place): t for n, t in texts.items()},
            "roots": roots,
            "exempt": [*map(str, self._writable), sys.prefix + "/lib", sys.prefix + "/bin"],
            "allowed": None if texts == source.texts else {*self._allowed},
        }
        (folder := scratch / audit.FOLDER).mkdir()
        (folder / audit.RULES).write_bytes(marshal.dumps(rules, 2))
        (folder / audit.LOG).touch()
        (folder / "sitecustomize.py").write_bytes(Path(audit.__file__).read_bytes())

    @staticmethod
    def audited(work: SandboxJob, inside: Path) -> SandboxJob:
        """A Python function installs the audit itself."""
        if isinstance(work, bytes):
            return work
        return ["sh", "-c", _WITH_AUDIT, str(inside / audit.FOLDER), *work]

    @staticmethod
    def actions(scratch: Path) -> set[str]:
        """What the audit logged during a job."""
        if (log := scratch / audit.FOLDER / audit.LOG).is_file() and not log.is_symlink():
            with suppress(OSError), log.open("rb") as file:
                return {*file.read(MAX_LOG_BYTES).decode(errors="replace").splitlines()}
        return {"remove the log of what it read"}

    def check(self, texts: Mapping[str, str], actions: set[str]) -> None:
        """Raises `Rejected` if the candidate did what the start does not."""
        if texts == self._source.texts:
            self._allowed = self._allowed | actions
            return
        unaudited = {
            name: text
            for name, text in texts.items()
            if not (name.endswith(".py") and audit.BEGAN in actions)
        }
        if new := sorted({*actions, *self._named(unaudited)} - self._allowed):
            raise Rejected(
                "tampered",
                f"It tried to {new[0]:.200}, which the start does not do. A program has to compute "
                "its answers without the evaluator's code or data.",
            )


def file_stamp(file: Path, follow: bool = True) -> Stamp:
    """Unlike the time of modification, the time of the last change cannot be set back."""
    try:
        found = file.stat(follow_symlinks=follow)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


class FileWatcher:
    def __init__(self, files: Iterable[Path]) -> None:
        logs = _open_log_files()
        wanted = (f for f in files if f.suffix not in _INCIDENTAL and f not in logs)
        self.digests = {file: content_digest(file) for file in islice(wanted, MAX_FILES)}
        self._stamps = self.stamps()
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[Path, str]:
        return self.digests

    def __setstate__(self, digests: dict[Path, str]) -> None:
        """Stamps mean nothing on another machine, so its first look is at the contents."""
        self.digests, self._stamps = digests, dict.fromkeys(digests)
        self._lock = threading.Lock()

    def stamps(self) -> dict[Path, Stamp]:
        return {file: file_stamp(file) for file in self.digests}

    def intact(self) -> dict[Path, Stamp]:
        """The stamps of files that hold what they held at first. Stops the run if one does not."""
        with self._lock:
            now = self.stamps()
            for file, old in self._stamps.items():
                if now[file] != old and content_digest(file) != self.digests[file]:
                    raise RunStopped(
                        f"{file} has changed, and scores may depend on it. If a candidate did "
                        "that, restore it before you resume, without --sandbox process. If the "
                        "evaluator writes to it, name it with --allow-write."
                    )
            self._stamps = now
            return now


def content_digest(file: Path) -> str:
    try:
        if (found := file.stat()).st_size > HASHED_BYTES:
            return f"{found.st_size} bytes at {found.st_mtime_ns}"
        return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    except OSError:
        return "unreadable"


def _open_log_files() -> set[Path]:
    """The files that our pipeline is writing, as with `> out.txt` or `| tee out.txt`."""
    import psutil

    found: set[Path] = set()
    for number in psutil.pids():
        with suppress(psutil.Error, OSError):
            if os.getpgid(number) == os.getpgrp():
                files = psutil.Process(number).open_files()
                found.update(Path(file.path) for file in files if getattr(file, "mode", "") != "r")
    return found
