"""Runs that outlive the terminal: `--detach`.

It repeats the command in a session of its own, and stays to pass on what that says until
the run is under way. So a mistake is reported just as it is in the foreground.
"""

from __future__ import annotations

import io
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, BinaryIO

import click

from evograft.cli.next_steps import next_steps
from evograft.cli.output import put, put_json, table
from evograft.core.errors import EvograftError
from evograft.core.secrets import redact_bytes
from evograft.engine.result import read_run
from evograft.engine.run import Event
from evograft.storage.folder import LOG

PIPE = "EVOGRAFT_LAUNCHER"  # the variable that gives a detached process its way back
FIRST_REPLY = 3.0  # seconds to wait for one, since it shows a bad key or model name


def detachable(command: Callable[..., None]) -> Callable[..., None]:
    @click.option("--detach", is_flag=True, help="Go on in the background, once the run has begun.")
    @wraps(command)
    def either_way(detach: bool, **flags: Any) -> None:
        if pipe := os.environ.pop(PIPE, None):
            click.get_current_context().meta[PIPE] = output = DetachedOutput(int(pipe))
            sys.stdout = sys.stderr = io.TextIOWrapper(
                output, "utf-8", "backslashreplace", line_buffering=True
            )
            command(**flags | {"as_json": False})  # the log is for people
        elif detach and not flags.get("dry_run"):
            _announce(_launch(), flags["as_json"])
        else:
            command(**flags)

    return either_way


def detached() -> DetachedOutput | None:
    output: DetachedOutput | None = click.get_current_context().meta.get(PIPE)
    return output


class DetachedOutput(io.BytesIO):
    """A detached process's output: to the launcher until the run is under way, then to the log.

    It all passes through `write`, so that not even a traceback can put a secret there.
    """

    def __init__(self, pipe: int) -> None:
        os.set_inheritable(pipe, False)
        self._pipe, self._lock = pipe, threading.RLock()
        self._log: BinaryIO | None = None
        self._started: Event | None = None
        self._called = False
        self._due = 0.0

    def write(self, data: Any) -> int:
        clean = redact_bytes(bytes(data))
        with self._lock, suppress(OSError):  # lost output must not stop a run from saving
            if self._log:
                self._log.write(clean)
            else:
                super().write(clean)
                self._send(clean.decode(errors="replace"))
        return len(data)

    def fileno(self) -> int:
        """For libraries that write past Python. That cannot be redacted, so it leads nowhere."""
        return 2

    def notice(self, event: Event) -> None:
        if self._started is None:
            self._started, self._due = event, time.monotonic() + FIRST_REPLY
        self._called = event.usage.calls > self._started.usage.calls

    def is_due(self) -> bool:
        """Whether to let the launcher go. Until a call is made, the input may yet prove bad."""
        if self._log or not self._started:
            return False
        if not self._called and time.monotonic() > self._due:
            self._due = time.monotonic() + 1
            return read_run(self._started.run_dir).usage.calls > 0
        return self._called

    def release(self, run_dir: Path) -> bool:
        """Lets the launcher go. False if it has gone already, and nobody knows of this run."""
        with self._lock:
            if self._log:
                return True
            try:
                self._log = (run_dir / LOG).open("ab", buffering=0)
                self._log.write(self.getvalue())
                self._send({"run_dir": str(run_dir)})
            except BrokenPipeError:
                return False
            except OSError as error:
                raise EvograftError(f"{run_dir / LOG} cannot be written: {error}.") from error
            return True

    def _send(self, message: str | dict[str, str]) -> None:
        with open(self._pipe, "w", closefd=False) as pipe:
            print(json.dumps(message), file=pipe)


def _launch() -> Path:
    ours, theirs = os.pipe()
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "evograft", *sys.argv[1:]],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {PIPE: str(theirs)},
        pass_fds=[theirs],
        start_new_session=True,
    )
    os.close(theirs)
    interrupted = False
    with os.fdopen(ours) as pipe:
        while True:
            try:
                if not (line := pipe.readline()):
                    break
                if not isinstance(message := json.loads(line), dict):
                    print(message, end="", file=sys.stderr, flush=True)
                elif not interrupted:
                    return Path(message["run_dir"])
            except KeyboardInterrupt:  # the terminal's Ctrl-C does not reach another session
                interrupted = True
                child.terminate()
    status = child.wait()
    if not interrupted and status not in (1, 2, 130):
        raise EvograftError(
            f"The background process ended with status {status} before the run began. "
            "Run the command without --detach to see why."
        )
    raise click.exceptions.Exit(130 if interrupted else status)


def _announce(run_dir: Path, as_json: bool) -> None:
    run = read_run(run_dir.absolute() if as_json else run_dir)
    log, steps = str(run.run_dir / LOG), next_steps(run)
    if as_json:
        put_json({"state": run.state, "run_dir": str(run.run_dir), "log": log, "next": steps})
    else:
        state = "running in the background" if run.state == "running" else run.state
        rows = [("State", state), ("Run", str(run_dir)), ("Log", log)]
        put(table([*rows, *(("Next", step) for step in steps)]))
