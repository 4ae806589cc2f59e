"""A pool of warm sandbox processes. Each runs one job at a time, and is cleared after it."""

from __future__ import annotations

import json
import math
import os
import platform
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from evograft.sandbox.supervisor import empty_folder

START_SECONDS = 120.0  # for a process to import its libraries
GRACE_SECONDS = 5.0  # for a process to answer or exit after its time is up
MB = 2**20
# Importing these starts nothing that a fork would break. Others are imported by each job.
FORK_SAFE = {"numpy", "scipy", "pandas", "sklearn", "evograft", "cloudpickle", "reasoning_gym"}
FORK_SAFE |= sys.stdlib_module_names - {"antigravity", "idlelib", "this", "tkinter", "turtle"}


class SandboxResult(NamedTuple):
    """How a job ended, and its output.

    `failure` is None, `timeout`, `memory`, `output`, `processes` or `crashed`, and `why` explains
    it. `reply` is the text that a function returned.
    """

    failure: str | None
    why: str = ""
    stdout: str = ""
    stderr: str = ""
    reply: str = ""

    def error_text(self, limit: int) -> str:
        """Return up to `limit` characters of the standard error, and then why the job failed."""
        return f"{truncate(self.stderr.strip(), limit)}\n{self.why}".strip()


class SandboxProcess:
    """A confined process that forks once for each job.

    A job's files go in `scratch`. The job starts in that folder, and sees it at the path `inside`.
    If it `listens`, jobs can connect to `listener`, on what is to them the loopback address.
    """

    def __init__(self, sandbox: Sandbox, level: Level, access: AccessRules, listens: bool) -> None:
        self._sandbox = sandbox
        self.listener = socket.create_server(("127.0.0.1", 0)) if listens else None
        if self.listener and not access.network:
            access = access._replace(port=self.listener.getsockname()[1])
        self._home = tempfile.TemporaryDirectory(prefix="evograft-", ignore_cleanup_errors=True)
        home = Path(self._home.name).resolve()
        self.scratch, self._tmp = home / "scratch", home / "tmp"
        confined = confine(level, access, home, supervised=True)
        self.inside, self._mounts, tmp = confined.scratch, confined.mounts, str(confined.tmp)
        self.tmp_inside = confined.tmp
        self._setup = {
            "level": level,
            "port": access.port,
            "folders": [str(self.inside), tmp],
            "shared memory": [*map(str, filter(None, [confined.shared_memory]))],
            "removed": [str(home if level == "process" else self.inside)],
        }
        environment = {"HOME": tmp, "TMPDIR": tmp, **sandbox.environment(), **confined.environment}
        self._connection, theirs = Pipe()
        self.alive = True
        self._imported: int | None = None
        with theirs, (home / "log").open("wb") as log:
            self._child = subprocess.Popen(
                [*confined.command, *script_command("supervisor.main", "-P"), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.scratch,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the run, which then closes the pool
            )

    def warm_up(self, modules: Sequence[str]) -> None:
        """Finish starting the process, and have it import the `modules` that it lacks."""
        if self._imported == len(modules):
            return
        try:
            if self._imported is None:
                path = [str(Path(entry).absolute()) for entry in sys.path]
                self._connection.send({"path": path, **self._setup})
                if self._setup["port"] and self._setup["level"] == "bubblewrap":
                    self._receive_listener()
            self._connection.send({"preload": modules[self._imported :]})
            self._imported = len(modules)
            self._receive(START_SECONDS)
        except (EOFError, OSError):
            log = self.scratch.with_name("log")
            output = log.read_text(errors="replace").strip() if log.exists() else ""
            raise RunStopped(f"The sandbox could not start. {output}") from None

    def _receive_listener(self) -> None:
        """Replace the listener with one in the sandbox's own network namespace."""
        if not self._connection.poll(START_SECONDS):
            raise TimeoutError
        with socket.socket(fileno=os.dup(self._connection.fileno())) as raw:
            if not (received := socket.recv_fds(raw, 1, 1)[1]):
                raise EOFError
        assert self.listener
        self.listener.close()
        self.listener = socket.socket(fileno=received[0])
        self.listener.set_inheritable(False)

    def run(
        self,
        work: Sequence[str] | bytes,
        deadline: float = math.inf,
        *,
        folder: Path | None = None,
        stdin: str = "",
        environment: Mapping[str, str] | None = None,
    ) -> SandboxResult:
        """Run a command, or a pickled function that takes no arguments and returns text."""
        box = self._sandbox
        spec = {
            "work": work if isinstance(work, bytes) else [*work],
            "folder": str(folder or self.inside),
            "environment": dict(environment or {}),
            "stdin": stdin.encode(errors="replace"),
            "timeout": min(box.timeout, deadline - time.monotonic()),
            "memory": box.memory_mb * MB,
            "output": box.output_mb * MB,
        }
        try:
            self._connection.send(spec)
            limit, status = json.loads(self._receive(box.timeout + GRACE_SECONDS))
            streams = [self._receive(GRACE_SECONDS) for _ in range(3)]
        except (EOFError, OSError):
            self.alive = False
            return SandboxResult("crashed", "It brought down the process that was watching it.")
        failure = limit or ("crashed" if status else None)
        return SandboxResult(failure, self._explain(limit, status), *streams)

    def _receive(self, timeout: float) -> str:
        """Receive text. A pickle from inside is never loaded, since it could run code out here."""
        if not self._connection.poll(timeout):
            raise TimeoutError
        data = self._connection.recv_bytes(int((self._sandbox.output_mb + 4) * MB))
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

    def clear(self) -> None:
        """Delete the job's files. If that fails, the process is not used again."""
        self.alive &= empty_folder(self.scratch) and empty_folder(self._tmp, self._mounts)

    def close(self) -> None:
        """Have the supervisor kill every process inside. It is safe during `run`."""
        if self._child.stdin:
            with suppress(OSError, ValueError):
                os.write(self._child.stdin.fileno(), b"\n")  # a fork of ours may hold it open
            self._child.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(GRACE_SECONDS)
        self._child.kill()
        self._child.wait()
        if self.listener:
            self.listener.close()
        with suppress(RecursionError):
            self._home.cleanup()


class SandboxPool:
    """Lends a `SandboxProcess` to any thread, inside `with`. Leaving kills whatever still runs.

    A job sees `read` and the installed `tools` besides what the sandbox opens, but not `hidden`.
    Without `project`, it does not see the user's own modules. `listens` gives each process a
    `listener`.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        *,
        read: Sequence[Path] = (),
        tools: Sequence[Path] = (),
        hidden: Sequence[Path] = (),
        project: bool = True,
        listens: bool = False,
    ) -> None:
        self._listens, self._tools = listens, tools
        self.sandbox, self.level = sandbox, sandbox.chosen_level()
        self._read, self.hidden, self._project = read, hidden, project
        self._modules: list[str] = []
        self._lock = threading.Lock()
        self._idle: list[SandboxProcess] = []
        self._all: set[SandboxProcess] = set()
        self._open = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_idle": [], "_all": set()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Open a worker's copy for as long as it lives. It needs bubblewrap if we had it."""
        vars(self).update(state, _lock=threading.Lock(), _open=True)
        try:
            named = self.level if self.level == "bubblewrap" else self.sandbox.level
            self.level = replace(self.sandbox, level=named).chosen_level()
        except InputError as error:
            raise InputError(f"On the node {platform.node()}: {error}") from None

    def file_dependencies(self) -> list[FileDependency]:
        excluded = (*self.hidden, *map(Path, self.sandbox.write))
        readable = (*self._read, *self.sandbox.read)
        return [FileDependency(Path(path).absolute(), excluded=excluded) for path in readable]

    def preload(self, modules: Iterable[str]) -> None:
        """Have every process import those of the modules that are safe to import before a fork."""
        safe = [name for name in modules if name.partition(".")[0] in FORK_SAFE]
        with self._lock:
            self._modules = [*dict.fromkeys([*self._modules, *safe])]

    def __enter__(self) -> SandboxPool:
        self._open = True
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open, processes, self._all, self._idle = False, self._all, set(), []
        for process in processes:
            process.close()

    @contextmanager
    def borrow(self) -> Iterator[SandboxProcess]:
        with self._lock:
            if not self._open:
                raise RunStopped("The sandbox has been closed.")
            if not self._idle:
                access = self.plan_access()
                self._idle.append(SandboxProcess(self.sandbox, self.level, access, self._listens))
            self._all.add(process := self._idle.pop())
        process.warm_up(self._modules)
        yield process
        process.clear()
        with self._lock:
            if process not in self._all:  # the pool was closed, so the job's failure is not its own
                raise RunStopped("The sandbox has been closed.")
            if process.alive:
                self._idle.append(process)
                return
            self._all.remove(process)
        process.close()

    def plan_access(self) -> AccessRules:
        box = self.sandbox
        if self.level == "process":
            return AccessRules({}, {}, network=True)
        read, write = [*self._read, *map(Path, box.read)], [*map(Path, box.write)]
        return plan_access(
            read, write, self.hidden, box.network, project=self._project, tools=self._tools
        )
