"""One update: from an adapter and its optimiser's state to the next of each."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from random import Random
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from evograft.core.chat import Request
from evograft.core.errors import Rejected
from evograft.ledger.weights import OPTIMISER
from evograft.models.local import LocalModel
from evograft.models.local.adapters import adapted, twin, version_of
from evograft.models.local.decoding import can_pack
from evograft.models.messages import encodable
from evograft.training.gradient import follow_gradient
from evograft.training.likelihood import Text, log_probs, passes
from evograft.training.updates import Example, Update, asking

LARGEST_GRADIENT = 1.0


class Learner:
    """It starts from `parent`, or else from the model as it is. Neither is changed."""

    def __init__(self, model: LocalModel, parent: Path | None, update: Update, seed: int) -> None:
        self._model, self._loaded, self._update = model, model.loaded(), update
        self._seed, self._can_pack = seed % 2**32, can_pack(self._loaded.network)
        torch.manual_seed(self._seed)
        if start := parent or model.adapter:
            self.network = adapted(self._loaded.network, start, trainable=True)
        else:
            self.network = _with_new_adapter(self._loaded.network, update.rank)
        self.network.eval()  # dropout would make it another policy than the one that was sampled
        self._trained = {name: p for name, p in self.network.named_parameters() if p.requires_grad}
        kind = getattr(torch.optim, update.optimiser)
        self._optimiser = kind(self._trained.values(), lr=update.learning_rate, weight_decay=0)
        if parent and (parent / OPTIMISER).exists():
            self._restore(load_file(parent / OPTIMISER))

    def learn(
        self,
        examples: Iterable[Example],
        earlier: Iterable[Example] = (),
        reference: Path | None = None,
    ) -> float:
        """Returns the loss. A policy gradient is held near `reference`, or the model as it is."""
        update, optimiser = self._update, self._optimiser
        if not (rows := self._encoded(examples)):
            raise Rejected("too_long", "no example fits the model's context window")
        old = [text for _, text in self._encoded(earlier)] if update.replay else []
        batch, random = len(rows) if update.loss == "policy" else update.batch, Random(self._seed)
        share = min(len(old), math.ceil(batch * update.replay / (1 - update.replay)))
        optimiser.register_step_pre_hook(lambda *_: self._before_step(random.sample(old, share)))
        if update.loss == "policy":
            anchor = version_of(self._loaded.network, reference or self._model.adapter).network
            loss = follow_gradient(self.network, anchor, optimiser, rows, update, self._can_pack)
        else:
            from evograft.training.imitation import imitate

            tokenizer = copy.deepcopy(self._loaded.tokenizer)  # TRL gives it a padding token
            loss = imitate(self.network, tokenizer, optimiser, rows, update, self._seed)
        if not (math.isfinite(loss) and all(p.isfinite().all() for p in self._trained.values())):
            raise Rejected("diverged", "the weights are no longer numbers: lower learning_rate")
        return loss

    def save(self, folder: Path) -> None:
        self.network.peft_config["default"].base_model_name_or_path = self._model.base_name
        # Without this, peft asks the Hub whether the vocabulary has changed.
        self.network.save_pretrained(
            folder, selected_adapters=["default"], save_embedding_layers=False
        )
        (folder / "README.md").unlink(missing_ok=True)  # a model card with nothing filled in
        state = {
            f"{name}:{part}": value.cpu()
            for name, parameter in self._trained.items()
            for part, value in self._optimiser.state[parameter].items()
        }
        save_file(state, folder / OPTIMISER)

    def _restore(self, saved: dict[str, torch.Tensor]) -> None:
        numbers = {name: number for number, name in enumerate(self._trained)}
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, value in saved.items():
            name, _, part = key.partition(":")
            state.setdefault(numbers[name], {})[part] = value
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})

    def _before_step(self, earlier: Sequence[Text]) -> None:
        """Here replay serves every loss alike, TRL's too."""
        if earlier:
            share, tokens = self._update.replay, sum(len(text.reply) for text in earlier)
            for parameter in self._trained.values():
                if parameter.grad is not None:
                    parameter.grad *= 1 - share
            for numbers in passes(earlier, self._can_pack):
                with torch.enable_grad():
                    found = log_probs(self.network, [earlier[number] for number in numbers])
                    torch.autograd.backward(-share * torch.cat(found).sum() / tokens)
        torch.nn.utils.clip_grad_norm_(self._trained.values(), LARGEST_GRADIENT)

    def _encoded(self, examples: Iterable[Example]) -> list[tuple[Example, Text]]:
        tokenizer, end, rows = self._loaded.tokenizer, self._end_of_turn(), []
        for each in examples:
            reply = each.tokens or (
                *tokenizer.encode(encodable(each.reply), add_special_tokens=False),
                *end,
            )
            text = Text(tuple(self._model.encode(Request(each.chat))[1]), reply)
            if reply and len(text.whole) <= self._loaded.window:
                rows.append((each, text))
        return rows

    def _end_of_turn(self) -> list[int]:
        """A model may have several tokens that stop it. Its template says which ends a reply."""
        tokenizer, used = self._loaded.tokenizer, []
        if tokenizer.chat_template:
            chat = [*asking("?"), {"role": "assistant", "content": "."}]
            used = tokenizer.apply_chat_template(chat, return_dict=False)
        return [t for t in (tokenizer.eos_token_id, *used) if t in self._loaded.stop_tokens][-1:]


def _with_new_adapter(network: Any, rank: int) -> Any:
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with warnings.catch_warnings(action="ignore"):  # of settings that it mends by itself
        return get_peft_model(twin(network), config)
