"""Mirrors a run's accepted edits in a git repository."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote

from evograft.core.errors import InputError, RunStopped
from evograft.core.secrets import redact
from evograft.storage.journal import HistoryEntry

_DEV, _STABLE = b"refs/heads/dev", b"refs/heads/stable"
_PROMOTE = b"reset %s\nfrom %s\n\n" % (_STABLE, _DEV)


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
