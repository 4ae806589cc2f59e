"""What the engine runs: a search, followed by a measurement that the search never sees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from evograft.core.protocols import Search
from evograft.ledger.calls import Usage

SEALED = "sealed"
"""The operator of the final measurement. It alone may spend what the budget reserves."""


@dataclass(frozen=True)
class Epilogue:
    """What a method adds to its result. `invented` are the prompts of tasks that it made up."""

    notes: Sequence[str] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    forgetting: Mapping[str, float] = field(default_factory=dict)
    invented: Sequence[str] = ()


class Finale(Search, Protocol):
    @property
    def sealing(self) -> bool:
        """Whether the search is over and the measurement has begun."""

    @property
    def reserved(self) -> int:
        """The most steps that the measurement can take."""

    def live_score(self) -> float | None:
        """The score to show while it runs, if the search has a better one than recent rewards."""

    def findings(self) -> dict[str, Any]:
        """The fields of the result that the measurement decides."""

    def files(self) -> Mapping[str, str]:
        """Texts to put in the run's folder beside the result, by name."""

    def notes(self, usage: Usage) -> list[str]:
        """What a reader of those fields should know."""
