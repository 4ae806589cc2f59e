"""GRPO: samples a group of answers to each task, and reinforces those that beat the others."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from evograft.core.errors import InputError
from evograft.core.steps import StepOutcome
from evograft.methods import (
    Learner,
    Method,
    PolicyGradientSettings,
    PolicyGradientState,
    PolicySample,
    grpo_update,
    real,
    together,
)


@dataclass(frozen=True)
class GrpoSettings(PolicyGradientSettings):
    format: str = ""
    format_weight: float = real(0.2)

    def __post_init__(self) -> None:
        try:
            re.compile(self.format)
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"format must be a regular expression, but: {error}.") from None


@dataclass
class GrpoState(PolicyGradientState):
    ahead: list[list[StepOutcome]] = field(default_factory=list)  # the next update's groups


class Grpo(Learner[GrpoState]):
    """With a server, the next batch is sampled during each update, so it is one update old."""

    @property
    def rollouts_per_update(self) -> int:
        return 1 if self.state.ahead else int(self.settings.batch * self.settings.group)

    async def learn(self) -> None:
        state = self.state
        groups = [[*map(PolicySample.from_outcome, each)] for each in state.ahead]
        state.ahead, groups = [], groups or await self._sample_batch()
        needed = self.min_steps + len(state.scores)  # this update may be measured too
        is_last = self.status.ended or (self.steps_left is not None and self.steps_left < needed)
        if is_last or not self.trainable.model.is_remote:
            return await grpo_update(self, groups)
        await together([self.catch_rejection(grpo_update(self, groups)), self._sample_ahead()])
        return None

    async def run_gate(self) -> None:
        await super().run_gate()
        if self.state.head is None:  # they were sampled from updates that have been undone
            self.state.ahead = []

    async def _sample_ahead(self) -> None:
        groups = await self._sample_batch()
        self.state.ahead = [[each.to_outcome() for each in group] for group in groups]

    async def _sample_batch(self) -> list[list[PolicySample]]:
        return await together(map(self._sample_group, self.next_batch()))

    async def _sample_group(self, task: int) -> list[PolicySample]:
        group = await self.sample_answers(task, self.settings.group)
        return [*map(self._add_format_reward, group)] if self.settings.format else group

    def _add_format_reward(self, sample: PolicySample) -> PolicySample:
        """Gives `format_weight` of the reward for a last reply that matches `format`."""
        weight, matches = self.settings.format_weight, False
        if sample.examples:
            last = sample.examples[-1]
            text = f"<think>{last.reasoning}</think>{last.reply}" if last.reasoning else last.reply
            matches = bool(re.fullmatch(self.settings.format, text.strip(), re.DOTALL))
        return replace(sample, reward=(1 - weight) * sample.reward + weight * matches)


METHOD = Method(
    kind="learner",
    evolves="a LoRA adapter of an open model",
    feedback="a rule's reward for each of several samples",
    pick_when="the model is yours to train, it is sometimes right, and a rule can tell when",
    departures=(
        "It trains an adapter and not every weight, so the learning rate is 100 times as high.",
        "An update has 4 tasks with 8 samples each, where DeepSeek-R1 has 32 with 16.",
        "Updates are checked on validation tasks, and undone if they are clearly worse.",
    ),
    settings=GrpoSettings,
    trains="always",
    takes_command=True,
    on_tasks=Grpo.assembler(GrpoState),
)
