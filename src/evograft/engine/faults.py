"""Whose fault a failed call is, and when failures are reason to stop."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from evograft.core.errors import InputError, ProviderError, Rejected, RunStopped
from evograft.core.secrets import redact_error
from evograft.core.text import trimmed

NEVER_WORKED = 32  # calls: time enough for the first proposals to mend a start that always fails
OUTAGE = 8  # calls in a row that were lost, each after its own retries
HANGS = 32  # likewise for those past `call_timeout`, since a few tasks may always hang
ERROR_CHARS = 2_000
_CONNECTION_ERRORS = {
    "ConnectionError",
    "TimeoutError",
    "APIConnectionError",
    "TransportError",
    "URLError",
}
_MOST_CAUSES = 100  # a chain of them may be a circle


class Failed(Rejected):
    """The candidate's fault: it scores worst."""

    def __init__(self, detail: str) -> None:
        super().__init__("failed", detail)


class Lost(Rejected):
    """The infrastructure's fault: it is left out."""

    def __init__(self, detail: str, *, retry: bool = False, hung: bool = False) -> None:
        super().__init__("lost", detail)
        self.retry, self.hung = retry, hung


def describe(error: BaseException) -> str:
    return trimmed(redact_error(f"{type(error).__name__}: {error}"), ERROR_CHARS)


def unless_secret(error: BaseException | None) -> BaseException | None:
    """An error that is safe to chain, since a traceback prints its causes unredacted."""
    text = "".join(traceback.format_exception(error)) if error else ""
    return error if redact_error(text) == text else None


def blame(error: Exception) -> Exception:
    """A fault of the infrastructure stays one when it is wrapped, or is one of a group."""
    if isinstance(error, InputError | RunStopped):
        return error
    verdicts = [_verdict(each) for each in islice(_with_causes(error), _MOST_CAUSES)]
    return min(verdicts, key=lambda verdict: (RunStopped, Lost, Failed).index(type(verdict)))


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if not isinstance(error, ProviderError):  # which knows better than its cause
        inner = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for each in filter(None, (*inner, error.__cause__)):
            yield from _with_causes(each)


def _verdict(error: BaseException) -> Exception:
    """Errors of a bare SDK or HTTP client are known by their status codes and class names."""
    said = describe(error)
    if isinstance(error, ProviderError):
        if error.kind == "fatal":
            return RunStopped(said)
        return Lost(said) if error.kind == "transient" else Failed(said)
    status = _http_status(error)
    if status in (401, 402, 403) or getattr(error, "code", None) == "insufficient_quota":
        return RunStopped(said)
    if status is None:
        passing = bool(_CONNECTION_ERRORS & {kind.__name__ for kind in type(error).__mro__})
    else:
        passing = status in (408, 429) or status >= 500
    return Lost(said, retry=True) if passing else Failed(said)


def _http_status(error: BaseException) -> int | None:
    owners = error, getattr(error, "response", None)
    found = (getattr(o, name, None) for o in owners for name in ("status_code", "status", "code"))
    return next((each for each in found if isinstance(each, int) and 400 <= each < 600), None)


class Health:
    """Stops a run that is only burning its budget."""

    def __init__(self, trial_calls: int) -> None:
        self._trial_calls = trial_calls
        self._worked: set[str] = set()
        self._faults: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()
        self._hung: Counter[str] = Counter()

    def worked(self, name: str) -> None:
        self._worked.add(name)
        self._lost[name] = self._hung[name] = 0

    def faulted(self, name: str, fault: Failed | Lost) -> None:
        self._faults[name] += 1
        if isinstance(fault, Lost):
            hung = fault.hung and name in self._worked
            streaks, most = (self._hung, HANGS) if hung else (self._lost, OUTAGE)
            streaks[name] += 1
            if streaks[name] >= most:
                raise RunStopped(
                    f"{most} calls of `{name}` in a row got no answer. The last: {fault}"
                )
        if name not in self._worked and (tried := self._faults[name]) >= self._trial_calls:
            raise RunStopped(f"All {tried} calls of `{name}` have failed. The last: {fault}")
