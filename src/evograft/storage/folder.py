"""A run's folder, opened for writing by one process at a time, or for reading by any."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from evograft.core.artifact import ADAPTER_CONFIG, ADAPTER_KEY, ADAPTER_WEIGHTS, Artifact
from evograft.core.errors import InputError, RunStopped
from evograft.core.paths import user_path
from evograft.core.secrets import redact
from evograft.core.text import truncate
from evograft.storage.git import GitMirror
from evograft.storage.journal import Journal

HOME = Path(".evograft")
JOURNAL, LEDGER, LOCK = "journal.sqlite", "ledger", "lock"
LOG, STOP = "log.txt", "stop"  # a background run's output, and a request that the run stop
MEMORY, ADVICE = "memory.sqlite", "advice.txt"
IGNORE = ".gitignore"  # the journal holds every row, which `git add -A` must not stage
LOCK_PATIENCE = 1.0  # seconds: a reader's glance or a killed run's last git process is shorter

MAX_ADVICE_CHARS = 20_000

ADAPTERS, OPTIMISER = "weights", "optimiser.safetensors"


class RunFolder(NamedTuple):
    path: Path
    journal: Journal
    repository: GitMirror

    def discard(self) -> None:
        """Leaves the folder as if no run had begun in it."""
        self.journal.close()
        shutil.rmtree(self.path / LEDGER, ignore_errors=True)
        for file in (*self.path.glob("*.sqlite*"), self.path / STOP, self.path / ADVICE):
            file.unlink(missing_ok=True)
        if (self.path / LOG).exists():  # it will hold the cause, and the lock marks it as ours
            return
        (self.path / IGNORE).unlink(missing_ok=True)
        (self.path / LOCK).unlink()
        with suppress(OSError):
            self.path.rmdir()


def new_run_dir() -> Path:
    """A run that met another's name would resume it, and a job array starts many in a second."""
    return HOME / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(6).hex()}"


@contextmanager
def open_for_writing(path: Path) -> Iterator[RunFolder]:
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not (path / LOCK).exists() and not (path / JOURNAL).exists() and any(path.iterdir()):
            raise InputError(f"{path} holds other files and no run. Name a new or empty folder.")
        lock = os.open(path / LOCK, os.O_CREAT | os.O_RDWR, 0o644)
    except OSError as error:
        raise InputError(f"{path} cannot be used as a run folder: {error.strerror}.") from error
    try:
        deadline = time.monotonic() + LOCK_PATIENCE
        while not _locks(lock, fcntl.LOCK_EX):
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
    if (path / JOURNAL).is_file():
        journal = Journal(path / JOURNAL, write=False)
        if journal.format:
            return closing(journal)
        journal.close()
    runs = sorted(found.parent for found in HOME.glob(f"*/{JOURNAL}"))
    hint = f"The latest here is {runs[-1]}." if runs else "Name the folder that a run printed."
    raise InputError(f"There is no run in {path}. {hint}")


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old text or the new, never a part."""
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
        return not _locks(lock.fileno(), fcntl.LOCK_SH)


def request_stop(path: Path) -> None:
    """A file and not a signal: only the lock's holder acts on it, whatever its process id."""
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


def _locks(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def read_advice(run_dir: Path) -> str:
    try:
        text = (run_dir / ADVICE).read_text(encoding="utf-8-sig", errors="replace")
    except FileNotFoundError:
        return ""
    return truncate(text.strip(), MAX_ADVICE_CHARS)


def advise(run_dir: str | os.PathLike[str], text: str, *, replace: bool = False) -> str:
    """Add advice to the run of a program, for all its later prompts. Returns all that stands."""
    folder = user_path(run_dir)
    with open_journal(folder) as journal:
        if journal.query("SELECT 1 FROM tasks LIMIT 1"):
            raise InputError(f"{folder} is a run on tasks. Only a program's run takes advice.")
    turn = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(turn, fcntl.LOCK_EX)  # two people may advise at once
        whole = f"{'' if replace else read_advice(folder)}\n\n{text}".strip()
        if len(whole) > MAX_ADVICE_CHARS:
            raise InputError(
                f"The advice would have {len(whole):,} characters, past the limit of "
                f"{MAX_ADVICE_CHARS:,}. Shorten it, or put it in place of the old with --replace."
            )
        write_atomically(folder / ADVICE, f"{whole}\n")
    finally:
        os.close(turn)
    return whole


@dataclass(frozen=True)
class AdapterStore:
    run_dir: Path

    def of(self, artifact: Artifact) -> Path | None:
        return self.named(artifact.get(ADAPTER_KEY))

    def named(self, name: str | None) -> Path | None:
        if name is not None and not name.isalnum():  # a run's folder may be somebody else's
            raise InputError(f"{name!r:.60} is not the name of an adapter.")
        return None if name is None else self.run_dir.absolute() / ADAPTERS / name

    def add(self, write: Callable[[Path], None]) -> str:
        """It appears whole or not at all, and is on the disk before the journal names it."""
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
        """Of those that are `retired`, only the optimiser's state goes."""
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
