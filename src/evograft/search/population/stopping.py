"""The reasons to ask for no more children, other than a budget."""

from __future__ import annotations

from dataclasses import dataclass

from evograft.core.evaluation import CONVENTIONAL, Evaluation
from evograft.core.steps import Limits
from evograft.search.stopping import STALL


@dataclass(frozen=True)
class Patience:
    """A rise is one of at least `margin` in `metric`, which is the objective unless it is named.

    With `until`, the search also ends when that metric has exactly this value.
    """

    metric: str | None = None
    margin: float = 0.0
    until: float | None = None


@dataclass
class Tally:
    iterations: int = 0
    unusable: int = 0  # replies in a row
    height: tuple[float, ...] | None = None
    since: int = 0  # the iteration of the last rise
    arrived: bool = False

    def observe(self, evaluation: Evaluation, patience: Patience) -> None:
        if evaluation.failure:
            return
        value = evaluation.metrics.get(patience.metric or "", evaluation.fitness)
        self.arrived |= value == patience.until
        height = (*evaluation.standing, value)
        if self.height is None or (
            height > self.height and (*height[:-1], value - patience.margin) >= self.height
        ):
            self.height, self.since = height, self.iterations

    def reason(self, limits: Limits, best: Evaluation, writing: int) -> str | None:
        target, sound = limits.target_score, not (best.failure or best.error)
        # An early stage's score may be on another scale. OpenEvolve's is taken to be on the same.
        sound = sound and (not best.partial or best.objective == CONVENTIONAL[0])
        if self.arrived or (target is not None and sound and best.fitness >= best.sign * target):
            return "target_score"
        begun = self.iterations + writing
        if limits.iterations is not None and begun >= limits.iterations:
            return "iterations"
        if limits.patience is not None and begun - self.since >= limits.patience:
            return "patience"
        fruitless = max(self.unusable, self.iterations if best.failure else 0)
        return "stalled" if fruitless >= STALL else None
