"""What a result says of the goals beyond the mean: must-pass cases, and a saving."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from evograft.core.stats import Verdict
from evograft.core.text import format_count, one_line

MUST_PASS_CASES = "must-pass cases"  # a key of the run's identity
UNCHECKED = (
    "The budget ended before the search's best version was checked on the must-pass cases, so that "
    "is not the result. Raise the budget and resume"
)


@dataclass(frozen=True)
class MustPassReport:
    """How the result did on the `cases` that must pass. They are numbered from 1, as in their file.

    The result breaks none. `failing` are those without full reward with it, which the start failed
    too, and `fixed` those that only the start failed. `noisy` ones scored differently from one run
    of a version to the next. `withheld` counts the edits or versions that were left out for
    breaking one. With `unchecked`, the budget ended before the search's best version was checked,
    so that is not the result.
    """

    cases: int
    failing: tuple[int, ...] = ()
    fixed: tuple[int, ...] = ()
    noisy: tuple[int, ...] = ()
    withheld: int = 0
    unchecked: bool = False

    def describe(self) -> Iterator[str]:
        """Yield sentences with no full stop. The first is the outcome."""
        yield f"none of {format_count(self.cases, 'case')} is broken"
        if self.failing:
            yield f"Failing, as with the start: {_name_cases(self.failing)}"
        if self.fixed:
            yield f"Fixed: {_name_cases(self.fixed)}"
        if self.withheld:
            yield f"Left out for breaking one: {format_count(self.withheld, 'change')}"
        if self.noisy:
            yield f"Varying between runs, so judged by the majority: {_name_cases(self.noisy)}"


def _name_cases(numbers: Sequence[int]) -> str:
    return one_line(f"case{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}", 200)


@dataclass(frozen=True)
class Saving:
    """The size or the cost of the start and the result, in a run with `minimize`.

    Dollars and tokens are means for one sealed task, and `interval` is the 95% interval of
    `baseline - final`. A length is exact, and has none. A loss under `margin` counts as no worse.
    """

    unit: Literal["characters", "tokens", "dollars"]
    baseline: float
    final: float
    margin: float
    interval: tuple[float, float] | None = None

    @property
    def is_shown(self) -> bool:
        """Whether the result saves anything, beyond chance."""
        return self.interval[0] > 0 if self.interval else self.final < self.baseline

    def decide(self, verdict: Verdict, lowest_gain: float) -> Verdict:
        """Test non-inferiority, given the usual verdict and the low end of its interval."""
        if verdict in ("unchanged", "improved") or lowest_gain <= -self.margin:
            return verdict
        return "no_worse" if self.is_shown else "unclear"

    def explain_doubt(self, lowest_gain: float) -> str:
        if lowest_gain > -self.margin:
            return "It is no worse, but the saving may be chance"
        loss = f"{-lowest_gain:.3f}"
        return f"The sealed tasks do not rule out a loss of {loss}, which is over the margin"

    def describe(self) -> str:
        old, new = self.baseline, self.final
        if self.unit == "dollars":
            amounts = f"${1000 * old:,.4f} -> ${1000 * new:,.4f} per 1,000 tasks"
        else:
            amounts = f"{old:,.0f} -> {new:,.0f} {self.unit}"
            amounts += " per task" * (self.unit == "tokens")
        if not self.baseline:
            return amounts
        saved = f"{1 - self.final / self.baseline:.0%}, {amounts}"
        if self.interval:
            low, high = (each / self.baseline for each in self.interval)
            saved += f" (95% interval {low:.0%} to {high:.0%})"
        return saved
