"""LoongFlow's record of every solution: the questions that a planner may ask, and selection."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, pairwise
from statistics import fmean

from evograft.core.text import trimmed

QUERIES = "`solution N`, `ancestors N`, `descendants N`, `leaders` or `status`"
MOST_QUERIES, MOST_LISTED, SHOWN_CHARS = 5, 5, 1_000
EXPLORATION, LEAST_WEIGHT = 0.2, 0.05
_QUERY = re.compile(
    r"(?im)^[-*`>\d.) ]*+look ?up[:*` ]+([a-z]+)(?: of)?(?: solution)?[ #`*]*(\d{0,9})"
)


@dataclass
class Solution:
    """`score` is the share of the target that it reaches: None if it failed."""

    parent: int | None
    result: str
    score: float | None
    weight: float = 1.0
    plan: str = ""
    reflection: str = ""


def queries_in(reply: str) -> list[tuple[str, str]]:
    found = [(name.lower(), number) for name, number in _QUERY.findall(reply)]
    # A plan may well have a step such as "look up the table".
    return [each for each in found if each[0] in (*_RELATIVES, "leaders", "status")][:MOST_QUERIES]


def answer(solutions: Mapping[int, Solution], name: str, number: str) -> str:
    asked = f"{name} {number}".strip()
    scores = {n: each.score for n, each in solutions.items() if each.score is not None}
    if name == "status":
        return f"{asked}: there are {len(solutions)} solutions, and {len(scores)} of them work."
    if name == "leaders":
        found = iter(sorted(scores, key=lambda n: -scores[n]))
    elif number and int(number) in solutions:
        found = _RELATIVES[name](solutions, int(number))
    else:
        return f"{asked}: there is no solution of that number."
    shown = [described(solutions, each) for each in islice(found, MOST_LISTED)]
    return "\n".join([f"{asked}:", *(shown or ["none"])])


def _itself(_: Mapping[int, Solution], number: int) -> Iterator[int]:
    yield number


def _ancestors(solutions: Mapping[int, Solution], number: int) -> Iterator[int]:
    while (parent := solutions[number].parent) is not None:
        yield (number := parent)


def _descendants(solutions: Mapping[int, Solution], number: int) -> Iterator[int]:
    family = {number}
    for each, solution in solutions.items():  # a child is recorded after its parent
        if solution.parent in family:
            family.add(each)
            yield each


_RELATIVES = {"solution": _itself, "ancestors": _ancestors, "descendants": _descendants}


def described(solutions: Mapping[int, Solution], number: int) -> str:
    solution = solutions[number]
    origin = "" if solution.parent is None else f", child of {solution.parent}"
    parts = {"Plan": solution.plan, "Reflection": solution.reflection}
    lines = [f"{name}: {trimmed(text, SHOWN_CHARS)}" for name, text in parts.items() if text]
    return "\n".join([f"Solution {number}{origin}: {solution.result}", *lines])


def exploration(latest: Sequence[float]) -> float:
    """The chance of a uniform draw, which rises when the latest five scores have hardly moved."""
    moves = [abs(new - old) for old, new in pairwise(latest[-5:])]
    largest = max(moves) if len(moves) == 4 else math.inf
    return EXPLORATION * (4 if largest < 0.001 else 2 if largest < 0.01 else 1)


def diversity(codes: Sequence[str]) -> float:
    shapes = [(len(code), code.count("\n") + 1, set(code)) for code in codes]
    apart = [
        0.4 * abs(size - size_) / max(size, size_, 1)
        + 0.3 * abs(lines - lines_) / max(lines, lines_)
        + 0.3 * len(letters ^ letters_) / max(len(letters), len(letters_), 1)
        for (size, lines, letters), (size_, lines_, letters_) in combinations(shapes, 2)
    ]
    return fmean(apart or [0])


def boltzmann(pool: Sequence[Solution], diversity: float) -> list[float]:
    """Each one's weight in the draw. The temperature rises with diversity."""
    temperature = 0.8 * min(2, max(0.5, 2 * diversity)) + 0.2
    scores = [each.score or 0.0 for each in pool]
    return [
        each.weight * math.exp((score - max(scores)) / temperature)
        for each, score in zip(pool, scores, strict=True)
    ]


def weight_of(parent: Solution, score: float, spent: float) -> float:
    weight = parent.weight + 3 * (score - (parent.score or 0)) * (1 - spent) + 3 * score
    return weight if weight > 0 else LEAST_WEIGHT
