"""The parameters of the effect model: reward levels, and a posterior for each task and edit.

`effects.py` gives the model's formula, and defines a task's *fix* and an edit's *broad effect*.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import NamedTuple

from evograft.core.steps import EXAMPLE, REFLECT
from evograft.core.text import format_count

PRIOR_LOW, PRIOR_HIGH, PRIOR_ROLLOUTS = 0.25, 0.9, 2.0  # the levels' prior, and its weight
MIN_GAP = 0.03
MIN_NOISE = 1e-4  # a variance
MIN_LEVEL = 0.05  # broad effects scale with a task's level, but can raise one that scores 0
MAX_ROLLOUT_LOG_RATIO = 4  # the log-likelihood ratio of one rollout, even if there is no noise
MAX_LOG_RATIO = 20.0  # of all a task's rollouts: above it, sums would lose their small terms
ADDITIVE_NOISE_RATIO = 0.7  # the additive model takes over if it leaves under this share of noise
MAX_ADDITIVE_NOISE = 0.018  # above it, failures score low by chance, which inflates differences
GAP_PER_SD = 1.5  # the widest gap under the additive model, in SDs of that model's noise

# An edit is of one of five kinds: it fixes nothing, fixes only the task that it was written for,
# or generalises. These are its odds of fixing another task, as multiples of a typical edit's.
ODDS_MULTIPLIERS = (0.0, 0.0, 0.35, 1.0, 2.5)
USELESS, MEMORISES, GENERAL = 0, 1, 2  # indices into `ODDS_MULTIPLIERS`
KINDS_PRIOR, EXAMPLE_KINDS_PRIOR = (0.2, 0.15, 0.17, 0.4, 0.08), (0.05, 0.2, 0.15, 0.5, 0.1)
# Its broad effect is a mixture of normals (mean, SD): no effect, harm, help, or a large effect.
BROAD_COMPONENTS = ((0.0, 0.003), (-0.09, 0.035), (0.06, 0.04), (0.05, 0.3))
NONE, HARM, HELP = 0, 1, 2  # indices into `BROAD_COMPONENTS`
BROAD_PRIOR, EXAMPLE_BROAD_PRIOR = (0.68, 0.16, 0.13, 0.03), (0.74, 0.08, 0.16, 0.02)
PRIOR_EDITS = 20  # the weight of those priors, against the operator's own edits
HARM_IF_WORKS, HARM_IF_USELESS = 0.6, 2.2  # factors on the prior of harm, for a reflector's edit
HELP_IF_ADDITIVE = 2  # under the additive model, a reflector's edit that works has a broad effect
UPPER_BOUND_Z = 2.5  # standard errors
# An edit's inclusion probability stays in this range: a doubtful edit may still help, and a good
# one may do harm. One half is the most informative about the edit itself, but a trial that scores
# well is more informative about the others. So it rises with P(net gain) and the broad effect.
MIN_INCLUSION, MAX_INCLUSION = 0.1, 0.85
INCLUSION_PER_GAIN, INCLUSION_PER_SHIFT = 0.7, 5

_cdf = NormalDist().cdf


class RewardMoments(NamedTuple):
    """Sums over one task's rollouts. The last three are expectations over what may fix it."""

    rollouts: int
    total: float
    squares: float
    fixed: float  # the number of rollouts with the fix on
    fixed_squared: float
    fixed_total: float  # the sum of their rewards


@dataclass
class RewardLevels:
    """Models a reward as `high` if the task's fix is on or else `low`, plus an offset and noise.

    The offset is a random effect of the task. If rollouts are deterministic, `noise` falls to
    nothing. The offset then cancels, and two rollouts of a task give an exact paired difference.
    """

    low: float = PRIOR_LOW
    high: float = PRIOR_HIGH
    noise: float = 0.1  # the variance within a task
    between: float = 0.0  # the variance of the tasks' offsets
    widest: float = 1.0  # the upper bound on `gap`
    unbounded_noise: float = 0.0  # `noise` when that bound was last 1

    @property
    def gap(self) -> float:
        return self.high - self.low

    @property
    def variance(self) -> float:
        """The noise, inflated because rewards are far from normal and a task may have two fixes."""
        return self.noise + self.gap**2 / (2 * MAX_ROLLOUT_LOG_RATIO)

    @property
    def is_additive(self) -> bool:
        return self.widest < 1

    def select_model(self, additive_noise: float) -> None:
        """Switch to the additive model if it explains the rewards better, or switch back.

        If a task has several causes of failure, each edit adds its part and no one edit is the
        fix. One wide gap is then a local optimum, so the gap is bounded by the residual noise.
        """
        if not self.is_additive:
            self.unbounded_noise = self.noise
        ratio = 1 if self.is_additive else ADDITIVE_NOISE_RATIO
        is_better = additive_noise < min(MAX_ADDITIVE_NOISE, ratio * self.unbounded_noise)
        self.widest = min(0.5, MIN_GAP + GAP_PER_SD * additive_noise**0.5) if is_better else 1.0

    def shrinkage(self, count: int, variance: float) -> float:
        """Return the factor that estimates a task's offset from the sum of `count` residuals."""
        return self.between / (count * self.between + variance)

    def refit(self, tasks: Sequence[RewardMoments]) -> None:
        """Take one step of expectation-maximisation, by generalised least squares."""
        # The normal equations: n stands for the intercept, k for the fix and r for the reward.
        nn, nk, kk = 2 * PRIOR_ROLLOUTS, PRIOR_ROLLOUTS, PRIOR_ROLLOUTS
        first = tasks[0].total / tasks[0].rollouts
        nr, kr = PRIOR_ROLLOUTS * (min(first, PRIOR_LOW) + PRIOR_HIGH), PRIOR_ROLLOUTS * PRIOR_HIGH
        for n, total, _, k, k2, fixed_total in tasks:
            c = self.shrinkage(n, self.variance)
            nn, nk, kk = nn + n - c * n * n, nk + k - c * n * k, kk + k - c * k2
            nr, kr = nr + total - c * n * total, kr + fixed_total - c * k * total
        gap = min(self.widest, max(MIN_GAP, (nn * kr - nk * nr) / (nn * kk - nk * nk)))
        self.low = low = max(0.0, (nr - nk * gap) / nn)
        self.high = low + gap
        within = offsets = squares = 0.0
        for n, total, raw, k, k2, fixed_total in tasks:
            excess = total - n * low
            summed = excess**2 - 2 * gap * k * excess + gap**2 * k2
            square = raw - 2 * low * total + n * low**2 - 2 * gap * (fixed_total - k * low)
            square += gap**2 * k
            within = within + square - summed / n
            offsets += summed / n
            squares += square
        rollouts = sum(task.rollouts for task in tasks)
        overall = (squares + 0.1 * PRIOR_ROLLOUTS) / (rollouts + PRIOR_ROLLOUTS)
        repeats = rollouts - len(tasks)
        self.noise = max(MIN_NOISE, (within + 4 * overall) / (repeats + 4))
        self.between = max(0.0, (offsets - len(tasks) * self.noise) / rollouts)


class FixProbabilities(NamedTuple):
    """The probability that each edit is a task's fix, and that the start is."""

    edits: dict[int, float]
    start: float


@dataclass
class RolloutObservation:
    on: frozenset[int]
    chances: dict[int, float]  # the inclusion probability of each edit that was randomised
    reward: float
    level: float = 0.0  # the reward that the task's other rollouts predict, without broad effects
    shift: float = 0.0  # the sum of the broad effects, relative to `level`
    dropped: float = 0.0  # the part of `shift` from edits that have been removed

    @property
    def net(self) -> float:
        """The reward without the broad effects."""
        return self.reward - self.level * self.shift


@dataclass
class TaskPosterior:
    """One task's rollouts, and the evidence that they give about what fixes it."""

    observations: list[RolloutObservation] = field(default_factory=list)
    seen: bool = False
    start: float = 1.0  # the likelihood ratio of "the start fixes it" to "nothing does"
    edits: dict[int, float] = field(default_factory=dict)  # the same ratio for each edit
    unsolved: float = 0.8  # P(nothing fixes it, or only a harmful edit does)
    interest: float = 1.0  # the expected information from another rollout

    def update_likelihoods(self, levels: RewardLevels) -> dict[int, tuple[int, float]]:
        """Update `start` and `edits`. Return the count and sum of the rewards with each edit on."""
        nets = [observation.net for observation in self.observations]
        sums: dict[int, tuple[int, float]] = {}
        for observation, net in zip(self.observations, nets, strict=True):
            for edit in sorted(observation.on):
                count, total = sums.get(edit, (0, 0.0))
                sums[edit] = count + 1, total + net
        gap, variance, low = levels.gap, levels.variance, levels.low
        c, excess = levels.shrinkage(len(nets), variance), sum(nets) - len(nets) * low

        def log_likelihood(k: int, total: float) -> float:
            return gap * (total - k * (low + gap / 2) + c * k * (k * gap / 2 - excess)) / variance

        start = log_likelihood(len(nets), sum(nets))
        logs = {edit: log_likelihood(*each) for edit, each in sums.items()}
        over = max(0.0, max([start, *logs.values()]) - MAX_LOG_RATIO)
        self.start = math.exp(max(-MAX_LOG_RATIO, start - over))
        self.edits = {edit: math.exp(max(-MAX_LOG_RATIO, log - over)) for edit, log in logs.items()}
        return sums

    def moments(
        self, sums: Mapping[int, tuple[int, float]], fix: FixProbabilities
    ) -> RewardMoments:
        nets = [observation.net for observation in self.observations]
        n, total = len(nets), sum(nets)
        k, k2, fixed = fix.start * n, fix.start * n * n, fix.start * total
        for edit, (count, part) in sums.items():
            p = fix.edits[edit]
            k, k2, fixed = k + p * count, k2 + p * count * count, fixed + p * part
        return RewardMoments(n, total, sum([net * net for net in nets]), k, k2, fixed)

    def predict(self, levels: RewardLevels, fix: FixProbabilities) -> list[tuple[float, float]]:
        """Set each rollout's `level`, and return its leave-one-out residual and variance."""
        observations = self.observations
        gap, low, others = levels.gap, levels.low, len(observations) - 1
        p_fix = fix.edits.__getitem__
        fixed = [min(1.0, fix.start + math.fsum(map(p_fix, each.on))) for each in observations]
        errors = [each.net - low - gap * p for each, p in zip(observations, fixed, strict=True)]
        total, c = sum(errors), levels.shrinkage(others, levels.variance)
        variance = levels.variance * (1 + c)
        residuals, variances = [], []
        for observation, p, error in zip(observations, fixed, errors, strict=True):
            log = gap * (observation.net - c * (total - error) - low - gap / 2) / variance
            without = p / (p + (1 - p) * math.exp(min(MAX_LOG_RATIO, max(-MAX_LOG_RATIO, log))))
            expected = low + gap * without
            observation.level = max(MIN_LEVEL, expected)
            residuals.append(observation.net - expected)
            variances.append(gap * gap * without * (1 - without))
        total = sum(residuals)
        c = levels.shrinkage(others, levels.noise + sum(variances) / len(variances))
        return [
            (residual - c * (total - residual), (levels.noise + extra) * (1 + c))
            for residual, extra in zip(residuals, variances, strict=True)
        ]


@dataclass
class OperatorPrior:
    """The prior for one operator's edits, fitted to their posteriors by empirical Bayes."""

    kinds: list[float]
    broad: list[float]
    kind_counts: list[float]  # pseudo-counts, plus the posteriors of removed edits
    broad_counts: list[float]

    @classmethod
    def initial(cls, operator: str) -> OperatorPrior:
        kinds = EXAMPLE_KINDS_PRIOR if operator == EXAMPLE else KINDS_PRIOR
        broad = EXAMPLE_BROAD_PRIOR if operator == EXAMPLE else BROAD_PRIOR
        counts = ([PRIOR_EDITS * p for p in each] for each in (kinds, broad))
        return cls([*kinds], [*broad], *counts)

    def refit(self, live: Sequence[EditPosterior]) -> None:
        self.kinds = _normalise(_add_vectors(self.kind_counts, *(each.kinds for each in live)))
        self.broad = _normalise(_add_vectors(self.broad_counts, *(each.broad for each in live)))

    def count_removed(self, removed: EditPosterior) -> None:
        self.kind_counts = _add_vectors(self.kind_counts, removed.kinds)
        self.broad_counts = _add_vectors(self.broad_counts, removed.broad)


@dataclass
class RewardMean:
    """The running mean of the trials with an edit on, or of those with it off."""

    count: int = 0
    total: float = 0.0

    def describe(self) -> str:
        return f"{self.total / self.count:.2f} in {format_count(self.count, 'trial')}"


@dataclass
class EditSourceTask:
    """A task that an edit was written for, with the evidence about it at that time."""

    intended: float  # P(the edit is meant for this task, of all those that its author saw)
    likelihood: float  # of the task's rollouts until then
    scale: float  # the total posterior weight of its possible fixes, where "nothing" has 1
    odds: float = 0.0  # that the edit fixes it, on that scale


class EarlierEvidence(NamedTuple):
    """An edit's posterior in an earlier run, which has the share `weight` of its prior here."""

    kinds: list[float]
    broad: list[float]
    weight: float

    def mix(self, posterior: Sequence[float], prior: Sequence[float]) -> list[float]:
        pairs = zip(posterior, _normalise(prior), strict=True)
        return [self.weight * old + (1 - self.weight) * new for old, new in pairs]


@dataclass
class EditPosterior:
    """The posterior of one edit's effect on the reward."""

    author: str
    size: int  # the characters that it adds, less those that it removes
    origins: dict[int, EditSourceTask] = field(default_factory=dict)
    trials: int = 0
    trials_on: int = 0
    on: RewardMean = field(default_factory=RewardMean)
    off: RewardMean = field(default_factory=RewardMean)

    kinds: list[float] = field(default_factory=list)  # the posterior over `ODDS_MULTIPLIERS`
    works: float = 0.0  # P(it is not useless)
    general: float = 0.0  # P(it generalises)
    odds: float = 0.0  # that it fixes a task that it was not written for
    broad: list[float] = field(default_factory=list)  # the posterior over `BROAD_COMPONENTS`
    normals: list[tuple[float, float]] = field(default_factory=list)  # each one's mean and SD
    shift: float = 0.0  # the mean of the broad effect
    variance: float = 0.0  # and its variance
    harm: float = 0.0  # P(the broad effect is harmful)
    prior_harm: float = 0.0
    ceiling: float = 1.0  # an upper confidence bound on the broad effect, without the prior

    value: float = 0.0  # its effect on the mean reward
    spread: float = 0.0  # the standard deviation of `value`
    penalty: float = 0.0  # the length penalty
    pays: float = 0.5  # P(net gain), which is P(value > penalty)
    chance: float = 0.5  # its inclusion probability in a trial

    is_inherited: bool = False  # from an earlier run
    earlier: EarlierEvidence | None = None

    def fit_kinds(
        self, prior: OperatorPrior, typical_odds: float, log_likelihoods: Sequence[float]
    ) -> None:
        weights = self.earlier.mix(self.earlier.kinds, prior.kinds) if self.earlier else prior.kinds
        self.kinds = kinds = _posterior(weights, log_likelihoods)
        self.works, self.general = 1 - kinds[USELESS], sum(kinds[GENERAL:])
        multiplier = sum([m * p for m, p in zip(ODDS_MULTIPLIERS, kinds, strict=True)])
        self.odds = typical_odds * multiplier

    def fit_broad(
        self, prior: OperatorPrior, score: float, information: float, levels: RewardLevels
    ) -> None:
        """Update the broad effect from the slope and the curvature of its log-likelihood at 0.

        The wider the gap between the levels, the less room there is for a broad gain, and the
        likelier it is that an edit that fixes nothing does harm.
        """
        upper = score + UPPER_BOUND_Z * information**0.5
        self.ceiling = upper / information if information > 1 else 1
        self.normals, log_likelihoods = [], []
        for mean, sd in BROAD_COMPONENTS:
            precision, weighted_mean = information + sd**-2, score + mean * sd**-2
            self.normals.append((weighted_mean / precision, precision**-0.5))
            fit = weighted_mean**2 / precision - (mean / sd) ** 2 - math.log(precision * sd**2)
            log_likelihoods.append(fit / 2)
        weights, gap = [*prior.broad], levels.gap
        if self.author == REFLECT and self.size > 0:
            harm = self.works * HARM_IF_WORKS + (1 - self.works) * HARM_IF_USELESS
            weights[HARM] *= harm ** min(1.0, 2 * gap * gap)
            weights[HELP] *= min(1.5, 3 * (1 - gap) ** 2) + 0.02
        if self.author == REFLECT and levels.is_additive:
            weights[HELP] *= HELP_IF_ADDITIVE
            weights[NONE] /= HELP_IF_ADDITIVE
        if self.earlier:
            weights = self.earlier.mix(self.earlier.broad, weights)
        self.prior_harm = weights[HARM] / sum(weights)
        self.broad = _posterior(weights, log_likelihoods)
        parts = [*zip(self.broad, self.normals, strict=True)]
        self.shift = sum([p * mean for p, (mean, _) in parts])
        self.variance = sum([p * ((mean - self.shift) ** 2 + sd**2) for p, (mean, sd) in parts])
        self.harm = sum([p * _cdf(-(mean + 0.02) / sd) for p, (mean, sd) in parts])

    def update_value(self, level: float, gains: Sequence[float], penalty: float) -> None:
        """Add the broad effect to `gains`: the mean reward that each kind adds by fixing tasks."""
        kinds = [*zip(self.kinds, gains, strict=True)]
        gain = sum([p * each for p, each in kinds])
        self.value, self.penalty = level * self.shift + gain, penalty
        gain_variance = sum([p * (each - gain) ** 2 for p, each in kinds])
        self.spread = math.sqrt(level**2 * self.variance + gain_variance)
        self.pays = sum(
            p * q * _cdf((level * mean + each - penalty) / (level * sd))
            for p, each in kinds
            for q, (mean, sd) in zip(self.broad, self.normals, strict=True)
        )
        bias = INCLUSION_PER_GAIN * (self.pays - 0.5) + INCLUSION_PER_SHIFT * self.shift
        self.chance = min(MAX_INCLUSION, max(MIN_INCLUSION, 0.5 + bias))

    def evidence(self) -> str:
        """Say what the estimate is, and what it rests on."""
        lines = [
            f"Estimated effect on the mean reward: {self.value:+.3f} (sd {self.spread:.3f}), with "
            f"a chance of {min(self.pays, 0.99):.0%} that it gains enough to keep."
        ]
        on, off, tasks = self.on, self.off, "other tasks" if self.origins else "the tasks"
        if self.origins:
            own = format_count(self.trials - on.count - off.count, "trial")
            sources = format_count(len(self.origins), "task")
            lines.append(f"It was written for {sources}, and had {own} there.")
        if on.count and off.count:
            lines += [
                f"On {tasks}, the mean reward was {on.describe()} with it, and {off.describe()} "
                "without.",
                "Those means mix different tasks and edits, so they can disagree with the "
                "estimate, which allows for both and uses every recent rollout.",
            ]
            return "\n".join(lines)
        if on.count:
            lines.append(f"No trial on {tasks} left it out. With it, they scored {on.describe()}.")
        else:
            lines.append(f"No trial ran it on {tasks}, so none shows that it helps there.")
        basis = "its own tasks, " if self.origins else ""
        lines.append(f"The estimate rests on {basis}rollouts outside trials and a prior for edits.")
        return "\n".join(lines)


def _add_vectors(*rows: Sequence[float]) -> list[float]:
    return [*map(sum, zip(*rows, strict=True))]


def _normalise(weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [weight / total for weight in weights]


def _posterior(prior: Sequence[float], log_likelihoods: Sequence[float]) -> list[float]:
    peak, pairs = max(log_likelihoods), zip(prior, log_likelihoods, strict=True)
    return _normalise([p * math.exp(log - peak) + 1e-300 for p, log in pairs])
