"""TTRL: GRPO in which the majority of the model's own samples stands in for the gold answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from evograft.core.settings import whole
from evograft.methods.base import Method
from evograft.methods.weights.grpo import (
    PolicyGradient,
    PolicyGradientSettings,
    PolicyGradientState,
)
from evograft.methods.weights.policy import PolicySample
from evograft.scoring.number import extract_answer, majority_vote
from evograft.search.routine import together


@dataclass(frozen=True)
class TtrlSettings(PolicyGradientSettings):
    votes: int = whole(16, low=2, high=1_024)


def by_majority(samples: Sequence[PolicySample]) -> tuple[list[PolicySample], float]:
    """Each rewarded for giving the commonest answer, and the share that gives it."""
    label, share = majority_vote([each.output for each in samples])
    agrees = (bool(label) and extract_answer(each.output) == label for each in samples)
    return [replace(s, reward=float(it)) for s, it in zip(samples, agrees, strict=True)], share


class Ttrl(PolicyGradient[PolicyGradientState]):
    gold = "unread"

    @property
    def appetite(self) -> int:
        return int(self.settings.batch * self.settings.votes)

    async def learn(self) -> None:
        await self.reinforce_groups(await together(map(self._group, self.next_batch())))

    async def _group(self, task: int) -> list[PolicySample]:
        settings = self.settings
        voted, _ = by_majority(await self.attempts(task, settings.votes, settings.temperature))
        return voted[: settings.group]  # they are independent, so any are a fair draw


METHOD = Method(
    kind="learner",
    evolves="a LoRA adapter of a local model",
    feedback="whether each sample agrees with the majority, with no gold",
    pick_when="you have questions but no answers, and a vote of samples beats a single one",
    departures=(
        "It trains on your unsealed questions, not on those that it is scored on.",
        "It votes with 16 samples and trains on 8, where the paper has 64 and 32.",
    ),
    settings=TtrlSettings,
    trains="always",
    needs_gold=False,
    on_tasks=Ttrl.assembler(PolicyGradientState),
)
