"""The one thread that runs a network for every caller, and trains it."""

from __future__ import annotations

import atexit
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from evograft.core.errors import ProviderError
from evograft.models.local.decoding import Decoder, Job

T = TypeVar("T")


class _Errand(NamedTuple):
    work: Callable[[], Any]
    future: Future[Any]


class Worker:
    def __init__(self, network: Any, decoder: Decoder) -> None:
        import torch

        self._decoder = decoder
        self._arrivals: queue.SimpleQueue[Job | _Errand | None] = queue.SimpleQueue()
        self._closing = False
        self._errand: _Errand | None = None
        for module in network.modules():
            if isinstance(module, torch.nn.ModuleList):
                for block in module:
                    # Unlike a method, a lambda is not duplicated by a copy of the network.
                    block.register_forward_pre_hook(lambda *_: self._stop_if_unwanted())
        self._thread = threading.Thread(target=self._serve, name="evograft-local", daemon=True)
        self._thread.start()
        atexit.register(self._close)

    def generate(self, job: Job) -> list[int]:
        given = len(job.tokens)
        self._arrivals.put(job)
        job.done.wait()
        if job.error:
            raise ProviderError(f"The local model failed: {job.error}", "request")
        return job.tokens[given:]

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Does `work` when no request is waiting. To cancel the future stops it at any time."""
        self._arrivals.put(errand := _Errand(work, Future()))
        return errand.future

    def _serve(self) -> None:
        jobs: list[Job] = []
        errands: deque[_Errand] = deque()
        while not self._closing:
            while not (jobs or errands) or not self._arrivals.empty():
                if (arrival := self._arrivals.get()) is None:
                    return
                if isinstance(arrival, Job):
                    jobs.append(arrival)
                else:
                    errands.append(arrival)
            if jobs:
                jobs = self._step(jobs)
            else:
                self._run(errands.popleft())

    def _step(self, jobs: list[Job]) -> list[Job]:
        import torch

        try:
            with torch.inference_mode():
                self._decoder.step(jobs)
        except Exception as error:  # out of memory, say: callers must not wait for ever
            self._decoder.reset()
            for job in (job for job in jobs if not job.done.is_set()):
                job.error = f"{type(error).__name__}: {error}"
                job.done.set()
        return [job for job in jobs if not job.done.is_set()]

    def _run(self, errand: _Errand) -> None:
        self._errand, value, fault = errand, None, None
        try:
            self._stop_if_unwanted()
            value = errand.work()
        except Exception as error:
            fault = error
        self._errand = None
        if not errand.future.set_running_or_notify_cancel():
            return
        if fault:
            errand.future.set_exception(fault)
        else:
            errand.future.set_result(value)

    def _stop_if_unwanted(self) -> None:
        if self._closing:
            raise SystemExit  # ends this thread alone, in silence
        if self._errand and self._errand.future.cancelled():
            raise InterruptedError

    def _close(self) -> None:
        """A daemon thread that is inside torch when Python shuts down aborts the process."""
        self._closing = True
        self._arrivals.put(None)
        self._thread.join()
