"""Runs `dev` and `stable` side by side on unsealed tasks, for the promotion policy to judge."""

from __future__ import annotations

from dataclasses import dataclass, field

from evograft.core.artifact import Artifact
from evograft.core.steps import MEASURE, Decision, Step
from evograft.core.task import Rollout
from evograft.core.text import counted
from evograft.search.edits.board import Board


@dataclass
class Confirmation:
    serial: int
    stable: Artifact
    dev: Artifact
    tasks: list[int]
    started: int = 0
    finished: int = 0
    halves: dict[int, float] = field(default_factory=dict)
    gains: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, board: Board, stable: Artifact, pairs: int) -> Confirmation:
        """The tasks that an edit was written for would flatter it, so they are left out."""
        own = {task for number in board.head for task in board.edits[number].tasks}
        fresh = [task for task in range(board.tasks) if task not in own] or sorted(own)
        tasks = board.random.sample(fresh, min(pairs, len(fresh)))
        return cls(board.steps, stable, board.weave.compose(board.head), tasks)

    def step(self) -> Step | None:
        if self.started == 2 * len(self.tasks):
            return None
        pair, is_dev = divmod(self.started, 2)
        self.started += 1
        note = {"role": "confirm", "is_dev": is_dev, "serial": self.serial}
        return Step(MEASURE, self.dev if is_dev else self.stable, (self.tasks[pair],), note=note)

    def observe(self, step: Step, rollout: Rollout) -> None:
        self.finished += 1
        if rollout.status == "lost":
            return
        signed = rollout.reward if step.note["is_dev"] else -rollout.reward
        if rollout.task in self.halves:
            self.gains.append(self.halves.pop(rollout.task) + signed)
        else:
            self.halves[rollout.task] = signed

    def decision(self, confirmed: bool) -> Decision:
        wins, losses = sum(g > 0 for g in self.gains), sum(g < 0 for g in self.gains)
        gain = sum(self.gains) / max(1, len(self.gains))
        evidence = (
            f"On {counted(len(self.gains), 'unsealed task')}, dev beat stable on {wins} "
            f"and lost on {losses}: a mean gain of {gain:+.3f}."
        )
        if not self.gains:
            evidence = "No pair was run, so the trials decided."
        if confirmed:
            summary = "dev becomes stable"
            return Decision("promoted", "promoted", summary, evidence, None, "", gain, self.dev)
        return Decision("declined", "unconfirmed", "stable stays", evidence, effect=gain)
