"""The cell of a program in a MAP-Elites grid."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from evograft.search.population.members import Member

BUILT_IN = ("complexity", "diversity", "score")


def distance(a: str, b: str) -> float:
    lines = abs(a.count("\n") - b.count("\n"))
    return 0.1 * abs(len(a) - len(b)) + 10 * lines + 0.5 * len(set(a) ^ set(b))


def bins_of(
    features: Sequence[str], bins: int | Mapping[str, int], archive_size: int
) -> dict[str, int]:
    """A grid has room for the whole archive, unless bins are given for each feature."""
    least = math.ceil(archive_size ** (1 / len(features)) - 1e-9)
    if isinstance(bins, int):
        return dict.fromkeys(features, max(bins, least))
    return {name: bins.get(name, max(10, least)) for name in features}


@dataclass
class Scales:
    """The lowest and highest value that each feature has had."""

    extremes: dict[str, list[float]] = field(default_factory=dict)

    def cell(
        self, member: Member, references: Sequence[Member], bins: Mapping[str, int]
    ) -> list[int] | None:
        """None for a program that lacks a feature, as one that left a cascade early may."""
        values = {name: _feature(name, member, references) for name in bins}
        found = [self._bin(k, value, bins[k]) for k, value in values.items() if value is not None]
        return found if len(found) == len(bins) else None

    def _bin(self, name: str, value: float, bins: int) -> int:
        known = [*self.extremes.get(name, ()), value]
        low, high = self.extremes[name] = [min(known), max(known)]
        return min(bins - 1, int(bins * ((value - low) / (high - low) if high > low else 0.5)))


def _feature(name: str, member: Member, references: Sequence[Member]) -> float | None:
    if name in member.evaluation.metrics or name not in BUILT_IN:
        return member.evaluation.metrics.get(name)
    if name == "diversity":
        code = "".join(member.artifact.values())
        return fmean([distance(code, "".join(r.artifact.values())) for r in references] or [0])
    return member.artifact.size if name == "complexity" else member.evaluation.fitness
