"""Builds and trains the two-layer chat model of the learners' demos."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from evograft.core.errors import missing_extra
from evograft.models.open_weights import silence_transformers
from evograft.storage.folder import HOME

Conversation = Sequence[str]
"""The user's and the model's messages, alternating, with the user's first."""

UNKNOWN, USER, MODEL, END = "<unknown>", "<user>", "<model>", "<end>"
BATCH, LEARNING_RATE = 32, 4e-3
_TEMPLATE = (
    "{% for each in messages %}{{ '<model>' if each.role == 'assistant' else '<user>' }}"
    "{{ each.content }}{{ '<end>' if each.role == 'assistant' else '' }}{% endfor %}"
    "{{ '<model>' if add_generation_prompt else '' }}"
)


def build_model(
    name: str, draw: Callable[[Random], Conversation], steps: int, ignored: str
) -> Path:
    """Returns the model's folder, which is kept so that its adapters can be used later.

    If it is missing, the model is trained for `steps` on conversations from `draw`. Its tokenizer
    drops the text that matches the pattern `ignored`.
    """
    if not find_spec("peft"):
        raise missing_extra("This demo", "train")
    if not (folder := HOME / "demo-models" / name).exists():
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        folder.parent.mkdir(parents=True, exist_ok=True)
        random = Random(0)
        with silence_transformers(), TemporaryDirectory(dir=folder.parent) as scratch:
            texts = [text for _ in range(4_000) for text in draw(random)]
            tokenizer = _train_tokenizer(texts, ignored)
            for part in (tokenizer, _train_network(tokenizer, lambda: draw(random), steps)):
                part.save_pretrained(Path(scratch, name))
            if not folder.exists():  # another demo may have built it meanwhile
                Path(scratch, name).rename(folder)
    return folder


def _train_tokenizer(texts: Sequence[str], ignored: str) -> Any:
    """A token is a word or a run of punctuation. Decoding puts spaces only between words."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    words: Any = Tokenizer(models.WordLevel(unk_token=UNKNOWN))
    words.normalizer = normalizers.Replace(Regex(ignored), " ")
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tight = decoders.Replace(Regex(r"(?<=\W) | (?=\W)"), "")
    words.decoder = decoders.Sequence([decoders.WordPiece(cleanup=False), decoders.Fuse(), tight])
    special = [UNKNOWN, USER, MODEL, END]
    trainer = trainers.WordLevelTrainer(special_tokens=special, show_progress=False)
    words.train_from_iterator(texts, trainer)
    kind: Any = PreTrainedTokenizerFast
    return kind(tokenizer_object=words, unk_token=UNKNOWN, eos_token=END, chat_template=_TEMPLATE)


def _train_network(tokenizer: Any, draw: Callable[[], Conversation], steps: int) -> Any:
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": len(tokenizer)}
    shape = {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.08}
    config = AutoConfig.for_model("llama", eos_token_id=tokenizer.eos_token_id, **sizes, **shape)
    network = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    optimiser = torch.optim.AdamW(network.parameters(), LEARNING_RATE, betas=(0.9, 0.95))
    for step in range(steps):
        tokens, labels = zip(*(_encode(tokenizer, draw()) for _ in range(BATCH)), strict=True)
        given = pad_sequence([*map(torch.tensor, tokens)], batch_first=True)
        wanted = pad_sequence([*map(torch.tensor, labels)], batch_first=True, padding_value=-100)
        network(input_ids=given, labels=wanted, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        schedule = min(1, (step + 1) / 20, 3 * (1 - step / steps))  # warm up, hold, decay
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * schedule
        optimiser.step()
        optimiser.zero_grad()
    return network


def _encode(tokenizer: Any, conversation: Conversation) -> tuple[list[int], list[int]]:
    tokens: list[int] = []
    labels: list[int] = []
    for number, text in enumerate(conversation):
        own = number % 2
        part = tokenizer.backend_tokenizer.encode(text + END if own else USER + text + MODEL).ids
        tokens += part
        labels += part if own else [-100] * len(part)
    return tokens, labels
