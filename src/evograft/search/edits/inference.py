"""The estimators of the effect model: mean-field updates for fixes, and two regressions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from evograft.core.stats import invert_matrix
from evograft.search.edits.posterior import (
    MEMORISES,
    MIN_NOISE,
    ODDS_MULTIPLIERS,
    EditPosterior,
    EditSourceTask,
    FixProbabilities,
    OperatorPrior,
    RewardLevels,
    TaskPosterior,
)

Tasks = Mapping[int, TaskPosterior]
Edits = Mapping[int, EditPosterior]

P_FIX_INTENDED = 0.9  # that an edit that works fixes the task that it is meant for
MAX_P_FIX = 0.95  # that it fixes one of its source tasks, before that task's rollouts are counted
MAX_SCALE = 3.0
PRIOR_ODDS, PRIOR_ODDS_SIGMA = 0.4, 1.0  # the median and the sigma of a log-normal prior
ODDS_STEPS = 1, 0.5, 0.8, 1.25, 2  # the factors that the line search tries

LIKELY_FIX = 0.2  # above this probability, an edit is treated as a task's fix
MODEL_ERROR = 0.03  # the SD of a reward even without noise, since effects do not add up exactly
NARROW_MODEL_ERROR = 0.4
DISPERSION_PRIOR_ROWS = 4

MIN_DEGREES_OF_FREEDOM = 6
MAX_ADDITIVE_EDITS = 64  # with more, solving would be slow, and each effect too small to detect
RIDGE = 0.1  # a penalty in units of rollouts, which the returned estimates leave out
DESIGN_EFFECT = 1.5  # inflates the variances: rollouts of one task share an edit's effect on it


@dataclass(slots=True)
class _FixOddsSums:
    """One task's odds of being fixed, summed over the edits. Each sum has 1 for "nothing"."""

    start: float
    prior: float = 1.0
    posterior: float = 1.0

    @property
    def likelihood(self) -> float:
        return self.start + self.posterior / self.prior


@dataclass
class FixAttributionModel:
    """Infers which edit fixes which task, by mean-field updates of one edit at a time.

    A priori, the start fixes a task with probability `easy`. Otherwise each edit does, at its own
    odds against nothing doing so.
    """

    easy: float = 0.2
    odds: float = PRIOR_ODDS  # that a typical edit that generalises fixes a task

    def probabilities(self, index: int, task: TaskPosterior, edits: Edits) -> FixProbabilities:
        odds = {
            number: each.origins[index].odds if index in each.origins else each.odds
            for number, each in edits.items()
        }
        start = self._start_odds(task) * (1 + sum(odds.values()))
        for number, ratio in task.edits.items():
            odds[number] *= ratio
        total = 1 + start + sum(odds.values())
        return FixProbabilities({number: x / total for number, x in odds.items()}, start / total)

    def add_edit(
        self, edit: EditPosterior, prior: OperatorPrior, sources: Tasks, edits: Edits
    ) -> None:
        """Give a new edit its source tasks. It is likelier meant for one that nothing else fixes.

        Those tasks were selected for failing, so only their later rollouts count as evidence.
        """
        sums = self._sum_odds(sources, edits)
        scales = {index: each.likelihood * each.prior for index, each in sums.items()}
        total = sum([1 / scale for scale in scales.values()])
        for index, scale in scales.items():
            likelihood, intended = sums[index].likelihood, 1 / scale / total
            edit.origins[index] = EditSourceTask(intended, likelihood, min(MAX_SCALE, scale))
        self._fit_edit(edit, prior, [], dict.fromkeys(sources, 1.0), 2 + len(edits) / 2)

    def fit(self, tasks: Tasks, edits: Edits, priors: Mapping[str, OperatorPrior]) -> None:
        sums = self._sum_odds(tasks, edits)
        for number, edit in edits.items():
            _add_odds(sums, tasks, number, edit, -1)
            others, own = [], dict.fromkeys(edit.origins, 1.0)
            for index, each in sums.items():
                ratio = tasks[index].edits.get(number, 1.0)
                if source := edit.origins.get(index):
                    ratio = ratio * source.likelihood / each.likelihood
                    own[index] = P_FIX_INTENDED * ratio + 1 - P_FIX_INTENDED
                else:
                    others.append((each, ratio))
            total = 1 + sum([each.odds for each in edits.values()])
            self._fit_edit(edit, priors[edit.author], others, own, total)
            _add_odds(sums, tasks, number, edit, 1)
        self._fit_typical_odds(tasks, edits, sums)

    def _fit_edit(
        self,
        edit: EditPosterior,
        prior: OperatorPrior,
        others: Sequence[tuple[_FixOddsSums, float]],
        own: Mapping[int, float],
        total: float,
    ) -> None:
        """Update one edit's kind, and its odds of fixing each source task.

        An edit that works fixes one source task, and one that generalises may fix more. `own` and
        `others` hold the likelihood ratio that it fixes each source task and each other task.
        `total` is the sum of all edits' odds, plus 1.
        """
        on_others: list[float] = []
        on_all = []
        for kind, multiplier in enumerate(ODDS_MULTIPLIERS):
            odds = self.odds * multiplier
            terms = [s.start + (s.posterior + odds * x) / (s.prior + odds) for s, x in others]
            on_others.append(sum(map(math.log, terms)))
            more = {task: 1 + odds / (total + odds) * (ratio - 1) for task, ratio in own.items()}
            meant = sum([s.intended * own[task] / more[task] for task, s in edit.origins.items()])
            on_own = math.log(meant or 1) + sum(map(math.log, more.values()))
            on_all.append(on_others[-1] + on_own * (kind >= MEMORISES))
        edit.fit_kinds(prior, self.odds, on_others)
        works = edit.works  # without the source tasks, whose rollouts must not count twice
        edit.fit_kinds(prior, self.odds, on_all)
        meant = sum([source.intended * own[task] for task, source in edit.origins.items()])
        by_generalising = edit.odds / (total + edit.odds) * (len(own) > 1)
        for task, source in edit.origins.items():
            rest = works * (meant + source.intended * (1 - own[task])) + 1 - works
            p = min(MAX_P_FIX, P_FIX_INTENDED * works * source.intended / rest + by_generalising)
            source.odds = source.scale * p / (1 - p)

    def _fit_typical_odds(self, tasks: Tasks, edits: Edits, sums: dict[int, _FixOddsSums]) -> None:
        """Update `odds` by a line search. They are small if failures have many causes."""
        rows = []
        for index, each in sums.items():
            ratios = tasks[index].edits
            pairs = [
                (e.odds, ratios.get(n, 1.0)) for n, e in edits.items() if index not in e.origins
            ]
            rows.append((each, sum([w for w, _ in pairs]), sum([w * x for w, x in pairs])))

        def log_posterior(factor: float) -> float:
            terms = [
                s.start + (s.posterior + (factor - 1) * after) / (s.prior + (factor - 1) * before)
                for s, before, after in rows
            ]
            z = math.log(factor * self.odds / PRIOR_ODDS) / PRIOR_ODDS_SIGMA
            return sum(map(math.log, terms)) - z**2 / 2

        factor = max(ODDS_STEPS, key=log_posterior)
        self.odds *= factor
        for edit in edits.values():
            edit.odds *= factor

    def _sum_odds(self, tasks: Tasks, edits: Edits) -> dict[int, _FixOddsSums]:
        sums = {index: _FixOddsSums(self._start_odds(task)) for index, task in tasks.items()}
        for number, edit in edits.items():
            _add_odds(sums, tasks, number, edit, 1)
        return sums

    def _start_odds(self, task: TaskPosterior) -> float:
        return task.start * self.easy / (1 - self.easy)


def _add_odds(
    sums: dict[int, _FixOddsSums], tasks: Tasks, number: int, edit: EditPosterior, sign: int
) -> None:
    """Add an edit's odds to every task's sums, or subtract them if `sign` is -1."""
    for index, each in sums.items():
        odds = sign * (edit.origins[index].odds if index in edit.origins else edit.odds)
        each.prior += odds
        posterior = each.posterior + odds * tasks[index].edits.get(number, 1.0)
        each.posterior = posterior if posterior > 1 else 1.0  # rounding must not lose the 1


def fit_broad_effects(
    tasks: Tasks,
    fixes: Mapping[int, FixProbabilities],
    edits: Edits,
    priors: Mapping[str, OperatorPrior],
    levels: RewardLevels,
    are_narrow: bool,
) -> None:
    """Regress the residuals on whether each edit was included, one edit at a time (backfitting).

    Among many narrow edits, a task's fix is often misattributed. Those errors would look like
    broad effects, and each good edit dropped for one would cause more. So with `are_narrow`, the
    regression allows for a larger model error.
    """
    model_error = NARROW_MODEL_ERROR if are_narrow else MODEL_ERROR
    rows = [
        (index, observation, *error)
        for index, task in tasks.items()
        for observation, error in zip(
            task.observations, task.predict(levels, fixes[index]), strict=True
        )
        if observation.chances
    ]
    residuals = [residual for _, _, residual, _ in rows]
    squares = sum([residual**2 / variance for _, _, residual, variance in rows])
    dispersion = (DISPERSION_PRIOR_ROWS + squares) / (DISPERSION_PRIOR_ROWS + len(rows))
    draws: dict[int, list[tuple[int, float, float, float]]] = {number: [] for number in edits}
    for row, (index, observation, _, variance) in enumerate(rows):
        weight, p_fix = 1 / (variance * dispersion + model_error**2), fixes[index].edits
        for number, inclusion in observation.chances.items():
            # On a task that the edit fixes, its broad effect is confounded with the fix.
            if index not in edits[number].origins or p_fix[number] < LIKELY_FIX:
                draw = (number in observation.on) - inclusion
                draws[number].append((row, observation.level, draw, weight * (1 - p_fix[number])))
    for number, edit in edits.items():
        # Tasks are chosen to suit the draw, so the draws are centred again. Otherwise an error in
        # the levels would look like an effect, and each would amplify the other.
        total = sum([w * level * level for _, level, _, w in draws[number]]) + 1e-9
        mean = sum([w * level * level * draw for _, level, draw, w in draws[number]]) / total
        slopes = [(row, level * (draw - mean), w) for row, level, draw, w in draws[number]]
        curvature = sum([slope * slope * w for _, slope, w in slopes])
        score = sum([residuals[row] * slope * w for row, slope, w in slopes])
        before = edit.shift
        edit.fit_broad(priors[edit.author], score + before * curvature, curvature, levels)
        for row, slope, _ in slopes:
            residuals[row] -= (edit.shift - before) * slope


class AdditiveRegressionFit(NamedTuple):
    noise: float  # the residual variance
    edits: dict[int, tuple[float, float]]  # the slope and curvature of each log-likelihood at 0


def fit_additive(tasks: Tasks, edits: Edits, level: float) -> AdditiveRegressionFit | None:
    """Fit the model for partial credit, in which each edit adds its own part to a task's reward.

    It is a ridge regression on the differences between rollouts of one task. At temperature 0
    those are exact, so the only noise is that an edit adds more to some tasks than to others.
    Effects are relative to `level`. Returns None if there are too few differences.
    """
    if len(edits) > MAX_ADDITIVE_EDITS:
        return None
    column = {number: i for i, number in enumerate(edits)}
    own = {(number, *each.origins) for number, each in edits.items() if len(each.origins) == 1}
    gram = [[RIDGE * (i == j) for j in column.values()] for i in column.values()]
    moments, squares, freedom = [0.0] * len(column), 0.0, 0
    for index, task in tasks.items():
        # A repeat is no new evidence, and nor is the one task that an edit was written for.
        rows = dict.fromkeys(
            (observation.on, observation.reward - level * observation.dropped)
            for observation in task.observations
            if not any((number, index) in own for number in observation.on)
        )
        if len(rows) < 2:
            continue
        sets, mean = [on for on, _ in rows], sum([reward for _, reward in rows]) / len(rows)
        varied = sorted(frozenset.union(*sets) - frozenset.intersection(*sets))
        shares = [sum([number in on for on in sets]) / len(sets) for number in varied]
        for on, reward in rows:
            xs = [(column[n], (n in on) - share) for n, share in zip(varied, shares, strict=True)]
            squares += (reward - mean) ** 2
            for i, x in xs:
                moments[i] += x * (reward - mean)
                for j, y in xs:
                    gram[i][j] += x * y
        freedom += len(rows) - 1
    inverse = invert_matrix(gram)
    effects = [sum([a * b for a, b in zip(row, moments, strict=True)]) for row in inverse]
    residual_freedom = freedom - sum([1 - RIDGE * row[i] for i, row in enumerate(inverse)])
    if residual_freedom < MIN_DEGREES_OF_FREEDOM:
        return None
    explained = sum([b * (m + RIDGE * b) for b, m in zip(effects, moments, strict=True)])
    noise = max(MIN_NOISE, (squares - explained) / residual_freedom)
    scale = level / (noise * DESIGN_EFFECT)
    likelihoods = {
        n: (scale * effects[i] / inverse[i][i], scale * level * max(0.0, 1 / inverse[i][i] - RIDGE))
        for n, i in column.items()
    }
    return AdditiveRegressionFit(noise, likelihoods)
