"""The parts of a `Result` that only an eval has, and their summary."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from evograft.core.stats import Verdict
from evograft.core.text import format_count, one_line
from evograft.engine.balance import LabelScore
from evograft.engine.slices import SliceScore, slice_rows

EVAL = "eval"  # in place of the method, in the identity of an eval
SHOWN_CHANGES = 3  # of each kind
_VERDICTS = {
    "improved": "improved: {1} is better than {0}",
    "worse": "worse: {1} is worse than {0}",
    "unclear": "unclear: {1} was not shown to differ from {0}",
}


@dataclass(frozen=True)
class EvalScore:
    """How one start did with one model.

    Attributes:
        name: What tells it from the eval's other scores.
        score, interval: The mean reward on the `rows` that got an answer, and its 95% interval.
        unanswered: The other rows.
        tokens, cost: What the answers used, without the judge. None means unknown.
        baseline: The index of the score that it is compared with, on the rows that both answered.
            That gives `gain`, `gain_interval`, `verdict`, and the counts `fixed` and `broken`.
        passed: Whether it reaches `fail_under`, with 0 for each unanswered row. None if that does
            not apply to it.
    """

    name: str
    start: str
    model: str | None
    rows: int
    unanswered: int
    tokens: int | None
    cost: float | None
    score: float | None = None
    interval: tuple[float, float] | None = None
    baseline: int | None = None
    gain: float | None = None
    gain_interval: tuple[float, float] | None = None
    verdict: Verdict | None = None
    fixed: int = 0
    broken: int = 0
    slices: tuple[SliceScore, ...] = ()
    label_scores: tuple[LabelScore, ...] = ()
    passed: bool | None = None


@dataclass(frozen=True)
class ChangedRow:
    """A row whose reward differs between `scores[variant]` and its baseline. Rows count from 1."""

    row: int
    change: Literal["fixed", "broken"]
    variant: int
    prompt: str
    gold: str
    baseline_output: str
    final_output: str
    baseline_reward: float
    final_reward: float


def tabulate_scores(scores: Sequence[EvalScore]) -> list[tuple[str, ...]]:
    """Return the table of score against cost, with its header. A column of blanks is left out."""
    lines = [("Start", "Model", "Rows", "Score", "95% interval", "Tokens/row", "USD/1,000 rows")]
    for each in scores:
        rows = each.rows or 1
        lines.append(
            (
                one_line(each.start, 40),
                one_line(each.model or "", 60),
                f"{each.rows:,}",
                "none" if each.score is None else f"{each.score:.3f}",
                "{:.3f} to {:.3f}".format(*each.interval) if each.interval else "",
                "" if each.tokens is None else f"{each.tokens / rows:,.0f}",
                "unknown" if each.cost is None else f"{1000 * each.cost / rows:,.4f}",
            )
        )
    return [*zip(*(column for column in zip(*lines, strict=True) if any(column[1:])), strict=True)]


def score_rows(scores: Sequence[EvalScore]) -> Iterator[tuple[str, str]]:
    """Yield the table of scores, as rows of a summary."""
    lines = tabulate_scores(scores)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        yield "" if number else "Scores", "  ".join(map(str.ljust, line, widths)).rstrip()


def comparison_rows(scores: Sequence[EvalScore]) -> Iterator[tuple[str, str]]:
    """Yield each comparison's verdict, gain, labels and slices. A lone score has the last two."""
    for each in scores:
        if each.baseline is not None and each.gain_interval:
            yield (
                "Verdict",
                _VERDICTS[str(each.verdict)].format(scores[each.baseline].name, each.name),
            )
            span = "95% interval {:+.3f} to {:+.3f}".format(*each.gain_interval)
            changes = f"{format_count(each.fixed, 'row')} fixed and {each.broken:,} broken"
            yield "Gain", f"{each.gain:+.3f} ({span}), with {changes}"
        elif len(scores) > 1:
            continue
        for label in each.label_scores:
            before = f"{label.baseline:.3f} -> " if label.baseline is not None else ""
            shown = f"{before}{label.final:.3f}" if label.tasks else "no score"
            rows = format_count(label.tasks, "row")
            yield "Label", f"{one_line(label.label, 40)!r}: {shown} on {rows}"
        yield from slice_rows(each.slices, "row")


def change_rows(changed: Sequence[ChangedRow]) -> Iterator[tuple[str, str]]:
    """Yield the first few broken and fixed rows of the first comparison."""
    for change in ("broken", "fixed"):
        rows = [e for e in changed if (e.change, e.variant) == (change, changed[0].variant)]
        for each in rows[:SHOWN_CHANGES]:
            before, after = (one_line(e, 40) for e in (each.baseline_output, each.final_output))
            gold = f" (gold {one_line(each.gold, 30)!r})" * bool(each.gold)
            moved = f"{before!r} -> {after!r}"
            if before == after:  # an agent's work is in its calls, and not in its answer
                moved = f"reward {each.baseline_reward:.2g} -> {each.final_reward:.2g}"
            shown = f"row {each.row}, {one_line(each.prompt, 50)!r}: {moved}{gold}"
            yield change.capitalize(), shown
        if rows[SHOWN_CHANGES:]:
            more = len(rows) - SHOWN_CHANGES
            yield change.capitalize(), f"and {more:,} more, in the report and in --json"


def check_rows(scores: Sequence[EvalScore], fail_under: float | None) -> Iterator[tuple[str, str]]:
    """Yield what `fail_under` made of each score that it applies to."""
    for each in scores:
        if each.passed is not None:
            outcome = "passed: {} reaches {:g}" if each.passed else "FAILED: {} is under {:g}"
            counted = f", with 0 for {format_count(each.unanswered, 'row')} that got no answer"
            yield "Check", outcome.format(each.name, fail_under) + counted * bool(each.unanswered)
