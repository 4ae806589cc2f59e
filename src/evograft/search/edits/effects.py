"""What each edit is worth: one Bayesian model, updated once for each rollout.

    E[reward] = (low + (high - low) * [the task's fixer is on]) * exp(sum of broad effects on)

A task has at most one fixer: nobody, the start, or one edit. An edit may *generalise*, and so be
the fixer of tasks that it was not written for. It also has a *broad* effect on every task.
`docs/measurement.md` gives the reasoning.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from evograft.search.edits.effect import REACH, Effect
from evograft.search.edits.levels import Levels

OWN_TASK = 3.0  # an edit's odds of fixing a task that it was written for
PROOF = 1e9  # the cap on a task's evidence, which would overflow in a long run
CURIOSITY = 40  # the worth of learning who generalises, against learning broad effects
KNOWN_COINS = 1 / 3  # once the coins are known, a task's swing counts in full, not on average
PANEL = 300  # tasks with a belief of their own, so that a rollout's cost does not grow with data
PANEL_PACE = 10  # rollouts after which the panel's oldest task gives way to a new one
REVISITS = 2  # other tasks that each rollout brings up to date


@dataclass
class Case:
    """One task. `start` and `edits` hold each fixer's likelihood, against nobody's."""

    start: float = 1.0
    edits: dict[int, float] = field(default_factory=dict)
    visits: int = 0
    easy: float = 0.2  # P(the start is its fixer)
    fixed: float = 0.2  # P(its fixer is on, in a usual trial)
    unsolved: float = 0.8  # P(it has no fixer, or only a harmful one)
    interest: float = 1.0  # how much a rollout on it would teach


@dataclass
class Effects:
    tasks: int
    edits: dict[int, Effect] = field(default_factory=dict)
    panel: dict[int, Case] = field(default_factory=dict)
    levels: Levels = field(default_factory=Levels)
    enrolled: int = 0
    easy_odds: float = 0.25
    mean: float = 0.5  # the reward of a usual trial, over all tasks
    unsolved: float = 1.0  # the share of tasks

    def __post_init__(self) -> None:
        self._enrol()

    def add(self, edit: int, origins: tuple[int, ...], size: int) -> None:
        effect = self.edits[edit] = Effect.of(origins, size)
        effect.refit()
        for task, case in self.panel.items():
            if task not in origins:
                odds = REACH * (1 - case.fixed)
                effect.credit[task] = odds / (1 + odds)
        effect.appraise(self.mean, self.levels.gap / len(self.panel))

    def remove(self, edit: int) -> None:
        del self.edits[edit]
        for case in self.panel.values():
            case.edits.pop(edit, None)

    def observe(
        self, task: int, on: Set[int], chances: Mapping[int, float], reward: float, stride: int
    ) -> None:
        """`chances` holds the edits that a coin switched. Only they learn of broad effects."""
        case, levels = self._case(task), self.levels
        weights, present, total = self._fixers(task, on)
        low, high = levels.scaled(
            sum([effect.shift * ((e in on) - effect.usual) for e, effect in self.edits.items()])
        )
        expected = low + (high - low) * present / total
        ratio = levels.likelihood_ratio(reward, low, high)
        after = total + (ratio - 1) * present
        for e, effect in self.edits.items():
            factor, evidence, weight = ratio if e in on else 1, case.edits.get(e, 1.0), weights[e]
            case.edits[e] = min(PROOF, evidence * factor)
            effect.usual += levels.pace * ((e in on) - effect.usual)
            if task not in effect.origins:
                was = evidence / _rest(total, weight)
                now = evidence * factor / _rest(after, weight * factor)
                effect.generality += math.log((1 + REACH * now) / (1 + REACH * was))
        case.start = min(PROOF, case.start * ratio)
        case.visits += 1
        self._learn_broad(task, on, chances, reward, expected)
        levels.observe(reward, expected, low, high, (total - present) / after)
        self._enrol()
        if levels.count % stride == 0:
            order = list(self.panel)
            for i in range(REVISITS):
                self._appraise(order[(REVISITS * (levels.count // stride) + i) % len(order)])
        if task in self.panel:
            self._appraise(task)

    def _learn_broad(
        self, task: int, on: Set[int], chances: Mapping[int, float], reward: float, expected: float
    ) -> None:
        """Regresses what the fixers leave unexplained on the coins."""
        slopes = []
        for e, chance in chances.items():
            if (effect := self.edits.get(e)) and task not in effect.origins:
                slopes.append((effect, expected * ((e in on) - chance)))
                arm = effect.on if e in on else effect.off
                arm.count, arm.total = arm.count + 1, arm.total + reward
        variance = self.levels.noise * expected * (1 - expected)
        variance += sum([effect.variance * slope * slope for effect, slope in slopes])
        for effect, slope in slopes:
            effect.score += slope * (reward - expected + effect.shift * slope) / variance
            effect.information += slope * slope / variance

    def refresh(self) -> None:
        """Bring every edit's value up to date with its evidence."""
        cases, size, levels = self.panel.values(), len(self.panel), self.levels
        self.unsolved = sum([case.unsolved for case in cases]) / size
        self.mean = levels.low + levels.gap * sum([case.fixed for case in cases]) / size
        for effect in self.edits.values():
            effect.refit()
            effect.appraise(self.mean, levels.gap / size)
        # Without the cap, the start would be credited with what the edits fix.
        easy = min((sum([case.easy for case in cases]) + 0.2) / (size + 1), levels.opening)
        self.easy_odds = easy / (1 - easy) * (1 + sum([e.odds for e in self.edits.values()]))

    def insight(self, task: int, on: Set[int], chances: Mapping[int, float]) -> float:
        """How much a rollout of this task would teach, with just these edits on."""
        weights, present, total = self._fixers(task, on)
        local = broad = 0.0
        for e, chance in chances.items():
            if (effect := self.edits.get(e)) and task not in effect.origins:
                weight, general = weights[e], effect.general
                rest = _rest(total, weight)
                swing = 1 - (present - weight) / rest if e in on else present / rest
                swing *= weight / (weight + general * rest)
                local += general * (1 - general) * swing * swing
                broad += effect.variance * chance * (1 - chance)
        return self._worth(present / total, local * KNOWN_COINS, broad)

    def _appraise(self, task: int) -> None:
        case = self.panel[task]
        weights, easy, total = self._fixers(task, frozenset())
        present, sound, local, broad = easy, easy, 0.0, 0.0
        for e, effect in self.edits.items():
            weight, general, chance = weights[e], effect.general, effect.chance
            present += weight * chance
            sound += weight * (1 - effect.harm**2)  # a mere suspicion costs little
            if task not in effect.origins:
                credit = effect.credit[task] = weight / (weight + general * _rest(total, weight))
                local += general * (1 - general) * credit * credit * (1 - credit)
                broad += effect.variance * chance * (1 - chance)
        case.easy, case.fixed, case.unsolved = easy / total, present / total, 1 - sound / total
        case.interest = self._worth(case.fixed, local, broad) + 1e-4

    def _worth(self, fixed: float, local: float, broad: float) -> float:
        """The expected fall in the variance of the edits' values, up to a constant."""
        gap = self.levels.gap
        p = self.levels.low + gap * fixed
        return (CURIOSITY * local * gap * gap + broad * p * p) / (p * (1 - p))

    def _fixers(self, task: int, on: Set[int]) -> tuple[dict[int, float], float, float]:
        """Posterior weights, with nobody's at 1: each edit's, those that are on, and all."""
        case = self.panel[task]
        evidence = case.edits
        weights = {
            e: evidence.get(e, 1.0) * (OWN_TASK if task in effect.origins else effect.odds)
            for e, effect in self.edits.items()
        }
        easy = case.start * self.easy_odds
        present = easy + sum([weight for e, weight in weights.items() if e in on])
        return weights, present, 1 + easy + sum(weights.values())

    def _enrol(self) -> None:
        while self.enrolled < min(self.tasks, PANEL + self.levels.count // PANEL_PACE):
            self._case(self.enrolled)
            self.enrolled += 1

    def _case(self, task: int) -> Case:
        if task not in self.panel:
            if len(self.panel) >= PANEL:
                del self.panel[oldest := next(iter(self.panel))]
                for effect in self.edits.values():
                    effect.credit.pop(oldest, None)
            self.panel[task] = Case()
            if self.levels.count:
                self._appraise(task)
        return self.panel[task]


def _rest(total: float, weight: float) -> float:
    """The other fixers' weight. It includes nobody's, which rounding could lose."""
    return total - weight if total - weight > 1 else 1.0
