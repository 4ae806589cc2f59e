"""The geometry of the charts. Each has a bounded number of marks, however long the run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple, TypeVar

from evograft.core.steps import EVALUATE, MEASURE
from evograft.core.text import counted
from evograft.engine.finale import SEALED
from evograft.engine.stored import Stored
from evograft.report.axes import Axis
from evograft.report.proposals import Proposal, Proposals
from evograft.report.trace import Attempt, Span, Spending

T = TypeVar("T")
Point = tuple[float, float]
MOST_MARKS, MOST_POINTS, TIME_SLICES = 600, 50, 120
FEWEST_TO_AVERAGE = 10
_LAYERS = {MEASURE: "measuring", EVALUATE: "measuring", SEALED: "final"}


class Mark(NamedTuple):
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
    marks: list[Mark] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def draw(self, kind: str, label: str, *lines: Iterable[Point]) -> None:
        drawn = (" ".join(f"{self.x.at(x):g},{self._down(y):g}" for x, y in line) for line in lines)
        if path := "".join(f"M{line}" for line in drawn if line):
            self.paths.append((kind, path))
            self.legend[kind] = label

    def mark(self, kind: str, label: str, x: float, y: float, title: str) -> None:
        self.marks.append(Mark(kind, self.x.at(x), self._down(y), title))
        self.legend[kind] = label

    def thinned(self, items: Sequence[T], what: str) -> Sequence[T]:
        if (stride := math.ceil(len(items) / MOST_MARKS)) <= 1:
            return items
        self.remarks.append(f"One in {stride} of the {len(items):,} {what} is drawn.")
        return items[::stride]

    def _down(self, value: float) -> float:
        return round(100 - self.y.at(value), 2)


def rewards(run: Stored, attempts: list[Attempt], spend: Spending) -> Chart | None:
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


def scores(run: Stored, proposals: Proposals, spend: Spending, measured: bool) -> Chart | None:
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
        chart.remarks.append(f"Off the scale: {counted(outside, 'program')}.")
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


def _spent(spend: Spending) -> Axis:
    if spend.in_dollars:
        return Axis(0, spend.total, "${}")
    return Axis(0, spend.total or 1, whole=True)


def _measured(run: Stored) -> dict[str, float]:
    if (result := run.result) is None:
        return {}
    sides = {"start": result.baseline_reward, "result": result.final_reward}
    return {side: score for side, score in sides.items() if score is not None}


def _add_measured(chart: Chart, run: Stored, form: str) -> None:
    for side, score in _measured(run).items():
        label = f"Measured {side}, {score:{form}}"
        chart.draw(side, label, [(0, score), (chart.x.high, score)])


def tree(proposals: Proposals, lineage: list[Proposal]) -> Chart | None:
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


def slots(spans: list[Span], capacity: int, is_program: bool) -> Chart | None:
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
    chart.remarks.append(f"On average, {fmean(totals):.1f} of {counted(capacity, 'slot')} in use.")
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
