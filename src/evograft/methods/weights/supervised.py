"""Supervised training on gold answers: the baseline for the other learners, and their part."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evograft.core.errors import InputError
from evograft.core.settings import whole
from evograft.core.task import Task
from evograft.core.text import format_count
from evograft.methods.base import Method, TaskProblem
from evograft.methods.weights.learner import C, Learner, LearnerSettings, TrainState
from evograft.methods.weights.policy import TrainablePolicy
from evograft.scoring.base import list_gold_answers
from evograft.scoring.text import JsonScorer
from evograft.training.updates import TrainExample


@dataclass(frozen=True)
class SftSettings(LearnerSettings):
    batch: int = whole(64)
    step_batch: int = whole(8, high=4_096)
    measure_every: int = whole(1)


class Sft(Learner[C]):
    """What the methods that train on given replies share."""

    async def imitate(
        self, examples: Sequence[TrainExample], kind: str = "example", keep: bool = True
    ) -> None:
        self.remember(examples if keep else ())
        update = self.recipe("supervised", batch=self.settings.step_batch)
        await self.update(update, examples, format_count(len(examples), kind))


class GoldAnswerSft(Sft[TrainState]):
    """The same, where the replies are the gold answers."""

    def __init__(self, problem: TaskProblem, state: TrainState) -> None:
        super().__init__(problem, state)
        self.refuse_tools()
        if not all(task.gold_text.strip() for task in problem.tasks):
            raise InputError(f"{problem.method} needs a gold answer for every task (--gold).")

    def demonstration(self, number: int) -> TrainExample:
        return TrainExample(
            self.chat_for(number), shown_answer(self.problem.tasks[number], self.trainable)
        )


def shown_answer(task: Task, trainable: TrainablePolicy) -> str:
    """Except as JSON, a list means any of its items."""
    return (
        task.gold_text if isinstance(trainable.reward, JsonScorer) else list_gold_answers(task)[0]
    )


@dataclass(frozen=True)
class SupervisedSettings(SftSettings):
    epochs: int = whole(3)


class Supervised(GoldAnswerSft):
    @property
    def appetite(self) -> int:
        return 0

    @property
    def length(self) -> int:
        passes = self.settings.epochs * math.ceil(len(self.training) / self.settings.batch)
        return int(self.settings.updates or passes)

    async def learn(self) -> None:
        await self.imitate([*map(self.demonstration, self.next_batch())])


METHOD = Method(
    kind="learner",
    evolves="a LoRA adapter of a local model",
    feedback="the gold answers themselves",
    pick_when="the model is yours to train, and the gold answers are what it should write",
    departures=(),
    settings=SupervisedSettings,
    trains="always",
    on_tasks=Supervised.assembler(TrainState),
)
