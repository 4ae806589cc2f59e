"""GRPO: samples a group of answers to each task, and reinforces those that beat the others."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from evograft.core.errors import InputError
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


class Grpo(Learner[PolicyGradientState]):
    @property
    def rollouts_per_update(self) -> int:
        return int(self.settings.batch * self.settings.group)

    async def learn(self) -> None:
        await grpo_update(self, await together(map(self._sample_group, self.next_batch())))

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
    evolves="a LoRA adapter of a local model",
    feedback="a rule's reward for each of several samples",
    pick_when="the model is yours to train, it is sometimes right, and a rule can tell when",
    departures=(
        "It trains an adapter and not every weight, so the learning rate is 100 times as high.",
        "An update has 4 tasks with 8 samples each, where DeepSeek-R1 has 32 with 16.",
        "Updates are checked on validation tasks, and undone if they are clearly worse.",
    ),
    settings=GrpoSettings,
    trains="always",
    on_tasks=Grpo.assembler(),
)
