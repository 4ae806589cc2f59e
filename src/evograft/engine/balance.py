"""Weights tasks and skewed labels, compares paired rewards, and estimates the comparison's power.

Rewards are compared over all tasks, by label and by slice.

In every function, `groups[i]` is a number that task i shares with the tasks related to it.
"""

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

SKEW = 3  # labels are skewed above this ratio of the commonest to the rarest, as in `ml`
MAX_LABELS, MAX_NUMERIC_LABELS = 20, 5  # with more, the golds are answers or amounts
TASKS_PER_LABEL = 5  # on average, or the golds are answers and not labels
MIN_PER_LABEL = 7  # tasks, so that two are sealed on average
MIN_PER_SIDE = 4  # tasks of a label, counted on one side of the split
MAX_REPEATS = 20  # of one task, in oversampling
MAX_COPIES_PER_TASK = 8  # on average, in sampling by weight
MISPLACED_WEIGHT = 0.05  # the share of all weight that rounding to whole copies may move
OTHERS = "(other answers)"
DISCORDANT = 0.45  # share of pass-or-fail tasks that differ between scores of about 0.6 and 0.7
_Z_POWER = 0.84  # for 80% by the normal approximation, which is 75% with the exact interval


@dataclass(frozen=True)
class LabelScore:
    """The mean rewards on the sealed `tasks` of one label. They are None if it has none."""

    label: str
    tasks: int
    baseline: float | None
    final: float | None


class PairedScores(NamedTuple):
    """The mean rewards of the start and the result on the same tasks, and the gain between them."""

    baseline: float
    final: float
    gain: GainEstimate
    labels: tuple[LabelScore, ...] = ()


def has_weights(tasks: Iterable[Task]) -> bool:
    return any(task.weight is not None for task in tasks)


def find_weights(tasks: Sequence[Task], rows: Iterable[int]) -> dict[int, float]:
    """Return the weight of each row that has any. If all are 0, the rows weigh the same."""
    given = {row: tasks[row].weight for row in rows}
    weights = {row: 1.0 if each is None else each for row, each in given.items() if each != 0}
    return weights or dict.fromkeys(given, 1.0)


def typical_weight(tasks: Sequence[Task], groups: Sequence[int]) -> float:
    """Return the mean weight of a group that is drawn by weight, or 0 if no task has one."""
    totals: dict[int, float] = defaultdict(float)
    for row, weight in find_weights(tasks, range(len(tasks) * has_weights(tasks))).items():
        totals[groups[row]] += weight
    return fmean(totals.values(), totals.values()) if totals else 0.0


def repeat_by_weight(tasks: Sequence[Task], rows: Sequence[int]) -> list[int]:
    """Repeat rows in proportion to their weights, so that any search raises the weighted mean.

    It makes the fewest copies that are nearly in proportion. A row of weight 0 is left out.
    """
    weights = find_weights(tasks, rows)
    total, copies = sum(weights.values()), {}
    for mean in range(1, MAX_COPIES_PER_TASK + 1):
        copies = {row: max(1, round(mean * len(weights) * w / total)) for row, w in weights.items()}
        count = sum(copies.values())
        misplaced = sum(max(0, copies[n] / count - w / total) for n, w in weights.items())
        if misplaced < MISPLACED_WEIGHT:
            break
    return [row for row, times in copies.items() for _ in range(times)]


def _count_labels(tasks: Sequence[Task], fewest: int) -> dict[str, int]:
    """Count the labels, commonest first. A gold with under `fewest` tasks, like a typo, is none.

    If the golds are free-form answers, all but the commonest are counted as the one label `OTHERS`.
    """
    golds = Counter(task.gold_text.strip() for task in tasks)
    if not golds or "" in golds:
        return {}
    counts: Counter[str] = Counter()
    for gold, count in golds.most_common(10 * MAX_LABELS):
        counts[normalise_gold(gold)] += count
    repeated = [label for label, count in counts.most_common() if count > 1]
    numbers = all(label.lstrip("-").replace(".", "", 1).isdecimal() for label in repeated)
    few = len(repeated) <= (MAX_NUMERIC_LABELS if numbers else MAX_LABELS)
    labels = {label: counts[label] for label in repeated if counts[label] >= fewest}
    if few and len(labels) > 1 and len(tasks) >= TASKS_PER_LABEL * len(golds):
        return labels
    commonest, most = counts.most_common(1)[0]
    others = len(tasks) - most
    return {commonest: most, OTHERS: others} if min(most, others) >= fewest else {}


def find_skewed_labels(tasks: Sequence[Task], fewest: int = MIN_PER_LABEL) -> list[str]:
    """Return the labels, commonest first, if their shares differ widely and beyond chance.

    Tasks with weights have none, since the user has said how much each counts.
    """
    if has_weights(tasks) or not (counts := _count_labels(tasks, fewest)):
        return []
    most, *_, least = counts.values()
    skewed = most > SKEW * least and most - least > 3 * math.sqrt(most + least)
    return [*counts] if skewed else []


def describe_one_sided_label(
    tasks: Sequence[Task], groups: Sequence[int], sealed: Sequence[int]
) -> str | None:
    """Say which label is almost missing from one side of a split, if chance cannot explain it."""
    labels = [*_count_labels(tasks, MIN_PER_LABEL)]
    if OTHERS in labels and not find_skewed_labels(tasks):
        return None  # the golds are answers
    sealed_groups = {groups[row] for row in sealed}
    label_groups = {
        label: {groups[row] for row in rows}
        for label, rows in rows_by_label(tasks, range(len(tasks)), labels).items()
    }
    share = len(sealed_groups) / len({*groups})
    for label in labels:
        members = label_groups[label]
        inside, error = len(members & sealed_groups), math.sqrt(len(members) * share * (1 - share))
        for side, found, expected in (
            ("the sealed tasks", inside, share * len(members)),
            ("the tasks to learn from", len(members) - inside, (1 - share) * len(members)),
        ):
            if found < expected / SKEW and expected - found > 3 * error:
                return f"{side} would have few or none of the label {one_line(label, 40)!r}"
    return None


def oversample(tasks: Sequence[Task], rows: Sequence[int]) -> list[int]:
    """Return extra copies of these rows, so that a search sees each label about equally often."""
    labels = find_skewed_labels([tasks[row] for row in rows], MIN_PER_SIDE)
    label_rows = rows_by_label(tasks, rows, labels)
    most = max((len(label_rows[label]) for label in labels), default=0)
    return [
        label_rows[label][i % len(label_rows[label])]
        for label in labels
        for i in range(min(most, MAX_REPEATS * len(label_rows[label])) - len(label_rows[label]))
    ]


def interleave_labels(
    tasks: Sequence[Task], rows: Sequence[int], labels: Sequence[str]
) -> list[int]:
    """Order the rows label by label in turn, so that a measurement cut short has every label."""
    turns = zip_longest(*rows_by_label(tasks, rows, labels).values())
    return [row for row in chain.from_iterable(turns) if row is not None]


def rows_by_label(
    tasks: Sequence[Task], rows: Iterable[int], labels: Sequence[str]
) -> dict[str, list[int]]:
    """Group rows by label. Other golds go to `OTHERS` if that is a label, or to the commonest."""
    found, rest = defaultdict(list), OTHERS if OTHERS in labels else next(iter(labels), "")
    for row in rows:
        label = normalise_gold(tasks[row].gold_text.strip()) if labels else ""
        found[label if label in labels else rest].append(row)
    return found


def compare_rewards(
    tasks: Sequence[Task],
    groups: Sequence[int],
    labels: Sequence[str],
    rewards: Mapping[int, tuple[float, float]],
    unseen_weight: float = 0.0,
) -> PairedScores:
    """Compare the start with the result, given both rewards of each measured task by its index.

    With `labels`, a score is the mean of the labels' means. Their margins are combined by MOVER
    (the method of variance estimates recovery), with the correlation that shared groups cause. A
    label with no measured task may have any gain. `unseen_weight` is as in `paired_gain`.
    """

    def compare_rows(rows: Sequence[int]) -> PairedScores:
        weights = find_weights(tasks, rows) if tasks else dict.fromkeys(rows, 1.0)
        members, sizes = defaultdict(list), defaultdict(list)
        for row, weight in weights.items():
            members[groups[row]].append(rewards[row][1] - rewards[row][0])
            sizes[groups[row]].append(weight)
        before, after = (
            sum(rewards[row][side] * weight for row, weight in weights.items())
            / sum(weights.values())
            for side in (0, 1)
        )
        gain = paired_gain([*members.values()], [*sizes.values()], unseen_weight)
        return PairedScores(before, after, gain)

    if not labels:
        return compare_rows([*rewards])
    label_rows = rows_by_label(tasks, rewards, labels)
    found = {label: compare_rows(rows) for label, rows in label_rows.items()}
    gains = [
        found[label].gain if label in found else GainEstimate(0.0, -1.0, 1.0) for label in labels
    ]
    centre = fmean(gain.mean for gain in gains)
    differences = {row: after - before for row, (before, after) in rewards.items()}
    deviations = [_error_vector(label_rows[label], groups, differences) for label in labels]
    low = centre - _combine_margins([gain.mean - gain.low for gain in gains], deviations)
    high = centre + _combine_margins([gain.high - gain.mean for gain in gains], deviations)
    before = fmean(each.baseline for each in found.values())
    after = fmean(each.final for each in found.values())
    scores = tuple(
        LabelScore(label, len(label_rows[label]), found[label].baseline, found[label].final)
        if label in found
        else LabelScore(label, 0, None, None)
        for label in labels
    )
    mean = after - before
    return PairedScores(before, after, GainEstimate(mean, min(low, mean), max(high, mean)), scores)


def estimate_score(
    tasks: Sequence[Task],
    groups: Sequence[int],
    labels: Sequence[str],
    rewards: Mapping[int, float],
) -> tuple[float, float, float]:
    """Return one side's score, and the ends of its 95% interval.

    Comparing each reward with its complement maps the range of rewards onto that of gains.
    """
    found = compare_rewards(tasks, groups, labels, {n: (1 - r, r) for n, r in rewards.items()})
    low, high = ((end + 1) / 2 for end in found.gain[1:])
    return found.final, min(low, found.final), max(high, found.final)


def _error_vector(
    rows: Sequence[int], groups: Sequence[int], differences: Mapping[int, float]
) -> dict[tuple[int, bool], float]:
    """Return each group's part in the error of one label's mean, as a vector of length 1.

    The dot product of two labels' vectors is their correlation. As `paired_gain` does, this allows
    for one more group, whose tasks all move together. It is an average group, so each real group
    has a share of it.
    """
    if not rows:
        return {}
    mean = fmean(differences[row] for row in rows)
    unseen = 1 / math.sqrt(len({groups[row] for row in rows}))
    parts: dict[tuple[int, bool], float] = defaultdict(float)
    for row in rows:
        parts[groups[row], True] += differences[row] - mean
        parts[groups[row], False] += unseen
    length = math.hypot(*parts.values())
    return {key: part / length for key, part in parts.items()}


def _combine_margins(
    margins: Sequence[float], deviations: Sequence[Mapping[tuple[int, bool], float]]
) -> float:
    """Return the margin of the labels' mean, which is at least that of independent labels."""
    total: dict[tuple[int, bool], float] = defaultdict(float)
    unmeasured = []
    for margin, parts in zip(margins, deviations, strict=True):
        unmeasured += [margin] * (not parts)
        for key, part in parts.items():
            total[key] += margin * part
    return max(math.hypot(*margins), math.hypot(*total.values(), *unmeasured)) / len(margins)


def why_no_verdict(
    tasks: Sequence[Task],
    groups: Sequence[int],
    labels: Sequence[str],
    places: Iterable[int],
    unseen_weight: float = 0.0,
) -> str | None:
    """Return the cause, if even a gain from 0 to 1 on all these tasks would not be significant."""
    best = dict.fromkeys(places, (0.0, 1.0))
    sizes = Counter(groups[place] for place in best)
    if not best:
        return "no sealed task is measured"
    if paired_gain([[1.0] * size for size in sizes.values()]).low <= 0:
        measured = format_count(len(best), "sealed task")
        if len(sizes) == len(best):
            return f"{measured} cannot tell a gain from chance"
        independent = format_count(len(sizes), "independent group")
        return f"{measured} in {independent} cannot tell a gain from chance"
    if unseen_weight and compare_rewards(tasks, groups, (), best, unseen_weight).gain.low <= 0:
        return "a few tasks have so much of the weight that a gain cannot be told from chance"
    if labels and (found := compare_rewards(tasks, groups, labels, best)).gain.low <= 0:
        rarest = min(found.labels, key=lambda each: each.tasks)
        measured = format_count(rarest.tasks, "sealed task")
        return f"the label {one_line(rarest.label, 40)!r} has {measured}, too few to judge it by"
    return None


def estimate_power(
    tasks: Sequence[Task], groups: Sequence[int], labels: Sequence[str], places: Iterable[int]
) -> tuple[float, float]:
    """Return the interval's half-width, and the gain that is detected about three times in four.

    This assumes that rewards are pass or fail, and that the tasks of a group pass or fail together.
    """
    strata = rows_by_label(tasks, places, labels)
    weights: dict[int, float] = defaultdict(float)
    for rows in strata.values():
        total = sum((own := find_weights(tasks, rows)).values())
        for row, weight in own.items():
            weights[groups[row]] += weight / total
    unmeasured = sum(label not in strata for label in labels or [""])
    variance = sum(weight**2 for weight in weights.values()) + unmeasured
    size = max(1, len(labels)) ** 2 / variance  # the effective number of independent tasks
    error, slack = math.sqrt(DISCORDANT / size), 1 / size  # the interval allows for one more task
    return min(1, 1.96 * error + slack / 2), min(1, (1.96 + _Z_POWER) * error + slack / 2)


@dataclass(frozen=True)
class SliceScore:
    """The scores on the measured `tasks` of one slice, and the 95% interval of the `final` one.

    `baseline` and `gain_interval` are None if nothing was compared.
    """

    name: str
    tasks: int
    baseline: float | None
    final: float
    interval: tuple[float, float]
    gain_interval: tuple[float, float] | None


def score_slices(
    tasks: Sequence[Task],
    groups: Sequence[int],
    rewards: Mapping[int, tuple[float, float]],
    is_compared: bool = True,
) -> tuple[SliceScore, ...]:
    """Score each slice, in the order of their names, from both rewards of each task by index."""
    members: dict[str, dict[int, tuple[float, float]]] = defaultdict(dict)
    for row, pair in rewards.items():
        for name in tasks[row].slices:
            members[name][row] = pair
    scores = []
    for name, own in sorted(members.items()):
        found = compare_rewards(tasks, groups, (), own)
        _, low, high = estimate_score(tasks, groups, (), {row: own[row][1] for row in own})
        baseline, gain = (found.baseline, found.gain[1:]) if is_compared else (None, None)
        scores.append(SliceScore(name, len(own), baseline, found.final, (low, high), gain))
    return tuple(scores)
