"""The parts of a `Result` that only some runs have, each with its rows in the summary.

They are an eval's scores, slices, must-pass cases, a saving, and a correction by labels.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from evograft.core.calibration import (
    JudgeAudit,
)
from evograft.core.stats import Verdict
from evograft.core.text import format_count, one_line
from evograft.engine.balance import (
    LabelScore,
    SliceScore,
)

EVAL = "eval"  # in place of the method, in the identity of an eval
SHOWN_CHANGES = 3  # of each kind
_VERDICTS = {
    "improved": "improved: {1} is better than {0}",
    "worse": "worse: {1} is worse than {0}",
    "unclear": "unclear: {1} was not shown to differ from {0}",
}

SHOWN_SLICES = 20

MUST_PASS_CASES = "must-pass cases"  # a key of the run's identity
UNCHECKED = (
    "The budget ended before the search's best version was checked on the must-pass cases, so that "
    "is not the result. Raise the budget and resume"
)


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
            names = scores[each.baseline].name, each.name
            yield "Verdict", _VERDICTS[str(each.verdict)].format(*names)
            span = "95% interval {:+.3f} to {:+.3f}".format(*each.gain_interval)
            changes = f"{format_count(each.fixed, 'row')} fixed and {each.broken:,} broken"
            yield "Gain", f"{each.gain:+.3f} ({span}), with {changes}"
        elif len(scores) > 1:
            continue
        yield from label_rows(each.label_scores, "row")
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


def label_rows(labels: Sequence[LabelScore], unit: str = "task") -> Iterator[tuple[str, str]]:
    for each in labels:
        before = "" if each.baseline is None else f"{each.baseline:.3f} -> "
        scores = f"{before}{each.final:.3f}" if each.tasks else "no score"
        yield "Label", f"{one_line(each.label, 40)!r}: {scores} on {format_count(each.tasks, unit)}"


def slice_rows(slices: Sequence[SliceScore], unit: str = "task") -> Iterator[tuple[str, str]]:
    """Yield a summary's rows. Of many slices, it shows those that fell or score lowest."""
    ranked = sorted(slices, key=lambda each: (each.final - (each.baseline or 0), each.final))
    for each in slices if len(slices) <= SHOWN_SLICES else ranked[:SHOWN_SLICES]:
        scores, span = f"{each.final:.3f}", "{:.3f} to {:.3f}".format(*each.interval)
        if each.gain_interval:
            scores = f"{each.baseline:.3f} -> {scores}"
            span = "gain {:+.3f} to {:+.3f}".format(*each.gain_interval)
        count = format_count(each.tasks, unit)
        yield "Slice", f"{one_line(each.name, 60)}: {scores} on {count} ({span})"
    if len(slices) > SHOWN_SLICES:
        yield "Slice", f"and {len(slices) - SHOWN_SLICES:,} more that did no worse, in --json"


@dataclass(frozen=True)
class MustPassReport:
    """How the result did on the `cases` that must pass. They are numbered from 1, as in their file.

    The result breaks none. `failing` are those without full reward with it, which the start failed
    too, and `fixed` those that only the start failed. `noisy` ones scored differently from one run
    of a version to the next. `withheld` counts the edits or versions that were left out for
    breaking one. With `unchecked`, the budget ended before the search's best version was checked,
    so that is not the result.
    """

    cases: int
    failing: tuple[int, ...] = ()
    fixed: tuple[int, ...] = ()
    noisy: tuple[int, ...] = ()
    withheld: int = 0
    unchecked: bool = False

    def describe(self) -> Iterator[str]:
        """Yield sentences with no full stop. The first is the outcome."""
        yield f"none of {format_count(self.cases, 'case')} is broken"
        if self.failing:
            yield f"Failing, as with the start: {_name_cases(self.failing)}"
        if self.fixed:
            yield f"Fixed: {_name_cases(self.fixed)}"
        if self.withheld:
            yield f"Left out for breaking one: {format_count(self.withheld, 'change')}"
        if self.noisy:
            yield f"Varying between runs, so judged by the majority: {_name_cases(self.noisy)}"


def _name_cases(numbers: Sequence[int]) -> str:
    return one_line(f"case{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}", 200)


@dataclass(frozen=True)
class Saving:
    """The size or the cost of the start and the result, in a run with `minimize`.

    Dollars and tokens are means for one sealed task, and `interval` is the 95% interval of
    `baseline - final`. A length is exact, and has none. A loss under `margin` counts as no worse.
    """

    unit: Literal["characters", "tokens", "dollars"]
    baseline: float
    final: float
    margin: float
    interval: tuple[float, float] | None = None

    @property
    def is_shown(self) -> bool:
        """Whether the result saves anything, beyond chance."""
        return self.interval[0] > 0 if self.interval else self.final < self.baseline

    def decide(self, verdict: Verdict, lowest_gain: float) -> Verdict:
        """Test non-inferiority, given the usual verdict and the low end of its interval."""
        if verdict in ("unchanged", "improved") or lowest_gain <= -self.margin:
            return verdict
        return "no_worse" if self.is_shown else "unclear"

    def explain_doubt(self, lowest_gain: float) -> str:
        if lowest_gain > -self.margin:
            return "It is no worse, but the saving may be chance"
        loss = f"{-lowest_gain:.3f}"
        return f"The sealed tasks do not rule out a loss of {loss}, which is over the margin"

    def describe(self) -> str:
        old, new = self.baseline, self.final
        if self.unit == "dollars":
            amounts = f"${1000 * old:,.4f} -> ${1000 * new:,.4f} per 1,000 tasks"
        else:
            amounts = f"{old:,.0f} -> {new:,.0f} {self.unit}"
            amounts += " per task" * (self.unit == "tokens")
        if not self.baseline:
            return amounts
        saved = f"{1 - self.final / self.baseline:.0%}, {amounts}"
        if self.interval:
            low, high = (each / self.baseline for each in self.interval)
            saved += f" (95% interval {low:.0%} to {high:.0%})"
        return saved


@dataclass(frozen=True)
class Correction:
    """Says that `labels` corrected a result's scores and verdict, and keeps the judge's own.

    With the method "sample", they are of a random sample of this result's sealed answers and the
    start's, of whose tasks `skipped` were left blank. With "calibration", they are of others.
    """

    method: Literal["sample", "calibration"]
    labels: int
    baseline_reward: float
    final_reward: float
    gain_interval: tuple[float, float]
    verdict: Verdict
    skipped: int = 0


def describe_correction(correction: Correction, run_dir: Path) -> Iterator[str]:
    """Yield sentences, with no full stop, that must accompany a corrected verdict."""
    labels, (low, high) = format_count(correction.labels, "label"), correction.gain_interval
    judged = f"{correction.baseline_reward:.3f} -> {correction.final_reward:.3f}"
    yield (
        f"The score and the gain are corrected by {labels}. The judge alone gave {judged} "
        f"(gain {low:+.3f} to {high:+.3f}, {correction.verdict})"
    )
    if correction.method == "calibration":
        yield (
            "The labels are of other answers, so they correct only the judge's scale and its bias "
            f"for length. For an exact figure: evograft audit {shlex.quote(str(run_dir))}"
        )
    if correction.skipped:
        tasks = format_count(correction.skipped, "task")
        yield f"An answer was left blank on {tasks}. If that was not by chance, label those too"


def audit_rows(audit: JudgeAudit | None, disagreements: int = 0) -> Iterator[tuple[str, str]]:
    if audit is None:
        return
    low, high = audit.agreement_interval
    kappa = "no kappa, since nothing varies" if audit.kappa is None else f"kappa {audit.kappa:.2f}"
    agreed = f"agrees with {audit.agreement:.0%} of {format_count(audit.answers, 'label')}"
    yield "Judge", f"{agreed} (95% interval {low:.0%} to {high:.0%}), {kappa}"
    yield "Means", f"{audit.mean_score:.3f} by the judge, {audit.mean_label:.3f} by the labels"
    low, high = audit.length_bias_interval
    bias = "favours long answers" if low > 0 else "favours short answers" if high < 0 else "unclear"
    added = f"twice the length adds {audit.length_bias:+.3f} at the same label"
    yield "Length", f"{bias}: {added} (95% interval {low:+.3f} to {high:+.3f})"
    for each in audit.disagreements[:disagreements]:
        given = f"label {each.label:.2g}, judge {each.score:.2g}"
        texts = f"{one_line(each.prompt, 50)!r} -> {one_line(each.answer, 60)!r}"
        yield f"Row {each.row}", f"{given}: {texts}. {one_line(each.feedback, 120)}".strip()
