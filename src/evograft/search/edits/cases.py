"""One task's rollouts, and what they say about which edit fixes it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from evograft.search.edits.levels import Levels, Moments

LEAST_LEVEL = 0.05  # broad effects scale with a task's level, but can lift one that scores 0
PROOF = 20.0  # the cap on a log-likelihood ratio, past which sums would lose their small terms


class Shares(NamedTuple):
    """The probability that each edit is what fixes a task, and that the start is."""

    edits: dict[int, float]
    start: float


@dataclass
class Observation:
    """A rollout. `chances` holds the inclusion probability of each edit that was drawn for it."""

    on: frozenset[int]
    chances: dict[int, float]
    reward: float
    level: float = 0.0  # the reward that the task's other rollouts predict, without broad effects
    shift: float = 0.0  # the sum of the broad effects, relative to `level`
    dropped: float = 0.0  # the part of that from edits that are gone

    @property
    def net(self) -> float:
        return self.reward - self.level * self.shift


@dataclass
class Case:
    """`start` and `edits` hold the likelihood that each fixes the task, over that nothing does."""

    observations: list[Observation] = field(default_factory=list)
    seen: bool = False
    start: float = 1.0
    edits: dict[int, float] = field(default_factory=dict)
    unsolved: float = 0.8  # P(nothing fixes it, or only a harmful edit)
    interest: float = 1.0  # how much a rollout of it would teach

    def weigh(self, levels: Levels) -> dict[int, tuple[int, float]]:
        """Update the likelihoods. Returns the count and sum of the rewards with each edit on."""
        sums: dict[int, tuple[int, float]] = {}
        for observation in self.observations:
            net = observation.net
            for edit in sorted(observation.on):
                count, total = sums.get(edit, (0, 0.0))
                sums[edit] = count + 1, total + net
        n, everything = (
            len(self.observations),
            sum([observation.net for observation in self.observations]),
        )
        gap, variance, low = levels.gap, levels.variance, levels.low
        c, excess = levels.shrinkage(n, variance), everything - n * low

        def log_likelihood(k: int, total: float) -> float:
            return gap * (total - k * (low + gap / 2) + c * k * (k * gap / 2 - excess)) / variance

        start = log_likelihood(n, everything)
        logs = {edit: log_likelihood(*each) for edit, each in sums.items()}
        over = max(0.0, max([start, *logs.values()]) - PROOF)
        self.start = math.exp(max(-PROOF, start - over))
        self.edits = {edit: math.exp(max(-PROOF, log - over)) for edit, log in logs.items()}
        return sums

    def moments(self, sums: Mapping[int, tuple[int, float]], shares: Shares) -> Moments:
        easy = shares.start
        nets = [observation.net for observation in self.observations]
        n, total = len(nets), sum(nets)
        k, k2, fixed = easy * n, easy * n * n, easy * total
        for edit, (count, part) in sums.items():
            share = shares.edits[edit]
            k, k2, fixed = k + share * count, k2 + share * count * count, fixed + share * part
        return Moments(n, total, sum([net * net for net in nets]), k, k2, fixed)

    def predict(self, levels: Levels, shares: Shares) -> list[tuple[float, float]]:
        """Each rollout's residual and its variance, given the task's other rollouts."""
        gap, low, others = levels.gap, levels.low, len(self.observations) - 1
        share = shares.edits.__getitem__
        fixed = [
            min(1.0, shares.start + math.fsum(map(share, each.on))) for each in self.observations
        ]
        misses = [
            each.net - low - gap * p for each, p in zip(self.observations, fixed, strict=True)
        ]
        missed, c = sum(misses), levels.shrinkage(others, levels.variance)
        variance = levels.variance * (1 + c)
        expected, doubts = [], []
        for observation, p, miss in zip(self.observations, fixed, misses, strict=True):
            log = gap * (observation.net - c * (missed - miss) - low - gap / 2) / variance
            without = p / (p + (1 - p) * math.exp(min(PROOF, max(-PROOF, log))))
            expected.append(low + gap * without)
            observation.level = max(LEAST_LEVEL, expected[-1])
            doubts.append(gap * gap * without * (1 - without))
        misses = [
            observation.net - each
            for observation, each in zip(self.observations, expected, strict=True)
        ]
        missed, c = sum(misses), levels.shrinkage(others, levels.noise + sum(doubts) / len(doubts))
        return [
            (miss - c * (missed - miss), (levels.noise + doubt) * (1 + c))
            for miss, doubt in zip(misses, doubts, strict=True)
        ]
