"""GEPA: mutates and merges, by reflection, the candidates that are each best on some task."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations, zip_longest
from random import Random

from evograft.core.artifact import Artifact
from evograft.core.steps import Step
from evograft.core.task import Rollout
from evograft.methods import (
    Method,
    Proposal,
    Routine,
    collect_scores,
    mean_score,
    total_gain,
    whole,
)
from evograft.methods.base import MethodParts, TaskProblem
from evograft.methods.routine import EpochSampler, Scores
from evograft.operators import ProposeOperator

_REFLECT = (
    "An assistant worked from the instructions above, on the cases above. Write better "
    "instructions. Work out what the task is and the form that answers take. Put in the facts and "
    "strategies that the cases and their feedback reveal, since the assistant will not see them."
)

PROPOSE = "propose"
MERGE_TASKS = 5  # a merge is first tried on this many validation tasks


@dataclass(frozen=True)
class GepaSettings:
    minibatch: int = whole(3)
    validation: int | None = whole(None)
    merges: int = whole(0, low=0)
    in_flight: int = whole(3)


@dataclass
class GepaCandidate:
    proposal: Proposal
    scores: dict[int, float]
    ancestors: set[int] = field(default_factory=set)  # indexes into the pool
    rewrites: int = 0  # picks the next component to rewrite, in rotation
    heir: int | None = None  # the index of a child that is being validated
    children: int = 0  # the number that have passed their minibatch


@dataclass
class GepaState:
    pool: list[GepaCandidate] = field(default_factory=list)
    deck: EpochSampler = field(default_factory=EpochSampler)
    perfect: int = 0  # training tasks in a row that were answered perfectly
    merge_due: bool = False
    merges: int = 0
    merged: set[str] = field(default_factory=set)  # the ids of the merges that were tried


def count_wins(rows: Sequence[Scores]) -> dict[int, int]:
    """Count the tasks on which each row is best, ties included. Omit rows that only share wins."""
    top: dict[int, float] = {}
    for row in rows:
        for task, reward in row.items():
            top[task] = max(reward, top.get(task, reward))
    won = {n: [task for task in row if row[task] == top[task]] for n, row in enumerate(rows)}
    winners = Counter(task for tasks in won.values() for task in tasks)
    for number in sorted(won, key=lambda n: mean_score(rows[n])):
        if all(winners[task] > 1 for task in won[number]):
            winners.subtract(won.pop(number))
    return {number: len(tasks) for number, tasks in won.items()} or {0: 1}


def sample_by_wins(rows: Sequence[Scores], random: Random) -> int:
    """Pick a row of the Pareto frontier, in proportion to the tasks on which it is best."""
    counts = count_wins(rows)
    return random.choices([*counts], [*counts.values()])[0]


def merge_components(base: Artifact, better: Artifact, other: Artifact) -> Artifact:
    """Take each component from the parent that changed it, or from `better` if both did."""
    texts = {
        key: other.get(key) if better.get(key) == base.get(key) else better.get(key)
        for key in {*better, *other}
    }
    return Artifact({key: text for key, text in texts.items() if text is not None})


class Gepa(Routine[GepaState]):
    needs_reflector = False

    async def begin(self) -> None:
        self.set_aside(self.settings.validation)
        await self._add_to_pool(self.start, [])

    async def turn(self) -> None:
        state = self.state
        due, state.merge_due = state.merge_due and state.merges < self.settings.merges, False
        if due and (found := self._find_merge()):
            await self._merge(*found)
        else:
            index = sample_by_wins([each.scores for each in state.pool], self.random)
            await self._mutate(state.pool[index].heir or index)

    async def _mutate(self, index: int) -> None:
        state, candidate = self.state, self.state.pool[index]
        parent, children = candidate.proposal, candidate.children

        def overtaken() -> bool:
            """Whether a sibling passed first. Unless they can merge, it is the better parent."""
            return candidate.children > children and not self.settings.merges

        batch = state.deck.next_batch(self.settings.minibatch, self.training, self.random)
        rollouts = await self.run(parent.artifact, batch)
        if all(each.reward == 1 for each in rollouts):
            state.perfect += len(rollouts)
            if state.perfect >= 2 * len(self.training):
                self.end("solved")
            return
        state.perfect = 0
        if overtaken():
            return
        child = self.propose(parent, await self._reflect(candidate, rollouts), "reflect")
        child_rollouts = [] if overtaken() else await self.run(child.artifact, batch)
        if overtaken():
            self.reject(child, "another child of its parent passed first", "stale")
        elif (gain := total_gain(collect_scores(child_rollouts), collect_scores(rollouts))) <= 0:
            self.reject(child, f"{gain:+.3g} on its parent's minibatch of {len(batch)}")
        else:
            candidate.children += 1
            await self._add_to_pool(child, [index])
            state.merge_due = True

    async def _reflect(self, candidate: GepaCandidate, rollouts: list[Rollout]) -> Artifact:
        parent = candidate.proposal.artifact
        if not self.problem.has_reflector:
            worst = min(rollouts, key=lambda each: each.reward)
            diff = (await self.run_step(Step(PROPOSE, parent, evidence=(worst,)))).diff
            self.check(child := parent.apply(diff) if diff else parent)
            return child
        keys = [*self.problem.strategy.initial()] or [self.problem.default_key]
        key = keys[candidate.rewrites % len(keys)]
        candidate.rewrites += 1
        part = f' part="{key}"' if len(keys) > 1 else ""
        shown = f"<instructions{part}>\n{parent.get(key, '')}\n</instructions>"
        child = await self.rewrite(parent, key, shown, self.cases(rollouts), _REFLECT)
        self.refuse_copying(parent, child, rollouts)
        return child

    async def _add_to_pool(self, proposal: Proposal, parents: list[int]) -> None:
        """Validate a proposal and add it to the pool.

        While it is validated it is sampled in its parent's place, since otherwise the proposals in
        flight would all be siblings.
        """
        pool = self.state.pool
        ancestors = set(parents).union(*(pool[n].ancestors for n in parents))
        rewrites = max((pool[n].rewrites for n in parents), default=0)
        pool.append(candidate := GepaCandidate(proposal, {}, ancestors, rewrites))
        index, parent = len(pool) - 1, pool[parents[0] if parents else 0]
        parent.heir = index
        candidate.scores = await self.validate(proposal.artifact)
        parent.heir = None if parent.heir == index else parent.heir
        self.admit(proposal, candidate.scores)

    def _find_merge(self) -> tuple[int, int, Artifact] | None:
        """Return two unrelated candidates of the frontier, the better first, and their merge."""
        pool = self.state.pool
        means = [mean_score(each.scores) for each in pool]
        known = self.state.merged | {each.proposal.artifact.id for each in pool}
        frontier = sorted(count_wins([each.scores for each in pool]), key=lambda n: -means[n])
        pairs = [*combinations(frontier, 2)]
        for a, b in self.random.sample(pairs, len(pairs)):
            if a in pool[b].ancestors or b in pool[a].ancestors:
                continue
            for base in sorted(pool[a].ancestors & pool[b].ancestors, reverse=True):
                child = merge_components(*(pool[n].proposal.artifact for n in (base, a, b)))
                if pool[base].scores and means[base] <= means[b] and child.id not in known:
                    return a, b, child
        return None

    async def _merge(self, a: int, b: int, artifact: Artifact) -> None:
        """Try a merge on tasks where each parent wins and where they tie, and then validate it."""
        state, parents = self.state, [self.state.pool[n].scores for n in (a, b)]
        state.merged.add(artifact.id)
        self.check(artifact)
        child = self.propose(state.pool[a].proposal, artifact, "merge")
        shared = sorted(parents[0].keys() & parents[1].keys())
        gaps = {n: parents[0][n] - parents[1][n] for n in self.random.sample(shared, len(shared))}
        groups = [[n for n, gap in gaps.items() if (gap > 0) - (gap < 0) == s] for s in (1, -1, 0)]
        tasks = [n for n in chain(*zip_longest(*groups)) if n is not None][:MERGE_TASKS]
        scores = collect_scores(await self.run(artifact, tasks))
        if (gain := min(total_gain(scores, each) for each in parents)) < 0:
            self.reject(child, f"{gain:+.3g} against its better parent on {len(tasks)} tasks")
            return
        state.merges += 1
        await self._add_to_pool(child, [a, b])


def assemble(problem: TaskProblem) -> MethodParts:
    routine = Gepa(problem, GepaState())
    routine.in_flight = problem.settings.in_flight
    plain = {} if problem.has_reflector else {PROPOSE: ProposeOperator(problem.strategy)}
    return routine.parts(plain)


METHOD = Method(
    evolves="one prompt or several, each rewritten whole",
    feedback="rewards, feedback and traces on a few tasks at a time",
    pick_when="your scorer explains itself, and the prompt needs rewriting more than additions",
    departures=(
        "Three proposals are in flight. A child that is being validated is drawn for its parent.",
        "Unless merges are on, a proposal is dropped if a sibling passes its minibatch first.",
        "Every call counts against the budget, reflections too.",
        "A rewrite that changes nothing or only copies an answer is not measured.",
        "It stops once two passes over the training tasks were perfect.",
    ),
    settings=GepaSettings,
    on_tasks=assemble,
)
