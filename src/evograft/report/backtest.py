"""The charts of a trading strategy, from the sketch that its sealed evaluation left."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from datetime import date
from typing import Any

from evograft.engine.result import Result
from evograft.report.axes import Axis, Labelled
from evograft.report.charts import Chart, Point

RUIN = 1e-3  # the lowest equity that is drawn
BAR = 0.3  # of a fold's width
_CURVES = {"buy_and_hold": "Buy and hold", "equal_weight": "Equal weight", "strategy": "The result"}


@dataclass(frozen=True)
class Backtest:
    """The last of the `folds` is the sealed period."""

    equity: Chart
    drawdown: Chart
    ratios: Chart
    folds: list[dict[str, Any]]
    nudged: dict[str, float | None]


def of(result: Result | None) -> Backtest | None:
    # Only our own evaluators have a sealed part, so the text is not a user's of the same name.
    if not (result and result.sealed_part and result.final and "backtest" in result.final.texts):
        return None
    sketch = json.loads(result.final.texts["backtest"])
    days, folds = [*map(_day, sketch["dates"])], sketch["folds"]
    time = _calendar(days[0], days[-1])

    logs = {name: [math.log10(max(value, RUIN)) for value in sketch[name]] for name in _CURVES}
    equity = _by_fold(Chart(time, _multiples([0, *(y for ys in logs.values() for y in ys)])), folds)
    for name, label in _CURVES.items():
        equity.draw(name, label, zip(days, logs[name], strict=True))

    falls = [-100 * value for value in sketch["drawdown"]]
    drawdown = _by_fold(Chart(time, Axis(min(-1, *falls), 0, "{}%")), folds)
    drawdown.legend.clear()
    outline = [(days[0], 0), *zip(days, falls, strict=True), (days[-1], 0)]
    drawdown.draw("fall", "The result, below its peak", outline)
    return Backtest(equity, drawdown, _ratios(folds), folds, sketch["nudged"])


def _day(text: str) -> int:
    return date.fromisoformat(text).toordinal()


def _calendar(first: int, last: int) -> Axis:
    opens, closes = date.fromordinal(first).year, date.fromordinal(last).year
    months, form = ([1], "%Y") if closes - opens > 2 else (range(1, 13), "%Y-%m")
    ticks = (date(year, month, 1) for year in range(opens, closes + 1) for month in months)
    return Labelled(first, last, labels=tuple((at.toordinal(), f"{at:{form}}") for at in ticks))


def _multiples(logs: list[float]) -> Axis:
    """A logarithmic axis."""
    span = Axis.around(logs)
    if span.high - span.low < 1:
        plain = Axis(10**span.low, 10**span.high).ticks()
        values = [float(text) for _, text in plain]
    else:
        powers = range(math.floor(span.low), math.ceil(span.high))
        steps = (1, 2, 5) if len(powers) <= 4 else (1,)
        values = [step * 10.0**power for power in powers for step in steps]
    return Labelled(span.low, span.high, labels=tuple((math.log10(v), f"{v:g}") for v in values))


def _box(left: float, right: float, low: float, high: float) -> list[Point]:
    return [(left, low), (left, high), (right, high), (right, low)]


def _by_fold(chart: Chart, folds: list[dict[str, Any]]) -> Chart:
    *edges, seal = (_day(fold["first"]) for fold in folds)
    low, high = chart.y.low, chart.y.high
    chart.draw("sealed", "Sealed", _box(seal, chart.x.high, low, high))
    chart.draw("edge", "A fold begins", *([(edge, low), (edge, high)] for edge in edges))
    return chart


def _ratios(folds: list[dict[str, Any]]) -> Chart:
    names = tuple((n, fold["name"].removeprefix("fold ")) for n, fold in enumerate(folds))
    heights = [0, *(fold[side] for fold in folds for side in ("sharpe", "equal_weight"))]
    chart = Chart(Labelled(-0.5, len(folds) - 0.5, labels=names), Axis.around(heights))
    chart.draw("sealed", "Sealed", _box(chart.x.high - 1, chart.x.high, chart.y.low, chart.y.high))
    for kind, label, side, width in (
        ("ratio", "The result", "sharpe", -BAR),
        ("rival", "Equal weight", "equal_weight", BAR),
    ):
        chart.draw(kind, label, *(_box(n, n + width, 0, f[side]) for n, f in enumerate(folds)))
    return chart
