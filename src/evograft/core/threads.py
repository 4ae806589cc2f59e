"""Blocking work that can be abandoned."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Start `work` with the caller's context variables.

    The thread is a daemon and belongs to no pool, so work that hangs neither holds up other work
    nor keeps the process alive.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def finish() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(finish,), daemon=True).start()
    return future
