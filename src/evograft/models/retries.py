"""When to try a request again, and how many to have in flight."""

from __future__ import annotations

import math
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from evograft.core.errors import InputError, ProviderError

_jitter = random.SystemRandom()  # leaves the user's seeded generator alone


@dataclass(frozen=True)
class Retries:
    """Waits are in seconds, and double from `first_wait`.

    They stop growing at a tenth of `longest_wait`, so that a dead server is soon reported. Only
    a rate limit, or a wait that the server asks for, goes up to `longest_wait` itself.
    """

    attempts: int = 10
    first_wait: float = 0.5
    longest_wait: float = 60.0

    def __post_init__(self) -> None:
        if not (self.attempts >= 1 and self.first_wait >= 0 and self.longest_wait >= 0):
            raise InputError(f"{self} needs at least one attempt, and waits of 0 or more.")

    def wait_after(self, failures: int, error: ProviderError) -> float:
        if error.retry_after is not None:
            return min(error.retry_after * _jitter.uniform(1, 1.25), self.longest_wait)
        ceiling = self.longest_wait if error.rate_limited else self.longest_wait / 10
        doubled = math.ldexp(self.first_wait, min(failures - 1, 32))
        return min(doubled, ceiling) * _jitter.uniform(0.5, 1)


class Throttle:
    """Caps the requests in flight, from the first rate limit onwards.

    A rate limit cuts the cap by a quarter, and each capful of successes raises it by one.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._cap = math.inf
        self._in_flight = 0
        self._cuts = 0

    def __reduce__(self) -> tuple[type[Throttle], tuple[()]]:
        return Throttle, ()

    @contextmanager
    def slot(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._in_flight + 1 <= self._cap)
            self._in_flight += 1
            cuts_at_start = self._cuts
        try:
            yield
        except ProviderError as error:
            with self._changed:
                # Requests sent before the last cut say nothing about the new cap.
                if error.rate_limited and cuts_at_start == self._cuts:
                    self._cap = max(1.0, 0.75 * min(self._cap, self._in_flight))
                    self._cuts += 1
            raise
        else:
            with self._changed:
                self._cap += 1 / self._cap
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()
