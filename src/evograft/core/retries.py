"""Decides which failures are retried, and how long to wait."""

from __future__ import annotations

import math
import random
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
