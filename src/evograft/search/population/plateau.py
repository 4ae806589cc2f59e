"""Counts the iterations since a score last rose, for `patience`."""

from __future__ import annotations

from dataclasses import dataclass

from evograft.core.evaluation import Evaluation


@dataclass(frozen=True)
class Patience:
    """A rise is one of at least `margin` in `metric`, which is the objective unless it is named.

    With `until`, the search also ends when that metric has exactly this value.
    """

    metric: str | None = None
    margin: float = 0.0
    until: float | None = None


@dataclass
class Plateau:
    height: tuple[float, ...] | None = None
    since: int = 0  # the iteration of the last rise
    arrived: bool = False

    def observe(self, evaluation: Evaluation, iteration: int, patience: Patience) -> None:
        if evaluation.failure:
            return
        value = evaluation.metrics.get(patience.metric or "", evaluation.fitness)
        self.arrived |= value == patience.until
        height = (*evaluation.standing, value)
        if self.height is None or (
            height > self.height and (*height[:-1], value - patience.margin) >= self.height
        ):
            self.height, self.since = height, iteration
