"""The run folder: its lock, its stop request, its advice, its adapters and its git mirror."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import quote

from evograft.core.artifact import ADAPTER_CONFIG, ADAPTER_KEY, ADAPTER_WEIGHTS, Artifact
from evograft.core.encoding import decode_text
from evograft.core.errors import EvograftError, InputError, RunStopped
from evograft.core.paths import user_path
from evograft.core.secrets import redact
from evograft.core.text import truncate
from evograft.storage.journal import HistoryEntry, Journal

HOME = Path(".evograft")
JOURNAL, LEDGER, LOCK = "journal.sqlite", "ledger", "lock"
LOG, STOP = "log.txt", "stop"  # a background run's output, and a request that the run stop
MEMORY, ADVICE = "memory.sqlite", "advice.txt"
ADAPTERS, OPTIMISER = "weights", "optimiser.safetensors"
IGNORE = ".gitignore"  # the journal holds every row, which `git add -A` must not stage
LOCK_WAIT_SECONDS = 1.0  # longer than a reader, or a killed run's last git process, holds it
MAX_ADVICE_CHARS = 20_000

T = TypeVar("T")

_DEV, _STABLE = b"refs/heads/dev", b"refs/heads/stable"
_PROMOTE = b"reset %s\nfrom %s\n\n" % (_STABLE, _DEV)


class RunFolder(NamedTuple):
    """A run folder that this process has locked for writing."""

    path: Path
    journal: Journal
    repository: GitMirror

    def discard(self) -> None:
        """Delete the run, so that the folder is as it was before."""
        self.journal.close()
        shutil.rmtree(self.path / LEDGER, ignore_errors=True)
        for file in (*self.path.glob("*.sqlite*"), self.path / STOP, self.path / ADVICE):
            file.unlink(missing_ok=True)
        if (self.path / LOG).exists():  # it will hold the cause, and the lock marks a run folder
            return
        (self.path / IGNORE).unlink(missing_ok=True)
        (self.path / LOCK).unlink()
        with suppress(OSError):
            self.path.rmdir()


def new_run_dir(is_eval: bool = False) -> Path:
    """Return a unique folder name. A job array starts many runs in the same second."""
    home = HOME / "evals" if is_eval else HOME  # so that an eval is never "the latest run"
    return home / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(6).hex()}"


@contextmanager
def open_for_writing(path: Path) -> Iterator[RunFolder]:
    """Create or open a run folder, and hold its lock, which only one process can."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not (path / LOCK).exists() and not (path / JOURNAL).exists() and any(path.iterdir()):
            raise InputError(f"{path} holds other files and no run. Name a new or empty folder.")
        lock = os.open(path / LOCK, os.O_CREAT | os.O_RDWR, 0o644)
    except OSError as error:
        raise InputError(f"{path} cannot be used as a run folder: {error.strerror}.") from error
    try:
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while not _try_lock(lock, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise InputError(f"{path} is being run already. Wait for that run, or stop it.")
            time.sleep(0.02)
        (path / STOP).unlink(missing_ok=True)  # it was meant for an earlier holder of the lock
        if not (path / IGNORE).exists():
            write_atomically(path / IGNORE, "*\n")
        with closing(Journal(path / JOURNAL, write=True)) as journal:
            yield RunFolder(path, journal, GitMirror(path / LEDGER, lock))
    finally:
        os.close(lock)


def open_journal(path: Path) -> closing[Journal]:
    """Open a run's journal for reading, even while the run is going."""
    if (path / JOURNAL).is_file():
        journal = Journal(path / JOURNAL, write=False)
        if journal.format:
            return closing(journal)
        journal.close()
    runs = sorted(found.parent for found in HOME.glob(f"*/{JOURNAL}"))
    hint = f"The latest here is {runs[-1]}." if runs else "Name the folder that a run printed."
    raise InputError(f"There is no run in {path}. {hint}")


def read_fact(run_dir: Path, name: str, kind: type[T]) -> T:
    """Return a fact of the run in a folder, or `kind()` if it has none that can be read.

    It is for use before a run starts. The run itself reports what is wrong with the folder.
    """
    with suppress(EvograftError), open_journal(run_dir) as journal:
        if isinstance(value := journal.fact(name), kind):
            return value
    return kind()


def write_atomically(path: Path, text: str) -> None:
    """Write a redacted text, so that a reader sees the old text or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(exist_ok=True)
        draft.write_text(redact(text), encoding="utf-8", errors="replace", newline="")
        draft.replace(path)
    except OSError as error:
        raise RunStopped(f"{path} cannot be written: {error.strerror}.") from error


def is_running(path: Path) -> bool:
    if not os.path.isfile(path / LOCK):
        return False
    with (path / LOCK).open() as lock:
        return not _try_lock(lock.fileno(), fcntl.LOCK_SH)


def request_stop(path: Path) -> None:
    """Ask a run to stop, with a file: a signal could reach another process with the same id."""
    try:
        (path / STOP).touch()
    except OSError as error:
        raise InputError(f"{path} cannot be asked to stop: {error.strerror}.") from error


def take_stop_request(path: Path) -> bool:
    try:
        (path / STOP).unlink()
    except OSError:
        return False
    return True


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def read_advice(run_dir: Path) -> str:
    try:
        text = decode_text((run_dir / ADVICE).read_bytes())
    except (FileNotFoundError, InputError):  # a damaged note should not stop a paid run
        return ""
    return truncate(text.strip(), MAX_ADVICE_CHARS)


def advise(run_dir: str | os.PathLike[str], text: str, *, replace: bool = False) -> str:
    """Add advice to a program's run, which all its later prompts show. Returns all its advice.

    Args:
        run_dir: The folder of a running or stopped run.
        text: The advice.
        replace: Whether to discard the earlier advice.

    Example:
        advise("runs/packing", "Try a hexagonal layout.")
    """
    folder = user_path(run_dir)
    with open_journal(folder) as journal:
        if journal.query("SELECT 1 FROM tasks LIMIT 1"):
            raise InputError(f"{folder} is a run on tasks. Only a program's run takes advice.")
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # two people may advise at once
        whole = f"{'' if replace else read_advice(folder)}\n\n{text}".strip()
        if len(whole) > MAX_ADVICE_CHARS:
            raise InputError(
                f"The advice would have {len(whole):,} characters, past the limit of "
                f"{MAX_ADVICE_CHARS:,}. Shorten it, or put it in place of the old with --replace."
            )
        write_atomically(folder / ADVICE, f"{whole}\n")
    finally:
        os.close(descriptor)
    return whole


@dataclass(frozen=True)
class AdapterStore:
    """A run's LoRA adapters. `weights/NAME` is a PEFT folder, with its optimiser's state."""

    run_dir: Path

    def of(self, artifact: Artifact) -> Path | None:
        """Return the folder of the adapter that an artifact names, if it names one."""
        return self.named(artifact.get(ADAPTER_KEY))

    def named(self, name: str | None) -> Path | None:
        if name is not None and not name.isalnum():  # the run folder may come from someone else
            raise InputError(f"{name!r:.60} is not the name of an adapter.")
        return None if name is None else self.run_dir.absolute() / ADAPTERS / name

    def add(self, write: Callable[[Path], None]) -> str:
        """Store the adapter that `write` puts in a folder, and return its name.

        It appears whole or not at all, and is on the disk before the journal can name it.
        """
        draft = self.run_dir.absolute() / ADAPTERS / "draft"
        try:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            write(draft)
            for file in draft.iterdir():
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            name = hash_adapter(draft)
            if not (final := draft.with_name(name)).exists():
                draft.rename(final)
        except OSError as error:
            raise RunStopped(f"{draft} cannot be written: {error.strerror}.") from error
        return name

    def forget(self, discarded: Iterable[str], retired: Iterable[str]) -> None:
        """Delete the `discarded` adapters, and the optimiser's state of the `retired` ones."""
        for folder in filter(None, map(self.named, discarded)):
            shutil.rmtree(folder, ignore_errors=True)
        for folder in filter(None, map(self.named, retired)):
            (folder / OPTIMISER).unlink(missing_ok=True)


def hash_adapter(adapter: Path) -> str:
    with (adapter / ADAPTER_WEIGHTS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def copy_adapter(adapter: Path, target: Path) -> None:
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        shutil.copyfile(adapter / name, target / name)


def require_git() -> str:
    if (git := shutil.which("git")) is None:
        raise InputError("evograft keeps its ledger in git, which is not on the PATH. Install git.")
    return git


class GitMirror:
    """Writes a run's accepted edits to a bare git repository, ignoring the user's git config.

    A commit's content and time come from the journal, so rewriting the history gives the same
    hashes. That is how the two are reconciled after a crash. Each git process inherits the run's
    `lock`, so one that outlives a killed run still keeps the folder locked.
    """

    def __init__(self, path: Path, lock: int) -> None:
        self._path, self._lock, self._program = path, lock, require_git()

    def rewrite(
        self, start: Mapping[str, str], time: float, history: Iterable[HistoryEntry]
    ) -> None:
        for stale in self._path.rglob("*.lock"):
            stale.unlink()
        self._git("init", "--quiet", "--bare", "--template=", "--initial-branch=stable")
        self._import(_encode_commit(start, "Start", time) + _PROMOTE, history)

    def extend(self, entries: Iterable[HistoryEntry]) -> None:
        self._import(b"reset %s\nfrom %s^0\n\n" % (_DEV, _DEV), entries)

    def _import(self, opening: bytes, entries: Iterable[HistoryEntry]) -> None:
        stream = b"".join([opening, *map(_encode_entry, entries), b"done\n"])
        self._git("fast-import", "--quiet", "--force", "--done", stream=stream)

    def _git(self, *arguments: str, stream: bytes = b"") -> None:
        environment = {
            "PATH": os.environ.get("PATH", os.defpath),
            "GIT_DIR": str(self._path),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CONFIG_GLOBAL": os.devnull,
        }
        done = subprocess.run(
            [self._program, *arguments],
            input=stream,
            env=environment,
            capture_output=True,
            pass_fds=[self._lock],
            start_new_session=True,  # Ctrl-C is for the run, which then finishes this write
        )
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()
            raise RunStopped(f"git could not write {self._path}: {said}")


def _encode_entry(entry: HistoryEntry) -> bytes:
    decision = entry.decision
    if decision.kind == "promoted":
        return _PROMOTE
    if decision.artifact is None:
        return b""
    subject = f"Revert: {decision.summary}" if decision.kind == "reverted" else decision.summary
    trailers = f"Edit: {decision.edit}\nOperator: {decision.author}\nCalls: {entry.calls}"
    message = "\n\n".join(filter(None, [subject, decision.evidence, trailers]))
    printable = "".join(c if c.isprintable() or c == "\n" else " " for c in message)
    return _encode_commit(decision.artifact, printable, entry.time)


def _encode_commit(texts: Mapping[str, str], message: str, time: float) -> bytes:
    parts = [
        b"commit %s\ncommitter evograft <> %d +0000\n" % (_DEV, time),
        _encode_data(message + "\n"),
    ]
    parts.append(b"deleteall\n")
    folders = {key[:at] for key in texts for at, sign in enumerate(key) if sign == "/"}
    nested = folders.isdisjoint(texts)
    for key, text in texts.items():
        names = key.split("/") if nested and all(key.split("/")) else [key]
        parts += [
            b"M 100644 inline %s\n" % b"/".join(map(_encode_file_name, names)),
            _encode_data(text),
        ]
    return b"".join(parts) + b"\n"


def _encode_file_name(key: str) -> bytes:
    """Turn any key into one safe file name, with no separator and nothing like `.git`."""
    name = quote(key, safe="", errors="replace").replace("~", "%7E")
    return ("%2E" + name[1:] if name.startswith(".") else name).encode()


def _encode_data(text: str) -> bytes:
    raw = redact(text).encode(errors="replace")
    return b"data %d\n%s\n" % (len(raw), raw)
