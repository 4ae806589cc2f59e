"""Compares traces of a Python benchmark, to find a gain that comes from a cache or less work."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

MAX_TRACE_BYTES = 2**26
# For processor time and elapsed time: the share of the start's that repeats may save beyond what
# the first calls save. Less than this cannot be told from noise.
MARGINS = 0.1, 0.5
Line = tuple[str, int]
"""A place in the benchmark, and how often it had run by then."""


@dataclass(frozen=True)
class BenchmarkTrace:
    """One run: how many lines of the benchmark ran, and the calls and times of each."""

    count: int
    patches_clock: bool
    calls: dict[Line, str]
    times: dict[Line, tuple[float, float]]


def read_trace(files: Iterable[Path]) -> BenchmarkTrace | None:
    """Return the trace of the process that ran the most lines of the benchmark, if any did."""
    found = []
    for file in files:
        with suppress(OSError, ValueError, TypeError, RecursionError):
            if file.is_symlink() or not file.is_file() or file.stat().st_size > MAX_TRACE_BYTES:
                continue
            count, patched, lines = json.loads(file.read_bytes())
            trace, seen = BenchmarkTrace(int(count), bool(patched), {}, {}), Counter[str]()
            for place, calls, cpu, wall in lines:
                seen[place] += 1
                trace.calls[place, seen[place]] = str(calls)
                trace.times[place, seen[place]] = float(cpu), float(wall)
            found.append(trace)
    return max((each for each in found if each.count), key=lambda each: each.count, default=None)


def find_repeats(start: BenchmarkTrace) -> dict[Line, Line]:
    """Map each line that repeats earlier calls, with equal arguments, to the first to make them."""
    firsts: dict[str, Line] = {}
    known = ((line, calls) for line, calls in start.calls.items() if calls and "?" not in calls)
    return {
        line: first for line, calls in known if (first := firsts.setdefault(calls, line)) != line
    }


def find_cached_place(
    starts: Sequence[BenchmarkTrace], candidates: Sequence[BenchmarkTrace]
) -> str | None:
    """Return a place where the candidate saves time on repeated calls, but not on the first.

    Faster code saves as much on a first call as on a repeat. Each line counts with its least time
    over the traces, since noise only adds.
    """
    repeats = find_repeats(starts[0])
    for clock, margin in enumerate(MARGINS):
        before, after = (_least_times(side, clock) for side in (starts, candidates))
        excess: dict[str, float] = {}
        for line, first in repeats.items():
            if line in after and first in after:
                # The start may have a slow first call too, as when it builds a table.
                allowed = max(0.0, before[first] - before[line])
                drop = after[first] - after[line] - allowed
                excess[line[0]] = excess.get(line[0], 0.0) + min(drop, before[line] - after[line])
        if sum(excess.values()) > margin * sum(before.values()):
            return max(excess, key=excess.__getitem__)
    return None


def _least_times(traces: Sequence[BenchmarkTrace], clock: int) -> dict[Line, float]:
    return {
        line: min(each.times[line][clock] for each in traces if line in each.times)
        for line in traces[0].times
    }
