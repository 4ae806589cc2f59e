"""Detects candidates that read or change the evaluator or its data."""

from __future__ import annotations

import json
import marshal
import os
import re
import sys
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from evograft.core.artifact import align
from evograft.core.errors import Rejected, RunStopped
from evograft.core.paths import matches_patterns
from evograft.dataloader.source import SourceSnapshot, short_digest
from evograft.evaluators import audit
from evograft.evaluators.job import SandboxJob
from evograft.evaluators.needs import IMPORTED_MODULE
from evograft.sandbox.pool import SandboxProcess, SandboxResult

MAX_LOG_BYTES = 2**23
_CHANGE = "change "  # begins the action of changing a file in scratch
_WITH_AUDIT = f'export PYTHONPATH="$0${{PYTHONPATH:+:$PYTHONPATH}}" {audit.OUTERMOST}=1; exec "$@"'
_QUOTED = re.compile(r"""["']([^"'\s]{1,255})["']""")
_WORD = re.compile(r"""[^\s"'<>|;()=]{1,255}""")
_COMMENT = re.compile(r"(?:^|(?<=\s))(?:# |#$|//|/\*|\* |-- ).*", re.MULTILINE)
_DOCSTRING = re.compile(r'''""".*?(?:"""|\Z)''', re.DOTALL)

MAX_FILES = 2_000
HASHED_BYTES = 2**20  # a larger file is identified by its size and modification time
_UNWATCHED_SUFFIXES = (".log", ".md", ".swp", ".tmp")

FileStamp = tuple[int, int, int] | None


class ObservedCall(NamedTuple):
    """One call from the evaluator into the candidate, as `probe.py` recorded it."""

    function: str
    process: int
    key: int  # a digest of the arguments, or 0 if they have none
    size: int  # their number of items or, if they have none, the sum of the integers
    removed: bool  # items were removed from an input that the evaluator goes on to use
    seconds: float
    stored: bool  # the call changed what the module keeps
    memoised: bool  # a `functools` cache answers the repeats, which are therefore not seen
    answer: int  # a digest of the result, or 0


@dataclass(frozen=True)
class JobOptions:
    """How to run a job: on a `case` in JSON, and with `probe.py` to "trace" or to be "strict".

    What the probe records is added to `observed`.
    """

    case: str = ""
    probe: str = ""
    observed: list[Any] = field(default_factory=list)


class TamperCheck:
    """Rejects a candidate that reads or changes the evaluator's files where the start does not.

    The user's start is trusted, so each of its evaluations adds its actions to those allowed.
    Python code is audited as it runs. Other code is searched for the names of the files.

    Args:
        source: The program's files. Its frozen files count as the evaluator's.
        folders: The paths that the evaluator can read.
        files: The evaluator's own code.
        staged: The evaluator's files that are copied or linked into scratch.
        writable: The paths that anyone may use.
    """

    def __init__(
        self,
        source: SourceSnapshot,
        folders: Sequence[Path],
        files: Collection[Path],
        staged: Collection[str],
        writable: Sequence[Path],
    ) -> None:
        self._source, self._folders, self._writable = source, folders, writable
        self.has_seen_start = False
        frozen = [name for name in source.files if matches_patterns(name, source.frozen)]
        self._replaceable = [*(f"{source.name}/{name}" for name in frozen), *staged]
        self._frozen = [name for name in source.uneditable if matches_patterns(name, source.frozen)]
        self._in_scratch = {Path(name).parts[0] for name in staged}
        known = [*self._frozen, *staged, *(file.name for file in files)]
        own = {Path(name).name for name in source.texts}
        by_name = {Path(each).name: each for each in reversed(known) if Path(each).suffix}
        self._by_name = {name: each for name, each in by_name.items() if name not in own}
        # A candidate may import a frozen library, but not frozen tests.
        libraries = (n for n in self._frozen if n.endswith(".py") and "test" not in n.lower())
        self._allowed = {audit.BEGAN, *map(audit.read_action, libraries)}
        self._allowed.update(self._find_named_files(source.texts))

    def run(
        self, process: SandboxProcess, texts: Mapping[str, str], job: SandboxJob, deadline: float,
        environment: Mapping[str, str], options: JobOptions,
    ) -> tuple[SandboxResult, list[str]]:  # fmt: skip
        """Run a staged job under the audit hook. Return its result and the candidate's actions."""
        scratch = process.scratch
        stamps = {name: file_stamp(scratch / name, follow=False) for name in self._replaceable}
        self._stage_hook(texts, scratch, process.inside, options.probe)
        if not isinstance(job, bytes):  # a pickled job installs the hook itself
            job = ["sh", "-c", _WITH_AUDIT, str(process.inside / audit.FOLDER), *job]
        if options.case:
            environment = {**environment, audit.CASE: "1"}
        result = process.run(job, deadline, stdin=options.case, environment=environment)
        changed = (n for n, old in stamps.items() if file_stamp(scratch / n, follow=False) != old)
        actions = [_CHANGE + name for name in changed]
        for line in _read_audit_log(scratch):
            if not (options.probe and line.startswith(audit.OBSERVED)):
                actions.append(line)
            elif observation := _parse_observation(line.removeprefix(audit.OBSERVED)):
                options.observed.append(observation)
        return result, actions

    def check(self, texts: Mapping[str, str], actions: Sequence[str]) -> None:
        """Learn the start's actions, or raise `Rejected` for a candidate that goes beyond them."""
        if texts == self._source.texts:
            self._allowed = self._allowed.union(actions)  # a new set, as other threads read it
            self.has_seen_start = True
            return
        is_audited = audit.BEGAN in actions
        before, texts = align(self._source.texts, texts)
        self._allowed = self._allowed.union(self._find_named_files(before))
        unaudited = {n: text for n, text in texts.items() if not (is_audited and n.endswith(".py"))}
        new = [a for a in (*actions, *self._find_named_files(unaudited)) if a not in self._allowed]
        if new and new[0].startswith(_CHANGE):
            raise Rejected(
                "tampered",
                f"{new[0].removeprefix(_CHANGE)} was changed, which the start does not do. "
                "If it is only an output of an earlier run, delete it.",
            )
        if new:
            raise Rejected(
                "tampered",
                f"It tried to {min(new):.200}, which the start does not do. A program has to "
                "compute its answers without the evaluator's code or data.",
            )

    def _find_named_files(self, texts: Mapping[str, str]) -> Iterator[str]:
        """Yield a read action for each evaluator file that the code names outside comments."""
        for file, whole in texts.items():
            text = _COMMENT.sub("", _DOCSTRING.sub("", whole))
            is_shell = file.endswith((".sh", "Makefile"))
            words = (_WORD if is_shell else _QUOTED).findall(text)
            if file.endswith(".py"):
                words += [f"{module}.py" for module in IMPORTED_MODULE.findall(text)]
            for name in {word.rpartition("/")[2] for word in words} & self._by_name.keys():
                if not name.endswith((".h", ".hpp")):
                    yield audit.read_action(self._by_name[name])

    def _stage_hook(
        self, texts: Mapping[str, str], scratch: Path, inside: Path, probe: str
    ) -> None:
        """Write the hook and its rules into `scratch`, whose path in the sandbox is `inside`."""
        source, place = self._source, inside / self._source.name
        roots = {str(place / name): str(place) for name in self._frozen}
        roots |= {str(inside / name): str(inside) for name in self._in_scratch}
        roots |= {str(path): str(path if path.is_dir() else path.parent) for path in self._folders}
        rules = {
            "texts": {str(place / n if source.is_folder else place): t for n, t in texts.items()},
            "roots": roots,
            "probe": probe,
            "exempt": [*map(str, self._writable), sys.prefix + "/lib", sys.prefix + "/bin"],
            "allowed": None if texts == source.texts else {*self._allowed},
        }
        (folder := scratch / audit.FOLDER).mkdir()
        (folder / audit.RULES).write_bytes(marshal.dumps(rules, 2))
        (folder / audit.LOG).touch()
        (folder / "sitecustomize.py").write_bytes(Path(audit.__file__).read_bytes())
        if probe:
            (folder / "probe.py").write_bytes(Path(__file__).with_name("probe.py").read_bytes())


def _parse_observation(text: str) -> tuple[str, Any] | None:
    """Return a kind and a value, or None for a line that was cut off or that a candidate wrote."""
    with suppress(ValueError, TypeError, RecursionError):
        kind, value = json.loads(text)
        if kind == "call":
            call = ObservedCall(*value)
            is_valid = all(isinstance(each, int | float) for each in call[1:])
            return (kind, call) if is_valid and isinstance(call.function, str) else None
        return kind, float(value)
    return None


def _read_audit_log(scratch: Path) -> list[str]:
    if (log := scratch / audit.FOLDER / audit.LOG).is_file() and not log.is_symlink():
        with suppress(OSError), log.open("rb") as file:
            return file.read(MAX_LOG_BYTES).decode(errors="replace").splitlines()
    return ["remove the log of what it read"]


class FileWatcher:
    """Detects changes to the files that scores depend on, where no sandbox prevents them."""

    def __init__(self, files: Iterable[Path]) -> None:
        logs = _open_log_files()
        wanted = (f for f in files if f.suffix not in _UNWATCHED_SUFFIXES and f not in logs)
        self.digests = {file: content_digest(file) for file in islice(wanted, MAX_FILES)}
        self._stamps = {file: file_stamp(file) for file in self.digests}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[Path, str]:
        return self.digests

    def __setstate__(self, digests: dict[Path, str]) -> None:
        """Drop the stamps, which are not valid on another machine, so contents are compared."""
        self.digests, self._stamps = digests, dict.fromkeys(digests)
        self._lock = threading.Lock()

    def require_unchanged(self) -> dict[Path, FileStamp]:
        """Return the files' current stamps. Stop the run if the content of one has changed."""
        with self._lock:
            now = {file: file_stamp(file) for file in self.digests}
            for file, old in self._stamps.items():
                if now[file] != old and content_digest(file) != self.digests[file]:
                    raise RunStopped(
                        f"{file} has changed, and scores may depend on it. If a candidate did "
                        "that, restore it before you resume, without --sandbox process. If the "
                        "evaluator writes to it, name it with --allow-write."
                    )
            self._stamps = now
            return now


def file_stamp(file: Path, follow: bool = True) -> FileStamp:
    """Return a file's inode, size and ctime. Unlike the mtime, the ctime cannot be set back."""
    try:
        stat = file.stat(follow_symlinks=follow)
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_ctime_ns


def content_digest(file: Path) -> str:
    try:
        if (stat := file.stat()).st_size > HASHED_BYTES:
            return f"{stat.st_size} bytes at {stat.st_mtime_ns}"
        return short_digest(file.read_bytes())
    except OSError:
        return "unreadable"


def _open_log_files() -> set[Path]:
    """Return the files that our pipeline is writing, as with `> out.txt` or `| tee out.txt`."""
    import psutil

    found: set[Path] = set()
    for number in psutil.pids():
        with suppress(psutil.Error, OSError):
            if os.getpgid(number) == os.getpgrp():
                files = psutil.Process(number).open_files()
                found.update(Path(file.path) for file in files if getattr(file, "mode", "") != "r")
    return found
