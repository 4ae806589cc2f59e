"""How Eevee chooses its experts, and scores a router."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean

from evograft.search.frontier import Scores, mean

Routes = Mapping[int, int]
"""The expert that each task is sent to."""


def covering(rows: Sequence[Scores], count: int) -> list[int]:
    """Greedily by what each adds to the best so far on each task. A short pool is used again."""
    chosen: list[int] = []
    covered: dict[int, float] = {}

    def worth(n: int) -> tuple[float, int, float]:
        added = sum(max(0, reward - covered.get(task, 0)) for task, reward in rows[n].items())
        return added, -chosen.count(n), mean(rows[n])

    for _ in range(count):
        chosen.append(best := max(range(len(rows)), key=worth))
        covered |= {task: max(reward, covered.get(task, 0)) for task, reward in rows[best].items()}
    return chosen


def routed_scores(routes: Routes, experts: Sequence[Scores]) -> dict[int, float]:
    return {task: experts[n][task] for task, n in routes.items() if task in experts[n]}


def balance(routes: Routes, experts: int) -> float:
    loads = Counter(routes.values())
    distance = sum(abs(loads[n] / max(1, len(routes)) - 1 / experts) for n in range(experts)) / 2
    return (len(loads) / experts + 1 - distance / (1 - 1 / experts)) / 2


def consistency(routes: Routes, prompts: Sequence[Scores]) -> float:
    """High if each expert's tasks are solved by the same prompts, and other experts' are not."""
    groups: dict[int, list[list[float]]] = {}
    for task, expert in routes.items():
        groups.setdefault(expert, []).append([row.get(task, 0.0) for row in prompts])
    centres = {n: [*map(fmean, zip(*group, strict=True))] for n, group in groups.items()}
    inner = [_distance(each, centres[n]) for n, group in groups.items() for each in group]
    outer = [_distance(*pair) for pair in combinations(centres.values(), 2)]
    return (1 - fmean(inner or [1]) + fmean(outer or [0])) / 2


def router_score(
    routes: Routes, experts: Sequence[Scores], prompts: Sequence[Scores], progress: float
) -> float:
    """As `progress` goes from 0 to 1, accuracy goes from 0.6 of the score to all of it."""
    other = 0.2 * (1 - progress)
    shape = consistency(routes, prompts) + balance(routes, len(experts))
    return (1 - 2 * other) * mean(routed_scores(routes, experts)) + other * shape


def _distance(one: Sequence[float], other: Sequence[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(one, other, strict=True))
