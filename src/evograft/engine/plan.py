"""What a budget buys, worked out before anything is spent."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from evograft.core.errors import InputError
from evograft.core.steps import Limits
from evograft.core.text import counted
from evograft.engine.budget import CAPS, SEALED_SHARE, OverBudget
from evograft.engine.power import power, why_no_verdict
from evograft.engine.split import Split
from evograft.ledger.calls import Spend

FEWEST_CALLS = 20  # one proposal, a few trials of it, its confirmation and two sealed pairs
TRIALS_PER_PROPOSAL = 19  # a rough guide, since the search sets its own pace
FEW_PROPOSALS = 5


class Shape(NamedTuple):
    """How a method spends. `result` is the calls that its result may take for one task.

    `episode` is the most that an agent may take for one, where most take far fewer.
    """

    by_proposals: bool = True  # whether the usual trials for each proposal are known
    result: int = 1
    searches: bool = True
    episode: int = 1
    measure: str = "reward"


class Purchase(NamedTuple):
    """How many steps of each kind."""

    proposals: int
    trials: int
    sealed: int


def purchase(
    split: Split, limits: Limits, shape: Shape, rollout: Spend, proposal: Spend, hold: Spend
) -> Purchase | None:
    """What the tightest limit buys, if one step uses this much. None if no limit says.

    `hold` is the worst case of the largest request, which has to stay free.
    """
    limited = limits.max_calls, limits.max_tokens, limits.max_cost
    caps = [(cap, i) for i, cap in enumerate(limited) if cap is not None and rollout[i]]
    share, pair = SEALED_SHARE if shape.searches else 1, 1 + shape.result
    pairs = min([len(split.sealed), *(int(share * cap / rollout[i] / pair) for cap, i in caps)])
    tested = proposal.plus(rollout, TRIALS_PER_PROPOSAL) if shape.by_proposals else rollout
    for cap, i in caps:
        if hold[i] >= cap:
            raise InputError(OverBudget(CAPS[i], hold[i]).advice(limits))
    affordable = [max(0, cap - hold[i] - pair * pairs * rollout[i]) / tested[i] for cap, i in caps]
    if limits.rounds is not None and shape.by_proposals:
        affordable.append(limits.rounds * limits.n_workers)
    if not affordable:
        return None
    most = min(affordable)
    if shape.by_proposals:
        return Purchase(round(most), int(most * TRIALS_PER_PROPOSAL), pair * pairs)
    return Purchase(0, int(most) * shape.searches, pair * pairs)


def plan_of(split: Split, limits: Limits, shape: Shape, bought: Purchase | None = None) -> str:
    sealed = len(split.sealed)
    learned, groups = len({*map(id, split.unsealed)}), len({*split.families})
    grouped = f", in {counted(groups, 'independent group')}" * (groups < sealed)
    lines = [f"{counted(learned, 'task')} to learn from, and {sealed:,} sealed{grouped}."]
    lines += split.findings
    bought = bought or purchase(split, limits, shape, Spend(calls=1), Spend(calls=1), Spend())
    if not bought:
        return "\n".join([*lines, *_detectable(split, sealed)])
    measured = counted(bought.sealed // (1 + shape.result), "sealed task")
    measure = f"{bought.sealed:,} to measure the start and the result on {measured}"
    if shape.by_proposals:
        lines.append(
            f"The limits allow about {counted(bought.proposals, 'proposal')}, "
            f"{counted(bought.trials, 'rollout')} to test them, and {measure}."
        )
        if bought.proposals < FEW_PROPOSALS:
            lines.append("That is very few: expect little gain and a wide interval.")
    elif shape.searches:
        lines.append(f"The limits allow about {counted(bought.trials, 'call')}, and {measure}.")
    else:
        lines.append(
            f"Nothing is learned. An answer takes up to {counted(shape.result, 'call')}, so the "
            f"limits allow at least {measured} with the solver and without."
        )
    return "\n".join([*lines, *_detectable(split, bought.sealed // (1 + shape.result))])


def _detectable(split: Split, measured: int) -> Iterator[str]:
    if not split.sealed:
        return
    seal = split.sealed, split.families, split.labels, range(measured)
    if cause := why_no_verdict(*seal):
        if measured < len(split.sealed):
            yield f"Unless the search ends early, there is no verdict: {cause}. Raise the budget."
        else:
            yield f"There will be no verdict: {cause}. Seal more tasks."
    else:
        margin, gain = power(*seal)
        yield (
            f"With pass-or-fail rewards, expect an interval of about +-{margin:.2f}. The run can "
            f"detect a gain of about {gain:.2f}, three times in four."
        )
