"""The clipped policy gradient. TRL's takes no advantages by the token, so this one is ours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from evograft.training.likelihood import Text, log_probs, passes
from evograft.training.updates import Example, Update


def token_losses(
    new: torch.Tensor,
    old: torch.Tensor,
    reference: torch.Tensor | None,
    example: Example,
    update: Update,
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
    rows: Sequence[tuple[Example, Text]],
    update: Update,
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
