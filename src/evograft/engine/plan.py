"""What a budget buys, worked out before anything is spent."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from evograft.core.errors import InputError
from evograft.core.steps import RunLimits
from evograft.core.text import format_count
from evograft.engine.balance import estimate_power, why_no_verdict
from evograft.engine.budget import CAPS, SEALED_SHARE, OverBudget
from evograft.engine.split import TaskSplit
from evograft.storage.calls import Spend

MIN_CALLS = 20  # one proposal, a few trials of it, its confirmation and two sealed pairs
TRIALS_PER_PROPOSAL = 19  # a rough guide, since the search sets its own pace
FEW_PROPOSALS = 5


class CostModel(NamedTuple):
    """How a method spends. `result` is the calls that its result may take for one task.

    `episode` is the most that an agent may take for one, where most take far fewer.
    """

    by_proposals: bool = True  # whether the usual trials for each proposal are known
    result: int = 1
    searches: bool = True
    episode: int = 1
    measure: str = "reward"


class BudgetEstimate(NamedTuple):
    """How many steps of each kind."""

    proposals: int
    trials: int
    sealed: int


def estimate_budget(
    split: TaskSplit,
    limits: RunLimits,
    shape: CostModel,
    rollout: Spend,
    proposal: Spend,
    hold: Spend,
) -> BudgetEstimate | None:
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
        return BudgetEstimate(round(most), int(most * TRIALS_PER_PROPOSAL), pair * pairs)
    return BudgetEstimate(0, int(most) * shape.searches, pair * pairs)


def describe_plan(
    split: TaskSplit, limits: RunLimits, shape: CostModel, bought: BudgetEstimate | None = None
) -> str:
    sealed = len(split.sealed)
    learned, groups = len({*map(id, split.unsealed)}), len({*split.groups})
    grouped = f", in {format_count(groups, 'independent group')}" * (groups < sealed)
    lines = [f"{format_count(learned, 'task')} to learn from, and {sealed:,} sealed{grouped}."]
    lines += split.findings
    bought = bought or estimate_budget(
        split, limits, shape, Spend(calls=1), Spend(calls=1), Spend()
    )
    if not bought:
        return "\n".join([*lines, *_detectable(split, sealed)])
    measured = format_count(bought.sealed // (1 + shape.result), "sealed task")
    measure = f"{bought.sealed:,} to measure the start and the result on {measured}"
    if shape.by_proposals:
        lines.append(
            f"The limits allow about {format_count(bought.proposals, 'proposal')}, "
            f"{format_count(bought.trials, 'rollout')} to test them, and {measure}."
        )
        if bought.proposals < FEW_PROPOSALS:
            lines.append("That is very few: expect little gain and a wide interval.")
    elif shape.searches:
        lines.append(
            f"The limits allow about {format_count(bought.trials, 'call')}, and {measure}."
        )
    else:
        lines.append(
            f"Nothing is learned. An answer takes up to {format_count(shape.result, 'call')}, so the "
            f"limits allow at least {measured} with the solver and without."
        )
    return "\n".join([*lines, *_detectable(split, bought.sealed // (1 + shape.result))])


def _detectable(split: TaskSplit, measured: int) -> Iterator[str]:
    if not split.sealed:
        return
    seal = split.sealed, split.groups, split.labels, range(measured)
    if cause := why_no_verdict(*seal):
        if measured < len(split.sealed):
            yield f"Unless the search ends early, there is no verdict: {cause}. Raise the budget."
        else:
            yield f"There will be no verdict: {cause}. Seal more tasks."
    else:
        margin, gain = estimate_power(*seal)
        yield (
            f"With pass-or-fail rewards, expect an interval of about +-{margin:.2f}. The run can "
            f"detect a gain of about {gain:.2f}, three times in four."
        )
