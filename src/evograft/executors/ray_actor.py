"""A worker as a Ray actor. Ray only places it, carries its messages and tells when it is gone."""

from __future__ import annotations

import threading
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import Any

import ray

from evograft.core.errors import WorkerLost
from evograft.core.text import one_line
from evograft.executors.channel import ChannelMessage
from evograft.executors.worker import RemoteWorker

POLL_SECONDS = 10.0
# Ray retries nothing: it would pay for a call twice, and the driver would not know.
_OPTIONS = {"max_restarts": 0, "max_task_retries": 0, "max_concurrency": 2}
_OPTIONS |= {"enable_task_events": False}


@ray.remote
class EvograftWorker:
    def __init__(self) -> None:
        self._line = RemoteWorker().line

    def post(self, messages: list[ChannelMessage]) -> None:
        self._line.deliver(messages)

    def fetch(self) -> list[ChannelMessage]:
        return self._line.outgoing(POLL_SECONDS)


class RayActorTransport:
    def __init__(self, **resources: Any) -> None:
        actors: Any = EvograftWorker
        self._actor = actors.options(scheduling_strategy="SPREAD", **_OPTIONS, **resources).remote()
        self._lock, self._killed = threading.Lock(), Future[None]()

    def post(self, messages: list[ChannelMessage]) -> None:
        self._call("post", messages)

    def fetch(self) -> list[ChannelMessage]:
        return self._call("fetch")  # type: ignore[no-any-return]

    def kill(self) -> None:
        with self._lock, suppress(ray.exceptions.RayError):
            if not self._killed.done():
                self._killed.set_result(None)
                ray.kill(self._actor)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            with self._lock:  # after a shutdown, a call would have Ray start a cluster by itself
                if self._killed.done():
                    raise WorkerLost("It was dismissed.")
                answer = getattr(self._actor, method).remote(*arguments).future()
            wait([answer, self._killed], return_when=FIRST_COMPLETED)  # a shutdown ends no call
            if not answer.done():
                raise WorkerLost("It was dismissed.")
            return answer.result()
        except ray.exceptions.RayError as error:
            raise WorkerLost(one_line(str(error), 600)) from None
