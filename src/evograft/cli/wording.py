"""A run's figures, in words and as JSON."""

from __future__ import annotations

from typing import Any

from evograft.core.steps import Decision
from evograft.core.text import counted, one_line
from evograft.engine.result import Result
from evograft.ledger.calls import Usage

_VERDICTS = {
    "improved": "improved",
    "unclear": "unclear: the interval includes no gain",
    "worse": "worse than the start",
    "unchanged": "unchanged: no edit proved itself, so the start is the result",
}
_STOPS = {
    "solved": "every task that was tried passes, so there is no failure to learn from",
    "stalled": "the proposals were unusable or repeated themselves",
    "patience": "no edit was accepted for `patience` rounds",
    "target_reward": "the target was reached",
    "rounds": "the rounds are done",
}


def spend(usage: Usage) -> str:
    tokens = "tokens unknown" if usage.tokens is None else counted(usage.tokens, "token")
    cost = "cost unknown" if usage.cost is None else dollars(usage.cost)
    minutes, seconds = divmod(round(usage.seconds), 60)
    time = f"{minutes} min {seconds} s" if minutes else f"{usage.seconds:.1f} s"
    return f"{counted(usage.calls, 'call')}, {tokens}, {cost}, {time}"


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 0.1 or not cost else f"${cost:.4f}"


def fates(outcomes: dict[str, int]) -> str:
    return ", ".join(f"{n} {name.replace('_', ' ')}" for name, n in outcomes.items()) or "none"


def decision_line(decision: Decision) -> str:
    number = "" if decision.edit is None else f"#{decision.edit} "
    why = f" ({decision.reason.replace('_', ' ')})" if decision.kind == "rejected" else ""
    measured = decision.effect is not None and decision.kind != "rejected"
    effect = f" [{decision.effect:+.3f}]" if measured else ""
    return f"{decision.kind:<9} {number}{one_line(decision.summary, 110)}{why}{effect}"


def summary(result: Result) -> list[tuple[str, str]]:
    rows = [("Verdict", _VERDICTS[result.verdict])]
    before, after, interval = result.baseline_reward, result.final_reward, result.gain_interval
    if before is not None and after is not None and interval is not None:
        sealed = counted(result.sealed_tasks, "sealed task")
        rows.append(("Score", f"{before:.3f} -> {after:.3f} on {sealed}"))
        if result.verdict != "unchanged":
            span = f"95% interval {interval[0]:+.3f} to {interval[1]:+.3f}"
            rows.append(("Gain", f"{after - before:+.3f} ({span})"))
    stop = _STOPS.get(result.stop_reason, f"{result.stop_reason} is spent")
    rows += [("Spend", spend(result.usage)), ("Proposals", fates(result.outcomes()))]
    return [*rows, ("Stopped", stop), *(("Note", note) for note in result.notes)]


def table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{name:<10} {value}" for name, value in rows)


def result_fields(result: Result) -> dict[str, Any]:
    return {**vars(result), "run_dir": str(result.run_dir), "outcomes": result.outcomes()}
