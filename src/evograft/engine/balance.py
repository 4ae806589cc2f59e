"""Gives every label the same weight where some are far more common than others."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from statistics import fmean
from typing import NamedTuple

from evograft.core.stats import Gain, paired_gain
from evograft.core.task import Task
from evograft.scoring.matching import bare

SKEW = 3  # the commonest label has over so many times the tasks of the rarest, as in `ml`
MOST_LABELS, MOST_NUMBERS = 20, 5  # more different numbers are amounts
TASKS_PER_LABEL = 5  # on average, or the golds are answers and not labels
MOST_REPEATS = 20
OTHERS = "(other answers)"


@dataclass(frozen=True)
class LabelScore:
    """The mean rewards on the sealed `tasks` of one label. They are None if it has none."""

    label: str
    tasks: int
    baseline: float | None
    final: float | None


class Comparison(NamedTuple):
    baseline: float
    final: float
    gain: Gain
    labels: tuple[LabelScore, ...] = ()


def label_of(task: Task) -> str:
    return bare(task.gold_text.strip())


def skewed_labels(tasks: Sequence[Task]) -> list[str]:
    """The labels, commonest first, if the golds are labels and their shares differ beyond chance.

    A gold that occurs once is as likely a typo, so it is no label. Where one answer such as "none"
    outnumbers a variety of others, those others together are a label.
    """
    golds = Counter(task.gold_text.strip() for task in tasks)
    if not golds or "" in golds:
        return []
    counts: Counter[str] = Counter()
    for gold, count in golds.most_common(10 * MOST_LABELS):
        counts[bare(gold)] += count
    labels = [label for label, count in counts.most_common() if count > 1]
    numbers = all(label.lstrip("-").replace(".", "", 1).isdecimal() for label in labels)
    few = 2 <= len(labels) <= (MOST_NUMBERS if numbers else MOST_LABELS)
    if not few or len(tasks) < TASKS_PER_LABEL * len(golds):
        commonest, most = counts.most_common(1)[0]
        labels, counts[OTHERS] = [commonest, OTHERS], len(tasks) - most
    most, fewest = counts[labels[0]], counts[labels[-1]]
    skewed = most > SKEW * fewest and most - fewest > 3 * math.sqrt(most + fewest)
    return labels if skewed and fewest > 1 else []


def oversampled(tasks: Sequence[Task], rows: Sequence[int]) -> list[int]:
    """More copies of these rows, so that a search meets each label about as often."""
    labels = skewed_labels([tasks[row] for row in rows])
    rows_of = by_label(tasks, rows, labels)
    most = max((len(rows_of[label]) for label in labels), default=0)
    return [
        rows_of[label][i % len(rows_of[label])]
        for label in labels
        for i in range(min(most, MOST_REPEATS * len(rows_of[label])) - len(rows_of[label]))
    ]


def interleaved(tasks: Sequence[Task], rows: Sequence[int], labels: Sequence[str]) -> list[int]:
    """The labels take turns, so that a measurement that the budget cuts short has them all."""
    turns = zip_longest(*by_label(tasks, rows, labels).values())
    return [row for row in chain.from_iterable(turns) if row is not None]


def by_label(
    tasks: Sequence[Task], rows: Iterable[int], labels: Sequence[str]
) -> dict[str, list[int]]:
    """A gold that is no label counts with the commonest one, unless such golds are a label."""
    found, rest = defaultdict(list), OTHERS if OTHERS in labels else next(iter(labels), "")
    for row in rows:
        label = label_of(tasks[row]) if labels else ""
        found[label if label in labels else rest].append(row)
    return found


def compare(
    tasks: Sequence[Task],
    families: Sequence[int],
    labels: Sequence[str],
    rewards: Mapping[int, tuple[float, float]],
) -> Comparison:
    """`rewards` holds the start's and the result's reward for each measured task, by its place.

    With `labels`, a score is the mean of the labels' means, and their intervals are combined by
    adding the squared margins (MOVER). A label with no measured task may have any gain.
    """

    def plain(rows: Sequence[int]) -> Comparison:
        groups = defaultdict(list)
        for row in rows:
            groups[families[row]].append(rewards[row][1] - rewards[row][0])
        before, after = (sum(rewards[row][side] for row in rows) / len(rows) for side in (0, 1))
        return Comparison(before, after, paired_gain([*groups.values()]))

    if not labels:
        return plain([*rewards])
    rows_of = by_label(tasks, rewards, labels)
    found = {label: plain(rows) for label, rows in rows_of.items()}
    gains = [found[label].gain if label in found else Gain(0.0, -1.0, 1.0) for label in labels]
    centre = fmean(gain.mean for gain in gains)
    low = centre - math.hypot(*(gain.mean - gain.low for gain in gains)) / len(gains)
    high = centre + math.hypot(*(gain.high - gain.mean for gain in gains)) / len(gains)
    before, after = (
        fmean(c.baseline for c in found.values()),
        fmean(c.final for c in found.values()),
    )
    scores = tuple(
        LabelScore(label, len(rows_of[label]), found[label].baseline, found[label].final)
        if label in found
        else LabelScore(label, 0, None, None)
        for label in labels
    )
    mean = after - before
    return Comparison(before, after, Gain(mean, min(low, mean), max(high, mean)), scores)
