"""Whose fault a failed call is, and when failures are reason to stop."""

from __future__ import annotations

from collections import Counter

from evograft.core.errors import InputError, ProviderError, Rejected, RunStopped
from evograft.core.secrets import redact
from evograft.core.text import trimmed

NEVER_WORKED = 32  # calls: time enough for the first proposals to mend a start that always fails
OUTAGE = 8  # calls in a row that were lost, each after its own retries
ERROR_CHARS = 2_000
_CONNECTION_ERRORS = {"ConnectionError", "TimeoutError", "APIConnectionError", "TransportError"}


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
    return trimmed(redact(f"{type(error).__name__}: {error}"), ERROR_CHARS)


def blame(error: Exception) -> Exception:
    """Errors of a bare SDK or HTTP client are known by their class names and status codes."""
    if isinstance(error, InputError | RunStopped):
        return error
    said = describe(error)
    if isinstance(error, ProviderError):
        if error.kind == "fatal":
            return RunStopped(said)
        return Lost(said) if error.kind == "transient" else Failed(said)
    status = getattr(error, "status_code", None)
    if status in (401, 402, 403) or getattr(error, "code", None) == "insufficient_quota":
        return RunStopped(said)
    busy = isinstance(status, int) and (status in (408, 429) or status >= 500)
    if busy or _CONNECTION_ERRORS & {kind.__name__ for kind in type(error).__mro__}:
        return Lost(said, retry=True)
    return Failed(said)


class Health:
    """Stops a run that is only burning its budget."""

    def __init__(self) -> None:
        self._worked: set[str] = set()
        self._faults: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()

    def worked(self, name: str) -> None:
        self._worked.add(name)
        self._lost[name] = 0

    def faulted(self, name: str, fault: Failed | Lost) -> None:
        self._faults[name] += 1
        if isinstance(fault, Lost) and not (fault.hung and name in self._worked):
            self._lost[name] += 1
        if self._lost[name] >= OUTAGE:
            raise RunStopped(
                f"{OUTAGE} calls of `{name}` in a row got no answer. The last: {fault}"
            )
        if name not in self._worked and self._faults[name] >= NEVER_WORKED:
            raise RunStopped(f"All {NEVER_WORKED} calls of `{name}` have failed. The last: {fault}")
