"""Supervised fine-tuning on the gold answers, which is the baseline for the other learners."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from evograft.core.errors import InputError
from evograft.core.protocols import Reward
from evograft.core.task import Task
from evograft.methods import (
    Learner,
    Method,
    SftSettings,
    TrainExample,
    TrainState,
    sft_update,
    whole,
)
from evograft.scoring.assertions import AssertScorer
from evograft.scoring.golds import list_gold_answers
from evograft.scoring.reading import ReadingScorer
from evograft.scoring.text import JsonScorer


@dataclass(frozen=True)
class SupervisedSettings(SftSettings):
    epochs: int = whole(3)


class Supervised(Learner[TrainState]):
    rollouts_per_update = 0

    def check_problem(self) -> None:
        require_gold_answers(self)

    @property
    def max_turns(self) -> int:
        batches = math.ceil(len(self.training) / self.settings.batch)
        return int(self.settings.updates or self.settings.epochs * batches)

    async def learn(self) -> None:
        await sft_update(self, [build_gold_example(self, task) for task in self.next_batch()])


def require_gold_answers(learner: Learner[Any]) -> None:
    learner.refuse_tools()
    if not all(task.gold_text.strip() for task in learner.problem.tasks):
        raise InputError(f"{learner.problem.method} needs a gold answer for every task (--gold).")
    get_gold_reply(learner.problem.tasks[0], learner.trainable.reward)  # it refuses assertions


def build_gold_example(learner: Learner[Any], task: int) -> TrainExample:
    reply = get_gold_reply(learner.problem.tasks[task], learner.trainable.reward)
    return TrainExample(learner.build_chat(task), reply)


def get_gold_reply(task: Task, reward: Reward | None) -> str:
    """Returns the text to imitate. A list holds alternatives, unless it is JSON or a set."""
    is_set = isinstance(reward, ReadingScorer) and reward.column.is_set
    if isinstance(reward, AssertScorer):
        raise InputError("Assertions are no answers to imitate. Name a column of them with --gold.")
    is_whole = is_set or isinstance(reward, JsonScorer)
    return task.gold_text if is_whole else list_gold_answers(task)[0]


METHOD = Method(
    kind="learner",
    evolves="a LoRA adapter of an open model",
    feedback="the gold answers themselves",
    pick_when="the model is yours to train, and the gold answers are what it should write",
    settings=SupervisedSettings,
    trains="always",
    on_tasks=Supervised.assembler(),
)
