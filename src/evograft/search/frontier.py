"""Selection by who does best on each example, as in GEPA."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from random import Random

Scores = Mapping[int, float]
"""The reward on each task that got an answer."""


def mean(scores: Scores) -> float:
    return sum(scores.values()) / max(1, len(scores))


def lead(one: Scores, other: Scores) -> float:
    """How far the first is ahead, in total over the tasks that both have."""
    return round(sum(one[task] - other[task] for task in sorted(one.keys() & other.keys())), 9)


def within(scores: Scores, tasks: Iterable[int]) -> dict[int, float]:
    return {task: scores[task] for task in tasks if task in scores}


def wins(rows: Sequence[Scores]) -> dict[int, int]:
    """On how many tasks each row is best, ties included. Rows that only share wins are left out."""
    top: dict[int, float] = {}
    for row in rows:
        for task, reward in row.items():
            top[task] = max(reward, top.get(task, reward))
    won = {n: [task for task in row if row[task] == top[task]] for n, row in enumerate(rows)}
    winners = Counter(task for tasks in won.values() for task in tasks)
    for number in sorted(won, key=lambda n: mean(rows[n])):
        if all(winners[task] > 1 for task in won[number]):
            winners.subtract(won.pop(number))
    return {number: len(tasks) for number, tasks in won.items()} or {0: 1}


def drawn(rows: Sequence[Scores], random: Random) -> int:
    counts = wins(rows)
    return random.choices([*counts], [*counts.values()])[0]
