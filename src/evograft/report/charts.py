"""Computes the report's SVG charts. Each has a bounded number of marks, however long the run.

Positions are percentages of a chart's width or height, so that it fits any screen.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from evograft.core.steps import EVALUATE, MEASURE
from evograft.core.text import format_count
from evograft.engine.final_eval import SEALED
from evograft.engine.result import Result, SavedRun
from evograft.report.history import (
    ProposalHistory,
    ProposalSummary,
    ScoredRollout,
    SpendCurve,
    StepSpan,
)

T = TypeVar("T")
Point = tuple[float, float]
MAX_TICKS, MAX_MARKS, MAX_POINTS, TIME_SLICES = 5, 600, 50, 120
MIN_PER_POINT = 10
_LAYERS = {MEASURE: "measuring", EVALUATE: "measuring", SEALED: "final"}

MIN_EQUITY = 1e-3  # the lowest equity that is drawn
BAR_WIDTH = 0.3  # of a fold's width
_CURVES = {"buy_and_hold": "Buy and hold", "equal_weight": "Equal weight", "strategy": "The result"}


@dataclass(frozen=True)
class Axis:
    """A linear axis. `form` formats a tick's label, and a `whole` axis has only integer ticks."""

    low: float
    high: float
    form: str = "{}"
    whole: bool = False

    @classmethod
    def around(cls, values: Iterable[float]) -> Axis:
        low, high = min(found := [*values]), max(found)
        margin = max((high - low) / 12, abs(high) * 1e-12) if high > low else abs(high) / 10 or 1
        return cls(low - margin, high + margin)

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low or 1), 2)

    def contains(self, value: float) -> bool:
        return self.low <= value <= self.high

    def ticks(self) -> list[tuple[float, str]]:
        least = max((self.high - self.low) / MAX_TICKS, self.whole, 1e-300)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * n for n in (1, 2, 5, 10) if power * n >= least * (1 - 1e-9))
        places = max(0, -math.floor(math.log10(step)))
        style = ".4g" if places > 8 or step > 1e6 else f",.{places}f"
        steps = range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)
        return [(self.at(n * step), self.form.format(f"{n * step:{style}}")) for n in steps]


@dataclass(frozen=True)
class LabelledAxis(Axis):
    """An axis with the given ticks, each a value with its text."""

    labels: tuple[tuple[float, str], ...] = ()

    def ticks(self) -> list[tuple[float, str]]:
        inside = [(self.at(value), text) for value, text in self.labels if self.contains(value)]
        return inside[:: math.ceil(len(inside) / (MAX_TICKS + 2)) or 1]


class ChartMarker(NamedTuple):
    kind: str
    x: float
    y: float
    title: str


@dataclass
class Chart:
    """The paths and markers of one chart. A `kind` is a CSS class, and a key of the legend."""

    x: Axis
    y: Axis
    paths: list[tuple[str, str]] = field(default_factory=list)
    marks: list[ChartMarker] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def draw(self, kind: str, label: str, *lines: Iterable[Point]) -> None:
        drawn = (
            " ".join(f"{self.x.at(x):g},{self._from_top(y):g}" for x, y in line) for line in lines
        )
        if path := "".join(f"M{line}" for line in drawn if line):
            self.paths.append((kind, path))
            self.legend[kind] = label

    def mark(self, kind: str, label: str, x: float, y: float, title: str) -> None:
        self.marks.append(ChartMarker(kind, self.x.at(x), self._from_top(y), title))
        self.legend[kind] = label

    def thin(self, items: Sequence[T], what: str) -> Sequence[T]:
        if (stride := math.ceil(len(items) / MAX_MARKS)) <= 1:
            return items
        self.remarks.append(f"One in {stride} of the {len(items):,} {what} is drawn.")
        return items[::stride]

    def _from_top(self, value: float) -> float:
        return round(100 - self.y.at(value), 2)


def plot_rewards(run: SavedRun, rollouts: list[ScoredRollout], spend: SpendCurve) -> Chart | None:
    """Plot the running mean reward of the search's rollouts, with the final scores."""
    trials = [each for each in rollouts if each.on is not None]  # not those of a promotion test
    trials = trials or [each for each in rollouts if not each.sealed]
    seen = sorted(((spend.at_step(t.step), t.reward) for t in trials), key=lambda point: point[0])
    if len(seen) < 2:
        return None
    chart = Chart(_spend_axis(spend), Axis(0, 1))
    count = max(2, min(MAX_POINTS, len(seen) // MIN_PER_POINT, math.isqrt(len(seen))))
    groups = [seen[n * len(seen) // count : (n + 1) * len(seen) // count] for n in range(count)]
    means = [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]
    label = f"The search's rollouts, about {len(seen) // count:,} to a point"
    chart.draw("search", label, means)
    moves = [entry for entry in run.history if entry.decision.kind in ("committed", "reverted")]
    for entry in chart.thin(moves, "decisions"):
        move = entry.decision
        kind, verb = ("best", "accepted") if move.kind == "committed" else ("undone", "reverted")
        chart.mark(kind, f"Edit {verb}", spend.at_call(entry.calls), 0, f"#{move.edit} {verb}")
    _draw_final_scores(chart, run, ".3f")
    return chart


def plot_scores(
    run: SavedRun, proposals: ProposalHistory, spend: SpendCurve, measured: bool
) -> Chart | None:
    """Plot each program's score in the search, and the final scores if `measured` alike."""
    scored = [(each, each.score) for each in proposals.all() if each.score is not None]
    leaders = [
        (spend.at_call(entry.calls), entry.decision.score)
        for entry in run.history
        if entry.decision.score is not None
        and (entry.decision.kind == "committed" or entry.decision.edit is None)
    ]
    if not scored:
        return None
    ranked = sorted(score for _, score in scored)
    tail = len(ranked) // 20  # a few outliers would flatten all the others
    usual = [ranked[tail], ranked[-1 - tail], *(score for _, score in leaders)]
    usual += _final_scores(run).values() if measured else ()
    chart = Chart(_spend_axis(spend), Axis.around(usual))
    inside = [(each, score) for each, score in scored if chart.y.contains(score)]
    if outside := len(scored) - len(inside):
        chart.remarks.append(f"Off the scale: {format_count(outside, 'program')}.")
    for each, score in chart.thin(inside, "programs"):
        title = f"#{each.number}: {score:.6g}"
        chart.mark("other", "A program", spend.at_call(each.calls), score, title)
    if leaders:
        leaders = [*chart.thin(leaders[:-1], "leaders"), leaders[-1]]
        ends = [*(x for x, _ in leaders[1:]), spend.total]
        stairs = [p for (x, y), end in zip(leaders, ends, strict=True) for p in ((x, y), (end, y))]
        chart.draw("search", "The search's best", stairs)
    if measured:
        _draw_final_scores(chart, run, ".6g")
    return chart


def _spend_axis(spend: SpendCurve) -> Axis:
    if spend.in_dollars:
        return Axis(0, spend.total, "${}")
    return Axis(0, spend.total or 1, whole=True)


def _final_scores(run: SavedRun) -> dict[str, float]:
    if (result := run.result) is None:
        return {}
    sides = {"start": result.baseline_reward, "result": result.final_reward}
    return {side: score for side, score in sides.items() if score is not None}


def _draw_final_scores(chart: Chart, run: SavedRun, form: str) -> None:
    for side, score in _final_scores(run).items():
        label = f"Measured {side}, {score:{form}}"
        chart.draw(side, label, [(0, score), (chart.x.high, score)])


def plot_ancestry(proposals: ProposalHistory, lineage: list[ProposalSummary]) -> Chart | None:
    """Plot every program by its number and generation, joined to its parent."""
    depths, children = {0: 0}, [each for each in proposals.all() if each.number]
    if not children:
        return None
    for child in children:
        depths[child.number] = depths.get(child.parent or 0, 0) + 1
    chart = Chart(Axis(0, max(depths), whole=True), Axis(0, max(depths.values()), whole=True))
    chosen = {each.number for each in lineage}
    others = chart.thin([each for each in children if each.number not in chosen], "others")
    groups = [
        ("other", "twig", "Another program", others),
        ("best", "search", "The line of the best", chart.thin(lineage, "ancestors")),
    ]
    for kind, edge, label, group in groups:
        ends = ((each.parent or 0, each.number) for each in group)
        chart.draw(edge, "", *([(n, depths.get(n, 0)) for n in pair] for pair in ends))
        for each in group:
            title = f"#{each.number}: {each.outcome.replace('_', ' ')}"
            chart.mark(kind, label, each.number, depths[each.number], title)
    chart.mark("best", "The line of the best", 0, 0, "The start")
    return chart


def plot_slots(spans: list[StepSpan], capacity: int, is_program: bool) -> Chart | None:
    """Plot the mean number of busy slots over the run's time, stacked by the kind of work."""
    if not (seconds := max((span.ended for span in spans), default=0)):
        return None
    width = seconds / TIME_SLICES
    labels = {
        "measuring": "Evaluating" if is_program else "Measuring edits",
        "writing": "Writing proposals",
        "final": "The final measurement",
    }
    busy = {layer: [0.0] * TIME_SLICES for layer in labels}
    for operator, started, ended in spans:
        layer, first, last = busy[_LAYERS.get(operator, "writing")], started / width, ended / width
        for n in range(int(first), min(TIME_SLICES, math.ceil(last))):
            layer[n] += min(last, n + 1) - max(first, n)
    totals = [sum(column) for column in zip(*busy.values(), strict=True)]
    unit, form = (60, "{} min") if seconds > 300 else (1, "{} s")
    chart = Chart(Axis(0, seconds / unit, form), Axis(0, max(capacity, *totals), whole=True))
    chart.remarks.append(
        f"On average, {fmean(totals):.1f} of {format_count(capacity, 'slot')} in use."
    )
    floor = [0.0] * TIME_SLICES
    for name, heights in busy.items():
        top = [below + height for below, height in zip(floor, heights, strict=True)]
        if any(heights):
            outline = [
                *_step_outline(top, width / unit),
                *reversed(_step_outline(floor, width / unit)),
            ]
            chart.draw(name, labels[name], outline)
        floor = top
    return chart


def _step_outline(heights: list[float], width: float) -> list[Point]:
    return [((n + side) * width, height) for n, height in enumerate(heights) for side in (0, 1)]


@dataclass(frozen=True)
class BacktestCharts:
    """The charts of a trading strategy. The last of the `folds` is the sealed period."""

    equity: Chart
    drawdown: Chart
    ratios: Chart
    folds: list[dict[str, Any]]
    nudged: dict[str, float | None]


def plot_backtest(result: Result | None) -> BacktestCharts | None:
    """Plot the backtest that a quant evaluator attached to its sealed evaluation, if it did."""
    # Only built-in evaluators have a sealed part, so a user's text of this name is never read.
    if not (result and result.sealed_part and result.final and "backtest" in result.final.texts):
        return None
    data = json.loads(result.final.texts["backtest"])
    days, folds = [*map(_parse_day, data["dates"])], data["folds"]
    time = _date_axis(days[0], days[-1])

    logs = {name: [math.log10(max(value, MIN_EQUITY)) for value in data[name]] for name in _CURVES}
    equity = _mark_folds(
        Chart(time, _log_axis([0, *(y for ys in logs.values() for y in ys)])), folds
    )
    for name, label in _CURVES.items():
        equity.draw(name, label, zip(days, logs[name], strict=True))

    falls = [-100 * value for value in data["drawdown"]]
    drawdown = _mark_folds(Chart(time, Axis(min(-1, *falls), 0, "{}%")), folds)
    drawdown.legend.clear()
    outline = [(days[0], 0), *zip(days, falls, strict=True), (days[-1], 0)]
    drawdown.draw("fall", "The result, below its peak", outline)
    return BacktestCharts(equity, drawdown, _plot_sharpe_ratios(folds), folds, data["nudged"])


def _parse_day(text: str) -> int:
    return date.fromisoformat(text).toordinal()


def _date_axis(first: int, last: int) -> Axis:
    opens, closes = date.fromordinal(first).year, date.fromordinal(last).year
    months, form = ([1], "%Y") if closes - opens > 2 else (range(1, 13), "%Y-%m")
    ticks = (date(year, month, 1) for year in range(opens, closes + 1) for month in months)
    return LabelledAxis(first, last, labels=tuple((at.toordinal(), f"{at:{form}}") for at in ticks))


def _log_axis(logs: list[float]) -> Axis:
    span = Axis.around(logs)
    if span.high - span.low < 1:
        plain = Axis(10**span.low, 10**span.high).ticks()
        values = [float(text) for _, text in plain]
    else:
        powers = range(math.floor(span.low), math.ceil(span.high))
        steps = (1, 2, 5) if len(powers) <= 4 else (1,)
        values = [step * 10.0**power for power in powers for step in steps]
    return LabelledAxis(
        span.low, span.high, labels=tuple((math.log10(v), f"{v:g}") for v in values)
    )


def _rectangle(left: float, right: float, low: float, high: float) -> list[Point]:
    return [(left, low), (left, high), (right, high), (right, low)]


def _mark_folds(chart: Chart, folds: list[dict[str, Any]]) -> Chart:
    *edges, seal = (_parse_day(fold["first"]) for fold in folds)
    low, high = chart.y.low, chart.y.high
    chart.draw("sealed", "Sealed", _rectangle(seal, chart.x.high, low, high))
    chart.draw("edge", "A fold begins", *([(edge, low), (edge, high)] for edge in edges))
    return chart


def _plot_sharpe_ratios(folds: list[dict[str, Any]]) -> Chart:
    names = tuple((n, fold["name"].removeprefix("fold ")) for n, fold in enumerate(folds))
    heights = [0, *(fold[side] for fold in folds for side in ("sharpe", "equal_weight"))]
    chart = Chart(LabelledAxis(-0.5, len(folds) - 0.5, labels=names), Axis.around(heights))
    chart.draw(
        "sealed", "Sealed", _rectangle(chart.x.high - 1, chart.x.high, chart.y.low, chart.y.high)
    )
    for kind, label, side, width in (
        ("ratio", "The result", "sharpe", -BAR_WIDTH),
        ("rival", "Equal weight", "equal_weight", BAR_WIDTH),
    ):
        chart.draw(
            kind, label, *(_rectangle(n, n + width, 0, f[side]) for n, f in enumerate(folds))
        )
    return chart
