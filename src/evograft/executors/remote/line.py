"""A conversation between the driver and one worker, in which either may ask the other."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from itertools import count
from typing import Any

from evograft.core.errors import WorkerLost
from evograft.core.threads import in_thread
from evograft.executors.remote.faults import Fault

Message = tuple[str, int, bytes]
"""The name of a method or else `_ANSWER` or `_FAULT`, the question's number, and a pickle."""
_ANSWER, _FAULT = "answer", "fault"


class Line:
    """A question calls a method of the other end's `server`, on a thread of its own.

    Something else moves the messages: it passes what one end has `outgoing` to the other's
    `deliver`. They go in batches, because a trip costs far more than a message does.
    """

    def __init__(self, server: object) -> None:
        self._server = server
        self._numbers = count()
        self._waiting: dict[int, Future[Any]] = {}
        self._outbox: list[Message] = []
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

    def outgoing(self, patience: float | None = None) -> list[Message]:
        with self._changed:
            self._changed.wait_for(lambda: self._outbox or self.why_cut, patience)
            messages, self._outbox = self._outbox, []
        return messages

    def deliver(self, messages: Iterable[Message]) -> None:
        for kind, number, data in messages:
            if kind not in (_ANSWER, _FAULT):
                in_thread(partial(self._serve, kind, number, data))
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
            kind, data = _FAULT, pickle.dumps(Fault.of(error))
        self._post((kind, number, data))

    def _post(self, message: Message) -> None:
        with self._changed:
            self._outbox.append(message)
            self._changed.notify()
