"""Infers which edit fixes which task, by mean-field updates of one edit at a time.

Before a task's rollouts are counted, the start fixes it with probability `easy`. Otherwise each
edit does, at its own odds against nothing doing so.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from evograft.search.edits.cases import Case, Shares
from evograft.search.edits.effect import MEMORISES, REACHES, Effect, Origin, Prior

SUCCESS = 0.9  # the chance that an edit that works fixes the task that it is meant for
SUREST = 0.95  # that it fixes one of its own tasks, before that task's rollouts are counted
LARGEST_SCALE = 3.0
USUAL_ODDS, ODDS_SPREAD = 0.4, 1.0  # the median and the sigma of a log-normal prior
ODDS_STEPS = 1, 0.5, 0.8, 1.25, 2


@dataclass(slots=True)
class _Weights:
    """One task's. The sums over the edits count nothing's weight of 1 too."""

    start: float
    prior: float = 1.0
    posterior: float = 1.0

    @property
    def likelihood(self) -> float:
        return self.start + self.posterior / self.prior


@dataclass
class Fixes:
    easy: float = 0.2  # the share of tasks that the start solves
    odds: float = USUAL_ODDS  # that a usual general edit fixes a task

    def shares(self, task: int, case: Case, edits: Mapping[int, Effect]) -> Shares:
        weights = {
            number: each.origins[task].odds if task in each.origins else each.odds
            for number, each in edits.items()
        }
        start = self._start(case) * (1 + sum(weights.values()))
        for number, evidence in case.edits.items():
            weights[number] *= evidence
        total = 1 + start + sum(weights.values())
        return Shares({number: weight / total for number, weight in weights.items()}, start / total)

    def introduce(
        self, effect: Effect, prior: Prior, cases: Mapping[int, Case], edits: Mapping[int, Effect]
    ) -> None:
        """Give a new edit its origins. It is likelier meant for a task that nothing else fixes.

        Those tasks were chosen for failing, so only their later rollouts count as evidence.
        """
        weights = self._weights(cases, edits)
        scales = {task: each.likelihood * each.prior for task, each in weights.items()}
        total = sum([1 / scale for scale in scales.values()])
        for task, scale in scales.items():
            likelihood, intended = weights[task].likelihood, 1 / scale / total
            effect.origins[task] = Origin(intended, likelihood, min(LARGEST_SCALE, scale))
        self._fit_edit(effect, prior, [], dict.fromkeys(cases, 1.0), 2 + len(edits) / 2)

    def fit(
        self, cases: Mapping[int, Case], edits: Mapping[int, Effect], priors: Mapping[str, Prior]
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
        effect: Effect,
        prior: Prior,
        others: Sequence[tuple[_Weights, float]],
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
        self, cases: Mapping[int, Case], edits: Mapping[int, Effect], weights: dict[int, _Weights]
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
        self, cases: Mapping[int, Case], edits: Mapping[int, Effect]
    ) -> dict[int, _Weights]:
        weights = {task: _Weights(self._start(case)) for task, case in cases.items()}
        for number, effect in edits.items():
            _count(weights, cases, number, effect, 1)
        return weights

    def _start(self, case: Case) -> float:
        return case.start * self.easy / (1 - self.easy)


def _count(
    weights: dict[int, _Weights], cases: Mapping[int, Case], number: int, effect: Effect, sign: int
) -> None:
    """Add an edit to the sums, or take it out. Rounding must not lose nothing's weight."""
    for task, each in weights.items():
        odds = sign * (effect.origins[task].odds if task in effect.origins else effect.odds)
        each.prior += odds
        posterior = each.posterior + odds * cases[task].edits.get(number, 1.0)
        each.posterior = posterior if posterior > 1 else 1.0
