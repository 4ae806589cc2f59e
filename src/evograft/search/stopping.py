"""The reasons to stop proposing, other than a budget. All of them look at unsealed tasks only."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from evograft.core.steps import MEASURE, Decision, Limits, Step
from evograft.core.task import Rollout
from evograft.search.edits.board import Board

STALL = 24  # unusable proposals in a row: at even odds of a usable one, 1 run in 16 million
TARGET_TASKS = 50  # enough to place a score within about 0.1
TARGET_NEAR = 0.25  # trials leave some edits off, so their mean runs this far below dev's
TARGET_SHARE = 0.2  # of all steps, so that a target just out of reach does not eat the budget


@dataclass
class Streaks:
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

    def reason(self, limits: Limits, pending: bool) -> str | None:
        if limits.patience is not None and self.fruitless >= limits.patience * limits.n_workers:
            return "patience"
        stalled = self.unusable >= max(STALL, 2 * limits.n_workers)
        return "stalled" if stalled and not pending else None  # a commit may yet change things


@dataclass
class TargetCheck:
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
