"""Consecutive folds, and what a strategy is shown in each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from evograft.core.errors import Rejected
from evograft.evaluators.examiner import Ask
from evograft.evaluators.quant import job
from evograft.evaluators.quant.accounts import Account, Market
from evograft.evaluators.quant.prices import STALE_ROWS, Prices
from evograft.evaluators.quant.rules import Rules
from evograft.evaluators.quant.sharpe import Floats

DUST, ABSURD = 1e-9, 1e100  # weights


@dataclass(frozen=True)
class Fold:
    """Its weights are decided in `rows` of the `shown` prices, after a fit on the first `past`.

    `listed` marks the assets that have had a price by its end. A strategy learns of no other.
    """

    shown: Floats
    listed: np.ndarray
    past: int
    rows: slice

    def weights(self, ask: Ask, changed: dict[str, float] | None = None) -> Floats:
        """NaN where the strategy gave no usable weight to an asset that has a price."""
        answer = ask(job.decide, self.shown[:, self.listed], self.past, self.rows, changed)
        priced = ~np.isnan(self.shown[self.rows])
        if len(answer) != priced[:, self.listed].size * 8:
            raise Rejected("crashed", "It answered with something other than its weights.")
        found = np.zeros(priced.shape)
        found[:, self.listed] = np.frombuffer(answer).reshape(len(found), -1)
        found[~(np.abs(found) < ABSURD)] = np.nan
        found[~priced | (np.abs(found) < DUST)] = 0
        return found

    def until(self, cut: int, future: Floats) -> Fold:
        """As far as row `cut`, with `future` in place of the true prices after it."""
        shown = np.vstack([self.shown[: cut + 1], future])
        return replace(self, shown=shown, rows=slice(self.rows.start, cut + 1))


class Walk:
    """The folds between `edges`, which are rows of returns. It holds no price after the last."""

    def __init__(self, prices: Prices, edges: Sequence[int], rules: Rules) -> None:
        table, first = prices.table.iloc[: edges[-1]].dropna(how="all", axis=1), edges[0]
        shown = (table / table.bfill().iloc[0] * 100).ffill(limit=STALE_ROWS).to_numpy()
        self.dates = [*table.index[first:].astype(str)]
        self.spans = [slice(low - first, high - first) for low, high in pairwise(edges)]
        self.folds = [
            Fold(
                shown[:high],
                ~np.isnan(shown[:high]).all(axis=0),
                low - rules.lag - rules.gap,
                slice(low - rules.lag, high - rules.lag),
            )
            for low, high in pairwise(edges)
        ]
        self.market = Market(table.to_numpy(), first, rules, prices.yearly)
        priced = ~np.isnan(shown[first - rules.lag : -rules.lag])
        self.equal_weight = self.market.account(priced / priced.sum(axis=1, keepdims=True))
        self.buy_and_hold = self.market.buy_and_hold()

    def weights(self, ask: Ask, changed: dict[str, float] | None = None) -> Floats:
        """A row for each period. Each fold has a job of its own, which is sent no later fold."""
        return np.vstack([fold.weights(ask, changed) for fold in self.folds])

    def account(self, weights: Floats) -> Account:
        if len(unusable := np.flatnonzero(np.isnan(weights).any(axis=1))):
            raise Rejected(
                "invalid",
                f"Weights are NaN or infinite in {len(unusable):,} scored rows, first in row "
                f"{self.folds[0].rows.start + unusable[0]}. Give 0 to an asset that is not held, "
                "with fillna(0), and do not divide by 0.",
            )
        return self.market.account(weights)
