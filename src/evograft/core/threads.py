"""Runs blocking work in threads that can be abandoned."""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")
IDLE_SECONDS = 2.0  # a thread waits this long for more work, because starting one is slow

_idle: list[SimpleQueue[Callable[[], None]]] = []
os.register_at_fork(after_in_child=_idle.clear)


def run_in_thread(work: Callable[[], T]) -> Future[T]:
    """Start `work` in a thread at once, with the caller's context variables.

    Unlike the threads of `ThreadPoolExecutor`, these are daemons and unlimited in number, so work
    that hangs neither delays other work nor keeps the process alive.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    context = contextvars.copy_context()

    def finish() -> None:
        try:
            future.set_result(context.run(work))
        except BaseException as error:
            future.set_exception(error)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), daemon=True).start()
    inbox.put(finish)
    return future


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            inbox.get(timeout=IDLE_SECONDS)()
            _idle.append(inbox)
        except Empty:
            with suppress(ValueError):  # a caller has just taken this thread, so keep waiting
                _idle.remove(inbox)
                return
