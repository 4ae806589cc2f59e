"""`--dry-run`: what a run would do and cost, with no call."""

from __future__ import annotations

import math
from statistics import fmean
from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.harness import Harness
from evograft.agents.tool_agent import ToolAgent
from evograft.agents.tool_calls import format_tool_prompt
from evograft.cli.output import put, put_json
from evograft.core.chat import Request
from evograft.core.task import Rollout, Task
from evograft.core.text import truncate
from evograft.engine.plan import BudgetEstimate, describe_plan, estimate_budget
from evograft.engine.result import format_dollars
from evograft.engine.run import Run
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
ASSUMED = (
    "Tokens and cost assume the start prompt, and replies as long as the right answers. "
    "Both grow as the prompt does, or if the model reasons first. Caps hold regardless."
)


def preview(run: Run, agent: Any, as_json: bool) -> None:
    author, tasks = run.world.models[REFLECTOR_ROLE], run.split.unsealed[:SAMPLE] or [Task("")]
    answer = fmean(len(task.gold_text) or REMARK_CHARS for task in tasks)
    model = getattr(agent, "model", None)  # what a command spends inside is not ours to see
    sampled = tasks[:1] if isinstance(agent, ToolAgent) else tasks  # each takes an environment
    sent = fmean(len(_prompt(run, agent, task)) for task in sampled)
    rollout = request_of(model, sent, answer) if model else Spend(calls=1)
    if isinstance(run.world.reward, JudgeScorer):
        graded = len(JUDGE_PROMPT) + fmean(len(task.prompt) for task in tasks) + 2 * answer
        rollout = rollout.plus(request_of(author, graded, REMARK_CHARS))
    cases = [(task, Rollout(0, "ok", task.gold_text)) for task in tasks[:FIRST_BATCH_SIZE]]
    reflection = ReflectOperator("").request(run.start, {"": cases})
    proposal = request_of(author, len(reflection), REMARK_CHARS)
    priced = not math.isnan(rollout.cost + proposal.cost)
    if not priced:
        rollout, proposal = rollout._replace(cost=0), proposal._replace(cost=0)
    prompt = _prompt(run, agent, tasks[0])
    hold = Spend(*map(max, _worst(author, reflection), _worst(model or author, prompt)))
    prompt = truncate(prompt, SHOWN_CHARS)
    bought = estimate_budget(run.split, run.limits, run.shape, rollout, proposal, hold)
    items = {
        name: {"calls": round(calls), "tokens": round(tokens), "cost": cost if priced else None}
        for name, (calls, tokens, cost) in _items(bought, rollout, proposal).items()
    }
    planned = run.split, run.limits, run.shape
    plan = run.plan.replace(describe_plan(*planned), describe_plan(*planned, bought))
    if as_json:
        put_json({"plan": plan, "limits": run.limits, "estimate": items, "prompt": prompt})
        return
    put(f"{plan}\n\n{'':<12}{'Calls':>10}{'Tokens':>14}{'Cost':>12}")
    for name, item in items.items():
        cost = format_dollars(item["cost"] or 0) if priced else "unknown"
        put(f"{name.capitalize():<12}{item['calls']:>10,}{item['tokens']:>14,}{cost:>12}")
    put(f"\n{ASSUMED}" + ("" if priced else " A model has no known price: see --price."))
    put(f"No call was made. A first prompt:\n\n{prompt}")


def _prompt(run: Run, agent: Any, task: Task) -> str:
    if isinstance(agent, ToolAgent):
        with agent, agent.episode(task, Harness(run.render(run.start))) as episode:
            instructions, prompt, tools = episode.briefing(task.prompt)
        return (
            format_tool_prompt(instructions, prompt, tools)
            if tools
            else f"{instructions}\n\n{prompt}"
        )
    if not isinstance(agent, LLMAgent):
        return task.prompt
    return "\n\n".join(each["content"] for each in agent.messages(run.render(run.start), task))


def request_of(model: Model, sent: float, received: float) -> Spend:
    """For a request and a reply of so many characters. An unknown cost is NaN."""
    tokens = math.ceil(sent / CHARACTERS_PER_TOKEN), math.ceil(received / CHARACTERS_PER_TOKEN)
    cost = model.cost(*tokens)
    return Spend(1, sum(tokens), math.nan if cost is None else cost)


def _worst(model: Model, prompt: str) -> Spend:
    bound = model.worst_case(Request(({"role": "user", "content": prompt},)))
    return Spend(0, bound.tokens or 0, bound.cost or 0)


def _items(bought: BudgetEstimate | None, rollout: Spend, proposal: Spend) -> dict[str, Spend]:
    if bought is None:
        return {"a proposal": proposal, "a rollout": rollout}
    proposals, trials, sealed = map(Spend().plus, (proposal, rollout, rollout), bought)
    total = proposals.plus(trials).plus(sealed)
    search = {"proposals": proposals, "trials": trials} if bought.proposals else {"search": trials}
    return {**search, "sealed": sealed, "total": total}
