"""The stopping rules of every search, other than the budget."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from evograft.core.evaluation import DEFAULT_OBJECTIVES, Evaluation
from evograft.core.steps import MEASURE, Decision, RunLimits, Step
from evograft.core.task import Rollout
from evograft.search.edits.board import Board

STALL = 24  # unusable proposals in a row: at even odds of a usable one, 1 run in 16 million
TARGET_TASKS = 50  # enough to place a score within about 0.1
TARGET_NEAR = 0.25  # trials leave some edits off, so their mean runs this far below dev's
TARGET_SHARE = 0.2  # of all steps, so that a target just out of reach does not eat the budget


@dataclass(frozen=True)
class PatienceConfig:
    """A rise is one of at least `margin` in `metric`, which is the objective unless it is named.

    With `until`, the search also ends when that metric has exactly this value.
    """

    metric: str | None = None
    margin: float = 0.0
    until: float | None = None


@dataclass
class PopulationStopState:
    iterations: int = 0
    unusable: int = 0  # replies in a row
    height: tuple[float, ...] | None = None
    since: int = 0  # the iteration of the last rise
    arrived: bool = False

    def observe(self, evaluation: Evaluation, patience: PatienceConfig) -> None:
        if evaluation.failure:
            return
        value = evaluation.metrics.get(patience.metric or "", evaluation.fitness)
        self.arrived |= value == patience.until
        height = (*evaluation.standing, value)
        if self.height is None or (
            height > self.height and (*height[:-1], value - patience.margin) >= self.height
        ):
            self.height, self.since = height, self.iterations

    def reason(self, limits: RunLimits, best: Evaluation, writing: int) -> str | None:
        target, sound = limits.target_score, not (best.failure or best.error)
        # An early stage's score may be on another scale. OpenEvolve's is taken to be on the same.
        sound = sound and (not best.partial or best.objective == DEFAULT_OBJECTIVES[0])
        if self.arrived or (target is not None and sound and best.fitness >= best.sign * target):
            return "target_score"
        begun = self.iterations + writing
        if limits.iterations is not None and begun >= limits.iterations:
            return "iterations"
        if limits.patience is not None and begun - self.since >= limits.patience:
            return "patience"
        fruitless = max(self.unusable, self.iterations if best.failure else 0)
        return "stalled" if fruitless >= STALL else None


@dataclass
class PatienceStopper:
    unusable: int = 0  # proposals in a row that were not worth a trial
    fruitless: int = 0  # proposals judged since the last commit

    def note(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions:
            if decision.kind == "proposed":
                self.unusable = 0
            elif decision.kind == "committed":
                self.fruitless = self.unusable = 0
            elif decision.kind == "kept":
                self.fruitless += 1
            elif decision.kind == "rejected":
                self.fruitless += 1
                self.unusable += not decision.patch

    def reason(self, limits: RunLimits, pending: bool) -> str | None:
        if limits.patience is not None and self.fruitless >= limits.patience * limits.n_workers:
            return "patience"
        stalled = self.unusable >= max(STALL, 2 * limits.n_workers)
        return "stalled" if stalled and not pending else None  # a commit may yet change things


@dataclass
class TargetRewardStopper:
    """Runs one version of `dev` on a sample of tasks, and gives up once the target is lost."""

    on: frozenset[int] | None = None
    serial: int = 0
    started: int = 0
    finished: int = 0
    shortfall: float = 0.0
    spent: int = 0
    reached: bool = False

    def step(self, board: Board, target: float) -> Step | None:
        size = min(board.tasks, TARGET_TASKS)
        if self.on is None or self.finished == size or self._lost(size, target):
            near = board.effects.count >= 8 and board.effects.mean >= target - TARGET_NEAR
            if self.on == board.head or not near or self.spent > TARGET_SHARE * board.steps:
                return None
            self.on, self.serial = board.head, self.serial + 1
            self.started, self.finished, self.shortfall = 0, 0, 0.0
        if self.started == size:
            return None
        self.started += 1
        self.spent += 1
        on, artifact = board.together(sorted(self.on))
        note = {"role": "target", "on": sorted(on), "serial": self.serial}
        return Step(MEASURE, artifact, (self.spent % board.tasks,), note=note)

    def observe(self, board: Board, step: Step, rollout: Rollout, target: float | None) -> None:
        if step.note["serial"] != self.serial or target is None:
            return
        size = min(board.tasks, TARGET_TASKS)
        self.finished += 1
        self.shortfall += 1 - (target if rollout.status == "lost" else rollout.reward)
        self.reached = self.finished == size and not self._lost(size, target)

    def _lost(self, size: int, target: float) -> bool:
        return self.shortfall > size * (1 - target) + 1e-9
