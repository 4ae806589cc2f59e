"""Mem0: extracts facts from each task and its feedback, and retrieves them for each input."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from evograft.agents.memory.mem0 import (
    FACTS,
    NEIGHBOURS,
    FactRetrievalSolver,
    Mem0Mode,
    extract_facts,
    reconcile_fact,
    retrieve_facts,
)
from evograft.agents.solvers import PROMPT
from evograft.core.artifact import Artifact
from evograft.core.errors import Rejected
from evograft.core.steps import NEAREST, Step
from evograft.core.task import Rollout
from evograft.methods import Method, Proposal, one_of, together, whole
from evograft.methods.base import MethodParts, TaskProblem
from evograft.methods.prompts.windowed import WindowedRoutine, WindowState
from evograft.operators.leakage import reject_private_data

_EXTRACT = "An assistant answered this case. Remember what would help it with similar inputs."


@dataclass(frozen=True)
class Mem0Settings:
    mode: Mem0Mode = one_of("paper", "add-only")  # noqa: RUF009 (it makes a field)
    recall: int = whole(5, high=1_000)
    batch: int = whole(8)
    max_facts: int = whole(1_000, high=10_000)
    embedder: str = "auto"
    validation: int | None = whole(None)
    window: int | None = whole(None)


@dataclass
class Mem0State(WindowState):
    latest: Proposal
    facts: list[str] = field(default_factory=list)
    has_changed: bool = False  # since the last validation


class Mem0Routine(WindowedRoutine[Mem0State]):
    async def turn(self) -> None:
        state, settings = self.state, self.settings
        batch = self.training[state.seen : state.seen + settings.batch]
        rollouts = await self.run(state.latest.artifact, batch)
        drawn = await together(self.catch_rejection(self._extract(each)) for each in rollouts)
        for fact in (fact for facts in drawn for fact in facts or ()):
            if len(state.facts) < settings.max_facts:
                await self.catch_rejection(self._reconcile(fact))
            if self.is_last_chance(2) and (self.steps_left or 0) >= self.min_steps:
                await self._validate_facts()
        state.seen += len(batch)
        state.unvalidated += len(batch)
        is_last = self._is_finished or self.is_last_chance(2 * settings.batch + 2)
        if is_last or state.unvalidated >= self.window:
            await self._validate_facts()
        if self._is_finished:
            self.end()

    async def _validate_facts(self) -> None:
        state = self.state
        if state.has_changed:
            state.latest, state.has_changed = await self.validate_window(state.latest), False
            state.facts = [*filter(None, state.latest.artifact.get(FACTS, "").split("\n"))]

    @property
    def _is_finished(self) -> bool:
        state = self.state
        return state.seen >= len(self.training) or len(state.facts) >= self.settings.max_facts

    async def _extract(self, rollout: Rollout) -> list[str]:
        opening = await self.format_opening(rollout.task)
        return await extract_facts(self.ask, self.format_rollout(rollout), opening, _EXTRACT)

    async def _reconcile(self, fact: str) -> None:
        """Add a fact, or have it update or replace one of the most similar stored facts."""
        state, similar = self.state, []
        if state.facts:
            asked = {"asked": [fact, NEIGHBOURS, "paper"]}
            step = Step(NEAREST, state.latest.artifact, inputs=asked)
            similar = (await self.run_step(step)).notes[FACTS].splitlines()
        change = await reconcile_fact(self.ask, fact, similar, self.settings.mode)
        reject_private_data(self.start.artifact, Artifact({FACTS: change.text}), self.problem.tasks)
        self.problem.refuse_new_columns(change.text)
        kept = (each for each in state.facts if each != change.old)
        facts = [*dict.fromkeys([*kept, change.text])]
        if change.action != "none" and facts != state.facts:
            state.facts = facts
            state.latest = self.propose(state.latest, self._artifact(), change.action)
            state.has_changed = True
            self.keep(state.latest, "A fact is validated with the others of its window.")
        if change.fault:
            raise Rejected("unreadable", f"{change.fault}, so the fact was added as new")

    def _artifact(self) -> Artifact:
        prompt = self.start.artifact[self.problem.default_key]
        return self.problem.make_solver_artifact(
            {PROMPT: prompt, FACTS: "\n".join(self.state.facts)}
        )


def make_solver(model: Any, settings: Mem0Settings) -> FactRetrievalSolver:
    solver = FactRetrievalSolver(model, settings.recall, settings.mode, settings.embedder)
    solver.index.memory.get_ready()
    return solver


def assemble(problem: TaskProblem) -> MethodParts:
    routine = Mem0Routine(problem, Mem0State(Proposal(problem.start)))
    solver = make_solver(problem.model, problem.settings)
    return routine.parts({NEAREST: retrieve_facts}, wrapper=solver)


METHOD = Method(
    kind="memory",
    evolves="short facts, of which each input is shown the nearest",
    feedback="each task with its answer and feedback, and a validation score",
    pick_when="inputs need facts that are too many for one prompt",
    departures=(
        "There is no graph of entities. An entity is a name with a capital, or a quoted phrase.",
        "A fact that contradicts another takes its place, in the one call that deletes it.",
        "In a run, each task is a conversation of its own.",
        "The facts are validated after each window of tasks, and undone if they are clearly worse.",
        "The result is the memory that validates best, if that beats the start.",
    ),
    settings=Mem0Settings,
    wrapper=make_solver,
    on_tasks=assemble,
)
