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
from evograft.evaluators.quant import job
from evograft.evaluators.quant.backtest import (
    BASIS_POINT,
    BacktestConfig,
    PortfolioReturns,
    WalkForward,
    check_leakage,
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
SEARCH_DEPTH, FINAL_DEPTH, SEALED_DEPTH = 1, 2, 5  # the `depth` of each leakage check
OPENING_ROWS = 20  # these identify a file of prices, even after rows are added
_UNITS = {252: "day", 365: "day", 52: "week", 12: "month", 4: "quarter"}

PERTURBATION, MAX_PARAMETERS = 0.2, 12
Perturbations = Mapping[str, float | None]
"""The Sharpe ratio by change, such as `WINDOW = 48`, or None if the strategy then failed."""

RETURNS, BACKTEST, SEALED = "returns.csv", "backtest", "sealed"
POINTS = 240  # of each curve in the report
Periods = Sequence[tuple[WalkForward, PortfolioReturns]]
"""The walk-forward folds, and then the sealed period."""

MIN_CONFIDENCE = 0.95
SEALED_SHARE = 0.2
SPREAD_PENALTY, DRAWDOWN_PENALTY, TURNOVER_PENALTY = 0.5, 0.5, 0.002
_START = '''\
import numpy as np
import pandas as pd


def weights(prices):
    """Equal weight in every asset that has a price."""
    priced = prices.notna().astype(float)
    return priced.div(priced.sum(axis=1), axis=0).fillna(0.0)
'''
_BRIEF = f"""\
Write a trading strategy in Python, with numpy and pandas.

Define `weights(prices)`. `prices` is a DataFrame of closing prices, oldest first, with about \
{{yearly:g}} rows a year and up to {{columns}}, one for each asset. Dates and names \
are hidden: the index counts from 0, and every asset starts at 100. NaN means that an asset has no \
price then. Return a DataFrame of the same shape: the share of capital to hold in each asset, \
negative for a short. The first {{warm_up:,}} rows are history and are not scored. After them, \
every asset with a price needs a finite weight.

Row t of the weights may depend only on rows 0 to t of the prices. This is tested by replacing \
later prices, and a strategy that fails is thrown out. So use rolling, expanding or ewm \
statistics, and never a negative shift, bfill, a centred window or a statistic of a whole column. \
Seed any randomness. The function is called many times, so keep it vectorised.

To learn from data, also define `fit(past)`. It is called before each fold with earlier prices \
alone, and what it returns is passed on: `weights(prices, fitted)`.

Put each tunable number in a top-level constant in capitals, such as `WINDOW = 60`. The winner is \
also tried with each one 20% lower and higher.

{{terms}}

`fitness` is the median annual Sharpe ratio of {{folds}} consecutive folds after costs, less \
{SPREAD_PENALTY:g} x their standard deviation, {DRAWDOWN_PENALTY:g} x the maximum drawdown and \
{TURNOVER_PENALTY:g} x the yearly turnover. Smaller weights do not shrink these. The winner is \
judged on other data, so prefer a simple idea with a reason to work to finely tuned numbers."""


class BacktestEvaluator(DatasetEvaluator):
    """Scores a strategy on walk-forward folds in the search, and on the last rows at the end."""

    start = _START
    preload = (job.__name__, "numpy.random")
    outputs = (RETURNS,)

    def __init__(self, prices: PriceTable, config: BacktestConfig) -> None:
        table, self._config, self._yearly = prices.table, config, prices.yearly
        edges = _fold_edges(len(table), config)
        self.walk = WalkForward(prices, edges, config)
        self._sealed_walk = WalkForward(prices, [edges[-1], len(table)], config)
        self.sealed = len(table) - edges[-1], _UNITS.get(round(prices.yearly), "row")
        self.hidden = prices.files
        self.answer_mb = 1 + table.size * 4 / 2**20  # a fifth of the rows, in base 64, with room
        self.brief = _BRIEF.format(
            yearly=prices.yearly,
            columns=format_count(int(self.walk.folds[-1].listed.sum()), "column"),
            warm_up=self.walk.folds[0].rows.start,
            terms=config.describe(),
            folds=config.folds,
        )
        facts = repr(([*map(float, astuple(config))], [*table.index.astype(str)], table.shape))
        self.identity = hashlib.sha256(facts.encode() + table.to_numpy().tobytes()).hexdigest()
        self.data = hashlib.sha256(table.iloc[:OPENING_ROWS].to_numpy().tobytes()).hexdigest()
        folds, sealed = self.walk.dates, self._sealed_walk.dates
        read = (
            f"Prices: {format_count(table.shape[1], 'asset')} on {len(table):,} dates from "
            f"{table.index[0]:%Y-%m-%d}, taken as {prices.yearly:g} a year."
        )
        split = (
            f"The search is scored on {config.folds} folds from {folds[0]} to {folds[-1]}. "
            f"{sealed[0]} to {sealed[-1]} is sealed."
        )
        self.plan = "\n".join([read, *prices.notes, split, config.describe()])

    def evaluate(self, run_job: SandboxJobRunner, sealed: bool) -> Evaluation:
        weights = self.walk.weights(run_job)
        check_leakage(run_job, self.walk, weights, FINAL_DEPTH if sealed else SEARCH_DEPTH)
        returns = self.walk.simulate(weights)
        return self._evaluate_sealed(run_job, returns) if sealed else self.score_folds(returns)

    def score_folds(self, returns: PortfolioReturns) -> Evaluation:
        """Return the fitness and feedback that the search gets for the walk-forward folds."""
        ratios = [returns[span].sharpe() for span in self.walk.spans]
        # Scale to full investment, or smaller weights would shrink the penalties for free.
        size = returns.size[returns.size > 0].mean() if returns.size.any() else 1.0
        metrics = returns.metrics()
        fitness = (
            median(ratios)
            - SPREAD_PENALTY * stdev(ratios)
            - DRAWDOWN_PENALTY * drawdown(returns.net / size).max()
            - TURNOVER_PENALTY * metrics["turnover"] / size
        )
        metrics = {"fitness": float(fitness), **metrics, **fold_metrics(ratios)}
        equal = [self.walk.equal_weight[span].sharpe() for span in self.walk.spans]
        ours, theirs = (", ".join(f"{ratio:.2f}" for ratio in each) for each in (ratios, equal))
        feedback = (
            f"Sharpe ratio by fold: {ours}. Of equal weight: {theirs}. "
            f"Over all folds, before trading costs: {returns.sharpe(-self._config.cost):.2f}."
        )
        return Evaluation(metrics, {"fitness": "max"}, feedback=feedback)

    def _evaluate_sealed(self, run_job: SandboxJobRunner, earlier: PortfolioReturns) -> Evaluation:
        walk = self._sealed_walk
        weights = walk.weights(run_job)
        check_leakage(run_job, walk, weights, SEALED_DEPTH)
        returns, perturbed = walk.simulate(weights), perturb_parameters(run_job, walk)
        metrics = {
            **returns.metrics(),
            "equal_weight_sharpe": walk.equal_weight.sharpe(),
            "buy_and_hold_sharpe": walk.buy_and_hold.sharpe(),
            **cost_metrics(returns, self._config.cost),
            **stress_metrics(walk, weights, perturbed),
            "walk_forward_sharpe": earlier.sharpe(),
            **fold_metrics([earlier[span].sharpe() for span in self.walk.spans]),
        }
        periods = [(self.walk, earlier), (walk, returns)]
        texts = {
            RETURNS: _returns_csv(periods, self._config.cost),
            BACKTEST: _backtest_json(periods, perturbed),
        }
        return Evaluation(metrics, {"sharpe": "max"}, texts=texts)

    def conclude(
        self, start: Evaluation | None, result: Evaluation, trials: Sequence[Evaluation]
    ) -> SealedTestResult:
        """Deflate the folds' Sharpe ratio, by which the search chose, but not the sealed one."""
        annual = math.sqrt(self._yearly)
        folds, sealed = _read_returns(result, "excess")
        ratios = [trial.metrics["sharpe"] / annual for trial in trials if not trial.failure]
        by_luck = 1 / len(folds)  # the variance of unrelated trials with no skill
        spread = variance(ratios) if len(ratios) > 1 else by_luck
        # Trials that truly differ, as in their costs, would raise the hurdle beyond any luck.
        hurdle = expected_max_sharpe(min(spread, by_luck), len(trials))
        market = _read_returns(result, "market")[1]
        low, high = (annual * end for end in sharpe_interval(sealed))
        found = {
            "sharpe_low": low,
            "sharpe_high": high,
            "trials": len(trials),
            "luck_sharpe": annual * hurdle,
            "deflated_sharpe": sharpe_confidence(folds, hurdle),
            "alpha_confidence": sharpe_confidence(hedge_market(sealed, market)),
        }
        metrics = {**result.metrics, **found}
        failed_tests = _failed_edge_tests(metrics)
        found["edge"] = found["probable_edge"] = float(not failed_tests)
        shown = (
            f"shown: it beat the luck of {format_count(len(trials), 'trial')}, and added to equal "
            "weight in the sealed period"
        )
        highlights = {
            "Edge": f"not shown: {'; '.join(failed_tests)}" if failed_tests else shown,
            **_format_highlights(metrics, json.loads(result.texts[BACKTEST])["nudged"]),
        }
        if start is None:
            return SealedTestResult("unclear", None, highlights, found)
        baseline = _read_returns(start, "excess")[1]
        low, high = (annual * end for end in sharpe_interval(sealed, baseline))
        gain = GainEstimate(result.score - start.score, low, high)
        return SealedTestResult(gain.verdict, (low, high), highlights, found)


def _fold_edges(rows: int, config: BacktestConfig) -> list[int]:
    """Return the rows at which folds begin and end. One fold's length of history comes first."""
    fold = max(SHORTEST_FOLD, 2 * (config.gap + config.lag))
    if rows < (needed := round(fold * (config.folds + 1) / (1 - SEALED_SHARE))):
        raise InputError(
            f"There are prices for {format_count(rows, 'date')}, and {config.folds} folds with a "
            f"gap of {config.gap} and a delay of {config.delay} need {needed:,}. "
            "Give a longer history."
        )
    seal = rows - round(rows * SEALED_SHARE)
    return [int(edge) for edge in np.linspace(0, seal, config.folds + 2)[1:]]


def fold_metrics(ratios: Sequence[float]) -> dict[str, float]:
    return {"worst_fold": min(ratios), "positive_folds": fmean(ratio > 0 for ratio in ratios)}


def cost_metrics(returns: PortfolioReturns, cost: float) -> dict[str, float]:
    found = {"sharpe_no_cost": returns.sharpe(-cost), "sharpe_double_cost": returns.sharpe(cost)}
    if traded := returns.turnover.sum():
        found["break_even_cost"] = float(cost + returns.excess.sum() / traded / BASIS_POINT)
    return found


def stress_metrics(
    walk: WalkForward, weights: Floats, perturbed: Perturbations
) -> dict[str, float]:
    late = np.vstack([np.zeros_like(weights[0]), weights[:-1]])
    found = {"sharpe_delayed": walk.simulate(late).sharpe()}
    ratios = [ratio for ratio in perturbed.values() if ratio is not None]
    return found | ({"sharpe_worst_nudge": min(ratios)} if ratios else {})


def perturb_parameters(run_job: SandboxJobRunner, walk: WalkForward) -> Perturbations:
    """Move each constant down and up in turn. An integer moves by a whole step of at least 1."""
    found: dict[str, float | None] = {}
    named = [
        pair for pair in json.loads(run_job(job.parameters)).items() if 0 < abs(pair[1]) < 1e15
    ]
    for name, value in named[:MAX_PARAMETERS]:
        step = PERTURBATION * abs(value)
        if isinstance(value, int):
            step = max(1, round(step))
        for new in (value - step, value + step):
            label = f"{one_line(name, 40)} = {new:g}"
            try:
                found[label] = walk.simulate(walk.weights(run_job, {name: new})).sharpe()
            except Rejected:
                found[label] = None
    return found


def _with_benchmarks(walk: WalkForward, returns: PortfolioReturns) -> dict[str, PortfolioReturns]:
    return {
        "strategy": returns,
        "equal_weight": walk.equal_weight,
        "buy_and_hold": walk.buy_and_hold,
    }


def _fold_names(walk: WalkForward) -> list[str]:
    count = len(walk.spans)
    return [f"fold {n + 1}" for n in range(count)] if count > 1 else [SEALED]


def _returns_csv(periods: Periods, cost: float) -> str:
    """Return every period's returns, for the strategy and its benchmarks, as CSV."""
    tables = []
    for walk, returns in periods:
        equal = walk.equal_weight
        columns = {
            "date": walk.dates,
            "part": np.repeat(_fold_names(walk), [span.stop - span.start for span in walk.spans]),
            **{name: each.net for name, each in _with_benchmarks(walk, returns).items()},
            "turnover": returns.turnover,
            "excess": returns.excess,
            # Before costs, so that merely trading less than the market is no edge over it.
            "market": equal.excess + cost * BASIS_POINT * equal.turnover,
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables).to_csv(index=False, float_format="%.10g", lineterminator="\n")


def _read_returns(found: Evaluation, column: str) -> tuple[Floats, Floats]:
    """Return a column of the returns file: for the folds, and for the sealed period."""
    table = pd.read_csv(io.StringIO(found.texts[RETURNS]), usecols=["part", column])
    values, sealed = table[column].to_numpy(float), (table["part"] == SEALED).to_numpy()
    return values[~sealed], values[sealed]


def _backtest_json(periods: Periods, perturbed: Perturbations) -> str:
    """Return the table of folds and the downsampled curves that the report shows."""
    folds = [
        {
            "name": name,
            "first": walk.dates[span.start],
            "last": walk.dates[span.stop - 1],
            **returns[span].metrics(),
            "equal_weight": walk.equal_weight[span].sharpe(),
            "buy_and_hold": walk.buy_and_hold[span].sharpe(),
        }
        for walk, returns in periods
        for name, span in zip(_fold_names(walk), walk.spans, strict=True)
    ]
    before, after = (_with_benchmarks(*part) for part in periods)
    nets = {name: np.concatenate([before[name].net, after[name].net]) for name in before}
    dates = [date for walk, _ in periods for date in walk.dates]
    ends = np.unique(np.linspace(0, len(dates) - 1, POINTS).round().astype(int))
    curves = {name: equity(net)[ends] for name, net in nets.items()}
    # Take the deepest since the previous point, so that downsampling hides no drawdown.
    curves["drawdown"] = np.maximum.reduceat(drawdown(nets["strategy"]), [0, *ends[:-1] + 1])
    rounded = {name: [float(f"{value:.4g}") for value in curve] for name, curve in curves.items()}
    found = {"folds": folds, "nudged": perturbed, "dates": [dates[end] for end in ends], **rounded}
    return json.dumps(found, separators=(",", ":"))


def _failed_edge_tests(metrics: Mapping[str, float]) -> list[str]:
    tests = {
        "luck could explain the folds": metrics["deflated_sharpe"] >= MIN_CONFIDENCE,
        "it did not beat cash in the sealed period": metrics["sharpe"] > 0,
        "it added nothing certain to equal weight in the sealed period": (
            metrics["alpha_confidence"] >= MIN_CONFIDENCE
        ),
    }
    return [fault for fault, passed in tests.items() if not passed]


def _format_highlights(metrics: Mapping[str, float], perturbed: Perturbations) -> dict[str, str]:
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
    if metrics.get("break_even_cost", 0) > 0:
        lines["Costs"] += "; break-even at {break_even_cost:,.0f} basis points"
    if "sharpe_worst_nudge" in metrics:
        lines["Stress"] += ", {sharpe_worst_nudge:.2f} at worst with a parameter 20% off"
    if failed := [*perturbed.values()].count(None):
        lines["Stress"] += f"; it failed under {format_count(failed, 'change')} of a parameter"
    if not perturbed:
        lines["Stress"] += "; it names no parameter to change"
    return {title: line.format_map(metrics) for title, line in lines.items()}
