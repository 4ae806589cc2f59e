"""How unlike two programs are, and groups of those that are alike."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence, Set
from functools import lru_cache

from evograft.core.artifact import Artifact
from evograft.core.notes import IDEA
from evograft.core.text import words
from evograft.search.population.members import Member

STRUCTURE = 0.7  # of a distance; the rest is in what their authors said of them
SETTLED_WITHIN = 10  # rounds of k-medoids
_TOKEN = re.compile(r"\w+|[^\w\s]")


def distance(a: Member, b: Member, start: Artifact) -> float:
    """From 0 to 1. Lines of the start are left out, or its fixed parts would make all alike."""
    code = _apart(_phrases(a.artifact, start), _phrases(b.artifact, start))
    said = _apart(*({*words(each.notes.get(IDEA, ""))} for each in (a, b)))
    return STRUCTURE * code + (1 - STRUCTURE) * said


@lru_cache(maxsize=256)
def _phrases(artifact: Artifact, start: Artifact) -> frozenset[tuple[str, ...]]:
    old = {line for text in start.values() for line in text.splitlines()}
    new = (line for text in artifact.values() for line in text.splitlines() if line not in old)
    lines = [_TOKEN.findall(line) for line in new]
    return frozenset(tuple(line[at : at + 3]) for line in lines for at in range(len(line)))


def _apart(a: Set[object], b: Set[object]) -> float:
    shared = len(a & b)
    return 1 - shared / (len(a) + len(b) - shared) if a or b else 0.0


def clusters(numbers: Sequence[int], k: int, apart: Callable[[int, int], float]) -> list[list[int]]:
    """k-medoids, begun from the first number and those farthest from the medoids so far."""
    medoids = [numbers[0]]
    while len(medoids) < min(k, len(numbers)):
        rest = (number for number in numbers if number not in medoids)
        medoids.append(max(rest, key=lambda n: min(apart(n, each) for each in medoids)))
    for _ in range(SETTLED_WITHIN):
        groups = {medoid: [medoid] for medoid in medoids}
        for number in numbers:
            if number not in groups:
                groups[min(groups, key=lambda medoid: apart(number, medoid))].append(number)
        medoids = [min(g, key=lambda n: sum(apart(n, each) for each in g)) for g in groups.values()]
        if medoids == [*groups]:
            break
    return [*groups.values()]
