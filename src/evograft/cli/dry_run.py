"""`--dry-run`: what a run would do and cost, with no call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from evograft.api import block_on
from evograft.cli.estimate import (
    AGENT_TURNS,
    SIMULATED_ITERATIONS,
    Scenario,
    SimulatedProgramRun,
    first_prompt,
    first_reflection,
    predict_agent,
    predict_proposal,
    predict_rollout,
    sample_tasks,
    total_spend,
)
from evograft.cli.output import put, put_json
from evograft.core.chat import Request
from evograft.core.errors import InputError
from evograft.core.evaluation import Evaluation
from evograft.core.steps import EVALUATE
from evograft.core.text import format_count, truncate
from evograft.engine.eval import EvalScorer
from evograft.engine.plan import BudgetEstimate, describe_plan, estimate_budget
from evograft.engine.result import format_dollars
from evograft.engine.run import Run
from evograft.evaluators.dataset import SandboxedDatasetEvaluator
from evograft.evaluators.program import ProgramEvaluator
from evograft.models import Model
from evograft.models.providers.coding_agents import CodingAgent
from evograft.operators.ask import REFLECTOR_ROLE
from evograft.storage.calls import Spend

SHOWN_CHARS = 4_000  # of the first prompt
ASSUMED = (
    "This assumes that the run goes on to its limit, that the prompt grows a little, and that "
    "replies are as long as the right answers. Caps hold regardless."
)

Items = Mapping[str, Spend]
Itemise = Callable[[Scenario, Scenario], Items]
"""Takes the scenario that decides how many calls the limits allow, and the one that prices them."""


def preview_tasks(run: Run, as_json: bool) -> None:
    """Print the plan, what each part of it is likely to cost, and a first prompt."""
    rollout, proposal = predict_rollout(run), predict_proposal(run)
    solver, prompt = getattr(run.agent, "model", None), first_prompt(run, sample_tasks(run)[0])
    has_calls = any(not each.is_judging for each in rollout)  # else `run` itself counts as one
    holds = _hold(proposal.model, first_reflection(run)), _hold(solver or proposal.model, prompt)

    def spends(scenario: Scenario) -> tuple[Spend, Spend]:
        each = total_spend(rollout, scenario).plus(Spend(calls=not has_calls))
        if run.proposer_steps:
            return each, _agent_spend(run, REFLECTOR_ROLE, scenario)
        return each, proposal.spend(scenario)

    def allowed(scenario: Scenario) -> BudgetEstimate | None:
        each = spends(scenario)
        if math.isnan(sum(spend.cost for spend in each)):
            each = each[0]._replace(cost=0), each[1]._replace(cost=0)
        return estimate_budget(
            run.split, run.limits, run.cost_model, *each, Spend(*map(max, *holds))
        )

    planned = run.split, run.limits, run.cost_model
    plan = run.plan.replace(describe_plan(*planned), describe_plan(*planned, allowed("expected")))
    estimate = _tabulate(lambda counts, prices: _items(allowed(counts), *spends(prices)))
    shown = truncate(prompt, SHOWN_CHARS)
    _show(run, plan, estimate, shown, ASSUMED, run.preview if as_json else None)


def preview_eval(run: Run, as_json: bool) -> None:
    """Print the plan, what each start with each model is likely to cost, and a first prompt."""
    rollouts, rows = [predict_rollout(each, growth=0) for each in run.variants], len(run.tasks)
    names = [each.name for each in cast(EvalScorer, run.amendments[0]).variants]

    def itemise(_: Scenario, prices: Scenario) -> Items:
        items, total = {}, Spend()
        for name, requests in zip(names, rollouts, strict=True):
            unseen = Spend(1, 0, math.nan) if all(e.is_judging for e in requests) else Spend()
            spend = Spend().plus(total_spend(requests, prices).plus(unseen), rows)
            items[name], total = spend, total.plus(spend)
        return {**items, "total": total}

    prompt = truncate(first_prompt(run.variants[0], run.tasks[0]), SHOWN_CHARS)
    assumed = "This assumes short replies, and no further steps by an agent. Caps hold regardless."
    _show(run, run.plan, _tabulate(itemise), prompt, assumed, run.preview if as_json else None)


def _hold(model: Model, prompt: str) -> Spend:
    bound = model.smallest_hold(Request(({"role": "user", "content": prompt},)))
    return Spend(0, bound.tokens or 0, bound.cost or 0)


def _items(estimate: BudgetEstimate | None, rollout: Spend, proposal: Spend) -> Items:
    if estimate is None:
        return {"a proposal": proposal, "a rollout": rollout}
    proposals, trials, sealed, checks = map(Spend().plus, (proposal, *[rollout] * 3), estimate)
    total = proposals.plus(trials).plus(sealed).plus(checks)
    search = (
        {"proposals": proposals, "trials": trials} if estimate.proposals else {"search": trials}
    )
    search |= {"must-pass": checks} if estimate.checks else {}
    return {**search, "sealed": sealed, "total": total}


def preview_program(run: Run, as_json: bool) -> None:
    """Evaluate the start, then print the plan, its likely cost and a first prompt."""
    evaluator = cast(ProgramEvaluator | SandboxedDatasetEvaluator, run.runtime.effects[EVALUATE])
    with evaluator.pool:
        found = evaluator(run.start)
    if found.setup_error:
        raise InputError(found.setup_error)
    if found.failure and not run.start.is_blank:
        raise InputError(
            f"The start fails its evaluation.\n{found.error}\n{evaluator.sandbox_hint}"
        )
    if run.proposer_steps:
        return _preview_agents(run, found, as_json)
    simulated, limits = SimulatedProgramRun(run, found), run.limits
    block_on(simulated.play())

    def itemise(counts: Scenario, prices: Scenario) -> Items:
        used, priced = (total_spend(simulated.requests, each) for each in (counts, prices))
        caps = limits.iterations, limits.max_calls, limits.max_tokens, limits.max_cost
        pairs = zip(caps, (SIMULATED_ITERATIONS, *used), strict=True)
        fits = [cap / each for cap, each in pairs if cap is not None and each > 0]
        call = {"a call": Spend().plus(priced, 1 / priced.calls)}
        return call | {"total": Spend().plus(priced, min(fits))} if fits else call

    estimate, prompt = _tabulate(itemise), simulated.prompts[0]
    if as_json:
        return _show(run, run.plan, estimate, prompt, "", {"metrics": found.metrics})
    plan = run.plan
    if not found.failure:
        plan += f"\nThe start scores {found.score:.6g} on {found.objective}."
    plan = f"{plan}\n{found.warnings}".rstrip()
    assumed = "This assumes that the program keeps its length. Caps hold regardless."
    return _show(run, plan, estimate, prompt, assumed, None)


def _preview_agents(run: Run, found: Evaluation, as_json: bool) -> None:
    def itemise(_: Scenario, prices: Scenario) -> Items:
        each, limits = _agent_spend(run, "writer", prices), run.limits
        caps = limits.iterations, limits.max_calls, limits.max_tokens, limits.max_cost
        fits = [
            cap / n for cap, n in zip(caps, (1, *each), strict=True) if cap is not None and n > 0
        ]
        return {"a proposal": each} | ({"total": Spend().plus(each, min(fits))} if fits else {})

    plan = f"{run.plan}\nThe start scores {found.score:.6g} on {found.objective}."
    assumed = (
        f"This assumes {AGENT_TURNS} turns for a proposal, which is a guess. Caps hold regardless."
    )
    _show(
        run, plan, _tabulate(itemise), "", assumed, {"metrics": found.metrics} if as_json else None
    )


def _agent_spend(run: Run, role: str, scenario: Scenario) -> Spend:
    spend = total_spend(
        predict_agent(model := run.runtime.models[role], run.proposer_steps), scenario
    )
    return spend._replace(calls=1) if isinstance(model, CodingAgent) else spend


def _tabulate(itemise: Itemise) -> dict[str, dict[str, Any]]:
    """Give each item its figures, what caching saves of it, and its cost if the models reason."""
    uncached, reasoning = itemise("expected", "uncached"), itemise("reasoning", "reasoning")

    def known(cost: float) -> float | None:
        return None if math.isnan(cost) else cost

    return {
        name: {
            "calls": round(calls),
            "tokens": round(tokens),
            "cost": known(cost),
            "saved": known(uncached[name].cost - cost),
            "calls_with_reasoning": round(reasoning.get(name, Spend()).calls),
            "cost_with_reasoning": known(reasoning.get(name, Spend()).cost),
        }
        for name, (calls, tokens, cost) in itemise("expected", "expected").items()
    }


def _show(
    run: Run,
    plan: str,
    estimate: Mapping[str, Mapping[str, Any]],
    prompt: str,
    assumed: str,
    json_fields: Mapping[str, Any] | None,
) -> None:
    if json_fields is not None:
        facts = {"plan": plan, "limits": run.limits, "estimate": estimate, "prompt": prompt}
        put_json({**facts, **json_fields})
        return
    width = max(12, *map(len, estimate))
    put(f"{plan}\n\n{'':<{width}}{'Calls':>10}{'Tokens':>14}{'Cost':>12}")
    for name, item in estimate.items():
        cost = "unknown" if item["cost"] is None else format_dollars(item["cost"])
        title = name if run.variants and name != "total" else name.capitalize()
        put(f"{title:<{width}}{item['calls']:>10,}{item['tokens']:>14,}{cost:>12}")
    put("\n".join(["", *_explain(*[*estimate.items()][-1]), assumed]))
    put("No call was made." + f" A first prompt:\n\n{prompt}" * bool(prompt))


def _explain(name: str, item: Mapping[str, Any]) -> Iterator[str]:
    if (cost := item["cost"]) is None:
        yield "A model has no known price: see --price."
        return
    if item["saved"] > 0:
        saved, uncached = map(format_dollars, (item["saved"], cost + item["saved"]))
        yield f"Prompt caching is expected to save {saved}: without it, that would be {uncached}."
    calls, reasoning = item["calls_with_reasoning"], item["cost_with_reasoning"]
    if (calls, reasoning) != (item["calls"], cost):
        what = format_count(calls, "call") if name == "total" else name
        yield (
            "If the models reason first, as many do unless told not to, expect "
            f"{format_dollars(reasoning)} for {what}."
        )
