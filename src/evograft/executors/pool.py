"""The driver's side of a pool of workers."""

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
from evograft.core.metering import FallbackMeterProtocol, Meter, current_meter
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
from evograft.executors.files import DriverEnvironment, RemoteFileInfo, chunk, listing

MOST = 10_000

FALSE_STARTS = 3  # of one worker's replacements in a row
PARTING_SECONDS = 2.0

SETTLE_SECONDS = 5.0


@dataclass(frozen=True)
class Pool:
    """`workers` are processes, each of which takes `calls` at once.

    `cpus`, `gpus` and `memory_mb` are set aside for each worker. What is None is chosen by the kind
    of work and by the run's number of workers.
    """

    workers: int | None = None
    calls: int | None = None
    cpus: float | None = None
    gpus: float = 0
    memory_mb: float = 0

    def __post_init__(self) -> None:
        for name in ("workers", "calls"):
            if (value := getattr(self, name)) is not None:
                check_number(f"A pool's {name}", value, 1, MOST, whole=True)
        if self.cpus is not None:
            check_number("A pool's cpus", self.cpus, 0, MOST)
        check_number("A pool's gpus", self.gpus, 0, MOST)
        check_number("A pool's memory_mb", self.memory_mb, 0, 1e8)


class WorkerPool:
    """Making it packs the cargo, and so finds what cannot travel. It lives on one event loop."""

    _origin: DriverEnvironment
    _hire: Callable[[], WorkerTransport]

    def __init__(self, need: Need, patience: float) -> None:
        self.packer = PayloadSerializer.holding(need.cargo)
        self._standing = PayloadSerializer().pack(self.packer.standing, "The run's functions")
        self._patience = patience
        self._hired: set[WorkerHandle] = set()
        self._ready: list[WorkerHandle] = []
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._starting: set[asyncio.Task[None]] = set()
        self._fault: Exception | None = None
        self._calls, self._wanted = 1, ""

    def begin(
        self,
        origin: DriverEnvironment,
        hire: Callable[[], WorkerTransport],
        calls: int,
        wanted: str,
    ) -> None:
        """Each worker takes `calls` at once. `wanted` says what to do if none can be had."""
        self._origin, self._hire, self._calls, self._wanted = origin, hire, calls, wanted

    def add(self, workers: int) -> None:
        for _ in range(workers):
            self._starting.add(task := asyncio.create_task(self._start()))
            task.add_done_callback(self._starting.discard)

    async def staffed(self) -> None:
        """Until one worker is ready. The others join as the cluster finds room for them."""
        try:
            await self._vacancy()
        except RunStopped as error:
            raise InputError(str(error)) from None

    async def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        steering = current_sampling_params.get()
        parcel = self.packer.pack((function, arguments, steering), "A call")
        (hand := await self._vacancy()).busy += 1
        try:
            data, fault = await hand.call(parcel)
        except (asyncio.CancelledError, WorkerLost) as ending:
            if self._calls == 1 or isinstance(ending, WorkerLost):  # a thread cannot be stopped
                self._replace(hand)
            raise
        finally:
            hand.busy -= 1
            self._wake(1)
        value, returned = self.packer.unpack(data)
        if steering is not None:
            steering.absorb(returned)
        if fault:
            raise fault.as_error()
        return value

    async def disband(self) -> None:
        self._stop(RunStopped("The run has stopped."))
        for task in self._starting:
            task.cancel()
        hands, self._hired = self._hired, set()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(PARTING_SECONDS):
                    parting = (hand.ask("move_out") for hand in self._ready)
                    await asyncio.gather(*parting, return_exceptions=True)
        finally:
            for hand in hands:
                hand.dismiss()
        await asyncio.gather(*(hand.settled() for hand in hands))

    async def _start(self) -> None:
        loop = asyncio.get_running_loop()

        def on_loss(hand: WorkerHandle) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._replace, hand)

        for _ in range(FALSE_STARTS):
            try:
                self._hired.add(hand := WorkerHandle(self._hire(), on_loss))
                await hand.ask("move_in", self._origin, self._standing)
            except WorkerLost as loss:
                why = loss
                self._hired.discard(hand)
                hand.dismiss()
            except Exception as fault:
                return self._stop(fault)
            else:
                self._ready.append(hand)
                if hand.line.why_cut:
                    self._replace(hand)
                return self._wake(self._calls)
        return self._stop(
            RunStopped(f"Workers end as they start. Install evograft on every node. {why}")
        )

    def _replace(self, hand: WorkerHandle) -> None:
        if hand in self._ready and hand in self._hired:
            self._ready.remove(hand)
            self._hired.remove(hand)
            hand.dismiss()
            self.add(1)
            if not self._ready:
                self._wake(len(self._waiting))  # so that their patience starts to run

    async def _vacancy(self) -> WorkerHandle:
        while self._fault is None:
            hand = min(self._ready, key=lambda each: each.busy, default=None)
            if hand and hand.busy < self._calls:
                return hand
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            try:
                await asyncio.wait_for(turn, None if hand else self._patience)
            except TimeoutError:
                if not self._ready:
                    self._stop(
                        RunStopped(f"No worker came in {self._patience:g} s. {self._wanted}")
                    )
            except asyncio.CancelledError:
                self._wake(1)  # in case its turn had come
                raise
        raise self._fault

    def _wake(self, most: int) -> None:
        while most and self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                most -= 1

    def _stop(self, fault: Exception) -> None:
        self._fault = self._fault or fault
        self._wake(len(self._waiting))


class WorkerTransport(Protocol):
    """The way to a process that holds a `Worker`. Once that is gone, all raise `WorkerLost`."""

    def post(self, messages: list[ChannelMessage]) -> None:
        """For its line's `deliver`."""

    def fetch(self) -> list[ChannelMessage]:
        """What its line has `outgoing`."""

    def kill(self) -> None: ...


class WorkerHandle:
    """`on_loss` is called once or twice, on any thread."""

    def __init__(self, link: WorkerTransport, on_loss: Callable[[WorkerHandle], None]) -> None:
        self._link, self._on_loss = link, on_loss
        self._desk = _DriverService()
        self.line = self._desk.line
        self._numbers = count()
        self.busy = 0
        run_in_thread(lambda: self._carry(self.line.outgoing, link.post))
        run_in_thread(lambda: self._carry(link.fetch, self.line.deliver))

    async def ask(self, method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.line.ask(method, *arguments))

    async def call(self, parcel: PickledPayload) -> tuple[bytes, SerializedError | None]:
        number, meter = next(self._numbers), current_meter.get()
        if meter:
            self._desk.calls[number] = _MeteredCall(meter)
            self._desk.fallback = getattr(meter, "fallback", None)
        try:
            return await self.ask("call", number, parcel, meter is not None)  # type: ignore[no-any-return]
        except asyncio.CancelledError:
            self.line.ask("cancel", number)
            raise
        except WorkerLost:
            await self.settled()
            raise
        finally:
            self._desk.calls.pop(number, None)

    def dismiss(self) -> None:
        self.line.cut("It was dismissed.")
        self._link.kill()

    async def settled(self) -> None:
        """Once it is gone: until the meter has closed its books on every request."""
        await asyncio.wrap_future(run_in_thread(self._desk.wait_until_idle))

    def _carry(self, take: Callable[[], list[ChannelMessage]], give: Callable[..., None]) -> None:
        try:
            while self.line.why_cut is None:
                give(take())
        except Exception as error:
            self.line.cut(str(error) or repr(error))
            self._on_loss(self)


@dataclass
class _MeteredCall:
    """A meter tells models apart by identity, so each has one stand-in for the whole call."""

    meter: Meter
    models: dict[tuple[int, str], _RemoteModelProxy] = field(default_factory=dict)


class _RemoteModelProxy(threading.local):
    """For a model on the worker. Each thread has its own request in hand."""

    line: Channel
    ticket: int
    name: str
    temperature: float | None
    worst: ReplyUsage

    def send(self, request: Request) -> Reply:
        if self.line.why_cut:
            raise ProviderError(f"Its worker was lost. {self.line.why_cut}")
        return self.line.ask("send", self.ticket).result()  # type: ignore[no-any-return]

    def worst_case(self, request: Request) -> ReplyUsage:
        return self.worst


class _DriverService:
    """Its public methods are what a worker may ask."""

    def __init__(self) -> None:
        self.line = Channel(self)
        self.calls: dict[int, _MeteredCall] = {}
        self.fallback: FallbackMeterProtocol | None = None
        self._metering, self._changed = 0, threading.Condition()

    def request(
        self, number: int | None, ticket: int, about: Any, request: Request, retry: bool
    ) -> Reply:
        """`number` is that of the call, or None for a request from a thread that one started."""
        self._count(1)
        try:
            unattributed = _MeteredCall(self.fallback) if self.fallback else None
            call = unattributed if number is None else self.calls.get(number)
            if self.line.why_cut or call is None:
                raise RunStopped("The run has given up on this call.")
            model = call.models.setdefault(about[:2], _RemoteModelProxy())
            model.line, model.ticket = self.line, ticket
            _, model.name, model.temperature, model.worst = about
            return call.meter.send(model, request, retry=retry)
        except Exception as error:
            if number is None and self.fallback and not isinstance(error, ProviderError):
                self.fallback.gave_up(request, error)
            raise
        finally:
            self._count(-1)

    def gave_up(self, request: Request, why: str, kind: Any) -> None:
        if self.fallback:
            self.fallback.gave_up(request, ProviderError(why, kind))

    def list_files(
        self, luggage: FileDependency, held: Iterable[Path]
    ) -> tuple[list[RemoteFileInfo], list[Path]]:
        """Also which of those that it holds are gone."""
        return listing(luggage), [each for each in held if not each.exists()]

    def read_file(self, file: Path, offset: int) -> bytes:
        return chunk(file, offset)

    def has_file(self, file: Path) -> bool:
        return file.exists()

    def has_module(self, name: str) -> bool:
        with suppress(ImportError, ValueError):
            return find_spec(name) is not None
        return False

    def show(self, text: str) -> None:
        sys.stderr.write(text)

    def wait_until_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._metering, SETTLE_SECONDS)

    def _count(self, change: int) -> None:
        with self._changed:
            self._metering += change
            self._changed.notify_all()
