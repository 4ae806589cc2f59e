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

from evograft.core.merge import format_diff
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
from evograft.operators.programs import code_block, recall_notes
from evograft.search.archive import (
    START,
    Archive,
    ArchiveOutput,
    Choice,
    Population,
    PopulationMember,
    sample_up_to,
)

QUERIES = "`solution N`, `code N`, `ancestors N`, `descendants N`, `leaders` or `status`"
MAX_QUERIES, MAX_LISTED, SHOWN_CHARS = 5, 5, 1_000
CODE_CHARS, PATCH_CHARS = 20_000, 2_000
EXPLORATION, MIN_WEIGHT = 0.2, 0.05
_QUERY_NAMES = ("solution", "code", "ancestors", "descendants", "leaders", "status")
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

RECALLED = 2  # notes in a prompt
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


@dataclass(frozen=True)
class LoongFlowSettings:
    rounds: int = whole(1, 1, 20)
    lookups: int = whole(2, 0, 20)
    target: float | None = real(None, -1e150, 1e150)
    refine_from: float = real(0.9, 0, 1_000)
    refinements: int = whole(2, 0, 20)


@dataclass
class SolutionRecord:
    """What planners may look up about a program. `score` is its share of the target, or None."""

    parent: int | None
    result: str
    score: float | None
    weight: float = 1.0
    plan: str = ""
    reflection: str = ""
    patch: str = ""  # from its parent, to show once the islands have dropped its code


Solutions = Mapping[int, SolutionRecord]


@dataclass
class _PlanExecuteCycle:
    """One plan for a parent, with the children that were written from it so far."""

    parent: int
    island: int
    answers: list[str] = field(default_factory=list)
    plan: str = ""
    round: int = 0
    awaited: int = 0  # children of this round that are still in flight
    candidates: dict[int, int] = field(default_factory=dict)  # children, with their refinements

    def has_improved(self, population: Population) -> bool:
        return any(population.beats(number, self.parent) for number in self.candidates)

    def inputs(self, population: Population) -> dict[str, str]:
        """Return the inputs of a step that executes the plan or refines a child."""
        tried = map(population.__getitem__, self.candidates)
        failures = "\n".join(f"- {each.summary} -> {each.result}" for each in tried)
        return {PLAN: self.plan, "failures": failures, "to_beat": population[self.parent].result}


@dataclass
class _LoongFlowArchiveState:
    ring: IslandArchiveState
    solutions: dict[int, SolutionRecord] = field(default_factory=dict)
    cycles: dict[int, _PlanExecuteCycle] = field(default_factory=dict)
    begun: int = 0
    due: list[Choice] = field(default_factory=list)  # requests that go before any new plan
    scale: list[float] = field(default_factory=list)  # the target's fitness, and one unit of it


class LoongFlowArchive(Archive[_LoongFlowArchiveState]):
    """Runs cycles: plan for a parent, execute in growing rounds, and summarise the best child."""

    def __init__(self, settings: LoongFlowSettings) -> None:
        self._settings = settings
        self.state = _LoongFlowArchiveState(IslandArchive(_ISLAND_SETTINGS).state)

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
        # Do not plan for a child that the limit on iterations would not allow.
        has_room = population.room is None or planning < population.room
        if not (has_room and self._islands.held()):
            return None
        island, state.begun = state.begun % _ISLAND_SETTINGS.num_islands, state.begun + 1
        parent = self._choose_parent(population, island, random)
        state.cycles[state.begun] = _PlanExecuteCycle(parent, island)
        return self._request_plan(state.begun)

    def _choose_parent(self, population: Population, island: int, random: Random) -> int:
        ring, held = self.state.ring, sorted(self._islands.held())
        local = [*ring.islands[island].members] or held
        latest = [each.score or 0.0 for each in [*self.state.solutions.values()][-5:]]
        if random.random() < exploration_rate(latest):
            return random.choice(local)
        drawn = sample_up_to(ring.fittest, 3, random) + sample_up_to(local, 2, random)
        pool = [*dict.fromkeys(drawn)]
        codes = [population[n].code for n in sample_up_to(held, DIVERSITY_SAMPLE, random)]
        weights = boltzmann_weights([self.state.solutions[n] for n in pool], code_diversity(codes))
        return random.choices(pool, weights)[0]

    def _request_plan(self, home: int) -> Choice:
        cycle = self.state.cycles[home]
        known = [describe_solution(self.state.solutions, cycle.parent), *cycle.answers]
        inputs = {
            "lineage": "\n\n".join(known),
            "number": cycle.parent,
            "may_ask": len(cycle.answers) < self._settings.lookups
            and len(self.state.solutions) > 1,
        }
        return Choice(PLAN, cycle.parent, home=home, errand=True, told=inputs)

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
            cycle.answers.append("\n\n".join(self._look_up(population, *each) for each in asked))
            self.state.due.append(self._request_plan(choice.home))
            return ()
        else:
            cycle.plan = notes.get(PLAN, "")
        self._advance(population, choice.home)
        return ()

    def _look_up(self, population: Population, name: str, number: str) -> str:
        solutions = self.state.solutions
        if name != "code" or not number or (asked := int(number)) not in solutions:
            return answer_query(solutions, name, number)
        if asked == START or asked in self.held():
            files, start = population[asked].artifact, population[START].artifact
            names = [n for n in files if files[n] != start.get(n)] or [*files]
            text = "\n".join(f"{n}\n{code_block(files[n], '')}" for n in names)
            return f"code {asked}:\n{truncate(text, CODE_CHARS)}"
        parent, patch = solutions[asked].parent, code_block(solutions[asked].patch, "diff")
        return f"code {asked}, as a change to solution {parent}:\n{patch}"

    def admit(
        self, population: Population, member: PopulationMember, random: Random
    ) -> ArchiveOutput:
        if (cycle := self.state.cycles.get(member.home)) is None:
            return self._record(population, member.number, _PlanExecuteCycle(member.number, 0), "")
        refined = cycle.candidates[member.number] = cycle.candidates.get(member.parent or 0, -1) + 1
        share = self.state.solutions[cycle.parent].score or 0
        may_refine = share >= self._settings.refine_from and refined < self._settings.refinements
        if may_refine and not cycle.has_improved(population):
            inputs = cycle.inputs(population)
            self.state.due.append(Choice(REFINE, member.number, home=member.home, told=inputs))
        else:
            cycle.awaited -= 1
            self._advance(population, member.home)
        return ()

    def _advance(self, population: Population, home: int) -> None:
        state, cycle = self.state, self.state.cycles[home]
        if cycle.awaited:
            return
        if cycle.round < self._settings.rounds and not cycle.has_improved(population):
            cycle.awaited = cycle.round = cycle.round + 1
            whole, inputs = population.is_rewritable(cycle.parent), cycle.inputs(population)
            execution = Choice(EXECUTE, cycle.parent, home=home, whole=whole, told=inputs)
            state.due += [execution] * cycle.round
        elif cycle.candidates:
            best = population.ranked(cycle.candidates)[0]
            inputs = {PLAN: cycle.plan, "label": _label(population, best, cycle.parent)}
            state.due.append(
                Choice(SUMMARISE, best, [cycle.parent], home, errand=True, told=inputs)
            )
        else:
            del state.cycles[home]

    def _record(
        self, population: Population, number: int, cycle: _PlanExecuteCycle, reflection: str
    ) -> ArchiveOutput:
        member, parent = population[number], self.state.solutions.get(cycle.parent)
        solution = SolutionRecord(
            None, member.result, self._normalised_score(member), plan=cycle.plan
        )
        self.state.solutions[number] = solution
        if parent:
            solution.parent = cycle.parent
            patch = format_diff(population[cycle.parent].artifact, member.artifact)
            solution.patch = truncate(patch, PATCH_CHARS)
            solution.reflection = (
                f"{_label(population, number, cycle.parent)}. {reflection}".strip()
            )
            solution.weight = child_weight(parent, solution.score or 0, population.spent)
        self._islands.place(population, member, cycle.island)
        text = f"Plan: {one_line(cycle.plan, 600)}\nResult: {member.result}\n{solution.reflection}"
        return [Note(text, {"kind": REFLECTION})] if reflection else []

    def _normalised_score(self, member: PopulationMember) -> float | None:
        """Scale the score to reach 1 at the target, as the published formulas expect."""
        if (evaluation := member.evaluation).failure:
            return None
        if not self.state.scale:
            start = evaluation.fitness
            target = 1.0 if evaluation.sign > 0 and 0 <= start <= 1 else start + abs(start)
            if self._settings.target is not None:
                target = evaluation.sign * self._settings.target
            self.state.scale = [target, max(abs(target), abs(start)) or 1.0]
        target, unit = self.state.scale
        return max(-1e6, min(1e6, 1 - (target - evaluation.fitness) / unit))


def _label(population: Population, child: int, parent: int) -> str:
    if population.beats(child, parent):
        return "Improvement"
    return "Regression" if population.beats(parent, child) else "Stale"


def parse_queries(reply: str) -> list[tuple[str, str]]:
    found = [(name.lower(), number) for name, number in _QUERY.findall(reply)]
    # Ignore other names, since a plan may have a step such as "look up the table".
    return [each for each in found if each[0] in _QUERY_NAMES][:MAX_QUERIES]


def answer_query(solutions: Solutions, name: str, number: str) -> str:
    asked = f"{name} {number}".strip()
    scores = {n: each.score for n, each in solutions.items() if each.score is not None}
    if name == "status":
        return f"{asked}: there are {len(solutions)} solutions, and {len(scores)} of them work."
    if name == "leaders":
        found = iter(sorted(scores, key=lambda n: -scores[n]))
    elif number and int(number) in solutions:
        found = _find_relatives(solutions, name, int(number))
    else:
        return f"{asked}: there is no solution of that number."
    shown = [describe_solution(solutions, each) for each in islice(found, MAX_LISTED)]
    return "\n".join([f"{asked}:", *(shown or ["none"])])


def _find_relatives(solutions: Solutions, name: str, number: int) -> Iterator[int]:
    if name == "solution":
        yield number
    elif name == "ancestors":
        while (parent := solutions[number].parent) is not None:
            yield (number := parent)
    else:
        family = {number}
        for each, solution in solutions.items():  # a child is recorded after its parent
            if solution.parent in family:
                family.add(each)
                yield each


def describe_solution(solutions: Solutions, number: int) -> str:
    solution = solutions[number]
    origin = "" if solution.parent is None else f", child of {solution.parent}"
    parts = {"Plan": solution.plan, "Reflection": solution.reflection}
    lines = [f"{name}: {truncate(text, SHOWN_CHARS)}" for name, text in parts.items() if text]
    return "\n".join([f"Solution {number}{origin}: {solution.result}", *lines])


def exploration_rate(latest: Sequence[float]) -> float:
    """Return the chance of a uniform draw, which rises if the last five scores are flat."""
    moves = [abs(new - old) for old, new in pairwise(latest[-5:])]
    largest = max(moves) if len(moves) == 4 else math.inf
    return EXPLORATION * (4 if largest < 0.001 else 2 if largest < 0.01 else 1)


def code_diversity(codes: Sequence[str]) -> float:
    shapes = [(len(code), code.count("\n") + 1, set(code)) for code in codes]
    distances = [
        0.4 * abs(size - size_) / max(size, size_, 1)
        + 0.3 * abs(lines - lines_) / max(lines, lines_)
        + 0.3 * len(letters ^ letters_) / max(len(letters), len(letters_), 1)
        for (size, lines, letters), (size_, lines_, letters_) in combinations(shapes, 2)
    ]
    return fmean(distances or [0])


def boltzmann_weights(pool: Sequence[SolutionRecord], diversity: float) -> list[float]:
    """Return each solution's weight in the draw. The temperature rises with diversity."""
    temperature = 0.8 * min(2, max(0.5, 2 * diversity)) + 0.2
    scores = [each.score or 0.0 for each in pool]
    return [
        each.weight * math.exp((score - max(scores)) / temperature)
        for each, score in zip(pool, scores, strict=True)
    ]


def child_weight(parent: SolutionRecord, score: float, spent: float) -> float:
    weight = parent.weight + 3 * (score - (parent.score or 0)) * (1 - spent) + 3 * score
    return weight if weight > 0 else MIN_WEIGHT


async def plan(problem: ProgramProblem, step: Step, context: OperatorContext) -> StepOutcome:
    inputs, notes = step.inputs, ""
    if problem.has_notes:
        notes = await recall_notes(
            context, [f"{problem.coder.goal}\n{inputs['lineage']}"], RECALLED
        )
    request = _PLAN.format(number=inputs["number"]) + f"\n{_MAY_ASK}" * inputs["may_ask"]
    sections = {"Notes": notes, "From the record of solutions": inputs["lineage"]}
    return StepOutcome(notes={PLAN: await problem.coder.ask(step, context, request, sections)})


async def execute(
    request: str, problem: ProgramProblem, step: Step, context: OperatorContext
) -> StepOutcome:
    sections = {
        "The plan": step.inputs[PLAN],
        "The result to beat": step.inputs["to_beat"],
        "Attempts at this plan that fell short": step.inputs["failures"],
    }
    return await problem.coder.write(step, context, request, sections)


async def summarise(problem: ProgramProblem, step: Step, context: OperatorContext) -> StepOutcome:
    request = _SUMMARISE.format(label=step.inputs["label"])
    reflection = await problem.coder.ask(step, context, request, {"The plan": step.inputs[PLAN]})
    return StepOutcome(notes={REFLECTION: reflection})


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
