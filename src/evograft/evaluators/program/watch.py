"""Notices changes to the files that a score depends on, where no wall prevents them."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from evograft.core.errors import RunStopped

MAX_FILES = 2_000
HASHED_BYTES = 2**20  # a larger file is known by its size and time
_INCIDENTAL = (".log", ".md", ".swp", ".tmp")

Stamp = tuple[int, int, int] | None


def stamp(file: Path, follow: bool = True) -> Stamp:
    """Unlike the time of modification, the time of the last change cannot be set back."""
    try:
        found = file.stat(follow_symlinks=follow)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


class Watch:
    def __init__(self, files: Iterable[Path]) -> None:
        logs = _logs()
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
        return {file: stamp(file) for file in self.digests}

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


def _logs() -> set[Path]:
    """The files that our pipeline is writing, as with `> out.txt` or `| tee out.txt`."""
    import psutil

    found: set[Path] = set()
    for number in psutil.pids():
        with suppress(psutil.Error, OSError):
            if os.getpgid(number) == os.getpgrp():
                files = psutil.Process(number).open_files()
                found.update(Path(file.path) for file in files if getattr(file, "mode", "") != "r")
    return found
