"""Where a user's functions run: on threads, or on a Ray cluster."""

from __future__ import annotations

from typing import TYPE_CHECKING

from evograft.core import lazy_exports
from evograft.core.errors import InputError, WorkerLost, unknown_name
from evograft.core.protocols import Executor, Need
from evograft.executors.threads import Threads

if TYPE_CHECKING:
    from evograft.executors.pool import Pool
    from evograft.executors.ray import Ray
else:
    __getattr__ = lazy_exports(__name__, Ray="ray", Pool="pool")

__all__ = ["Executor", "Need", "Pool", "Ray", "Threads", "WorkerLost"]


def resolve_executor(choice: str | Executor) -> Executor:
    """Return the executor that a name stands for, or check one that was given."""
    if choice == "threads":
        return Threads()
    if choice == "ray":
        from evograft.executors.ray import Ray

        return Ray()
    if isinstance(choice, str):
        raise unknown_name("executor", choice, ["threads", "ray"])
    if isinstance(choice, type) or not isinstance(choice, Executor):
        raise InputError(
            "executor must be a name, or an object with open, call and close such as Ray(), "
            f"not {choice!r:.60}."
        )
    return choice
