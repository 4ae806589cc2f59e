"""How likely a local model finds each of a few replies. It is a request like any other."""

from __future__ import annotations

import json
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError, Rejected
from evograft.core.protocols import Operator, OperatorContext
from evograft.core.settings import real, text_list, whole
from evograft.core.steps import Step, StepOutcome
from evograft.methods.base import Method, TaskProblem
from evograft.methods.weights.learner import TrainState
from evograft.methods.weights.supervised import Sft, SftSettings
from evograft.models.base import Model
from evograft.models.decoding import can_pack
from evograft.models.providers.local import LocalModel, apply_adapter
from evograft.scoring.number import extract_answer, majority_vote
from evograft.search.routine import together
from evograft.training.policy import sampling_params
from evograft.training.updates import TrainExample

if TYPE_CHECKING:
    from evograft.training.lora import TokenizedExample

WEIGH = "weigh"


@dataclass
class _LikelihoodRequest:
    network: Any
    texts: Sequence[TokenizedExample]
    weights: list[float] = field(default_factory=list)


class LabelLikelihoodModel(Model):
    """Its reply is a JSON list: the log-probability that the policy's begins with each choice."""

    def __init__(self, model: LocalModel, choices: Sequence[str]) -> None:
        super().__init__(model.name)
        self._model, self._choices = model, choices
        self._waiting: deque[_LikelihoodRequest] = deque()

    def send(self, request: Request) -> Reply:
        from evograft.training.lora import TokenizedExample

        loaded, prompt = self._model.loaded(), tuple(self._model.encode(request)[1])
        encode = loaded.tokenizer.encode
        texts = [
            TokenizedExample(prompt, (*encode(each, add_special_tokens=False),))
            for each in self._choices
        ]
        if max(len(each.whole) for each in texts) > loaded.window:
            raise ProviderError(f"The prompt does not fit the window of {self.name}.", "request")
        network = apply_adapter(
            loaded.network, sampling_params().adapter or self._model.adapter
        ).network
        self._waiting.append(asked := _LikelihoodRequest(network, texts))
        loaded.worker.submit(partial(self._weigh, asked)).result()
        return Reply(json.dumps(asked.weights), usage=self.worst_case(request))

    def _weigh(self, own: _LikelihoodRequest) -> None:
        """With all the others that are waiting, since their prompts mostly start alike."""
        import torch

        from evograft.training.lora import log_probs, passes

        if own.weights:
            return
        waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
        self._waiting.extend(each for each in waiting if each.network is not own.network)
        group = [own, *(e for e in waiting if e.network is own.network and e is not own)]
        texts = [text for each in group for text in each.texts]
        found: dict[TokenizedExample, float] = {}
        with torch.inference_mode():
            for some in passes(texts, can_pack(own.network)):
                logs = log_probs(own.network, [texts[number] for number in some])
                found |= {texts[n]: log.sum().item() for n, log in zip(some, logs, strict=True)}
        for each in group:
            each.weights = [found[text] for text in each.texts]

    def worst_case(self, request: Request) -> ReplyUsage:
        read = len(self._model.encode(request)[1])
        return ReplyUsage(read + sum(map(self._model.count_tokens, self._choices)), 0, 0.0)


@dataclass(frozen=True)
class SelfTrainingSettings(SftSettings):
    updates: int | None = whole(3)
    learning_rate: float = real(1e-3, low=1e-9)
    labels: Sequence[str] = text_list()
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


async def _weigh(step: Step, context: OperatorContext) -> StepOutcome:
    return StepOutcome(notes={WEIGH: (await context.model(WEIGH, step.inputs["chat"])).text})


class SelfTraining(Sft[TrainState]):
    gold = "unread"

    def __init__(self, problem: TaskProblem, state: TrainState) -> None:
        super().__init__(problem, state)
        if labels := self.settings.labels:
            self.refuse_tools()
            if len({*labels}) < max(2, len(labels)):
                raise InputError(f"labels must be two or more that differ, not {labels!r:.60}.")

    def operators(self) -> dict[str, Operator]:
        return super().operators() | {WEIGH: _weigh}

    def models(self) -> dict[str, Any]:
        assert isinstance(self.trainable.model, LocalModel)
        return super().models() | {
            WEIGH: LabelLikelihoodModel(self.trainable.model, self.settings.labels)
        }

    @property
    def appetite(self) -> int:
        settings = self.settings
        return min(settings.batch, len(self.training)) * (1 if settings.labels else settings.votes)

    async def learn(self) -> None:
        if self.settings.labels:
            examples = await self._labelled(self.next_batch())
        else:
            found = await together(map(self._voted, self.next_batch()))
            examples = [example for each in found for example in each]
        if not examples:
            raise Rejected("no_signal", "the model was sure of no answer")
        await self.imitate(examples, "pseudo-label")

    async def _labelled(self, tasks: Sequence[int]) -> list[TrainExample]:
        chats, labels = [*map(self.chat_for, tasks)], self.settings.labels
        steps = [Step(WEIGH, self.head.artifact, inputs={"chat": chat}) for chat in chats]
        outcomes = zip(chats, await self.perform(steps), strict=True)
        weighed = [(chat, json.loads(each.notes[WEIGH])) for chat, each in outcomes if each.notes]
        chosen = surest([row for _, row in weighed], self.settings.keep)
        return [TrainExample(weighed[row][0], labels[label]) for row, label in chosen]

    async def _voted(self, task: int) -> Sequence[TrainExample]:
        """One of the samples that reach the majority's answer, reasoning and all."""
        samples = await self.attempts(task, self.settings.votes, self.settings.temperature)
        answer, share = majority_vote([each.output for each in samples])
        if not answer or share < self.settings.agreement:
            return []
        return next(each for each in samples if extract_answer(each.output) == answer).examples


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
    settings=SelfTrainingSettings,
    trains="always",
    needs_gold=False,
    on_tasks=SelfTraining.assembler(TrainState),
)
