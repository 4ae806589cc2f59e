"""ASI-Evolve: design a change from notes and past analyses, evaluate it, and analyse it."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from random import Random

from evograft.core.errors import Rejected
from evograft.core.protocols import OperatorContext
from evograft.core.settings import one_of, real, whole
from evograft.core.steps import IDEA, RATING, Note, Step, StepOutcome, make_unrated_note
from evograft.methods.base import Method, ProgramParts, ProgramProblem
from evograft.methods.programs.openevolve import (
    IslandArchive,
    IslandArchiveState,
    OpenEvolveSettings,
)
from evograft.operators.programs import rate_program, recall_notes
from evograft.search.archive import (
    Archive,
    ArchiveOutput,
    Choice,
    Population,
    PopulationMember,
    sample_up_to,
)

MANAGE, DESIGN, ANALYSE = "manage", "design", "analyse"
BRIEF, ANALYSIS = "brief", "analysis"
JUDGE_SHARE = 0.2  # the weight of the judge's rating in a program's value
_ISLAND_SETTINGS = OpenEvolveSettings(num_islands=5, exploitation_ratio=0.3, migration_interval=10)

_MANAGE = """\
Researchers are about to improve this program, one experiment at a time. Write them a brief of at \
most 200 words: what decides the score, which kinds of change are worth trying, and what to \
avoid. Write no code."""
_DESIGN = """\
Design the next experiment, as a change to the current program. Build on what the analyses found. \
Give the change a short name, and say why it should work."""
_ANALYSE = """\
The current program has just been evaluated. In at most 150 words, draw the lesson for later \
experiments: what its result shows, why it did better or worse than any other program above, and \
what to try next. Write no code."""


@dataclass(frozen=True)
class AsiEvolveSettings:
    sampling: str = one_of("ucb1", "greedy", "random", "islands")
    sample_size: int = whole(3, 1, 20)
    exploration: float = real(1.414, 0, 1_000)
    max_size: int | None = whole(None, 2)
    cognition_items: int = whole(2, 1, 50)
    min_similarity: float = real(0.3)
    judge: bool = False
    manager: bool = False


@dataclass
class _OpenExperiment:
    """An experiment that is not yet analysed. `sampled` are the programs shown to its designer."""

    sampled: list[int]
    island: int = 0
    member: int | None = None


@dataclass
class _AsiEvolveArchiveState:
    ring: IslandArchiveState
    visits: dict[int, int] = field(default_factory=dict)  # of each analysed program
    open: dict[int, _OpenExperiment] = field(default_factory=dict)
    begun: int = 0
    due: list[Choice] = field(default_factory=list)  # requests that go before any new design
    brief: str | None = None


class AsiEvolveArchive(Archive[_AsiEvolveArchiveState]):
    """Has every experiment analysed, failures too, and samples parents by UCB1 by default."""

    def __init__(self, settings: AsiEvolveSettings) -> None:
        self._settings = settings
        self.state = _AsiEvolveArchiveState(
            IslandArchive(_ISLAND_SETTINGS).state, brief=None if settings.manager else ""
        )

    @property
    def _islands(self) -> IslandArchive:
        return IslandArchive(_ISLAND_SETTINGS, self.state.ring)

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
        inputs = {
            "queries": [each.get(ANALYSIS) or each.get(IDEA, "") for each in notes],
            "shown_notes": [IDEA, ANALYSIS],
            BRIEF: state.brief,
        }
        parent, *others = experiment.sampled
        return Choice(DESIGN, parent, others, self._begin(experiment), told=inputs)

    def _begin(self, experiment: _OpenExperiment) -> int:
        self.state.begun += 1
        self.state.open[self.state.begun] = experiment
        return self.state.begun

    def _sample(self, population: Population, random: Random) -> _OpenExperiment:
        sampling, size = self._settings.sampling, self._settings.sample_size
        known = [*self.state.visits]
        if sampling == "islands" and self._islands.held():
            choice = self._islands.choose(population, random)
            return _OpenExperiment([choice.parent, *choice.others][:size], choice.home)
        if sampling == "random":
            return _OpenExperiment(sample_up_to(known, size, random))
        scores = self.ucb1_scores(population) if sampling == "ucb1" else self._values(population)
        return _OpenExperiment(sorted(population.ranked(known), key=lambda n: -scores[n])[:size])

    def _values(self, population: Population) -> dict[int, float]:
        values = population.scaled(self.state.visits)
        for number in population.working(values) if self._settings.judge else ():
            rating = float(population[number].notes.get(RATING, values[number]))
            values[number] += JUDGE_SHARE * (rating - values[number])
        return values

    def ucb1_scores(self, population: Population) -> dict[int, float]:
        """Return each experiment's UCB1 score, which is infinite if it was never sampled."""
        spread = math.log(max(1, sum(self.state.visits.values())))
        return {
            number: value + self._settings.exploration * math.sqrt(spread / visits)
            if (visits := self.state.visits[number])
            else math.inf
            for number, value in self._values(population).items()
        }

    def admit(
        self, population: Population, member: PopulationMember, random: Random
    ) -> ArchiveOutput:
        state = self.state
        if state.brief is None and not state.begun:
            state.due.append(Choice(MANAGE, member.number, errand=True))
        home = member.home or self._begin(_OpenExperiment([]))
        state.open[home].member = member.number
        best = population.ranked(state.open[home].sampled)[:1]
        inputs = {"shown_notes": [IDEA, ANALYSIS]}
        state.due.append(Choice(ANALYSE, member.number, best, home, errand=True, told=inputs))
        return ()

    def on_no_child(
        self, population: Population, choice: Choice, notes: Mapping[str, str]
    ) -> ArchiveOutput:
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
        warnings = [make_unrated_note(member.number)] if is_unrated else []
        if not notes.get(ANALYSIS):
            return warnings
        text = f"Tried: {member.summary}\nResult: {member.result}\n{notes[ANALYSIS]}"
        return [Note(text, {"kind": ANALYSIS}), *warnings]


async def manage(problem: ProgramProblem, step: Step, context: OperatorContext) -> StepOutcome:
    return StepOutcome(notes={BRIEF: await problem.coder.ask(step, context, _MANAGE)})


async def design(problem: ProgramProblem, step: Step, context: OperatorContext) -> StepOutcome:
    settings, cognition = problem.settings, ""
    if problem.has_notes:
        queries = [query or problem.coder.goal for query in step.inputs["queries"]]
        search = {"by": "meaning", "min_similarity": settings.min_similarity}
        cognition = await recall_notes(context, queries, settings.cognition_items, **search)
    sections = {"The brief": step.inputs[BRIEF], "What is known of this field": cognition}
    return await problem.coder.write(step, context, _DESIGN, sections, then_whole=True)


async def analyse(problem: ProgramProblem, step: Step, context: OperatorContext) -> StepOutcome:
    notes = {ANALYSIS: await problem.coder.ask(step, context, _ANALYSE)}
    if problem.settings.judge and step.inputs["metrics"]:
        with suppress(Rejected):  # keep the analysis, which is already paid for
            notes |= (await rate_program(problem.coder, step, context)).notes
    return StepOutcome(notes=notes)


def assemble(problem: ProgramProblem) -> ProgramParts:
    functions = {MANAGE: manage, DESIGN: design, ANALYSE: analyse}
    operators = {name: partial(function, problem) for name, function in functions.items()}
    return ProgramParts(AsiEvolveArchive(problem.settings), operators)


METHOD = Method(
    evolves="a program, with an analysis of every experiment",
    feedback="metrics and logs, a model's analysis of them, and your notes and papers",
    pick_when="evaluations cost far more than calls, and you have reading on the problem",
    departures=(
        "Visits count from the first draw. Upstream's UCB1 stays random in a fresh run.",
        "A failure counts as the worst score, not as 0, and a judge mixes with a scaled score.",
        "A program is never truncated. Edits match whole lines, not any substring.",
        "The manager writes one brief for the researchers, not each role's prompt.",
        "Without the memory extra, notes are found by keywords.",
    ),
    settings=AsiEvolveSettings,
    takes_notes=True,
    on_programs=assemble,
)
