"""The posterior of one edit's effect, and the prior that the edits of one operator share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

from evograft.core.steps import EXAMPLE, REFLECT
from evograft.search.edits.levels import Levels

# An edit fixes nothing, fixes only the task that it was written for, or generalises. If it does,
# its odds of fixing another task are one of these multiples of a usual edit's.
REACHES = (0.0, 0.0, 0.35, 1.0, 2.5)
USELESS, MEMORISES, GENERAL = 0, 1, 2  # places in `REACHES`
KINDS_PRIOR, EXAMPLE_KINDS_PRIOR = (0.2, 0.15, 0.17, 0.4, 0.08), (0.05, 0.2, 0.15, 0.5, 0.1)
# Its relative effect on every task is a mixture of normals: none, harm, help, or a large one.
BROAD = ((0.0, 0.003), (-0.09, 0.035), (0.06, 0.04), (0.05, 0.3))  # mean and standard deviation
NONE, HARM, HELP = 0, 1, 2  # places in `BROAD`
BROAD_PRIOR, EXAMPLE_BROAD_PRIOR = (0.68, 0.16, 0.13, 0.03), (0.74, 0.08, 0.16, 0.02)
HARM_IF_WORKS, HARM_IF_USELESS = 0.6, 2.2  # factors on the prior of harm, for a written edit
HELP_IF_ADDITIVE = 2  # there, a reflector's edit that works has a broad effect
CEILING = 2.5  # standard errors
PRIOR_EDITS = 20  # the weight of those priors against the operator's own edits
# An edit's inclusion probability stays between these: a doubtful edit may yet help, and a good one
# may do harm. One half tells most about the edit itself, but a trial tells more about the others
# when it scores well. So it leans towards an edit that pays, and more if that lifts every task.
RAREST, MOST_OFTEN = 0.1, 0.85
LEAN_IF_PAYS, LEAN_IF_BROAD = 0.7, 5

_cdf = NormalDist().cdf


@dataclass
class Prior:
    """Empirical Bayes: it moves towards the posteriors of the operator's edits, live or dropped."""

    kinds: list[float]
    broad: list[float]
    kind_counts: list[float]  # of imaginary edits, and of those that were dropped
    broad_counts: list[float]

    @classmethod
    def of(cls, operator: str) -> Prior:
        kinds = EXAMPLE_KINDS_PRIOR if operator == EXAMPLE else KINDS_PRIOR
        broad = EXAMPLE_BROAD_PRIOR if operator == EXAMPLE else BROAD_PRIOR
        return cls(
            [*kinds], [*broad], *([PRIOR_EDITS * p for p in each] for each in (kinds, broad))
        )

    def refit(self, live: Sequence[Effect]) -> None:
        self.kinds = _normalised(_sums(self.kind_counts, *(each.kinds for each in live)))
        self.broad = _normalised(_sums(self.broad_counts, *(each.broad for each in live)))

    def absorb(self, dropped: Effect) -> None:
        self.kind_counts = _sums(self.kind_counts, dropped.kinds)
        self.broad_counts = _sums(self.broad_counts, dropped.broad)


@dataclass
class Arm:
    """The trials that were drawn with an edit on, or those that were drawn with it off."""

    count: int = 0
    total: float = 0.0

    def __str__(self) -> str:
        return f"{self.count:,} (mean {self.total / self.count:.2f})" if self.count else "none"


@dataclass
class Origin:
    """A task that an edit was written for, as it stood then."""

    intended: float  # P(the edit is meant for this task, of all those that its author saw)
    likelihood: float  # of the task's rollouts until then
    scale: float  # the posterior weight of all that might have fixed it, with nothing's at 1
    odds: float = 0.0  # that the edit fixes it, on that scale


@dataclass
class Effect:
    author: str
    size: int  # the characters that it adds, less those that it removes
    origins: dict[int, Origin] = field(default_factory=dict)
    trials: int = 0
    trials_on: int = 0
    on: Arm = field(default_factory=Arm)
    off: Arm = field(default_factory=Arm)

    kinds: list[float] = field(default_factory=list)  # the posterior over `REACHES`
    works: float = 0.0  # P(it is not useless)
    general: float = 0.0  # P(it generalises)
    odds: float = 0.0  # that it fixes a task that it was not written for
    broad: list[float] = field(default_factory=list)  # the posterior over `BROAD`
    normals: list[tuple[float, float]] = field(default_factory=list)  # `BROAD`, given the data
    shift: float = 0.0  # the mean broad effect, and its variance
    variance: float = 0.0
    harm: float = 0.0  # P(the broad effect is harmful)
    prior_harm: float = 0.0
    ceiling: float = 1.0  # the largest broad effect that the rollouts alone leave plausible

    value: float = 0.0  # its effect on the mean reward, and the standard deviation of that
    spread: float = 0.0
    penalty: float = 0.0  # what it has to earn, for making the prompt longer
    pays: float = 0.5  # P(value > penalty)
    chance: float = 0.5  # of being on in a trial

    def fit_kinds(self, prior: Prior, usual_odds: float, log_likelihoods: Sequence[float]) -> None:
        self.kinds = _posterior(prior.kinds, log_likelihoods)
        self.works, self.general = 1 - self.kinds[USELESS], sum(self.kinds[GENERAL:])
        self.odds = usual_odds * sum([r * p for r, p in zip(REACHES, self.kinds, strict=True)])

    def fit_broad(self, prior: Prior, score: float, information: float, levels: Levels) -> None:
        """`score` and `information` are the slope and curvature of the log-likelihood at 0.

        The more that fixing a task adds, the less is left for broad help, and
        the worse it is to fix nothing.
        """
        self.normals, fits = [], []
        self.ceiling = (score + CEILING * information**0.5) / information if information > 1 else 1
        for mean, sd in BROAD:
            precision, pull = information + sd**-2, score + mean * sd**-2
            self.normals.append((pull / precision, precision**-0.5))
            fits.append((pull**2 / precision - (mean / sd) ** 2 - math.log(precision * sd**2)) / 2)
        weights, gap = [*prior.broad], levels.gap
        if self.author == REFLECT and self.size > 0:
            harm = self.works * HARM_IF_WORKS + (1 - self.works) * HARM_IF_USELESS
            weights[HARM] *= harm ** min(1.0, 2 * gap * gap)
            weights[HELP] *= min(1.5, 3 * (1 - gap) ** 2) + 0.02
        if self.author == REFLECT and levels.is_additive:
            weights[HELP] *= HELP_IF_ADDITIVE
            weights[NONE] /= HELP_IF_ADDITIVE
        self.prior_harm = weights[HARM] / sum(weights)
        self.broad = _posterior(weights, fits)
        parts = [*zip(self.broad, self.normals, strict=True)]
        self.shift = sum([p * mean for p, (mean, _) in parts])
        self.variance = sum([p * ((mean - self.shift) ** 2 + sd**2) for p, (mean, sd) in parts])
        self.harm = sum([p * _cdf(-(mean + 0.02) / sd) for p, (mean, sd) in parts])

    def appraise(self, level: float, gains: Sequence[float], penalty: float) -> None:
        """`gains` is what it adds to the mean reward, for each of `REACHES`, by fixing tasks."""
        kinds = [*zip(self.kinds, gains, strict=True)]
        gain = sum([p * each for p, each in kinds])
        self.value, self.penalty = level * self.shift + gain, penalty
        doubt = sum([p * (each - gain) ** 2 for p, each in kinds])
        self.spread = math.sqrt(level**2 * self.variance + doubt)
        self.pays = sum(
            p * q * _cdf((level * mean + each - penalty) / (level * sd))
            for p, each in kinds
            for q, (mean, sd) in zip(self.broad, self.normals, strict=True)
        )
        lean = LEAN_IF_PAYS * (self.pays - 0.5) + LEAN_IF_BROAD * self.shift
        self.chance = min(MOST_OFTEN, max(RAREST, 0.5 + lean))

    def evidence(self) -> str:
        return (
            f"Estimated effect on the mean reward: {self.value:+.3f} (sd {self.spread:.3f}), "
            f"{min(self.pays, 0.99):.0%} likely to pay.\n"
            f"Trials on tasks that it was not written for: on in {self.on}, off in {self.off}."
        )


def _sums(*rows: Sequence[float]) -> list[float]:
    return [*map(sum, zip(*rows, strict=True))]


def _normalised(weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [weight / total for weight in weights]


def _posterior(prior: Sequence[float], fit: Sequence[float]) -> list[float]:
    peak = max(fit)
    return _normalised([w * math.exp(x - peak) + 1e-300 for w, x in zip(prior, fit, strict=True)])
