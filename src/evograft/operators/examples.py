"""Proposes a failed task as a worked example. It needs no model, so it costs no call."""

from __future__ import annotations

from dataclasses import dataclass

from evograft.core.artifact import Diff
from evograft.core.errors import Rejected
from evograft.core.privacy import private_values
from evograft.core.protocols import Context
from evograft.core.steps import Outcome, Step
from evograft.core.task import Task
from evograft.operators.placing import part_blamed, with_example
from evograft.operators.reflect import columns_given

LONGEST = 2_000  # characters: past this, one example costs more than a page of instructions


def worked_answer(task: Task) -> str:
    """The answer to show for a task, or nothing if it is too long or holds private data."""
    alternatives = isinstance(task.gold, list) and all(isinstance(g, str) for g in task.gold)
    answer: str = task.gold[0] if alternatives and task.gold else task.gold_text
    fits = len(task.prompt) + len(answer) <= LONGEST
    return answer if fits and not private_values(task) else ""


@dataclass(frozen=True)
class Example:
    home: str  # the key that takes it when feedback names none

    async def __call__(self, step: Step, context: Context) -> Outcome:
        failure = step.evidence[0]
        task = context.tasks[failure.task]
        if not (answer := worked_answer(task)):
            raise Rejected("no_example")
        key = part_blamed(failure, step.artifact, self.home)
        columns = columns_given(step.artifact, task)
        given = "\n".join([task.prompt, *(f"{name}: {text}" for name, text in columns.items())])
        if len(given) + len(answer) > LONGEST:
            raise Rejected("no_example")
        text = with_example(step.artifact.get(key, ""), given, answer)
        return Outcome(diff=Diff({key: text}, base=step.artifact.id, tasks=(failure.task,)))
