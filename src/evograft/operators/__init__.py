"""Operators do the work of a step. The two here only call the user's own functions."""

from __future__ import annotations

from dataclasses import dataclass, replace

from evograft.core.errors import Rejected
from evograft.core.protocols import OperatorContext, Strategy
from evograft.core.steps import Step, StepOutcome
from evograft.operators.leakage import reject_copied_answers


async def measure(step: Step, context: OperatorContext) -> StepOutcome:
    """Run the step's artifact on the step's tasks."""
    return StepOutcome(await context.evaluate(step.artifact, step.tasks))


@dataclass(frozen=True)
class ProposeOperator:
    """Passes one failure to the user's `propose`, and has the strategy make a diff of the reply."""

    strategy: Strategy

    async def __call__(self, step: Step, context: OperatorContext) -> StepOutcome:
        failure = step.evidence[0]
        task = context.tasks[failure.task]
        rendered = self.strategy.render(step.artifact)
        reply = await context.effect("propose", rendered, task, failure.output, failure.reward)
        if reply is None or (isinstance(reply, str) and not reply.strip()):
            raise Rejected("no_proposal")
        diff = self.strategy.to_diff(step.artifact, reply)
        reject_copied_answers(step.artifact, diff, [task], context.tasks)
        return StepOutcome(diff=replace(diff, base=step.artifact.id, tasks=(failure.task,)))
