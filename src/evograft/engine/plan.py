"""Estimates what a budget allows, and describes the plan of a run before anything is spent."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from evograft.core.errors import InputError
from evograft.core.steps import RunLimits
from evograft.core.text import format_count
from evograft.engine.balance import compare_rewards, estimate_power, why_no_verdict
from evograft.engine.budget import CAPS, SEALED_SHARE, OverBudget
from evograft.engine.split import TaskSplit
from evograft.storage.calls import Spend

MIN_CALLS = 20  # one proposal, a few trials of it, its confirmation and two sealed pairs
TRIALS_PER_PROPOSAL = 19  # roughly, since the search decides for each proposal
FEW_PROPOSALS = 5


class CostModel(NamedTuple):
    """How many calls a method makes, for estimates and for the final evaluation's reserve."""

    by_proposals: bool = True  # each proposal takes about `TRIALS_PER_PROPOSAL` rollouts
    result: int = 1  # the most calls that the method's result makes for one task
    searches: bool = True  # false if the method only wraps the solver, and learns nothing
    episode: int = 1  # the most calls that an agent makes for one task; most take far fewer
    measure: str = "reward"  # or "agreement", for tasks with no gold
    checks: int = 0  # rollouts of must-pass cases, if no version breaks one
    margin: float = 0.0  # the loss that a minimized result has to stay under
    sealed_share: float = SEALED_SHARE
    judging: int = 0  # the calls that score one rollout


class BudgetEstimate(NamedTuple):
    """How many proposals, trial rollouts and sealed rollouts a budget is expected to allow."""

    proposals: int
    trials: int
    sealed: int
    checks: int = 0


def estimate_budget(
    split: TaskSplit,
    limits: RunLimits,
    cost: CostModel,
    rollout: Spend,
    proposal: Spend,
    hold: Spend,
) -> BudgetEstimate | None:
    """Estimate what the tightest limit allows, or return None if no limit applies.

    `rollout` and `proposal` are what one such step uses. `hold` is the worst case of the largest
    request, which has to stay free.
    """
    limited = limits.max_calls, limits.max_tokens, limits.max_cost
    caps = [(cap, i) for i, cap in enumerate(limited) if cap is not None and rollout[i]]
    share, pair = cost.sealed_share if cost.searches else 1, 1 + cost.result
    pairs = min([len(split.sealed), *(int(share * cap / rollout[i] / pair) for cap, i in caps)])
    tested = proposal.plus(rollout, TRIALS_PER_PROPOSAL) if cost.by_proposals else rollout
    for cap, i in caps:
        if hold[i] >= cap:
            raise InputError(OverBudget(CAPS[i], hold[i]).advice(limits))
    fixed = pair * pairs, cost.checks
    affordable = [max(0, cap - hold[i] - sum(fixed) * rollout[i]) / tested[i] for cap, i in caps]
    if limits.rounds is not None and cost.by_proposals:
        affordable.append(limits.rounds * limits.n_workers)
    if not affordable:
        return None
    most = min(affordable)
    if cost.by_proposals:
        return BudgetEstimate(round(most), int(most * TRIALS_PER_PROPOSAL), *fixed)
    return BudgetEstimate(0, int(most) * cost.searches, *fixed)


def describe_plan(
    split: TaskSplit, limits: RunLimits, cost: CostModel, estimate: BudgetEstimate | None = None
) -> str:
    """Describe the split, what the limits allow, and the smallest gain that can be detected."""
    sealed = len(split.sealed)
    learned, groups = len({*map(id, split.unsealed)}), len({*split.groups})
    grouped = f", in {format_count(groups, 'independent group')}" * (groups < sealed)
    lines = [f"{format_count(learned, 'task')} to learn from, and {sealed:,} sealed{grouped}."]
    lines += split.findings
    if split.unseen_weight:
        lines.append("Scores are weighted, and the search draws tasks in proportion to weight.")
    estimate = estimate or estimate_budget(
        split, limits, cost, Spend(calls=1 + cost.judging), Spend(calls=1), Spend()
    )
    if not estimate:
        return "\n".join([*lines, *_describe_power(split, cost, sealed)])
    measured = format_count(estimate.sealed // (1 + cost.result), "sealed task")
    measure = f"{estimate.sealed:,} to measure the start and the result on {measured}"
    if cost.by_proposals:
        lines.append(
            f"The limits allow about {format_count(estimate.proposals, 'proposal')}, "
            f"{format_count(estimate.trials, 'rollout')} to test them, and {measure}."
        )
        if estimate.proposals < FEW_PROPOSALS:
            lines.append("That is very few: expect little gain and a wide interval.")
    elif cost.searches:
        lines.append(
            f"The limits allow about {format_count(estimate.trials, 'call')}, and {measure}."
        )
    else:
        lines.append(
            f"Nothing is learned. An answer takes up to {format_count(cost.result, 'call')}, so "
            f"the limits allow at least {measured} with the solver and without."
        )
    return "\n".join([*lines, *_describe_power(split, cost, estimate.sealed // (1 + cost.result))])


def _describe_power(split: TaskSplit, cost: CostModel, measured: int) -> Iterator[str]:
    if not split.sealed:
        return
    measurement = split.sealed, split.groups, split.labels, range(measured)
    if cause := why_no_verdict(*measurement, split.unseen_weight):
        if measured < len(split.sealed):
            yield f"Unless the search ends early, there is no verdict: {cause}. Raise the budget."
        else:
            yield f"There will be no verdict: {cause}. Seal more tasks."
    elif cost.margin:
        ties = dict.fromkeys(range(measured), (1.0, 1.0))
        least = -compare_rewards(*measurement[:3], ties, split.unseen_weight).gain.low
        fix = "Raise the budget" if measured < len(split.sealed) else "Seal more tasks"
        doomed = f" So expect an unclear verdict. {fix}, or widen --margin."
        said = f"If no score changes, the sealed tasks rule out a loss of {least:.3f} or more."
        yield said + doomed * (least >= cost.margin)
    else:
        margin, gain = estimate_power(*measurement)
        yield (
            f"With pass-or-fail rewards, expect an interval of about +-{margin:.2f}. The run can "
            f"detect a gain of about {gain:.2f}, three times in four."
        )
