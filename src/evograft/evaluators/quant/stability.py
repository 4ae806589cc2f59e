"""Whether a result survives other years, other costs, a late trade and other parameters."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from evograft.core.errors import Rejected
from evograft.core.text import one_line
from evograft.evaluators.examiner import Ask
from evograft.evaluators.quant import job
from evograft.evaluators.quant.accounts import Account
from evograft.evaluators.quant.rules import BASIS_POINT
from evograft.evaluators.quant.sharpe import Floats
from evograft.evaluators.quant.walk import Walk

NUDGE, MOST_PARAMETERS = 0.2, 12
Nudged = Mapping[str, float | None]
"""The Sharpe ratio by change, such as `WINDOW = 48`, or None if the strategy then failed."""


def of_folds(ratios: Sequence[float]) -> dict[str, float]:
    return {"worst_fold": min(ratios), "positive_folds": fmean(ratio > 0 for ratio in ratios)}


def of_costs(account: Account, cost: float) -> dict[str, float]:
    found = {"sharpe_no_cost": account.sharpe(-cost), "sharpe_double_cost": account.sharpe(cost)}
    if traded := account.turnover.sum():
        found["break_even_cost"] = float(cost + account.excess.sum() / traded / BASIS_POINT)
    return found


def of_changes(walk: Walk, weights: Floats, nudged: Nudged) -> dict[str, float]:
    late = np.vstack([np.zeros_like(weights[0]), weights[:-1]])
    found = {"sharpe_delayed": walk.account(late).sharpe()}
    ratios = [ratio for ratio in nudged.values() if ratio is not None]
    return found | ({"sharpe_worst_nudge": min(ratios)} if ratios else {})


def nudged(ask: Ask, walk: Walk) -> Nudged:
    """One parameter at a time. A whole number stays whole, and moves by at least 1."""
    found: dict[str, float | None] = {}
    named = [pair for pair in json.loads(ask(job.parameters)).items() if 0 < abs(pair[1]) < 1e15]
    for name, value in named[:MOST_PARAMETERS]:
        step = max(1, round(NUDGE * abs(value))) if isinstance(value, int) else NUDGE * abs(value)
        for new in (value - step, value + step):
            label = f"{one_line(name, 40)} = {new:g}"
            try:
                found[label] = walk.account(walk.weights(ask, {name: new})).sharpe()
            except Rejected:
                found[label] = None
    return found
