"""Corrects the judged scores of a run by the user's labels, and says what those showed."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from evograft.core.calibration import (
    GradedAnswer,
    JudgeAudit,
    JudgeModel,
    prediction_powered_gain,
    regression_slope,
)
from evograft.core.stats import GainEstimate, Verdict
from evograft.core.text import format_count, one_line
from evograft.engine.balance import PairedScores

LONGER = 0.5  # doublings of the mean length, from which a result may be padded
WIDER = 1.3  # its lower margin is then about that of a 99% interval

Pair = tuple[float, float]
"""A value for the start's answer to a task, and for the result's."""


@dataclass(frozen=True)
class Correction:
    """Says that `labels` corrected a result's scores and verdict, and keeps the judge's own.

    With the method "sample", they are of a random sample of this result's sealed answers and the
    start's, of whose tasks `skipped` were left blank. With "calibration", they are of others.
    """

    method: Literal["sample", "calibration"]
    labels: int
    baseline_reward: float
    final_reward: float
    gain_interval: tuple[float, float]
    verdict: Verdict
    skipped: int = 0


def correct_by_sample(
    judged: PairedScores,
    lengths: Sequence[Pair],
    scores: Mapping[int, Pair],
    labels: Mapping[int, Pair],
    compare: Callable[[Mapping[int, Pair]], PairedScores],
) -> PairedScores:
    """Correct `judged` by the `labels` of a random sample of the tasks that have `scores`.

    `compare` gives the means and the gain of any pairs, with their tasks' groups and weights.
    """
    alone = compare(labels)
    gain, baseline = alone.gain, alone.baseline
    if len(labels) < len(scores):
        gains = ([pairs[n][1] - pairs[n][0] for n in labels] for pairs in (scores, labels))
        weight = min(1.0, slope := regression_slope(*gains))
        residual = compare(
            {
                n: (a - weight * scores[n][0], b - weight * scores[n][1])
                for n, (a, b) in labels.items()
            }
        )
        gain = prediction_powered_gain(judged.gain, residual.gain, weight, slope)
        baseline = weight * judged.baseline + residual.baseline
        baseline = min(max(baseline, 0, -gain.mean), 1, 1 - gain.mean)  # so both lie from 0 to 1
    if alone.gain.mean <= 0:  # the labels themselves contradict a gain
        gain = gain._replace(low=min(gain.low, alone.gain.mean))
    # A search looks for what the judge overrates, so what may be padding needs more evidence.
    is_longer = sum(after - before for before, after in lengths) > LONGER * len(lengths)
    if is_longer and sum(scores[n][1] - labels[n][1] for n in labels) > 0:
        gain = gain._replace(low=max(-1.0, gain.mean - WIDER * (gain.mean - gain.low)))
    return PairedScores(baseline, baseline + gain.mean, gain)


def correct_by_calibration(
    judged: PairedScores, lengths: Sequence[Pair], graded: Sequence[GradedAnswer]
) -> PairedScores:
    """Correct `judged` by labelled answers that are no sample of the sealed ones.

    They say nothing of any other way to please the judge than length. So they can overturn the
    judge's verdict, but never give one that it did not.
    """
    if not graded or not lengths:
        return PairedScores(judged.baseline, judged.final, GainEstimate(judged.gain.mean, -1, 1))
    model = JudgeModel(graded)
    mean, low, high = model.correct_gain(judged.baseline, judged.gain, lengths)
    low = low if judged.gain.low > 0 else min(low, judged.gain.low)
    high = high if judged.gain.high < 0 else max(high, judged.gain.high)
    baseline = model.estimate_label(judged.baseline, sum(a for a, _ in lengths) / len(lengths))
    return PairedScores(baseline, baseline + mean, GainEstimate(mean, low, high))


def describe_correction(correction: Correction, run_dir: Path) -> Iterator[str]:
    """Yield sentences, with no full stop, that must accompany a corrected verdict."""
    labels, (low, high) = format_count(correction.labels, "label"), correction.gain_interval
    judged = f"{correction.baseline_reward:.3f} -> {correction.final_reward:.3f}"
    yield (
        f"The score and the gain are corrected by {labels}. The judge alone gave {judged} "
        f"(gain {low:+.3f} to {high:+.3f}, {correction.verdict})"
    )
    if correction.method == "calibration":
        yield (
            "The labels are of other answers, so they correct only the judge's scale and its bias "
            f"for length. For an exact figure: evograft audit {shlex.quote(str(run_dir))}"
        )
    if correction.skipped:
        tasks = format_count(correction.skipped, "task")
        yield f"An answer was left blank on {tasks}. If that was not by chance, label those too"


def audit_rows(audit: JudgeAudit | None, disagreements: int = 0) -> Iterator[tuple[str, str]]:
    if audit is None:
        return
    low, high = audit.agreement_interval
    kappa = "no kappa, since nothing varies" if audit.kappa is None else f"kappa {audit.kappa:.2f}"
    agreed = f"agrees with {audit.agreement:.0%} of {format_count(audit.answers, 'label')}"
    yield "Judge", f"{agreed} (95% interval {low:.0%} to {high:.0%}), {kappa}"
    yield "Means", f"{audit.mean_score:.3f} by the judge, {audit.mean_label:.3f} by the labels"
    low, high = audit.length_bias_interval
    bias = "favours long answers" if low > 0 else "favours short answers" if high < 0 else "unclear"
    added = f"twice the length adds {audit.length_bias:+.3f} at the same label"
    yield "Length", f"{bias}: {added} (95% interval {low:+.3f} to {high:+.3f})"
    for each in audit.disagreements[:disagreements]:
        given = f"label {each.label:.2g}, judge {each.score:.2g}"
        texts = f"{one_line(each.prompt, 50)!r} -> {one_line(each.answer, 60)!r}"
        yield f"Row {each.row}", f"{given}: {texts}. {one_line(each.feedback, 120)}".strip()
