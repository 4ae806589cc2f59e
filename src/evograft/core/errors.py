"""Every error that evograft raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

UNBOUNDED = 1e15  # the upper limit of a number that needs none


class EvograftError(Exception):
    """The base of our errors. The message names the cause and the fix."""


class InputError(EvograftError, ValueError):
    """A bad argument, file or set-up, found before it could cost anything."""


class InitialProgramError(InputError):
    """The first evaluation of a program shows that its run is not set up right."""


class RunStopped(EvograftError):
    """A fault ended a run early. What was paid for is saved, and the run can be resumed."""


class ProviderError(EvograftError):
    """A model request failed.

    A `transient` failure may pass on another attempt. A `request` failure is this request's own,
    such as a prompt past the context window. After a `fatal` one, such as a bad key or an empty
    account, no request can succeed.
    """

    def __init__(
        self,
        message: str,
        kind: Literal["transient", "request", "fatal"] = "transient",
        *,
        maybe_billed: bool = False,
        rate_limited: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.maybe_billed = maybe_billed  # no answer came, so the server may have done the work
        self.rate_limited = rate_limited
        self.retry_after = retry_after


class WorkerLost(EvograftError):
    """The process or the machine that ran a call is gone, through no fault of the call."""


class CutOff(EvograftError):
    """A reply ran into its token limit."""


class Crashed(EvograftError):
    """Sandboxed code raised an error or passed a limit."""


class Rejected(EvograftError):
    """A proposal that cannot be tried. `reason` is the name that `outcomes()` counts it under."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason = reason
        self.detail = detail


def check_number(name: str, value: Any, low: float, high: float, whole: bool = False) -> None:
    kinds = int if whole else int | float
    if isinstance(value, bool) or not isinstance(value, kinds) or not low <= value <= high:
        span = "above 0" if high == UNBOUNDED and low else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be a {'whole ' * whole}number {span}, not {value!r}.")


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(
        f"{what} needs the `{extra}` extra. "
        f'In your clone of evograft, run: pip install ".[{extra}]"'
    )


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a misspelt name: it lists the right ones and suggests the closest."""
    from difflib import get_close_matches

    names = list(known)
    close = get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    listed = ", ".join(map(repr, names[:40])) + (", ..." if len(names) > 40 else "")
    return InputError(f"There is no {kind} {name!r}.{hint} Choose from: {listed}.")
