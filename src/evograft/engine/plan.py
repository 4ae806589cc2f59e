"""What a budget buys, worked out before anything is spent."""

from __future__ import annotations

from typing import NamedTuple

from evograft.core.errors import InputError
from evograft.core.steps import Limits
from evograft.core.text import counted
from evograft.engine.budget import CAPS, SEALED_SHARE, OverBudget
from evograft.engine.split import Split
from evograft.ledger.calls import Spend

FEWEST_CALLS = 20  # one proposal, a few trials of it, its confirmation and two sealed pairs
TRIALS_PER_PROPOSAL = 19  # a rough guide, since the search sets its own pace
FEW_PROPOSALS = 5


class Purchase(NamedTuple):
    """How many steps of each kind."""

    proposals: int
    trials: int
    sealed: int


def purchase(
    split: Split, limits: Limits, rollout: Spend, proposal: Spend, hold: Spend
) -> Purchase | None:
    """What the tightest limit buys, if one step uses this much. None if no limit says.

    `hold` is the worst case of the largest request, which has to stay free.
    """
    limited = limits.max_calls, limits.max_tokens, limits.max_cost
    caps = [(cap, i) for i, cap in enumerate(limited) if cap is not None and rollout[i]]
    pairs = min([len(split.sealed), *(int(SEALED_SHARE * cap / rollout[i] / 2) for cap, i in caps)])
    tested = proposal.plus(rollout, TRIALS_PER_PROPOSAL)
    for cap, i in caps:
        if hold[i] >= cap:
            raise InputError(OverBudget(CAPS[i], hold[i]).advice(limits))
    affordable = [max(0, cap - hold[i] - 2 * pairs * rollout[i]) / tested[i] for cap, i in caps]
    if limits.rounds is not None:
        affordable.append(limits.rounds * limits.n_workers)
    if not affordable:
        return None
    proposals = min(affordable)
    return Purchase(round(proposals), int(proposals * TRIALS_PER_PROPOSAL), 2 * pairs)


def plan_of(split: Split, limits: Limits, bought: Purchase | None = None) -> str:
    sealed = len(split.sealed)
    lines = [f"{counted(len(split.unsealed), 'task')} to learn from, and {sealed:,} sealed."]
    if split.left_out:
        lines.append(
            f"Left out: {counted(split.left_out, 'task')} that also appear among the held-out ones."
        )
    if bought := bought or purchase(split, limits, Spend(calls=1), Spend(calls=1), Spend()):
        lines.append(
            f"The limits allow about {counted(bought.proposals, 'proposal')}, "
            f"{counted(bought.trials, 'rollout')} to test them, and {bought.sealed:,} to measure "
            f"the start and the result on {counted(bought.sealed // 2, 'sealed task')}."
        )
        if bought.proposals < FEW_PROPOSALS:
            lines.append("That is very few: expect little gain and a wide interval.")
    return "\n".join(lines)
