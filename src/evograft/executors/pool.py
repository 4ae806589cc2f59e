"""The driver's side of a pool: it starts workers, sends them calls and replaces lost ones."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from evograft.core.chat import Reply, ReplyUsage, Request, current_sampling_params
from evograft.core.errors import InputError, ProviderError, RunStopped, WorkerLost, check_number
from evograft.core.metering import FallbackMeterProtocol, Meter, Notifiable, current_meter
from evograft.core.paths import FileDependency
from evograft.core.protocols import Need
from evograft.core.threads import run_in_thread
from evograft.executors.channel import (
    Channel,
    ChannelMessage,
    PayloadSerializer,
    PickledPayload,
    SerializedError,
)
from evograft.executors.files import CHUNK_BYTES, DriverEnvironment, RemoteFileInfo, list_files

MAX_POOL_SIZE = 10_000
START_ATTEMPTS = 3  # for one worker, before the run stops
SHUTDOWN_SECONDS = 2.0  # for workers to flush their output and remove their files
SETTLE_SECONDS = 5.0  # for the meter to record the requests of a worker that is gone


@dataclass(frozen=True)
class Pool:
    """The workers for one kind of work on a Ray cluster.

    A setting of None is chosen from the kind of work and the run's number of workers.

    Args:
        workers: The number of processes.
        calls: How many calls each process takes at once.
        cpus: CPUs reserved for each process.
        gpus: GPUs reserved for each process.
        memory_mb: Memory reserved for each process.

    Example:
        executor = Ray(evaluations=Pool(workers=8, cpus=2))
    """

    workers: int | None = None
    calls: int | None = None
    cpus: float | None = None
    gpus: float = 0
    memory_mb: float = 0

    def __post_init__(self) -> None:
        for name in ("workers", "calls"):
            if (value := getattr(self, name)) is not None:
                check_number(f"A pool's {name}", value, 1, MAX_POOL_SIZE, whole=True)
        if self.cpus is not None:
            check_number("A pool's cpus", self.cpus, 0, MAX_POOL_SIZE)
        check_number("A pool's gpus", self.gpus, 0, MAX_POOL_SIZE)
        check_number("A pool's memory_mb", self.memory_mb, 0, 1e8)


class WorkerPool:
    """Holds a handle for each worker, and replaces dead ones. It is used from one event loop.

    Creating it pickles the run's functions, so one that cannot be copied is reported before a
    cluster is joined.
    """

    _driver: DriverEnvironment
    _launch: Callable[[], WorkerTransport]

    def __init__(self, need: Need, patience: float) -> None:
        self.serializer = PayloadSerializer.for_functions(need.cargo)
        self._shared = PayloadSerializer().pack(self.serializer.shared, "The run's functions")
        self._patience = patience
        self._launched: set[WorkerHandle] = set()
        self._ready: list[WorkerHandle] = []
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._starting: set[asyncio.Task[None]] = set()
        self._error: Exception | None = None
        self._slots, self._advice = 1, ""

    def configure(
        self,
        driver: DriverEnvironment,
        launch: Callable[[], WorkerTransport],
        calls: int,
        advice: str,
    ) -> None:
        """Set how workers start. Each takes `calls` at once. `advice` is shown if none comes."""
        self._driver, self._launch, self._slots, self._advice = driver, launch, calls, advice

    def add(self, workers: int) -> None:
        for _ in range(workers):
            self._starting.add(task := asyncio.create_task(self._start()))
            task.add_done_callback(self._starting.discard)

    async def wait_until_ready(self) -> None:
        """Wait for one worker. The others join as the cluster finds room for them."""
        try:
            await self._wait_for_slot()
        except RunStopped as error:
            raise InputError(str(error)) from None

    async def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        sampling = current_sampling_params.get()
        payload = self.serializer.pack((function, arguments, sampling), "A call")
        (worker := await self._wait_for_slot()).busy += 1
        try:
            data, failure = await worker.call(payload)
        except (asyncio.CancelledError, WorkerLost) as error:
            # A thread cannot be stopped, so a worker with one slot is replaced on a cancellation.
            if self._slots == 1 or isinstance(error, WorkerLost):
                self._replace(worker)
            raise
        finally:
            worker.busy -= 1
            self._wake(1)
        value, returned = self.serializer.unpack(data)
        if sampling is not None:
            sampling.absorb(returned)
        if failure:
            raise failure.to_error()
        return value

    async def close(self) -> None:
        self._stop(RunStopped("The run has stopped."))
        for task in self._starting:
            task.cancel()
        workers, self._launched = self._launched, set()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(SHUTDOWN_SECONDS):
                    stopping = (worker.call_method("shut_down") for worker in self._ready)
                    await asyncio.gather(*stopping, return_exceptions=True)
        finally:
            for worker in workers:
                worker.kill()
        await asyncio.gather(*(worker.wait_until_settled() for worker in workers))

    async def _start(self) -> None:
        loop = asyncio.get_running_loop()

        def on_loss(worker: WorkerHandle) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._replace, worker)

        for _ in range(START_ATTEMPTS):
            try:
                self._launched.add(worker := WorkerHandle(self._launch(), on_loss))
                await worker.call_method("set_up", self._driver, self._shared)
            except WorkerLost as loss:
                reason = loss
                self._launched.discard(worker)
                worker.kill()
            except Exception as error:
                return self._stop(error)
            else:
                self._ready.append(worker)
                if worker.channel.close_reason:
                    self._replace(worker)
                return self._wake(self._slots)
        return self._stop(
            RunStopped(f"Workers end as they start. Install evograft on every node. {reason}")
        )

    def _replace(self, worker: WorkerHandle) -> None:
        if worker in self._ready and worker in self._launched:
            self._ready.remove(worker)
            self._launched.remove(worker)
            worker.kill()
            self.add(1)
            if not self._ready:
                self._wake(len(self._waiting))  # so that they start their timeouts

    async def _wait_for_slot(self) -> WorkerHandle:
        """Return the least busy worker, once one has a free slot."""
        while self._error is None:
            worker = min(self._ready, key=lambda each: each.busy, default=None)
            if worker and worker.busy < self._slots:
                return worker
            self._waiting.append(waiter := asyncio.get_running_loop().create_future())
            try:
                await asyncio.wait_for(waiter, None if worker else self._patience)
            except TimeoutError:
                if not self._ready:
                    self._stop(
                        RunStopped(f"No worker came in {self._patience:g} s. {self._advice}")
                    )
            except asyncio.CancelledError:
                self._wake(1)  # pass on a wake-up that may have been this call's
                raise
        raise self._error

    def _wake(self, most: int) -> None:
        while most and self._waiting:
            if not (waiter := self._waiting.popleft()).done():
                waiter.set_result(None)
                most -= 1

    def _stop(self, error: Exception) -> None:
        self._error = self._error or error
        self._wake(len(self._waiting))


class WorkerTransport(Protocol):
    """Carries messages to and from a `RemoteWorker`. Raises `WorkerLost` once that is gone."""

    def post(self, messages: list[ChannelMessage]) -> None:
        """Deliver messages to the worker's channel."""

    def fetch(self) -> list[ChannelMessage]:
        """Take the outgoing messages of the worker's channel."""

    def kill(self) -> None: ...


class WorkerHandle:
    """The driver's connection to one worker. `on_loss` is called once or twice, on any thread."""

    def __init__(self, transport: WorkerTransport, on_loss: Callable[[WorkerHandle], None]) -> None:
        self._transport, self._on_loss = transport, on_loss
        self._service = _DriverService()
        self.channel = self._service.channel
        self._call_ids = count()
        self.busy = 0
        run_in_thread(lambda: self._pump(self.channel.take_outgoing, transport.post))
        run_in_thread(lambda: self._pump(transport.fetch, self.channel.deliver))

    async def call_method(self, method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.channel.call(method, *arguments))

    async def call(self, payload: PickledPayload) -> tuple[bytes, SerializedError | None]:
        call_id, meter = next(self._call_ids), current_meter.get()
        if meter:
            self._service.calls[call_id] = _MeteredCall(meter)
            self._service.fallback = getattr(meter, "fallback", None)
        try:
            return await self.call_method("call", call_id, payload, meter is not None)  # type: ignore[no-any-return]
        except asyncio.CancelledError:
            self.channel.call("cancel", call_id)
            raise
        except WorkerLost:
            await self.wait_until_settled()
            raise
        finally:
            self._service.calls.pop(call_id, None)

    def kill(self) -> None:
        self.channel.close("It was shut down.")
        self._transport.kill()

    async def wait_until_settled(self) -> None:
        """Wait until the meter has recorded every request of a worker that is gone."""
        await asyncio.wrap_future(run_in_thread(self._service.wait_until_idle))

    def _pump(self, take: Callable[[], list[ChannelMessage]], give: Callable[..., None]) -> None:
        try:
            while self.channel.close_reason is None:
                give(take())
        except Exception as error:
            self.channel.close(str(error) or repr(error))
            self._on_loss(self)


@dataclass
class _MeteredCall:
    """A call's meter, with one proxy for each model: a meter tells models apart by identity."""

    meter: Meter
    models: dict[tuple[int, str], _RemoteModelProxy] = field(default_factory=dict)


class _RemoteModelProxy(threading.local):
    """The `Endpoint` for a model on a worker. Each thread sets the fields for its own request."""

    channel: Channel
    request_id: int
    name: str
    temperature: float | None
    max_tokens: int | None  # of the request, whose worst case is `bound`
    bound: ReplyUsage

    def send(self, request: Request) -> Reply:
        if self.channel.close_reason:
            raise ProviderError(f"Its worker was lost. {self.channel.close_reason}")
        limits = request.max_tokens, request.max_cost
        return self.channel.call("send", self.request_id, *limits).result()  # type: ignore[no-any-return]

    def worst_case(self, request: Request) -> ReplyUsage:
        if request.max_tokens == self.max_tokens:
            return self.bound
        return self.channel.call("worst_case", self.request_id, request.max_tokens).result()  # type: ignore[no-any-return]


class _DriverService:
    """The methods that a worker may call on the driver."""

    def __init__(self) -> None:
        self.channel = Channel(self)
        self.calls: dict[int, _MeteredCall] = {}
        self.fallback: FallbackMeterProtocol | None = None
        self._in_flight, self._changed = 0, threading.Condition()

    def meter(
        self, call_id: int | None, request_id: int, description: Any, request: Request, retry: bool
    ) -> Reply:
        """Meter a model request. `call_id` is None for one from a thread that a call started."""
        self._add_in_flight(1)
        try:
            unattributed = _MeteredCall(self.fallback) if self.fallback else None
            call = unattributed if call_id is None else self.calls.get(call_id)
            if self.channel.close_reason or call is None:
                raise RunStopped("The run has given up on this call.")
            identity, attributes, bound = description
            model = call.models.setdefault((identity, attributes["name"]), _RemoteModelProxy())
            model.channel, model.request_id = self.channel, request_id
            vars(model).update(attributes, max_tokens=request.max_tokens, bound=bound)
            return call.meter.send(model, request, retry=retry)
        except Exception as error:
            if call_id is None and self.fallback and not isinstance(error, ProviderError):
                self.fallback.gave_up(request, error)
            raise
        finally:
            self._add_in_flight(-1)

    def notify(self, call_id: int | None, notice: str) -> None:
        if call_id in self.calls and isinstance(meter := self.calls[call_id].meter, Notifiable):
            meter.notify(notice)

    def gave_up(self, request: Request, reason: str, kind: Any) -> None:
        if self.fallback:
            self.fallback.gave_up(request, ProviderError(reason, kind))

    def list_files(
        self, dependency: FileDependency, copied: Iterable[Path]
    ) -> tuple[list[RemoteFileInfo], list[Path]]:
        """List a dependency's files, and those of the `copied` paths that no longer exist."""
        return list_files(dependency), [each for each in copied if not each.exists()]

    def read_chunk(self, file: Path, offset: int) -> bytes:
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(CHUNK_BYTES)

    def has_file(self, file: Path) -> bool:
        return file.exists()

    def has_module(self, name: str) -> bool:
        with suppress(ImportError, ValueError):
            return find_spec(name) is not None
        return False

    def print_output(self, text: str) -> None:
        sys.stderr.write(text)

    def wait_until_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._in_flight, SETTLE_SECONDS)

    def _add_in_flight(self, change: int) -> None:
        with self._changed:
            self._in_flight += change
            self._changed.notify_all()
