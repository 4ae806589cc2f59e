"""Scores replies under a network, and turns the scores into losses. Importing this loads torch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

import torch

from evograft.training.updates import TokenizedExample, UpdateConfig

MAX_IMPORTANCE = 2.0  # truncating the weight trades a little bias for a bounded variance


def token_losses(
    new: torch.Tensor,
    old: torch.Tensor,
    reference: torch.Tensor | None,
    example: TokenizedExample,
    config: UpdateConfig,
    importance: torch.Tensor | float = 1.0,
) -> torch.Tensor:
    """Returns the clipped policy loss plus the KL penalty, for each token of one reply.

    The first three are its log-probabilities now, at the start of the update, and under the
    reference. `importance` corrects for a sampler that was not the policy of `old`.
    """
    ratio, advantage = (new - old).exp(), example.advantage
    clipped = ratio.clamp(1 - config.clip, 1 + example.ceiling)
    losses = -torch.minimum(ratio * advantage, clipped * advantage)
    if config.cap is not None and advantage < 0:
        losses = losses.clamp(max=-config.cap * advantage)
    if reference is None:
        return importance * losses
    gap = reference - new
    return importance * losses + config.beta * (gap.exp() - gap - 1)


def importance_weights(gaps: torch.Tensor, temperature: float) -> torch.Tensor:
    """Returns the truncated ratio of the policy's probability to the sampler's, for each token.

    `gaps` are the differences of their log-probabilities at temperature 1, which is what a server
    reports. At another temperature, the ratio leaves out the change in the normalising constant.
    """
    return (gaps / temperature).exp().clamp(max=MAX_IMPORTANCE)


def split_passes(
    texts: Sequence[TokenizedExample], numbers: Iterable[int], limit: int
) -> Iterator[list[int]]:
    """Yields these texts' numbers in batches of `limit` tokens, or of one longer text.

    A prefix that texts share counts once. At a limit of 0, each text is alone.
    """
    batch: list[int] = []
    size = 0
    for number in sorted(numbers, key=lambda n: texts[n].tokens):
        tokens, previous = texts[number].tokens, texts[batch[-1]].tokens if batch else ()
        added = len(tokens) - sum(takewhile(bool, map(eq, previous, tokens)))
        if batch and not (limit and size + added <= max(limit, len(tokens))):
            yield batch
            batch, size, added = [], 0, len(tokens)
        batch.append(number)
        size += added
    if batch:
        yield batch


def log_probs(
    network: Any, texts: Sequence[TokenizedExample], temperatures: Sequence[float] = (1.0,)
) -> list[torch.Tensor]:
    """Returns the log-probabilities of each reply's tokens, with a row for each temperature.

    Only the first row can be used for a gradient.

    The texts are merged into a prefix tree, and an attention mask separates its branches. So one
    forward pass serves all, the samples of one task share its prompt, and all the steps of an
    episode cost as much as its last.
    """
    inner = getattr(network, "module", network)  # that of a data-parallel wrapper
    nodes: dict[tuple[int, int], int] = {}  # (parent node, token) -> node
    paths = []
    for text in texts:
        path = [-1]
        for token in text.tokens[:-1]:
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        paths.append(torch.tensor(path[1:], device=inner.device))
    tokens = torch.tensor([[token for _, token in nodes]], device=inner.device)
    predictors = [path[len(text.prompt) - 1 :] for path, text in zip(paths, texts, strict=True)]
    wanted, rows = torch.unique(torch.cat(predictors), return_inverse=True)
    tree = _build_tree_inputs(paths, len(nodes), inner.dtype) if len(texts) > 1 else {}
    if tree or inner._supports_logits_to_keep():
        logits = network(input_ids=tokens, use_cache=False, logits_to_keep=wanted, **tree).logits[0]
    else:
        logits = network(input_ids=tokens, use_cache=False).logits[0, wanted]
    replies = [token for text in texts for token in text.reply]
    first, *others = temperatures

    def pick(scores: torch.Tensor, temperature: float) -> torch.Tensor:
        return (scores.float() / temperature).log_softmax(-1)[rows, replies]

    found = pick(logits, first)
    more = (found if each == first else pick(logits.detach(), each) for each in others)
    stacked = torch.stack([found, *more])
    return [*torch.split(stacked, [len(text.reply) for text in texts], dim=1)]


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
