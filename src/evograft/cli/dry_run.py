"""`--dry-run`: what a run would do and cost, with no call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NoReturn, cast

from evograft.agents import LLMAgent
from evograft.agents.harness import Harness
from evograft.agents.tool_agent import ToolAgent
from evograft.agents.tool_calls import format_tool_prompt
from evograft.api import block_on
from evograft.cli.output import put, put_json
from evograft.core.chat import Message, Request
from evograft.core.errors import InputError
from evograft.core.protocols import OperatorContext
from evograft.core.steps import EVALUATE, RunLimits, RunProgress, Step, StepOutcome
from evograft.core.task import Rollout, Task
from evograft.core.text import truncate
from evograft.engine.plan import BudgetEstimate, describe_plan, estimate_budget
from evograft.engine.result import format_dollars
from evograft.engine.run import Run
from evograft.evaluators.dataset import SandboxedDatasetEvaluator
from evograft.evaluators.program import ProgramEvaluator
from evograft.models import Model
from evograft.models.prices import CHARACTERS_PER_TOKEN
from evograft.operators.ask import REFLECTOR_ROLE
from evograft.operators.reflect import ReflectOperator
from evograft.scoring.judge import JUDGE_PROMPT, JudgeScorer
from evograft.search.edits.proposals import FIRST_BATCH_SIZE
from evograft.storage.calls import Spend

REMARK_CHARS = 400  # a reflector's edit, or a judge's reasons
SAMPLE = 100  # tasks whose lengths are averaged
SHOWN_CHARS = 8_000  # of the first prompt
PROGRAMS_SHOWN = 3  # in a usual prompt: the parent and two others
ASSUMED = (
    "Tokens and cost assume the start prompt, and replies as long as the right answers. "
    "Both grow as the prompt does, or if the model reasons first. Caps hold regardless."
)


def preview_tasks(run: Run, as_json: bool) -> None:
    """Print the plan, what each part of it is likely to cost, and a first prompt."""
    agent = run.agent
    reflector, tasks = run.runtime.models[REFLECTOR_ROLE], run.split.unsealed[:SAMPLE] or [Task("")]
    answer = fmean(len(task.gold_text) or REMARK_CHARS for task in tasks)
    model = getattr(agent, "model", None)  # what a command spends inside is not ours to see
    sampled = tasks[:1] if isinstance(agent, ToolAgent) else tasks  # each takes an environment
    sent = fmean(len(_first_prompt(run, agent, task)) for task in sampled)
    rollout = _estimate_request(model, sent, answer) if model else Spend(calls=1)
    if isinstance(run.runtime.reward, JudgeScorer):
        graded = len(JUDGE_PROMPT) + fmean(len(task.prompt) for task in tasks) + 2 * answer
        rollout = rollout.plus(_estimate_request(reflector, graded, REMARK_CHARS))
    cases = [(task, Rollout(0, "ok", task.gold_text)) for task in tasks[:FIRST_BATCH_SIZE]]
    reflection = ReflectOperator("").request(run.start, {"": cases})
    proposal = _estimate_request(reflector, len(reflection), REMARK_CHARS)
    priced = not math.isnan(rollout.cost + proposal.cost)
    if not priced:
        rollout, proposal = rollout._replace(cost=0), proposal._replace(cost=0)
    prompt = _first_prompt(run, agent, tasks[0])
    hold = Spend(
        *map(max, _worst_case(reflector, reflection), _worst_case(model or reflector, prompt))
    )
    prompt = truncate(prompt, SHOWN_CHARS)
    estimate = estimate_budget(run.split, run.limits, run.cost_model, rollout, proposal, hold)
    items = {
        name: {"calls": round(calls), "tokens": round(tokens), "cost": cost if priced else None}
        for name, (calls, tokens, cost) in _items(estimate, rollout, proposal).items()
    }
    planned = run.split, run.limits, run.cost_model
    plan = run.plan.replace(describe_plan(*planned), describe_plan(*planned, estimate))
    if as_json:
        put_json({"plan": plan, "limits": run.limits, "estimate": items, "prompt": prompt})
        return
    put(f"{plan}\n\n{'':<12}{'Calls':>10}{'Tokens':>14}{'Cost':>12}")
    for name, item in items.items():
        cost = format_dollars(item["cost"] or 0) if priced else "unknown"
        put(f"{name.capitalize():<12}{item['calls']:>10,}{item['tokens']:>14,}{cost:>12}")
    put(f"\n{ASSUMED}" + ("" if priced else " A model has no known price: see --price."))
    put(f"No call was made. A first prompt:\n\n{prompt}")


def _first_prompt(run: Run, agent: Any, task: Task) -> str:
    if isinstance(agent, ToolAgent):
        with agent, agent.episode(task, Harness(run.render(run.start))) as episode:
            instructions, prompt, tools = episode.first_request(task.prompt)
        return (
            format_tool_prompt(instructions, prompt, tools)
            if tools
            else f"{instructions}\n\n{prompt}"
        )
    if not isinstance(agent, LLMAgent):
        return task.prompt
    return "\n\n".join(each["content"] for each in agent.messages(run.render(run.start), task))


def _estimate_request(model: Model, sent: float, received: float) -> Spend:
    """Estimate a request and a reply of so many characters. An unknown cost is NaN."""
    tokens = math.ceil(sent / CHARACTERS_PER_TOKEN), math.ceil(received / CHARACTERS_PER_TOKEN)
    cost = model.cost(*tokens)
    return Spend(1, sum(tokens), math.nan if cost is None else cost)


def _worst_case(model: Model, prompt: str) -> Spend:
    bound = model.worst_case(Request(({"role": "user", "content": prompt},)))
    return Spend(0, bound.tokens or 0, bound.cost or 0)


def _items(estimate: BudgetEstimate | None, rollout: Spend, proposal: Spend) -> dict[str, Spend]:
    if estimate is None:
        return {"a proposal": proposal, "a rollout": rollout}
    proposals, trials, sealed = map(Spend().plus, (proposal, rollout, rollout), estimate)
    total = proposals.plus(trials).plus(sealed)
    search = (
        {"proposals": proposals, "trials": trials} if estimate.proposals else {"search": trials}
    )
    return {**search, "sealed": sealed, "total": total}


class _RequestCaptured(Exception):
    pass


class _DryRunContext:
    """Stops an operator at its first request. It has no advice or memory to offer."""

    seed = 0

    async def model(self, role: str, messages: Sequence[Message]) -> NoReturn:
        raise _RequestCaptured(role, messages)

    async def effect(self, name: str, *arguments: Any) -> str:
        return ""


def preview_program(run: Run, as_json: bool) -> None:
    """Evaluate the start, then print the plan, the cost of a call and a first prompt."""
    evaluator = cast(ProgramEvaluator | SandboxedDatasetEvaluator, run.runtime.effects[EVALUATE])
    with evaluator.pool:
        found = evaluator(run.start)
    if found.failure:
        raise InputError(
            f"The start fails its evaluation.\n{found.error}\n{evaluator.sandbox_hint}"
        )
    role, messages = block_on(_first_request(run, StepOutcome(evaluation=found)))
    prompt = "\n\n".join(message["content"] for message in messages)
    sent = len(prompt) + (PROGRAMS_SHOWN - 1) * run.start.size
    each = _estimate_request(run.runtime.models[role], sent, run.start.size)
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
