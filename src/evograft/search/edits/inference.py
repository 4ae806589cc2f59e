"""The estimators of the effect model: mean-field updates and two regressions.

Infers which edit fixes which task, by mean-field updates of one edit at a time.

Before a task's rollouts are counted, the start fixes it with probability `easy`. Otherwise each
edit does, at its own odds against nothing doing so.

The model for partial credit: each edit adds its own part to a task's reward.

It is a linear regression on the differences between rollouts of one task. At temperature 0 those
are exact, so the only noise is that an edit adds more to some tasks than to others.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from evograft.search.edits.posterior import (
    MEMORISES,
    REACHES,
    EditPosterior,
    EditSourceTask,
    FixProbabilities,
    OperatorPrior,
    RewardLevels,
    TaskPosterior,
)

SUCCESS = 0.9  # the chance that an edit that works fixes the task that it is meant for
SUREST = 0.95  # that it fixes one of its own tasks, before that task's rollouts are counted
LARGEST_SCALE = 3.0
USUAL_ODDS, ODDS_SPREAD = 0.4, 1.0  # the median and the sigma of a log-normal prior
ODDS_STEPS = 1, 0.5, 0.8, 1.25, 2

LIKELY_FIX = 0.2  # an edit's share of a task, past which it may well be what fixes it
MODEL_ERROR = 0.03  # in a reward, even without noise: effects do not add up exactly
NARROW_MODEL_ERROR = 0.4
PRIOR_ROWS = 4

FEWEST_FREE = 6  # degrees of freedom
MOST_EDITS = 64  # with more, solving would be slow, and each has too small a part to tell
RIDGE = 0.1  # rollouts' worth of belief that an edit does nothing, which the estimates leave out
DESIGN_EFFECT = 1.5  # on the variances: rollouts of one task share what an edit adds to it


@dataclass(slots=True)
class _FixOddsSums:
    """One task's. The sums over the edits count nothing's weight of 1 too."""

    start: float
    prior: float = 1.0
    posterior: float = 1.0

    @property
    def likelihood(self) -> float:
        return self.start + self.posterior / self.prior


@dataclass
class FixAttributionModel:
    easy: float = 0.2  # the share of tasks that the start solves
    odds: float = USUAL_ODDS  # that a usual general edit fixes a task

    def shares(
        self, task: int, case: TaskPosterior, edits: Mapping[int, EditPosterior]
    ) -> FixProbabilities:
        weights = {
            number: each.origins[task].odds if task in each.origins else each.odds
            for number, each in edits.items()
        }
        start = self._start(case) * (1 + sum(weights.values()))
        for number, evidence in case.edits.items():
            weights[number] *= evidence
        total = 1 + start + sum(weights.values())
        return FixProbabilities(
            {number: weight / total for number, weight in weights.items()}, start / total
        )

    def introduce(
        self,
        effect: EditPosterior,
        prior: OperatorPrior,
        cases: Mapping[int, TaskPosterior],
        edits: Mapping[int, EditPosterior],
    ) -> None:
        """Give a new edit its origins. It is likelier meant for a task that nothing else fixes.

        Those tasks were chosen for failing, so only their later rollouts count as evidence.
        """
        weights = self._weights(cases, edits)
        scales = {task: each.likelihood * each.prior for task, each in weights.items()}
        total = sum([1 / scale for scale in scales.values()])
        for task, scale in scales.items():
            likelihood, intended = weights[task].likelihood, 1 / scale / total
            effect.origins[task] = EditSourceTask(intended, likelihood, min(LARGEST_SCALE, scale))
        self._fit_edit(effect, prior, [], dict.fromkeys(cases, 1.0), 2 + len(edits) / 2)

    def fit(
        self,
        cases: Mapping[int, TaskPosterior],
        edits: Mapping[int, EditPosterior],
        priors: Mapping[str, OperatorPrior],
    ) -> None:
        weights = self._weights(cases, edits)
        for number, effect in edits.items():
            _count(weights, cases, number, effect, -1)
            others, own = [], dict.fromkeys(effect.origins, 1.0)
            for task, each in weights.items():
                evidence = cases[task].edits.get(number, 1.0)
                if origin := effect.origins.get(task):
                    ratio = evidence * origin.likelihood / each.likelihood
                    own[task] = SUCCESS * ratio + 1 - SUCCESS
                else:
                    others.append((each, evidence))
            total = 1 + sum([each.odds for each in edits.values()])
            self._fit_edit(effect, priors[effect.author], others, own, total)
            _count(weights, cases, number, effect, 1)
        self._fit_odds(cases, edits, weights)

    def _fit_edit(
        self,
        effect: EditPosterior,
        prior: OperatorPrior,
        others: Sequence[tuple[_FixOddsSums, float]],
        own: Mapping[int, float],
        total: float,
    ) -> None:
        """An edit that works fixes one of its own tasks, and a general one may fix more.

        `own` holds the likelihood ratio that it fixes each. `total` is all edits' odds, plus 1.
        """
        apart: list[float] = []
        together = []
        for kind, reach in enumerate(REACHES):
            odds = self.odds * reach
            terms = [w.start + (w.posterior + odds * x) / (w.prior + odds) for w, x in others]
            apart.append(sum(map(math.log, terms)))
            more = {task: 1 + odds / (total + odds) * (ratio - 1) for task, ratio in own.items()}
            meant = sum([o.intended * own[task] / more[task] for task, o in effect.origins.items()])
            works = math.log(meant or 1) + sum(map(math.log, more.values()))
            together.append(apart[-1] + works * (kind >= MEMORISES))
        effect.fit_kinds(prior, self.odds, apart)
        works = effect.works  # leaving out its own tasks, whose rollouts must not count twice
        effect.fit_kinds(prior, self.odds, together)
        meant = sum([origin.intended * own[task] for task, origin in effect.origins.items()])
        by_reach = effect.odds / (total + effect.odds) * (len(own) > 1)
        for task, origin in effect.origins.items():
            rest = works * (meant + origin.intended * (1 - own[task])) + 1 - works
            chance = min(SUREST, SUCCESS * works * origin.intended / rest + by_reach)
            origin.odds = origin.scale * chance / (1 - chance)

    def _fit_odds(
        self,
        cases: Mapping[int, TaskPosterior],
        edits: Mapping[int, EditPosterior],
        weights: dict[int, _FixOddsSums],
    ) -> None:
        """The scale that all general edits share: small where there are many causes of failure."""
        rows = []
        for task, each in weights.items():
            evidence = cases[task].edits
            pairs = [
                (e.odds, evidence.get(n, 1.0)) for n, e in edits.items() if task not in e.origins
            ]
            rows.append((each, sum([w for w, _ in pairs]), sum([w * x for w, x in pairs])))

        def log_posterior(factor: float) -> float:
            terms = [
                w.start + (w.posterior + (factor - 1) * after) / (w.prior + (factor - 1) * before)
                for w, before, after in rows
            ]
            distance = math.log(factor * self.odds / USUAL_ODDS) / ODDS_SPREAD
            return sum(map(math.log, terms)) - distance**2 / 2

        factor = max(ODDS_STEPS, key=log_posterior)
        self.odds *= factor
        for effect in edits.values():
            effect.odds *= factor

    def _weights(
        self, cases: Mapping[int, TaskPosterior], edits: Mapping[int, EditPosterior]
    ) -> dict[int, _FixOddsSums]:
        weights = {task: _FixOddsSums(self._start(case)) for task, case in cases.items()}
        for number, effect in edits.items():
            _count(weights, cases, number, effect, 1)
        return weights

    def _start(self, case: TaskPosterior) -> float:
        return case.start * self.easy / (1 - self.easy)


def _count(
    weights: dict[int, _FixOddsSums],
    cases: Mapping[int, TaskPosterior],
    number: int,
    effect: EditPosterior,
    sign: int,
) -> None:
    """Add an edit to the sums, or take it out. Rounding must not lose nothing's weight."""
    for task, each in weights.items():
        odds = sign * (effect.origins[task].odds if task in effect.origins else effect.odds)
        each.prior += odds
        posterior = each.posterior + odds * cases[task].edits.get(number, 1.0)
        each.posterior = posterior if posterior > 1 else 1.0


def fit_broad(
    cases: Mapping[int, TaskPosterior],
    shares: Mapping[int, FixProbabilities],
    edits: Mapping[int, EditPosterior],
    priors: Mapping[str, OperatorPrior],
    levels: RewardLevels,
    are_narrow: bool,
) -> None:
    """Each edit in turn, on what the fixes and the other edits leave unexplained.

    Among many narrow edits, a task's fix is often mistaken. Those errors would pass for broad
    effects, and each good edit that was dropped for one would cause more.
    """
    model_error = NARROW_MODEL_ERROR if are_narrow else MODEL_ERROR
    rows = [
        (task, observation, *error)
        for task, case in cases.items()
        for observation, error in zip(
            case.observations, case.predict(levels, shares[task]), strict=True
        )
        if observation.chances
    ]
    residuals = [residual for _, _, residual, _ in rows]
    squares = sum([residual**2 / variance for _, _, residual, variance in rows])
    dispersion = (PRIOR_ROWS + squares) / (PRIOR_ROWS + len(rows))
    draws: dict[int, list[tuple[int, float, float, float]]] = {number: [] for number in edits}
    for row, (task, observation, _, variance) in enumerate(rows):
        weight, share = 1 / (variance * dispersion + model_error**2), shares[task].edits
        for number, chance in observation.chances.items():
            # A task that the edit fixes cannot tell its broad effect from the fix.
            if task not in edits[number].origins or share[number] < LIKELY_FIX:
                draw = (number in observation.on) - chance
                draws[number].append((row, observation.level, draw, weight * (1 - share[number])))
    for number, effect in edits.items():
        # Tasks are chosen to suit the draw, so draws are centred again. Otherwise an error in the
        # levels would pass for an effect, and the two would feed each other.
        total = sum([w * level * level for _, level, _, w in draws[number]]) + 1e-9
        mean = sum([w * level * level * draw for _, level, draw, w in draws[number]]) / total
        slopes = [(row, level * (draw - mean), w) for row, level, draw, w in draws[number]]
        curvature = sum([slope * slope * w for _, slope, w in slopes])
        score = sum([residuals[row] * slope * w for row, slope, w in slopes])
        before = effect.shift
        effect.fit_broad(priors[effect.author], score + before * curvature, curvature, levels)
        for row, slope, _ in slopes:
            residuals[row] -= (effect.shift - before) * slope


class EffectLikelihood(NamedTuple):
    """The slope and the curvature, at 0, of an edit's log-likelihood."""

    score: float
    information: float


class AdditiveRegressionFit(NamedTuple):
    noise: float
    edits: dict[int, EffectLikelihood]


def fit_additive(
    cases: Mapping[int, TaskPosterior], edits: Mapping[int, EditPosterior], level: float
) -> AdditiveRegressionFit | None:
    """Effects are relative to `level`. None while there are too few differences."""
    if len(edits) > MOST_EDITS:
        return None
    place = {number: i for i, number in enumerate(edits)}
    own = {(number, *each.origins) for number, each in edits.items() if len(each.origins) == 1}
    gram = [[RIDGE * (i == j) for j in place.values()] for i in place.values()]
    moments, squares, free = [0.0] * len(place), 0.0, 0
    for task, case in cases.items():
        # A repeat is no new evidence, and nor is the one task that an edit was written for.
        rows = dict.fromkeys(
            (observation.on, observation.reward - level * observation.dropped)
            for observation in case.observations
            if not any((number, task) in own for number in observation.on)
        )
        if len(rows) < 2:
            continue
        sets, mean = [on for on, _ in rows], sum([reward for _, reward in rows]) / len(rows)
        varied = sorted(frozenset.union(*sets) - frozenset.intersection(*sets))
        shares = [sum([number in on for on in sets]) / len(sets) for number in varied]
        for on, reward in rows:
            xs = [(place[n], (n in on) - share) for n, share in zip(varied, shares, strict=True)]
            squares += (reward - mean) ** 2
            for i, x in xs:
                moments[i] += x * (reward - mean)
                for j, y in xs:
                    gram[i][j] += x * y
        free += len(rows) - 1
    inverse = _inverse(gram)
    effects = [sum([a * b for a, b in zip(row, moments, strict=True)]) for row in inverse]
    if (left := free - sum([1 - RIDGE * row[i] for i, row in enumerate(inverse)])) < FEWEST_FREE:
        return None
    explained = sum([b * (m + RIDGE * b) for b, m in zip(effects, moments, strict=True)])
    noise = max(1e-4, (squares - explained) / left)
    scale = level / (noise * DESIGN_EFFECT)
    estimates = {
        number: EffectLikelihood(
            scale * effects[i] / inverse[i][i],
            scale * level * max(0.0, 1 / inverse[i][i] - RIDGE),
        )
        for number, i in place.items()
    }
    return AdditiveRegressionFit(noise, estimates)


def _inverse(matrix: list[list[float]]) -> list[list[float]]:
    """Of a positive definite matrix, by Gauss-Jordan elimination. The core has no dependencies."""
    size = len(matrix)
    rows = [[*row, *(float(i == j) for j in range(size))] for i, row in enumerate(matrix)]
    for i in range(size):
        rows[i] = pivot = [x / rows[i][i] for x in rows[i]]
        for j, row in enumerate(rows):
            if j != i and (factor := row[i]):
                rows[j] = [x - factor * y for x, y in zip(row, pivot, strict=True)]
    return [row[size:] for row in rows]
