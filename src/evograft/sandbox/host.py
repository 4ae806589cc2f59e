"""Calls a model-written function in the sandbox, and answers its requests while it runs."""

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
from evograft.sandbox.pool import SandboxPool, SandboxResult
from evograft.sandbox.settings import Sandbox

MAX_REQUEST_BYTES = 2_000_000
MAX_CALL_SECONDS = 86_400  # waiting for services included
SHOWN_CHARS = 4_000
Service = Callable[..., tuple[bool, str]]
"""Answers one kind of request with whether it failed, and a text. An exception ends the job."""
_ARGUMENT_TYPES: dict[str, tuple[Any, ...]] = {
    "ask": (str, int | float | None),
    "act": (str,),
    "call": (str, list, dict),
}


@dataclass(frozen=True)
class HostServices:
    """The services, instructions and tools that a sandboxed function's `world` offers."""

    services: Mapping[str, Service] = field(default_factory=dict)
    instructions: str = ""
    tools: Sequence[Mapping[str, Any]] = ()


class GuestResult(NamedTuple):
    """What a sandboxed function returned and printed, and its Python files if it may edit them."""

    value: Any
    printed: str
    files: dict[str, str]


class SandboxHost:
    """Runs model-written functions and scripts in the sandbox. Use it as a context manager.

    The sandbox's `timeout` covers the code's own time. Waiting for a model does not count.
    Functions import from the folder `packages` before any other.
    """

    def __init__(
        self, sandbox: Sandbox, hidden: Sequence[Path], packages: Path | None = None
    ) -> None:
        self._timeout, folders = sandbox.timeout, [packages] if packages else []
        self._paths = [*map(str, folders)]
        self._pool = SandboxPool(
            replace(sandbox, timeout=MAX_CALL_SECONDS), tools=folders, hidden=hidden, project=False
        )
        self._pool.preload([guest.__name__])

    def __enter__(self) -> SandboxHost:
        self._pool.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.__exit__()

    def script(self, files: Mapping[str, str], command: Sequence[str]) -> str:
        """Run a command among `files`, and return what it printed."""
        with self._pool.borrow() as process:
            write_texts(process.scratch, files)
            result = process.run(command, time.monotonic() + self._timeout)
        if result.failure == "timeout":
            raise self._timeout_error()
        return _check_result(result).stdout

    def call(
        self,
        files: Mapping[str, str],
        place: tuple[str, str],
        values: Sequence[Any] = (),
        named: Mapping[str, Any] | None = None,
        offer: HostServices | None = None,
        edits: bool = False,
    ) -> GuestResult:
        """Call the function at `place`, a file and a name. Raise `Crashed` if the code fails."""
        offer, failure = offer or HostServices(), None
        world_arguments = offer.instructions, offer.tools
        work = pickle.dumps(
            partial(
                guest.main, *place, values, dict(named or {}), world_arguments, edits, self._paths
            )
        )
        with self._pool.borrow() as process, socket.socket(socket.AF_UNIX) as listener:
            write_texts(process.scratch, files)
            try:
                listener.bind(str(process.scratch / guest.SOCKET_NAME))
            except OSError as error:
                raise RunStopped(f"The sandbox has no socket: {error}. Shorten TMPDIR.") from None
            listener.listen(1)
            job = run_in_thread(lambda: process.run(work))
            try:
                self._serve(listener, job, offer.services)
            except BaseException as error:
                failure = error
                process.close()
            result = job.result()
        if failure:
            raise failure
        return _parse_result(_check_result(result))

    def _serve(
        self, listener: socket.socket, job: Future[SandboxResult], services: Mapping[str, Service]
    ) -> None:
        """Answer the job's requests on the caller's thread, so that the run's meter sees them."""
        if (connection := _accept(listener, job)) is None:
            return
        deadline = time.monotonic() + self._timeout

        def seconds_left() -> float:
            if (seconds := deadline - time.monotonic()) <= 0:
                raise self._timeout_error()
            return seconds

        with connection, connection.makefile("rb") as requests:
            reply = b""
            while True:
                try:
                    connection.settimeout(seconds_left())
                    connection.sendall(reply)
                    request = requests.readline(MAX_REQUEST_BYTES)
                except OSError:
                    break
                if not request:
                    break
                began = time.monotonic()
                reply = json.dumps(_answer(request, services)).encode() + b"\n"
                deadline += time.monotonic() - began
        while not job.done():
            with suppress(TimeoutError):
                job.result(seconds_left())

    def _timeout_error(self) -> Crashed:
        return Crashed(f"It ran past the time limit of {self._timeout:g} s.")


def write_texts(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, "utf-8", "replace")


def _accept(listener: socket.socket, job: Future[SandboxResult]) -> socket.socket | None:
    listener.settimeout(0.1)
    while not job.done():
        with suppress(TimeoutError):
            return listener.accept()[0]
    return None


def _answer(request: bytes, services: Mapping[str, Service]) -> tuple[bool, str]:
    try:
        kind, *given = json.loads(request, parse_constant=_reject_constant)
        if not all(isinstance(*pair) for pair in zip(given, _ARGUMENT_TYPES[kind], strict=True)):
            raise TypeError
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Crashed(
            f"It sent a request that is malformed, or past {MAX_REQUEST_BYTES:,} bytes."
        ) from None
    if kind not in services:
        return True, f"`{kind}` is not offered to this code."
    return services[kind](*given)


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(constant)


def _check_result(result: SandboxResult) -> SandboxResult:
    if result.failure:
        raise Crashed(result.error_text(SHOWN_CHARS))
    return result


def _parse_result(result: SandboxResult) -> GuestResult:
    try:
        reply = json.loads(result.reply, parse_constant=str)
        if "raised" in reply:
            raise Crashed(truncate(str(reply["raised"]), SHOWN_CHARS))
        files = {name: str(text) for name, text in reply["files"].items()}
        return GuestResult(reply["value"], truncate(result.stdout, SHOWN_CHARS), files)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise Crashed("It ended without returning.") from None
