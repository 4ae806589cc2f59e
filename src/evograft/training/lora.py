"""Runs one update of a LoRA adapter. Importing this module loads torch.

The supervised and preference losses run on TRL's trainers. The policy gradient is written here,
because TRL's takes no advantage per token.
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

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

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

PASS_TOKENS = 1_024  # per forward pass, unless one text is longer. This bounds the memory.
MAX_GRADIENT_NORM = 1.0


class TokenizedExample(NamedTuple):
    prompt: tuple[int, ...]
    reply: tuple[int, ...]

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt + self.reply


_Rows = Sequence[tuple[TrainExample, TokenizedExample]]


class LoraAdapter:
    """A trainable copy of the adapter `parent` with its optimiser, or else a new adapter."""

    def __init__(
        self, model: LocalModel, parent: Path | None, config: UpdateConfig, seed: int
    ) -> None:
        self._model, self._loaded, self._config = model, model.loaded(), config
        self._seed, self._can_pack = seed % 2**32, can_pack(self._loaded.network)
        torch.manual_seed(self._seed)
        if start := parent or model.adapter:
            self._network = load_adapter(self._loaded.network, start, trainable=True)
        else:
            self._network = _add_adapter(self._loaded.network, config.rank)
        self._network.eval()  # with dropout, it would differ from the policy that was sampled
        self._parameters = {n: p for n, p in self._network.named_parameters() if p.requires_grad}
        kind = getattr(torch.optim, config.optimiser)
        self._optimiser = kind(self._parameters.values(), lr=config.learning_rate, weight_decay=0)
        if parent and (parent / OPTIMISER).exists():
            self._restore_optimiser(load_file(parent / OPTIMISER))

    def train(
        self,
        examples: Iterable[TrainExample],
        replay: Iterable[TrainExample] = (),
        reference: Path | None = None,
    ) -> float:
        """Makes the update, and returns its loss.

        A policy gradient's KL penalty compares with `reference`, or else with the given model.
        """
        config, random = self._config, Random(self._seed)
        if not (rows := self._tokenize(examples)):
            raise Rejected("too_long", "no example fits the model's context window")
        old = [text for _, text in self._tokenize(replay)] if config.replay else []
        batch = len(rows) if config.loss == "policy" else config.batch
        count = min(len(old), math.ceil(batch * config.replay / (1 - config.replay)))
        self._optimiser.register_step_pre_hook(
            lambda *_: self._replay_and_clip(random.sample(old, count))
        )
        if config.loss == "policy":
            loss = self._train_policy_gradient(rows, reference or self._model.adapter)
        else:
            loss = self._train_with_trl(rows)
        if not (math.isfinite(loss) and all(p.isfinite().all() for p in self._parameters.values())):
            raise Rejected("diverged", "the weights are no longer numbers: lower learning_rate")
        return loss

    def save(self, folder: Path) -> None:
        """Writes a PEFT folder, with the optimiser's state beside the weights."""
        self._network.peft_config["default"].base_model_name_or_path = self._model.base_name
        # With save_embedding_layers unset, peft asks the Hub whether the vocabulary has changed.
        self._network.save_pretrained(
            folder, selected_adapters=["default"], save_embedding_layers=False
        )
        (folder / "README.md").unlink(missing_ok=True)  # an empty model card
        state = {
            f"{name}:{part}": value.cpu()
            for name, parameter in self._parameters.items()
            for part, value in self._optimiser.state[parameter].items()
        }
        save_file(state, folder / OPTIMISER)

    def _restore_optimiser(self, saved: dict[str, torch.Tensor]) -> None:
        numbers = {name: number for number, name in enumerate(self._parameters)}
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, value in saved.items():
            name, _, part = key.partition(":")
            state.setdefault(numbers[name], {})[part] = value
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})

    def _train_policy_gradient(self, rows: _Rows, reference: Path | None) -> float:
        """Returns the last epoch's loss, which is a mean over all the tokens of the replies."""
        config, frozen = self._config, apply_adapter(self._loaded.network, reference).network
        token_count = sum(len(text.reply) for _, text in rows)
        rows = [row for row in rows if row[0].advantage or config.beta]  # others have no gradient
        texts, total = [text for _, text in rows], 0.0
        old_logs: dict[int, torch.Tensor] = {}
        reference_logs: dict[int, torch.Tensor] = {}
        for _ in range(config.epochs):
            total = 0.0
            for numbers in split_passes(texts, self._can_pack):
                batch, losses = [texts[number] for number in numbers], []
                if config.beta and numbers[0] not in reference_logs:
                    with torch.no_grad():
                        logs = log_probs(frozen, batch, config.temperature)
                    reference_logs.update(zip(numbers, logs, strict=True))
                logs = log_probs(self._network, batch, config.temperature)
                for n, new in zip(numbers, logs, strict=True):
                    old = old_logs.setdefault(n, new.detach())
                    losses.append(token_losses(new, old, reference_logs.get(n), rows[n][0], config))
                torch.autograd.backward(loss := torch.cat(losses).sum() / token_count)
                total += loss.item()
            self._optimiser.step()
            self._optimiser.zero_grad()
        return total

    def _train_with_trl(self, rows: _Rows) -> float:
        """Returns the mean loss. DPO's reference is the adapter as it is before the update."""
        import datasets  # these are slow to load, and a policy gradient does not need them
        import trl
        from transformers import PrinterCallback

        config, optimiser = self._config, self._optimiser
        tokenizer = copy.deepcopy(self._loaded.tokenizer)  # TRL gives it a padding token
        is_dpo = config.loss == "preference"
        data = [_dpo_row(each, tokenizer) if is_dpo else _sft_row(text) for each, text in rows]
        per_pass = PASS_TOKENS // (1 + is_dpo) // max(len(text.tokens) for _, text in rows)
        microbatch = max(n for n in range(1, max(1, per_pass) + 1) if config.batch % n == 0)
        datasets.disable_progress_bars()
        with TemporaryDirectory(prefix="evograft-") as scratch:
            arguments = (trl.DPOConfig if is_dpo else trl.SFTConfig)(
                output_dir=scratch,
                num_train_epochs=config.epochs,
                per_device_train_batch_size=microbatch,
                gradient_accumulation_steps=config.batch // microbatch,
                use_cpu=self._network.device.type == "cpu",
                seed=self._seed,
                max_length=None,
                max_grad_norm=0,  # `_replay_and_clip` clips, after it has added the replay loss
                bf16=False,
                activation_checkpointing=False,
                dataloader_pin_memory=False,
                disable_tqdm=True,
                logging_strategy="no",
                save_strategy="no",
                report_to="none",
                **({"beta": config.beta} if is_dpo else {}),
            )
            arguments._n_gpu = min(1, arguments.n_gpu)  # or the network is copied to every GPU
            trainer = (trl.DPOTrainer if is_dpo else trl.SFTTrainer)(
                self._network,
                args=arguments,
                train_dataset=datasets.Dataset.from_list(data),
                processing_class=tokenizer,
                optimizers=(optimiser, torch.optim.lr_scheduler.LambdaLR(optimiser, lambda _: 1.0)),
            )
            trainer.remove_callback(PrinterCallback)
            return float(trainer.train().training_loss)

    def _replay_and_clip(self, texts: Sequence[TokenizedExample]) -> None:
        """Mixes in the gradient of `texts`. As the optimiser's hook, it works for every loss."""
        if texts:
            share, token_count = self._config.replay, sum(len(text.reply) for text in texts)
            for parameter in self._parameters.values():
                if parameter.grad is not None:
                    parameter.grad *= 1 - share
            for numbers in split_passes(texts, self._can_pack):
                with torch.enable_grad():
                    logs = log_probs(self._network, [texts[number] for number in numbers])
                    torch.autograd.backward(-share * torch.cat(logs).sum() / token_count)
        torch.nn.utils.clip_grad_norm_(self._parameters.values(), MAX_GRADIENT_NORM)

    def _tokenize(self, examples: Iterable[TrainExample]) -> _Rows:
        """Leaves out the examples that do not fit the context window."""
        tokenizer, end, rows = self._loaded.tokenizer, self._find_end_of_turn(), []
        for each in examples:
            reply = each.tokens or (
                *tokenizer.encode(replace_surrogates(each.reply), add_special_tokens=False),
                *end,
            )
            text = TokenizedExample(tuple(self._model.encode(Request(each.chat))[1]), reply)
            if reply and len(text.tokens) <= self._loaded.window:
                rows.append((each, text))
        return rows

    def _find_end_of_turn(self) -> list[int]:
        """Returns the stop token that ends a reply in the chat template. There may be others."""
        tokenizer, used = self._loaded.tokenizer, []
        if tokenizer.chat_template:
            chat = [*user_message("?"), {"role": "assistant", "content": "."}]
            used = tokenizer.apply_chat_template(chat, return_dict=False)
        return [t for t in (tokenizer.eos_token_id, *used) if t in self._loaded.stop_tokens][-1:]


def _add_adapter(network: Any, rank: int) -> Any:
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with warnings.catch_warnings(action="ignore"):  # peft warns of settings that it corrects
        return get_peft_model(copy_sharing_weights(network), config)


def _sft_row(text: TokenizedExample) -> dict[str, Any]:
    return {"input_ids": [*text.tokens], "labels": [-100] * len(text.prompt) + [*text.reply]}


def _dpo_row(example: TrainExample, tokenizer: Any) -> dict[str, Any]:
    chat = [{"role": m["role"], "content": replace_surrogates(m["content"])} for m in example.chat]
    chosen, rejected = map(replace_surrogates, (example.reply, example.worse))
    if not tokenizer.chat_template:
        prompt = "\n\n".join(each["content"] for each in chat)
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    return {
        "prompt": chat,
        "chosen": [{"role": "assistant", "content": chosen}],
        "rejected": [{"role": "assistant", "content": rejected}],
    }


def token_losses(
    new: torch.Tensor,
    old: torch.Tensor,
    reference: torch.Tensor | None,
    example: TrainExample,
    config: UpdateConfig,
) -> torch.Tensor:
    """Returns the clipped policy loss plus the KL penalty, for each token of one reply.

    The tensors are its log-probabilities under the current, sampling and reference policies.
    """
    ratio, advantage = (new - old).exp(), example.advantage
    clipped = ratio.clamp(1 - config.clip, 1 + example.ceiling)
    losses = -torch.minimum(ratio * advantage, clipped * advantage)
    if config.cap is not None and advantage < 0:
        losses = losses.clamp(max=-config.cap * advantage)
    if reference is None:
        return losses
    gap = reference - new
    return losses + config.beta * (gap.exp() - gap - 1)


def split_passes(texts: Sequence[TokenizedExample], can_pack: bool) -> Iterator[list[int]]:
    """Yields the texts' numbers in batches that fit a forward pass. A shared prefix counts once."""
    batch: list[int] = []
    size = 0
    for number in sorted(range(len(texts)), key=lambda n: texts[n].tokens):
        tokens, previous = texts[number].tokens, texts[batch[-1]].tokens if batch else ()
        added = len(tokens) - sum(takewhile(bool, map(eq, previous, tokens)))
        if batch and not (can_pack and size + added <= max(PASS_TOKENS, len(tokens))):
            yield batch
            batch, size, added = [], 0, len(tokens)
        batch.append(number)
        size += added
    if batch:
        yield batch


def log_probs(
    network: Any, texts: Sequence[TokenizedExample], temperature: float = 1.0
) -> list[torch.Tensor]:
    """Returns the log-probabilities of the tokens of each reply, in one forward pass.

    The texts are merged into a prefix tree, and an attention mask separates its branches. So the
    samples of one task share its prompt, and all the steps of an episode cost as much as its last.
    """
    nodes: dict[tuple[int, int], int] = {}  # (parent node, token) -> node
    paths = []
    for text in texts:
        path = [-1]
        for token in text.tokens[:-1]:
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        paths.append(torch.tensor(path[1:], device=network.device))
    tokens = torch.tensor([[token for _, token in nodes]], device=network.device)
    predictors = [path[len(text.prompt) - 1 :] for path, text in zip(paths, texts, strict=True)]
    wanted, rows = torch.unique(torch.cat(predictors), return_inverse=True)
    if len(texts) == 1:
        logits = network(input_ids=tokens, use_cache=False).logits[0, wanted]
    else:
        tree = _build_tree_inputs(paths, len(nodes), network.dtype)
        logits = network(input_ids=tokens, use_cache=False, logits_to_keep=wanted, **tree).logits
    logs = (logits.float() / temperature).log_softmax(-1).reshape(len(wanted), -1)
    replies = [token for text in texts for token in text.reply]
    return [*logs[rows, replies].split([len(text.reply) for text in texts])]


def _build_tree_inputs(
    paths: Sequence[torch.Tensor], size: int, dtype: torch.dtype
) -> dict[str, Any]:
    """Lets each node attend to its ancestors: the nodes on its path that have lower numbers."""
    positions = paths[0].new_zeros(size)
    same_path = paths[0].new_zeros(size, size, dtype=torch.bool)
    for path in paths:
        positions[path] = torch.arange(len(path), device=path.device)
        same_path[path[:, None], path] = True
    mask = torch.zeros_like(same_path, dtype=dtype)
    mask.masked_fill_(~same_path.tril(), torch.finfo(dtype).min)
    return {"position_ids": positions[None], "attention_mask": mask[None, None]}
