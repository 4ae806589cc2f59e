"""A task, the output that answers it, and the score that the output gets."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from evograft.core.text import truncate

TRACED_CHARS = 600  # of each call and each result, in a trace


@dataclass(frozen=True)
class Task:
    """One problem. `gold` is its right answer, as any JSON value.

    Tasks that share a `group` stay on one side of the sealed split. `fields` holds the row's
    columns, all but the gold one.
    """

    prompt: str
    gold: Any = None
    group: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def gold_text(self) -> str:
        """The gold answer as a model would write it."""
        if self.gold is None or isinstance(self.gold, str):
            return self.gold or ""
        return json.dumps(self.gold, ensure_ascii=False)


def column_value(task: Task, column: str, default: Any = None) -> Any:
    """Of a column that has a meaning to us, however its header is capitalised."""
    wanted = column.strip().casefold()
    return next((v for k, v in task.fields.items() if str(k).strip().casefold() == wanted), default)


@dataclass(frozen=True)
class Score:
    """A reward in [0, 1], with what a reflector needs to learn from it.

    `component` names the part of the artifact that the feedback is about.
    """

    reward: float
    feedback: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)
    trace: str = ""
    component: str | None = None

    def __float__(self) -> float:
        return float(self.reward)


@dataclass(frozen=True)
class Rollout:
    """One attempt at the task with this index.

    `failed` is the candidate's fault and counts as the worst reward. `lost` is the
    infrastructure's, and is left out.
    """

    task: int
    status: Literal["ok", "failed", "lost"]
    output: str = ""
    score: Score | None = None
    error: str = ""

    @property
    def reward(self) -> float:
        return self.score.reward if self.score else 0.0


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


class Output(str):
    """An output that still knows its trajectory, so that solvers and rewards can take either."""

    trajectory: Trajectory

    @classmethod
    def of(cls, trajectory: Trajectory, text: str | None = None) -> Output:
        answer = cls(trajectory.answer if text is None else text)
        answer.trajectory = trajectory
        return answer


def format_actions(actions: Iterable[Action]) -> str:
    return "\n".join(
        f"{truncate(str(each), TRACED_CHARS)} -> {truncate(each.result, TRACED_CHARS)}"
        for each in actions
    )
