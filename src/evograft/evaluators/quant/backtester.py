"""The examiner: the search sees the walk-forward folds, and the last rows are sealed."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import astuple
from statistics import median, stdev

import numpy as np

from evograft.core.errors import InputError
from evograft.core.evaluation import Evaluation
from evograft.core.exams import Conclusion
from evograft.core.text import counted
from evograft.evaluators.examiner import Ask, Examiner
from evograft.evaluators.quant import job, leakage, records, stability, verdict
from evograft.evaluators.quant.accounts import Account, drawdown
from evograft.evaluators.quant.prices import Prices
from evograft.evaluators.quant.rules import (
    DRAWDOWN_PENALTY,
    SEALED_SHARE,
    SPREAD_PENALTY,
    START,
    TURNOVER_PENALTY,
    Rules,
)
from evograft.evaluators.quant.walk import Walk

SHORTEST_FOLD = 16
SEARCH_DEPTH, FINAL_DEPTH, SEALED_DEPTH = 1, 2, 5  # of the leakage check
OPENING_ROWS = 20  # by which a file of prices is known, even after it has grown
_UNITS = {252: "day", 365: "day", 52: "week", 12: "month", 4: "quarter"}


class Backtester(Examiner):
    start = START
    preload = (job.__name__, "numpy.random")
    outputs = (records.RETURNS,)

    def __init__(self, prices: Prices, rules: Rules) -> None:
        table, self._rules, self._yearly = prices.table, rules, prices.yearly
        edges = _edges(len(table), rules)
        self.walk = Walk(prices, edges, rules)
        self._sealed_walk = Walk(prices, [edges[-1], len(table)], rules)
        self.sealed = len(table) - edges[-1], _UNITS.get(round(prices.yearly), "row")
        self.hidden = [prices.file] if prices.file else []
        self.answer_mb = 1 + table.size * 4 / 2**20  # a fifth of the rows, in base 64, with room
        assets = int(self.walk.folds[-1].listed.sum())
        self.brief = rules.brief(assets, self.walk.folds[0].rows.start, prices.yearly)
        facts = repr(([*map(float, astuple(rules))], [*table.index.astype(str)], table.shape))
        self.identity = hashlib.sha256(facts.encode() + table.to_numpy().tobytes()).hexdigest()
        self.data = hashlib.sha256(table.iloc[:OPENING_ROWS].to_numpy().tobytes()).hexdigest()
        folds, sealed = self.walk.dates, self._sealed_walk.dates
        read = (
            f"Prices: {counted(table.shape[1], 'asset')} on {len(table):,} dates from "
            f"{table.index[0]:%Y-%m-%d}, taken as {prices.yearly:g} a year."
        )
        split = (
            f"The search is scored on {rules.folds} folds from {folds[0]} to {folds[-1]}. "
            f"{sealed[0]} to {sealed[-1]} is sealed."
        )
        self.plan = "\n".join([read, *prices.said, split, rules.terms()])

    def examine(self, ask: Ask, sealed: bool) -> Evaluation:
        weights = self.walk.weights(ask)
        leakage.check(ask, self.walk, weights, FINAL_DEPTH if sealed else SEARCH_DEPTH)
        account = self.walk.account(weights)
        return self._on_the_sealed(ask, account) if sealed else self.scored(account)

    def scored(self, account: Account) -> Evaluation:
        """What the search is told of an account of the walk-forward folds."""
        ratios = [account[span].sharpe() for span in self.walk.spans]
        # At full investment, or smaller weights would shrink the penalties and cost nothing.
        size = account.size[account.size > 0].mean() if account.size.any() else 1.0
        metrics = account.metrics()
        fitness = (
            median(ratios)
            - SPREAD_PENALTY * stdev(ratios)
            - DRAWDOWN_PENALTY * drawdown(account.net / size).max()
            - TURNOVER_PENALTY * metrics["turnover"] / size
        )
        metrics = {"fitness": float(fitness), **metrics, **stability.of_folds(ratios)}
        plain = [self.walk.equal_weight[span].sharpe() for span in self.walk.spans]
        ours, theirs = (", ".join(f"{ratio:.2f}" for ratio in each) for each in (ratios, plain))
        feedback = (
            f"Sharpe ratio by fold: {ours}. Of equal weight: {theirs}. "
            f"Over all folds, before trading costs: {account.sharpe(-self._rules.cost):.2f}."
        )
        return Evaluation(metrics, {"fitness": "max"}, feedback=feedback)

    def _on_the_sealed(self, ask: Ask, earlier: Account) -> Evaluation:
        walk = self._sealed_walk
        weights = walk.weights(ask)
        leakage.check(ask, walk, weights, SEALED_DEPTH)
        account, nudged = walk.account(weights), stability.nudged(ask, walk)
        metrics = {
            **account.metrics(),
            "equal_weight_sharpe": walk.equal_weight.sharpe(),
            "buy_and_hold_sharpe": walk.buy_and_hold.sharpe(),
            **stability.of_costs(account, self._rules.cost),
            **stability.of_changes(walk, weights, nudged),
            "walk_forward_sharpe": earlier.sharpe(),
            **stability.of_folds([earlier[span].sharpe() for span in self.walk.spans]),
        }
        parts = [(self.walk, earlier), (walk, account)]
        texts = {
            records.RETURNS: records.returns(parts, self._rules.cost),
            records.BACKTEST: records.backtest(parts, nudged),
        }
        return Evaluation(metrics, {"sharpe": "max"}, texts=texts)

    def conclude(
        self, start: Evaluation | None, result: Evaluation, trials: Sequence[Evaluation]
    ) -> Conclusion:
        return verdict.conclude(start, result, trials, self._yearly)


def _edges(rows: int, rules: Rules) -> list[int]:
    """Of the folds. As many rows as one of them has come first, as history."""
    fold = max(SHORTEST_FOLD, 2 * (rules.gap + rules.lag))
    if rows < (needed := round(fold * (rules.folds + 1) / (1 - SEALED_SHARE))):
        raise InputError(
            f"There are prices for {counted(rows, 'date')}, and {rules.folds} folds with a gap of "
            f"{rules.gap} and a delay of {rules.delay} need {needed:,}. Give a longer history."
        )
    seal = rows - round(rows * SEALED_SHARE)
    return [int(edge) for edge in np.linspace(0, seal, rules.folds + 2)[1:]]
