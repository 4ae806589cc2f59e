"""Measures a judge against labels, and corrects a judged gain by them."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from operator import mul
from statistics import NormalDist, fmean
from typing import NamedTuple

from evograft.core.parsing import split_reasoning
from evograft.core.stats import GainEstimate, invert_matrix, t_quantile
from evograft.core.text import one_line

PASS = 0.5  # a score or a label from here up counts as a pass
NOTABLE, MAX_DISAGREEMENTS = 0.3, 20  # the least difference that is listed, and how many are
SHORT, LONG = 20, 20_000  # characters: shorter answers are alike, and a journal cuts longer ones
UNSEEN_BIAS = 0.05  # for each doubling of length, which a few dozen labels can miss
MAX_SLOPE = 3.0  # of labels on scores; a steeper one comes from scores that hardly vary
_RIDGE = 1e-4  # gives a wide interval, and no error, for what the labels cannot identify
_GRID = 400  # steps from a gain of 0 to one of 1


class GradedAnswer(NamedTuple):
    """A judge's score and a label for one answer, both from 0 to 1, and its `log_length`."""

    score: float
    label: float
    length: float


@dataclass(frozen=True)
class Disagreement:
    """A labelled answer that the judge scored differently. Rows count from 1."""

    row: int
    prompt: str
    answer: str
    label: float
    score: float
    feedback: str


@dataclass(frozen=True)
class JudgeAudit:
    """How well a judge agrees with the labels of some `answers`. Intervals are 95% ones.

    Attributes:
        agreement: The share that both pass or both fail. A pass is 0.5 or more.
        kappa: Cohen's, for those passes. None if the judge and the labels never vary.
        length_bias: What twice the length adds to the score of an answer with the same label.
        disagreements: The largest ones, worst first.
    """

    answers: int
    agreement: float
    agreement_interval: tuple[float, float]
    kappa: float | None
    mean_score: float
    mean_label: float
    length_bias: float
    length_bias_interval: tuple[float, float]
    disagreements: tuple[Disagreement, ...] = ()


def log_length(answer: str) -> float:
    """Return the length of what a judge reads of an answer, in doublings."""
    return math.log2(SHORT + min(LONG, len(split_reasoning(answer)[0].strip())))


def measure_agreement(
    graded: Sequence[GradedAnswer], compared: Iterable[Disagreement]
) -> JudgeAudit:
    """Audit a judge by the `graded` answers. `compared` are the same, with their texts."""
    differing = (each for each in compared if abs(each.score - each.label) >= NOTABLE)
    worst = heapq.nlargest(MAX_DISAGREEMENTS, differing, lambda e: abs(e.score - e.label))
    passes = [(each.score >= PASS, each.label >= PASS) for each in graded]
    agreed, count = fmean(a == b for a, b in passes), len(graded)
    scored, labelled = (fmean(side) for side in zip(*passes, strict=True))
    chance = scored * labelled + (1 - scored) * (1 - labelled)
    extra = NormalDist().inv_cdf(0.975) ** 2 / count  # Wilson's interval
    centre = (agreed + extra / 2) / (1 + extra)
    margin = math.sqrt(extra * (agreed * (1 - agreed) + extra / 4)) / (1 + extra)
    bias = JudgeModel(graded).length_bias
    return JudgeAudit(
        count,
        agreed,
        (max(0.0, centre - margin), min(1.0, centre + margin)),
        (agreed - chance) / (1 - chance) if chance < 1 else None,
        fmean(each.score for each in graded),
        fmean(each.label for each in graded),
        bias.mean,
        (bias.low, bias.high),
        tuple(
            replace(e, prompt=one_line(e.prompt, 300), answer=one_line(e.answer, 300))
            for e in worst
        ),
    )


def regression_slope(scores: Sequence[float], labels: Sequence[float]) -> float:
    """Return how far the labels move with the scores, from 0 up. It is 0 if those never vary."""
    mean = fmean(scores)
    centred = [each - mean for each in scores]
    slope = _dot(centred, labels) / max(_dot(centred, centred), _RIDGE)
    return min(MAX_SLOPE, max(0.0, slope))


def prediction_powered_gain(
    judged: GainEstimate, residual: GainEstimate, weight: float, slope: float
) -> GainEstimate:
    """Add the `residual` gain, of labels less `weight` times scores, to that much of `judged`.

    This is prediction-powered inference with a tuned weight (PPI++). The labelled tasks are among
    the judged ones, so the two terms covary where the labels' `slope` is above the weight.
    """
    mean, scale = weight * judged.mean + residual.mean, math.sqrt(weight * (2 * slope - weight))
    below = math.hypot(scale * (judged.mean - judged.low), residual.mean - residual.low)
    above = math.hypot(scale * (judged.high - judged.mean), residual.high - residual.mean)
    return GainEstimate(*(_clip(each, -1) for each in (mean, mean - below, mean + above)))


class JudgeModel:
    """A regression of the judge's score on an answer's label, its length and their product.

    Scores are explained by labels, and not the reverse, because that relation still holds when a
    search changes how good or how long the answers are.
    """

    def __init__(self, graded: Sequence[GradedAnswer]) -> None:
        scores, labels, lengths = zip(*graded, strict=True)
        self._label, self._length = fmean(labels), fmean(lengths)
        self._shortest, self._longest = min(lengths), max(lengths)
        rows = [*map(self._features, labels, lengths)]
        columns, count = [*zip(*rows, strict=True)], len(rows)
        inverse = invert_matrix([[_dot(a, b) for b in columns] for a in columns], _RIDGE)
        moments = [_dot(column, scores) for column in columns]
        self._coefficients = [_dot(line, moments) for line in inverse]
        # The HC3 covariance. Each variance also allows for an error that the labels have missed,
        # since a judge that happened to agree with all of them is not known to be perfect.
        influences = [[_RIDGE * each for each in line] for line in inverse]
        for row, score in zip(rows, scores, strict=True):
            weights = [_dot(line, row) for line in inverse]
            error = (score - _dot(row, self._coefficients)) / max(_RIDGE, 1 - _dot(row, weights))
            deviation = math.sqrt(min(1, error**2) + 1 / count)
            influences.append([deviation * each for each in weights])
        parts = [*zip(*influences, strict=True)]
        self._covariance = [[_dot(a, b) for b in parts] for a in parts]
        self._quantile = t_quantile(max(1, count - len(columns)))

    def _features(self, label: float, length: float) -> tuple[float, ...]:
        label, length = label - self._label, length - self._length
        return 1.0, label, length, label * length

    def _predict(self, contrast: Sequence[float]) -> tuple[float, float]:
        """Return a combination of the coefficients, and the margin of its 95% interval."""
        variance = _dot(contrast, [_dot(line, contrast) for line in self._covariance])
        return _dot(contrast, self._coefficients), self._quantile * math.sqrt(max(0, variance))

    @property
    def length_bias(self) -> GainEstimate:
        """What twice the length adds to the score of an answer with the average label."""
        mean, margin = self._predict((0, 0, 1, 0))
        return GainEstimate(*(_clip(each, -1) for each in (mean, mean - margin, mean + margin)))

    def estimate_label(self, score: float, length: float) -> float:
        """Return the mean label of answers that have this mean score and mean length."""
        bad, good = (self._predict(self._features(label, length))[0] for label in (0, 1))
        return _clip((score - bad) / (good - bad), 0) if good > bad else self._label

    def correct_gain(
        self, baseline: float, judged: GainEstimate, lengths: Sequence[tuple[float, float]]
    ) -> GainEstimate:
        """Return the gains in label that could explain a judged gain, as Fieller's interval does.

        `baseline` is the start's score, and `lengths` has those of both answers to each task.
        """
        before, after = (sorted(side) for side in zip(*lengths, strict=True))
        old, new = fmean(before), fmean(after)
        start = self.estimate_label(baseline, old)
        origin = self._features(start, old)
        # The bias may not be linear in the length, and where no label lies it may be anything.
        effect, error = self._predict(_subtract(self._features(start, new), origin))
        doubt = abs(effect) / 2 + error + UNSEEN_BIAS * abs(new - old)
        moves = (self._beyond(a) - self._beyond(b) for a, b in zip(before, after, strict=True))
        doubt += fmean(min(1, abs(each)) for each in moves)
        mean = self.estimate_label(baseline + judged.mean, new) - start

        def is_plausible(gain: float) -> bool:
            expected, margin = self._predict(_subtract(self._features(start + gain, new), origin))
            noise = (
                judged.mean - judged.low if expected < judged.mean else judged.high - judged.mean
            )
            return abs(judged.mean - expected) <= math.hypot(noise, margin) + doubt

        low, high = (
            next(filter(is_plausible, (sign * n / _GRID for n in range(-_GRID, _GRID + 1))), -sign)
            for sign in (1, -1)
        )
        return GainEstimate(mean, min(low, mean), max(high, mean))

    def _beyond(self, length: float) -> float:
        return length - min(self._longest, max(self._shortest, length))


def _clip(value: float, least: float) -> float:
    return float(min(1, max(least, value)))


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return float(sum(map(mul, left, right)))


def _subtract(left: Sequence[float], right: Sequence[float]) -> list[float]:
    return [a - b for a, b in zip(left, right, strict=True)]
