"""What a budget buys, worked out before anything is spent."""

from __future__ import annotations

from evograft.core.steps import Limits
from evograft.core.text import counted
from evograft.engine.budget import SEALED_SHARE
from evograft.engine.split import Split

FEWEST_CALLS = 20  # one proposal, a few trials of it, its confirmation and two sealed pairs
CALLS_PER_PROPOSAL = 20  # with its trials: a rough guide, since the search sets its own pace
FEW_PROPOSALS = 5


def plan_of(split: Split, limits: Limits, spent: int = 0) -> str:
    sealed = len(split.sealed)
    lines = [f"{counted(len(split.unsealed), 'task')} to learn from, and {sealed:,} sealed."]
    if split.left_out:
        lines.append(
            f"Left out: {counted(split.left_out, 'task')} that also appear among the held-out ones."
        )
    if spent:
        lines.append(f"Resuming after {counted(spent, 'call')}.")
    if limits.max_calls is not None:
        pairs = min(sealed, int(SEALED_SHARE * limits.max_calls / 2))
        search = limits.max_calls - 2 * pairs
        proposals = max(1, search // CALLS_PER_PROPOSAL)
        lines.append(
            f"Of {limits.max_calls:,} calls, {2 * pairs:,} measure the start and the result on "
            f"{counted(pairs, 'sealed task')}. The other {search:,} write and test about "
            f"{counted(proposals, 'proposal')}."
        )
        if proposals < FEW_PROPOSALS:
            lines.append("That is very few: expect little gain and a wide interval.")
    if limits.rounds is not None:
        proposals = limits.rounds * limits.n_workers
        lines.append(
            f"{counted(limits.rounds, 'round')}: up to {counted(proposals, 'proposal')}, or about "
            f"{proposals * CALLS_PER_PROPOSAL:,} calls, and {2 * sealed:,} for the sealed tasks."
        )
    return "\n".join(lines)
