"""The model that is being trained, as an agent holds it.

Which adapter answers, and who listens, follow a context variable. So an agent needs to know nothing
of training, and a judge or a reflector that was given the same model is never changed by it.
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
from evograft.models.providers.local import LocalModel
from evograft.training.updates import TrainExample


@dataclass(frozen=True)
class SamplingParams:
    """What is None is left as the model has it. `heard` takes each request with its reply."""

    adapter: Path | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    heard: list[TrainExample] | None = None

    def file_dependencies(self) -> list[FileDependency]:
        parts = ADAPTER_CONFIG, ADAPTER_WEIGHTS
        return [
            FileDependency(it, tuple(it / p for p in parts)) for it in filter(None, [self.adapter])
        ]

    def absorb(self, copy: SamplingParams) -> None:
        """What a copy has heard on a worker."""
        if self.heard is not None and copy.heard:
            self.heard.extend(copy.heard[len(self.heard) :])


def sampling_params() -> SamplingParams:
    return current_sampling_params.get() or SamplingParams()


@contextmanager
def use_sampling(**changes: Any) -> Iterator[None]:
    token = current_sampling_params.set(replace(sampling_params(), **changes))
    try:
        yield
    finally:
        current_sampling_params.reset(token)


class PolicyModel(Model):
    def __init__(self, base: Model) -> None:  # its name and its settings stay those of `base`
        self.base, self.calls_tools = base, base.calls_tools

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
        now, model, chat = sampling_params(), self.base, tuple(messages)
        if isinstance(model, LocalModel):
            seed = None if now.seed is None else (now.seed + len(now.heard or ())) % 2**63
            model = model.with_adapter(now.adapter, seed)
        warmth = temperature if now.temperature is None else now.temperature
        longest = max_tokens or now.max_tokens
        reply = model.chat(chat, tools=tools, max_tokens=longest, temperature=warmth)
        if now.heard is not None:
            now.heard.append(TrainExample(chat, reply.text, reply.tokens, reply.reasoning))
        return reply

    def send(self, request: Request) -> Reply:
        return self.base.send(request)

    def worst_case(self, request: Request) -> ReplyUsage:
        return self.base.worst_case(request)

    def cost(self, input_tokens: int, output_tokens: int) -> float | None:
        return self.base.cost(input_tokens, output_tokens)
