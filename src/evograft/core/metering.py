"""Finds the run that pays for a model request.

Finds the run that pays for a model's request.

A call of a run sets `current_meter`, but the threads that it starts do not inherit that, and Python
does not say who gave a pool its work. So each run also registers a fallback meter for the process.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Protocol

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import EvograftError, ProviderError

MOST_OBJECTS = 200_000  # that are searched for a run's models, which takes about a second


class Endpoint(Protocol):
    """The side of a model that a meter sees."""

    @property
    def name(self) -> str: ...

    @property
    def temperature(self) -> float | None: ...

    def send(self, request: Request) -> Reply:
        """Make one attempt, or raise `ProviderError`."""

    def worst_case(self, request: Request) -> ReplyUsage:
        """The most that one attempt at this request can use."""


class Meter(Protocol):
    def send(self, endpoint: Endpoint, request: Request, *, retry: bool) -> Reply:
        """Budget, make and record one attempt. `retry` marks all but a request's first."""


current_meter: ContextVar[Meter | None] = ContextVar("evograft_meter", default=None)
"""Set around every call that a run makes, so a model inside a user's lambda finds the run."""


class RefusedByOtherRun(ProviderError):
    """One of the runs that a request is charged to has refused it, which must not stop the rest."""


class FallbackMeterProtocol(Protocol):
    """A run's meter for requests that come with no context."""

    def may_start_threads(self) -> bool:
        """Whether the run calls any code but evograft's own."""

    def may_use(self, model: Endpoint) -> bool:
        """Whether the run's functions refer to this model."""

    def send(
        self, endpoint: Endpoint, request: Request, *, retry: bool, shared: bool = False
    ) -> Reply:
        """As `Meter.send`. A `shared` request may be another run's, and is charged there too."""

    def gave_up(self, request: Request, error: Exception) -> None:
        """The request has failed, and will not be tried again."""


_fallbacks: list[FallbackMeterProtocol] = []

os.register_at_fork(after_in_child=_fallbacks.clear)


@contextmanager
def register_fallback_meter(fallback: FallbackMeterProtocol) -> Iterator[None]:
    _fallbacks.append(fallback)
    try:
        yield
    finally:
        _fallbacks.remove(fallback)


@contextmanager
def unmetered() -> Iterator[None]:
    """Keep the requests that this thread makes inside the block out of every run's budget.

    It is for threads that do other work, such as serving users, while a run is going.
    """
    token = current_meter.set(None)
    try:
        yield
    finally:
        current_meter.reset(token)


def is_unattributed() -> bool:
    """Whether a run may have started this thread without its context. None starts the main one."""
    return current_meter.get(False) is False and (
        threading.current_thread() is not threading.main_thread()
    )


@contextmanager
def select_meter(model: Endpoint, request: Request) -> Iterator[Meter | None]:
    """The meter for all attempts at one request. If several runs may have made it, all pay."""
    runs = [run for run in [*_fallbacks] if run.may_start_threads()] if is_unattributed() else []
    if len(runs) > 1:
        runs = [run for run in runs if run.may_use(model)] or runs
    try:
        yield _MultiRunMeter(runs) if runs else current_meter.get()
    except Exception as error:
        for run in runs:
            run.gave_up(request, error)
        raise


@dataclass(frozen=True)
class _MultiRunMeter:
    runs: Sequence[FallbackMeterProtocol]

    def send(self, endpoint: Endpoint, request: Request, *, retry: bool) -> Reply:
        first, *others = self.runs
        for run in others:
            endpoint = _MeteredEndpoint(run, endpoint, retry)
        return first.send(endpoint, request, retry=retry, shared=bool(others))


class _MeteredEndpoint:
    """An endpoint behind one more run's meter."""

    def __init__(self, run: FallbackMeterProtocol, endpoint: Endpoint, retry: bool) -> None:
        self._run, self._endpoint, self._retry = run, endpoint, retry
        self.name, self.temperature = endpoint.name, endpoint.temperature

    def send(self, request: Request) -> Reply:
        try:
            return self._run.send(self._endpoint, request, retry=self._retry, shared=True)
        except ProviderError:
            raise
        except EvograftError as error:
            raise RefusedByOtherRun(f"Another run in this process refused it: {error}") from None

    def worst_case(self, request: Request) -> ReplyUsage:
        return self._endpoint.worst_case(request)


def references_model(functions: Iterable[Any], model: object) -> bool:
    """Whether closures, attributes or the globals that their code names lead to `model`."""
    return _reaches(functions, lambda each: each is model)


def reaches_user_code(functions: Iterable[Any]) -> bool:
    return _reaches(
        functions, lambda each: type(each) is FunctionType and _is_users(each.__module__)
    )


def _reaches(roots: Iterable[Any], is_wanted: Callable[[Any], bool]) -> bool:
    """Past `MOST_OBJECTS`, the answer is yes."""
    seen: dict[int, Any] = {}
    waiting = [*roots]
    while waiting:
        if is_wanted(each := waiting.pop()) or len(seen) > MOST_OBJECTS:
            return True
        if id(each) not in seen:
            seen[id(each)] = each
            waiting += filter(gc.is_tracked, _referents(each))
    return False


def _referents(value: Any) -> list[Any]:
    kind = type(value)
    if str(kind.__module__).startswith("evograft.models."):  # its SDK is large, and holds no model
        return []
    if issubclass(kind, ModuleType | FrameType | threading.Thread):
        return []
    if issubclass(kind, type) and not _is_users(value.__module__):
        return []
    if kind is not FunctionType:
        return gc.get_referents(value)
    found = [value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__]
    if _is_users(value.__module__):
        names = {*_names(value.__code__)}
        spaces = [value.__globals__, sys.modules]
        for space in spaces:  # it grows by the modules that are named, as in `config.model`
            for each in (space[name] for name in names if name in space):
                found.append(each)
                if type(each) is ModuleType and not any(vars(each) is old for old in spaces):
                    spaces.append(vars(each))
    return found


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _is_users(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package != "evograft" and package not in sys.stdlib_module_names
