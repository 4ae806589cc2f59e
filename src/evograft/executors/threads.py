"""The default executor: everything runs in this process."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from evograft.core.protocols import Need, PoolName
from evograft.core.threads import run_in_thread


class Threads:
    """Runs plain functions on a thread each, and `async` ones on the run's event loop.

    Example:
        evolve(tasks, reward, agent=agent, executor=Threads())
    """

    async def open(self, needs: Mapping[PoolName, Need]) -> None:
        pass

    async def call(self, pool: PoolName, function: Callable[..., Any], *arguments: Any) -> Any:
        return await call_locally(function, *arguments)

    async def close(self) -> None:
        pass


async def call_locally(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a plain or `async` function in this process, without blocking the event loop."""
    if inspect.iscoroutinefunction(function):
        result = function(*arguments)
    else:
        result = await asyncio.wrap_future(
            run_in_thread(lambda: _call_guarded(function, arguments))
        )
    return await _await_result(result) if inspect.isawaitable(result) else result


async def _await_result(result: Awaitable[Any]) -> Any:
    """Await a result. A cancellation that did not come from our caller becomes an error."""
    try:
        return await result
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("the function awaited something that was cancelled") from error


def _call_guarded(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return function(*arguments)
    except (StopIteration, SystemExit) as error:  # these would hang or end the event loop
        raise RuntimeError(f"the function raised {error!r}") from error
