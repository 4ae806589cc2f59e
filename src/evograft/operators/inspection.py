"""Wraps a program's operators: to inspect a leading child, and to write a first one."""

from __future__ import annotations

from dataclasses import replace

from evograft.core.errors import RunStopped
from evograft.core.evaluation import MEAN_OBJECTIVE, Evaluation, InspectionRequest
from evograft.core.protocols import Operator, OperatorContext
from evograft.core.serialization import from_json_data
from evograft.core.steps import EVALUATE, Step, StepOutcome
from evograft.operators.programs import ProgramWriter

_WRITE_FIRST = "There is no program yet. Write {names} from nothing, as the goal describes."


async def evaluate_and_inspect(
    evaluate: Operator, step: Step, context: OperatorContext
) -> StepOutcome:
    """Evaluate a program and, if it beats the step's input `best`, check it for shortcuts."""
    outcome = await evaluate(step, context)
    if (found := outcome.evaluation) is None or not step.inputs.get("best"):
        return outcome
    best = from_json_data(Evaluation, step.inputs["best"])
    if found.failure or not (found.rank > best.rank or found.dominates(best)):
        return outcome
    if best.failure == "empty" and not (found.has_direction or found.partial):
        name = next(name for name in found.metrics if name != MEAN_OBJECTIVE)
        raise RunStopped(
            "The evaluator does not say which metric decides, or whether more is better. Start "
            f"again with --objective max:{name} or min:{name}."
        )
    inspected = await context.effect(EVALUATE, InspectionRequest(step.artifact, found, best))
    return replace(outcome, evaluation=from_json_data(Evaluation, inspected))


async def write_first(
    writer: ProgramWriter, operator: Operator, step: Step, context: OperatorContext
) -> StepOutcome:
    """Ask for a whole program if the parent is blank. Otherwise run `operator`."""
    if not step.artifact.is_blank:
        return await operator(step, context)
    step = replace(step, inputs={**step.inputs, "whole": True, "error": ""})
    return await writer.write(step, context, _WRITE_FIRST.format(names=", ".join(step.artifact)))
