"""The run's reward levels: what a task scores with its fixer on, and without."""

from __future__ import annotations

import math
from dataclasses import dataclass

MEMORY = 100  # rollouts that the levels average over, since they move as edits come and go
OPENING = 50  # the first rollouts, which show what the start can do
FLOOR, CEILING = 0.05, 0.97  # no single rollout may count as proof
LEAST_GAP = 0.02
LEAST_NOISE = 0.2  # likewise, for a judge whose grades hardly vary


@dataclass
class Levels:
    low: float = 0.25
    high: float = 0.9
    low_count: float = 3.0
    high_count: float = 3.0
    count: int = 0
    recent: float = 0.0  # the mean of the latest rewards
    opening_total: float = 0.0
    error: float = 1.0
    coin_error: float = 1.0  # what the error would have been, were rewards pass or fail

    @property
    def gap(self) -> float:
        return self.high - self.low

    @property
    def pace(self) -> float:
        return 1 / min(MEMORY, self.count + 1)

    @property
    def noise(self) -> float:
        """1 for pass-or-fail rewards, and less for graded ones, which say more."""
        return min(1.0, max(LEAST_NOISE, self.error / self.coin_error))

    @property
    def opening(self) -> float:
        return (self.opening_total + 1) / (min(self.count, OPENING) + 2)

    def scaled(self, shift: float) -> tuple[float, float]:
        scale = math.exp(shift)
        high = min(CEILING, self.high * scale)
        return min(high, max(FLOOR, self.low * scale)), high

    def likelihood_ratio(self, reward: float, low: float, high: float) -> float:
        """Of the fixer being on, against off."""
        log = reward * math.log(high / low) + (1 - reward) * math.log((1 - high) / (1 - low))
        return math.exp(log / self.noise)

    def observe(
        self, reward: float, expected: float, low: float, high: float, unfixed: float
    ) -> None:
        self.recent += self.pace * (reward - self.recent)
        self.count += 1
        self.opening_total += reward if self.count <= OPENING else 0
        self.error += (reward - expected) ** 2
        self.coin_error += expected * (1 - expected)
        self.low_count = min(self.low_count + unfixed, MEMORY)
        self.high_count = min(self.high_count + 1 - unfixed, MEMORY)
        self.low += unfixed * (reward - low) / self.low_count
        self.high += (1 - unfixed) * (reward - high) / self.high_count
        self.low = min(CEILING - LEAST_GAP, max(FLOOR, self.low))
        self.high = min(CEILING, max(self.low + LEAST_GAP, self.high))
