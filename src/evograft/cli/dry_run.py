"""`--dry-run`: predicts the requests of a run and what they cost, without making one."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from os.path import commonprefix
from random import Random
from statistics import fmean
from typing import Any, Literal, cast

from evograft.agents import LLMAgent
from evograft.agents.harness import Harness
from evograft.agents.tool_agent import ToolAgent
from evograft.agents.tool_calls import format_tool_prompt
from evograft.api import block_on
from evograft.cli.output import put, put_json, say
from evograft.core.artifact import Artifact, Diff
from evograft.core.attachments import message_text
from evograft.core.chat import Message, Reply, Request
from evograft.core.errors import EvograftError, InputError, Rejected
from evograft.core.evaluation import Evaluation
from evograft.core.protocols import OperatorContext
from evograft.core.serialization import dumps
from evograft.core.steps import DECIDE, EVALUATE, RunLimits, RunProgress, Step, StepOutcome
from evograft.core.task import Rollout, Task
from evograft.core.text import format_count, truncate
from evograft.engine.eval import EvalScorer
from evograft.engine.final_eval import SEALED
from evograft.engine.plan import BudgetEstimate, describe_plan, estimate_budget
from evograft.engine.result import format_dollars
from evograft.engine.run import Run
from evograft.evaluators.commands import CommandSolver
from evograft.evaluators.dataset import SandboxedDatasetEvaluator
from evograft.evaluators.program import ProgramEvaluator
from evograft.models import HostedModel, Model
from evograft.models.prices import CHARACTERS_PER_TOKEN
from evograft.models.providers.coding_agents import CodingAgent
from evograft.models.providers.coding_agents.base import TASK_REQUESTS
from evograft.operators.ask import REFLECTOR_ROLE
from evograft.operators.reflect import ReflectOperator
from evograft.scoring.judge import JUDGE_PROMPT, JudgeScorer
from evograft.search.edits.proposals import FIRST_BATCH_SIZE
from evograft.storage.calls import Spend
from evograft.strategies.program import SEARCH

SHOWN_CHARS = 4_000  # of the first prompt
ASSUMED = (
    "This assumes that the run goes on to its limit, that the prompt grows a little, and that "
    "replies are as long as the right answers. Caps hold regardless."
)

REMARK_CHARS = 400  # a reflector's edit, or a judge's reasons
GROWTH_CHARS = 500  # that edits add to a typical rollout's prompt
EDIT_CHARS = 800  # a reply that edits a program, plans or analyses
AGENT_TURNS, AGENT_CHARS = 15, 4_000  # for one proposal, and what each adds to the next request
SAMPLE = 100  # tasks whose lengths are averaged
SIMULATED_ITERATIONS, IMPROVING_SHARE = 30, 0.2
FIRST_PROGRAM = "result = compute(inputs, step)\n" * 100  # stands for one written from nothing
RECENT_REQUESTS = 8  # of a program run, with which a request may share a cached prefix

# The share of requests that write their stable prefix to the cache, as it is new, and do not read
# it. For rollouts it lies between that of edits at the prompt's end and edits all through it.
ROLLOUT_WRITES, PROPOSAL_WRITES, PROGRAM_WRITES = 0.06, 0.5, 0.25
MIN_CACHED_TOKENS = {r"haiku-4|opus-4.[56]|gemini": 4_096, r"opus-4.7": 2_048, "": 1_024}
# The tokens of reasoning before a rollout's answer, by effort. A model that writes takes more.
REASONING_TOKENS = {"none": 0, "minimal": 0, "low": 150, "medium": 500, "high": 1_500}
MOST_REASONING_TOKENS, WRITER_REASONING = 3_000, 4

Scenario = Literal["expected", "uncached", "reasoning"]
Items = Mapping[str, Spend]
Itemise = Callable[[Scenario, Scenario], Items]
"""Takes the scenario that decides how many calls the limits allow, and the one that prices them."""


def preview_tasks(run: Run, as_json: bool) -> None:
    """Print the plan, what each part of it is likely to cost, and a first prompt."""
    rollout, proposal = predict_rollout(run), predict_proposal(run)
    solver = getattr(run.agent, "model", None)
    prompt = _find_app_prompt(rollout) or first_prompt(run, sample_tasks(run)[0])
    planned = run.split, run.limits, run.cost_model
    has_calls = any(not each.is_judging for each in rollout)  # else `run` itself counts as one
    firsts = (proposal.model, first_reflection(run)), (solver or proposal.model, prompt)
    hold = Spend(*map(max, *(_smallest_hold(*each) for each in firsts)))

    def spends(scenario: Scenario) -> tuple[Spend, Spend]:
        each = total_spend(rollout, scenario).plus(Spend(calls=not has_calls))
        if run.proposer_steps:
            return each, _agent_spend(run, REFLECTOR_ROLE, scenario)
        return each, proposal.spend(scenario)

    def allowed(scenario: Scenario) -> BudgetEstimate | None:
        each = spends(scenario)
        if math.isnan(sum(spend.cost for spend in each)):
            each = each[0]._replace(cost=0), each[1]._replace(cost=0)
        return estimate_budget(*planned, *each, hold)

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

    prompt = _find_app_prompt(rollouts[0]) or first_prompt(run.variants[0], run.tasks[0])
    prompt = truncate(prompt, SHOWN_CHARS)
    assumed = "This assumes short replies, and no further steps by an agent. Caps hold regardless."
    _show(run, run.plan, _tabulate(itemise), prompt, assumed, run.preview if as_json else None)


def _smallest_hold(model: Model, prompt: str) -> Spend:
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
        may_be_sandbox = found.failure != "no_score" and evaluator.pool.level != "process"
        hint = f"\n{evaluator.sandbox_hint}" if may_be_sandbox else ""
        raise InputError(f"The start fails its evaluation.\n{found.error}{hint}")
    if run.proposer_steps:
        return _preview_agents(run, found, as_json)
    simulated = SimulatedProgramRun(run, found)
    block_on(simulated.play())

    def itemise(counts: Scenario, prices: Scenario) -> Items:
        used, priced = (total_spend(simulated.requests, each) for each in (counts, prices))
        total = _scale_to_limits(run.limits, SIMULATED_ITERATIONS, used, priced)
        return {"a call": Spend().plus(priced, 1 / priced.calls), **total}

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
        each = _agent_spend(run, "writer", prices)
        return {"a proposal": each, **_scale_to_limits(run.limits, 1, each, each)}

    plan = f"{run.plan}\nThe start scores {found.score:.6g} on {found.objective}."
    assumed = (
        f"This assumes {AGENT_TURNS} turns for a proposal, which is a guess. Caps hold regardless."
    )
    _show(
        run, plan, _tabulate(itemise), "", assumed, {"metrics": found.metrics} if as_json else None
    )


def _scale_to_limits(limits: RunLimits, iterations: int, used: Spend, priced: Spend) -> Items:
    """Return the total if these iterations are repeated up to the first limit, if there is one."""
    caps = limits.iterations, limits.max_calls, limits.max_tokens, limits.max_cost
    pairs = zip(caps, (iterations, *used), strict=True)
    fits = [cap / each for cap, each in pairs if cap is not None and each > 0]
    return {"total": Spend().plus(priced, min(fits))} if fits else {}


def _agent_spend(run: Run, role: str, scenario: Scenario) -> Spend:
    model = run.runtime.models[role]
    spend = total_spend(predict_agent(model, run.proposer_steps), scenario)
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


@dataclass(frozen=True)
class ExpectedRequest:
    """A request and its reply, in characters. The first `stable` of those `sent` are cached."""

    model: Model
    sent: float
    received: float
    stable: float = 0
    writes: float = ROLLOUT_WRITES
    reasoning: float = 1  # as a multiple of a rollout's
    in_folder: bool = False  # a coding agent works on it with its tools
    is_judging: bool = False
    app_prompt: str = ""  # the messages, if an app was seen to send them

    def spend(self, scenario: Scenario) -> Spend:
        """Price it. A cost that is unknown is NaN.

        A model is taken to reason if it was given an effort, or else in the scenario "reasoning".
        """
        model = self.model
        sent, received, stable = (
            math.ceil(chars / CHARACTERS_PER_TOKEN)
            for chars in (self.sent, self.received, self.stable)
        )
        effort = getattr(model, "reasoning_effort", None)
        effort = effort or ("medium" if scenario == "reasoning" else "none")
        received += round(self.reasoning * REASONING_TOKENS.get(effort, MOST_REASONING_TOKENS))
        if isinstance(model, CodingAgent):
            cached = scenario != "uncached"
            used = model.estimate(sent, received, in_folder=self.in_folder, cached=cached)
            return Spend(1, used.tokens or 0, math.nan if used.cost is None else used.cost)
        least = next(n for name, n in MIN_CACHED_TOKENS.items() if re.search(name, model.name))
        caches = scenario != "uncached" and stable >= least and getattr(model, "cache", False)
        cost = model.cost(sent, received)
        if caches and isinstance(model, HostedModel):
            written = round(self.writes * stable)
            cost = model.usage(
                sent, received, cache_read=stable - written, cache_write=written
            ).cost
        return Spend(1, sent + received, math.nan if cost is None else cost)


def total_spend(requests: Sequence[ExpectedRequest], scenario: Scenario) -> Spend:
    return reduce(Spend.plus, (each.spend(scenario) for each in requests), Spend())


def _shared_length(*prompts: str) -> int:
    return len(commonprefix(prompts))  # noqa: RUF071 (these are texts, and not paths)


def sample_tasks(run: Run) -> Sequence[Task]:
    return run.split.unsealed[:SAMPLE] or [Task("")]


def _works_in_a_folder(run: Run) -> bool:
    return isinstance(run.agent, LLMAgent) and run.agent.works_in_a_folder(run.render(run.start))


def first_prompt(run: Run, task: Task) -> str:
    """Return what the solver's model is sent for a task, with the start as its instructions."""
    agent = run.agent
    if isinstance(agent, ToolAgent):
        with agent, agent.episode(task, Harness(run.render(run.start))) as episode:
            instructions, prompt, tools = episode.first_request(task.prompt)
        if tools:
            return format_tool_prompt(instructions, prompt, tools)
        return f"{instructions}\n\n{prompt}"
    if not isinstance(agent, LLMAgent):
        return task.prompt
    if _works_in_a_folder(run):
        return agent.first_text(run.render(run.start), task)
    return "\n\n".join(map(message_text, agent.messages(run.render(run.start), task)))


def _find_app_prompt(requests: Sequence[ExpectedRequest]) -> str:
    return next((each.app_prompt for each in requests if each.app_prompt), "")


def first_reflection(run: Run) -> str:
    tasks = sample_tasks(run)[:FIRST_BATCH_SIZE]
    cases = [(task, Rollout(0, "ok", task.gold_text)) for task in tasks]
    return ReflectOperator("").request(run.start, {"": cases})


def predict_rollout(run: Run, growth: int = GROWTH_CHARS) -> list[ExpectedRequest]:
    """List the solver's requests and the judge's."""
    tasks, requests = sample_tasks(run), []
    answer = fmean(len(task.gold_text) or REMARK_CHARS for task in tasks)
    if model := getattr(run.agent, "model", None):
        sampled = tasks[:2] if isinstance(run.agent, ToolAgent) else tasks  # each is an episode
        prompts = [first_prompt(run, task) for task in sampled]
        sent, stable = fmean(map(len, prompts)), _shared_length(*prompts)
        sizes = sent + growth, answer, stable + growth
        requests.append(ExpectedRequest(model, *sizes, in_folder=_works_in_a_folder(run)))
    if isinstance(run.agent, CommandSolver):
        requests += _predict_app(run.agent, run.render(run.start), tasks[0], growth)
    judge = run.runtime.reward
    if isinstance(judge, JudgeScorer) and isinstance(judge.model, Model):
        stable = len(judge.rubric or "")
        graded = len(JUDGE_PROMPT) + fmean(len(task.prompt) for task in tasks) + 2 * answer
        sizes = stable + graded, REMARK_CHARS, stable
        requests.append(ExpectedRequest(judge.model, *sizes, is_judging=True))
    return requests


def _predict_app(
    app: CommandSolver, start: Any, task: Task, growth: int
) -> Iterator[ExpectedRequest]:
    """Try a command on one task. It may make more requests when it gets real replies."""
    try:
        requests, failure = app.list_requests(start, task)
    except InputError as error:  # a run may be meant to fix that
        say(f"Warning: {error}")
        return
    if failure:
        say(
            f"Warning: the command failed on placeholder replies, after "
            f"{format_count(len(requests), 'request')}. If it makes more with real replies, the "
            f"limits allow fewer rollouts than this estimate.\n{failure}"
        )
    for request in requests:
        with suppress(EvograftError):  # the run will say what is wrong with it
            if isinstance(model := app.proxy.router.route(request)[0], Model):
                sent, writes = len(dumps(request.body)), bool(request.api.wire_format)
                sizes = sent + growth * writes, REMARK_CHARS * writes
                prompt = "\n\n".join(map(message_text, request.messages))
                yield ExpectedRequest(model, *sizes, app_prompt=prompt)


def predict_agent(model: Model, steps: int) -> list[ExpectedRequest]:
    """List an agent's requests for one proposal. Each extends the one before."""
    if isinstance(model, CodingAgent):
        each = ExpectedRequest(model, AGENT_CHARS * AGENT_TURNS / 2, EDIT_CHARS, in_folder=True)
        return [each] * (AGENT_TURNS // TASK_REQUESTS)
    sizes = [AGENT_CHARS * turn for turn in range(min(steps, AGENT_TURNS))]
    return [ExpectedRequest(model, size + AGENT_CHARS, EDIT_CHARS, size) for size in sizes]


def predict_proposal(run: Run) -> ExpectedRequest:
    model, sent = run.runtime.models[REFLECTOR_ROLE], len(first_reflection(run)) + GROWTH_CHARS
    return ExpectedRequest(
        model, sent, REMARK_CHARS, run.start.size, PROPOSAL_WRITES, WRITER_REASONING
    )


@dataclass
class SimulatedProgramRun:
    """Runs a program search with made-up children and scores, to see which requests it makes.

    It stands in for each step's context, and has no advice or memory to offer.
    """

    run: Run
    start: Evaluation
    seed: int = 0
    prompts: list[str] = field(default_factory=list)
    requests: list[ExpectedRequest] = field(default_factory=list)
    _parent_size: int = 0

    async def play(self) -> None:
        progress = RunProgress(RunLimits(1, 2, iterations=SIMULATED_ITERATIONS))
        random, scores, best = Random(0), {self.run.start.id: self.start}, self.start
        if best.failure:  # there is no program yet
            best = Evaluation({"score": 1.0}, {"score": "max"}, stages=1)
        while isinstance(step := self.run.search.ask(progress), Step) and step.operator != SEALED:
            self._parent_size, outcome = step.artifact.size or len(FIRST_PROGRAM), StepOutcome()
            if step.operator != DECIDE:
                with suppress(EvograftError):
                    operator = self.run.operators[step.operator]
                    outcome = await operator(step, cast(OperatorContext, self))
            if step.operator == EVALUATE:
                if step.artifact.id not in scores:
                    change = (random.random() - 1 + IMPROVING_SHARE) * (abs(best.score) or 1) / 100
                    metrics = {**best.metrics, best.objective: best.score + best.sign * change}
                    scores[step.artifact.id] = replace(best, metrics=metrics)
                    best = max(best, scores[step.artifact.id], key=lambda each: each.fitness)
                outcome = StepOutcome(evaluation=scores[step.artifact.id])
            elif not outcome.notes:
                outcome = StepOutcome(diff=_change_a_line(step.artifact, random))
            self.run.search.tell(step, outcome)

    async def model(self, role: str, messages: Sequence[Message]) -> Reply:
        """Record a request. End the step if it asks for code, or again for a usable reply."""
        prompt = "\n\n".join(map(message_text, messages))
        request = prompt.rpartition("\n```\n")[2]
        if "could not be used" in request:
            raise Rejected("unreadable")
        is_rewrite = "in one fenced code block" in request
        recent = self.prompts[-RECENT_REQUESTS:]
        stable = max((_shared_length(prompt, each) for each in recent), default=0)
        received = self._parent_size if is_rewrite else min(self._parent_size, EDIT_CHARS)
        # A prefix that all of the recent requests share has been written already.
        written = _shared_length(prompt, *recent) if len(recent) == RECENT_REQUESTS else 0
        writes = PROGRAM_WRITES * (1 - written / max(stable, 1))
        sizes = len(prompt), received, stable, writes, WRITER_REASONING
        self.prompts.append(prompt)
        self.requests.append(ExpectedRequest(self.run.runtime.models[role], *sizes))
        if is_rewrite or SEARCH in request:
            raise Rejected("unreadable")
        return Reply("Try another approach.\nRating: 50")

    async def effect(self, name: str, *arguments: Any) -> Any:
        return json.loads(dumps(self.start)) if name == EVALUATE else ""


def _change_a_line(program: Artifact, random: Random) -> Diff:
    """Edit the longest file, since a model keeps to the part of a folder that decides the score."""
    name = max(program, key=lambda name: len(program[name]))
    lines = (FIRST_PROGRAM if program.is_blank else program[name]).split("\n")
    lines[random.randrange(len(lines))] += " " * random.randint(1, 9)
    return Diff({name: "\n".join(lines)}, base=program.id)
