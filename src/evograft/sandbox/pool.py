"""Runs jobs in warm cells: one job in a cell at a time, and nothing of it left for the next."""

from __future__ import annotations

import json
import math
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, NamedTuple

from evograft.core.errors import InputError, RunStopped
from evograft.core.paths import FileDependency
from evograft.core.secrets import redact
from evograft.core.text import truncate
from evograft.sandbox.access import AccessRules, plan_access
from evograft.sandbox.levels import Level, confine, script_command
from evograft.sandbox.settings import Sandbox

START_SECONDS = 120.0  # for a cell to import its libraries
SPARE_SECONDS = 5.0  # for a cell to answer or leave after its time is up
MB = 2**20
# Importing these starts nothing that a fork would break. Others are imported by each job.
FORK_SAFE = {"numpy", "scipy", "pandas", "sklearn", "evograft", "cloudpickle"}
FORK_SAFE |= sys.stdlib_module_names - {"antigravity", "idlelib", "this", "tkinter", "turtle"}


class SandboxResult(NamedTuple):
    """`failure` is `timeout`, `memory`, `output`, `processes` or `crashed`, and `why` explains."""

    failure: str | None
    why: str = ""
    stdout: str = ""
    stderr: str = ""
    reply: str = ""

    def error_text(self, limit: int) -> str:
        """Up to `limit` characters of its standard error, and then why it failed."""
        return f"{truncate(self.stderr.strip(), limit)}\n{self.why}".strip()


class SandboxProcess:
    """A job's files go in `scratch`, which it knows as `inside` and starts in."""

    def __init__(self, sandbox: Sandbox, level: Level, access: AccessRules) -> None:
        self._sandbox = sandbox
        self._home = tempfile.TemporaryDirectory(prefix="evograft-", ignore_cleanup_errors=True)
        home = Path(self._home.name).resolve()
        self.scratch, self._tmp = home / "scratch", home / "tmp"
        confined = confine(level, access, home, supervised=True)
        self.inside, self._mounts, tmp = confined.scratch, confined.mounts, str(confined.tmp)
        self._setup = {
            "level": level,
            "folders": [str(self.inside), tmp],
            "shared memory": [*map(str, filter(None, [confined.shared_memory]))],
            "removed": [str(home if level == "process" else self.inside)],
        }
        environment = {"HOME": tmp, "TMPDIR": tmp, **sandbox.environment(), **confined.environment}
        self._line, theirs = Pipe()
        self.alive = True
        self._imported: int | None = None
        with theirs, (home / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [*confined.command, *script_command("supervisor", "-P"), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.scratch,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the run, which then closes its cells
            )

    def warm_up(self, modules: Sequence[str]) -> None:
        """Has the cell start, and import what has been added to `modules` since last time."""
        if self._imported == len(modules):
            return
        try:
            if self._imported is None:
                path = [str(Path(entry).absolute()) for entry in sys.path]
                self._line.send({"path": path, **self._setup})
            self._line.send({"preload": modules[self._imported :]})
            self._imported = len(modules)
            self._receive(START_SECONDS)
        except (EOFError, OSError):
            log = self.scratch.with_name("log")
            said = log.read_text(errors="replace").strip() if log.exists() else ""
            raise RunStopped(f"The sandbox could not start. {said}") from None

    def run(
        self,
        work: Sequence[str] | bytes,
        deadline: float = math.inf,
        *,
        folder: Path | None = None,
        stdin: str = "",
    ) -> SandboxResult:
        """Runs a command, or a pickled function of no arguments, whose text is the `reply`."""
        box = self._sandbox
        order = {
            "work": work if isinstance(work, bytes) else [*work],
            "folder": str(folder or self.inside),
            "stdin": stdin.encode(errors="replace"),
            "timeout": min(box.timeout, deadline - time.monotonic()),
            "memory": box.memory_mb * MB,
            "output": box.output_mb * MB,
        }
        try:
            self._line.send(order)
            limit, status = json.loads(self._receive(box.timeout + SPARE_SECONDS))
            streams = [self._receive(SPARE_SECONDS) for _ in range(3)]
        except (EOFError, OSError):
            self.alive = False
            return SandboxResult("crashed", "It brought down the process that was watching it.")
        failure = limit or ("crashed" if status else None)
        return SandboxResult(failure, self._explain(limit, status), *streams)

    def _receive(self, patience: float) -> str:
        """Only text comes back: a pickle from inside could run code out here."""
        if not self._line.poll(patience):
            raise TimeoutError
        data = self._line.recv_bytes(int((self._sandbox.output_mb + 4) * MB))
        return redact(data.decode(errors="replace"))

    def _explain(self, limit: str | None, status: int | None) -> str:
        box = self._sandbox
        if limit:
            return {
                "timeout": f"It ran past the time limit of {box.timeout:g} s.",
                "memory": f"It used more than the limit of {box.memory_mb:g} MB of memory.",
                "output": f"It printed or returned more than the limit of {box.output_mb:g} MB.",
                "processes": "It started too many processes.",
            }[limit]
        if status and status < 0:
            return f"It was killed by signal {-status} ({signal.strsignal(-status)})."
        return f"It exited with status {status}." if status else ""

    def wipe(self) -> None:
        try:
            junk = [path for path in self._tmp.iterdir() if path.name not in self._mounts]
            for path in (*self.scratch.iterdir(), *junk):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            self.alive &= all(os.access(f, os.W_OK | os.X_OK) for f in (self.scratch, self._tmp))
        except (OSError, RecursionError):
            self.alive = False

    def dismiss(self) -> None:
        """The keeper then kills everything in the cell. Safe while another thread is in `run`."""
        if self._process.stdin:
            with suppress(OSError, ValueError):
                os.write(self._process.stdin.fileno(), b"\n")  # a fork of ours may hold it open
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(SPARE_SECONDS)
        self._process.kill()
        self._process.wait()
        with suppress(RecursionError):
            self._home.cleanup()


class SandboxPool:
    """Inside `with`, any thread may `borrow` a cell. Leaving kills whatever still runs.

    A confined job sees `read` besides what the sandbox opens, and does not see `hidden`.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        *,
        read: Sequence[Path] = (),
        hidden: Sequence[Path] = (),
        project: bool = True,
    ) -> None:
        self.sandbox, self.level = sandbox, sandbox.chosen_level()
        self._read, self._hidden, self._project = read, hidden, project
        self._modules: list[str] = []
        self._lock = threading.Lock()
        self._idle: list[SandboxProcess] = []
        self._all: set[SandboxProcess] = set()
        self._open = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_idle": [], "_all": set()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy on a worker is open as long as that lives. It needs bubblewrap if we had it."""
        vars(self).update(state, _lock=threading.Lock(), _open=True)
        try:
            named = self.level if self.level == "bubblewrap" else self.sandbox.level
            self.level = replace(self.sandbox, level=named).chosen_level()
        except InputError as error:
            raise InputError(f"On the node {platform.node()}: {error}") from None

    def file_dependencies(self) -> list[FileDependency]:
        apart = (*self._hidden, *map(Path, self.sandbox.write))
        return [
            FileDependency(Path(p).absolute(), None, apart)
            for p in (*self._read, *self.sandbox.read)
        ]

    def preload(self, modules: Iterable[str]) -> None:
        safe = [name for name in modules if name.partition(".")[0] in FORK_SAFE]
        with self._lock:
            self._modules = [*dict.fromkeys([*self._modules, *safe])]

    def __enter__(self) -> SandboxPool:
        self._open = True
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open, cells, self._all, self._idle = False, self._all, set(), []
        for cell in cells:
            cell.dismiss()

    @contextmanager
    def borrow(self) -> Iterator[SandboxProcess]:
        with self._lock:
            if not self._open:
                raise RunStopped("The sandbox has been closed.")
            if not self._idle:
                self._idle.append(SandboxProcess(self.sandbox, self.level, self._access()))
            self._all.add(cell := self._idle.pop())
        cell.warm_up(self._modules)
        yield cell
        cell.wipe()
        with self._lock:
            if cell not in self._all:  # what the job seemed to do was our own doing
                raise RunStopped("The sandbox has been closed.")
            if cell.alive:
                self._idle.append(cell)
                return
            self._all.remove(cell)
        cell.dismiss()

    def _access(self) -> AccessRules:
        box = self.sandbox
        if self.level == "process":
            return AccessRules({}, {}, network=True)
        read, write = [*self._read, *map(Path, box.read)], [*map(Path, box.write)]
        return plan_access(read, write, self._hidden, box.network, project=self._project)
