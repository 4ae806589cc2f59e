"""Scores the tasks of each slice apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from evograft.core.task import Task
from evograft.core.text import format_count, one_line
from evograft.engine.balance import compare_rewards, estimate_score

SHOWN_SLICES = 20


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


def slice_rows(slices: Sequence[SliceScore], unit: str = "task") -> Iterator[tuple[str, str]]:
    """Yield a summary's rows. Of many slices, it shows those that fell or score lowest."""
    ranked = sorted(slices, key=lambda each: (each.final - (each.baseline or 0), each.final))
    for each in slices if len(slices) <= SHOWN_SLICES else ranked[:SHOWN_SLICES]:
        scores, span = f"{each.final:.3f}", "{:.3f} to {:.3f}".format(*each.interval)
        if each.gain_interval:
            scores = f"{each.baseline:.3f} -> {scores}"
            span = "gain {:+.3f} to {:+.3f}".format(*each.gain_interval)
        count = format_count(each.tasks, unit)
        yield "Slice", f"{one_line(each.name, 60)}: {scores} on {count} ({span})"
    if len(slices) > SHOWN_SLICES:
        yield "Slice", f"and {len(slices) - SHOWN_SLICES:,} more that did no worse, in --json"
