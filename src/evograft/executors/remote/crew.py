"""The workers of one pool: hired, kept busy and replaced."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from evograft.core.errors import InputError, RunStopped, WorkerLost
from evograft.core.protocols import Need
from evograft.core.travel import current_steering
from evograft.executors.remote.hand import Hand, Link
from evograft.executors.remote.origin import Origin
from evograft.executors.remote.packing import Packer

FALSE_STARTS = 3  # of one worker's replacements in a row
PARTING_SECONDS = 2.0


class Crew:
    """Making it packs the cargo, and so finds what cannot travel. It lives on one event loop."""

    _origin: Origin
    _hire: Callable[[], Link]

    def __init__(self, need: Need, patience: float) -> None:
        self.packer = Packer.holding(need.cargo)
        self._standing = Packer().pack(self.packer.standing, "The run's functions")
        self._patience = patience
        self._hired: set[Hand] = set()
        self._ready: list[Hand] = []
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._starting: set[asyncio.Task[None]] = set()
        self._fault: Exception | None = None
        self._calls, self._wanted = 1, ""

    def begin(self, origin: Origin, hire: Callable[[], Link], calls: int, wanted: str) -> None:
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
        steering = current_steering.get()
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

        def on_loss(hand: Hand) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._replace, hand)

        for _ in range(FALSE_STARTS):
            try:
                self._hired.add(hand := Hand(self._hire(), on_loss))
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

    def _replace(self, hand: Hand) -> None:
        if hand in self._ready and hand in self._hired:
            self._ready.remove(hand)
            self._hired.remove(hand)
            hand.dismiss()
            self.add(1)
            if not self._ready:
                self._wake(len(self._waiting))  # so that their patience starts to run

    async def _vacancy(self) -> Hand:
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
