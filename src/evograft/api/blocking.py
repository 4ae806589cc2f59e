"""Waits for a run from ordinary code, including code that is itself inside an event loop."""

from __future__ import annotations

import asyncio
import signal
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from evograft.core.threads import in_thread

T = TypeVar("T")


def block_on(work: Coroutine[Any, Any, T]) -> T:
    """Runs `work` on a loop of its own. Ctrl-C and SIGTERM cancel it, and let it save."""
    started: Future[asyncio.Task[T]] = Future()
    notes: list[str] = []

    async def main() -> T:
        started.set_result(task := asyncio.ensure_future(watched()))
        return await task

    async def watched() -> T:
        try:
            return await work
        except asyncio.CancelledError as cancelled:
            notes.extend(getattr(cancelled, "__notes__", ()))
            raise

    with _terminate_as_interrupt():
        done = in_thread(lambda: asyncio.run(main()))
        try:
            return done.result()
        except KeyboardInterrupt as interrupt:
            task = started.result()
            with suppress(RuntimeError):  # the loop has closed already
                task.get_loop().call_soon_threadsafe(task.cancel)
            done.exception()
            for note in notes:
                interrupt.add_note(note)
            raise


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    ours = threading.current_thread() is threading.main_thread()
    ours = ours and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
