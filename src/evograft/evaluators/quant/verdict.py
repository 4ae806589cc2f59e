"""What may be claimed: a gain over the start, and an edge."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from statistics import variance

from evograft.core.evaluation import Evaluation
from evograft.core.exams import Conclusion
from evograft.core.stats import Gain
from evograft.core.text import counted
from evograft.evaluators.quant.records import BACKTEST, series
from evograft.evaluators.quant.sharpe import confidence, hedged, interval, luckiest

SURE = 0.95


def conclude(
    start: Evaluation | None, result: Evaluation, trials: Sequence[Evaluation], yearly: float
) -> Conclusion:
    """The search chose by the folds, so those are deflated. The sealed period is a single trial."""
    annual = math.sqrt(yearly)
    folds, sealed = series(result, "excess")
    ratios = [trial.metrics["sharpe"] / annual for trial in trials if not trial.failure]
    by_luck = 1 / len(folds)  # the variance of unrelated trials with no skill
    spread = variance(ratios) if len(ratios) > 1 else by_luck
    hurdle = luckiest(spread, len(trials))
    low, high = (annual * end for end in interval(sealed))
    found = {
        "sharpe_low": low,
        "sharpe_high": high,
        "trials": len(trials),
        "luck_sharpe": annual * hurdle,
        "deflated_sharpe": confidence(folds, hurdle),
        # Trials that truly differ, as in their costs, raise the hurdle beyond what luck can do.
        "deflated_sharpe_capped": confidence(folds, luckiest(min(spread, by_luck), len(trials))),
        "alpha_confidence": confidence(hedged(sealed, series(result, "market")[1])),
    }
    metrics = {**result.metrics, **found}
    lacking = _lacking(metrics)
    found["probable_edge"] = float(not lacking)
    found["edge"] = float(not lacking and found["deflated_sharpe"] >= SURE)
    highlights = {
        "Edge": f"not shown: {'; '.join(lacking)}" if lacking else _shown(metrics),
        **_highlights(metrics, json.loads(result.texts[BACKTEST])["nudged"]),
    }
    if start is None:
        return Conclusion("unclear", None, highlights, found)
    low, high = (annual * end for end in interval(sealed, series(start, "excess")[1]))
    gain = Gain(result.score - start.score, low, high)
    return Conclusion(gain.verdict, (low, high), highlights, found)


def _lacking(metrics: Mapping[str, float]) -> list[str]:
    tests = {
        "luck could explain the folds": metrics["deflated_sharpe_capped"] >= SURE,
        "it did not beat cash in the sealed period": metrics["sharpe"] > 0,
        "it added nothing certain to equal weight in the sealed period": (
            metrics["alpha_confidence"] >= SURE
        ),
    }
    return [fault for fault, passed in tests.items() if not passed]


def _shown(metrics: Mapping[str, float]) -> str:
    trials = counted(int(metrics["trials"]), "trial")
    if metrics["deflated_sharpe"] < SURE:
        return (
            "probable: it added to equal weight in the sealed period, but beats the luck of "
            f"{trials} only if their variance is capped at what luck can cause"
        )
    return f"shown: it beat the luck of {trials}, and added to equal weight in the sealed period"


def _highlights(metrics: Mapping[str, float], nudged: Mapping[str, float | None]) -> dict[str, str]:
    lines = {
        "Luck": "deflated Sharpe {deflated_sharpe:.3f} (0.95 is needed), from Sharpe "
        "{walk_forward_sharpe:.2f} in the folds against a hurdle of {luck_sharpe:.2f} for "
        + counted(int(metrics["trials"]), "trial"),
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
        lines["Stress"] += f"; it failed under {counted(failed, 'change')} of a parameter"
    if not nudged:
        lines["Stress"] += "; it names no parameter to change"
    return {title: line.format_map(metrics) for title, line in lines.items()}
