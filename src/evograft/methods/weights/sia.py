"""SIA: a harness method and a learner alternate, each for as long as it improves the result.

Each side is its usual search, run through ask and tell on all but the validation tasks. After each
round its latest version is measured on those, and only then is the pair committed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from evograft.agents.solvers import PROMPT
from evograft.core.artifact import ADAPTER_KEY, METHOD_KEY, Artifact, Diff
from evograft.core.errors import unknown_name
from evograft.core.protocols import Search
from evograft.core.settings import nested_settings, parse_settings
from evograft.core.steps import DECIDE, RunLimits, RunProgress, SearchDone, Step, StepOutcome
from evograft.core.text import format_count
from evograft.engine.final_eval import ResultExtras
from evograft.methods import Method, Proposal, Routine, ValidationSplit, whole
from evograft.methods.base import MethodParts, TaskProblem
from evograft.methods.registry import METHODS, get_method, list_methods
from evograft.methods.routine import mean_score

HARNESS, LEARNER = SIDES = "harness", "learner"
_LIMITS = {HARNESS: RunLimits(4, 8), LEARNER: RunLimits(32, 32)}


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
            if _get_side(name := getattr(self, side)) != side:
                raise unknown_name(side, name, (n for n in METHODS if _get_side(n) == side))


def _get_side(name: str) -> str | None:
    """Returns the side that this method can take, if any."""
    if name == "sia" or (name not in METHODS and name not in list_methods()):
        return None
    method = get_method(name)
    if method.kind == "solver" or not (method.on_tasks or method.on_agents):
        return None
    return HARNESS if method.trains == "never" else LEARNER


@dataclass
class SiaPhase:
    """The progress of one side's search, from when it starts until the other side takes over."""

    number: int
    start: Artifact
    latest: Artifact  # what the search last committed
    measured: str  # the id of the last version that was validated
    search: str = ""  # the search's saved state
    barren: int = 0  # steps since the last gain on validation
    paid: bool = False  # whether it has gained at all
    against: str = ""  # the id of the best pair after its last round. A recovery may replace that.

    @property
    def side(self) -> str:
        return SIDES[self.number % 2]

    def pair(self, artifact: Artifact) -> Artifact:
        """Adds the adapter to a harness method's artifact. A learner's holds both already."""
        adapter = Diff({ADAPTER_KEY: self.start.get(ADAPTER_KEY)})
        return artifact.apply(adapter) if self.side == HARNESS else artifact


@dataclass
class SiaState:
    phase: SiaPhase | None = None
    fruitless: int = 0  # consecutive phases with no gain
    commits: dict[str, int] = field(default_factory=dict)  # by side
    epilogue: ResultExtras = field(default_factory=ResultExtras)  # the learner's, at its last gain


class Sia(Routine[SiaState]):
    """A turn is one round of the current side."""

    split = ValidationSplit(share=0.2, most=40)

    @property
    def validation(self) -> range:
        """The last tasks, so that the others have the same numbers in each side's search."""
        count = len(self.problem.tasks)
        return range(count - self.split.size(count, self.settings.validation), count)

    @property
    def min_steps(self) -> int:
        return 2 * len(self.validation)

    def build_side(self, side: str, start: Artifact, seed: int = 0) -> MethodParts:
        method = get_method(name := getattr(self.settings, side))
        settings = parse_settings(method.settings, getattr(self.settings, f"{side}_settings"))
        if side == HARNESS and METHOD_KEY in start:  # a recipe starts again from its prompt
            start = Artifact({self.problem.default_key: start[PROMPT]})
        elif side == HARNESS:
            start = start.harness
        tasks = self.problem.tasks[: self.validation.start] or self.problem.tasks
        changes = {"start": start, "tasks": tasks, "seed": seed, "settings": settings}
        assemble = method.on_tasks or method.on_agents
        assert assemble
        return assemble(replace(self.problem, method=name, **changes))

    async def begin(self) -> None:
        self.status.score = mean_score(await self.validate(self.start.artifact))
        self._start_phase(0)

    async def turn(self) -> None:
        state, phase = self.state, self.state.phase
        assert phase
        parts = self._restore_side(phase)
        is_over = await self._run_round(parts.search, phase)
        phase.search = parts.search.state()
        if phase.latest.id != phase.measured and await self._commit_if_better(phase):
            phase.barren, phase.paid = 0, True
            state.commits[phase.side] = state.commits.get(phase.side, 0) + 1
            if phase.side == LEARNER:
                state.epilogue = parts.result_extras()
        phase.against = self.latest.id
        if is_over:
            state.fruitless = 0 if phase.paid else state.fruitless + 1
            is_out_of_budget = self.steps_left is not None and self.steps_left < self.settings.round
            if state.fruitless >= len(SIDES) and not is_out_of_budget:
                self.end("patience")
            self._start_phase(phase.number + 1)

    def result_extras(self) -> ResultExtras:
        extras, commits = self.state.epilogue, self.state.commits
        gains = (f"{format_count(commits.get(side, 0), 'gain')} by the {side}" for side in SIDES)
        return replace(extras, notes=[f"On validation: {', '.join(gains)}.", *extras.notes])

    def _start_phase(self, number: int) -> None:
        best = self.latest
        self.state.phase = phase = SiaPhase(number, best, best, best.id, against=best.id)
        self.remark(f"It is the turn of {getattr(self.settings, phase.side)}, the {phase.side}.")

    def _restore_side(self, phase: SiaPhase) -> MethodParts:
        """Rebuilds the search. If an upgrade broke its state, it restarts from its last commit."""
        best, seed = self.latest, self.problem.seed + phase.number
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

    async def _run_round(self, search: Search, phase: SiaPhase) -> bool:
        """Runs about `round` of the search's steps, and returns whether the search is over."""
        end = phase.barren + self.settings.round
        while phase.barren < end:
            steps, is_done = self._ask_steps(search, phase)
            if not steps:
                if is_done:
                    phase.latest = phase.pair(search.best())
                return True
            work = [s for s in steps if s.operator != DECIDE]
            paired = [replace(step, artifact=phase.pair(step.artifact)) for step in work]
            outcomes = iter(await self.run_steps(paired))
            phase.barren += len(work)
            for step in steps:
                outcome = StepOutcome() if step.operator == DECIDE else next(outcomes)
                for decision in search.tell(step, replace(outcome, seconds=0.0)):
                    if decision.kind not in ("proposed", "promoted"):
                        self.remark(f"The {phase.side} {decision.kind}: {decision.summary}")
                    if decision.artifact is not None:
                        phase.latest = phase.pair(decision.artifact)
        return False

    def _ask_steps(self, search: Search, phase: SiaPhase) -> tuple[list[Step], bool]:
        """Returns the steps that can run at once, and whether the search says that it is done.

        The search's budget is the number of steps that it may still take without a gain.
        """
        limits = _LIMITS[phase.side]
        left = self.settings.patience * self.settings.round - phase.barren
        if self.steps_left is not None:
            left = min(left, self.steps_left - len(self.validation) - limits.max_concurrency)
        steps: list[Step] = []
        while len(steps) < limits.max_concurrency:
            answer = search.ask(RunProgress(limits, len(steps), max(0, left - len(steps))))
            if not isinstance(answer, Step):
                return steps, isinstance(answer, SearchDone)
            steps.append(answer)
        return steps, False

    async def _commit_if_better(self, phase: SiaPhase) -> bool:
        name, best = getattr(self.settings, phase.side), self.latest
        summary = f"New weights, by {name}" if phase.side == LEARNER else ""
        proposal = self.propose(Proposal(best), phase.latest, name, summary)
        phase.measured, scores = phase.latest.id, await self.validate(phase.latest)
        self.admit(proposal, scores)
        return self.latest != best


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
