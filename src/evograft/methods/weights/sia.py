"""SIA: a harness method and a learner take turns, each for as long as it pays.

Each runs as the search that it always is, on all but the validation tasks. What it has after each
round is measured on those, and only then is the pair of harness and adapter committed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from evograft.agents.solvers import PROMPT
from evograft.core.artifact import ADAPTER_KEY, METHOD_KEY, Artifact, Diff
from evograft.core.errors import unknown_name
from evograft.core.protocols import Search
from evograft.core.settings import nested_settings, parse_settings, whole
from evograft.core.steps import DECIDE, RunLimits, RunProgress, SearchDone, Step, StepOutcome
from evograft.core.text import format_count
from evograft.engine.final_eval import ResultExtras
from evograft.methods.base import Method, MethodParts, TaskProblem
from evograft.methods.registry import METHODS, get_method, list_methods
from evograft.methods.routine import Proposal, Routine, mean_score

HARNESS, LEARNER = SIDES = "harness", "learner"
VALIDATION_SHARE, MOST_VALIDATION = 0.2, 40
_PACE = {HARNESS: RunLimits(4, 8), LEARNER: RunLimits(32, 32)}


@dataclass(frozen=True)
class SiaSettings:
    harness: str = "default"
    learner: str = "grpo"
    harness_settings: Mapping[str, Any] = nested_settings()
    learner_settings: Mapping[str, Any] = nested_settings()
    round: int = whole(100)
    patience: int = whole(3)
    validation: int | None = whole(None)
    earlier: str = ""

    def __post_init__(self) -> None:
        for side in SIDES:
            if _side_of(name := getattr(self, side)) != side:
                raise unknown_name(side, name, (n for n in METHODS if _side_of(n) == side))


def _side_of(name: str) -> str | None:
    if name == "sia" or (name not in METHODS and name not in list_methods()):
        return None
    method = get_method(name)
    if method.kind == "solver" or not (method.on_tasks or method.on_agents):
        return None
    return HARNESS if method.trains == "never" else LEARNER


@dataclass
class SiaPhase:
    """One side's spell. `search` is its saved state, and `latest` what it last committed."""

    number: int
    start: Artifact
    latest: Artifact
    measured: str
    search: str = ""
    barren: int = 0  # its steps since the pair last gained
    paid: bool = False
    against: str = ""  # the best pair that it knows of, which only a recovery changes unseen

    @property
    def side(self) -> str:
        return SIDES[self.number % 2]


@dataclass
class SiaState:
    phase: SiaPhase | None = None
    fruitless: int = 0  # phases in a row
    commits: dict[str, int] = field(default_factory=dict)
    epilogue: ResultExtras = field(default_factory=ResultExtras)


class Sia(Routine[SiaState]):
    @property
    def validation(self) -> range:
        """The last tasks, so that the others keep their numbers."""
        tasks = len(self.problem.tasks)
        usual = min(round(VALIDATION_SHARE * tasks), MOST_VALIDATION)
        return range(tasks - max(1, min(self.settings.validation or usual, tasks - 1)), tasks)

    @property
    def needs(self) -> int:
        return 2 * len(self.validation)

    def build_side(self, side: str, start: Artifact, seed: int = 0) -> MethodParts:
        method = get_method(name := getattr(self.settings, side))
        settings = parse_settings(method.settings, getattr(self.settings, f"{side}_settings"))
        if side == HARNESS:  # a recipe is searched for again, from the prompt that it holds
            start = (
                Artifact({self.problem.home: start[PROMPT]})
                if METHOD_KEY in start
                else start.harness
            )
        tasks = self.problem.tasks[: self.validation.start] or self.problem.tasks
        changes = {"start": start, "tasks": tasks, "seed": seed, "settings": settings}
        assemble = method.on_tasks or method.on_agents
        assert assemble
        return assemble(replace(self.problem, method=name, **changes))

    async def begin(self) -> None:
        self.standing.score = mean_score(await self.validate(self.start.artifact))
        self._open(0)

    async def turn(self) -> None:
        state, phase = self.state, self.state.phase
        assert phase
        parts = self._resumed(phase)
        over = await self._round(parts.search, phase)
        phase.search = parts.search.state()
        if phase.latest.id != phase.measured and await self._gains(phase):
            state.commits[phase.side] = state.commits.get(phase.side, 0) + 1
            state.epilogue = parts.epilogue() if phase.side == LEARNER else state.epilogue
        phase.against = self.standing.best.id
        if over:
            state.fruitless = 0 if phase.paid else state.fruitless + 1
            if state.fruitless >= len(SIDES) and not self._is_short:
                self.end("patience")
            self._open(phase.number + 1)

    def _resumed(self, phase: SiaPhase) -> MethodParts:
        """After an upgrade, a side starts again from the latest that was committed."""
        best, seed = self.standing.best, self.problem.seed + phase.number
        if phase.against not in ("", best.id):
            phase.start, phase.latest, phase.measured, phase.search = best, best, best.id, ""
        parts = self.build_side(phase.side, phase.start, seed)
        try:
            if phase.search:
                parts.search.restore(phase.search)
        except Exception:  # a state of another shape can fail in any way
            phase.start, phase.search = phase.latest, ""
            return self.build_side(phase.side, phase.start, seed)
        return parts

    def _open(self, number: int) -> None:
        best = self.standing.best
        self.state.phase = phase = SiaPhase(number, best, best, best.id, against=best.id)
        self.remark(f"It is the turn of {getattr(self.settings, phase.side)}, the {phase.side}.")

    @property
    def _is_short(self) -> bool:
        """Whether it is the budget that cuts phases off."""
        return self.left is not None and self.left < self.settings.round

    async def _round(self, search: Search, phase: SiaPhase) -> bool:
        """Whether the search is over. Its budget is what it may spend with no gain."""
        weights, goal = (
            Diff({ADAPTER_KEY: phase.start.get(ADAPTER_KEY)}),
            phase.barren + self.settings.round,
        )

        def paired(artifact: Artifact) -> Artifact:
            return artifact.apply(weights) if phase.side == HARNESS else artifact

        while phase.barren < goal:
            steps, answer = self._wave(search, phase)
            if not steps:
                phase.latest = (
                    paired(search.best()) if isinstance(answer, SearchDone) else phase.latest
                )
                return True
            work = [replace(s, artifact=paired(s.artifact)) for s in steps if s.operator != DECIDE]
            outcomes = iter(await self.perform(work))
            phase.barren += len(work)
            for step in steps:
                outcome = StepOutcome() if step.operator == DECIDE else next(outcomes)
                for decision in search.tell(step, replace(outcome, seconds=0.0)):
                    if decision.kind not in ("proposed", "promoted"):
                        self.remark(f"The {phase.side} {decision.kind}: {decision.summary}")
                    if decision.artifact is not None:
                        phase.latest = paired(decision.artifact)
        return False

    def _wave(self, search: Search, phase: SiaPhase) -> tuple[list[Step], object]:
        limits, left = (
            _PACE[phase.side],
            self.settings.patience * self.settings.round - phase.barren,
        )
        if self.left is not None:
            left = min(left, self.left - len(self.validation) - limits.max_concurrency)
        steps: list[Step] = []
        answer: object = None
        while len(steps) < limits.max_concurrency:
            answer = search.ask(RunProgress(limits, len(steps), max(0, left - len(steps))))
            if not isinstance(answer, Step):
                break
            steps.append(answer)
        return steps, answer

    async def _gains(self, phase: SiaPhase) -> bool:
        name, best = getattr(self.settings, phase.side), self.standing.best
        about = f"New weights, by {name}" if phase.side == LEARNER else ""
        proposal = self.propose(Proposal(best), phase.latest, name, about)
        phase.measured, scores = phase.latest.id, await self.validate(phase.latest)
        self.admit(proposal, scores)
        if gained := self.standing.best != best:
            phase.barren, phase.paid = 0, True
        return gained

    def epilogue(self) -> ResultExtras:
        found, commits = self.state.epilogue, self.state.commits
        shares = (f"{format_count(commits.get(side, 0), 'gain')} by the {side}" for side in SIDES)
        return replace(found, notes=[f"On validation: {', '.join(shares)}.", *found.notes])


def assemble(problem: TaskProblem) -> MethodParts:
    routine = Sia(problem, SiaState())
    harness, learner = (routine.build_side(side, problem.start) for side in SIDES)
    return routine.parts(
        {**harness.operators, **learner.operators},
        models={**harness.models, **learner.models},
        lookups={**harness.lookups, **learner.lookups},
        wrapper=harness.wrapper,
    )


METHOD = Method(
    kind="learner",
    fidelity="reconstruction",
    evolves="a harness and an adapter, as one pair",
    feedback="whatever each side uses, and validation tasks that neither sees",
    pick_when="some of what is missing can be written down, and the rest has to be trained",
    departures=(
        "You give the first harness and name the learner. No model chooses either.",
        "It changes sides by a rule, after three rounds with no gain on validation.",
    ),
    settings=SiaSettings,
    trains="always",
    submethods=lambda settings: (settings.harness, settings.learner),
    on_tasks=assemble,
)
