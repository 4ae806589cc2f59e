"""GRPO: answers to one task are sampled together, and those that beat the others are reinforced."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, TypeVar

from evograft.core.artifact import ADAPTER_KEY
from evograft.core.errors import InputError, Rejected
from evograft.core.settings import real, whole
from evograft.core.text import format_count
from evograft.methods.base import Method
from evograft.methods.weights.learner import Learner, LearnerSettings, TrainState
from evograft.methods.weights.policy import PolicySample
from evograft.search.routine import together
from evograft.training.updates import TrainExample, UpdateConfig, group_advantages

SUCCESS = 0.5  # a reward above this


@dataclass(frozen=True)
class PolicyGradientSettings(LearnerSettings):
    group: int = whole(8, low=2, high=1_024)
    temperature: float = real(1.0, low=0.01, high=2)
    epochs: int = whole(1, high=100)
    clip: float = real(0.2)
    kl: float = real(0.001, high=100)
    refresh: int = whole(400)


@dataclass
class PolicyGradientState(TrainState):
    reference: str | None = None


P = TypeVar("P", bound=PolicyGradientState)


class PolicyGradient(Learner[P]):
    """What the methods that follow a policy gradient share."""

    @property
    def appetite(self) -> int:
        return int(self.settings.batch * self.settings.group)

    @property
    def in_use(self) -> list[str | None]:
        return [*super().in_use, self.state.reference]

    def gradient(self, **options: Any) -> UpdateConfig:
        given = self.settings
        shared = {"epochs": given.epochs, "clip": given.clip, "temperature": given.temperature}
        return self.recipe("policy", beta=given.kl, **shared, **options)

    def weighed(self, attempts: Sequence[PolicySample]) -> list[TrainExample]:
        """Every token that an attempt wrote has that attempt's advantage in its group."""
        return self.advantaged(attempts, group_advantages([each.reward for each in attempts]))

    def advantaged(
        self, attempts: Iterable[PolicySample], advantages: Iterable[float]
    ) -> list[TrainExample]:
        return [
            replace(example, advantage=advantage, ceiling=self.settings.clip)
            for attempt, advantage in zip(attempts, advantages, strict=True)
            for example in attempt.examples
        ]

    def remember_best(self, attempts: Sequence[PolicySample]) -> None:
        best = max(attempts, key=lambda each: each.reward, default=None)
        if best and best.reward > SUCCESS:
            self.remember(best.examples)

    async def reinforce_groups(self, groups: Sequence[Sequence[PolicySample]]) -> None:
        for group in groups:
            self.remember_best(group)
        examples = [example for group in groups for example in self.weighed(group)]
        await self.reinforce(examples, [each for group in groups for each in group])

    async def reinforce(
        self, examples: Sequence[TrainExample], attempts: Sequence[PolicySample], **options: Any
    ) -> None:
        if not attempts:
            raise Rejected("no_signal", "there was nothing to attempt")
        reward = fmean(each.reward for each in attempts)
        about = f"mean reward {reward:.3f} in {format_count(len(attempts), 'sample')}"
        if not any(each.advantage for each in examples):
            raise Rejected("no_signal", f"{about}, and none beat another for its task")
        state = self.state
        await self.update(self.gradient(**options), examples, about, state.reference)
        if not state.updates % self.settings.refresh:
            state.reference = self.head.artifact[ADAPTER_KEY]


@dataclass(frozen=True)
class GrpoSettings(PolicyGradientSettings):
    format: str = ""
    format_weight: float = real(0.2)

    def __post_init__(self) -> None:
        try:
            re.compile(self.format)
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"format must be a regular expression, but: {error}.") from None


class Grpo(PolicyGradient[PolicyGradientState]):
    async def learn(self) -> None:
        await self.reinforce_groups(await together(map(self._group, self.next_batch())))

    async def _group(self, task: int) -> list[PolicySample]:
        settings = self.settings
        group = await self.attempts(task, settings.group, settings.temperature, scored=True)
        return [*map(self._with_format, group)] if settings.format else group

    def _with_format(self, attempt: PolicySample) -> PolicySample:
        weight, fits = self.settings.format_weight, False
        for last in attempt.examples[-1:]:
            said = f"<think>{last.reasoning}</think>" * bool(last.reasoning) + last.reply
            fits = bool(re.fullmatch(self.settings.format, said.strip(), re.DOTALL))
        return replace(attempt, reward=(1 - weight) * attempt.reward + weight * fits)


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
    on_tasks=Grpo.assembler(PolicyGradientState),
)
