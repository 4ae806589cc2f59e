"""What each edit is worth: one Bayesian model, updated once for each rollout.

    E[reward] = (low + (high - low) * [the task's fixer is on]) * exp(sum of broad effects on)

A task has at most one fixer: nobody, the start, or one edit. An edit has a *reach*, its odds of
being the fixer of a task that it was not written for, and a *broad* effect on every task.
`docs/method.md` gives the reasoning.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

REACH = (0.0, 0.1, 1.0)
REACH_PRIOR = (0.4, 0.3, 0.3)
BROAD = (-0.2, -0.08, 0.0, 0.03, 0.08, 0.2)
BROAD_PRIOR = (0.03, 0.12, 0.65, 0.10, 0.07, 0.03)
TRUST = 10
RENT = 0.004
FADE = 0.9
BROAD_FADE = 0.0
MEMORY = 100
OPENING = 50
CURIOSITY = 15
CURIOSITY2 = 5
PANEL_START = 300
PANEL_PACE = 5
PANEL_MAX = 300
ORIGIN_ODDS = 1.0


@dataclass
class Effect:
    """The evidence about one edit, and what follows from it."""

    origins: tuple[int, ...]
    author: str
    rent: float
    reach_fit: list[float] = field(default_factory=lambda: [0.0] * len(REACH))
    score: float = 0.0
    information: float = 0.0
    credit: dict[int, float] = field(default_factory=dict)
    usual: float = 0.0
    times_on: int = 0
    times_off: int = 0
    reach: list[float] = field(default_factory=list)
    broad: list[float] = field(default_factory=list)
    odds: float = 0.0
    general: float = 0.0
    shift: float = 0.0
    variance: float = 0.0
    harm: float = 0.0
    local: float = 0.0
    value: float = 0.0
    spread: float = 0.0
    pays: float = 0.5


@dataclass
class Case:
    """The evidence about one task: each fixer's likelihood, against nobody's."""

    start: float = 1.0
    edits: dict[int, float] = field(default_factory=dict)
    easy: float = 0.2
    fixed: float = 0.2
    unsolved: float = 0.8
    interest: float = 1.0
    visits: int = 0


@dataclass
class Effects:
    tasks: int
    edits: dict[int, Effect] = field(default_factory=dict)
    panel: dict[int, Case] = field(default_factory=dict)
    enrolled: int = 0
    observed: int = 0
    low: float = 0.3
    high: float = 0.9
    low_count: float = 3.0
    high_count: float = 3.0
    mean: float = 0.5
    recent: float = 0.0
    unsolved: float = 1.0
    unfixed: float = 1.0
    opening: float = 0.0
    error: float = 1.0
    expected_error: float = 1.0
    easy_odds: float = 0.25
    past_reach: list[float] = field(default_factory=lambda: [TRUST * w for w in REACH_PRIOR])
    past_broad: list[float] = field(default_factory=lambda: [TRUST * w for w in BROAD_PRIOR])
    reach_prior: list[float] = field(default_factory=lambda: list(REACH_PRIOR))
    broad_prior: list[float] = field(default_factory=lambda: list(BROAD_PRIOR))

    def __post_init__(self) -> None:
        self._enrol()

    def add(self, edit: int, origins: tuple[int, ...], author: str, size: int) -> None:
        effect = self.edits[edit] = Effect(origins, author, RENT * (1 + size / 2000))
        self._refit(effect)
        odds = effect.odds / effect.general
        for task, case in self.panel.items():
            if task not in origins:
                share = odds * (1 - case.fixed)
                effect.credit[task] = share / (1 + share)
        self._appraise_edit(effect)

    def remove(self, edit: int) -> None:
        effect = self.edits.pop(edit)
        if effect.times_on:
            self.past_reach = _added(self.past_reach, effect.reach)
            self.past_broad = _added(self.past_broad, effect.broad)
        for case in self.panel.values():
            case.edits.pop(edit, None)

    def observe(self, task: int, on: Set[int], chances: Mapping[int, float], y: float) -> float:
        case = self._case(task)
        case.visits += 1
        weights, easy, total = self._fixers(task, case)
        present = easy + sum(w for e, w in weights.items() if e in on)
        scale = math.exp(sum(f.shift * ((e in on) - f.usual) for e, f in self.edits.items()))
        high = min(0.97, self.high * scale)
        low = min(high, max(0.05, self.low * scale))
        p = low + (high - low) * present / total
        noise = min(1, max(0.2, self.error / self.expected_error))
        self.error += (y - p) ** 2
        self.expected_error += p * (1 - p)
        ratio = ((high / low) ** y * ((1 - high) / (1 - low)) ** (1 - y)) ** (1 / noise)
        after = total + (ratio - 1) * present
        pace = 1 / min(MEMORY, self.observed + 1)
        self.recent += pace * (y - self.recent)
        for e, f in self.edits.items():
            k, evidence, w = ratio if e in on else 1, case.edits.get(e, 1.0), weights[e]
            case.edits[e] = min(1e6, (evidence * k) ** FADE)
            f.usual += pace * ((e in on) - f.usual)
            if task not in f.origins:
                was, now = evidence / max(1, total - w), evidence * k / max(1, after - w * k)
                for i in (1, 2):
                    f.reach_fit[i] += math.log((1 + REACH[i] * now) / (1 + REACH[i] * was))
        case.start = min(1e6, (case.start * ratio) ** FADE)
        slopes = []
        for e, chance in chances.items():
            if (g := self.edits.get(e)) and task not in g.origins:
                slopes.append((g, p * ((e in on) - chance)))
                g.times_on += e in on
                g.times_off += e not in on
        spread = noise * p * (1 - p) + sum(f.variance * h * h for f, h in slopes)
        for f, h in slopes:
            f.score += h * (y - p + f.shift * h) / spread - BROAD_FADE * f.score
            f.information += h * h / spread - BROAD_FADE * f.information
        unfixed = (total - present) / after
        self.low_count = min(self.low_count + unfixed, MEMORY)
        self.high_count = min(self.high_count + 1 - unfixed, MEMORY)
        self.low = max(0.05, self.low + unfixed * (y - low) / self.low_count)
        self.high = max(
            self.low + 0.02, min(0.97, self.high + (1 - unfixed) * (y - high) / self.high_count)
        )
        self.observed += 1
        if self.observed <= OPENING:
            self.opening += y
        self._enrol()
        order = list(self.panel)
        for t in [task] + [order[(3 * self.observed + i) % len(order)] for i in range(3)]:
            self._appraise_task(t)
        return max(0.0, unfixed)

    def _enrol(self) -> None:
        due = PANEL_START + self.observed // PANEL_PACE
        while self.enrolled < min(due, self.tasks):
            self._case(self.enrolled)
            self.enrolled += 1

    def _case(self, task: int) -> Case:
        if task not in self.panel:
            if len(self.panel) >= PANEL_MAX:
                oldest = next(iter(self.panel))
                del self.panel[oldest]
                for effect in self.edits.values():
                    effect.credit.pop(oldest, None)
            self.panel[task] = Case()
            if self.observed:
                self._appraise_task(task)
        return self.panel[task]

    def _fixers(self, task: int, case: Case) -> tuple[dict[int, float], float, float]:
        evidence = case.edits
        weights = {
            e: evidence.get(e, 1.0) * (ORIGIN_ODDS if task in f.origins else f.odds)
            for e, f in self.edits.items()
        }
        easy = case.start * self.easy_odds
        return weights, easy, 1 + easy + sum(weights.values())

    def _appraise_task(self, task: int) -> None:
        if (case := self.panel.get(task)) is None:
            return
        weights, easy, total = self._fixers(task, case)
        present, sound, local, broad = easy, easy, 0.0, 0.0
        for e, f in self.edits.items():
            w = weights[e]
            rate = min(0.8, max(0.2, f.pays))
            present += w * rate
            sound += w * (1 - f.harm)
            if task not in f.origins:
                c = f.credit[task] = w / (w + f.general * max(1, total - w))
                local += f.general * (1 - f.general) * c * c * (1 - c)
                broad += f.variance * rate * (1 - rate)
        case.easy, case.fixed, case.unsolved = easy / total, present / total, 1 - sound / total
        gap = self.high - self.low
        p = min(0.97, self.low + gap * case.fixed)
        case.interest = (CURIOSITY * local * gap * gap + broad * p * p) / (p * (1 - p)) + 1e-4

    def insight(self, task: int, on: Set[int], chances: Mapping[int, float]) -> float:
        weights, easy, total = self._fixers(task, self.panel[task])
        present = easy + sum(w for e, w in weights.items() if e in on)
        gap = self.high - self.low
        p = min(0.97, self.low + gap * present / total)
        local = broad = 0.0
        for e, chance in chances.items():
            if (f := self.edits.get(e)) and task not in f.origins:
                w, x = weights[e], e in on
                rest = max(1, total - w)
                swing = w / (w + f.general * rest) * (x - (present - w * x) / rest)
                local += f.general * (1 - f.general) * swing * swing
                broad += f.variance * chance * (1 - chance)
        return (CURIOSITY2 * local * gap * gap + broad * p * p) / (p * (1 - p))

    def refresh(self) -> None:
        reach, broad = self.past_reach, self.past_broad
        for f in self.edits.values():
            reach, broad = _added(reach, f.reach), _added(broad, f.broad)
        self.reach_prior, self.broad_prior = _shares(reach), _shares(broad)
        cases = self.panel.values()
        self.unsolved = sum(c.unsolved for c in cases) / len(cases)
        self.mean = self.low + (self.high - self.low) * sum(c.fixed for c in cases) / len(cases)
        for effect in self.edits.values():
            self._refit(effect)
            self._appraise_edit(effect)
        share = min(
            (sum(c.easy for c in cases) + 0.2) / (len(cases) + 1),
            (self.opening + 1) / (min(self.observed, OPENING) + 2),
        )
        self.easy_odds = share / (1 - share) * (1 + sum(f.odds for f in self.edits.values()))

    def _refit(self, f: Effect) -> None:
        f.reach = _posterior(self.reach_prior, f.reach_fit)
        f.broad = _posterior(
            self.broad_prior, [b * f.score - b * b * f.information / 2 for b in BROAD]
        )
        f.odds = sum(a * w for a, w in zip(REACH, f.reach, strict=True))
        f.general = 1 - f.reach[0] + 1e-12
        pairs = list(zip(BROAD, f.broad, strict=True))
        f.shift = sum(b * w for b, w in pairs)
        f.variance = sum((b - f.shift) ** 2 * w for b, w in pairs)
        f.harm = sum(w for b, w in pairs if b < 0)

    def _appraise_edit(self, f: Effect) -> None:
        mean, g = self.mean, f.general
        gain = f.local = (self.high - self.low) * sum(f.credit.values()) / len(self.panel)
        f.value = mean * f.shift + g * gain
        f.spread = math.sqrt(mean * mean * f.variance + g * abs(1 - g) * gain * gain)
        f.pays = sum(
            w * (g * (mean * b + gain > f.rent) + (1 - g) * (mean * b > f.rent))
            for b, w in zip(BROAD, f.broad, strict=True)
        )


def _added(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [a + b for a, b in zip(first, second, strict=True)]


def _shares(weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [w / total for w in weights]


def _posterior(prior: Sequence[float], fit: Sequence[float]) -> list[float]:
    peak = max(fit)
    return _shares([w * math.exp(x - peak) for w, x in zip(prior, fit, strict=True)])
