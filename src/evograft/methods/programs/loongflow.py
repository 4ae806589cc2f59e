"""LoongFlow: plan from a parent's lineage, execute the plan, and summarise the result."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations, islice, pairwise
from random import Random
from statistics import fmean

from evograft.core.protocols import Operator, OperatorContext
from evograft.core.settings import real, whole
from evograft.core.steps import PLAN, Note, Step, StepOutcome
from evograft.core.text import one_line, truncate
from evograft.methods.base import Method, ProgramParts, ProgramProblem
from evograft.methods.programs.openevolve import (
    IslandArchive,
    IslandArchiveState,
    OpenEvolveSettings,
)
from evograft.operators.programs import USER_NOTES, recall_notes
from evograft.search.archive import (
    Archive,
    ArchiveOutput,
    Choice,
    Population,
    PopulationMember,
    describe_result,
    is_rewritable,
)

QUERIES = "`solution N`, `ancestors N`, `descendants N`, `leaders` or `status`"
MAX_QUERIES, MAX_LISTED, SHOWN_CHARS = 5, 5, 1_000
EXPLORATION, MIN_WEIGHT = 0.2, 0.05
_QUERY = re.compile(
    r"(?im)^[-*`>\d.) ]*+look ?up[:*` ]+([a-z]+)(?: of)?(?: solution)?[ #`*]*(\d{0,9})"
)

EXECUTE, REFINE, SUMMARISE = "execute", "refine", "summarise"
REFLECTION = "reflection"
DIVERSITY_SAMPLE = 50  # programs whose diversity is measured
_ISLAND_SETTINGS = OpenEvolveSettings(
    population_size=100,
    archive_size=50,
    num_islands=3,
    feature_dimensions=("complexity", "diversity", "score"),
    feature_bins=4,
    migration_interval=10,
    migration_rate=0.2,
)

RECALLED = 2
_PLAN = """\
Plan the next version of the current program, which is solution {number}. Outline three different \
ideas in a line each. Then choose one, and expand it into steps that a programmer can follow. \
Write no code."""
_MAY_ASK = f"""\
To see what was tried before you plan, reply instead with only lines like `LOOK UP: ancestors 7`. \
You may look up {QUERIES}."""
_EXECUTE = "Write the next version of the current program, as the plan says."
_REFINE = "The current program was written from the plan, and falls short. Mend or improve it."
_SUMMARISE = """\
The current program was written from the plan, starting from the other program. Its outcome is \
labelled {label}. In at most 150 words, reflect for later planners: was the plan or its execution \
the cause, and what should they keep or avoid? Write no code."""


@dataclass
class SolutionRecord:
    """`score` is the share of the target that it reaches: None if it failed."""

    parent: int | None
    result: str
    score: float | None
    weight: float = 1.0
    plan: str = ""
    reflection: str = ""


def parse_queries(reply: str) -> list[tuple[str, str]]:
    found = [(name.lower(), number) for name, number in _QUERY.findall(reply)]
    # A plan may well have a step such as "look up the table".
    return [each for each in found if each[0] in (*_RELATIVES, "leaders", "status")][:MAX_QUERIES]


def answer_query(solutions: Mapping[int, SolutionRecord], name: str, number: str) -> str:
    asked = f"{name} {number}".strip()
    scores = {n: each.score for n, each in solutions.items() if each.score is not None}
    if name == "status":
        return f"{asked}: there are {len(solutions)} solutions, and {len(scores)} of them work."
    if name == "leaders":
        found = iter(sorted(scores, key=lambda n: -scores[n]))
    elif number and int(number) in solutions:
        found = _RELATIVES[name](solutions, int(number))
    else:
        return f"{asked}: there is no solution of that number."
    shown = [describe_solution(solutions, each) for each in islice(found, MAX_LISTED)]
    return "\n".join([f"{asked}:", *(shown or ["none"])])


def _itself(_: Mapping[int, SolutionRecord], number: int) -> Iterator[int]:
    yield number


def _ancestors(solutions: Mapping[int, SolutionRecord], number: int) -> Iterator[int]:
    while (parent := solutions[number].parent) is not None:
        yield (number := parent)


def _descendants(solutions: Mapping[int, SolutionRecord], number: int) -> Iterator[int]:
    family = {number}
    for each, solution in solutions.items():  # a child is recorded after its parent
        if solution.parent in family:
            family.add(each)
            yield each


_RELATIVES = {"solution": _itself, "ancestors": _ancestors, "descendants": _descendants}


def describe_solution(solutions: Mapping[int, SolutionRecord], number: int) -> str:
    solution = solutions[number]
    origin = "" if solution.parent is None else f", child of {solution.parent}"
    parts = {"Plan": solution.plan, "Reflection": solution.reflection}
    lines = [f"{name}: {truncate(text, SHOWN_CHARS)}" for name, text in parts.items() if text]
    return "\n".join([f"Solution {number}{origin}: {solution.result}", *lines])


def exploration_rate(latest: Sequence[float]) -> float:
    """The chance of a uniform draw, which rises when the latest five scores have hardly moved."""
    moves = [abs(new - old) for old, new in pairwise(latest[-5:])]
    largest = max(moves) if len(moves) == 4 else math.inf
    return EXPLORATION * (4 if largest < 0.001 else 2 if largest < 0.01 else 1)


def code_diversity(codes: Sequence[str]) -> float:
    shapes = [(len(code), code.count("\n") + 1, set(code)) for code in codes]
    apart = [
        0.4 * abs(size - size_) / max(size, size_, 1)
        + 0.3 * abs(lines - lines_) / max(lines, lines_)
        + 0.3 * len(letters ^ letters_) / max(len(letters), len(letters_), 1)
        for (size, lines, letters), (size_, lines_, letters_) in combinations(shapes, 2)
    ]
    return fmean(apart or [0])


def boltzmann_weights(pool: Sequence[SolutionRecord], diversity: float) -> list[float]:
    """Each one's weight in the draw. The temperature rises with diversity."""
    temperature = 0.8 * min(2, max(0.5, 2 * diversity)) + 0.2
    scores = [each.score or 0.0 for each in pool]
    return [
        each.weight * math.exp((score - max(scores)) / temperature)
        for each, score in zip(pool, scores, strict=True)
    ]


def child_weight(parent: SolutionRecord, score: float, spent: float) -> float:
    weight = parent.weight + 3 * (score - (parent.score or 0)) * (1 - spent) + 3 * score
    return weight if weight > 0 else MIN_WEIGHT


@dataclass(frozen=True)
class LoongFlowSettings:
    rounds: int = whole(1, 1, 20)
    lookups: int = whole(2, 0, 20)
    target: float | None = real(None, -1e150, 1e150)
    refine_from: float = real(0.9, 0, 1_000)
    refinements: int = whole(2, 0, 20)


@dataclass
class _PlanExecuteCycle:
    parent: int
    island: int
    answers: list[str] = field(default_factory=list)
    plan: str = ""
    round: int = 0
    awaited: int = 0
    candidates: dict[int, int] = field(default_factory=dict)  # how often each had been refined


@dataclass
class _LoongFlowArchiveState:
    ring: IslandArchiveState
    solutions: dict[int, SolutionRecord] = field(default_factory=dict)
    cycles: dict[int, _PlanExecuteCycle] = field(default_factory=dict)
    begun: int = 0
    due: list[Choice] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)  # the target's fitness, and one unit of it


class LoongFlowArchive(Archive[_LoongFlowArchiveState]):
    def __init__(self, settings: LoongFlowSettings) -> None:
        self._settings, self.state = (
            settings,
            _LoongFlowArchiveState(IslandArchive(_ISLAND_SETTINGS).ring),
        )

    @property
    def solutions(self) -> Mapping[int, SolutionRecord]:
        return self.state.solutions

    @property
    def _islands(self) -> IslandArchive:
        return IslandArchive(_ISLAND_SETTINGS, self.state.ring)

    def held(self) -> Collection[int]:
        busy = (n for each in self.state.cycles.values() for n in (each.parent, *each.candidates))
        return {*self._islands.held(), *busy}

    def remove(self, number: int) -> None:
        self._islands.remove(number)

    def choose(self, population: Population, random: Random) -> Choice | None:
        state = self.state
        if state.due:
            return state.due.pop(0)
        planning = sum(not cycle.round for cycle in state.cycles.values())
        spare = population.room is None or planning < population.room  # or a plan would be wasted
        if not (spare and self._islands.held()):
            return None
        island, state.begun = state.begun % _ISLAND_SETTINGS.num_islands, state.begun + 1
        state.cycles[state.begun] = _PlanExecuteCycle(
            self._parent(population, island, random), island
        )
        return self._planning(state.begun)

    def _parent(self, population: Population, island: int, random: Random) -> int:
        ring, everyone = self.state.ring, sorted(self._islands.held())
        natives = [*ring.islands[island].members] or everyone

        def some(numbers: list[int], most: int) -> list[int]:
            return random.sample(numbers, min(most, len(numbers)))

        latest = [each.score or 0.0 for each in [*self.solutions.values()][-5:]]
        if random.random() < exploration_rate(latest):
            return random.choice(natives)
        pool = [*dict.fromkeys([*some(ring.fittest, 3), *some(natives, 2)])]
        codes = ["".join(population[n].artifact.values()) for n in some(everyone, DIVERSITY_SAMPLE)]
        weights = boltzmann_weights([self.solutions[n] for n in pool], code_diversity(codes))
        return random.choices(pool, weights)[0]

    def _planning(self, home: int) -> Choice:
        cycle = self.state.cycles[home]
        known = [describe_solution(self.solutions, cycle.parent), *cycle.answers]
        told = {
            "lineage": "\n\n".join(known),
            "number": cycle.parent,
            "may_ask": len(cycle.answers) < self._settings.lookups and len(self.solutions) > 1,
        }
        return Choice(PLAN, cycle.parent, home=home, errand=True, told=told)

    def on_no_child(
        self, population: Population, choice: Choice, notes: Mapping[str, str]
    ) -> ArchiveOutput:
        if (cycle := self.state.cycles.get(choice.home)) is None:
            return ()
        if choice.operator == SUMMARISE:
            del self.state.cycles[choice.home]
            return self._record(population, choice.parent, cycle, notes.get(REFLECTION, ""))
        if choice.operator != PLAN:
            cycle.awaited -= 1
        elif choice.told["may_ask"] and (asked := parse_queries(notes.get(PLAN, ""))):
            cycle.answers.append("\n\n".join(answer_query(self.solutions, *q) for q in asked))
            self.state.due.append(self._planning(choice.home))
            return ()
        else:
            cycle.plan = notes.get(PLAN, "")
        self._advance(population, choice.home)
        return ()

    def admit(
        self, population: Population, member: PopulationMember, random: Random
    ) -> ArchiveOutput:
        if (cycle := self.state.cycles.get(member.home)) is None:
            return self._record(population, member.number, _PlanExecuteCycle(member.number, 0), "")
        refined = cycle.candidates[member.number] = cycle.candidates.get(member.parent or 0, -1) + 1
        careful = (self.solutions[cycle.parent].score or 0) >= self._settings.refine_from
        if (
            careful
            and refined < self._settings.refinements
            and not _has_improved(population, cycle)
        ):
            told = _execution_inputs(population, cycle)
            self.state.due.append(Choice(REFINE, member.number, home=member.home, told=told))
        else:
            cycle.awaited -= 1
            self._advance(population, member.home)
        return ()

    def _advance(self, population: Population, home: int) -> None:
        state, cycle = self.state, self.state.cycles[home]
        if cycle.awaited:
            return
        if cycle.round < self._settings.rounds and not _has_improved(population, cycle):
            cycle.awaited = cycle.round = cycle.round + 1
            whole, told = (
                is_rewritable(population, cycle.parent),
                _execution_inputs(population, cycle),
            )
            execution = Choice(EXECUTE, cycle.parent, home=home, whole=whole, told=told)
            state.due += [execution] * cycle.round
        elif cycle.candidates:
            best = population.ranked(cycle.candidates)[0]
            told = {PLAN: cycle.plan, "label": _label(population, best, cycle.parent)}
            state.due.append(Choice(SUMMARISE, best, [cycle.parent], home, errand=True, told=told))
        else:
            del state.cycles[home]

    def _record(
        self, population: Population, number: int, cycle: _PlanExecuteCycle, said: str
    ) -> ArchiveOutput:
        member, parent = population[number], self.solutions.get(cycle.parent)
        score, result = self._score(member), describe_result(member.evaluation)
        solution = self.state.solutions[number] = SolutionRecord(
            None, result, score, plan=cycle.plan
        )
        if parent:
            solution.parent = cycle.parent
            solution.reflection = f"{_label(population, number, cycle.parent)}. {said}".strip()
            solution.weight = child_weight(parent, score or 0, population.spent)
        self._islands.place(population, member, cycle.island)
        text = f"Plan: {one_line(cycle.plan, 600)}\nResult: {result}\n{solution.reflection}"
        return [Note(text, {"kind": REFLECTION})] if said else []

    def _score(self, member: PopulationMember) -> float | None:
        """The published formulas take scores that reach 1 at the target."""
        if (found := member.evaluation).failure:
            return None
        if not self.state.scale:
            start = found.fitness
            target = 1.0 if found.sign > 0 and 0 <= start <= 1 else start + abs(start)
            if self._settings.target is not None:
                target = found.sign * self._settings.target
            self.state.scale = [target, max(abs(target), abs(start)) or 1.0]
        target, unit = self.state.scale
        return max(-1e6, min(1e6, 1 - (target - found.fitness) / unit))


def _execution_inputs(population: Population, cycle: _PlanExecuteCycle) -> dict[str, str]:
    tried = map(population.__getitem__, cycle.candidates)
    return {
        PLAN: cycle.plan,
        "failures": "\n".join(
            f"- {each.summary} -> {describe_result(each.evaluation)}" for each in tried
        ),
        "to_beat": describe_result(population[cycle.parent].evaluation),
    }


def _has_improved(population: Population, cycle: _PlanExecuteCycle) -> bool:
    return any(population.beats(number, cycle.parent) for number in cycle.candidates)


def _label(population: Population, child: int, parent: int) -> str:
    if population.beats(child, parent):
        return "Improvement"
    return "Regression" if population.beats(parent, child) else "Stale"


async def plan(problem: ProgramProblem, step: Step, context: OperatorContext) -> StepOutcome:
    told, notes = step.inputs, ""
    if problem.has_notes:
        notes = await recall_notes(
            context, [f"{problem.coder.goal}\n{told['lineage']}"], RECALLED, USER_NOTES
        )
    order = _PLAN.format(number=told["number"]) + f"\n{_MAY_ASK}" * told["may_ask"]
    sections = {"Notes": notes, "From the record of solutions": told["lineage"]}
    return StepOutcome(notes={PLAN: await problem.coder.say(step, context, order, sections)})


async def execute(
    order: str, problem: ProgramProblem, step: Step, context: OperatorContext
) -> StepOutcome:
    sections = {
        "The plan": step.inputs[PLAN],
        "The result to beat": step.inputs["to_beat"],
        "Attempts at this plan that fell short": step.inputs["failures"],
    }
    return await problem.coder.write(step, context, order, sections)


async def summarise(problem: ProgramProblem, step: Step, context: OperatorContext) -> StepOutcome:
    order, sections = _SUMMARISE.format(label=step.inputs["label"]), {"The plan": step.inputs[PLAN]}
    return StepOutcome(notes={REFLECTION: await problem.coder.say(step, context, order, sections)})


def assemble(problem: ProgramProblem) -> ProgramParts:
    operators: dict[str, Operator] = {
        PLAN: partial(plan, problem),
        EXECUTE: partial(execute, _EXECUTE, problem),
        REFINE: partial(execute, _REFINE, problem),
        SUMMARISE: partial(summarise, problem),
    }
    return ProgramParts(LoongFlowArchive(problem.settings), operators)


METHOD = Method(
    evolves="a program, with the plan and reflection of each version",
    feedback="metrics and errors, and its own reflections along a lineage",
    pick_when="progress takes reasoning more than tuning, and the model is a strong planner",
    departures=(
        "Its formulas take a score as a share of the `target` setting, so any metric will do.",
        "The planner asks in plain lines, not tool calls, and outlines and expands in one reply.",
        "The executing agent is a chain of up to two refinements, each evaluated.",
        "Exploration is fourfold when scores move by under 0.001, which upstream cannot reach.",
        "Only failures stay off the islands. The staged variant for ML is not included.",
    ),
    settings=LoongFlowSettings,
    takes_notes=True,
    on_programs=assemble,
)
