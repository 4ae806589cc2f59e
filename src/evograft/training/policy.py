"""Wraps the model that is being trained, so that a learner controls how it is sampled.

A context variable holds the adapter, the temperature and the list that records calls. So an agent
needs to know nothing of training, and a judge or a reflector with the same model gets no adapter.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evograft.core.artifact import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from evograft.core.chat import Message, Reply, ReplyUsage, Request, current_sampling_params
from evograft.core.paths import FileDependency
from evograft.models.base import Model
from evograft.models.chat_template import write_calls
from evograft.models.open_weights import OpenWeightsModel
from evograft.training.updates import TrainExample


@dataclass(frozen=True)
class SamplingParams:
    """Overrides for the calls of a `PolicyModel`. None keeps the model's own value."""

    adapter: Path | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    seeds: Iterator[int] | None = None  # one for each call, even if they are made at once
    calls: list[TrainExample] | None = None  # each request is appended, with its reply

    def file_dependencies(self) -> list[FileDependency]:
        if not self.adapter:
            return []
        files = self.adapter / ADAPTER_CONFIG, self.adapter / ADAPTER_WEIGHTS
        return [FileDependency(self.adapter, files)]

    def absorb(self, copy: SamplingParams) -> None:
        """Appends the calls that a copy recorded on a worker, and passes over their seeds."""
        if self.calls is not None and self.seeds and copy.calls:
            for call in copy.calls[len(self.calls) :]:
                self.calls.append(call)
                next(self.seeds)


def sampling_params() -> SamplingParams:
    return current_sampling_params.get() or SamplingParams()


@contextmanager
def use_sampling(**changes: Any) -> Iterator[None]:
    """Changes these fields of `SamplingParams` within the block."""
    token = current_sampling_params.set(replace(sampling_params(), **changes))
    try:
        yield
    finally:
        current_sampling_params.reset(token)


@contextmanager
def record_calls(seed: int = 0, **changes: Any) -> Iterator[list[TrainExample]]:
    """Works as `use_sampling` does, and yields a list of the calls that `PolicyModel`s make."""
    calls: list[TrainExample] = []
    with use_sampling(calls=calls, seeds=iter(range(seed % 2**62, 2**63 - 1)), **changes):
        yield calls


class PolicyModel(Model):
    """Applies the current `SamplingParams` to `base`, whose name and settings it keeps."""

    def __init__(self, base: Model) -> None:
        self.base = base
        self.calls_tools, self.reads_images = base.calls_tools, base.reads_images

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "base"), name)

    def chat(
        self,
        messages: Iterable[Message],
        *,
        tools: Iterable[Mapping[str, Any]] = (),
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> Reply:
        params, model, chat = sampling_params(), self.base, tuple(messages)
        if isinstance(model, OpenWeightsModel):
            model = model.with_adapter(params.adapter, next(params.seeds) if params.seeds else None)
        if params.temperature is not None:
            temperature = params.temperature
        max_tokens = max_tokens or params.max_tokens
        offered = tuple(tools)
        reply = model.chat(chat, tools=offered, max_tokens=max_tokens, temperature=temperature)
        if params.calls is not None:
            text = write_calls(reply.text, [call.as_json() for call in reply.tool_calls])
            example = TrainExample(chat, text, reply.tokens, reply.reasoning, tools=offered)
            params.calls.append(replace(example, log_probs=reply.log_probs))
        return reply

    def send(self, request: Request) -> Reply:
        return self.base.send(request)

    def worst_case(self, request: Request) -> ReplyUsage:
        return self.base.worst_case(request)

    def cost(self, input_tokens: int, output_tokens: int) -> float | None:
        return self.base.cost(input_tokens, output_tokens)
