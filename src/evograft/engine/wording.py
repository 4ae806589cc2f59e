"""A run's figures in words, for the terminal, the report and a notebook alike."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from evograft.core.artifact import RECIPE, WEIGHTS
from evograft.core.secrets import redact
from evograft.core.text import counted, one_line
from evograft.ledger.calls import Usage

if TYPE_CHECKING:
    from evograft.engine.result import Result

SHOWN_FRONT, SHOWN_LABELS = 10, 3
_VERDICTS = {
    "improved": "improved",
    "unclear": "unclear: the interval includes no gain",
    "worse": "worse than the start",
    "unchanged": "unchanged: no edit proved itself, so the start is the result",
}
_STOPS = {
    "solved": "every task that was tried has full reward, so there is no failure to learn from",
    "exhausted": "the failures that remain got no edit that helps",
    "stalled": "the proposals were unusable or repeated themselves",
    "patience": "nothing improved for as long as `patience` allows",
    "target_reward": "the target was reached",
    "finished": "the method has run its course",
    "rounds": "the rounds are done",
    "iterations": "the iterations are done",
    "target_score": "the target was reached",
}
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Text from a model or a file must not drive a terminal, or reorder what is around it."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], redact(text).replace("\r\n", "\n"))


def spend(usage: Usage) -> str:
    tokens = "tokens unknown" if usage.tokens is None else counted(usage.tokens, "token")
    cost = "cost unknown" if usage.cost is None else dollars(usage.cost)
    evaluations = f"{counted(usage.evaluations, 'evaluation')}, " if usage.evaluations else ""
    time = duration(usage.seconds)
    return f"{counted(usage.calls, 'call')}, {tokens}, {cost}, {evaluations}{time}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.1f} s"


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 0.1 or not cost else f"${cost:.4f}"


def fates(outcomes: dict[str, int]) -> str:
    return ", ".join(f"{n} {name.replace('_', ' ')}" for name, n in outcomes.items()) or "none"


def why_stopped(reason: str) -> str:
    return _STOPS.get(reason, f"{reason} is spent")


def told_apart(before: float | None, after: float) -> tuple[str, str]:
    """Two scores, with as many digits as it takes to show that they differ."""
    if before is None:
        return "none", f"{after:.6g}"
    digits = next((n for n in range(6, 18) if f"{before:.{n}g}" != f"{after:.{n}g}"), 6)
    return f"{before:.{digits}g}", f"{after:.{digits}g}"


def summary(result: Result) -> list[tuple[str, str]]:
    measured = (result.gain_interval and not result.no_verdict) or result.verdict != "unclear"
    rows = [("Verdict", _VERDICTS[result.verdict] if measured else "unclear")]
    if agreement := result.measure == "agreement":
        rows = [("Verdict", f"{rows[0][1]}, in agreement. Accuracy is unknown")]
    rows = [("Verdict", ". ".join([rows[0][1], *qualifiers(result)]))]
    before, after, interval = result.baseline_reward, result.final_reward, result.gain_interval
    if result.sandbox:
        rows += _program_rows(result)
    elif before is not None and after is not None and interval is not None:
        sealed = counted(result.sealed_tasks, "sealed task")
        sealed += ", with equal weight for each label" * bool(result.label_scores)
        rows.append(
            ("Agreement" if agreement else "Score", f"{before:.3f} -> {after:.3f} on {sealed}")
        )
        if result.verdict != "unchanged":
            span = f"95% interval {interval[0]:+.3f} to {interval[1]:+.3f}"
            rows.append(("Gain", f"{after - before:+.3f} ({span})"))
        rows += label_score_rows(result)
    rows += [] if result.sandbox else [*size_rows(result), *_label_rows(result)]
    rows += [("Adapter", str(result.adapter))] if result.adapter else []
    rows += [("File", str(result.run_dir / name)) for name in result.files]
    stop = why_stopped(result.stop_reason)
    rows += [("Spend", spend(result.usage)), ("Proposals", fates(result.outcomes()))]
    return [*rows, ("Stopped", stop), *(("Note", note) for note in result.notes)]


def qualifiers(result: Result) -> Iterator[str]:
    """Sentences, with no full stop, that belong with the verdict wherever it is shown."""
    if result.no_verdict:
        yield f"There is no verdict: {result.no_verdict}"
    if result.earlier_runs and (result.gain_interval or result.sealed_part):
        runs = counted(result.earlier_runs, "earlier run")
        yield f"The seal is reused: {runs} had a score on it, and the best of several is optimistic"


def label_score_rows(result: Result) -> Iterator[tuple[str, str]]:
    for each in result.label_scores:
        scores = f"{each.baseline:.3f} -> {each.final:.3f}" if each.tasks else "no score"
        yield "Label", f"{one_line(each.label, 40)!r}: {scores} on {counted(each.tasks, 'task')}"


def size_rows(result: Result) -> Iterator[tuple[str, str]]:
    """What a result on tasks adds to each request, and how much of the user's data it holds."""
    if result.request_tokens:
        before, after = result.request_tokens
        yield "Size", f"{before:,} -> {after:,} input tokens per request"
    else:
        before, after = (
            sum(len(text) for key, text in side.items() if key not in (RECIPE, WEIGHTS))
            for side in (result.start, result.artifact)
        )
        yield "Size", f"{before:,} -> {after:,} characters"
    if result.quoted_rows:
        yield "Quotes", f"{counted(result.quoted_rows, 'row')} of your data, word for word"


def _label_rows(result: Result) -> Iterator[tuple[str, str]]:
    if not (suspects := result.suspect_labels):
        return
    doubted = f"The reflector doubts the gold of {counted(len(suspects), 'row')}."
    yield "Labels", f"{doubted} The sealed score still uses the labels as given."
    for each in suspects[:SHOWN_LABELS]:
        row = f"{one_line(each.prompt, 60)!r} has the gold {one_line(each.gold, 40)!r}"
        yield f"Row {each.row}", f"{row}: {one_line(each.reason, 160)}"
    if len(suspects) > SHOWN_LABELS:
        yield "Labels", f"and {len(suspects) - SHOWN_LABELS:,} more, in the report and in --json"


def _program_rows(result: Result) -> Iterator[tuple[str, str]]:
    if final := result.final:
        before, after = told_apart(result.baseline_reward, final.score)
        way = "higher" if final.sign > 0 else "lower"
        times = "" if result.fresh_evaluations == 1 else f", mean of {result.fresh_evaluations}"
        scores = f"{final.objective} {before} -> {after}"
        basis = f"on {result.sealed_part}" if result.sealed_part else f"evaluated afresh{times}"
        yield "Score", f"{scores} ({way} is better; {basis})"
        low, high = result.gain_interval or (0, 0)
        if low < high:
            yield "Change", f"95% interval {low:+.4g} to {high:+.4g}"
        yield from result.highlights.items()
        others = {k: v for k, v in final.metrics.items() if k != final.objective}
        if others and not result.highlights:
            yield "Metrics", one_line(_metrics(others), 300)
        for candidate in result.pareto_front[:SHOWN_FRONT]:
            objectives = {k: v for k, v in candidate.metrics.items() if k in final.objectives}
            yield "Front", f"#{candidate.number}: {_metrics(objectives)}"
        if len(result.pareto_front) > SHOWN_FRONT:
            yield "Front", f"and {len(result.pareto_front) - SHOWN_FRONT} more, in --json"
    yield "Sandbox", str(result.sandbox)


def _metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.6g}" for name, value in metrics.items())
