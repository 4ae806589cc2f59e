"""A run's folder, opened for writing by one process at a time, or for reading by any."""

from __future__ import annotations

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from evograft.core.errors import InputError, RunStopped
from evograft.core.secrets import redact
from evograft.ledger.journal import Journal
from evograft.ledger.repository import Repository

HOME = Path(".evograft")
JOURNAL, LEDGER, LOCK = "journal.sqlite", "ledger", "lock"
LOG, STOP = "log.txt", "stop"  # a background run's output, and a request that the run stop
MEMORY, ADVICE = "memory.sqlite", "advice.txt"
IGNORE = ".gitignore"  # the journal holds every row, which `git add -A` must not stage
LOCK_PATIENCE = 1.0  # seconds: a reader's glance or a killed run's last git process is shorter


class Folder(NamedTuple):
    path: Path
    journal: Journal
    repository: Repository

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
def writing(path: Path) -> Iterator[Folder]:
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
            put_file(path / IGNORE, "*\n")
        with closing(Journal(path / JOURNAL, write=True)) as journal:
            yield Folder(path, journal, Repository(path / LEDGER, lock))
    finally:
        os.close(lock)


def reading(path: Path) -> closing[Journal]:
    if (path / JOURNAL).is_file():
        journal = Journal(path / JOURNAL, write=False)
        if journal.format:
            return closing(journal)
        journal.close()
    runs = sorted(found.parent for found in HOME.glob(f"*/{JOURNAL}"))
    hint = f"The latest here is {runs[-1]}." if runs else "Name the folder that a run printed."
    raise InputError(f"There is no run in {path}. {hint}")


def put_file(path: Path, text: str) -> None:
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


def ask_to_stop(path: Path) -> None:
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
