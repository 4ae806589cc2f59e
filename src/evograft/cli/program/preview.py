"""`program --dry-run`: tries the evaluator on the start, and says what the run would cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn, cast

from evograft.api import block_on
from evograft.cli.evolve.preview import request_of
from evograft.cli.output import put, put_json
from evograft.core.chat import Message
from evograft.core.errors import InputError
from evograft.core.protocols import OperatorContext
from evograft.core.steps import EVALUATE, RunLimits, RunProgress, Step, StepOutcome
from evograft.engine.result import format_dollars
from evograft.engine.run import Run
from evograft.evaluators.dataset import SandboxedDatasetEvaluator
from evograft.evaluators.program import ProgramEvaluator

PROGRAMS_SHOWN = 3  # in a usual prompt: the parent and two others


class _RequestCaptured(Exception):
    pass


class _DryRunContext:
    """Stops an operator at its first request. It has no advice or memory to offer."""

    seed = 0

    async def model(self, role: str, messages: Sequence[Message]) -> NoReturn:
        raise _RequestCaptured(role, messages)

    async def effect(self, name: str, *arguments: Any) -> str:
        return ""


def preview(run: Run, as_json: bool) -> None:
    evaluator = cast(ProgramEvaluator | SandboxedDatasetEvaluator, run.world.effects[EVALUATE])
    with evaluator.cells:
        found = evaluator(run.start)
    if found.failure:
        raise InputError(f"The start fails its evaluation.\n{found.error}\n{evaluator.walls}")
    role, messages = block_on(_first_request(run, StepOutcome(evaluation=found)))
    prompt = "\n\n".join(message["content"] for message in messages)
    sent = len(prompt) + (PROGRAMS_SHOWN - 1) * run.start.size
    each = request_of(run.world.models[role], sent, run.start.size)
    cost = None if math.isnan(each.cost) else each.cost
    if as_json:
        estimate = {"a call": {"calls": 1, "tokens": each.tokens, "cost": cost}}
        facts = {"plan": run.plan, "limits": run.limits, "estimate": estimate, "prompt": prompt}
        put_json(facts | {"metrics": found.metrics})
        return
    price = "an unknown cost" if cost is None else format_dollars(cost)
    put(f"{run.plan}\nThe start scores {found.score:.6g} on {found.objective}.")
    put(f"A call takes about {each.tokens:,} tokens and {price}, unless the model reasons first.")
    put(f"No call was made. A first prompt:\n\n{prompt}")


async def _first_request(run: Run, evaluated: StepOutcome) -> tuple[Any, ...]:
    try:
        while True:
            step = cast(Step, run.search.ask(RunProgress(RunLimits(1, 2))))
            if step.operator != EVALUATE:
                await run.operators[step.operator](step, cast(OperatorContext, _DryRunContext()))
            run.search.tell(step, evaluated)
    except _RequestCaptured as request:
        return request.args
