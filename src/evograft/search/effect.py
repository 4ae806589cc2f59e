"""The evidence about one edit, and the posterior that follows from it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

# An edit's odds of fixing a task that nothing else fixes: it memorises, is narrow, or is wide.
REACH = (0.0, 0.1, 1.0)
REACH_PRIOR = (0.4, 0.3, 0.3)
# The log of its multiplier on every task. Most edits do nothing; harm is as common as help.
BROAD = (-0.2, -0.08, 0.0, 0.03, 0.08, 0.2)
BROAD_PRIOR = (0.03, 0.12, 0.65, 0.10, 0.07, 0.03)
AUDIT = 0.2  # every edit is on, and off, in at least this share of trials: harm needs testing too
TRUST = 10  # both priors are refitted to the run's own edits, and count as this many of them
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
class Priors:
    """Pseudo-counts over `REACH` and `BROAD`."""

    reach: list[float] = field(default_factory=lambda: [TRUST * w for w in REACH_PRIOR])
    broad: list[float] = field(default_factory=lambda: [TRUST * w for w in BROAD_PRIOR])

    def given(self, effects: Iterable[Effect]) -> Priors:
        rows = [(self.reach, self.broad), *((effect.reach, effect.broad) for effect in effects)]
        reach, broad = (
            [*map(math.fsum, zip(*side, strict=True))] for side in zip(*rows, strict=True)
        )
        return Priors(reach, broad)


@dataclass
class Effect:
    origins: tuple[int, ...]  # the tasks that it was written for, which are no evidence
    rent: float

    # The evidence.
    reach_fit: list[float] = field(default_factory=lambda: [0.0] * len(REACH))  # log-likelihoods
    score: float = 0.0  # the slope and the curvature, at 0, of the broad log-likelihood
    information: float = 0.0
    credit: dict[int, float] = field(default_factory=dict)  # P(fixes the task | it generalises)
    usual: float = 0.0  # the share of recent rollouts that had it on
    on: Arm = field(default_factory=Arm)
    off: Arm = field(default_factory=Arm)

    # The posterior.
    reach: list[float] = field(default_factory=list)
    broad: list[float] = field(default_factory=list)
    odds: float = 0.0  # the mean reach
    general: float = 0.0  # P(reach > 0)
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

    def refit(self, priors: Priors) -> None:
        self.reach = _posterior(priors.reach, self.reach_fit)
        self.odds = sum([a * w for a, w in zip(REACH, self.reach, strict=True)])
        self.general = 1 - self.reach[0] + 1e-12
        fit = [b * self.score - b * b * self.information / 2 for b in BROAD]
        self.broad = _posterior(priors.broad, fit)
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
        self.chance = min(1 - AUDIT, max(AUDIT, self.pays))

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
