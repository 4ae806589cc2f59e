"""ASI-Evolve's database: every experiment is analysed, failures too, and then sampled by UCB1."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from random import Random

from evograft.core.notes import IDEA, RATING, Note, unrated
from evograft.core.settings import one_of, real, whole
from evograft.search.archives.islands import Islands, Ring
from evograft.search.archives.layout import Layout
from evograft.search.population.archive import Archive, Choice, Yield
from evograft.search.population.briefing import fate
from evograft.search.population.members import Member, Population

MANAGE, DESIGN, ANALYSE = "manage", "design", "analyse"
BRIEF, ANALYSIS = "brief", "analysis"
JUDGE_SHARE = 0.2
_ISLANDS = Layout(num_islands=5, exploitation_ratio=0.3, migration_interval=10)


@dataclass(frozen=True)
class Settings:
    sampling: str = one_of("ucb1", "greedy", "random", "islands")
    sample_size: int = whole(3, 1, 20)
    exploration: float = real(1.414, 0, 1_000)
    max_size: int | None = whole(None, 2)
    cognition_items: int = whole(2, 1, 50)
    min_similarity: float = real(0.3)
    judge: bool = False
    manager: bool = False


@dataclass
class _Experiment:
    """One that is under way. `sampled` is what its design was shown."""

    sampled: list[int]
    island: int = 0
    member: int | None = None


@dataclass
class _State:
    ring: Ring
    visits: dict[int, int] = field(default_factory=dict)  # of those that have been analysed
    open: dict[int, _Experiment] = field(default_factory=dict)
    begun: int = 0
    due: list[Choice] = field(default_factory=list)
    brief: str | None = None


class Experiments(Archive[_State]):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.state = _State(Islands(_ISLANDS).ring, brief=None if settings.manager else "")

    @property
    def visits(self) -> Mapping[int, int]:
        return self.state.visits

    @property
    def _islands(self) -> Islands:
        return Islands(_ISLANDS, self.state.ring)

    def held(self) -> Collection[int]:
        open_ones = (n for each in self.state.open.values() for n in (*each.sampled, each.member))
        return {*self.state.visits, *(number for number in open_ones if number is not None)}

    def remove(self, number: int) -> None:
        self._islands.remove(number)

    def choose(self, population: Population, random: Random) -> Choice | None:
        state = self.state
        if state.due:
            return state.due.pop(0)
        if not state.visits or state.brief is None:
            return None
        experiment = self._sample(population, random)
        for number in experiment.sampled:
            state.visits[number] += 1
        notes = [population[number].notes for number in experiment.sampled]
        told = {
            "queries": [each.get(ANALYSIS) or each.get(IDEA, "") for each in notes],
            "shown_notes": [IDEA, ANALYSIS],
            BRIEF: state.brief,
        }
        parent, *others = experiment.sampled
        return Choice(DESIGN, parent, others, self._begin(experiment), told=told)

    def _begin(self, experiment: _Experiment) -> int:
        self.state.begun += 1
        self.state.open[self.state.begun] = experiment
        return self.state.begun

    def _sample(self, population: Population, random: Random) -> _Experiment:
        how, size, known = self._settings.sampling, self._settings.sample_size, [*self.visits]
        if how == "islands" and self._islands.held():
            choice = self._islands.choose(population, random)
            return _Experiment([choice.parent, *choice.others][:size], choice.home)
        if how == "random":
            return _Experiment(random.sample(known, min(size, len(known))))
        worths = self.bounds(population) if how == "ucb1" else self._values(population)
        return _Experiment(sorted(population.ranked(known), key=lambda n: -worths[n])[:size])

    def _values(self, population: Population) -> dict[int, float]:
        values = population.scaled(self.visits)
        for number in population.working(values) if self._settings.judge else ():
            rating = float(population[number].notes.get(RATING, values[number]))
            values[number] += JUDGE_SHARE * (rating - values[number])
        return values

    def bounds(self, population: Population) -> dict[int, float]:
        """UCB1. An experiment that was never sampled comes first."""
        spread = math.log(max(1, sum(self.visits.values())))
        return {
            number: value + self._settings.exploration * math.sqrt(spread / visits)
            if (visits := self.visits[number])
            else math.inf
            for number, value in self._values(population).items()
        }

    def admit(self, population: Population, member: Member, random: Random) -> Yield:
        state = self.state
        if state.brief is None and not state.begun:
            state.due.append(Choice(MANAGE, member.number, errand=True))
        home = member.home or self._begin(_Experiment([]))
        state.open[home].member = member.number
        best = population.ranked(state.open[home].sampled)[:1]
        told = {"shown_notes": [IDEA, ANALYSIS]}
        state.due.append(Choice(ANALYSE, member.number, best, home, errand=True, told=told))
        return ()

    def hear(self, population: Population, choice: Choice, notes: Mapping[str, str]) -> Yield:
        state = self.state
        if choice.operator == MANAGE:
            state.brief = notes.get(BRIEF, "")
        experiment = state.open.pop(choice.home, None)
        if choice.operator != ANALYSE or experiment is None:
            return ()
        member = population[choice.parent]
        member.notes.update(notes)
        state.visits[member.number] = 0
        if self._settings.sampling == "islands":
            self._islands.place(population, member, experiment.island)
        if len(state.visits) > (self._settings.max_size or math.inf):
            del state.visits[worst := population.ranked(state.visits)[-1]]
            self._islands.remove(worst)
        is_unrated = self._settings.judge and not member.evaluation.failure and RATING not in notes
        remarks = [unrated(member.number)] if is_unrated else []
        if not notes.get(ANALYSIS):
            return remarks
        text = f"Tried: {member.summary}\nResult: {fate(member.evaluation)}\n{notes[ANALYSIS]}"
        return [Note(text, {"kind": ANALYSIS}), *remarks]
