"""Wraps an update as one call that an executor can send to another machine."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from evograft.core.chat import Request
from evograft.core.errors import EvograftError, Rejected, RunStopped
from evograft.core.paths import FileDependency
from evograft.core.text import one_line
from evograft.engine.gateway import describe_error
from evograft.models.open_weights import (
    TEMPLATE_CALLS_MARK,
    OpenWeightsModel,
    has_learned_template_calls,
)
from evograft.models.providers.local import LocalModel, copy_sharing_weights
from evograft.training.updates import (
    TokenizedExample,
    TrainedAdapter,
    TrainerSettings,
    TrainExample,
    UpdateConfig,
    UpdateJob,
)


@dataclass(frozen=True)
class TrainBatch:
    """The input of one update."""

    config: UpdateConfig
    examples: Sequence[TrainExample]
    seed: int
    parent: Path | None = None  # the adapter to start from
    reference: Path | None = None  # the adapter that a policy gradient's KL penalty compares with

    def file_dependencies(self) -> list[FileDependency]:
        return [FileDependency(each) for each in (self.parent, self.reference) if each]


class Trainer:
    """Turns a `TrainBatch` into a `TrainedAdapter`, one at a time. Leaving it frees the network.

    A local model is trained on its own thread, and shares its weights with the updates, unless
    several processes are asked for. Any other is trained in a `ProcessGroup`.
    """

    def __init__(
        self,
        model: OpenWeightsModel,
        replay: Sequence[TrainExample] = (),
        settings: TrainerSettings = TrainerSettings(),  # noqa: B008 (it is frozen)
    ) -> None:
        self.model, self.settings, self._replay_examples = model, settings, replay
        self._lock, self._resources = threading.Lock(), ExitStack()
        self._train: Callable[[UpdateJob], TrainedAdapter] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Trainer, (self.model, self._replay_examples, self.settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._train = None
        self._resources.close()

    @property
    def shares_weights(self) -> bool:
        return isinstance(self.model, LocalModel) and self.settings.processes == 1

    def __call__(self, batch: TrainBatch) -> TrainedAdapter:
        """Raises `RunStopped` if torch fails, as it does when memory runs out."""
        if not (examples := self._tokenize(batch.examples)):
            raise Rejected("too_long", "no example fits the model's context window")
        model, replay = self.model, self._replay if batch.config.replay else ()
        start, reference = (each or model.adapter for each in (batch.parent, batch.reference))
        has_tools = any(each.tools for each in batch.examples)
        is_marked = has_tools or (start and has_learned_template_calls(start))
        job = UpdateJob(
            batch.config, examples, replay, batch.seed, batch.parent, start, reference,
            str(model.checkpoint.source), TEMPLATE_CALLS_MARK if is_marked else {},
        )  # fmt: skip
        with self._lock:
            try:
                train = self._train = self._train or self._start()
                return train(job)
            except Rejected:
                raise
            except Exception as error:  # torch's errors have no common class
                self.__exit__()
                if isinstance(error, EvograftError):
                    raise
                raise RunStopped(_describe_failure(error)) from error

    def _start(self) -> Callable[[UpdateJob], TrainedAdapter]:
        if not (isinstance(self.model, LocalModel) and self.shares_weights):
            from evograft.training.processes import ProcessGroup

            group = ProcessGroup(self.model.checkpoint, self.settings)
            return self._resources.enter_context(closing(group))
        from evograft.training.lora import LoraTrainer

        loaded = self.model.loaded()
        trainer = LoraTrainer(partial(copy_sharing_weights, loaded.network), self.settings)
        return lambda job: loaded.worker.submit(partial(trainer, job)).result()

    @cached_property
    def _replay(self) -> list[TokenizedExample]:
        return self._tokenize(self._replay_examples)

    def _tokenize(self, examples: Iterable[TrainExample]) -> list[TokenizedExample]:
        """Leaves out the examples that do not fit the context window."""
        template, texts = self.model.template, []
        for each in examples:
            prompt = tuple(self.model.encode(Request(each.chat, each.tools))[1])
            reply = each.tokens or (*template.tokenize(each.reply), *template.end_of_turn)
            worse = (*template.tokenize(each.worse), *template.end_of_turn)
            if reply and len(prompt) + max(len(reply), len(worse)) <= template.window:
                texts.append(
                    TokenizedExample(
                        prompt, reply, worse, each.advantage, each.ceiling, each.log_probs
                    )
                )
        return texts


def _describe_failure(error: Exception) -> str:
    cause = one_line(describe_error(error), 600)
    advice = (
        " Resume with a lower --trainer-setting pass_tokens, or --model-setting precision=4bit."
    )
    return f"An update failed. {cause}{advice * ('out of memory' in cause.lower())}"
