"""Supervised training on gold answers: the baseline for the other learners, and their part."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evograft.agents import LLMAgent
from evograft.core.errors import InputError
from evograft.core.settings import whole
from evograft.core.text import counted
from evograft.methods.parts import Method, Problem
from evograft.methods.weights.learning import C, Course, LearnerSettings, Learning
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

    async def imitate(self, examples: Sequence[Example], kind: str = "example") -> None:
        self.remember(examples)
        update = self.recipe("supervised", batch=self.settings.step_batch)
        await self.update(update, examples, counted(len(examples), kind))


@dataclass(frozen=True)
class Settings(ImitationSettings):
    epochs: int = whole(3)


class Supervised(Imitating[Course]):
    def __init__(self, problem: Problem, state: Course) -> None:
        super().__init__(problem, state)
        if problem.agent and problem.agent.has_tools:
            raise InputError(
                f"{problem.method} trains on answers. For an agent's calls, use early-experience."
            )
        if not all(task.gold_text.strip() for task in problem.tasks):
            raise InputError(f"{problem.method} needs a gold answer for every task (--gold).")

    @property
    def appetite(self) -> int:
        return 0

    @property
    def length(self) -> int:
        passes = self.settings.epochs * math.ceil(len(self.training) / self.settings.batch)
        return int(self.settings.updates or passes)

    def demonstration(self, number: int) -> Example:
        task = self.problem.tasks[number]
        chat = LLMAgent.messages(self.problem.strategy.render(self.start.artifact), task)
        whole_list = isinstance(self.pupil.reward, Json)  # otherwise a list means any of its items
        return Example(tuple(chat), task.gold_text if whole_list else golds(task)[0])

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
