"""Where a user's functions run."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from evograft.core.errors import unknown_name
from evograft.core.protocols import Executor
from evograft.core.threads import in_thread

__all__ = ["Executor", "Threads", "executor_from"]


class Threads:
    """Plain functions run on a thread each, and `async` ones on the run's event loop."""

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments)
        result = await asyncio.wrap_future(in_thread(lambda: _guarded(function, arguments)))
        return await result if inspect.isawaitable(result) else result


def _guarded(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return function(*arguments)
    except (StopIteration, SystemExit) as error:  # these would hang or end the event loop
        raise RuntimeError(f"the function raised {error!r}") from error


def executor_from(choice: str | Executor) -> Executor:
    if not isinstance(choice, str):
        return choice
    if choice != "threads":
        raise unknown_name("executor", choice, ["threads"])
    return Threads()
