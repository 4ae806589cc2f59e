"""Calls a model-written function in the sandbox, and serves what it asks for while it runs."""

from __future__ import annotations

import json
import pickle
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from evograft.core.errors import Crashed, RunStopped
from evograft.core.text import truncate
from evograft.core.threads import run_in_thread
from evograft.sandbox import guest
from evograft.sandbox.pool import SandboxPool, SandboxProcess, SandboxResult
from evograft.sandbox.settings import Sandbox

LONGEST_REQUEST = 2_000_000  # bytes
LONGEST_VISIT = 86_400  # seconds, waiting included
SHOWN_CHARS = 4_000
Service = Callable[..., tuple[bool, str]]
"""Answers one kind of request: whether it failed, and a text. What it raises ends the guest."""
_SHAPES: dict[str, tuple[Any, ...]] = {
    "ask": (str, int | float | None),
    "act": (str,),
    "call": (str, list, dict),
}


@dataclass(frozen=True)
class HostServices:
    """What a guest's `world` has."""

    services: Mapping[str, Service] = field(default_factory=dict)
    instructions: str = ""
    tools: Sequence[Mapping[str, Any]] = ()


class GuestResult(NamedTuple):
    value: Any
    printed: str
    files: dict[str, str]  # every Python file, if it was let edit them


class SandboxHost:
    """The sandbox's `timeout` is for the code's own time. Waiting for a model does not count."""

    def __init__(self, sandbox: Sandbox, hidden: Sequence[Path]) -> None:
        self._patience = sandbox.timeout
        self._cells = SandboxPool(
            replace(sandbox, timeout=LONGEST_VISIT), hidden=hidden, project=False
        )
        self._cells.preload([guest.__name__])

    def __enter__(self) -> SandboxHost:
        self._cells.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._cells.__exit__()

    def script(self, files: Mapping[str, str], command: Sequence[str]) -> str:
        with self._cells.borrow() as cell:
            _stage(cell, files)
            ended = cell.run(command, time.monotonic() + self._patience)
        if ended.failure == "timeout":
            raise self._too_slow()
        return _unless_failed(ended).stdout

    def call(
        self,
        files: Mapping[str, str],
        place: tuple[str, str],
        values: Sequence[Any] = (),
        named: Mapping[str, Any] | None = None,
        offer: HostServices | None = None,
        edits: bool = False,
    ) -> GuestResult:
        """`place` is a file and a function in it. Raises `Crashed` if the code is at fault."""
        offer, fault = offer or HostServices(), None
        facts = offer.instructions, offer.tools
        work = pickle.dumps(partial(guest.main, *place, values, dict(named or {}), facts, edits))
        with self._cells.borrow() as cell, socket.socket(socket.AF_UNIX) as door:
            _stage(cell, files)
            try:
                door.bind(str(cell.scratch / guest.DOOR))
            except OSError as error:
                raise RunStopped(f"The sandbox has no socket: {error}. Shorten TMPDIR.") from None
            door.listen(1)
            job = run_in_thread(lambda: cell.run(work))
            try:
                self._attend(door, job, offer.services)
            except BaseException as error:
                fault = error
                cell.dismiss()
            ended = job.result()
        if fault:
            raise fault
        return _returned(_unless_failed(ended))

    def _attend(
        self, door: socket.socket, job: Future[SandboxResult], services: Mapping[str, Service]
    ) -> None:
        """Services run on the caller's thread, so the run's meter sees their requests."""
        if (line := _accepted(door, job)) is None:
            return
        deadline = time.monotonic() + self._patience

        def left() -> float:
            if (seconds := deadline - time.monotonic()) <= 0:
                raise self._too_slow()
            return seconds

        with line, line.makefile("rb") as requests:
            reply = b""
            while True:
                try:
                    line.settimeout(left())
                    line.sendall(reply)
                    request = requests.readline(LONGEST_REQUEST)
                except OSError:
                    break
                if not request:
                    break
                began = time.monotonic()
                reply = json.dumps(_served(request, services)).encode() + b"\n"
                deadline += time.monotonic() - began
        while not job.done():
            with suppress(TimeoutError):
                job.result(left())

    def _too_slow(self) -> Crashed:
        return Crashed(f"It ran past the time limit of {self._patience:g} s.")


def _stage(cell: SandboxProcess, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (file := cell.scratch / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, "utf-8", "replace")


def _accepted(door: socket.socket, job: Future[SandboxResult]) -> socket.socket | None:
    door.settimeout(0.1)
    while not job.done():
        with suppress(TimeoutError):
            return door.accept()[0]
    return None


def _served(request: bytes, services: Mapping[str, Service]) -> tuple[bool, str]:
    try:
        kind, *given = json.loads(request, parse_constant=_not_json)
        if not all(isinstance(*pair) for pair in zip(given, _SHAPES[kind], strict=True)):
            raise TypeError
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Crashed(
            f"It sent a request that is malformed, or past {LONGEST_REQUEST:,} bytes."
        ) from None
    if kind not in services:
        return True, f"`{kind}` is not offered to this code."
    return services[kind](*given)


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def _unless_failed(ended: SandboxResult) -> SandboxResult:
    if ended.failure:
        raise Crashed(ended.error_text(SHOWN_CHARS))
    return ended


def _returned(ended: SandboxResult) -> GuestResult:
    try:
        reply = json.loads(ended.reply, parse_constant=str)
        if "raised" in reply:
            raise Crashed(truncate(str(reply["raised"]), SHOWN_CHARS))
        files = {name: str(text) for name, text in reply["files"].items()}
        return GuestResult(reply["value"], truncate(ended.stdout, SHOWN_CHARS), files)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise Crashed("It ended without returning.") from None
