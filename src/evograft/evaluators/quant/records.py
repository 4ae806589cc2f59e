"""What a sealed evaluation leaves: every return as a file, and a sketch for the report."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence

import numpy as np
import pandas as pd

from evograft.core.evaluation import Evaluation
from evograft.evaluators.quant.accounts import Account, drawdown, equity
from evograft.evaluators.quant.rules import BASIS_POINT
from evograft.evaluators.quant.sharpe import Floats
from evograft.evaluators.quant.stability import Nudged
from evograft.evaluators.quant.walk import Walk

RETURNS, BACKTEST, SEALED = "returns.csv", "backtest", "sealed"
POINTS = 240
Parts = Sequence[tuple[Walk, Account]]
"""The walk-forward folds, and then the sealed period."""


def _accounts(walk: Walk, account: Account) -> dict[str, Account]:
    return {
        "strategy": account,
        "equal_weight": walk.equal_weight,
        "buy_and_hold": walk.buy_and_hold,
    }


def _names(walk: Walk) -> list[str]:
    count = len(walk.spans)
    return [f"fold {n + 1}" for n in range(count)] if count > 1 else [SEALED]


def returns(parts: Parts, cost: float) -> str:
    tables = []
    for walk, account in parts:
        plain = walk.equal_weight
        columns = {
            "date": walk.dates,
            "part": np.repeat(_names(walk), [span.stop - span.start for span in walk.spans]),
            **{name: each.net for name, each in _accounts(walk, account).items()},
            "turnover": account.turnover,
            "excess": account.excess,
            # Before costs, so that merely trading less than the market is no edge over it.
            "market": plain.excess + cost * BASIS_POINT * plain.turnover,
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables).to_csv(index=False, float_format="%.10g", lineterminator="\n")


def series(found: Evaluation, column: str) -> tuple[Floats, Floats]:
    """A column of the returns: in the folds, and in the sealed period."""
    table = pd.read_csv(io.StringIO(found.texts[RETURNS]), usecols=["part", column])
    values, sealed = table[column].to_numpy(float), (table["part"] == SEALED).to_numpy()
    return values[~sealed], values[sealed]


def backtest(parts: Parts, nudged: Nudged) -> str:
    folds = [
        {
            "name": name,
            "first": walk.dates[span.start],
            "last": walk.dates[span.stop - 1],
            **account[span].metrics(),
            "equal_weight": walk.equal_weight[span].sharpe(),
            "buy_and_hold": walk.buy_and_hold[span].sharpe(),
        }
        for walk, account in parts
        for name, span in zip(_names(walk), walk.spans, strict=True)
    ]
    before, after = (_accounts(*part) for part in parts)
    nets = {name: np.concatenate([before[name].net, after[name].net]) for name in before}
    dates = [date for walk, _ in parts for date in walk.dates]
    ends = np.unique(np.linspace(0, len(dates) - 1, POINTS).round().astype(int))
    curves = {name: equity(net)[ends] for name, net in nets.items()}
    # The deepest since the last point, so that thinning hides no fall.
    curves["drawdown"] = np.maximum.reduceat(drawdown(nets["strategy"]), [0, *ends[:-1] + 1])
    sketch = {name: [float(f"{value:.4g}") for value in curve] for name, curve in curves.items()}
    found = {"folds": folds, "nudged": nudged, "dates": [dates[end] for end in ends], **sketch}
    return json.dumps(found, separators=(",", ":"))
