"""A run's figures, in words and as JSON."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from evograft.core.steps import Decision
from evograft.core.text import counted, one_line
from evograft.engine.result import Result
from evograft.ledger.calls import Usage

SHOWN_FRONT = 10
_VERDICTS = {
    "improved": "improved",
    "unclear": "unclear: the interval includes no gain",
    "worse": "worse than the start",
    "unchanged": "unchanged: no edit proved itself, so the start is the result",
}
_STOPS = {
    "solved": "every task that was tried passes, so there is no failure to learn from",
    "stalled": "the proposals were unusable or repeated themselves",
    "patience": "nothing improved for as long as `patience` allows",
    "target_reward": "the target was reached",
    "rounds": "the rounds are done",
    "iterations": "the iterations are done",
    "target_score": "the target was reached",
}


def spend(usage: Usage) -> str:
    tokens = "tokens unknown" if usage.tokens is None else counted(usage.tokens, "token")
    cost = "cost unknown" if usage.cost is None else dollars(usage.cost)
    minutes, seconds = divmod(round(usage.seconds), 60)
    time = f"{minutes} min {seconds} s" if minutes else f"{usage.seconds:.1f} s"
    evaluations = f"{counted(usage.evaluations, 'evaluation')}, " if usage.evaluations else ""
    return f"{counted(usage.calls, 'call')}, {tokens}, {cost}, {evaluations}{time}"


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 0.1 or not cost else f"${cost:.4f}"


def fates(outcomes: dict[str, int]) -> str:
    return ", ".join(f"{n} {name.replace('_', ' ')}" for name, n in outcomes.items()) or "none"


def decision_line(decision: Decision) -> str:
    number = "" if decision.edit is None else f"#{decision.edit} "
    why = f" ({decision.reason.replace('_', ' ')})" if decision.kind == "rejected" else ""
    measured = decision.effect is not None and decision.kind != "rejected"
    effect = f" [{decision.effect:+.3f}]" if measured else ""
    if decision.score is not None:
        effect = f" [{decision.score:.6g}]"
    return f"{decision.kind:<9} {number}{one_line(decision.summary, 110)}{why}{effect}"


def summary(result: Result) -> list[tuple[str, str]]:
    measured = result.gain_interval or result.verdict != "unclear"
    rows = [("Verdict", _VERDICTS[result.verdict] if measured else "unclear")]
    before, after, interval = result.baseline_reward, result.final_reward, result.gain_interval
    if result.sandbox:
        rows += _program_rows(result)
    elif before is not None and after is not None and interval is not None:
        sealed = counted(result.sealed_tasks, "sealed task")
        rows.append(("Score", f"{before:.3f} -> {after:.3f} on {sealed}"))
        if result.verdict != "unchanged":
            span = f"95% interval {interval[0]:+.3f} to {interval[1]:+.3f}"
            rows.append(("Gain", f"{after - before:+.3f} ({span})"))
    stop = _STOPS.get(result.stop_reason, f"{result.stop_reason} is spent")
    rows += [("Spend", spend(result.usage)), ("Proposals", fates(result.outcomes()))]
    return [*rows, ("Stopped", stop), *(("Note", note) for note in result.notes)]


def _program_rows(result: Result) -> Iterator[tuple[str, str]]:
    if final := result.final:
        start = result.baseline_reward
        apart = (
            n for n in range(6, 18) if start is None or f"{start:.{n}g}" != f"{final.score:.{n}g}"
        )
        digits = next(apart, 6)
        before = "none" if start is None else f"{start:.{digits}g}"
        way = "higher" if final.sign > 0 else "lower"
        times = "" if result.fresh_evaluations == 1 else f", mean of {result.fresh_evaluations}"
        scores = f"{final.objective} {before} -> {final.score:.{digits}g}"
        yield "Score", f"{scores} ({way} is better; evaluated afresh{times})"
        low, high = result.gain_interval or (0, 0)
        if low < high:
            yield "Change", f"95% interval {low:+.4g} to {high:+.4g}"
        if others := {k: v for k, v in final.metrics.items() if k != final.objective}:
            yield "Metrics", one_line(_metrics(others), 300)
        for candidate in result.pareto_front[:SHOWN_FRONT]:
            objectives = {k: v for k, v in candidate.metrics.items() if k in final.objectives}
            yield "Front", f"#{candidate.number}: {_metrics(objectives)}"
        if len(result.pareto_front) > SHOWN_FRONT:
            yield "Front", f"and {len(result.pareto_front) - SHOWN_FRONT} more, in --json"
    yield "Sandbox", str(result.sandbox)


def _metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.6g}" for name, value in metrics.items())


def table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{name:<10} {value}" for name, value in rows)


def result_fields(result: Result) -> dict[str, Any]:
    derived = {"outcomes": result.outcomes(), "metrics": result.metrics}
    return {**vars(result), "run_dir": str(result.run_dir), **derived}
