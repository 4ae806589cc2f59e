"""The worker's side of a pool: it runs calls, and has the driver meter every model request."""

from __future__ import annotations

import asyncio
import os
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from evograft.core.chat import Reply, ReplyUsage, Request, current_sampling_params
from evograft.core.errors import InputError, ProviderError
from evograft.core.metering import (
    Endpoint,
    current_meter,
    describe_endpoint,
    register_fallback_meter,
    sending,
)
from evograft.core.secrets import add_known_secrets, redact, remember_env_secrets
from evograft.core.threads import run_in_thread
from evograft.executors.channel import Channel, PayloadSerializer, PickledPayload, SerializedError
from evograft.executors.files import DriverEnvironment, FileMirror
from evograft.executors.threads import call_locally

MAX_LINE_CHARS = 2**20
_request_ids = count()


class RemoteWorker:
    """Runs calls in a process of its own. The driver calls its public methods over `channel`."""

    _mirror: FileMirror
    _serializer: PayloadSerializer

    def __init__(self) -> None:
        self.channel = Channel(self)
        self._loop = asyncio.new_event_loop()
        self._running: dict[int, Future[Any]] = {}
        self._pending: dict[int, _PendingRequest] = {}
        self._resources = ExitStack()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def set_up(self, driver: DriverEnvironment, shared: PickledPayload) -> None:
        """Take on the driver's variables, files and import path, and load the run's functions."""
        if driver.version != (ours := version("evograft")):
            raise InputError(
                f"A node has evograft {ours}, and this machine has {driver.version}. "
                "Install the same on all."
            )
        os.environ.update(driver.variables)
        add_known_secrets(driver.secrets)
        remember_env_secrets(os.environ)
        self._relay_output()
        fallback = _RemoteMeter(self.channel, self._pending, None)
        self._resources.enter_context(register_fallback_meter(fallback))
        mirror = self._mirror = FileMirror(driver, self.channel)
        mirror.fetch([*driver.files, *shared.files])
        tempfile.tempdir = str(mirror.folder)  # which is removed even after the worker is killed
        os.chdir(mirror.make_working_folder())
        before = [mirror.locate(str(path)) for path in driver.path_before]
        after = [mirror.locate(str(path)) for path in driver.path_after]
        drivers = {"", *map(str, (driver.cwd, *driver.path_before, *driver.path_after))}
        sys.path[:] = map(str, (*before, *(p for p in sys.path if p not in drivers), *after))
        try:
            objects = PayloadSerializer().unpack(shared.data, mirror.locate)
        except InputError:
            raise
        except Exception as error:  # an import may raise anything
            raise InputError(
                f"A worker cannot load the run's functions. {type(error).__name__}: {error}. "
                "Install the same packages on every node, and name files that are needed with "
                "--ship, or Ray(ship=[...])."
            ) from None
        self._serializer = PayloadSerializer(objects)

    def call(
        self, call_id: int, payload: PickledPayload, metered: bool
    ) -> tuple[bytes, SerializedError | None]:
        """Run one call. Its sampling parameters, with their samples, return even if it fails."""
        self._mirror.fetch(payload.files)
        function, arguments, sampling = self._serializer.unpack(payload.data, self._mirror.locate)
        current_sampling_params.set(sampling)
        current_meter.set(_RemoteMeter(self.channel, self._pending, call_id) if metered else None)
        value = failure = None
        running = asyncio.run_coroutine_threadsafe(call_locally(function, *arguments), self._loop)
        self._running[call_id] = running
        try:
            value = running.result()
        except Exception as error:
            failure = SerializedError.from_error(self._explain_error(error))
        finally:
            del self._running[call_id]
        return self._serializer.pack((value, sampling), "What a function returned").data, failure

    def cancel(self, call_id: int) -> None:
        if running := self._running.get(call_id):
            running.cancel()

    def worst_case(self, request_id: int, max_tokens: int | None) -> ReplyUsage:
        pending = self._pending[request_id]
        return pending.endpoint.worst_case(replace(pending.request, max_tokens=max_tokens))

    def send(self, request_id: int, max_tokens: int | None, max_cost: float | None) -> Reply:
        """Send a model request that the driver's meter has approved, with the limits it set."""
        pending = self._pending[request_id]
        try:
            request = replace(pending.request, max_tokens=max_tokens, max_cost=max_cost)
            with sending():
                return pending.endpoint.send(request)
        except Exception as error:
            pending.error = error
            raise

    def shut_down(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        self._resources.close()
        self._mirror.close()

    def _explain_error(self, error: Exception) -> Exception:
        """Blame the set-up, not the candidate, for a module or file that only the driver has."""
        if isinstance(error, ModuleNotFoundError) and error.name:
            if self.channel.call("has_module", error.name).result():
                return InputError(f"A worker has no module {error.name}. Install it on every node.")
        elif isinstance(error, FileNotFoundError) and isinstance(error.filename, str | Path):
            file = self._mirror.to_driver_path(Path(error.filename).absolute())
            if self.channel.call("has_file", file).result():
                return InputError(
                    f"A worker has no {file}. Name it with --ship, or Ray(ship=[...]), and open it "
                    "by a relative path or by a Path that your function holds."
                )
        return error

    def _relay_output(self) -> None:
        """Redact what is printed and send it to the driver, or the cluster would log its keys."""
        reading, writing = os.pipe()
        for stream in (1, 2):
            os.dup2(writing, stream)

        def relay() -> None:
            with os.fdopen(reading, errors="replace") as lines:
                while line := lines.readline(MAX_LINE_CHARS):
                    with suppress(Exception):
                        self.channel.call("print_output", redact(line)).result()

        run_in_thread(relay)


@dataclass
class _PendingRequest:
    """A model request that waits for the driver. `error` is what sending it raised."""

    endpoint: Endpoint
    request: Request
    error: Exception | None = None


@dataclass(frozen=True)
class _RemoteMeter:
    """Passes model requests to the driver's meter, which replays, refuses or approves each.

    With no `call_id`, it is the fallback meter for the threads that calls start. A worker serves
    one run, so it accepts every such request and lets that run's own fallback meter decide.
    """

    channel: Channel
    pending: dict[int, _PendingRequest]
    call_id: int | None

    def send(
        self, endpoint: Endpoint, request: Request, *, retry: bool, shared: bool = False
    ) -> Reply:
        model = id(endpoint), describe_endpoint(endpoint), endpoint.worst_case(request)
        request_id, pending = next(_request_ids), _PendingRequest(endpoint, request)
        self.pending[request_id] = pending
        try:
            metered = self.channel.call("meter", self.call_id, request_id, model, request, retry)
            reply: Reply = metered.result()
        except Exception as copy:
            raise pending.error or copy from copy.__cause__
        finally:
            del self.pending[request_id]
        return reply

    def notify(self, notice: str) -> None:
        self.channel.call("notify", self.call_id, notice).result()

    def may_start_threads(self) -> bool:
        return True

    def may_use(self, model: Endpoint) -> bool:
        return True

    def gave_up(self, request: Request, error: Exception) -> None:
        if isinstance(error, ProviderError):  # the driver already knows of its own refusals
            self.channel.call("gave_up", request, str(error), error.kind).result()
