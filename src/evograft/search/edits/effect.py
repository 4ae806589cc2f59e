"""The evidence about one edit, and the posterior that follows from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

GENERAL = 0.6  # the prior that an edit generalises, rather than memorises
REACH = 0.4  # if it does, its odds of fixing another task that nothing else fixes
# The log of its multiplier on every task. Most edits do nothing; harm is as common as help.
BROAD = (-0.2, -0.08, 0.0, 0.03, 0.08, 0.2)
BROAD_PRIOR = (0.03, 0.10, 0.67, 0.10, 0.07, 0.03)
# An edit's coin stays between these: a doubtful edit may yet help, and a good one may do harm.
RAREST, MOST_OFTEN = 0.1, 0.82
# An even coin tells most about an edit itself, but a trial tells more about the others when it
# scores well. So the coin leans towards an edit that pays, and more if it lifts every task.
LEAN_IF_PAYS, LEAN_IF_BROAD = 0.7, 5
RENT = 0.004  # what an edit has to earn: a longer prompt costs money and distracts
RENT_DOUBLES_AT = 2_000  # characters, so that the shorter of two equal edits wins


@dataclass
class Arm:
    """The rollouts in which a coin had an edit on, or those in which it had it off."""

    count: int = 0
    total: float = 0.0

    def __str__(self) -> str:
        return f"{self.count:,} (mean {self.total / self.count:.2f})" if self.count else "none"


@dataclass
class Effect:
    origins: tuple[int, ...]  # the tasks that it was written for, which are no evidence
    rent: float

    # The evidence.
    generality: float = 0.0  # the log-likelihood ratio of generalising to memorising
    score: float = 0.0  # the slope and the curvature, at 0, of the broad log-likelihood
    information: float = 0.0
    credit: dict[int, float] = field(default_factory=dict)  # P(fixes the task | it generalises)
    usual: float = 0.0  # the share of recent rollouts that had it on
    on: Arm = field(default_factory=Arm)
    off: Arm = field(default_factory=Arm)

    # The posterior.
    broad: list[float] = field(default_factory=list)
    general: float = 0.0  # P(it generalises)
    odds: float = 0.0  # of fixing a task that it was not written for
    shift: float = 0.0  # the mean broad effect, and its variance
    variance: float = 0.0
    harm: float = 0.0  # P(broad effect < 0)
    value: float = 0.0  # its effect on the mean reward, and the standard deviation of that
    spread: float = 0.0
    pays: float = 0.5  # P(value > rent)
    chance: float = 0.5  # of being on in a trial

    @classmethod
    def of(cls, origins: tuple[int, ...], size: int) -> Effect:
        return cls(origins, RENT * (1 + max(size, 0) / RENT_DOUBLES_AT))

    def refit(self) -> None:
        self.general = _posterior((GENERAL, 1 - GENERAL), (self.generality, 0.0))[0] + 1e-12
        self.odds = REACH * self.general
        fit = [b * self.score - b * b * self.information / 2 for b in BROAD]
        self.broad = _posterior(BROAD_PRIOR, fit)
        pairs = list(zip(BROAD, self.broad, strict=True))
        self.shift = sum([b * w for b, w in pairs])
        self.variance = sum([(b - self.shift) ** 2 * w for b, w in pairs])
        self.harm = sum([w for b, w in pairs if b < 0])

    def appraise(self, mean: float, gain_per_task: float) -> None:
        """Put both kinds of effect on the scale of the mean reward."""
        g, gain = self.general, gain_per_task * sum(self.credit.values())
        self.value = mean * self.shift + g * gain
        self.spread = math.sqrt(mean**2 * self.variance + g * abs(1 - g) * gain**2)
        self.pays = sum(
            w * (g * (mean * b + gain > self.rent) + (1 - g) * (mean * b > self.rent))
            for b, w in zip(BROAD, self.broad, strict=True)
        )
        lean = LEAN_IF_PAYS * (self.pays - 0.5) + LEAN_IF_BROAD * self.shift
        self.chance = min(MOST_OFTEN, max(RAREST, 0.5 + lean))

    def evidence(self) -> str:
        return (
            f"Estimated effect on the mean reward: {self.value:+.3f} (sd {self.spread:.3f}), "
            f"{min(self.pays, 0.99):.0%} likely to pay.\n"
            f"Rollouts on tasks that it was not written for, by coin: on in {self.on}, "
            f"off in {self.off}."
        )


def _posterior(prior: Sequence[float], fit: Sequence[float]) -> list[float]:
    peak = max(fit)
    weights = [w * math.exp(x - peak) for w, x in zip(prior, fit, strict=True)]
    total = sum(weights)
    return [w / total for w in weights]
