"""Eevee: evolves a router and expert prompts in alternation."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations
from statistics import fmean

from evograft.agents.solvers import ROUTER, RouterSolver, expert_key, route
from evograft.core.artifact import Artifact
from evograft.core.errors import Rejected
from evograft.core.merge import list_changes
from evograft.core.protocols import ArtifactCheck, OperatorContext
from evograft.core.steps import Step, StepOutcome
from evograft.core.task import Rollout
from evograft.core.text import one_line
from evograft.methods import (
    Method,
    Proposal,
    Routine,
    collect_scores,
    mean_score,
    together,
    total_gain,
    whole,
)
from evograft.methods.base import MethodParts, TaskProblem
from evograft.methods.prompts.gepa import count_wins, sample_by_wins
from evograft.methods.routine import Scores, select_scores
from evograft.operators.reflect import SHOWN_CHARS

_FIRST_ROUTER = "Send each input to the expert that is likeliest to get it right."
_MUTATE = "Write a variation of these instructions that may work better."
_REFLECT = (
    "An assistant worked from the instructions above, on the cases above. Write better "
    "instructions. They may specialise in one kind of input."
)
_REROUTE = (
    "A router worked from the instructions above, and sent these inputs to the wrong expert. "
    "Write better instructions, which say what kinds of input each expert should get."
)

ROUTE = "route"
WINDOW, MIN_GAIN = 3, 0.005  # a phase ends once this many steps in a row gain less than this
TEMPERATURE = 0.1  # of the softmax that picks a parent router
POOL_SHARE, FINAL_SHARE = 0.3, 0.8  # the shares of a budget by which the first two stages end
MAX_ROUTER_CHARS = 20_000

Routes = Mapping[int, int]
"""The expert that each task is sent to."""
MinibatchEval = Callable[[Artifact], Awaitable[tuple[float, str]]]
"""Returns an artifact's total reward on a minibatch, and the cases to reflect on."""


def choose_covering(rows: Sequence[Scores], count: int) -> list[int]:
    """Choose rows greedily, by their gain over the best so far on each task. Rows may repeat."""
    chosen: list[int] = []
    covered: dict[int, float] = {}

    def rank(n: int) -> tuple[float, int, float]:
        added = sum(max(0, reward - covered.get(task, 0)) for task, reward in rows[n].items())
        return added, -chosen.count(n), mean_score(rows[n])

    for _ in range(count):
        chosen.append(best := max(range(len(rows)), key=rank))
        covered |= {task: max(reward, covered.get(task, 0)) for task, reward in rows[best].items()}
    return chosen


def routed_scores(routes: Routes, experts: Sequence[Scores]) -> dict[int, float]:
    return {task: experts[n][task] for task, n in routes.items() if task in experts[n]}


def balance(routes: Routes, experts: int) -> float:
    """Score from 0 to 1 how many experts are used, and how evenly."""
    loads = Counter(routes.values())
    distance = sum(abs(loads[n] / max(1, len(routes)) - 1 / experts) for n in range(experts)) / 2
    return (len(loads) / experts + 1 - distance / (1 - 1 / experts)) / 2


def consistency(routes: Routes, prompts: Sequence[Scores]) -> float:
    """Score high if the same prompts solve each expert's tasks, and others solve the rest."""
    groups: dict[int, list[list[float]]] = {}
    for task, expert in routes.items():
        groups.setdefault(expert, []).append([row.get(task, 0.0) for row in prompts])
    centres = {n: [*map(fmean, zip(*group, strict=True))] for n, group in groups.items()}
    inner = [_distance(each, centres[n]) for n, group in groups.items() for each in group]
    outer = [_distance(*pair) for pair in combinations(centres.values(), 2)]
    return (1 - fmean(inner or [1]) + fmean(outer or [0])) / 2


def router_score(
    routes: Routes, experts: Sequence[Scores], prompts: Sequence[Scores], progress: float
) -> float:
    """Mix accuracy, consistency and balance. Accuracy's weight goes from 0.6 to 1 by `progress`."""
    weight = 0.2 * (1 - progress)
    structure = consistency(routes, prompts) + balance(routes, len(experts))
    return (1 - 2 * weight) * mean_score(routed_scores(routes, experts)) + weight * structure


def _distance(one: Sequence[float], other: Sequence[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(one, other, strict=True))


@dataclass(frozen=True)
class EeveeSettings:
    experts: int = whole(4, low=2, high=100)
    pool_steps: int = whole(10)
    steps: int = whole(150, low=0)
    final_steps: int = whole(60, low=0)
    minibatch: int = whole(5)
    pool_size: int = whole(6, low=2)
    validation: int | None = whole(None)


@dataclass
class EeveeState:
    stage: str = "pool"  # then "router" and "experts" in alternation, and then "final"
    step: int = 0
    prompts: list[Proposal] = field(default_factory=list)  # the first stage's pool
    pools: list[list[Proposal]] = field(default_factory=list)  # by expert, the best first
    routers: list[Proposal] = field(default_factory=list)  # the best first
    opening: Artifact = field(default_factory=lambda: Artifact({}))  # this phase's first router
    gains: list[float] = field(default_factory=list)  # of this phase's steps
    rewards: dict[str, dict[int, float]] = field(default_factory=dict)  # cached by prompt id
    routes: dict[str, dict[int, int]] = field(default_factory=dict)  # cached by router id


async def route_task(step: Step, context: OperatorContext) -> StepOutcome:
    text = context.tasks[step.tasks[0]].prompt
    expert, error = await route(step.artifact[ROUTER], step.inputs["experts"], text, context)
    return StepOutcome(detail=error, notes={ROUTE: str(expert)})


class Eevee(Routine[EeveeState]):
    async def begin(self) -> None:
        self.set_aside(self.settings.validation)
        self.state.prompts = [self.start]
        self.admit(self.start, await self._rewards(self.start.artifact, self.validation))

    async def turn(self) -> None:
        state, settings = self.state, self.settings
        if state.stage == "pool":
            batch = self.sample(settings.minibatch)
            await self.catch_rejection(self._evolve(state.prompts, self.validation, batch))
            state.step += 1
            if state.step >= settings.pool_steps or self.budget_used >= POOL_SHARE:
                await self._choose_experts()
        elif state.stage == "final":
            if state.step >= settings.final_steps:
                return self.end()
            await self._expert_pass()
            state.step += 1
        elif self._progress() >= 1:
            state.stage, state.step = "final", 0
        else:
            routers = state.stage == "router"
            step = self.catch_rejection(self._router_step()) if routers else self._expert_pass()
            gain = await step
            state.gains.append(gain or 0.0)
            state.step += 1 if routers else settings.experts
            if len(state.gains) >= WINDOW and sum(state.gains[-WINDOW:]) < MIN_GAIN:
                state.stage, state.gains = "experts" if routers else "router", []
                state.opening = state.routers[0].artifact
        return None

    def _progress(self) -> float:
        """Return how far the second stage has come, from 0 to 1, by steps or by budget."""
        by_budget = (self.budget_used - POOL_SHARE) / (FINAL_SHARE - POOL_SHARE)
        steps = self.settings.steps
        return min(1.0, max(self.state.step / steps if steps else 1.0, by_budget))

    async def _choose_experts(self) -> None:
        state = self.state
        rows = [self._cached(each.artifact, self.validation) for each in state.prompts]
        state.pools = [[state.prompts[n]] for n in choose_covering(rows, self.settings.experts)]
        lines = [_FIRST_ROUTER]
        for number, (expert,) in enumerate(state.pools, 1):
            changes = list_changes(self.start.artifact, expert.artifact)
            own = (line for change in changes for line in change.added)
            told = one_line(" ".join(own), SHOWN_CHARS // 2) or "nothing special"
            lines.append(f"Expert {number} was told: {told}")
        state.opening = Artifact({ROUTER: "\n".join(lines)})
        state.routers = [self.propose(Proposal(Artifact({})), state.opening, ROUTER)]
        state.stage, state.step = "router", 0
        await self._admit_current(state.routers[0])

    async def _admit_current(self, cause: Proposal) -> None:
        """Validate the current router with the current experts, and admit them as one artifact."""
        state, key = self.state, self.problem.default_key
        texts = {expert_key(n): pool[0].artifact[key] for n, pool in enumerate(state.pools)}
        artifact = self.problem.make_solver_artifact({**state.routers[0].artifact, **texts})
        self.admit(replace(cause, artifact=artifact), await self._validate_current())

    async def _validate_current(self) -> dict[int, float]:
        routes = await self._routes(self.state.routers[0].artifact, self.validation)
        rows = await together(
            self._rewards(pool[0].artifact, _tasks_for(routes, n))
            for n, pool in enumerate(self.state.pools)
        )
        return routed_scores(routes, rows)

    # Experts

    async def _expert_pass(self) -> float:
        """Evolve each expert once, on the tasks that it is sent. Return the validation gain."""
        state, size = self.state, self.settings.minibatch
        router, before = state.routers[0].artifact, mean_score(await self._validate_current())
        tasks = await self._routes(router, self.validation)
        samples = await self._routes(router, self.sample(2 * size * len(state.pools)))
        children = await together(
            self.catch_rejection(self._evolve(pool, own_tasks, batch))
            for n, pool in enumerate(state.pools)
            if (own_tasks := _tasks_for(tasks, n)) and (batch := _tasks_for(samples, n)[:size])
        )
        accepted = [child for child in children if child]
        after = mean_score(await self._validate_current())
        if accepted or after > (self.status.score or 0):
            await self._admit_current([state.routers[0], *accepted][-1])
        return after - before

    async def _evolve(
        self, pool: list[Proposal], tasks: Sequence[int], batch: Sequence[int]
    ) -> Proposal | None:
        """Make one child in a pool of prompts, and return it if it is kept. Sort the pool."""
        shown: list[Rollout] = []

        async def evaluate(artifact: Artifact) -> tuple[float, str]:
            shown[:] = await self.run(artifact, batch)
            wrong = any(each.reward < 1 for each in shown)
            return sum(each.reward for each in shown), self.cases(shown) if wrong else ""

        rows = [await self._rewards(each.artifact, tasks) for each in pool]
        parent = pool[sample_by_wins(rows, self.random)]
        pool.sort(key=lambda each: -mean_score(self._cached(each.artifact, tasks)))
        key = self.problem.default_key
        artifact = await self._vary(parent.artifact, key, evaluate, _REFLECT, self.check)
        self.refuse_copying(parent.artifact, artifact, shown)
        child = self.propose(parent, artifact, "expert")
        scores = await self._rewards(artifact, tasks)
        evidence = f"{mean_score(scores):.3f} on its {len(scores)} validation tasks"
        if total_gain(scores, self._cached(self.start.artifact, tasks)) <= 0:
            self.reject(child, f"{evidence}, which is no better than the start")
        elif any(all(row.get(n, 0) >= reward for n, reward in scores.items()) for row in rows):
            self.reject(child, f"{evidence}, and another is as good on each")
        else:
            self.keep(child, evidence)
            self._add_to_pool(child, pool, tasks)
            return child
        return None

    def _add_to_pool(self, child: Proposal, pool: list[Proposal], tasks: Sequence[int]) -> None:
        """Add a child. A full pool drops the prompt with the fewest wins, but never its first."""
        pool.append(child)
        pool.sort(key=lambda each: -mean_score(self._cached(each.artifact, tasks)))
        if len(pool) > self.settings.pool_size:
            won = count_wins([self._cached(each.artifact, tasks) for each in pool])
            del pool[min(range(1, len(pool)), key=lambda n: (won.get(n, 0), -n))]

    async def _vary(
        self,
        parent: Artifact,
        key: str,
        evaluate: MinibatchEval,
        request: str,
        check: ArtifactCheck,
    ) -> Artifact:
        """Mutate, then revise by reflection on a minibatch, and return the better of the two."""

        async def rewrite(old: Artifact, *paragraphs: str) -> Artifact:
            shown = f"<instructions>\n{old[key]}\n</instructions>"
            return await self.rewrite(old, key, shown, *paragraphs, check=check)

        mutant = parent
        with suppress(Rejected):
            mutant = await rewrite(parent, _MUTATE)
        total, cases = await evaluate(mutant)
        try:
            if not cases:
                raise Rejected("no_change", "the minibatch had no failure to learn from")
            revised = await rewrite(mutant, cases, request)
        except Rejected:
            if mutant == parent:
                raise
            return mutant
        return revised if mutant == parent or (await evaluate(revised))[0] >= total else mutant

    # The router

    async def _router_step(self) -> float:
        """Make one child router, and return the gain in the best router's score."""
        state, batch = self.state, self.sample(self.settings.minibatch)
        experts = [pool[0].artifact for pool in state.pools]
        rows = [await self._rewards(each, self.validation) for each in experts]
        solved = [await self._rewards(each, batch) for each in experts]
        order = sorted(range(len(experts)), key=lambda n: -mean_score(rows[n]))
        targets = {task: max(order, key=lambda n: solved[n].get(task, 0)) for task in batch}

        async def evaluate(router: Artifact) -> tuple[float, str]:
            routes = await self._routes(router, batch)
            found = routed_scores(routes, solved)
            wrong = [task for task in found if found[task] < solved[targets[task]].get(task, 0)]
            cases = (self._format_misrouted(task, routes[task], targets[task]) for task in wrong)
            return sum(found.values()), "\n\n".join(cases)

        prompts = [self._cached(each.artifact, self.validation) for each in state.prompts] + rows

        def score(router: Artifact) -> float:
            routes = {n: to for n, to in state.routes[router.id].items() if n in self.validation}
            return router_score(routes, rows, prompts, self._progress())

        scores = [score(each.artifact) for each in state.routers]
        weights = [math.exp((each - max(scores)) / TEMPERATURE) for each in scores]
        (parent,) = self.random.choices(state.routers, weights)
        artifact = await self._vary(parent.artifact, ROUTER, evaluate, _REROUTE, _check_router)
        child = self.propose(parent, artifact, ROUTER)
        await self._routes(artifact, self.validation)
        before = score(state.routers[0].artifact)
        if score(artifact) <= score(state.opening):
            self.reject(child, f"{score(artifact):.3f} against {score(state.opening):.3f}")
            return 0.0
        ranked = sorted([*state.routers, child], key=lambda each: -score(each.artifact))
        state.routers, gain = ranked[: self.settings.pool_size], score(ranked[0].artifact) - before
        await self._admit_current(child)
        return gain

    def _format_misrouted(self, task: int, sent: int, target: int) -> str:
        text = one_line(self.problem.tasks[task].prompt, SHOWN_CHARS).replace("</case>", "< /case>")
        return f"<case>\nInput: {text}\nSent to: {sent + 1}\nRight expert: {target + 1}\n</case>"

    # Cached measurements, so that none is paid for twice

    def _cached(self, prompt: Artifact, tasks: Sequence[int]) -> dict[int, float]:
        return select_scores(self.state.rewards.setdefault(prompt.id, {}), tasks)

    async def _rewards(self, prompt: Artifact, tasks: Sequence[int]) -> dict[int, float]:
        known = self.state.rewards.setdefault(prompt.id, {})
        missing = [task for task in tasks if task not in known]
        known |= collect_scores(await self.run(prompt, missing))
        return select_scores(known, tasks)

    async def _routes(self, router: Artifact, tasks: Sequence[int]) -> dict[int, int]:
        known = self.state.routes.setdefault(router.id, {})
        inputs = {"experts": self.settings.experts}
        wanted = [task for task in tasks if task not in known]
        steps = [Step(ROUTE, router, (task,), inputs=inputs) for task in wanted]
        found = await self.run_steps(steps)
        known |= {n: int(o.notes[ROUTE]) for n, o in zip(wanted, found, strict=True) if o.notes}
        if errors := [each.detail for each in found if each.notes and each.detail]:
            self.remark(f"The router was unreadable on {len(errors)} of {len(found)}: {errors[0]}")
        return {task: known[task] for task in tasks if task in known}


def _tasks_for(routes: Routes, expert: int) -> list[int]:
    return [task for task, to in routes.items() if to == expert]


def _check_router(router: Artifact) -> None:
    if router.size > MAX_ROUTER_CHARS:
        raise Rejected("too_long", f"a router may have up to {MAX_ROUTER_CHARS:,} characters")


def assemble(problem: TaskProblem) -> MethodParts:
    wrapper = RouterSolver(problem.agent_model or problem.model)
    return Eevee(problem, EeveeState()).parts({ROUTE: route_task}, wrapper=wrapper)


METHOD = Method(
    evolves="a router prompt and four expert prompts",
    feedback="rewards and feedback, and which expert solves what",
    pick_when="your inputs are of several kinds, and what helps one kind hurts another",
    departures=(
        "Under a budget, the first stage ends by 30% of it and the second by 80%.",
        "A router's unreadable reply gets one request to repair it, not three retries.",
        "Your start takes the place of the empty prompt.",
        "The first router quotes what each expert adds to the start.",
        "The result is the router and experts that did best together on the validation tasks.",
    ),
    settings=EeveeSettings,
    wrapper=lambda model, _: RouterSolver(model),
    on_tasks=assemble,
)
