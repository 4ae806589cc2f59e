"""Gives every label the same weight where some are far more common than others."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from statistics import fmean
from typing import NamedTuple

from evograft.core.stats import GainEstimate, paired_gain
from evograft.core.task import Task
from evograft.core.text import format_count, one_line
from evograft.scoring.base import normalise_gold

SKEW = 3  # the commonest label has over so many times the tasks of the rarest, as in `ml`
MOST_LABELS, MOST_NUMBERS = 20, 5  # more different numbers are amounts
TASKS_PER_LABEL = 5  # on average, or the golds are answers and not labels
FEWEST_TASKS = 7  # of a label, so that two are sealed on average
FEWEST_ON_A_SIDE = 4
MOST_REPEATS = 20
OTHERS = "(other answers)"

DISCORDANT = 0.45  # of pass-or-fail tasks differ between two runs that score about 0.6 and 0.7
_Z_POWER = 0.84  # for 80% by the normal approximation, which is 75% with the exact interval


@dataclass(frozen=True)
class LabelScore:
    """The mean rewards on the sealed `tasks` of one label. They are None if it has none."""

    label: str
    tasks: int
    baseline: float | None
    final: float | None


class PairedScores(NamedTuple):
    baseline: float
    final: float
    gain: GainEstimate
    labels: tuple[LabelScore, ...] = ()


def label_of(task: Task) -> str:
    return normalise_gold(task.gold_text.strip())


def _label_counts(tasks: Sequence[Task], fewest: int) -> dict[str, int]:
    """The labels, commonest first. A gold with under `fewest` tasks, such as a typo, is none.

    Where the golds are a variety of answers, all but the commonest are together a label.
    """
    golds = Counter(task.gold_text.strip() for task in tasks)
    if not golds or "" in golds:
        return {}
    counts: Counter[str] = Counter()
    for gold, count in golds.most_common(10 * MOST_LABELS):
        counts[normalise_gold(gold)] += count
    repeated = [label for label, count in counts.most_common() if count > 1]
    numbers = all(label.lstrip("-").replace(".", "", 1).isdecimal() for label in repeated)
    few = len(repeated) <= (MOST_NUMBERS if numbers else MOST_LABELS)
    labels = {label: counts[label] for label in repeated if counts[label] >= fewest}
    if few and len(labels) > 1 and len(tasks) >= TASKS_PER_LABEL * len(golds):
        return labels
    commonest, most = counts.most_common(1)[0]
    others = len(tasks) - most
    return {commonest: most, OTHERS: others} if min(most, others) >= fewest else {}


def skewed_labels(tasks: Sequence[Task], fewest: int = FEWEST_TASKS) -> list[str]:
    """The labels, commonest first, if their shares differ widely and beyond chance."""
    if not (counts := _label_counts(tasks, fewest)):
        return []
    most, *_, least = counts.values()
    skewed = most > SKEW * least and most - least > 3 * math.sqrt(most + least)
    return [*counts] if skewed else []


def one_sided_label(
    tasks: Sequence[Task], families: Sequence[int], sealed: Sequence[int]
) -> str | None:
    """Says which label is almost missing from a side, if chance cannot explain it."""
    labels = [*_label_counts(tasks, FEWEST_TASKS)]
    if OTHERS in labels and not skewed_labels(tasks):
        return None  # the golds are answers
    closed = {families[row] for row in sealed}
    groups_of = {
        label: {families[row] for row in rows}
        for label, rows in by_label(tasks, range(len(tasks)), labels).items()
    }
    share = len(closed) / len({*families})
    for label in labels:
        groups = groups_of[label]
        inside, error = len(groups & closed), math.sqrt(len(groups) * share * (1 - share))
        for side, found, expected in (
            ("the sealed tasks", inside, share * len(groups)),
            ("the tasks to learn from", len(groups) - inside, (1 - share) * len(groups)),
        ):
            if found < expected / SKEW and expected - found > 3 * error:
                return f"{side} would have few or none of the label {one_line(label, 40)!r}"
    return None


def oversampled(tasks: Sequence[Task], rows: Sequence[int]) -> list[int]:
    """More copies of these rows, so that a search meets each label about as often."""
    labels = skewed_labels([tasks[row] for row in rows], FEWEST_ON_A_SIDE)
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


def compare_rewards(
    tasks: Sequence[Task],
    families: Sequence[int],
    labels: Sequence[str],
    rewards: Mapping[int, tuple[float, float]],
) -> PairedScores:
    """`rewards` holds the start's and the result's reward for each measured task, by its place.

    With `labels`, a score is the mean of the labels' means, and their margins are combined by
    MOVER, with the correlation that shared groups give them. A label with no measured task may
    have any gain.
    """

    def plain(rows: Sequence[int]) -> PairedScores:
        groups = defaultdict(list)
        for row in rows:
            groups[families[row]].append(rewards[row][1] - rewards[row][0])
        before, after = (sum(rewards[row][side] for row in rows) / len(rows) for side in (0, 1))
        return PairedScores(before, after, paired_gain([*groups.values()]))

    if not labels:
        return plain([*rewards])
    rows_of = by_label(tasks, rewards, labels)
    found = {label: plain(rows) for label, rows in rows_of.items()}
    gains = [
        found[label].gain if label in found else GainEstimate(0.0, -1.0, 1.0) for label in labels
    ]
    centre = fmean(gain.mean for gain in gains)
    differences = {row: after - before for row, (before, after) in rewards.items()}
    deviations = [_deviations(rows_of[label], families, differences) for label in labels]
    low = centre - _margin([gain.mean - gain.low for gain in gains], deviations)
    high = centre + _margin([gain.high - gain.mean for gain in gains], deviations)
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
    return PairedScores(before, after, GainEstimate(mean, min(low, mean), max(high, mean)), scores)


def _deviations(
    rows: Sequence[int], families: Sequence[int], differences: Mapping[int, float]
) -> dict[tuple[int, bool], float]:
    """Each group's part in the error of one label's mean, as a vector of length 1.

    The product of two labels' vectors is their correlation. As in `paired_gain`, one more group is
    allowed for, whose tasks all move together. It is an average one, so each group has a share.
    """
    if not rows:
        return {}
    mean = fmean(differences[row] for row in rows)
    unseen = 1 / math.sqrt(len({families[row] for row in rows}))
    parts: dict[tuple[int, bool], float] = defaultdict(float)
    for row in rows:
        parts[families[row], True] += differences[row] - mean
        parts[families[row], False] += unseen
    length = math.hypot(*parts.values())
    return {key: part / length for key, part in parts.items()}


def _margin(
    margins: Sequence[float], deviations: Sequence[Mapping[tuple[int, bool], float]]
) -> float:
    """The margin of the labels' mean. It is never less than that of independent labels."""
    total: dict[tuple[int, bool], float] = defaultdict(float)
    unmeasured = []
    for margin, parts in zip(margins, deviations, strict=True):
        unmeasured += [margin] * (not parts)
        for key, part in parts.items():
            total[key] += margin * part
    return max(math.hypot(*margins), math.hypot(*total.values(), *unmeasured)) / len(margins)


def why_no_verdict(
    tasks: Sequence[Task], families: Sequence[int], labels: Sequence[str], places: Iterable[int]
) -> str | None:
    """The cause, if even a gain from 0 to 1 on every one of these tasks would prove nothing."""
    best = dict.fromkeys(places, (0.0, 1.0))
    sizes = Counter(families[place] for place in best)
    if not best:
        return "no sealed task is measured"
    if paired_gain([[1.0] * size for size in sizes.values()]).low <= 0:
        measured = format_count(len(best), "sealed task")
        if len(sizes) == len(best):
            return f"{measured} cannot tell a gain from chance"
        groups = format_count(len(sizes), "independent group")
        return f"{measured} in {groups} cannot tell a gain from chance"
    if labels and (found := compare_rewards(tasks, families, labels, best)).gain.low <= 0:
        rarest = min(found.labels, key=lambda each: each.tasks)
        measured = format_count(rarest.tasks, "sealed task")
        return f"the label {one_line(rarest.label, 40)!r} has {measured}, too few to judge it by"
    return None


def estimate_power(
    tasks: Sequence[Task], families: Sequence[int], labels: Sequence[str], places: Iterable[int]
) -> tuple[float, float]:
    """The half-width of the interval, and the gain that is detected about three times in four.

    It takes rewards to be pass or fail, and the tasks of a group to pass or fail together.
    """
    strata = by_label(tasks, places, labels)
    weights: dict[int, float] = defaultdict(float)
    for rows in strata.values():
        for row in rows:
            weights[families[row]] += 1 / len(rows)
    unmeasured = sum(label not in strata for label in labels or [""])
    variance = sum(weight**2 for weight in weights.values()) + unmeasured
    groups = max(1, len(labels)) ** 2 / variance  # so many single tasks would tell as much
    error, slack = math.sqrt(DISCORDANT / groups), 1 / groups  # the interval allows for one more
    return min(1, 1.96 * error + slack / 2), min(1, (1.96 + _Z_POWER) * error + slack / 2)
