"""A worker: it runs calls, and asks the driver's leave for every model request."""

from __future__ import annotations

import asyncio
import os
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from evograft.core.chat import Reply, Request, current_sampling_params
from evograft.core.errors import InputError, ProviderError
from evograft.core.metering import Endpoint, current_meter, register_fallback_meter
from evograft.core.secrets import add_known_secrets, redact, remember_env_secrets
from evograft.core.threads import run_in_thread
from evograft.executors.channel import Channel, PayloadSerializer, PickledPayload, SerializedError
from evograft.executors.files import DriverEnvironment, FileMirror
from evograft.executors.threads import call_locally

LONGEST_LINE = 2**20


class RemoteWorker:
    """It has a process to itself. Its public methods are what the driver may ask."""

    _mirror: FileMirror
    _packer: PayloadSerializer

    def __init__(self) -> None:
        self.line = Channel(self)
        self._loop = asyncio.new_event_loop()
        self._running: dict[int, Future[Any]] = {}
        self._requests = _PendingRequests(self.line)
        self._held = ExitStack()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def move_in(self, origin: DriverEnvironment, standing: PickledPayload) -> None:
        if origin.version != (ours := version("evograft")):
            raise InputError(
                f"A node has evograft {ours}, and this machine has {origin.version}. "
                "Install the same on all."
            )
        os.environ.update(origin.variables)
        add_known_secrets(origin.secrets)
        remember_env_secrets(os.environ)
        self._relay_output()
        self._held.enter_context(
            register_fallback_meter(_RemoteFallbackMeter(self._requests, self.line))
        )
        mirror = self._mirror = FileMirror(origin, self.line)
        mirror.fetch([*origin.luggage, *standing.luggage])
        tempfile.tempdir = str(mirror.folder)  # so that nothing outlasts a kill for long
        os.chdir(mirror.working_folder())
        before, after = (
            [mirror.locate(str(p)) for p in it] for it in (origin.before, origin.after)
        )
        theirs = {"", *map(str, (origin.cwd, *origin.before, *origin.after))}
        sys.path[:] = map(str, (*before, *(p for p in sys.path if p not in theirs), *after))
        try:
            self._packer = PayloadSerializer(
                PayloadSerializer().unpack(standing.data, mirror.locate)
            )
        except InputError:
            raise
        except Exception as error:  # an import may raise anything
            raise InputError(
                f"A worker cannot load the run's functions. {type(error).__name__}: {error}. "
                "Install the same packages on every node, and name files that are needed with "
                "--ship, or Ray(ship=[...])."
            ) from None

    def call(
        self, number: int, parcel: PickledPayload, metered: bool
    ) -> tuple[bytes, SerializedError | None]:
        """The steering comes back even from a call that fails."""
        self._mirror.fetch(parcel.luggage)
        function, arguments, steering = self._packer.unpack(parcel.data, self._mirror.locate)
        current_sampling_params.set(steering)
        current_meter.set(_RemoteMeter(self._requests, number) if metered else None)
        value = fault = None
        running = asyncio.run_coroutine_threadsafe(call_locally(function, *arguments), self._loop)
        self._running[number] = running
        try:
            value = running.result()
        except Exception as error:
            fault = SerializedError.of(self._explained(error))
        finally:
            del self._running[number]
        return self._packer.pack((value, steering), "What a function returned").data, fault

    def cancel(self, number: int) -> None:
        if running := self._running.get(number):
            running.cancel()

    def send(self, ticket: int) -> Reply:
        return self._requests.send(ticket)

    def move_out(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        self._held.close()
        self._mirror.leave()

    def _explained(self, error: Exception) -> Exception:
        """What only the driver has is a fault of the set-up, and must not count as a failure."""
        if isinstance(error, ModuleNotFoundError) and error.name:
            if self.line.ask("has_module", error.name).result():
                return InputError(f"A worker has no module {error.name}. Install it on every node.")
        elif isinstance(error, FileNotFoundError) and isinstance(error.filename, str | Path):
            file = self._mirror.original_of(Path(error.filename).absolute())
            if self.line.ask("has_file", file).result():
                return InputError(
                    f"A worker has no {file}. Name it with --ship, or Ray(ship=[...]), and open it "
                    "by a relative path or by a Path that your function holds."
                )
        return error

    def _relay_output(self) -> None:
        """To the driver, since the cluster would keep it in logs, keys and all."""
        reading, writing = os.pipe()
        for stream in (1, 2):
            os.dup2(writing, stream)

        def relay() -> None:
            with os.fdopen(reading, errors="replace") as lines:
                while line := lines.readline(LONGEST_LINE):
                    with suppress(Exception):
                        self.line.ask("show", redact(line)).result()

        run_in_thread(relay)


class _PendingRequests:
    """Model requests that wait for the driver. Its meter replays one, refuses it or has it sent."""

    def __init__(self, line: Channel) -> None:
        self._line, self._tickets = line, count()
        self._waiting: dict[int, tuple[Endpoint, Request]] = {}
        self._errors: dict[int, Exception] = {}

    def make(self, call: int | None, endpoint: Endpoint, request: Request, retry: bool) -> Reply:
        self._waiting[ticket := next(self._tickets)] = endpoint, request
        about = id(endpoint), endpoint.name, endpoint.temperature, endpoint.worst_case(request)
        try:
            reply: Reply = self._line.ask("request", call, ticket, about, request, retry).result()
        except Exception as copy:
            raise self._errors.pop(ticket, copy) from copy.__cause__
        finally:
            del self._waiting[ticket]
        return reply

    def send(self, ticket: int) -> Reply:
        endpoint, request = self._waiting[ticket]
        try:
            return endpoint.send(request)
        except Exception as error:
            self._errors[ticket] = error
            raise


class _RemoteMeter:
    def __init__(self, requests: _PendingRequests, call: int) -> None:
        self._requests, self._call = requests, call

    def send(self, endpoint: Endpoint, request: Request, *, retry: bool) -> Reply:
        return self._requests.make(self._call, endpoint, request, retry)


class _RemoteFallbackMeter:
    """For the threads that a call starts. A worker serves one run, whose own fallback decides."""

    def __init__(self, requests: _PendingRequests, line: Channel) -> None:
        self._requests, self._line = requests, line

    def may_start_threads(self) -> bool:
        return True

    def may_use(self, model: Endpoint) -> bool:
        return True

    def send(
        self, endpoint: Endpoint, request: Request, *, retry: bool, shared: bool = False
    ) -> Reply:
        return self._requests.make(None, endpoint, request, retry)

    def gave_up(self, request: Request, error: Exception) -> None:
        if isinstance(error, ProviderError):  # the driver knows of its own refusals
            self._line.ask("gave_up", request, str(error), error.kind).result()
