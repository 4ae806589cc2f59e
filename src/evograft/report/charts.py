"""Values as percentages of a chart's width or height, so that it fits any screen."""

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

MOST_TICKS = 5

T = TypeVar("T")
Point = tuple[float, float]
MOST_MARKS, MOST_POINTS, TIME_SLICES = 600, 50, 120
FEWEST_TO_AVERAGE = 10
_LAYERS = {MEASURE: "measuring", EVALUATE: "measuring", SEALED: "final"}

RUIN = 1e-3  # the lowest equity that is drawn
BAR = 0.3  # of a fold's width
_CURVES = {"buy_and_hold": "Buy and hold", "equal_weight": "Equal weight", "strategy": "The result"}


@dataclass(frozen=True)
class Axis:
    """`form` places a tick's number in its label. A `whole` axis has no tick between integers."""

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

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    def ticks(self) -> list[tuple[float, str]]:
        least = max((self.high - self.low) / MOST_TICKS, self.whole, 1e-300)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * n for n in (1, 2, 5, 10) if power * n >= least * (1 - 1e-9))
        places = max(0, -math.floor(math.log10(step)))
        style = ".4g" if places > 8 or step > 1e6 else f",.{places}f"
        steps = range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)
        return [(self.at(n * step), self.form.format(f"{n * step:{style}}")) for n in steps]


@dataclass(frozen=True)
class LabelledAxis(Axis):
    """With ticks of its own choosing, by their values."""

    labels: tuple[tuple[float, str], ...] = ()

    def ticks(self) -> list[tuple[float, str]]:
        inside = [(self.at(value), text) for value, text in self.labels if self.holds(value)]
        return inside[:: math.ceil(len(inside) / (MOST_TICKS + 2)) or 1]


class ChartMarker(NamedTuple):
    kind: str
    x: float
    y: float
    title: str


@dataclass
class Chart:
    """The kinds of paths and marks are classes of the style sheet, and keys of the legend."""

    x: Axis
    y: Axis
    paths: list[tuple[str, str]] = field(default_factory=list)
    marks: list[ChartMarker] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def draw(self, kind: str, label: str, *lines: Iterable[Point]) -> None:
        drawn = (" ".join(f"{self.x.at(x):g},{self._down(y):g}" for x, y in line) for line in lines)
        if path := "".join(f"M{line}" for line in drawn if line):
            self.paths.append((kind, path))
            self.legend[kind] = label

    def mark(self, kind: str, label: str, x: float, y: float, title: str) -> None:
        self.marks.append(ChartMarker(kind, self.x.at(x), self._down(y), title))
        self.legend[kind] = label

    def thinned(self, items: Sequence[T], what: str) -> Sequence[T]:
        if (stride := math.ceil(len(items) / MOST_MARKS)) <= 1:
            return items
        self.remarks.append(f"One in {stride} of the {len(items):,} {what} is drawn.")
        return items[::stride]

    def _down(self, value: float) -> float:
        return round(100 - self.y.at(value), 2)


def plot_rewards(run: SavedRun, attempts: list[ScoredRollout], spend: SpendCurve) -> Chart | None:
    """The running mean of the search's own rollouts, beside what was measured."""
    trials = [each for each in attempts if each.on is not None]  # not those of a duel with `stable`
    trials = trials or [each for each in attempts if not each.sealed]
    seen = sorted(((spend.at_step(t.step), t.reward) for t in trials), key=lambda point: point[0])
    if len(seen) < 2:
        return None
    chart = Chart(_spent(spend), Axis(0, 1))
    count = max(2, min(MOST_POINTS, len(seen) // FEWEST_TO_AVERAGE, math.isqrt(len(seen))))
    groups = [seen[n * len(seen) // count : (n + 1) * len(seen) // count] for n in range(count)]
    means = [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]
    label = f"The search's rollouts, about {len(seen) // count:,} to a point"
    chart.draw("search", label, means)
    moves = [entry for entry in run.history if entry.decision.kind in ("committed", "reverted")]
    for entry in chart.thinned(moves, "decisions"):
        move = entry.decision
        kind, verb = ("best", "accepted") if move.kind == "committed" else ("undone", "reverted")
        chart.mark(kind, f"Edit {verb}", spend.at_call(entry.calls), 0, f"#{move.edit} {verb}")
    _add_measured(chart, run, ".3f")
    return chart


def plot_scores(
    run: SavedRun, proposals: ProposalHistory, spend: SpendCurve, measured: bool
) -> Chart | None:
    """Each program's score as the search saw it, beside the final ones if those were `measured`."""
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
    tail = len(ranked) // 20  # a few wild programs would flatten all the others
    usual = [ranked[tail], ranked[-1 - tail], *(score for _, score in leaders)]
    usual += _measured(run).values() if measured else ()
    chart = Chart(_spent(spend), Axis.around(usual))
    inside = [(each, score) for each, score in scored if chart.y.holds(score)]
    if outside := len(scored) - len(inside):
        chart.remarks.append(f"Off the scale: {format_count(outside, 'program')}.")
    for each, score in chart.thinned(inside, "programs"):
        title = f"#{each.number}: {score:.6g}"
        chart.mark("other", "A program", spend.at_call(each.calls), score, title)
    if leaders:
        leaders = [*chart.thinned(leaders[:-1], "leaders"), leaders[-1]]
        ends = [*(x for x, _ in leaders[1:]), spend.total]
        stairs = [p for (x, y), end in zip(leaders, ends, strict=True) for p in ((x, y), (end, y))]
        chart.draw("search", "The search's best", stairs)
    if measured:
        _add_measured(chart, run, ".6g")
    return chart


def _spent(spend: SpendCurve) -> Axis:
    if spend.in_dollars:
        return Axis(0, spend.total, "${}")
    return Axis(0, spend.total or 1, whole=True)


def _measured(run: SavedRun) -> dict[str, float]:
    if (result := run.result) is None:
        return {}
    sides = {"start": result.baseline_reward, "result": result.final_reward}
    return {side: score for side, score in sides.items() if score is not None}


def _add_measured(chart: Chart, run: SavedRun, form: str) -> None:
    for side, score in _measured(run).items():
        label = f"Measured {side}, {score:{form}}"
        chart.draw(side, label, [(0, score), (chart.x.high, score)])


def plot_ancestry(proposals: ProposalHistory, lineage: list[ProposalSummary]) -> Chart | None:
    """Every program by its number and generation, joined to its parent."""
    depths, children = {0: 0}, [each for each in proposals.all() if each.number]
    if not children:
        return None
    for child in children:
        depths[child.number] = depths.get(child.parent or 0, 0) + 1
    chart = Chart(Axis(0, max(depths), whole=True), Axis(0, max(depths.values()), whole=True))
    chosen = {each.number for each in lineage}
    others = chart.thinned([each for each in children if each.number not in chosen], "others")
    groups = [
        ("other", "twig", "Another program", others),
        ("best", "search", "The line of the best", chart.thinned(lineage, "ancestors")),
    ]
    for kind, edge, label, group in groups:
        ends = ((each.parent or 0, each.number) for each in group)
        chart.draw(edge, "", *([(n, depths.get(n, 0)) for n in pair] for pair in ends))
        for each in group:
            title = f"#{each.number}: {each.fate.replace('_', ' ')}"
            chart.mark(kind, label, each.number, depths[each.number], title)
    chart.mark("best", "The line of the best", 0, 0, "The start")
    return chart


def plot_slots(spans: list[StepSpan], capacity: int, is_program: bool) -> Chart | None:
    """The mean number of busy slots in each slice of the run's time, stacked by their work."""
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
            outline = [*_steps(top, width / unit), *reversed(_steps(floor, width / unit))]
            chart.draw(name, labels[name], outline)
        floor = top
    return chart


def _steps(heights: list[float], width: float) -> list[Point]:
    return [((n + side) * width, height) for n, height in enumerate(heights) for side in (0, 1)]


@dataclass(frozen=True)
class BacktestCharts:
    """The last of the `folds` is the sealed period."""

    equity: Chart
    drawdown: Chart
    ratios: Chart
    folds: list[dict[str, Any]]
    nudged: dict[str, float | None]


def plot_backtest(result: Result | None) -> BacktestCharts | None:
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
    return BacktestCharts(equity, drawdown, _ratios(folds), folds, sketch["nudged"])


def _day(text: str) -> int:
    return date.fromisoformat(text).toordinal()


def _calendar(first: int, last: int) -> Axis:
    opens, closes = date.fromordinal(first).year, date.fromordinal(last).year
    months, form = ([1], "%Y") if closes - opens > 2 else (range(1, 13), "%Y-%m")
    ticks = (date(year, month, 1) for year in range(opens, closes + 1) for month in months)
    return LabelledAxis(first, last, labels=tuple((at.toordinal(), f"{at:{form}}") for at in ticks))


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
    return LabelledAxis(
        span.low, span.high, labels=tuple((math.log10(v), f"{v:g}") for v in values)
    )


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
    chart = Chart(LabelledAxis(-0.5, len(folds) - 0.5, labels=names), Axis.around(heights))
    chart.draw("sealed", "Sealed", _box(chart.x.high - 1, chart.x.high, chart.y.low, chart.y.high))
    for kind, label, side, width in (
        ("ratio", "The result", "sharpe", -BAR),
        ("rival", "Equal weight", "equal_weight", BAR),
    ):
        chart.draw(kind, label, *(_box(n, n + width, 0, f[side]) for n, f in enumerate(folds)))
    return chart
