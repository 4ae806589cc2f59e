"""The errors that evograft raises, and helpers that word the common ones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from evograft.core.text import format_count, format_list

if TYPE_CHECKING:
    from evograft.core.chat import ReplyUsage

UNBOUNDED = 1e15  # the `high` of `check_number` for a number with no upper limit


class EvograftError(Exception):
    """The base class of evograft's errors. The message names the cause and the fix."""


class InputError(EvograftError, ValueError):
    """An argument, file or set-up is invalid. It is raised before anything is spent on it."""


class InitialProgramError(InputError):
    """The evaluation of the initial program shows that the run is set up wrongly."""


class RunStopped(EvograftError):
    """An error ended a run early. Paid work is saved, and the run can be resumed."""


class ProviderError(EvograftError):
    """A model request failed.

    Args:
        message: The cause and the fix.
        kind: `transient` if a retry may succeed. `request` if only this request is at fault, as
            with a prompt past the context window. `fatal` if no request can succeed, as with a
            bad key or an empty account.
        maybe_billed: No response arrived, so the server may have done the work.
        rate_limited: The server refused the request because of a rate limit.
        retry_after: The seconds that the server asked the client to wait.
        usage: What the failed attempt is known to have used. A run charges that.
    """

    is_final = False  # the request is not retried, even if the failure is transient

    def __init__(
        self,
        message: str,
        kind: Literal["transient", "request", "fatal"] = "transient",
        *,
        maybe_billed: bool = False,
        rate_limited: bool = False,
        retry_after: float | None = None,
        usage: ReplyUsage | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.maybe_billed = maybe_billed
        self.rate_limited = rate_limited
        self.retry_after = retry_after
        self.usage = usage


class WorkerLost(EvograftError):
    """The process or machine that ran a call died, through no fault of the call."""


class CutOff(EvograftError):
    """A reply reached its token limit."""


class Crashed(EvograftError):
    """Sandboxed code raised an error or exceeded a limit. The class name is saved in errors."""


class Rejected(EvograftError):
    """A proposal cannot be tried, as in `raise Rejected("too_long", "it has 900 words")`.

    `Result.outcomes()` counts the proposal under `reason`, and `detail` says what was wrong.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason = reason
        self.detail = detail


def check_number(name: str, value: Any, low: float, high: float, whole: bool = False) -> None:
    """Raise `InputError` unless `value` is a number from `low` to `high`, and whole if asked."""
    types = int if whole else int | float
    if isinstance(value, bool) or not isinstance(value, types) or not low <= value <= high:
        span = "above 0" if high == UNBOUNDED and low else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be a {'whole ' * whole}number {span}, not {value!r}.")


def missing_extra(what: str, extra: str) -> InputError:
    """Return the error that tells the user to install an optional dependency."""
    return InputError(
        f"{what} needs the `{extra}` extra. "
        f'In your clone of evograft, run: pip install ".[{extra}]"'
    )


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a misspelt name, which lists the known ones and suggests the closest."""
    from difflib import get_close_matches

    names = list(known)
    close = get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    listed = ", ".join(map(repr, names[:40])) + (", ..." if len(names) > 40 else "")
    return InputError(f"There is no {kind} {name!r}.{hint} Choose from: {listed}.")


def refuse_faults(faults: Sequence[tuple[str, str]], noun: str = "row") -> None:
    """Raise `InputError` for the first faulty row, and name the others, so that one edit fixes all.

    Each fault is a row's name and the rest of the sentence that says what is wrong with it.
    """
    if faults:
        first, *others = faults
        count = format_count(len(others), f"other {noun}")
        rest = f"\n{count} cannot be used either: {format_list(name for name, _ in others)}."
        raise InputError("".join(first) + rest * bool(others))
