"""Scores a trading strategy on walk-forward folds, and tests it on a sealed period."""

from __future__ import annotations

import hashlib
import io
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from statistics import fmean, median, stdev, variance

import numpy as np
import pandas as pd

from evograft.core.errors import InputError, Rejected
from evograft.core.evaluation import Evaluation, SealedTestResult
from evograft.core.stats import GainEstimate
from evograft.core.text import format_count, one_line
from evograft.evaluators.dataset import DatasetEvaluator, SandboxJobRunner
from evograft.evaluators.quant import backtest, job
from evograft.evaluators.quant.backtest import (
    BASIS_POINT,
    DRAWDOWN_PENALTY,
    SEALED_SHARE,
    SPREAD_PENALTY,
    START,
    TURNOVER_PENALTY,
    BacktestConfig,
    PortfolioReturns,
    WalkForward,
    drawdown,
    equity,
    expected_max_sharpe,
    hedge_market,
    sharpe_confidence,
    sharpe_interval,
)
from evograft.evaluators.quant.job import Floats
from evograft.evaluators.quant.prices import PriceTable

SHORTEST_FOLD = 16
SEARCH_DEPTH, FINAL_DEPTH, SEALED_DEPTH = 1, 2, 5  # of the leakage check
OPENING_ROWS = 20  # by which a file of prices is known, even after it has grown
_UNITS = {252: "day", 365: "day", 52: "week", 12: "month", 4: "quarter"}

PERTURBATION, MAX_PARAMETERS = 0.2, 12
Perturbations = Mapping[str, float | None]
"""The Sharpe ratio by change, such as `WINDOW = 48`, or None if the strategy then failed."""

RETURNS, BACKTEST, SEALED = "returns.csv", "backtest", "sealed"
POINTS = 240
Parts = Sequence[tuple[WalkForward, PortfolioReturns]]
"""The walk-forward folds, and then the sealed period."""

MIN_CONFIDENCE = 0.95


class BacktestEvaluator(DatasetEvaluator):
    start = START
    preload = (job.__name__, "numpy.random")
    outputs = (RETURNS,)

    def __init__(self, prices: PriceTable, rules: BacktestConfig) -> None:
        table, self._rules, self._yearly = prices.table, rules, prices.yearly
        edges = _fold_edges(len(table), rules)
        self.walk = WalkForward(prices, edges, rules)
        self._sealed_walk = WalkForward(prices, [edges[-1], len(table)], rules)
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
            f"Prices: {format_count(table.shape[1], 'asset')} on {len(table):,} dates from "
            f"{table.index[0]:%Y-%m-%d}, taken as {prices.yearly:g} a year."
        )
        split = (
            f"The search is scored on {rules.folds} folds from {folds[0]} to {folds[-1]}. "
            f"{sealed[0]} to {sealed[-1]} is sealed."
        )
        self.plan = "\n".join([read, *prices.said, split, rules.terms()])

    def examine(self, ask: SandboxJobRunner, sealed: bool) -> Evaluation:
        weights = self.walk.weights(ask)
        backtest.check_leakage(ask, self.walk, weights, FINAL_DEPTH if sealed else SEARCH_DEPTH)
        account = self.walk.account(weights)
        return self._on_the_sealed(ask, account) if sealed else self.scored(account)

    def scored(self, account: PortfolioReturns) -> Evaluation:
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
        metrics = {"fitness": float(fitness), **metrics, **fold_metrics(ratios)}
        plain = [self.walk.equal_weight[span].sharpe() for span in self.walk.spans]
        ours, theirs = (", ".join(f"{ratio:.2f}" for ratio in each) for each in (ratios, plain))
        feedback = (
            f"Sharpe ratio by fold: {ours}. Of equal weight: {theirs}. "
            f"Over all folds, before trading costs: {account.sharpe(-self._rules.cost):.2f}."
        )
        return Evaluation(metrics, {"fitness": "max"}, feedback=feedback)

    def _on_the_sealed(self, ask: SandboxJobRunner, earlier: PortfolioReturns) -> Evaluation:
        walk = self._sealed_walk
        weights = walk.weights(ask)
        backtest.check_leakage(ask, walk, weights, SEALED_DEPTH)
        account, nudged = walk.account(weights), perturb_parameters(ask, walk)
        metrics = {
            **account.metrics(),
            "equal_weight_sharpe": walk.equal_weight.sharpe(),
            "buy_and_hold_sharpe": walk.buy_and_hold.sharpe(),
            **cost_metrics(account, self._rules.cost),
            **stress_metrics(walk, weights, nudged),
            "walk_forward_sharpe": earlier.sharpe(),
            **fold_metrics([earlier[span].sharpe() for span in self.walk.spans]),
        }
        parts = [(self.walk, earlier), (walk, account)]
        texts = {
            RETURNS: _returns_csv(parts, self._rules.cost),
            BACKTEST: _backtest_json(parts, nudged),
        }
        return Evaluation(metrics, {"sharpe": "max"}, texts=texts)

    def conclude(
        self, start: Evaluation | None, result: Evaluation, trials: Sequence[Evaluation]
    ) -> SealedTestResult:
        return _conclude(start, result, trials, self._yearly)


def _fold_edges(rows: int, rules: BacktestConfig) -> list[int]:
    """Of the folds. As many rows as one of them has come first, as history."""
    fold = max(SHORTEST_FOLD, 2 * (rules.gap + rules.lag))
    if rows < (needed := round(fold * (rules.folds + 1) / (1 - SEALED_SHARE))):
        raise InputError(
            f"There are prices for {format_count(rows, 'date')}, and {rules.folds} folds with a gap of "
            f"{rules.gap} and a delay of {rules.delay} need {needed:,}. Give a longer history."
        )
    seal = rows - round(rows * SEALED_SHARE)
    return [int(edge) for edge in np.linspace(0, seal, rules.folds + 2)[1:]]


def fold_metrics(ratios: Sequence[float]) -> dict[str, float]:
    return {"worst_fold": min(ratios), "positive_folds": fmean(ratio > 0 for ratio in ratios)}


def cost_metrics(account: PortfolioReturns, cost: float) -> dict[str, float]:
    found = {"sharpe_no_cost": account.sharpe(-cost), "sharpe_double_cost": account.sharpe(cost)}
    if traded := account.turnover.sum():
        found["break_even_cost"] = float(cost + account.excess.sum() / traded / BASIS_POINT)
    return found


def stress_metrics(walk: WalkForward, weights: Floats, nudged: Perturbations) -> dict[str, float]:
    late = np.vstack([np.zeros_like(weights[0]), weights[:-1]])
    found = {"sharpe_delayed": walk.account(late).sharpe()}
    ratios = [ratio for ratio in nudged.values() if ratio is not None]
    return found | ({"sharpe_worst_nudge": min(ratios)} if ratios else {})


def perturb_parameters(ask: SandboxJobRunner, walk: WalkForward) -> Perturbations:
    """One parameter at a time. A whole number stays whole, and moves by at least 1."""
    found: dict[str, float | None] = {}
    named = [pair for pair in json.loads(ask(job.parameters)).items() if 0 < abs(pair[1]) < 1e15]
    for name, value in named[:MAX_PARAMETERS]:
        step = (
            max(1, round(PERTURBATION * abs(value)))
            if isinstance(value, int)
            else PERTURBATION * abs(value)
        )
        for new in (value - step, value + step):
            label = f"{one_line(name, 40)} = {new:g}"
            try:
                found[label] = walk.account(walk.weights(ask, {name: new})).sharpe()
            except Rejected:
                found[label] = None
    return found


def _with_benchmarks(walk: WalkForward, account: PortfolioReturns) -> dict[str, PortfolioReturns]:
    return {
        "strategy": account,
        "equal_weight": walk.equal_weight,
        "buy_and_hold": walk.buy_and_hold,
    }


def _fold_names(walk: WalkForward) -> list[str]:
    count = len(walk.spans)
    return [f"fold {n + 1}" for n in range(count)] if count > 1 else [SEALED]


def _returns_csv(parts: Parts, cost: float) -> str:
    tables = []
    for walk, account in parts:
        plain = walk.equal_weight
        columns = {
            "date": walk.dates,
            "part": np.repeat(_fold_names(walk), [span.stop - span.start for span in walk.spans]),
            **{name: each.net for name, each in _with_benchmarks(walk, account).items()},
            "turnover": account.turnover,
            "excess": account.excess,
            # Before costs, so that merely trading less than the market is no edge over it.
            "market": plain.excess + cost * BASIS_POINT * plain.turnover,
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables).to_csv(index=False, float_format="%.10g", lineterminator="\n")


def _read_returns(found: Evaluation, column: str) -> tuple[Floats, Floats]:
    """A column of the returns: in the folds, and in the sealed period."""
    table = pd.read_csv(io.StringIO(found.texts[RETURNS]), usecols=["part", column])
    values, sealed = table[column].to_numpy(float), (table["part"] == SEALED).to_numpy()
    return values[~sealed], values[sealed]


def _backtest_json(parts: Parts, nudged: Perturbations) -> str:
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
        for name, span in zip(_fold_names(walk), walk.spans, strict=True)
    ]
    before, after = (_with_benchmarks(*part) for part in parts)
    nets = {name: np.concatenate([before[name].net, after[name].net]) for name in before}
    dates = [date for walk, _ in parts for date in walk.dates]
    ends = np.unique(np.linspace(0, len(dates) - 1, POINTS).round().astype(int))
    curves = {name: equity(net)[ends] for name, net in nets.items()}
    # The deepest since the last point, so that thinning hides no fall.
    curves["drawdown"] = np.maximum.reduceat(drawdown(nets["strategy"]), [0, *ends[:-1] + 1])
    sketch = {name: [float(f"{value:.4g}") for value in curve] for name, curve in curves.items()}
    found = {"folds": folds, "nudged": nudged, "dates": [dates[end] for end in ends], **sketch}
    return json.dumps(found, separators=(",", ":"))


def _conclude(
    start: Evaluation | None, result: Evaluation, trials: Sequence[Evaluation], yearly: float
) -> SealedTestResult:
    """The search chose by the folds, so those are deflated. The sealed period is a single trial."""
    annual = math.sqrt(yearly)
    folds, sealed = _read_returns(result, "excess")
    ratios = [trial.metrics["sharpe"] / annual for trial in trials if not trial.failure]
    by_luck = 1 / len(folds)  # the variance of unrelated trials with no skill
    spread = variance(ratios) if len(ratios) > 1 else by_luck
    hurdle = expected_max_sharpe(spread, len(trials))
    low, high = (annual * end for end in sharpe_interval(sealed))
    found = {
        "sharpe_low": low,
        "sharpe_high": high,
        "trials": len(trials),
        "luck_sharpe": annual * hurdle,
        "deflated_sharpe": sharpe_confidence(folds, hurdle),
        # Trials that truly differ, as in their costs, raise the hurdle beyond what luck can do.
        "deflated_sharpe_capped": sharpe_confidence(
            folds, expected_max_sharpe(min(spread, by_luck), len(trials))
        ),
        "alpha_confidence": sharpe_confidence(
            hedge_market(sealed, _read_returns(result, "market")[1])
        ),
    }
    metrics = {**result.metrics, **found}
    lacking = _failed_edge_tests(metrics)
    found["probable_edge"] = float(not lacking)
    found["edge"] = float(not lacking and found["deflated_sharpe"] >= MIN_CONFIDENCE)
    highlights = {
        "Edge": f"not shown: {'; '.join(lacking)}" if lacking else _describe_edge(metrics),
        **_highlights(metrics, json.loads(result.texts[BACKTEST])["nudged"]),
    }
    if start is None:
        return SealedTestResult("unclear", None, highlights, found)
    low, high = (annual * end for end in sharpe_interval(sealed, _read_returns(start, "excess")[1]))
    gain = GainEstimate(result.score - start.score, low, high)
    return SealedTestResult(gain.verdict, (low, high), highlights, found)


def _failed_edge_tests(metrics: Mapping[str, float]) -> list[str]:
    tests = {
        "luck could explain the folds": metrics["deflated_sharpe_capped"] >= MIN_CONFIDENCE,
        "it did not beat cash in the sealed period": metrics["sharpe"] > 0,
        "it added nothing certain to equal weight in the sealed period": (
            metrics["alpha_confidence"] >= MIN_CONFIDENCE
        ),
    }
    return [fault for fault, passed in tests.items() if not passed]


def _describe_edge(metrics: Mapping[str, float]) -> str:
    trials = format_count(int(metrics["trials"]), "trial")
    if metrics["deflated_sharpe"] < MIN_CONFIDENCE:
        return (
            "probable: it added to equal weight in the sealed period, but beats the luck of "
            f"{trials} only if their variance is capped at what luck can cause"
        )
    return f"shown: it beat the luck of {trials}, and added to equal weight in the sealed period"


def _highlights(metrics: Mapping[str, float], nudged: Mapping[str, float | None]) -> dict[str, str]:
    lines = {
        "Luck": "deflated Sharpe {deflated_sharpe:.3f} (0.95 is needed), from Sharpe "
        "{walk_forward_sharpe:.2f} in the folds against a hurdle of {luck_sharpe:.2f} for "
        + format_count(int(metrics["trials"]), "trial"),
        "Folds": "Sharpe above 0 in {positive_folds:.0%}, and {worst_fold:.2f} in the worst",
        "Sealed": "Sharpe {sharpe:.2f} (95% interval {sharpe_low:.2f} to {sharpe_high:.2f}), "
        "{annual_return:+.1%} a year, drawdown {max_drawdown:.1%}, turnover {turnover:.1f} a year",
        "Market": "Sharpe {equal_weight_sharpe:.2f} for equal weight, {buy_and_hold_sharpe:.2f} "
        "for buy and hold; confidence in alpha {alpha_confidence:.3f} (0.95 is needed)",
        "Costs": "Sharpe {sharpe_no_cost:.2f} with none, {sharpe_double_cost:.2f} at double",
        "Stress": "Sharpe {sharpe_delayed:.2f} if traded a row later",
    }
    if metrics["deflated_sharpe_capped"] > metrics["deflated_sharpe"]:
        lines["Luck"] += "; {deflated_sharpe_capped:.3f} with their variance capped"
    if metrics.get("break_even_cost", 0) > 0:
        lines["Costs"] += "; break-even at {break_even_cost:,.0f} basis points"
    if "sharpe_worst_nudge" in metrics:
        lines["Stress"] += ", {sharpe_worst_nudge:.2f} at worst with a parameter 20% off"
    if failed := [*nudged.values()].count(None):
        lines["Stress"] += f"; it failed under {format_count(failed, 'change')} of a parameter"
    if not nudged:
        lines["Stress"] += "; it names no parameter to change"
    return {title: line.format_map(metrics) for title, line in lines.items()}
