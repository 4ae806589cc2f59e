"""Finds the run that pays for a model request.

Each call of a run sets `current_meter`. Threads that the call starts do not inherit it, and Python
does not record who submitted a pool's work. So each run also registers a process-wide fallback
meter.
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
from typing import Any, Protocol, runtime_checkable

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import EvograftError, ProviderError

MAX_SEARCHED_OBJECTS = 200_000  # searching this many for a run's models takes about a second
SCORE_SETTINGS = ("reasoning_effort", "response_format")  # of some models, beside the temperature


class Endpoint(Protocol):
    """The interface through which a meter sends a model's requests."""

    @property
    def name(self) -> str: ...

    @property
    def temperature(self) -> float | None: ...

    def send(self, request: Request) -> Reply:
        """Make one attempt at the request, or raise `ProviderError`."""

    def worst_case(self, request: Request) -> ReplyUsage:
        """Return the most that one attempt at this request can use."""


def describe_endpoint(endpoint: Endpoint) -> dict[str, Any]:
    """Return the attributes that a stand-in for a model needs, since a resume compares them."""
    return {key: getattr(endpoint, key, None) for key in ("name", "temperature", *SCORE_SETTINGS)}


class Meter(Protocol):
    """Charges model requests to a run."""

    def send(self, endpoint: Endpoint, request: Request, *, retry: bool) -> Reply:
        """Budget, make and record one attempt. `retry` is true for all attempts but the first."""


current_meter: ContextVar[Meter | None] = ContextVar("evograft_meter", default=None)
"""The meter of the run that made this call, so that a model inside a user's function finds it."""


@runtime_checkable
class Notifiable(Protocol):
    def notify(self, notice: str) -> None: ...


def notify_run(notice: str) -> None:
    """Have the run that made this call tell the user something, once."""
    if isinstance(meter := current_meter.get(), Notifiable):
        meter.notify(notice)


_is_sending = ContextVar("evograft_sending", default=False)


@contextmanager
def sending() -> Iterator[None]:
    """Mark a model's own attempt, so that the HTTP request inside it is not metered again."""
    token = _is_sending.set(True)
    try:
        yield
    finally:
        _is_sending.reset(token)


def is_metered() -> bool:
    """Return whether a run would pay for an HTTP request to a model that is made here."""
    is_stray = is_unattributed() and any(run.may_start_threads() for run in [*_fallbacks])
    return not _is_sending.get() and (current_meter.get() is not None or is_stray)


class RefusedByOtherRun(ProviderError):
    """One of several runs charged for a request refused it. The other runs must not stop."""


class FallbackMeterProtocol(Protocol):
    """A run's meter for requests from threads that have no `current_meter`."""

    def may_start_threads(self) -> bool:
        """Return whether the run calls any code other than evograft's."""

    def may_use(self, model: Endpoint) -> bool:
        """Return whether the run's functions refer to this model."""

    def send(
        self, endpoint: Endpoint, request: Request, *, retry: bool, shared: bool = False
    ) -> Reply:
        """Send as `Meter.send` does. A `shared` request is charged to other runs as well."""

    def gave_up(self, request: Request, error: Exception) -> None:
        """Record that the request failed and will not be retried."""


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
    """Keep the requests that this thread makes in a `with unmetered():` block out of all budgets.

    Use it in threads that do other work, such as serving users, while a run is in progress.
    """
    token = current_meter.set(None)
    try:
        yield
    finally:
        current_meter.reset(token)


def is_unattributed() -> bool:
    """Return whether this thread has no meter, and is not the main one, so a run may own it."""
    return current_meter.get(False) is False and (
        threading.current_thread() is not threading.main_thread()
    )


@contextmanager
def select_meter(model: Endpoint, request: Request) -> Iterator[Meter | None]:
    """Yield the meter for all attempts at one request. Every run that may have made it pays."""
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
    """Charges each request to several runs."""

    runs: Sequence[FallbackMeterProtocol]

    def send(self, endpoint: Endpoint, request: Request, *, retry: bool) -> Reply:
        first, *others = self.runs
        for run in others:
            endpoint = _MeteredEndpoint(run, endpoint, retry)
        return first.send(endpoint, request, retry=retry, shared=bool(others))


class _MeteredEndpoint:
    """An endpoint that sends through one more run's meter."""

    name: str
    temperature: float | None

    def __init__(self, run: FallbackMeterProtocol, endpoint: Endpoint, retry: bool) -> None:
        self._run, self._endpoint, self._retry = run, endpoint, retry
        vars(self).update(describe_endpoint(endpoint))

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
    """Return whether the functions reach `model` by closures, attributes or globals they name."""
    return _reaches(functions, lambda each: each is model)


def reaches_user_code(functions: Iterable[Any]) -> bool:
    """Return whether the functions reach one from outside evograft and the standard library."""
    return _reaches(
        functions, lambda each: type(each) is FunctionType and _is_user_module(each.__module__)
    )


def _reaches(roots: Iterable[Any], is_wanted: Callable[[Any], bool]) -> bool:
    """Search the object graph from `roots`. Assume a match past `MAX_SEARCHED_OBJECTS`."""
    seen: dict[int, Any] = {}
    pending = [*roots]
    while pending:
        if is_wanted(each := pending.pop()) or len(seen) > MAX_SEARCHED_OBJECTS:
            return True
        if id(each) not in seen:
            seen[id(each)] = each
            pending += filter(gc.is_tracked, _list_referents(each))
    return False


def _list_referents(value: Any) -> list[Any]:
    kind = type(value)
    if str(kind.__module__).startswith("evograft.models."):  # an SDK is large and holds no model
        return []
    if issubclass(kind, ModuleType | FrameType | threading.Thread):
        return []
    if issubclass(kind, type) and not _is_user_module(value.__module__):
        return []
    if kind is not FunctionType:
        return gc.get_referents(value)
    found = [value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__]
    if _is_user_module(value.__module__):
        names = {*_list_global_names(value.__code__)}
        spaces = [value.__globals__, sys.modules]
        for space in spaces:  # each module that is named, as in `config.model`, is appended
            for each in (space[name] for name in names if name in space):
                found.append(each)
                if type(each) is ModuleType and not any(vars(each) is old for old in spaces):
                    spaces.append(vars(each))
    return found


def _list_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _list_global_names(inner)


def _is_user_module(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package != "evograft" and package not in sys.stdlib_module_names
