"""The one thread that runs a network for every caller."""

from __future__ import annotations

import atexit
import queue
import threading
from typing import Any

from evograft.core.errors import ProviderError
from evograft.models.local.decoding import Decoder, Job


class Worker:
    def __init__(self, network: Any, decoder: Decoder) -> None:
        import torch

        self._decoder = decoder
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._closing = False
        for module in network.modules():
            if isinstance(module, torch.nn.ModuleList):
                for block in module:
                    block.register_forward_pre_hook(self._stop_if_closing)
        self._thread = threading.Thread(target=self._serve, name="evograft-local", daemon=True)
        self._thread.start()
        atexit.register(self._close)

    def generate(self, prompt: list[int], limit: int, temperature: float) -> list[int]:
        job = Job(list(prompt), len(prompt) + limit, temperature)
        self._arrivals.put(job)
        job.done.wait()
        if job.error:
            raise ProviderError(f"The local model failed: {job.error}", "request")
        return job.tokens[len(prompt) :]

    def _serve(self) -> None:
        import torch

        jobs: list[Job] = []
        while not self._closing:
            while not jobs or not self._arrivals.empty():
                if (arrival := self._arrivals.get()) is None:
                    return
                jobs.append(arrival)
            try:
                with torch.inference_mode():
                    self._decoder.step(jobs)
            except Exception as error:  # out of memory, say: callers must not wait for ever
                self._decoder.reset()
                for job in jobs:
                    job.error = f"{type(error).__name__}: {error}"
                    job.done.set()
            jobs = [job for job in jobs if not job.done.is_set()]

    def _stop_if_closing(self, *_: object) -> None:
        if self._closing:
            raise SystemExit  # ends this thread alone, in silence

    def _close(self) -> None:
        """A daemon thread that is inside torch when Python shuts down aborts the process."""
        self._closing = True
        self._arrivals.put(None)
        self._thread.join()
