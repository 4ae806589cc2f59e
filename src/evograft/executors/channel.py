"""Sends calls, results and errors between the driver and a worker."""

from __future__ import annotations

import pickle
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from importlib import import_module
from io import BytesIO
from itertools import count
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from evograft.core.errors import EvograftError, InputError, WorkerLost
from evograft.core.paths import FileDependency
from evograft.core.secrets import redact
from evograft.core.text import one_line
from evograft.core.threads import run_in_thread

DEEPEST = 8  # causes, of which a chain may be a circle
_STATUS = "status_code", "status", "code"  # by which an HTTP client's errors are judged
_PLAIN = str, int, float, bool, type(None)

ChannelMessage = tuple[str, int, bytes]
"""The name of a method or else `_ANSWER` or `_FAULT`, the question's number, and a pickle."""
_ANSWER, _FAULT = "answer", "fault"

MAX_BYTES = 2_000_000_000


class SerializedError(NamedTuple):
    """`lineage` has the module and the name of each class that it is, its own first."""

    lineage: list[tuple[str, str]]
    text: str
    attributes: dict[str, Any]
    response: dict[str, Any]
    members: list[SerializedError]
    cause: SerializedError | None
    trace: str

    @classmethod
    def of(cls, error: BaseException, depth: int = DEEPEST) -> SerializedError:
        members = error.exceptions if isinstance(error, BaseExceptionGroup) and depth else ()
        cause = error.__cause__ if depth else None
        return cls(
            [(kind.__module__, kind.__name__) for kind in type(error).__mro__],
            redact(str(error)),
            _plain(error, *vars(error), *_STATUS),
            _plain(getattr(error, "response", None), *_STATUS),
            [cls.of(each, depth - 1) for each in members],
            None if cause is None else cls.of(cause, depth - 1),
            redact("".join(traceback.format_tb(error.__traceback__))),
        )

    def as_error(self) -> BaseException:
        """It is of its nearest class that is Python's or ours, and has the names of the others."""
        kind = base = next(filter(None, (self._known(*each) for each in self.lineage)))
        inherited = {(each.__module__, each.__name__) for each in base.__mro__}
        named = [each for each in self.lineage if each not in inherited]
        if not (is_ours := issubclass(base, EvograftError)):
            named = named or self.lineage[:1]  # for its text: a KeyError would quote it again
        for module, name in reversed(named):
            kind = type(name, (kind,), {"__module__": module, "__str__": lambda _: self.text})
        members = [[each.as_error() for each in self.members]] if self.members else []
        error = kind.__new__(kind, self.text, *members)
        error.args, error.__cause__ = (self.text,), self.cause and self.cause.as_error()
        vars(error).update(self.attributes, response=SimpleNamespace(**self.response))
        if self.trace and not is_ours:
            error.add_note(f"On the worker:\n{self.trace.rstrip()}")
        return error

    def _known(self, module: str, name: str) -> type[BaseException] | None:
        if module.partition(".")[0] not in ("builtins", "evograft"):
            return None
        kind = getattr(import_module(module), name, None)
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            return None
        return kind if self.members or not issubclass(kind, BaseExceptionGroup) else None


def _plain(owner: object, *names: str) -> dict[str, Any]:
    found = {}
    for name in names:
        with suppress(Exception):  # it may be missing, or a property that fails
            if type(value := getattr(owner, name)) in _PLAIN:
                found[name] = redact(value) if isinstance(value, str) else value
    return found


class Channel:
    """A question calls a method of the other end's `server`, on a thread of its own.

    Something else moves the messages: it passes what one end has `outgoing` to the other's
    `deliver`. They go in batches, because a trip costs far more than a message does.
    """

    def __init__(self, server: object) -> None:
        self._server = server
        self._numbers = count()
        self._waiting: dict[int, Future[Any]] = {}
        self._outbox: list[ChannelMessage] = []
        self._changed = threading.Condition()
        self.why_cut: str | None = None

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()
        message = method, next(self._numbers), pickle.dumps(arguments)
        with self._changed:
            if self.why_cut is None:
                self._waiting[message[1]] = answer
                self._post(message)
            else:
                answer.set_exception(WorkerLost(self.why_cut))
        return answer

    def outgoing(self, patience: float | None = None) -> list[ChannelMessage]:
        with self._changed:
            self._changed.wait_for(lambda: self._outbox or self.why_cut, patience)
            messages, self._outbox = self._outbox, []
        return messages

    def deliver(self, messages: Iterable[ChannelMessage]) -> None:
        for kind, number, data in messages:
            if kind not in (_ANSWER, _FAULT):
                run_in_thread(partial(self._serve, kind, number, data))
            elif answer := self._waiting.pop(number, None):
                try:
                    value = pickle.loads(data)
                    if kind == _FAULT:
                        raise value.as_error()
                except BaseException as error:
                    answer.set_exception(error)
                else:
                    answer.set_result(value)

    def cut(self, why: str) -> None:
        """Every question, open or still to come, ends in `WorkerLost`."""
        with self._changed:
            self.why_cut = self.why_cut or why
            self._changed.notify_all()
        for number in [*self._waiting]:
            if answer := self._waiting.pop(number, None):
                answer.set_exception(WorkerLost(why))

    def _serve(self, method: str, number: int, data: bytes) -> None:
        try:
            kind, data = _ANSWER, pickle.dumps(getattr(self._server, method)(*pickle.loads(data)))
        except BaseException as error:
            kind, data = _FAULT, pickle.dumps(SerializedError.of(error))
        self._post((kind, number, data))

    def _post(self, message: ChannelMessage) -> None:
        with self._changed:
            self._outbox.append(message)
            self._changed.notify()


class PickledPayload(NamedTuple):
    data: bytes
    luggage: tuple[FileDependency, ...]


class PayloadSerializer:
    """`standing` are objects that both ends hold, and refer to by their place in it."""

    def __init__(self, standing: Sequence[Any] = ()) -> None:
        self.standing = standing
        self._places = {id(each): place for place, each in enumerate(standing)}

    @classmethod
    def holding(cls, cargo: Mapping[str, Any]) -> PayloadSerializer:
        """With all that the cargo is made of, since a call may refer to a part, such as a model."""
        met: dict[int, Any] = {}
        for name, each in cargo.items():
            met |= _pickled(each, {}, f"`{name}`").met
        return cls([*met.values()])

    def pack(self, value: Any, what: str) -> PickledPayload:
        pickler = _pickled(value, self._places, what)
        owners = (each for each in pickler.met.values() if hasattr(type(each), "file_dependencies"))
        luggage = dict.fromkeys(piece for each in owners for piece in each.file_dependencies())
        return PickledPayload(pickler.stream.getvalue(), tuple(luggage))

    def unpack(self, data: bytes, locate: Callable[[str], Path] = Path) -> Any:
        """`locate` says where a path of the other machine leads on this one."""
        meanings = {_standing.__name__: self.standing.__getitem__, _path.__name__: locate}
        return _ReferenceUnpickler(data, meanings).load()


def _standing(place: int) -> NoReturn:
    """Only a name in a pickle, as `_path` is. `unpack` gives each its meaning."""
    raise pickle.UnpicklingError(place)


def _path(text: str) -> NoReturn:
    raise pickle.UnpicklingError(text)


class _ReferencePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, places: Mapping[int, int]) -> None:
        self.stream, self._places = BytesIO(), places
        self.met: dict[int, Any] = {}
        super().__init__(self.stream)

    def reducer_override(self, value: Any) -> Any:
        if (place := self._places.get(id(value))) is not None:
            return _standing, (place,)
        if isinstance(value, Path) and value.is_absolute():
            return _path, (str(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, type | FunctionType):
            if reduced is not NotImplemented:  # it is copied, and not just named
                self.met[id(value)] = value
        elif type(value).__module__ != "builtins":
            self.met[id(value)] = value
        return reduced


class _ReferenceUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, meanings: Mapping[str, Any]) -> None:
        super().__init__(BytesIO(data))
        self._meanings = meanings

    def find_class(self, module: str, name: str) -> Any:
        return self._meanings[name] if module == __name__ else super().find_class(module, name)


def _pickled(value: Any, places: Mapping[int, int], what: str) -> _ReferencePickler:
    try:
        (pickler := _ReferencePickler(places)).dump(value)
    except Exception as error:  # an object may raise anything
        raise InputError(
            f"{what} cannot be copied to another machine: {one_line(str(error), 200)}. It holds "
            "something such as a client, a lock or an open file. Make that inside the function, "
            "or at the top of a module that you import. Models of evograft are copied as they are."
        ) from None
    if pickler.stream.tell() > MAX_BYTES:
        raise InputError(
            f"{what} holds more than the limit of {MAX_BYTES:,} bytes. Have it read its data from "
            "a file that every node has."
        )
    return pickler
