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

from evograft.core.chat import ReplyUsage
from evograft.core.errors import EvograftError, InputError, WorkerLost
from evograft.core.paths import FileDependency
from evograft.core.retries import STATUS_ATTRIBUTES
from evograft.core.secrets import redact
from evograft.core.text import one_line
from evograft.core.threads import run_in_thread

MAX_PAYLOAD_BYTES = 2_000_000_000
MAX_CAUSES = 8  # a chain of causes may be a cycle
_PLAIN_TYPES = str, int, float, bool, type(None), ReplyUsage

ChannelMessage = tuple[str, int, bytes]
"""A method's name, `_RESULT` or `_ERROR`; the id of the call; and a pickle."""
_RESULT, _ERROR = "result", "error"


class Channel:
    """One end of a two-way remote procedure call between the driver and a worker.

    `call` runs a method of the other end's `service`, on a thread of its own. A transport passes
    the messages from one end's `take_outgoing` to the other's `deliver`. They go in batches,
    because a round trip costs far more than a message does.
    """

    def __init__(self, service: object) -> None:
        self._service = service
        self._ids = count()
        self._waiting: dict[int, Future[Any]] = {}
        self._outbox: list[ChannelMessage] = []
        self._changed = threading.Condition()
        self.close_reason: str | None = None

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        message = method, next(self._ids), pickle.dumps(arguments)
        with self._changed:
            if self.close_reason is None:
                self._waiting[message[1]] = future
                self._post(message)
            else:
                future.set_exception(WorkerLost(self.close_reason))
        return future

    def take_outgoing(self, timeout: float | None = None) -> list[ChannelMessage]:
        with self._changed:
            self._changed.wait_for(lambda: self._outbox or self.close_reason, timeout)
            messages, self._outbox = self._outbox, []
        return messages

    def deliver(self, messages: Iterable[ChannelMessage]) -> None:
        for kind, call_id, data in messages:
            if kind not in (_RESULT, _ERROR):
                run_in_thread(partial(self._serve, kind, call_id, data))
            elif future := self._waiting.pop(call_id, None):
                try:
                    value = pickle.loads(data)
                    if kind == _ERROR:
                        raise value.to_error()
                except BaseException as error:
                    future.set_exception(error)
                else:
                    future.set_result(value)

    def close(self, reason: str) -> None:
        """Make every call, pending or later, raise `WorkerLost`."""
        with self._changed:
            self.close_reason = self.close_reason or reason
            self._changed.notify_all()
        for call_id in [*self._waiting]:
            if future := self._waiting.pop(call_id, None):
                future.set_exception(WorkerLost(reason))

    def _serve(self, method: str, call_id: int, data: bytes) -> None:
        try:
            kind, data = _RESULT, pickle.dumps(getattr(self._service, method)(*pickle.loads(data)))
        except BaseException as error:
            kind, data = _ERROR, pickle.dumps(SerializedError.from_error(error))
        self._post((kind, call_id, data))

    def _post(self, message: ChannelMessage) -> None:
        with self._changed:
            self._outbox.append(message)
            self._changed.notify()


class SerializedError(NamedTuple):
    """An exception as plain data, since many cannot be pickled and the rest lose their causes.

    `classes` holds the module and the name of each class in its MRO.
    """

    classes: list[tuple[str, str]]
    text: str
    attributes: dict[str, Any]
    response: dict[str, Any]
    members: list[SerializedError]
    cause: SerializedError | None
    trace: str

    @classmethod
    def from_error(cls, error: BaseException, depth: int = MAX_CAUSES) -> SerializedError:
        members = error.exceptions if isinstance(error, BaseExceptionGroup) and depth else ()
        cause = error.__cause__ if depth else None
        return cls(
            [(kind.__module__, kind.__name__) for kind in type(error).__mro__],
            redact(str(error)),
            _read_plain_attributes(error, *vars(error), *STATUS_ATTRIBUTES),
            _read_plain_attributes(getattr(error, "response", None), *STATUS_ATTRIBUTES),
            [cls.from_error(each, depth - 1) for each in members],
            None if cause is None else cls.from_error(cause, depth - 1),
            redact("".join(traceback.format_tb(error.__traceback__))),
        )

    def to_error(self) -> BaseException:
        """Rebuild the exception on its nearest base class that is Python's or evograft's.

        The classes below that one are imitated by name, since errors are classified by their names.
        """
        kind = base = next(filter(None, (self._find_class(*each) for each in self.classes)))
        inherited = {(each.__module__, each.__name__) for each in base.__mro__}
        named = [each for each in self.classes if each not in inherited]
        if not (is_ours := issubclass(base, EvograftError)):
            # A subclass has to set the text, which KeyError would quote again.
            named = named or self.classes[:1]
        for module, name in reversed(named):
            kind = type(name, (kind,), {"__module__": module, "__str__": lambda _: self.text})
        members = [[each.to_error() for each in self.members]] if self.members else []
        error = kind.__new__(kind, self.text, *members)
        error.args, error.__cause__ = (self.text,), self.cause and self.cause.to_error()
        vars(error).update(self.attributes, response=SimpleNamespace(**self.response))
        if self.trace and not is_ours:
            error.add_note(f"On the worker:\n{self.trace.rstrip()}")
        return error

    def _find_class(self, module: str, name: str) -> type[BaseException] | None:
        if module.partition(".")[0] not in ("builtins", "evograft"):
            return None
        kind = getattr(import_module(module), name, None)
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            return None
        return kind if self.members or not issubclass(kind, BaseExceptionGroup) else None


def _read_plain_attributes(owner: object, *names: str) -> dict[str, Any]:
    found = {}
    for name in names:
        with suppress(Exception):  # it may be missing, or a property that fails
            if type(value := getattr(owner, name)) in _PLAIN_TYPES:
                found[name] = redact(value) if isinstance(value, str) else value
    return found


class PickledPayload(NamedTuple):
    """A pickle, and the files that the objects in it depend on."""

    data: bytes
    files: tuple[FileDependency, ...]


class PayloadSerializer:
    """Pickles values for another machine.

    Both ends hold the `shared` objects, so a pickle refers to those by index and does not copy them
    again.
    """

    def __init__(self, shared: Sequence[Any] = ()) -> None:
        self.shared = shared
        self._indices = {id(each): index for index, each in enumerate(shared)}

    @classmethod
    def for_functions(cls, functions: Mapping[str, Any]) -> PayloadSerializer:
        """Share the functions and their parts, since a call may refer to a part, like a model."""
        seen: dict[int, Any] = {}
        for name, each in functions.items():
            seen |= _pickle(each, {}, f"`{name}`").seen
        return cls([*seen.values()])

    def pack(self, value: Any, what: str) -> PickledPayload:
        pickler = _pickle(value, self._indices, what)
        owners = (
            each for each in pickler.seen.values() if hasattr(type(each), "file_dependencies")
        )
        files = dict.fromkeys(file for each in owners for file in each.file_dependencies())
        return PickledPayload(pickler.stream.getvalue(), tuple(files))

    def unpack(self, data: bytes, locate: Callable[[str], Path] = Path) -> Any:
        """Load a pickle. `locate` maps a path on the other machine to one on this machine."""
        resolvers = {
            _shared_object.__name__: self.shared.__getitem__,
            _remote_path.__name__: locate,
        }
        return _ReferenceUnpickler(data, resolvers).load()


def _shared_object(index: int) -> NoReturn:
    """Mark a reference to a shared object in a pickle. `unpack` replaces this function."""
    raise pickle.UnpicklingError(index)


def _remote_path(text: str) -> NoReturn:
    """Mark an absolute path in a pickle. `unpack` replaces this function."""
    raise pickle.UnpicklingError(text)


class _ReferencePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes shared objects and absolute paths as references, and lists the objects it saw."""

    def __init__(self, indices: Mapping[int, int]) -> None:
        self.stream, self._indices = BytesIO(), indices
        self.seen: dict[int, Any] = {}
        super().__init__(self.stream)

    def reducer_override(self, value: Any) -> Any:
        if (index := self._indices.get(id(value))) is not None:
            return _shared_object, (index,)
        if isinstance(value, Path) and value.is_absolute():
            return _remote_path, (str(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, type | FunctionType):
            if reduced is not NotImplemented:  # pickled by value, not by name
                self.seen[id(value)] = value
        elif type(value).__module__ != "builtins":
            self.seen[id(value)] = value
        return reduced


class _ReferenceUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, resolvers: Mapping[str, Any]) -> None:
        super().__init__(BytesIO(data))
        self._resolvers = resolvers

    def find_class(self, module: str, name: str) -> Any:
        return self._resolvers[name] if module == __name__ else super().find_class(module, name)


def _pickle(value: Any, indices: Mapping[int, int], what: str) -> _ReferencePickler:
    try:
        (pickler := _ReferencePickler(indices)).dump(value)
    except Exception as error:  # an object may raise anything
        raise InputError(
            f"{what} cannot be copied to another machine: {one_line(str(error), 200)}. It holds "
            "something such as a client, a lock or an open file. Make that inside the function, "
            "or at the top of a module that you import. Models of evograft are copied as they are."
        ) from None
    if pickler.stream.tell() > MAX_PAYLOAD_BYTES:
        raise InputError(
            f"{what} holds more than the limit of {MAX_PAYLOAD_BYTES:,} bytes. Have it read "
            "its data from a file that every node has."
        )
    return pickler
