"""One worker as the driver knows it."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from evograft.core.attribution import Fallback
from evograft.core.chat import Meter, Reply, ReplyUsage, Request, current_meter
from evograft.core.errors import ProviderError, RunStopped, WorkerLost
from evograft.core.threads import in_thread
from evograft.core.travel import Luggage
from evograft.executors.remote.faults import Fault
from evograft.executors.remote.line import Line, Message
from evograft.executors.remote.origin import Entry, chunk, listing
from evograft.executors.remote.packing import Parcel

SETTLE_SECONDS = 5.0


class Link(Protocol):
    """The way to a process that holds a `Worker`. Once that is gone, all raise `WorkerLost`."""

    def post(self, messages: list[Message]) -> None:
        """For its line's `deliver`."""

    def fetch(self) -> list[Message]:
        """What its line has `outgoing`."""

    def kill(self) -> None: ...


class Hand:
    """`on_loss` is called once or twice, on any thread."""

    def __init__(self, link: Link, on_loss: Callable[[Hand], None]) -> None:
        self._link, self._on_loss = link, on_loss
        self._desk = _Desk()
        self.line = self._desk.line
        self._numbers = count()
        self.busy = 0
        in_thread(lambda: self._carry(self.line.outgoing, link.post))
        in_thread(lambda: self._carry(link.fetch, self.line.deliver))

    async def ask(self, method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.line.ask(method, *arguments))

    async def call(self, parcel: Parcel) -> tuple[bytes, Fault | None]:
        number, meter = next(self._numbers), current_meter.get()
        if meter:
            self._desk.calls[number] = _Call(meter)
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
        await asyncio.wrap_future(in_thread(self._desk.wait_until_idle))

    def _carry(self, take: Callable[[], list[Message]], give: Callable[..., None]) -> None:
        try:
            while self.line.why_cut is None:
                give(take())
        except Exception as error:
            self.line.cut(str(error) or repr(error))
            self._on_loss(self)


@dataclass
class _Call:
    """A meter tells models apart by identity, so each has one stand-in for the whole call."""

    meter: Meter
    models: dict[tuple[int, str], _StandIn] = field(default_factory=dict)


class _StandIn(threading.local):
    """For a model on the worker. Each thread has its own request in hand."""

    line: Line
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


class _Desk:
    """Its public methods are what a worker may ask."""

    def __init__(self) -> None:
        self.line = Line(self)
        self.calls: dict[int, _Call] = {}
        self.fallback: Fallback | None = None
        self._metering, self._changed = 0, threading.Condition()

    def request(
        self, number: int | None, ticket: int, about: Any, request: Request, retry: bool
    ) -> Reply:
        """`number` is that of the call, or None for a request from a thread that one started."""
        self._count(1)
        try:
            unattributed = _Call(self.fallback) if self.fallback else None
            call = unattributed if number is None else self.calls.get(number)
            if self.line.why_cut or call is None:
                raise RunStopped("The run has given up on this call.")
            model = call.models.setdefault(about[:2], _StandIn())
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

    def list_files(self, luggage: Luggage, held: Iterable[Path]) -> tuple[list[Entry], list[Path]]:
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
