"""Groups the tasks of an eval, and finds those on which a start's score may be too high."""

from __future__ import annotations

from collections.abc import Sequence

from evograft.core.task import Task
from evograft.core.text import format_count
from evograft.engine.balance import find_skewed_labels
from evograft.engine.grouping import TaskGroups
from evograft.engine.split import EarlierRuns, SearchInputs, TaskSplit


def seal_every_task(tasks: Sequence[Task], inputs: SearchInputs) -> TaskSplit:
    """Return every task on both sides, in order. Later runs are told nothing of it."""
    grouping = TaskGroups(tasks, {**inputs.frozen, **inputs.start}, inputs.reads_columns)
    earlier = EarlierRuns(inputs.run_dir, grouping, inputs.start, inputs.weights, ()).splits()
    learned = {row for split in earlier if not split.same_start for row in split.unsealed}
    findings = []
    if quoted := sum(grouping.find_quoted()):
        findings.append(f"It quotes {format_count(quoted, 'row')}, so its score is optimistic.")
    if learned:
        findings.append(
            f"An earlier run in this project learned from {len(learned):,} of these rows. If this "
            "is its result, the score is optimistic."
        )
    return TaskSplit([*tasks], [*tasks], grouping.group_ids, find_skewed_labels(tasks), findings)
