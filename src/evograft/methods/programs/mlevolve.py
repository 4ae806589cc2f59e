"""MLEvolve: Monte Carlo tree search over programs, with references across branches.

A worker keeps expanding its own latest child, which forms a *chain*. When the chain ends, a reward
is backpropagated and the worker selects a node again.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from random import Random

from evograft.core.artifact import Artifact
from evograft.core.errors import Rejected
from evograft.core.merge import format_diff
from evograft.core.parsing import declines_to_edit, states_keyword
from evograft.core.protocols import Operator, OperatorContext
from evograft.core.settings import real, whole
from evograft.core.steps import IDEA, PLAN, Note, Step, StepOutcome
from evograft.core.text import truncate
from evograft.methods.base import Method, ProgramParts, ProgramProblem
from evograft.operators.ask import unreadable_error
from evograft.operators.programs import ProgramWriter, recall_notes
from evograft.search.archive import (
    GRAFT,
    START,
    Archive,
    ArchiveOutput,
    Choice,
    MergedChild,
    Population,
    PopulationMember,
    sample_by_rank,
)
from evograft.strategies.program import has_search_replace

DRAFT, DEBUG, IMPROVE = "draft", "debug", "improve"
EVOLUTION, FUSION, AGGREGATION = "evolution", "fusion", "aggregation"
SUCCESS, NEUTRAL, REGRESSION, FIX = "success", "neutral", "regression", "fix"  # kinds of lesson
FROM_ARCHIVE = 1  # the `home` of a child that this archive requested
MAX_MISSES = 3  # children that may fail to beat a chain's best; one more ends the chain
CHAIN_DEBUGS, MAX_DEBUGS = 3, 20  # failed debugs in a row that end a chain, and that close a node
FIRST_C, LAST_C, C_STEP, C_HELD = 1.414, 0.5, 0.01, 45  # UCT's constant decays after C_HELD nodes
ENSEMBLE_AT = 0.85  # of the run, since a run that ends on its time limit has no time left for it
FUSION_CHANCE, MAX_REFERENCES, MAX_STEPS, MAX_AGGREGATIONS = 0.3, 5, 10, 2
RECALLED = 2  # notes in a prompt
PLAN_CHARS = PATCH_CHARS = 800
Ensembler = Callable[[Sequence[str]], str | None]
_PLANS = {"shown_notes": [PLAN]}

_STAGES = "its stages, from reading the input to giving the result"
_DRAFT = f"""\
Write a new solution with the current program's interface, by an approach that no earlier draft \
took. Work through {_STAGES}, one by one. Keep it simple: it will be refined."""
_DEBUG = "The current program fails. Find the cause of its error and mend that, keeping its plan."
_IMPROVE = f"Plan an improvement to the current program, in one to three of {_STAGES}."
_BOLD = "Small changes have stopped paying here, so plan a different technique, not new settings."
_EVOLUTION = "This line of work has stalled. Find what its steps show, and plan a way on from that."
_FUSION = "This line of work has stalled. Plan to bring in what works in the other programs."
_AGGREGATION = """\
Each other program is the best of one line of work, and all have stalled. Write a new solution, \
with the current program's interface, that joins their strengths."""
_PLAN_ONLY = "Give the plan in at most 150 words, with its reason. Write no code."
_FOLLOW = "Carry out the plan."
_REVIEW = """\
Review the current program before it runs. Look only for faults that would crash it or make its \
score false, such as a wrong call or using the answers that it is tested on. If it has none, reply \
APPROVED and nothing else. Otherwise mend them."""


@dataclass(frozen=True)
class MlEvolveSettings:
    drafts: int = whole(5, 1, 1_000)
    children: int = whole(3, 1, 1_000)
    top_children: int = whole(10, 1, 1_000)
    margin: float = real(0.0001, 0, 1e12)
    review: bool = True
    ensemble: int = whole(5, 0, 20)


@dataclass
class MctsNode:
    """A program's place and statistics in the tree.

    `champion` is the best node on the path to it. `misses` counts the failures to beat this node.
    """

    parent: int | None = None
    branch: int = START
    children: list[int] = field(default_factory=list)
    visits: int = 0
    reward: float = 0.0
    terminal: bool = False
    debugs: int = 0  # in a row, up to this node
    champion: int | None = None
    misses: int = 0


@dataclass
class MctsTree:
    """The tree of programs. Each child of the root begins a branch."""

    nodes: dict[int, MctsNode] = field(default_factory=dict)  # in order of arrival

    def __getitem__(self, number: int) -> MctsNode:
        return self.nodes[number]

    def add(self, number: int, parent: int | None) -> None:
        self.nodes[number] = node = MctsNode(parent)
        if parent is not None:
            self[parent].children.append(number)
            node.branch = self[parent].branch or number

    def branches(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for number, node in self.nodes.items():
            if number != START:
                found.setdefault(node.branch, []).append(number)
        return found

    def lineage(self, number: int | None) -> Iterator[int]:
        """Yield the node, its parent and so on, up to the root."""
        while number is not None:
            yield number
            number = self[number].parent

    def backpropagate(self, number: int, reward: float) -> None:
        for each in self.lineage(number):
            self[each].visits += 1
            self[each].reward += reward

    def uct(self, number: int, exploration: float) -> float:
        node = self[number]
        if not node.visits:
            return math.inf
        spread = math.log(self[node.parent or START].visits) / node.visits
        return node.reward / node.visits + exploration * math.sqrt(spread)

    def descend(
        self, exploration: float, expandable: Callable[[int], bool], locked: Collection[int]
    ) -> int | None:
        """Find the first expandable node on the path of highest UCT, backing out of dead ends."""
        stack = [START]
        while stack:
            if expandable(number := stack.pop()):
                return number
            children = [n for n in reversed(self[number].children) if n not in locked]
            stack += sorted(children, key=lambda child: self.uct(child, exploration))
        return None


@dataclass
class _MlEvolveArchiveState:
    tree: MctsTree = field(default_factory=MctsTree)
    expanding: list[int] = field(default_factory=list)  # the parent of each child in flight
    continuing: list[int] = field(default_factory=list)  # nodes whose chain goes on
    ensembles: list[int] = field(default_factory=list)
    cooled_from: int | None = None  # the size of the tree when exploration began to fall
    aggregations: int = 0
    pooled: bool = False  # whether ensembles were made at ENSEMBLE_AT


class MlEvolveArchive(Archive[_MlEvolveArchiveState]):
    """Selects nodes by UCT at first, and more and more from the best programs later in the run."""

    def __init__(self, settings: MlEvolveSettings, ensemble: Ensembler | None = None) -> None:
        self._settings, self._ensemble, self.state = settings, ensemble, _MlEvolveArchiveState()

    @property
    def tree(self) -> MctsTree:
        return self.state.tree

    def held(self) -> Collection[int]:
        return {*self.tree.nodes, *self.state.ensembles}

    def exploration(self) -> float:
        steps = len(self.tree.nodes) - (self.state.cooled_from or len(self.tree.nodes))
        return max(LAST_C, FIRST_C - C_STEP * steps)

    def choose(self, population: Population, random: Random) -> Choice | None:
        state, size = self.state, len(self.tree.nodes)
        if state.cooled_from is None and (size >= C_HELD or population.spent >= 0.3):
            state.cooled_from = size
        if choice := self._select(population, random):
            state.expanding.append(choice.parent)
        return choice and replace(choice, home=FROM_ARCHIVE)

    def _select(self, population: Population, random: Random) -> Choice | None:
        state, tree = self.state, self.tree
        if state.continuing:
            return _choose_expansion(tree, population, state.continuing.pop(0), random)
        if choice := _choose_aggregation(tree, population, state.aggregations):
            state.aggregations += 1
            return choice
        top = self.top(population)
        if random.random() < max(0.2, 1 - 4 * (population.spent - 0.5)) or not top:
            locked = {tree[number].branch for number in state.expanding}
            found = tree.descend(self.exploration(), partial(self._has_room, population), locked)
            if found is not None:
                return _choose_expansion(tree, population, found, random)
            if state.expanding:
                return None
        top = top or population.ranked(tree.nodes)[:1]  # every node is full: expand the best
        return _choose_expansion(
            tree, population, sample_by_rank(top, random), random, from_top=True
        )

    def _count_children(self, number: int) -> int:
        return len(self.tree[number].children) + self.state.expanding.count(number)

    def _has_room(self, population: Population, number: int) -> bool:
        limit = 1 if population[number].evaluation.failure else self._settings.children
        limit = self._settings.drafts if number == START else limit
        return self._count_children(number) < limit and not self.tree[number].terminal

    def top(self, population: Population) -> list[int]:
        """Return the best nodes that may have more children, with a cap for each branch."""
        size, cap = (5, 3) if population.spent < 0.7 else (3, 2)
        found: list[int] = []
        taken = Counter[int]()
        for number in _rank_working(population, self.tree.nodes.keys() - {START}):
            taken[branch := self.tree[number].branch] += 1
            if taken[branch] <= cap and len(found) < size:
                found.append(number)
        return [
            number for number in found if self._count_children(number) < self._settings.top_children
        ]

    def on_no_child(
        self, population: Population, choice: Choice, notes: Mapping[str, str]
    ) -> ArchiveOutput:
        if choice.home == FROM_ARCHIVE:
            self.state.expanding.remove(choice.parent)
        return ()

    def admit(
        self, population: Population, member: PopulationMember, random: Random
    ) -> ArchiveOutput:
        state, number = self.state, member.number
        if member.author == GRAFT:
            state.ensembles.append(number)
            return ()
        is_best = all(population.beats(number, other) for other in self.tree.nodes)
        # If nothing works any more, the search itself may repair an ensemble, which has no node.
        self.tree.add(number, START if member.parent in state.ensembles else member.parent)
        if member.parent is None:
            return ()
        if member.home == FROM_ARCHIVE:
            state.expanding.remove(member.parent)
        if self._ends_chain(population, number) or self._ends_chain_early(
            population, number, random
        ):
            self.tree.backpropagate(number, _node_reward(population, member, is_best))
        else:
            state.continuing.append(number)
        is_ensemble_due = population.spent >= ENSEMBLE_AT and not state.pooled
        state.pooled |= is_ensemble_due
        ensembles = self.conclude(population) if is_ensemble_due else ()
        return [*_write_lesson(population, member), *ensembles]

    def _ends_chain(self, population: Population, number: int) -> bool:
        node = self.tree[number]
        parent = self.tree[node.parent or START]
        node.champion = parent.champion
        if population[number].evaluation.failure:
            node.debugs = (parent.debugs + 1) * (population[number].author == DEBUG)
            node.terminal = node.debugs >= MAX_DEBUGS
            return node.debugs >= CHAIN_DEBUGS
        if node.champion is None or population.beats(number, node.champion, self._settings.margin):
            node.champion = number
        else:
            self.tree[node.champion].misses += 1
            node.terminal = self.tree[node.champion].misses > MAX_MISSES
        return node.terminal

    def _ends_chain_early(self, population: Population, number: int, random: Random) -> bool:
        """Late in a run, end a chain that is not improving, to free its worker."""
        branch = self.tree.branches()[self.tree[number].branch]
        if all(population.beats(number, other) for other in branch[-4:-1]):
            return False
        if population.spent >= 0.8 and random.random() < 0.5:
            return True
        return population.spent >= 0.4 and len(branch) % 3 == 0

    def conclude(self, population: Population) -> Sequence[MergedChild]:
        """Return ensembles of the best two, three and so on, to be evaluated like any child."""
        best = _rank_working(population, self.tree.nodes)[: self._settings.ensemble]
        ensembles = []
        for size in range(2, len(best) + 1):
            files = [file for number in best[:size] for file in population[number].artifact.items()]
            if self._ensemble and (text := self._ensemble([code for _, code in files])):
                names = ", ".join(f"#{number}" if number else "the start" for number in best[:size])
                artifact = Artifact({files[0][0]: text})
                ensembles.append(MergedChild(artifact, best[0], f"Pool {names}", pooled=True))
        return ensembles


def _node_reward(population: Population, member: PopulationMember, is_best: bool) -> float:
    if member.evaluation.failure:
        return -1.0
    if not member.parent:
        return 1.5 * is_best
    return 1.5 * is_best + (1.5 if population[member.parent].evaluation.failure else 1.0)


def _choose_expansion(
    tree: MctsTree, population: Population, number: int, random: Random, from_top: bool = False
) -> Choice:
    """Choose the operator that expands a node, and the other nodes that its prompt shows."""
    if number == START:
        drafts = _describe_steps(population, tree[START].children[-MAX_STEPS:])
        return Choice(DRAFT, START, whole=population.is_rewritable(START), told={"steps": drafts})
    if population[number].evaluation.failure:
        return Choice(DEBUG, number, told={"shown_notes": [IDEA]})
    branches = tree.branches()
    since = _since_best(population, branches.pop(tree[number].branch))
    trailing = len(population.working(since))
    if trailing < (6 if from_top else 3):
        inputs = {**_PLANS, "bold": trailing >= 2 or len(since) >= 5}
        return Choice(IMPROVE, number, recall=True, told=inputs)
    leaders = [n for branch in branches.values() for n in _rank_working(population, branch)[:2]]
    if leaders and population.spent >= 0.5 and random.random() < FUSION_CHANCE:
        return Choice(FUSION, number, population.ranked(leaders)[:MAX_REFERENCES], told=_PLANS)
    path = [*islice(tree.lineage(number), MAX_STEPS)][::-1]
    return Choice(EVOLUTION, number, recall=True, told={"steps": _describe_steps(population, path)})


def _choose_aggregation(tree: MctsTree, population: Population, done: int) -> Choice | None:
    """Start a branch from the best of every other, if the search has stalled past half-time."""
    if done >= MAX_AGGREGATIONS or not 6 / 12 <= population.spent <= 10 / 12:
        return None
    leaders = [_rank_working(population, branch) for branch in tree.branches().values()]
    established = sum(len(each) >= 2 for each in leaders)
    if established < 2 or len(_since_best(population, [*tree.nodes])) < 4:
        return None
    best = population.ranked(each[0] for each in leaders if each)[:MAX_STEPS]
    return Choice(AGGREGATION, START, best, whole=population.is_rewritable(START), told=_PLANS)


def _rank_working(population: Population, numbers: Iterable[int]) -> list[int]:
    return population.ranked(population.working(numbers))


def _since_best(population: Population, numbers: Sequence[int]) -> Sequence[int]:
    best = max(numbers, key=lambda number: population[number].evaluation.rank)
    return numbers[numbers.index(best) + 1 :]


def _describe_steps(population: Population, numbers: Iterable[int]) -> str:
    members = map(population.__getitem__, numbers)
    return "\n".join(f"- {_describe_plan(each)} -> {each.result}" for each in members)


def _describe_plan(member: PopulationMember) -> str:
    return truncate(member.notes.get(PLAN) or member.notes.get(IDEA) or member.summary, PLAN_CHARS)


def _write_lesson(population: Population, member: PopulationMember) -> list[Note]:
    """Return a note for the run's memory on what a child changed. A failed child gives none."""
    if member.evaluation.failure:
        return []
    parent = population[member.parent or START]
    kind = REGRESSION if population.beats(parent.number, member.number) else NEUTRAL
    if population.beats(member.number, parent.number):
        kind = FIX if parent.evaluation.failure else SUCCESS
    lines = [
        f"Plan: {_describe_plan(member)}",
        f"Before: {parent.result}",
        f"After: {member.result}",
        truncate(format_diff(parent.artifact, member.artifact), PATCH_CHARS),
    ]
    return [Note("\n".join(lines), {"kind": kind})]


async def draft(problem: ProgramProblem, step: Step, context: OperatorContext) -> StepOutcome:
    writer, hints = problem.coder, ""
    if problem.has_notes:
        hints = await recall_notes(context, [writer.goal or step.inputs["metrics"]], 2 * RECALLED)
    sections = {"Hints": hints, "Earlier drafts": step.inputs["steps"]}
    return await writer.write(step, context, _DRAFT, sections)


async def debug(problem: ProgramProblem, step: Step, context: OperatorContext) -> StepOutcome:
    fixes = await recall_notes(context, [step.inputs["error"]], RECALLED, {"kind": FIX})
    sections = {"How similar errors were mended": fixes}
    return await problem.coder.write(step, context, _DEBUG, sections, attempts=3)


async def plan_and_write(
    request: str, problem: ProgramProblem, step: Step, context: OperatorContext
) -> StepOutcome:
    """Ask for a plan that draws on the run's lessons, and then for a diff that follows it."""
    writer, inputs = problem.coder, step.inputs
    query = ["\n".join([*inputs["notes"].values(), inputs["feedback"], inputs["metrics"]])]
    sections = {
        "Changes that helped": await recall_notes(context, query, RECALLED, {"kind": SUCCESS}),
        "Changes that did harm": await recall_notes(context, query, RECALLED, {"kind": REGRESSION}),
        "The steps that led to the current program": inputs.get("steps", ""),
    }
    requests = filter(None, [request, inputs.get("bold") and _BOLD, _PLAN_ONLY])
    plan = await writer.ask(step, context, " ".join(requests), sections)
    step = replace(step, inputs={**inputs, "shown_notes": []})
    written = await writer.write(step, context, _FOLLOW, {"The plan": plan})
    return replace(written, notes={**written.notes, PLAN: plan})


async def write_and_review(
    generate: Operator, writer: ProgramWriter, step: Step, context: OperatorContext
) -> StepOutcome:
    """Have a new child reviewed. If the review fails or cannot be applied, keep the child as is."""
    outcome = await generate(step, context)
    if not ((diff := outcome.diff) and diff.changes):
        return outcome
    child = Step(step.operator, step.artifact.apply(diff))
    read = partial(_parse_review, writer, child.artifact)
    request = f"{_REVIEW}\n{writer.reply_format(whole=False)}"
    try:
        fixes = await writer.ask_and_parse(read, child, context, request)
        diff = replace(diff, changes={**diff.changes, **fixes})
    except Rejected as error:
        if error.reason not in ("budget", "lost", "failed"):
            reason = f"{diff.reason} (Its review could not be used: {error.reason}.)"
            diff = replace(diff, reason=reason.strip())
    return replace(outcome, diff=diff)


def _parse_review(writer: ProgramWriter, child: Artifact, reply: str) -> Mapping[str, str | None]:
    if has_search_replace(reply):
        return writer.parse_diff(child, reply).changes
    if not states_keyword(reply, "APPROVED") and not declines_to_edit(reply):
        raise unreadable_error("APPROVED or SEARCH/REPLACE block", reply)
    return {}


def assemble(problem: ProgramProblem) -> ProgramParts:
    operators: dict[str, Operator] = {
        DRAFT: partial(draft, problem),
        DEBUG: partial(debug, problem),
        IMPROVE: partial(plan_and_write, _IMPROVE, problem),
        EVOLUTION: partial(plan_and_write, _EVOLUTION, problem),
        FUSION: partial(plan_and_write, _FUSION, problem),
        AGGREGATION: partial(problem.coder.write, request=_AGGREGATION),
    }
    if problem.settings.review:
        for name, operator in operators.items():
            operators[name] = partial(write_and_review, operator, problem.coder)
    archive = MlEvolveArchive(problem.settings, problem.ensemble)
    return ProgramParts(archive, operators, recalls=True)


METHOD = Method(
    evolves="whole solutions, in several branches that borrow from each other",
    feedback="metrics and errors, and a memory of which plans helped",
    pick_when="there are several quite different ways to solve it, as with a table to predict",
    departures=(
        "Its schedule follows the share of the budget that is spent, not hours.",
        "The evaluator computes the metric, so no model parses output or reviews perfect scores.",
        "The root is your start. A draft takes one call, not one for each stage.",
        "The memory holds each plan with its diff, not a model's summary of the code.",
        "Ensembles need the ML evaluator. Each is evaluated as a child, and wins only on merit.",
    ),
    settings=MlEvolveSettings,
    takes_notes=True,
    on_programs=assemble,
)
