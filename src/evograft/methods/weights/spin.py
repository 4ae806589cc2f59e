"""SPIN: the model learns to prefer a demonstration to what its last version would have said."""

from __future__ import annotations

from dataclasses import dataclass, replace

from evograft.core.errors import Rejected
from evograft.core.settings import real, whole
from evograft.core.text import format_count
from evograft.methods.base import Method
from evograft.methods.weights import supervised
from evograft.methods.weights.learner import TrainState
from evograft.search.routine import together
from evograft.training.updates import TrainExample


@dataclass(frozen=True)
class SpinSettings(supervised.SftSettings):
    updates: int | None = whole(4)
    learning_rate: float = real(5e-5, low=1e-9)
    beta: float = real(0.1, low=1e-6, high=100)
    temperature: float = real(1.0, high=2)


class Spin(supervised.GoldAnswerSft):
    @property
    def appetite(self) -> int:
        return int(min(self.settings.batch, len(self.training)))

    async def learn(self) -> None:
        """One round. The adapter that it starts from is both the opponent and the reference."""
        settings = self.settings
        if not (pairs := [*filter(None, await together(map(self._pair, self.next_batch())))]):
            raise Rejected("no_signal", "the model already writes the demonstrations")
        self.remember(pairs)
        options = {"beta": settings.beta, "batch": settings.step_batch, "optimiser": "RMSprop"}
        await self.update(
            self.recipe("preference", **options), pairs, format_count(len(pairs), "pair")
        )

    async def _pair(self, task: int) -> TrainExample | None:
        shown = self.demonstration(task)
        for own in await self.attempts(task, 1, self.settings.temperature):
            if own.examples and own.output != shown.reply:
                return replace(shown, worse=own.output)
        return None


METHOD = Method(
    kind="learner",
    evolves="a LoRA adapter of a local model",
    feedback="the gold answers, against the model's own",
    pick_when="supervised training on your demonstrations has stopped paying",
    departures=(
        "A round has 64 prompts, not 50,000, and no pairs from the round before.",
        "A pair whose two sides are the same is left out, since it has no gradient.",
    ),
    settings=SpinSettings,
    trains="always",
    on_tasks=Spin.assembler(TrainState),
)
