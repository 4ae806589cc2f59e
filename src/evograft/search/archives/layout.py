"""The settings of the `Islands` archive."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from evograft.core.errors import InputError, check_number

MAX_ISLANDS, MAX_PROGRAMS, MAX_SHOWN = 1_000, 10_000_000, 100


@dataclass(frozen=True)
class Layout:
    """The names and defaults are OpenEvolve's."""

    population_size: int = 1000
    archive_size: int = 100
    num_islands: int = 5
    elite_selection_ratio: float = 0.1
    exploration_ratio: float = 0.2
    exploitation_ratio: float = 0.7
    feature_dimensions: Sequence[str] = ("complexity", "diversity")
    feature_bins: int | Mapping[str, int] = 10
    diversity_reference_size: int = 20
    migration_interval: int = 50
    migration_rate: float = 0.1
    num_top_programs: int = 3
    num_diverse_programs: int = 2
    diff_based_evolution: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith(("_ratio", "_rate")):
                check_number(name, value, 0, 1)
            elif name.endswith("_programs"):
                check_number(name, value, 0, MAX_SHOWN, whole=True)
            elif name.endswith(("_size", "_interval")):
                check_number(name, value, 1, MAX_PROGRAMS, whole=True)
        check_number("num_islands", self.num_islands, 1, MAX_ISLANDS, whole=True)
        bins, features = self.feature_bins, self.feature_dimensions
        for each in bins.values() if isinstance(bins, Mapping) else [bins]:
            check_number("feature_bins", each, 1, MAX_PROGRAMS, whole=True)
        if not isinstance(features, list | tuple) or {*map(type, features)} != {str}:
            raise InputError(f"feature_dimensions must be a list of names, not {features!r:.60}.")
