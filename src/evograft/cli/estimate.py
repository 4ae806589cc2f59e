"""Predicts the requests of a run, and what they cost, without making one."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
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
from evograft.cli.output import say
from evograft.core.artifact import Artifact, Diff
from evograft.core.attachments import message_text
from evograft.core.chat import Message, Reply
from evograft.core.errors import EvograftError, InputError, Rejected
from evograft.core.evaluation import Evaluation
from evograft.core.protocols import OperatorContext
from evograft.core.serialization import dumps
from evograft.core.steps import DECIDE, EVALUATE, RunLimits, RunProgress, Step, StepOutcome
from evograft.core.task import Rollout, Task
from evograft.engine.final_eval import SEALED
from evograft.engine.run import Run
from evograft.evaluators.commands import CommandSolver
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

Scenario = Literal["expected", "uncached", "reasoning"]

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
        return (
            format_tool_prompt(instructions, prompt, tools)
            if tools
            else f"{instructions}\n\n{prompt}"
        )
    if not isinstance(agent, LLMAgent):
        return task.prompt
    if _works_in_a_folder(run):
        return agent.first_text(run.render(run.start), task)
    return "\n\n".join(map(message_text, agent.messages(run.render(run.start), task)))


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
        requests = app.list_requests(start, task)
    except InputError as error:  # a run may be meant to mend that
        say(f"Warning: {error}")
        return
    for request in requests:
        with suppress(EvograftError):  # the run will say what is wrong with it
            if isinstance(model := app.proxy.router.route(request)[0], Model):
                sent, writes = len(dumps(request.body)), bool(request.api.wire_format)
                yield ExpectedRequest(model, sent + growth * writes, REMARK_CHARS * writes)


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
