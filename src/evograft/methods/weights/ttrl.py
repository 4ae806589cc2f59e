"""TTRL: GRPO in which the majority of the model's own samples replaces the gold answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from evograft.core.task import Task
from evograft.methods import (
    Learner,
    Method,
    PolicyGradientSettings,
    PolicyGradientState,
    PolicySample,
    grpo_update,
    together,
    whole,
)
from evograft.scoring.votes import extract_answer, majority_vote


@dataclass(frozen=True)
class TtrlSettings(PolicyGradientSettings):
    votes: int = whole(16, low=2, high=1_024)


class MajorityVote(NamedTuple):
    samples: list[PolicySample]  # each has the reward 1 if it gives the commonest answer
    agreement: float  # the share that do
    is_tied: bool = False  # whether as many give another answer


def reward_majority(samples: Sequence[PolicySample], task: Task | None = None) -> MajorityVote:
    label, share = majority_vote([each.output for each in samples], task)
    rewarded = [
        replace(each, reward=float(bool(label) and extract_answer(each.output, task) == label))
        for each in samples
    ]
    others = Counter(extract_answer(each.output, task) for each in rewarded if not each.reward)
    winners = sum(each.reward for each in rewarded)
    return MajorityVote(rewarded, share, any(a and n == winners for a, n in others.items()))


class Ttrl(Learner[PolicyGradientState]):
    gate = "off"

    @property
    def rollouts_per_update(self) -> int:
        return int(self.settings.batch * self.settings.votes)

    async def learn(self) -> None:
        await grpo_update(self, await together(map(self._sample_group, self.next_batch())))

    async def _sample_group(self, task: int) -> list[PolicySample]:
        """Returns the first `group` of the samples. They are independent, so that is unbiased."""
        votes = await self.sample_answers(task, self.settings.votes, scored=False)
        return reward_majority(votes, self.problem.tasks[task]).samples[: self.settings.group]


METHOD = Method(
    kind="learner",
    evolves="a LoRA adapter of an open model",
    feedback="whether each sample agrees with the majority, with no gold",
    pick_when="you have questions but no answers, and a vote of samples beats a single one",
    departures=(
        "It trains on your unsealed questions, not on those that it is scored on.",
        "It votes with 16 samples and trains on 8, where the paper has 64 and 32.",
    ),
    settings=TtrlSettings,
    trains="always",
    needs_gold=False,
    takes_command=True,
    on_tasks=Ttrl.assembler(),
)
