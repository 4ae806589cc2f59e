"""What a measurement on some sealed tasks can show, whatever the rewards turn out to be."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from evograft.core.stats import paired_gain
from evograft.core.task import Task
from evograft.core.text import counted, one_line
from evograft.engine.balance import by_label, compare

DISCORDANT = 0.45  # of pass-or-fail tasks differ between two runs that score about 0.6 and 0.7
_Z_POWER = 0.84  # for 80% by the normal approximation, which is 75% with the exact interval


def why_no_verdict(
    tasks: Sequence[Task], families: Sequence[int], labels: Sequence[str], places: Iterable[int]
) -> str | None:
    """The cause, if even a gain from 0 to 1 on every one of these tasks would prove nothing."""
    best = dict.fromkeys(places, (0.0, 1.0))
    sizes = Counter(families[place] for place in best)
    if not best:
        return "no sealed task is measured"
    if paired_gain([[1.0] * size for size in sizes.values()]).low <= 0:
        measured = counted(len(best), "sealed task")
        if len(sizes) == len(best):
            return f"{measured} cannot tell a gain from chance"
        groups = counted(len(sizes), "independent group")
        return f"{measured} in {groups} cannot tell a gain from chance"
    if labels and (found := compare(tasks, families, labels, best)).gain.low <= 0:
        rarest = min(found.labels, key=lambda each: each.tasks)
        measured = counted(rarest.tasks, "sealed task")
        return f"the label {one_line(rarest.label, 40)!r} has {measured}, too few to judge it by"
    return None


def power(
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
