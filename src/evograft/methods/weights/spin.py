"""SPIN: trains the model to prefer each gold answer to its previous version's answer."""

from __future__ import annotations

from dataclasses import dataclass, replace

from evograft.core.errors import Rejected
from evograft.core.text import format_count
from evograft.methods import (
    Learner,
    Method,
    SftSettings,
    TrainExample,
    TrainState,
    real,
    together,
    whole,
)
from evograft.methods.weights.supervised import build_gold_example, require_gold_answers


@dataclass(frozen=True)
class SpinSettings(SftSettings):
    updates: int | None = whole(4)
    learning_rate: float = real(5e-5, low=1e-9)
    beta: float = real(0.1, low=1e-6, high=100)
    temperature: float = real(1.0, high=2)


class Spin(Learner[TrainState]):
    def check_problem(self) -> None:
        require_gold_answers(self)

    @property
    def rollouts_per_update(self) -> int:
        return int(min(self.settings.batch, len(self.training)))

    async def learn(self) -> None:
        """Plays one round. The adapter that it starts from is the opponent and the reference."""
        settings = self.settings
        pairs = [*filter(None, await together(map(self._sample_pair, self.next_batch())))]
        if not pairs:
            raise Rejected("no_signal", "the model already writes the demonstrations")
        self.add_to_replay(pairs)
        options = {"beta": settings.beta, "batch": settings.step_batch, "optimiser": "RMSprop"}
        await self.update("preference", pairs, format_count(len(pairs), "pair"), **options)

    async def _sample_pair(self, task: int) -> TrainExample | None:
        gold = build_gold_example(self, task)
        for sample in await self.sample_answers(task, 1, scored=False):
            if sample.examples and sample.output != gold.reply:
                return replace(gold, worse=sample.output)
        return None


METHOD = Method(
    kind="learner",
    evolves="a LoRA adapter of an open model",
    feedback="the gold answers, against the model's own",
    pick_when="supervised training on your demonstrations has stopped paying",
    departures=(
        "A round has 64 prompts, not 50,000, and no pairs from the round before.",
        "A pair whose two sides are the same is left out, since it has no gradient.",
    ),
    settings=SpinSettings,
    trains="always",
    on_tasks=Spin.assembler(),
)
