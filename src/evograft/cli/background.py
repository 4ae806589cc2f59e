"""Runs in another process: `--detach`, `evograft cancel` and `evograft advise`.

`--detach` repeats the command in a session of its own, and passes on its output until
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

from evograft.cli.inspect import count_accepted
from evograft.cli.output import (
    PATH,
    command_line,
    json_flag,
    next_steps,
    put,
    put_either,
    put_json,
    run_argument,
    say,
    table,
)
from evograft.core.errors import EvograftError, InputError
from evograft.core.secrets import redact_bytes
from evograft.core.text import format_count
from evograft.dataloader import read_text
from evograft.engine.result import format_usage, read_run
from evograft.engine.run import Event
from evograft.storage import folder
from evograft.storage.folder import LOG, is_running, request_stop

PIPE = "EVOGRAFT_LAUNCHER"  # the variable that holds a detached process's pipe to its launcher
FIRST_REPLY = 3.0  # seconds to wait for one, since it shows a bad key or model name
STOP_TIMEOUT = 30.0  # seconds


def detachable(command: Callable[..., None]) -> Callable[..., None]:
    @click.option("--detach", is_flag=True, help="Go on in the background, once the run has begun.")
    @wraps(command)
    def run_or_detach(detach: bool, **flags: Any) -> None:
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

    return run_or_detach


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
        """Return standard error, which is /dev/null: direct writes could not be redacted."""
        return 2

    def notice(self, event: Event) -> None:
        if self._started is None:
            self._started, self._due = event, time.monotonic() + FIRST_REPLY
        self._called = event.usage.calls > self._started.usage.calls

    def is_due(self) -> bool:
        """Say whether the launcher may exit. It waits for a first call, which shows bad input."""
        if self._log or not self._started:
            return False
        if not self._called and time.monotonic() > self._due:
            self._due = time.monotonic() + 1
            return read_run(self._started.run_dir).usage.calls > 0
        return self._called

    def release(self, run_dir: Path) -> bool:
        """Tell the launcher the run's folder. Return False if the launcher has already exited."""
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
    fields = {"state": run.state, "run_dir": str(run.run_dir), "log": log, "next": steps}
    state = "running in the background" if run.state == "running" else run.state
    rows = [("State", state), ("Run", str(run_dir)), ("Log", log)]
    put_either(as_json, fields, table(rows, steps))


@click.command()
@run_argument
@click.argument("text", default="")
@click.option("--file", type=PATH, metavar="FILE", help="Add a file's text, such as code to try.")
@click.option("--replace", is_flag=True, help="Withdraw the earlier advice.")
@json_flag
def advise(run_dir: Path, text: str, file: Path | None, replace: bool, as_json: bool) -> None:
    """Add advice to all the later prompts of a program's run."""
    text = f"{text}\n\n{read_text(file)}".strip() if file else text.strip()
    if not text and not replace:
        raise InputError("Give the advice in quotes, or with --file. --replace alone withdraws it.")
    standing, running = folder.advise(run_dir, text, replace=replace), is_running(run_dir)
    if as_json:
        put_json({"advice": standing, "running": running})
        return
    put(f"Every later prompt will show:\n{standing}" if standing else "No advice stands.")
    if not running:
        say(f"The run is not going now. To go on: {command_line('resume', run_dir)}")


@click.command()
@run_argument
@json_flag
def cancel(run_dir: Path, as_json: bool) -> None:
    """Stop a run as Ctrl-C does, so that it can be resumed."""
    run = read_run(run_dir)
    if was_running := run.state == "running":
        if run.command is None:
            raise EvograftError(
                f"{run_dir} is running inside another program, and was left alone. "
                "Interrupt that program, which saves the run."
            )
        _stop(run_dir)
        run = read_run(run_dir)
    cancelled, steps = was_running and run.state == "stopped", next_steps(run)
    if as_json:
        facts = {"state": run.state, "run_dir": str(run_dir), "usage": run.usage}
        put_json({"cancelled": cancelled, **facts, "accepted": count_accepted(run), "next": steps})
        return
    state = "cancelled" if cancelled else f"{run.state} already, so there was nothing to cancel"
    edits = format_count(count_accepted(run), "accepted edit")
    rows = [("State", state), ("Saved", f"{edits}; {format_usage(run.usage)}")]
    put(table(rows, steps))


def _stop(run_dir: Path) -> None:
    deadline = time.monotonic() + STOP_TIMEOUT
    request_stop(run_dir)
    while is_running(run_dir):
        if time.monotonic() > deadline:
            raise EvograftError(
                f"{run_dir} was asked to stop, and has not after {STOP_TIMEOUT:g} s. Its process "
                "may be suspended, or be a Python program: interrupt it there. Nothing is lost."
            )
        time.sleep(0.02)
