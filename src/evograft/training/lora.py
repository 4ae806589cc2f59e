"""Runs one update of a LoRA adapter with torch. Importing this module loads torch.

The log-probabilities of replies, with what their texts share computed once.

Texts are laid out as a tree of tokens, which a mask keeps apart. The samples of one task then share
its prompt, and all the steps of an episode cost as much as its last.
"""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import datasets
import torch
import trl
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import PrinterCallback

from evograft.core.chat import Request
from evograft.core.errors import Rejected
from evograft.models.base import replace_surrogates
from evograft.models.decoding import can_pack
from evograft.models.providers.local import (
    LocalModel,
    apply_adapter,
    copy_sharing_weights,
    load_adapter,
)
from evograft.storage.folder import OPTIMISER
from evograft.training.updates import TrainExample, UpdateConfig, user_message

PASS_TOKENS = 1_024  # unless one text is longer. This bounds the memory.

LARGEST_GRADIENT = 1.0


class TokenizedExample(NamedTuple):
    prompt: tuple[int, ...]
    reply: tuple[int, ...]

    @property
    def whole(self) -> tuple[int, ...]:
        return self.prompt + self.reply


def passes(texts: Sequence[TokenizedExample], can_pack: bool) -> Iterator[list[int]]:
    """The numbers of the texts, in sets that each fit one pass of the network."""
    held: list[int] = []
    size = 0
    for number in sorted(range(len(texts)), key=lambda n: texts[n].whole):
        whole, last = texts[number].whole, texts[held[-1]].whole if held else ()
        new = len(whole) - sum(takewhile(bool, map(eq, last, whole)))
        if held and not (can_pack and size + new <= max(PASS_TOKENS, len(whole))):
            yield held
            held, size, new = [], 0, len(whole)
        held.append(number)
        size += new
    if held:
        yield held


def log_probs(
    network: Any, texts: Sequence[TokenizedExample], temperature: float = 1.0
) -> list[torch.Tensor]:
    """For each text, those of its reply's tokens."""
    nodes: dict[tuple[int, int], int] = {}  # a parent and a token -> their node
    paths = []
    for text in texts:
        path = [-1]
        for token in text.whole[:-1]:
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        paths.append(torch.tensor(path[1:], device=network.device))
    tokens = torch.tensor([[token for _, token in nodes]], device=network.device)
    before = [path[len(text.prompt) - 1 :] for path, text in zip(paths, texts, strict=True)]
    wanted, rows = torch.unique(torch.cat(before), return_inverse=True)
    if len(texts) == 1:
        logits = network(input_ids=tokens, use_cache=False).logits[0, wanted]
    else:
        layout = _layout(paths, len(nodes), network.dtype)
        logits = network(input_ids=tokens, use_cache=False, logits_to_keep=wanted, **layout).logits
    every = (logits.float() / temperature).log_softmax(-1).reshape(len(wanted), -1)
    replies = [token for text in texts for token in text.reply]
    return [*every[rows, replies].split([len(text.reply) for text in texts])]


def _layout(paths: Sequence[torch.Tensor], size: int, dtype: torch.dtype) -> dict[str, Any]:
    """A node is numbered after its ancestors, so those of its path that it may see are below it."""
    positions = paths[0].new_zeros(size)
    related = paths[0].new_zeros(size, size, dtype=torch.bool)
    for path in paths:
        positions[path] = torch.arange(len(path), device=path.device)
        related[path[:, None], path] = True
    mask = torch.zeros_like(related, dtype=dtype)
    mask.masked_fill_(~related.tril(), torch.finfo(dtype).min)
    return {"position_ids": positions[None], "attention_mask": mask[None, None]}


def token_losses(
    new: torch.Tensor,
    old: torch.Tensor,
    reference: torch.Tensor | None,
    example: TrainExample,
    update: UpdateConfig,
) -> torch.Tensor:
    """From the log-probabilities of one reply under three policies."""
    ratio, advantage = (new - old).exp(), example.advantage
    clipped = ratio.clamp(1 - update.clip, 1 + example.ceiling)
    losses = -torch.minimum(ratio * advantage, clipped * advantage)
    if update.cap is not None and advantage < 0:
        losses = losses.clamp(max=-update.cap * advantage)
    if reference is None:
        return losses
    gap = reference - new
    return losses + update.beta * (gap.exp() - gap - 1)


def follow_gradient(
    network: Any,
    reference: Any,
    optimiser: torch.optim.Optimizer,
    rows: Sequence[tuple[TrainExample, TokenizedExample]],
    update: UpdateConfig,
    can_pack: bool,
) -> float:
    """Returns the last epoch's loss, which is a mean over all the tokens of the replies."""
    tokens = sum(len(text.reply) for _, text in rows)
    rows = [row for row in rows if row[0].advantage or update.beta]  # the rest add nothing
    texts, total = [text for _, text in rows], 0.0
    old: dict[int, torch.Tensor] = {}
    anchors: dict[int, torch.Tensor] = {}
    for _ in range(update.epochs):
        total = 0.0
        for numbers in passes(texts, can_pack):
            some = [texts[number] for number in numbers]
            if update.beta and numbers[0] not in anchors:
                with torch.no_grad():
                    found = log_probs(reference, some, update.temperature)
                anchors.update(zip(numbers, found, strict=True))
            losses = [
                token_losses(
                    new, old.setdefault(n, new.detach()), anchors.get(n), rows[n][0], update
                )
                for n, new in zip(
                    numbers, log_probs(network, some, update.temperature), strict=True
                )
            ]
            torch.autograd.backward(loss := torch.cat(losses).sum() / tokens)
            total += loss.item()
        optimiser.step()
        optimiser.zero_grad()
    return total


def imitate(
    network: Any,
    tokenizer: Any,
    optimiser: torch.optim.Optimizer,
    rows: Sequence[tuple[TrainExample, TokenizedExample]],
    update: UpdateConfig,
    seed: int,
) -> float:
    """Returns the mean loss. The reference of a preference is the adapter as it is now."""
    prefers = update.loss == "preference"
    data = [_pair(each, tokenizer) if prefers else _labelled(text) for each, text in rows]
    room = PASS_TOKENS // (1 + prefers) // max(len(text.whole) for _, text in rows)
    part = max(n for n in range(1, max(1, room) + 1) if update.batch % n == 0)
    kind, config = (trl.DPOTrainer, trl.DPOConfig) if prefers else (trl.SFTTrainer, trl.SFTConfig)
    datasets.disable_progress_bars()
    with TemporaryDirectory(prefix="evograft-") as scratch:
        arguments = config(
            output_dir=scratch,
            num_train_epochs=update.epochs,
            per_device_train_batch_size=part,
            gradient_accumulation_steps=update.batch // part,
            use_cpu=network.device.type == "cpu",
            seed=seed,
            max_length=None,
            max_grad_norm=0,  # the optimiser clips, once earlier examples have had their share
            bf16=False,
            activation_checkpointing=False,
            dataloader_pin_memory=False,
            disable_tqdm=True,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            **({"beta": update.beta} if prefers else {}),
        )
        arguments._n_gpu = min(1, arguments.n_gpu)  # it would copy the network to every GPU
        trainer = kind(
            network,
            args=arguments,
            train_dataset=datasets.Dataset.from_list(data),
            processing_class=tokenizer,
            optimizers=(optimiser, torch.optim.lr_scheduler.LambdaLR(optimiser, lambda _: 1.0)),
        )
        trainer.remove_callback(PrinterCallback)
        return float(trainer.train().training_loss)


def _labelled(text: TokenizedExample) -> dict[str, Any]:
    return {"input_ids": [*text.whole], "labels": [-100] * len(text.prompt) + [*text.reply]}


def _pair(example: TrainExample, tokenizer: Any) -> dict[str, Any]:
    chat = [
        {"role": each["role"], "content": replace_surrogates(each["content"])}
        for each in example.chat
    ]
    replies = {
        "chosen": replace_surrogates(example.reply),
        "rejected": replace_surrogates(example.worse),
    }
    if not tokenizer.chat_template:
        return {"prompt": "\n\n".join(each["content"] for each in chat), **replies}
    said = {name: [{"role": "assistant", "content": text}] for name, text in replies.items()}
    return {"prompt": chat, **said}


class LoraAdapter:
    """It starts from `parent`, or else from the model as it is. Neither is changed."""

    def __init__(
        self, model: LocalModel, parent: Path | None, update: UpdateConfig, seed: int
    ) -> None:
        self._model, self._loaded, self._update = model, model.loaded(), update
        self._seed, self._can_pack = seed % 2**32, can_pack(self._loaded.network)
        torch.manual_seed(self._seed)
        if start := parent or model.adapter:
            self.network = load_adapter(self._loaded.network, start, trainable=True)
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
        examples: Iterable[TrainExample],
        earlier: Iterable[TrainExample] = (),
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
            anchor = apply_adapter(self._loaded.network, reference or self._model.adapter).network
            loss = follow_gradient(self.network, anchor, optimiser, rows, update, self._can_pack)
        else:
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

    def _before_step(self, earlier: Sequence[TokenizedExample]) -> None:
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

    def _encoded(
        self, examples: Iterable[TrainExample]
    ) -> list[tuple[TrainExample, TokenizedExample]]:
        tokenizer, end, rows = self._loaded.tokenizer, self._end_of_turn(), []
        for each in examples:
            reply = each.tokens or (
                *tokenizer.encode(replace_surrogates(each.reply), add_special_tokens=False),
                *end,
            )
            text = TokenizedExample(tuple(self._model.encode(Request(each.chat))[1]), reply)
            if reply and len(text.whole) <= self._loaded.window:
                rows.append((each, text))
        return rows

    def _end_of_turn(self) -> list[int]:
        """A model may have several tokens that stop it. Its template says which ends a reply."""
        tokenizer, used = self._loaded.tokenizer, []
        if tokenizer.chat_template:
            chat = [*user_message("?"), {"role": "assistant", "content": "."}]
            used = tokenizer.apply_chat_template(chat, return_dict=False)
        return [t for t in (tokenizer.eos_token_id, *used) if t in self._loaded.stop_tokens][-1:]


def _with_new_adapter(network: Any, rank: int) -> Any:
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with warnings.catch_warnings(action="ignore"):  # of settings that it mends by itself
        return get_peft_model(copy_sharing_weights(network), config)
