"""The run folder: its lock, its stop request, its advice, its adapters and its git mirror."""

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
from typing import NamedTuple, TypeVar

from evograft.core.artifact import ADAPTER_CONFIG, ADAPTER_KEY, ADAPTER_WEIGHTS, Artifact
from evograft.core.errors import EvograftError, InputError, RunStopped
from evograft.core.paths import user_path
from evograft.core.secrets import redact
from evograft.core.text import truncate
from evograft.storage.git import GitMirror
from evograft.storage.journal import Journal

HOME = Path(".evograft")
JOURNAL, LEDGER, LOCK = "journal.sqlite", "ledger", "lock"
LOG, STOP = "log.txt", "stop"  # a background run's output, and a request that the run stop
MEMORY, ADVICE = "memory.sqlite", "advice.txt"
ADAPTERS, OPTIMISER = "weights", "optimiser.safetensors"
IGNORE = ".gitignore"  # the journal holds every row, which `git add -A` must not stage
LOCK_WAIT_SECONDS = 1.0  # longer than a reader, or a killed run's last git process, holds it
MAX_ADVICE_CHARS = 20_000

T = TypeVar("T")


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


def new_run_dir() -> Path:
    """Return a unique folder name. A job array starts many runs in the same second."""
    return HOME / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(6).hex()}"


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
        text = (run_dir / ADVICE).read_text(encoding="utf-8-sig", errors="replace")
    except FileNotFoundError:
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
