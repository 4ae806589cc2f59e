"""Supervised and preference updates, by TRL's trainers on our adapter and our optimiser."""

from __future__ import annotations

from collections.abc import Sequence
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import torch
import trl
from transformers import PrinterCallback

from evograft.models.messages import encodable
from evograft.training.likelihood import PASS_TOKENS, Text
from evograft.training.updates import Example, Update


def imitate(
    network: Any,
    tokenizer: Any,
    optimiser: torch.optim.Optimizer,
    rows: Sequence[tuple[Example, Text]],
    update: Update,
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


def _labelled(text: Text) -> dict[str, Any]:
    return {"input_ids": [*text.whole], "labels": [-100] * len(text.prompt) + [*text.reply]}


def _pair(example: Example, tokenizer: Any) -> dict[str, Any]:
    chat = [{"role": each["role"], "content": encodable(each["content"])} for each in example.chat]
    replies = {"chosen": encodable(example.reply), "rejected": encodable(example.worse)}
    if not tokenizer.chat_template:
        return {"prompt": "\n\n".join(each["content"] for each in chat), **replies}
    said = {name: [{"role": "assistant", "content": text}] for name, text in replies.items()}
    return {"prompt": chat, **said}
