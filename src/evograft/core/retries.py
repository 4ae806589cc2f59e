"""Decides which failures are retried, and how long to wait before the next attempt."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from evograft.core.errors import InputError, ProviderError

TRANSIENT_STATUSES = frozenset({408, 429, *range(500, 600)} - {501})  # 501 is "not implemented"
FATAL_STATUSES = frozenset({401, 402, 403})
GATEWAY_TIMEOUTS = frozenset({504, 524})  # the server behind the gateway may have done the work
STATUS_ATTRIBUTES = "status_code", "status", "code"  # where HTTP clients keep an error's status
# Class names, so that no HTTP client has to be imported to recognise its errors.
_CONNECTION_ERRORS = {
    "ConnectionError",
    "TimeoutError",
    "APIConnectionError",
    "TransportError",
    "URLError",
}
MAX_LIMITED_ATTEMPTS = 3
# The word "quota" alone is not enough: Gemini uses it for limits that pass within a minute.
DAILY_QUOTA = re.compile(r"per[ _-]?day|\bdaily\b", re.I)
FLAGGED_INPUT = re.compile(r"flagged|moderation|guardrail|prompt injection", re.I)
BLAMES_TOOLS = re.compile(r"tool|function", re.I)
BLAMES_INPUT = re.compile(
    r"context|token|too (long|large|big|many)|length|exceed|policy|filter|flagged|moderation"
    r"|safety|inappropriate|risk|image",
    re.I,
)
_jitter = random.SystemRandom()  # leaves the user's seeded generator alone


class LimitedRetryError(ProviderError):
    """A transient failure that gets few attempts, such as a timeout, since each may be billed."""


@dataclass(frozen=True)
class Retries:
    """How often a transient failure is retried, with exponential backoff and jitter.

    Args:
        attempts: The most attempts at one request, the first included. A request is also given
            up after three attempts that timed out or broke off, since each may have been billed.
        first_wait: Seconds before the second attempt. Each later wait is twice as long.
        longest_wait: The limit on a wait after a rate limit, or on one that the server asks for.
            Other waits stop growing at a tenth of it, so that a dead server is soon reported.

    Example:
        model = openai_compatible("gpt-6.1-terra", retries=Retries(attempts=3))
    """

    attempts: int = 10
    first_wait: float = 0.5
    longest_wait: float = 60.0

    def __post_init__(self) -> None:
        if not (self.attempts >= 1 and self.first_wait >= 0 and self.longest_wait >= 0):
            raise InputError(f"{self} needs at least one attempt, and waits of 0 or more.")

    def allows(self, errors: Sequence[ProviderError]) -> bool:
        """Return whether to try again, given the errors of all attempts so far."""
        limited = sum(isinstance(each, LimitedRetryError) for each in errors)
        has_attempts = len(errors) < self.attempts and limited < MAX_LIMITED_ATTEMPTS
        return has_attempts and errors[-1].kind == "transient"

    def wait_after(self, failures: int, error: ProviderError | None = None) -> float:
        """Return the seconds to wait after so many failures, of which `error` was the last."""
        if error and error.retry_after is not None:
            return min(error.retry_after * _jitter.uniform(1, 1.25), self.longest_wait)
        ceiling = self.longest_wait if error and error.rate_limited else self.longest_wait / 10
        doubled = math.ldexp(self.first_wait, min(failures - 1, 32))
        return min(doubled, ceiling) * _jitter.uniform(0.5, 1)


def classify_failure(error: BaseException) -> Literal["transient", "request", "fatal"]:
    """Return the `ProviderError.kind` of an error, which may come from any SDK or HTTP client."""
    if isinstance(error, ProviderError):
        return error.kind
    status = read_status(error)
    if status == 403 and FLAGGED_INPUT.search(str(error)):
        return "request"
    if status == 429 and DAILY_QUOTA.search(str(error)):
        return "fatal"
    if status in FATAL_STATUSES or getattr(error, "code", None) == "insufficient_quota":
        return "fatal"
    if status is None:
        is_transient = bool(list_class_names(error) & _CONNECTION_ERRORS)
    else:
        is_transient = status in TRANSIENT_STATUSES
    return "transient" if is_transient else "request"


def list_class_names(error: BaseException) -> set[str]:
    """Return the names of an error's class and of its base classes."""
    return {kind.__name__ for kind in type(error).__mro__}


def refuses_tools(error: ProviderError) -> bool:
    """Return whether a request was refused for its tools, and not for its size or its content."""
    cause = str(error).partition(" answered ")[2] or str(error)  # a model's name may hold any word
    blames_tools = BLAMES_TOOLS.search(cause) and not BLAMES_INPUT.search(cause)
    return error.kind == "request" and bool(blames_tools)


def read_status(error: BaseException) -> int | None:
    """Return the HTTP error status that an error, or its `response`, holds."""
    owners = error, getattr(error, "response", None)
    found = (getattr(owner, name, None) for owner in owners for name in STATUS_ATTRIBUTES)
    return next((each for each in found if isinstance(each, int) and 400 <= each < 600), None)


def read_retry_after(headers: Any) -> float | None:
    """Return the seconds that a response's headers ask to wait, or None if they do not."""
    from email.utils import parsedate_to_datetime  # slow to import, and only a failure needs it

    value = headers.get("retry-after", "")
    readers: tuple[Callable[[], float], ...] = (
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(value),
        lambda: parsedate_to_datetime(value).timestamp() - datetime.now(UTC).timestamp(),
    )
    for read in readers:
        with suppress(ValueError):
            if 0 <= (seconds := read()) < math.inf:
                return seconds
    return None
