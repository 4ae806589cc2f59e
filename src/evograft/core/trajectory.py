"""What an agent did on one task."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from evograft.core.task import Score
from evograft.core.text import trimmed

TRACED_CHARS = 600  # of each call and each result, in a trace


@dataclass(frozen=True)
class Action:
    """One call of a tool. If it `failed`, `result` says why."""

    tool: str
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    result: str = ""
    failed: bool = False

    def __str__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"{self.tool}({given})"


@dataclass(frozen=True)
class Trajectory:
    """`score` is the environment's, if it gave one. `rounds` counts replies that called tools."""

    answer: str
    actions: tuple[Action, ...] = ()
    score: Score | None = None
    rounds: int = 0


class Answer(str):
    """An output that still knows its trajectory, so that solvers and rewards can take either."""

    trajectory: Trajectory

    @classmethod
    def of(cls, trajectory: Trajectory, text: str | None = None) -> Answer:
        answer = cls(trajectory.answer if text is None else text)
        answer.trajectory = trajectory
        return answer


def trace_of(actions: Iterable[Action]) -> str:
    return "\n".join(
        f"{trimmed(str(each), TRACED_CHARS)} -> {trimmed(each.result, TRACED_CHARS)}"
        for each in actions
    )
