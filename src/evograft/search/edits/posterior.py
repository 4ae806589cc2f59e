"""The parameters of the effect model: reward levels, and a posterior for each task and edit."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import NamedTuple

from evograft.core.steps import EXAMPLE, REFLECT

LOW, HIGH, PRIOR_ROLLOUTS = 0.25, 0.9, 2.0
LEAST_GAP = 0.03
BETTER = 0.7  # the share of the noise that plain addition has to get under, to take over
NOISIEST = 0.018  # past this variance, failures are low by chance, which flatters differences
GAP_PER_SD = 1.5
LEAST_NOISE = 1e-4  # a variance
MOST_EVIDENCE = 4  # the log-likelihood ratio of one rollout, even if rewards have no noise

LEAST_LEVEL = 0.05  # broad effects scale with a task's level, but can lift one that scores 0
PROOF = 20.0  # the cap on a log-likelihood ratio, past which sums would lose their small terms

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


class RewardMoments(NamedTuple):
    """Sums over one task's rollouts. The last four are expected values, over what may fix it."""

    rollouts: int
    total: float
    squares: float
    fixed: float  # rollouts with the fix on
    fixed_squared: float
    fixed_total: float  # the sum of their rewards


@dataclass
class RewardLevels:
    """A reward is `low` or `high`, plus the task's own offset, plus noise.

    Where rollouts of one task differ only as the edits make them, `noise` falls to nothing. The
    offset then cancels, and two rollouts of a task give an exact paired difference.
    """

    low: float = LOW
    high: float = HIGH
    noise: float = 0.1  # the variance within a task
    between: float = 0.0  # the variance of the tasks' offsets
    widest: float = 1.0  # gap
    unbounded_noise: float = 0.0  # the noise when the gap was last free to be wide

    @property
    def gap(self) -> float:
        return self.high - self.low

    @property
    def variance(self) -> float:
        """The noise, widened since rewards are far from normal and a task may have two fixes."""
        return self.noise + self.gap**2 / (2 * MOST_EVIDENCE)

    @property
    def is_additive(self) -> bool:
        return self.widest < 1

    def compare(self, additive_noise: float) -> None:
        """Where a task has several causes, each edit adds its part, and no one edit is the fix.

        Fitting one wide gap to that is a local optimum. So if plain addition explains the rewards
        better, the gap is held to what that leaves unexplained.
        """
        if not self.is_additive:
            self.unbounded_noise = self.noise
        bar = min(NOISIEST, (1 if self.is_additive else BETTER) * self.unbounded_noise)
        better = additive_noise < bar
        self.widest = min(0.5, LEAST_GAP + GAP_PER_SD * additive_noise**0.5) if better else 1.0

    def shrinkage(self, count: int, variance: float) -> float:
        """The share of a task's summed residuals that is its offset."""
        return self.between / (count * self.between + variance)

    def refit(self, tasks: Sequence[RewardMoments]) -> None:
        """One step of expectation-maximisation, by generalised least squares."""
        nn, nk, kk = 2 * PRIOR_ROLLOUTS, PRIOR_ROLLOUTS, PRIOR_ROLLOUTS
        first = tasks[0].total / tasks[0].rollouts
        nr, kr = PRIOR_ROLLOUTS * (min(first, LOW) + HIGH), PRIOR_ROLLOUTS * HIGH
        for n, total, _, k, k2, fixed_total in tasks:
            c = self.shrinkage(n, self.variance)
            nn, nk, kk = nn + n - c * n * n, nk + k - c * n * k, kk + k - c * k2
            nr, kr = nr + total - c * n * total, kr + fixed_total - c * k * total
        gap = min(self.widest, max(LEAST_GAP, (nn * kr - nk * nr) / (nn * kk - nk * nk)))
        self.low = low = max(0.0, (nr - nk * gap) / nn)
        self.high = low + gap
        within = offsets = squares = 0.0
        for n, total, raw, k, k2, fixed_total in tasks:
            excess = total - n * low
            summed = excess**2 - 2 * gap * k * excess + gap**2 * k2
            square = raw - 2 * low * total + n * low**2 - 2 * gap * (fixed_total - k * low)
            square += gap**2 * k
            within, offsets, squares = (
                within + square - summed / n,
                offsets + summed / n,
                squares + square,
            )
        rollouts = sum(task.rollouts for task in tasks)
        overall = (squares + 0.1 * PRIOR_ROLLOUTS) / (rollouts + PRIOR_ROLLOUTS)
        repeats = rollouts - len(tasks)
        self.noise = max(LEAST_NOISE, (within + 4 * overall) / (repeats + 4))
        self.between = max(0.0, (offsets - len(tasks) * self.noise) / rollouts)


class FixProbabilities(NamedTuple):
    """The probability that each edit is what fixes a task, and that the start is."""

    edits: dict[int, float]
    start: float


@dataclass
class RolloutObservation:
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
class TaskPosterior:
    """`start` and `edits` hold the likelihood that each fixes the task, over that nothing does."""

    observations: list[RolloutObservation] = field(default_factory=list)
    seen: bool = False
    start: float = 1.0
    edits: dict[int, float] = field(default_factory=dict)
    unsolved: float = 0.8  # P(nothing fixes it, or only a harmful edit)
    interest: float = 1.0  # how much a rollout of it would teach

    def weigh(self, levels: RewardLevels) -> dict[int, tuple[int, float]]:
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

    def moments(
        self, sums: Mapping[int, tuple[int, float]], shares: FixProbabilities
    ) -> RewardMoments:
        easy = shares.start
        nets = [observation.net for observation in self.observations]
        n, total = len(nets), sum(nets)
        k, k2, fixed = easy * n, easy * n * n, easy * total
        for edit, (count, part) in sums.items():
            share = shares.edits[edit]
            k, k2, fixed = k + share * count, k2 + share * count * count, fixed + share * part
        return RewardMoments(n, total, sum([net * net for net in nets]), k, k2, fixed)

    def predict(self, levels: RewardLevels, shares: FixProbabilities) -> list[tuple[float, float]]:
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


@dataclass
class OperatorPrior:
    """Empirical Bayes: it moves towards the posteriors of the operator's edits, live or dropped."""

    kinds: list[float]
    broad: list[float]
    kind_counts: list[float]  # of imaginary edits, and of those that were dropped
    broad_counts: list[float]

    @classmethod
    def of(cls, operator: str) -> OperatorPrior:
        kinds = EXAMPLE_KINDS_PRIOR if operator == EXAMPLE else KINDS_PRIOR
        broad = EXAMPLE_BROAD_PRIOR if operator == EXAMPLE else BROAD_PRIOR
        return cls(
            [*kinds], [*broad], *([PRIOR_EDITS * p for p in each] for each in (kinds, broad))
        )

    def refit(self, live: Sequence[EditPosterior]) -> None:
        self.kinds = _normalised(_sums(self.kind_counts, *(each.kinds for each in live)))
        self.broad = _normalised(_sums(self.broad_counts, *(each.broad for each in live)))

    def absorb(self, dropped: EditPosterior) -> None:
        self.kind_counts = _sums(self.kind_counts, dropped.kinds)
        self.broad_counts = _sums(self.broad_counts, dropped.broad)


@dataclass
class RewardMean:
    """The trials that were drawn with an edit on, or those that were drawn with it off."""

    count: int = 0
    total: float = 0.0

    def __str__(self) -> str:
        return f"{self.count:,} (mean {self.total / self.count:.2f})" if self.count else "none"


@dataclass
class EditSourceTask:
    """A task that an edit was written for, as it stood then."""

    intended: float  # P(the edit is meant for this task, of all those that its author saw)
    likelihood: float  # of the task's rollouts until then
    scale: float  # the posterior weight of all that might have fixed it, with nothing's at 1
    odds: float = 0.0  # that the edit fixes it, on that scale


@dataclass
class EditPosterior:
    author: str
    size: int  # the characters that it adds, less those that it removes
    origins: dict[int, EditSourceTask] = field(default_factory=dict)
    trials: int = 0
    trials_on: int = 0
    on: RewardMean = field(default_factory=RewardMean)
    off: RewardMean = field(default_factory=RewardMean)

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

    def fit_kinds(
        self, prior: OperatorPrior, usual_odds: float, log_likelihoods: Sequence[float]
    ) -> None:
        self.kinds = _posterior(prior.kinds, log_likelihoods)
        self.works, self.general = 1 - self.kinds[USELESS], sum(self.kinds[GENERAL:])
        self.odds = usual_odds * sum([r * p for r, p in zip(REACHES, self.kinds, strict=True)])

    def fit_broad(
        self, prior: OperatorPrior, score: float, information: float, levels: RewardLevels
    ) -> None:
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
