"""Eevee: a router and expert prompts that evolve in turns."""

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
from evograft.core.settings import whole
from evograft.core.steps import Step, StepOutcome
from evograft.core.task import Rollout
from evograft.core.text import one_line
from evograft.methods.base import Method, MethodParts, TaskProblem
from evograft.methods.prompts.gepa import count_wins, sample_by_wins
from evograft.methods.routine import (
    Proposal,
    Routine,
    Scores,
    collect_scores,
    mean_score,
    select_scores,
    total_gain,
)
from evograft.operators.reflect import SHOWN_CHARS
from evograft.search.routine import together

Routes = Mapping[int, int]
"""The expert that each task is sent to."""

ROUTE = "route"
WINDOW, LEAST_GAIN, TEMPERATURE = 3, 0.005, 0.1
POOL_SHARE, FINAL_SHARE = 0.3, 0.8  # of a budget, by which the first two stages have to be over
LONGEST_ROUTER = 20_000
_OPENING = "Send each input to the expert that is likeliest to get it right."
_MUTATE = "Write a variation of these instructions that may work better."
_REFLECT = (
    "An assistant worked from the instructions above, on the cases above. Write better "
    "instructions. They may specialise in one kind of input."
)
_REROUTE = (
    "A router worked from the instructions above, and sent these inputs to the wrong expert. "
    "Write better instructions, which say what kinds of input each expert should get."
)
MinibatchEval = Callable[[Artifact], Awaitable[tuple[float, str]]]
"""A text's total on a minibatch, and the cases to reflect on."""


def choose_covering(rows: Sequence[Scores], count: int) -> list[int]:
    """Greedily by what each adds to the best so far on each task. A short pool is used again."""
    chosen: list[int] = []
    covered: dict[int, float] = {}

    def worth(n: int) -> tuple[float, int, float]:
        added = sum(max(0, reward - covered.get(task, 0)) for task, reward in rows[n].items())
        return added, -chosen.count(n), mean_score(rows[n])

    for _ in range(count):
        chosen.append(best := max(range(len(rows)), key=worth))
        covered |= {task: max(reward, covered.get(task, 0)) for task, reward in rows[best].items()}
    return chosen


def routed_scores(routes: Routes, experts: Sequence[Scores]) -> dict[int, float]:
    return {task: experts[n][task] for task, n in routes.items() if task in experts[n]}


def balance(routes: Routes, experts: int) -> float:
    loads = Counter(routes.values())
    distance = sum(abs(loads[n] / max(1, len(routes)) - 1 / experts) for n in range(experts)) / 2
    return (len(loads) / experts + 1 - distance / (1 - 1 / experts)) / 2


def consistency(routes: Routes, prompts: Sequence[Scores]) -> float:
    """High if each expert's tasks are solved by the same prompts, and other experts' are not."""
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
    """As `progress` goes from 0 to 1, accuracy goes from 0.6 of the score to all of it."""
    other = 0.2 * (1 - progress)
    shape = consistency(routes, prompts) + balance(routes, len(experts))
    return (1 - 2 * other) * mean_score(routed_scores(routes, experts)) + other * shape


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
    stage: str = "pool"
    step: int = 0
    prompts: list[Proposal] = field(default_factory=list)  # the first stage's pool
    pools: list[list[Proposal]] = field(default_factory=list)  # each expert's, itself first
    routers: list[Proposal] = field(default_factory=list)  # the one in use first
    opening: Artifact = field(default_factory=lambda: Artifact({}))  # this phase's first router
    gains: list[float] = field(default_factory=list)
    rewards: dict[str, dict[int, float]] = field(default_factory=dict)
    routes: dict[str, dict[int, int]] = field(default_factory=dict)


async def routing(step: Step, context: OperatorContext) -> StepOutcome:
    text = context.tasks[step.tasks[0]].prompt
    expert, fault = await route(step.artifact[ROUTER], step.inputs["experts"], text, context)
    return StepOutcome(detail=fault, notes={ROUTE: str(expert)})


class Eevee(Routine[EeveeState]):
    async def begin(self) -> None:
        self.set_aside(self.settings.validation)
        self.state.prompts = [self.start]
        self.admit(self.start, await self._rewards(self.start.artifact, self.validation))

    async def turn(self) -> None:
        state, settings = self.state, self.settings
        if state.stage == "pool":
            await self.catch_rejection(self._evolve(state.prompts, self.validation, self._sample()))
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
            gain = await (
                self.catch_rejection(self._router_step()) if routers else self._expert_pass()
            )
            state.gains.append(gain or 0.0)
            state.step += 1 if routers else settings.experts
            if len(state.gains) >= WINDOW and sum(state.gains[-WINDOW:]) < LEAST_GAIN:
                state.stage, state.gains = "experts" if routers else "router", []
                state.opening = state.routers[0].artifact
        return None

    def _progress(self) -> float:
        """Through the second stage."""
        by_budget = (self.budget_used - POOL_SHARE) / (FINAL_SHARE - POOL_SHARE)
        steps = self.settings.steps
        return min(1.0, max(self.state.step / steps if steps else 1.0, by_budget))

    async def _choose_experts(self) -> None:
        state = self.state
        rows = [self._known(each.artifact, self.validation) for each in state.prompts]
        state.pools = [[state.prompts[n]] for n in choose_covering(rows, self.settings.experts)]
        lines = [_OPENING]
        for number, (expert,) in enumerate(state.pools, 1):
            own = (
                line for c in list_changes(self.start.artifact, expert.artifact) for line in c.added
            )
            told = one_line(" ".join(own), SHOWN_CHARS // 2) or "nothing special"
            lines.append(f"Expert {number} was told: {told}")
        state.opening = Artifact({ROUTER: "\n".join(lines)})
        state.routers = [self.propose(Proposal(Artifact({})), state.opening, ROUTER)]
        state.stage, state.step = "router", 0
        await self._take_stock(state.routers[0])

    async def _take_stock(self, cause: Proposal) -> None:
        """Offers the router and the experts, as they now stand, as the result."""
        state = self.state
        texts = {
            expert_key(n): p[0].artifact[self.problem.default_key]
            for n, p in enumerate(state.pools)
        }
        recipe = self.problem.make_solver_artifact({**state.routers[0].artifact, **texts})
        self.admit(replace(cause, artifact=recipe), await self._system())

    async def _system(self) -> dict[int, float]:
        routes = await self._routes(self.state.routers[0].artifact, self.validation)
        rows = await together(
            self._rewards(pool[0].artifact, _sent(routes, n))
            for n, pool in enumerate(self.state.pools)
        )
        return routed_scores(routes, rows)

    # Experts

    async def _expert_pass(self) -> float:
        state, size = self.state, self.settings.minibatch
        router, before = state.routers[0].artifact, mean_score(await self._system())
        tasks = await self._routes(router, self.validation)
        lessons = await self._routes(router, self._sample(2 * size * len(state.pools)))
        found = await together(
            self.catch_rejection(self._evolve(pool, _sent(tasks, n), _sent(lessons, n)[:size]))
            for n, pool in enumerate(state.pools)
            if _sent(tasks, n) and _sent(lessons, n)
        )
        after, accepted = mean_score(await self._system()), [each for each in found if each]
        if accepted or after > (self.status.score or 0):
            await self._take_stock([state.routers[0], *accepted][-1])
        return after - before

    async def _evolve(
        self, pool: list[Proposal], tasks: Sequence[int], batch: Sequence[int]
    ) -> Proposal | None:
        """One step on a pool of prompts, which is left with its best first."""
        shown: list[Rollout] = []

        async def trial(artifact: Artifact) -> tuple[float, str]:
            shown[:] = await self.run(artifact, batch)
            wrong = any(each.reward < 1 for each in shown)
            return sum(each.reward for each in shown), self.cases(shown) if wrong else ""

        rows = [await self._rewards(each.artifact, tasks) for each in pool]
        parent = pool[sample_by_wins(rows, self.random)]
        pool.sort(key=lambda each: -mean_score(self._known(each.artifact, tasks)))
        artifact = await self._vary(
            parent.artifact, self.problem.default_key, trial, _REFLECT, self.check
        )
        self.refuse_copying(parent.artifact, artifact, shown)
        child = self.propose(parent, artifact, "expert")
        scores = await self._rewards(artifact, tasks)
        evidence = f"{mean_score(scores):.3f} on its {len(scores)} validation tasks"
        if total_gain(scores, self._known(self.start.artifact, tasks)) <= 0:
            self.reject(child, f"{evidence}, which is no better than the start")
        elif any(all(row.get(n, 0) >= reward for n, reward in scores.items()) for row in rows):
            self.reject(child, f"{evidence}, and another is as good on each")
        else:
            self.keep(child, evidence)
            self._add(child, pool, tasks)
            return child
        return None

    def _add(self, child: Proposal, pool: list[Proposal], tasks: Sequence[int]) -> None:
        """A full pool loses the prompt that is the best on the fewest tasks, but never its best."""
        pool.append(child)
        pool.sort(key=lambda each: -mean_score(self._known(each.artifact, tasks)))
        if len(pool) > self.settings.pool_size:
            won = count_wins([self._known(each.artifact, tasks) for each in pool])
            del pool[min(range(1, len(pool)), key=lambda n: (won.get(n, 0), -n))]

    async def _vary(
        self, parent: Artifact, key: str, trial: MinibatchEval, order: str, check: ArtifactCheck
    ) -> Artifact:
        """Mutates, reflects on the mutant's minibatch, and keeps the better of the two."""
        mutant = parent
        with suppress(Rejected):
            mutant = await self.rewrite(parent, key, _shown(parent[key]), _MUTATE, check=check)
        total, cases = await trial(mutant)
        try:
            if not cases:
                raise Rejected("no_change", "the minibatch had no failure to learn from")
            mended = await self.rewrite(mutant, key, _shown(mutant[key]), cases, order, check=check)
        except Rejected:
            if mutant == parent:
                raise
            return mutant
        return mended if mutant == parent or (await trial(mended))[0] >= total else mutant

    # The router

    async def _router_step(self) -> float:
        state, batch = self.state, self._sample()
        experts = [pool[0].artifact for pool in state.pools]
        rows = [await self._rewards(each, self.validation) for each in experts]
        solved = [await self._rewards(each, batch) for each in experts]
        order = sorted(range(len(experts)), key=lambda n: -mean_score(rows[n]))
        targets = {task: max(order, key=lambda n: solved[n].get(task, 0)) for task in batch}

        async def trial(router: Artifact) -> tuple[float, str]:
            routes = await self._routes(router, batch)
            found = routed_scores(routes, solved)
            wrong = [task for task in found if found[task] < solved[targets[task]].get(task, 0)]
            cases = (self._misrouted(task, routes[task], targets[task]) for task in wrong)
            return sum(found.values()), "\n\n".join(cases)

        prompts = [self._known(each.artifact, self.validation) for each in state.prompts] + rows

        def score(router: Artifact) -> float:
            routes = {n: to for n, to in state.routes[router.id].items() if n in self.validation}
            return router_score(routes, rows, prompts, self._progress())

        scores = [score(each.artifact) for each in state.routers]
        weights = [math.exp((each - max(scores)) / TEMPERATURE) for each in scores]
        (parent,) = self.random.choices(state.routers, weights)
        artifact = await self._vary(parent.artifact, ROUTER, trial, _REROUTE, _check_router)
        child = self.propose(parent, artifact, ROUTER)
        await self._routes(artifact, self.validation)
        before = score(state.routers[0].artifact)
        if score(artifact) <= score(state.opening):
            self.reject(child, f"{score(artifact):.3f} against {score(state.opening):.3f}")
            return 0.0
        ranked = sorted([*state.routers, child], key=lambda each: -score(each.artifact))
        state.routers, gain = ranked[: self.settings.pool_size], score(ranked[0].artifact) - before
        await self._take_stock(child)
        return gain

    def _misrouted(self, task: int, sent: int, target: int) -> str:
        text = one_line(self.problem.tasks[task].prompt, SHOWN_CHARS).replace("</case>", "< /case>")
        return f"<case>\nInput: {text}\nSent to: {sent + 1}\nRight expert: {target + 1}\n</case>"

    # What has been measured is never paid for again.

    def _sample(self, count: int | None = None) -> list[int]:
        tasks = self.training
        return self.random.sample(tasks, min(count or self.settings.minibatch, len(tasks)))

    def _known(self, prompt: Artifact, tasks: Sequence[int]) -> dict[int, float]:
        return select_scores(self.state.rewards.setdefault(prompt.id, {}), tasks)

    async def _rewards(self, prompt: Artifact, tasks: Sequence[int]) -> dict[int, float]:
        known = self.state.rewards.setdefault(prompt.id, {})
        known |= collect_scores(
            await self.run(prompt, [task for task in tasks if task not in known])
        )
        return select_scores(known, tasks)

    async def _routes(self, router: Artifact, tasks: Sequence[int]) -> dict[int, int]:
        known = self.state.routes.setdefault(router.id, {})
        told = {"experts": self.settings.experts}
        wanted = [task for task in tasks if task not in known]
        found = await self.run_steps([Step(ROUTE, router, (task,), inputs=told) for task in wanted])
        known |= {n: int(o.notes[ROUTE]) for n, o in zip(wanted, found, strict=True) if o.notes}
        if faults := [each.detail for each in found if each.notes and each.detail]:
            self.remark(f"The router was unreadable on {len(faults)} of {len(found)}: {faults[0]}")
        return {task: known[task] for task in tasks if task in known}


def _sent(routes: Mapping[int, int], expert: int) -> list[int]:
    return [task for task, to in routes.items() if to == expert]


def _shown(text: str) -> str:
    return f"<instructions>\n{text}\n</instructions>"


def _check_router(router: Artifact) -> None:
    if router.size > LONGEST_ROUTER:
        raise Rejected("too_long", f"a router may have up to {LONGEST_ROUTER:,} characters")


def assemble(problem: TaskProblem) -> MethodParts:
    wrapper = RouterSolver(problem.agent_model or problem.model)
    return Eevee(problem, EeveeState()).parts({ROUTE: routing}, wrapper=wrapper)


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
