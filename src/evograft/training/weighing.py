"""How likely a local model finds each of a few replies. It is a request like any other."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import ProviderError
from evograft.models.base import Model
from evograft.models.local import LocalModel
from evograft.models.local.adapters import version_of
from evograft.models.local.decoding import can_pack
from evograft.training.policy import steering

if TYPE_CHECKING:
    from evograft.training.likelihood import Text


@dataclass
class _Asked:
    network: Any
    texts: Sequence[Text]
    weights: list[float] = field(default_factory=list)


class Weighing(Model):
    """Its reply is a JSON list: the log-probability that the policy's begins with each choice."""

    def __init__(self, model: LocalModel, choices: Sequence[str]) -> None:
        super().__init__(model.name)
        self._model, self._choices = model, choices
        self._waiting: deque[_Asked] = deque()

    def send(self, request: Request) -> Reply:
        from evograft.training.likelihood import Text

        loaded, prompt = self._model.loaded(), tuple(self._model.encode(request)[1])
        encode = loaded.tokenizer.encode
        texts = [Text(prompt, (*encode(each, add_special_tokens=False),)) for each in self._choices]
        if max(len(each.whole) for each in texts) > loaded.window:
            raise ProviderError(f"The prompt does not fit the window of {self.name}.", "request")
        network = version_of(loaded.network, steering().adapter or self._model.adapter).network
        self._waiting.append(asked := _Asked(network, texts))
        loaded.worker.submit(partial(self._weigh, asked)).result()
        return Reply(json.dumps(asked.weights), usage=self.worst_case(request))

    def _weigh(self, own: _Asked) -> None:
        """With all the others that are waiting, since their prompts mostly start alike."""
        import torch

        from evograft.training.likelihood import log_probs, passes

        if own.weights:
            return
        waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
        self._waiting.extend(each for each in waiting if each.network is not own.network)
        group = [own, *(e for e in waiting if e.network is own.network and e is not own)]
        texts = [text for each in group for text in each.texts]
        found: dict[Text, float] = {}
        with torch.inference_mode():
            for some in passes(texts, can_pack(own.network)):
                logs = log_probs(own.network, [texts[number] for number in some])
                found |= {texts[n]: log.sum().item() for n, log in zip(some, logs, strict=True)}
        for each in group:
            each.weights = [found[text] for text in each.texts]

    def worst_case(self, request: Request) -> ReplyUsage:
        read = len(self._model.encode(request)[1])
        return ReplyUsage(read + sum(map(self._model.count_tokens, self._choices)), 0, 0.0)
