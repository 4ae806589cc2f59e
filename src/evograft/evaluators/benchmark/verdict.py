"""Estimates a gain from paired runs of a benchmark, and decides whether it is believed."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from statistics import fmean, geometric_mean, stdev
from typing import NamedTuple

from evograft.core.evaluation import Evaluation, SealedTestResult
from evograft.core.stats import GainEstimate, Verdict, t_quantile

SPEEDUP = "speedup"
TRIMMED = 0.2  # the share of pairs that is cut from each end, since a few runs are always disturbed
SAME_CODE = 0.01  # two copies of the same code can differ steadily by this share of their time
# Beyond this factor, a gain needs a held-out benchmark. It is lower if caches could not be seen.
PLAUSIBLE_TRACED, PLAUSIBLE_UNTRACED = 10.0, 3.0
VISIBLE_OUTSIDE = 1.5  # a printed time that gains by this factor has to show on our clock too
_TIMING = re.compile(
    r"time|sec|latency|duration|elapsed|speed|throughput|(?<![a-z])(?:[mnu]?s|ops|[fqr]ps)(?![a-z])",
    re.IGNORECASE,
)


class PairPlan(NamedTuple):
    """Pairs are run until the interval is within `precision` of the score, or a limit is met."""

    least: int
    most: int
    seconds: float
    precision: float


SEARCH_PLAN, FINAL_PLAN = PairPlan(3, 12, 15, 0.03), PairPlan(10, 100, 120, 0.02)


def is_timing(metric: str) -> bool:
    return _TIMING.search(metric) is not None


def trimmed_gain(differences: Sequence[float]) -> GainEstimate:
    """Return the trimmed mean of paired differences, with Tukey and McLaughlin's 95% interval."""
    ordered, cut = sorted(differences), int(TRIMMED * len(differences))
    kept = ordered[cut : len(ordered) - cut]
    winsorized = [*kept[:1] * cut, *kept, *kept[-1:] * cut]
    error = stdev(winsorized) * math.sqrt((len(ordered) - 1) / (len(kept) * (len(kept) - 1)))
    mean, margin = fmean(kept), t_quantile(len(kept) - 1) * error
    return GainEstimate(mean, mean - margin, mean + margin)


def estimate_speedup(pairs: Sequence[tuple[float, float]]) -> GainEstimate:
    """Return how many times faster the second of each pair of times is, with its interval."""
    return GainEstimate(*map(math.exp, trimmed_gain([math.log(a / b) for a, b in pairs])))


def typical_times(pairs: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Return each side's mean time in the pairs that the speed-up rests on: it is their ratio."""
    cut = int(TRIMMED * len(pairs))
    kept = sorted(pairs, key=lambda pair: pair[0] / pair[1])[cut : len(pairs) - cut]
    return geometric_mean(a for a, _ in kept), geometric_mean(b for _, b in kept)


class BenchmarkVerdict:
    """Concludes a run from the final pairs of runs, which the search did not choose by."""

    outputs: Sequence[str] = ()

    def __init__(self, is_held_out: bool) -> None:
        self._is_held_out = is_held_out
        self.sealed = 0, "the held-out benchmark" if is_held_out else "fresh runs of the benchmark"

    def conclude(
        self, start: Evaluation | None, result: Evaluation, trials: Sequence[Evaluation]
    ) -> SealedTestResult:
        found = result.metrics
        if "gain" not in found:  # the result is the start
            return SealedTestResult()
        gain, low, high = found["gain"], found["gain_low"], found["gain_high"]
        before, timed = result.score - gain, is_timing(result.objective)
        floor = SAME_CODE * abs(before) * timed
        least, most = sorted([result.sign * low, result.sign * high])
        verdict: Verdict = "improved" if least > floor else "worse" if most < -floor else "unclear"
        doubt = self._find_doubt(result, before) if timed and verdict == "improved" else None
        if 0 < least <= floor:
            doubt = f"The gain may be under {SAME_CODE:.0%}, by which equal code can differ."
        speed = (
            f"{found[SPEEDUP]:.3f} times as fast (95% interval {found['speedup_low']:.3f} to "
            f"{found['speedup_high']:.3f}): {found['start_wall_seconds']:.3g} s -> "
            f"{found['wall_seconds']:.3g} s, in {found['pairs']:.0f} pairs of fresh processes"
        )
        notes = [doubt] if doubt else []
        return SealedTestResult(
            "unclear" if doubt else verdict, (low, high), {"Speed": speed}, notes=notes
        )

    def _find_doubt(self, result: Evaluation, before: float) -> str | None:
        found, (small, large) = result.metrics, sorted([abs(before), abs(result.score)])
        if large > VISIBLE_OUTSIDE * small and found["speedup_low"] <= 1:
            return (
                f"The {result.objective} that the benchmark prints is far better, but its process "
                "is no faster. Check that the result leaves the clock alone."
            )
        limit = PLAUSIBLE_TRACED if found["traced"] else PLAUSIBLE_UNTRACED
        if large > limit * small and not self._is_held_out:
            return (
                f"A gain of over {limit:g} times on one benchmark may come from stored answers, so "
                "it needs other inputs to confirm it. Read the diff, or give --held-out-bench."
            )
        return None
