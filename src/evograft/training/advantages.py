"""From rewards to advantages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean, mean, pstdev, stdev

LABEL_REWARD = 0.2


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """GRPO's: each reward against the others for the same task."""
    if len(rewards) < 2:
        return [0.0] * len(rewards)
    centre, spread = mean(rewards), stdev(rewards)
    return [(each - centre) / (spread + 1e-6) for each in rewards]


def step_advantages(
    rewards: Sequence[float], labels: Sequence[Sequence[bool]], alpha: float
) -> list[list[float]]:
    """AgentEvolver's, for a group of trajectories whose steps are each labelled good or bad.

    Outcomes and labels are standardised apart, and each trajectory weighs the same.
    """
    marks = [[LABEL_REWARD if good else -LABEL_REWARD for good in each] for each in labels]
    centre = mean(map(mean, marks))
    variance = fmean(fmean((mark - centre) ** 2 for mark in each) for each in marks)
    usual, spread = mean(rewards), pstdev(rewards)
    found = []
    for reward, each in zip(rewards, marks, strict=True):
        outcome = (reward - usual) / spread if spread else 0.0
        to_come = accumulate((mark - centre) / math.sqrt(variance + 1e-8) for mark in each[::-1])
        found.append([outcome + alpha * total for total in to_come][::-1])
    return found
