"""Self-training: the model's most confident answers to unlabelled inputs become its examples."""

from __future__ import annotations

import json
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError, Rejected
from evograft.core.protocols import Operator, OperatorContext
from evograft.core.settings import text_list
from evograft.core.steps import Step, StepOutcome
from evograft.methods import (
    Learner,
    Method,
    SftSettings,
    TrainExample,
    TrainState,
    real,
    sft_update,
    together,
    whole,
)
from evograft.models.base import Model
from evograft.models.decoding import can_pack
from evograft.models.providers.local import LocalModel, apply_adapter
from evograft.scoring.votes import extract_answer, majority_vote
from evograft.training.policy import sampling_params
from evograft.training.updates import TokenizedExample, TrainerSettings

SCORE_LABELS = "weigh"


@dataclass(frozen=True)
class SelfTrainingSettings(SftSettings):
    updates: int | None = whole(3)
    learning_rate: float = real(1e-3, low=1e-9)
    labels: Sequence[str] = text_list()
    keep: float = real(0.5, low=0.001)
    votes: int = whole(8, high=1_024)
    agreement: float = real(0.6)
    temperature: float = real(1.0, high=2)


class SelfTraining(Learner[TrainState]):
    gate = "off"

    def check_problem(self) -> None:
        if labels := self.settings.labels:
            self.refuse_tools()
            if not isinstance(self.trainable.model, LocalModel):
                raise InputError("Ranking labels needs a local model. Leave `labels` out.")
            if len({*labels}) < max(2, len(labels)):
                raise InputError(f"labels must be two or more that differ, not {labels!r:.60}.")

    def operators(self) -> dict[str, Operator]:
        return super().operators() | {SCORE_LABELS: _score_labels}

    def models(self) -> dict[str, Any]:
        if not isinstance(model := self.trainable.model, LocalModel):
            return super().models()
        return super().models() | {SCORE_LABELS: LabelLikelihoodModel(model, self.settings.labels)}

    @property
    def rollouts_per_update(self) -> int:
        settings = self.settings
        return min(settings.batch, len(self.training)) * (1 if settings.labels else settings.votes)

    async def learn(self) -> None:
        if self.settings.labels:
            examples = await self._label_by_likelihood(self.next_batch())
        else:
            by_task = await together(map(self._label_by_vote, self.next_batch()))
            examples = [example for each in by_task for example in each]
        if not examples:
            raise Rejected("no_signal", "the model was sure of no answer")
        await sft_update(self, examples, "pseudo-label")

    async def _label_by_vote(self, task: int) -> Sequence[TrainExample]:
        """Returns one sample that reaches the majority's answer, with its reasoning."""
        settings = self.settings
        samples = await self.sample_answers(task, settings.votes, scored=False)
        asked = self.problem.tasks[task]
        answer, share = majority_vote([each.output for each in samples], asked)
        if not answer or share < settings.agreement:
            return []
        return next(e for e in samples if extract_answer(e.output, asked) == answer).examples

    async def _label_by_likelihood(self, tasks: Sequence[int]) -> list[TrainExample]:
        chats, labels = [*map(self.build_chat, tasks)], self.settings.labels
        steps = [Step(SCORE_LABELS, self.head.artifact, inputs={"chat": chat}) for chat in chats]
        outcomes = zip(chats, await self.run_steps(steps), strict=True)
        rows = [(chat, json.loads(it.notes[SCORE_LABELS])) for chat, it in outcomes if it.notes]
        chosen = select_confident([log_probs for _, log_probs in rows], self.settings.keep)
        return [TrainExample(rows[row][0], labels[label]) for row, label in chosen]


def select_confident(log_probs: Sequence[Sequence[float]], keep: float) -> list[tuple[int, int]]:
    """Returns (row, label) for the most confident `keep` of the rows, equally many per label.

    Each label's prior is divided out first. A model favours some labels whatever the input, and
    training would otherwise strengthen that bias.
    """
    raw = [_normalize([math.exp(each - max(row)) for each in row]) for row in log_probs]
    priors = [sum(column) or 1.0 for column in zip(*raw, strict=True)]
    rows = [_normalize([p / prior for p, prior in zip(row, priors, strict=True)]) for row in raw]
    chosen: list[tuple[int, int]] = []
    for label in range(len(priors)):
        own = [(-row[label], n) for n, row in enumerate(rows) if row.index(max(row)) == label]
        chosen += [(n, label) for _, n in sorted(own)[: math.ceil(keep * len(rows) / len(priors))]]
    return sorted(chosen)


def _normalize(weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [each / total for each in weights]


async def _score_labels(step: Step, context: OperatorContext) -> StepOutcome:
    reply = await context.model(SCORE_LABELS, step.inputs["chat"])
    return StepOutcome(notes={SCORE_LABELS: reply.text})


@dataclass
class _LikelihoodRequest:
    network: Any
    texts: Sequence[TokenizedExample]
    log_probs: list[float] = field(default_factory=list)


class LabelLikelihoodModel(Model):
    """Replies with a JSON list: the log-probability that the policy's reply starts with each label.

    It is a model so that its calls are budgeted, recorded and replayed like any others.
    """

    def __init__(self, model: LocalModel, labels: Sequence[str]) -> None:
        super().__init__(model.name)
        self._model, self._labels = model, labels
        self._waiting: deque[_LikelihoodRequest] = deque()

    def send(self, request: Request) -> Reply:
        loaded, prompt = self._model.loaded(), tuple(self._model.encode(request)[1])
        template = self._model.template
        texts = [TokenizedExample(prompt, tuple(template.tokenize(each))) for each in self._labels]
        if max(len(each.tokens) for each in texts) > template.window:
            raise ProviderError(f"The prompt does not fit the window of {self.name}.", "request")
        adapter = sampling_params().adapter or self._model.adapter
        pending = _LikelihoodRequest(apply_adapter(loaded.network, adapter).network, texts)
        self._waiting.append(pending)
        loaded.worker.submit(partial(self._compute, pending)).result()
        return Reply(json.dumps(pending.log_probs), usage=self.worst_case(request))

    def _compute(self, own: _LikelihoodRequest) -> None:
        """Batches `own` with the other waiting requests, since their prompts share a prefix."""
        import torch

        from evograft.training.losses import log_probs, split_passes

        if own.log_probs:
            return
        waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
        self._waiting.extend(each for each in waiting if each.network is not own.network)
        batch = [own, *(e for e in waiting if e.network is own.network and e is not own)]
        texts = [text for each in batch for text in each.texts]
        totals: dict[TokenizedExample, float] = {}
        with torch.inference_mode():
            limit = TrainerSettings.pass_tokens * can_pack(own.network)
            for numbers in split_passes(texts, range(len(texts)), limit):
                logs = log_probs(own.network, [texts[number] for number in numbers])
                totals |= {texts[n]: log.sum().item() for n, log in zip(numbers, logs, strict=True)}
        for each in batch:
            each.log_probs = [totals[text] for text in each.texts]

    def worst_case(self, request: Request) -> ReplyUsage:
        prompt_tokens = len(self._model.encode(request)[1])
        return ReplyUsage(prompt_tokens + sum(map(self._model.count_tokens, self._labels)), 0, 0.0)


METHOD = Method(
    kind="learner",
    evolves="a LoRA adapter of an open model",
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
    on_tasks=SelfTraining.assembler(),
)
