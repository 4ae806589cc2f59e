"""The rows whose gold answer the reflector believes to be wrong."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from evograft.core.steps import SUSPECT_LABEL, Decision
from evograft.core.task import Task
from evograft.ledger.journal import Journal


@dataclass(frozen=True)
class SuspectLabel:
    """`row` counts the user's tasks from 1, `gold` is as text, and `reason` is the reflector's."""

    row: int
    prompt: str
    gold: str
    reason: str


def with_row(decision: Decision, rows: Sequence[int]) -> Decision:
    """Add the tag `row` to a suspect label. `rows` are the numbers of the unsealed tasks."""
    task = decision.tags.get("task", "")
    if decision.reason != SUSPECT_LABEL or not task.isdecimal() or int(task) >= len(rows):
        return decision
    return replace(decision, tags={**decision.tags, "row": str(rows[int(task)])})


def suspect_labels(journal: Journal, history: Iterable[Decision]) -> tuple[SuspectLabel, ...]:
    """One for each row, in the order of the rows, with the latest reason."""
    reasons = {
        int(each.tags["row"]): each.evidence or each.summary
        for each in history
        if each.reason == SUSPECT_LABEL and "row" in each.tags
    }
    tasks = {row: Task(**json.loads(journal.task(row))) for row in sorted(reasons)}
    return tuple(SuspectLabel(row, t.prompt, t.gold_text, reasons[row]) for row, t in tasks.items())
