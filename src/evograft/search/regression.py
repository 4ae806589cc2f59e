"""Decides whether a version does worse than the start on one task, when rewards may be noisy."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median_low

START_RUNS, NOISY_START_RUNS = 2, 5
MAX_RUNS = 7  # of one version on one task, after which the majority decides
_TIE = 1e-9


def is_noisy(rewards: Sequence[float]) -> bool:
    return len({*rewards}) > 1


def required_reward(start: Sequence[float]) -> float:
    """Return the reward that a version has to reach, given the start's rewards on the task.

    That is full reward if the start usually gets it. Otherwise it is the lower quartile, since an
    equal version falls below the median of a noisy grade half of the time.
    """
    return 1.0 if median_low(start) >= 1 else sorted(start)[len(start) // 4]


def reaches(rewards: Sequence[float], required: float, noisy: bool) -> bool | None:
    """Return whether a version reaches `required`, or None if it has to be run again.

    This is a sequential test. With no noise seen, one pass or two failures decide. With noise,
    passes have to lead by two, or failures by three. If one reply in ten is a fluke, a broken task
    then passes 1.2% of the time, and a sound one fails 0.2% of the time.
    """
    lead = sum(1 if reward >= required - _TIE else -1 for reward in rewards)
    if lead > noisy:
        return True
    if lead < -1 - noisy:
        return False
    return lead > 0 if len(rewards) >= MAX_RUNS else None
