"""Self-training: the model's surest answers to unlabelled inputs become its training data."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evograft.core.errors import InputError, Rejected
from evograft.core.protocols import Context, Operator
from evograft.core.settings import real, texts, whole
from evograft.core.steps import Outcome, Step
from evograft.methods.parts import Method, Problem
from evograft.methods.weights.learning import Course
from evograft.methods.weights.supervised import Imitating, ImitationSettings
from evograft.models.local import LocalModel
from evograft.scoring.votes import answer_of, majority
from evograft.search.turns import together
from evograft.training.updates import Example
from evograft.training.weighing import Weighing

WEIGH = "weigh"


@dataclass(frozen=True)
class Settings(ImitationSettings):
    updates: int | None = whole(3)
    learning_rate: float = real(1e-3, low=1e-9)
    labels: Sequence[str] = texts()
    keep: float = real(0.5, low=0.001)
    votes: int = whole(8, high=1_024)
    agreement: float = real(0.6)
    temperature: float = real(1.0, high=2)


def surest(log_probs: Sequence[Sequence[float]], keep: float) -> list[tuple[int, int]]:
    """Rows with their labels: as many of each label, after its prior is divided out.

    A model favours some labels whatever the input, and would otherwise teach itself that.
    """
    chances = [_shares([math.exp(each - max(row)) for each in row]) for row in log_probs]
    priors = [sum(column) or 1.0 for column in zip(*chances, strict=True)]
    fair = [_shares([p / prior for p, prior in zip(row, priors, strict=True)]) for row in chances]
    chosen: list[tuple[int, int]] = []
    for label in range(len(priors)):
        own = [(-row[label], n) for n, row in enumerate(fair) if row.index(max(row)) == label]
        chosen += [(n, label) for _, n in sorted(own)[: math.ceil(keep * len(fair) / len(priors))]]
    return sorted(chosen)


def _shares(weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [each / total for each in weights]


async def _weigh(step: Step, context: Context) -> Outcome:
    return Outcome(notes={WEIGH: (await context.model(WEIGH, step.inputs["chat"])).text})


class SelfTraining(Imitating[Course]):
    gold = "unread"

    def __init__(self, problem: Problem, state: Course) -> None:
        super().__init__(problem, state)
        if labels := self.settings.labels:
            self.refuse_tools()
            if len({*labels}) < max(2, len(labels)):
                raise InputError(f"labels must be two or more that differ, not {labels!r:.60}.")

    def operators(self) -> dict[str, Operator]:
        return super().operators() | {WEIGH: _weigh}

    def models(self) -> dict[str, Any]:
        assert isinstance(self.pupil.model, LocalModel)
        return super().models() | {WEIGH: Weighing(self.pupil.model, self.settings.labels)}

    @property
    def appetite(self) -> int:
        settings = self.settings
        return min(settings.batch, len(self.training)) * (1 if settings.labels else settings.votes)

    async def learn(self) -> None:
        if self.settings.labels:
            examples = await self._labelled(self.deal())
        else:
            found = await together(map(self._voted, self.deal()))
            examples = [example for each in found for example in each]
        if not examples:
            raise Rejected("no_signal", "the model was sure of no answer")
        await self.imitate(examples, "pseudo-label")

    async def _labelled(self, tasks: Sequence[int]) -> list[Example]:
        chats, labels = [*map(self.chat_for, tasks)], self.settings.labels
        steps = [Step(WEIGH, self.head.artifact, inputs={"chat": chat}) for chat in chats]
        outcomes = zip(chats, await self.perform(steps), strict=True)
        weighed = [(chat, json.loads(each.notes[WEIGH])) for chat, each in outcomes if each.notes]
        chosen = surest([row for _, row in weighed], self.settings.keep)
        return [Example(weighed[row][0], labels[label]) for row, label in chosen]

    async def _voted(self, task: int) -> Sequence[Example]:
        """One of the samples that reach the majority's answer, reasoning and all."""
        samples = await self.attempts(task, self.settings.votes, self.settings.temperature)
        answer, share = majority([each.output for each in samples])
        if not answer or share < self.settings.agreement:
            return []
        return next(each for each in samples if answer_of(each.output) == answer).examples


METHOD = Method(
    kind="learner",
    evolves="a LoRA adapter of a local model",
    feedback="its own surest answers, with no gold",
    pick_when="you have inputs but no answers, above all if the answers are a few known labels",
    departures=(
        "Given the labels, it ranks them by likelihood with their priors divided out, and does "
        "not vote.",
        "It reads no gold, so it is not STaR: no answer is revealed after a miss.",
    ),
    settings=Settings,
    trains="always",
    needs_gold=False,
    on_tasks=SelfTraining.assembler(Course),
)
