"""The log-probabilities of replies, with what their texts share computed once.

Texts are laid out as a tree of tokens, which a mask keeps apart. The samples of one task then share
its prompt, and all the steps of an episode cost as much as its last.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import torch

PASS_TOKENS = 1_024  # unless one text is longer. This bounds the memory.


class Text(NamedTuple):
    prompt: tuple[int, ...]
    reply: tuple[int, ...]

    @property
    def whole(self) -> tuple[int, ...]:
        return self.prompt + self.reply


def passes(texts: Sequence[Text], can_pack: bool) -> Iterator[list[int]]:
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


def log_probs(network: Any, texts: Sequence[Text], temperature: float = 1.0) -> list[torch.Tensor]:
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
