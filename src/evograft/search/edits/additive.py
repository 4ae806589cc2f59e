"""The model for partial credit: each edit adds its own part to a task's reward.

It is a linear regression on the differences between rollouts of one task. At temperature 0 those
are exact, so the only noise is that an edit adds more to some tasks than to others.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from evograft.search.edits.cases import Case
from evograft.search.edits.effect import Effect

FEWEST_FREE = 6  # degrees of freedom
MOST_EDITS = 64  # with more, solving would be slow, and each has too small a part to tell
RIDGE = 0.1  # rollouts' worth of belief that an edit does nothing, which the estimates leave out
DESIGN_EFFECT = 1.5  # on the variances: rollouts of one task share what an edit adds to it


class Estimate(NamedTuple):
    """The slope and the curvature, at 0, of an edit's log-likelihood."""

    score: float
    information: float


class Additive(NamedTuple):
    noise: float
    edits: dict[int, Estimate]


def fit_additive(
    cases: Mapping[int, Case], edits: Mapping[int, Effect], level: float
) -> Additive | None:
    """Effects are relative to `level`. None while there are too few differences."""
    if len(edits) > MOST_EDITS:
        return None
    place = {number: i for i, number in enumerate(edits)}
    own = {(number, *each.origins) for number, each in edits.items() if len(each.origins) == 1}
    gram = [[RIDGE * (i == j) for j in place.values()] for i in place.values()]
    moments, squares, free = [0.0] * len(place), 0.0, 0
    for task, case in cases.items():
        # A repeat is no new evidence, and nor is the one task that an edit was written for.
        rows = dict.fromkeys(
            (observation.on, observation.reward - level * observation.dropped)
            for observation in case.observations
            if not any((number, task) in own for number in observation.on)
        )
        if len(rows) < 2:
            continue
        sets, mean = [on for on, _ in rows], sum([reward for _, reward in rows]) / len(rows)
        varied = sorted(frozenset.union(*sets) - frozenset.intersection(*sets))
        shares = [sum([number in on for on in sets]) / len(sets) for number in varied]
        for on, reward in rows:
            xs = [(place[n], (n in on) - share) for n, share in zip(varied, shares, strict=True)]
            squares += (reward - mean) ** 2
            for i, x in xs:
                moments[i] += x * (reward - mean)
                for j, y in xs:
                    gram[i][j] += x * y
        free += len(rows) - 1
    inverse = _inverse(gram)
    effects = [sum([a * b for a, b in zip(row, moments, strict=True)]) for row in inverse]
    if (left := free - sum([1 - RIDGE * row[i] for i, row in enumerate(inverse)])) < FEWEST_FREE:
        return None
    explained = sum([b * (m + RIDGE * b) for b, m in zip(effects, moments, strict=True)])
    noise = max(1e-4, (squares - explained) / left)
    scale = level / (noise * DESIGN_EFFECT)
    estimates = {
        number: Estimate(
            scale * effects[i] / inverse[i][i],
            scale * level * max(0.0, 1 / inverse[i][i] - RIDGE),
        )
        for number, i in place.items()
    }
    return Additive(noise, estimates)


def _inverse(matrix: list[list[float]]) -> list[list[float]]:
    """Of a positive definite matrix, by Gauss-Jordan elimination. The core has no dependencies."""
    size = len(matrix)
    rows = [[*row, *(float(i == j) for j in range(size))] for i, row in enumerate(matrix)]
    for i in range(size):
        rows[i] = pivot = [x / rows[i][i] for x in rows[i]]
        for j, row in enumerate(rows):
            if j != i and (factor := row[i]):
                rows[j] = [x - factor * y for x, y in zip(row, pivot, strict=True)]
    return [row[size:] for row in rows]
