"""Supervised training on gold answers: the baseline for the other learners, and their part."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evograft.core.errors import InputError
from evograft.core.settings import whole
from evograft.core.task import Task
from evograft.core.text import counted
from evograft.methods.parts import Method, Problem
from evograft.methods.weights.learning import C, Course, LearnerSettings, Learning
from evograft.methods.weights.pupil import Pupil
from evograft.scoring.base import golds
from evograft.scoring.structured import Json
from evograft.training.updates import Example


@dataclass(frozen=True)
class ImitationSettings(LearnerSettings):
    batch: int = whole(64)
    step_batch: int = whole(8, high=4_096)
    measure_every: int = whole(1)


class Imitating(Learning[C]):
    """What the methods that train on given replies share."""

    async def imitate(
        self, examples: Sequence[Example], kind: str = "example", keep: bool = True
    ) -> None:
        self.remember(examples if keep else ())
        update = self.recipe("supervised", batch=self.settings.step_batch)
        await self.update(update, examples, counted(len(examples), kind))


class Demonstrated(Imitating[Course]):
    """The same, where the replies are the gold answers."""

    def __init__(self, problem: Problem, state: Course) -> None:
        super().__init__(problem, state)
        self.refuse_tools()
        if not all(task.gold_text.strip() for task in problem.tasks):
            raise InputError(f"{problem.method} needs a gold answer for every task (--gold).")

    def demonstration(self, number: int) -> Example:
        return Example(self.chat_for(number), shown_answer(self.problem.tasks[number], self.pupil))


def shown_answer(task: Task, pupil: Pupil) -> str:
    """Except as JSON, a list means any of its items."""
    return task.gold_text if isinstance(pupil.reward, Json) else golds(task)[0]


@dataclass(frozen=True)
class Settings(ImitationSettings):
    epochs: int = whole(3)


class Supervised(Demonstrated):
    @property
    def appetite(self) -> int:
        return 0

    @property
    def length(self) -> int:
        passes = self.settings.epochs * math.ceil(len(self.training) / self.settings.batch)
        return int(self.settings.updates or passes)

    async def learn(self) -> None:
        await self.imitate([*map(self.demonstration, self.deal())])


METHOD = Method(
    kind="learner",
    evolves="a LoRA adapter of a local model",
    feedback="the gold answers themselves",
    pick_when="the model is yours to train, and the gold answers are what it should write",
    departures=(),
    settings=Settings,
    trains="always",
    on_tasks=Supervised.assembler(Course),
)
