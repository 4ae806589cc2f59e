"""LoongFlow's cycles: plan for a parent, execute in growing rounds, summarise the best child."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from random import Random

from evograft.core.notes import PLAN, Note
from evograft.core.settings import real, whole
from evograft.core.text import one_line
from evograft.search.archives import lineages
from evograft.search.archives.islands import Islands, Ring
from evograft.search.archives.layout import Layout
from evograft.search.archives.lineages import Solution
from evograft.search.population.archive import Archive, Choice, Yield
from evograft.search.population.briefing import fate
from evograft.search.population.forms import is_rewritable
from evograft.search.population.members import Member, Population

EXECUTE, REFINE, SUMMARISE = "execute", "refine", "summarise"
REFLECTION = "reflection"
SAMPLED = 50  # programs whose diversity is measured
_LAYOUT = Layout(
    population_size=100,
    archive_size=50,
    num_islands=3,
    feature_dimensions=("complexity", "diversity", "score"),
    feature_bins=4,
    migration_interval=10,
    migration_rate=0.2,
)


@dataclass(frozen=True)
class Settings:
    rounds: int = whole(1, 1, 20)
    lookups: int = whole(2, 0, 20)
    target: float | None = real(None, -1e150, 1e150)
    refine_from: float = real(0.9, 0, 1_000)
    refinements: int = whole(2, 0, 20)


@dataclass
class _Cycle:
    parent: int
    island: int
    answers: list[str] = field(default_factory=list)
    plan: str = ""
    round: int = 0
    awaited: int = 0
    candidates: dict[int, int] = field(default_factory=dict)  # how often each had been refined


@dataclass
class _State:
    ring: Ring
    solutions: dict[int, Solution] = field(default_factory=dict)
    cycles: dict[int, _Cycle] = field(default_factory=dict)
    begun: int = 0
    due: list[Choice] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)  # the target's fitness, and one unit of it


class Cycles(Archive[_State]):
    def __init__(self, settings: Settings) -> None:
        self._settings, self.state = settings, _State(Islands(_LAYOUT).ring)

    @property
    def solutions(self) -> Mapping[int, Solution]:
        return self.state.solutions

    @property
    def _islands(self) -> Islands:
        return Islands(_LAYOUT, self.state.ring)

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
        island, state.begun = state.begun % _LAYOUT.num_islands, state.begun + 1
        state.cycles[state.begun] = _Cycle(self._parent(population, island, random), island)
        return self._planning(state.begun)

    def _parent(self, population: Population, island: int, random: Random) -> int:
        ring, everyone = self.state.ring, sorted(self._islands.held())
        natives = [*ring.islands[island].members] or everyone

        def some(numbers: list[int], most: int) -> list[int]:
            return random.sample(numbers, min(most, len(numbers)))

        latest = [each.score or 0.0 for each in [*self.solutions.values()][-5:]]
        if random.random() < lineages.exploration(latest):
            return random.choice(natives)
        pool = [*dict.fromkeys([*some(ring.fittest, 3), *some(natives, 2)])]
        codes = ["".join(population[n].artifact.values()) for n in some(everyone, SAMPLED)]
        weights = lineages.boltzmann([self.solutions[n] for n in pool], lineages.diversity(codes))
        return random.choices(pool, weights)[0]

    def _planning(self, home: int) -> Choice:
        cycle = self.state.cycles[home]
        known = [lineages.described(self.solutions, cycle.parent), *cycle.answers]
        told = {
            "lineage": "\n\n".join(known),
            "number": cycle.parent,
            "may_ask": len(cycle.answers) < self._settings.lookups and len(self.solutions) > 1,
        }
        return Choice(PLAN, cycle.parent, home=home, errand=True, told=told)

    def hear(self, population: Population, choice: Choice, notes: Mapping[str, str]) -> Yield:
        if (cycle := self.state.cycles.get(choice.home)) is None:
            return ()
        if choice.operator == SUMMARISE:
            del self.state.cycles[choice.home]
            return self._record(population, choice.parent, cycle, notes.get(REFLECTION, ""))
        if choice.operator != PLAN:
            cycle.awaited -= 1
        elif choice.told["may_ask"] and (asked := lineages.queries_in(notes.get(PLAN, ""))):
            cycle.answers.append("\n\n".join(lineages.answer(self.solutions, *q) for q in asked))
            self.state.due.append(self._planning(choice.home))
            return ()
        else:
            cycle.plan = notes.get(PLAN, "")
        self._advance(population, choice.home)
        return ()

    def admit(self, population: Population, member: Member, random: Random) -> Yield:
        if (cycle := self.state.cycles.get(member.home)) is None:
            return self._record(population, member.number, _Cycle(member.number, 0), "")
        refined = cycle.candidates[member.number] = cycle.candidates.get(member.parent or 0, -1) + 1
        careful = (self.solutions[cycle.parent].score or 0) >= self._settings.refine_from
        if careful and refined < self._settings.refinements and not _won(population, cycle):
            told = _orders(population, cycle)
            self.state.due.append(Choice(REFINE, member.number, home=member.home, told=told))
        else:
            cycle.awaited -= 1
            self._advance(population, member.home)
        return ()

    def _advance(self, population: Population, home: int) -> None:
        state, cycle = self.state, self.state.cycles[home]
        if cycle.awaited:
            return
        if cycle.round < self._settings.rounds and not _won(population, cycle):
            cycle.awaited = cycle.round = cycle.round + 1
            whole, told = is_rewritable(population, cycle.parent), _orders(population, cycle)
            execution = Choice(EXECUTE, cycle.parent, home=home, whole=whole, told=told)
            state.due += [execution] * cycle.round
        elif cycle.candidates:
            best = population.ranked(cycle.candidates)[0]
            told = {PLAN: cycle.plan, "label": _label(population, best, cycle.parent)}
            state.due.append(Choice(SUMMARISE, best, [cycle.parent], home, errand=True, told=told))
        else:
            del state.cycles[home]

    def _record(self, population: Population, number: int, cycle: _Cycle, said: str) -> Yield:
        member, parent = population[number], self.solutions.get(cycle.parent)
        score, result = self._score(member), fate(member.evaluation)
        solution = self.state.solutions[number] = Solution(None, result, score, plan=cycle.plan)
        if parent:
            solution.parent = cycle.parent
            solution.reflection = f"{_label(population, number, cycle.parent)}. {said}".strip()
            solution.weight = lineages.weight_of(parent, score or 0, population.spent)
        self._islands.place(population, member, cycle.island)
        text = f"Plan: {one_line(cycle.plan, 600)}\nResult: {result}\n{solution.reflection}"
        return [Note(text, {"kind": REFLECTION})] if said else []

    def _score(self, member: Member) -> float | None:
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


def _orders(population: Population, cycle: _Cycle) -> dict[str, str]:
    tried = map(population.__getitem__, cycle.candidates)
    return {
        PLAN: cycle.plan,
        "failures": "\n".join(f"- {each.summary} -> {fate(each.evaluation)}" for each in tried),
        "to_beat": fate(population[cycle.parent].evaluation),
    }


def _won(population: Population, cycle: _Cycle) -> bool:
    return any(population.beats(number, cycle.parent) for number in cycle.candidates)


def _label(population: Population, child: int, parent: int) -> str:
    if population.beats(child, parent):
        return "Improvement"
    return "Regression" if population.beats(parent, child) else "Stale"
