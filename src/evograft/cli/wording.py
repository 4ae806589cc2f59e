"""A run's figures as lines of a terminal, and as JSON."""

from __future__ import annotations

from typing import Any

from evograft.core.steps import SUSPECT_LABEL, Decision
from evograft.core.text import one_line
from evograft.engine.result import Result


def decision_line(decision: Decision) -> str:
    if decision.reason == SUSPECT_LABEL:
        row = f" in row {decision.tags['row']}" if "row" in decision.tags else ""
        return f"{decision.kind:<9} Suspect label{row}: {one_line(decision.summary, 110)}"
    number = "" if decision.edit is None else f"#{decision.edit} "
    why = f" ({decision.reason.replace('_', ' ')})" if decision.kind == "rejected" else ""
    measured = decision.effect is not None and decision.kind != "rejected"
    effect = f" [{decision.effect:+.3f}]" if measured else ""
    if decision.score is not None:
        effect = f" [{decision.score:.6g}]"
    return f"{decision.kind:<9} {number}{one_line(decision.summary, 110)}{why}{effect}"


def table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{name:<10} {value}" for name, value in rows)


def result_fields(result: Result) -> dict[str, Any]:
    derived: dict[str, Any] = {"outcomes": result.outcomes(), "metrics": result.metrics}
    derived["adapter"] = result.adapter and str(result.adapter)
    return {**vars(result), "run_dir": str(result.run_dir), **derived}
