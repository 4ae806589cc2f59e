"""`evolve`, `evolve_program` and their `async` forms."""

from __future__ import annotations

import asyncio
import inspect
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

from evograft.build.prepare import prepare_program
from evograft.build.tasks import prepare
from evograft.core.threads import run_in_thread
from evograft.engine.result import Result
from evograft.engine.run import Run, execute

__all__ = ["evolve", "evolve_async", "evolve_program", "evolve_program_async"]

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

T = TypeVar("T")


def _entry_points(
    name: str,
    assemble: Callable[P, Run],
) -> tuple[Callable[P, Result], Callable[P, Coroutine[Any, Any, Result]]]:
    """Both take exactly the arguments of `assemble`, which are written down once."""

    def public(function: F) -> F:
        signature = inspect.signature(assemble).replace(return_annotation="Result")
        vars(function)["__signature__"] = signature
        function.__name__ = function.__qualname__ = function.__name__.replace("evolve", name)
        function.__doc__ = assemble.__doc__
        return function

    @public
    def evolve(*args: P.args, **kwargs: P.kwargs) -> Result:
        return block_on(execute(assemble(*args, **kwargs)))

    @public
    async def evolve_async(*args: P.args, **kwargs: P.kwargs) -> Result:
        return await execute(assemble(*args, **kwargs))

    return evolve, evolve_async


evolve, evolve_async = _entry_points("evolve", prepare)
evolve_program, evolve_program_async = _entry_points("evolve_program", prepare_program)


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
        done = run_in_thread(lambda: asyncio.run(main()))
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
