"""Runs an algorithm that is written as `async` code as an ask-and-tell search.

The algorithm is a series of turns. A turn is a coroutine that awaits steps, and may read and change
the algorithm's state in between. No event loop runs it: it advances only inside `ask` and `tell`.
So a checkpoint from when no turn was open, with the log of events since, rebuilds every open turn.

Run folders store the fields of the dataclasses here, so those keep their names.
"""

from __future__ import annotations

import types
from collections import Counter
from collections.abc import Container, Coroutine, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Protocol, TypeVar

from evograft.core.artifact import Artifact, digest
from evograft.core.errors import InputError
from evograft.core.serialization import dumps, loads
from evograft.core.steps import (
    DECIDE,
    MEASURE,
    Decision,
    PastStep,
    RunLimits,
    RunProgress,
    SearchDone,
    Step,
    StepOutcome,
    Wait,
)
from evograft.search.stopping import PatienceStopper

T = TypeVar("T")
Work = Coroutine[Any, Any, T]
MAX_LOG_EVENTS = 4_000  # past this, no turn starts until the open ones end and the log is cleared
MAX_IDLE_TURNS = 10_000  # turns in a row that need no step, after which the search has stalled


@types.coroutine
def perform_steps(
    steps: Iterable[Step],
) -> Generator[list[Step], list[StepOutcome], list[StepOutcome]]:
    """Suspend the turn until the engine has run all these steps, and return their outcomes."""
    wanted = list(steps)
    return (yield wanted) if wanted else []


async def together(works: Iterable[Work[T]]) -> list[T]:
    """Await a routine's calls concurrently, and return their results in order.

    It replaces `asyncio.gather`, which needs an event loop:

        replies = await together(self.ask(question) for question in questions)
    """
    coroutines = list(works)
    results: dict[int, T] = {}
    to_send: dict[int, list[StepOutcome] | None] = dict.fromkeys(range(len(coroutines)))
    while to_send:
        wanted: dict[int, list[Step]] = {}
        for number, outcomes in to_send.items():
            try:
                wanted[number] = coroutines[number].send(outcomes)
            except StopIteration as end:
                results[number] = end.value
        found = iter(await perform_steps(step for steps in wanted.values() for step in steps))
        to_send = {number: [*islice(found, len(steps))] for number, steps in wanted.items()}
    return [results[number] for number in range(len(coroutines))]


@dataclass(frozen=True)
class RecoveredResult:
    """The last commit and the highest proposal number in an earlier release's history."""

    proposals: int
    best: Artifact | None
    score: float | None


@dataclass(frozen=True)
class UndecidedProposal:
    """A proposal whose turn could not be replayed, with the rewards that were already paid for."""

    proposed: Decision
    artifact: Artifact | None = None
    rewards: dict[int, float] = field(default_factory=dict)


class RoutineProtocol(Protocol):
    """What `RoutineSearch` needs of an algorithm. `evograft.methods.Routine` implements it."""

    steps_left: int | None  # the search sets this before each event
    decisions: list[Decision]  # the search empties this after each event

    @property
    def min_steps(self) -> int:
        """The steps that a turn needs to be of any use."""

    def max_open_turns(self, limits: RunLimits) -> int: ...

    def stop_reason(self, limits: RunLimits) -> str | None: ...

    async def run_turn(self) -> None: ...

    def best(self) -> Artifact: ...

    def checkpoint(self) -> str:
        """Return the state as JSON. It is called only while no turn is open."""

    def restore(self, state: str) -> None: ...

    def resume_from(self, result: RecoveredResult) -> None:
        """Take over the result and the numbering of an earlier release's history."""

    async def decide_on(self, undecided: UndecidedProposal) -> None:
        """Finish validating a proposal from an earlier release, or reject it."""


@dataclass(frozen=True)
class _TurnEvent:
    """The start of a turn or, if it has an `outcome`, the end of one of that turn's steps."""

    turn: int
    left: int | None  # steps in the budget
    place: int = 0  # the step's index among those that the turn awaits
    step: str = ""  # see `_step_key`
    outcome: StepOutcome | None = None
    handover: RecoveredResult | None = None  # after an upgrade: call `resume_from`, with no turn
    orphan: UndecidedProposal | None = None  # after an upgrade: the turn is `decide_on`


@dataclass
class _RoutineSearchState:
    checkpoint: str
    promoted: str  # the id of the artifact that was last announced as the result
    log: list[_TurnEvent] = field(default_factory=list)  # the events since the checkpoint
    turns: int = 0
    out: set[str] = field(default_factory=set)  # the steps in flight, as "turn place"
    retried: set[str] = field(default_factory=set)  # those that were lost once
    unsaid: list[Decision] = field(default_factory=list)  # for the next `tell` to return
    streaks: PatienceStopper = field(default_factory=PatienceStopper)
    limits: RunLimits | None = None
    strays: list[str] = field(default_factory=list)  # in flight at an upgrade, awaited by no turn


@dataclass
class _OpenTurn:
    work: Work[None]
    steps: Sequence[Step] = ()
    outcomes: dict[int, StepOutcome] = field(default_factory=dict)
    unsent: list[int] = field(default_factory=list)  # indexes into `steps`, last first


class RoutineSearch:
    """An ask-and-tell search that drives a routine's turns.

    The oldest turn's steps go first. A turn that the budget cuts short continues on a resume.
    """

    def __init__(self, routine: RoutineProtocol) -> None:
        self._routine = routine
        self._state = _RoutineSearchState(routine.checkpoint(), routine.best().id)
        self._open: dict[int, _OpenTurn] = {}

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        state, routine, limits, left = self._state, self._routine, progress.limits, progress.left
        if limits != state.limits:
            state.limits, state.streaks, state.retried = limits, PatienceStopper(), set()
        for _ in range(MAX_IDLE_TURNS):
            if left == 0:
                return self._finish("budget", progress)
            if step := self._next_step(left):
                return step
            if reason := self._stop_reason(limits):
                return self._finish(reason, progress)
            if not self._open and left is not None and left < routine.min_steps:
                return self._finish("budget", progress)
            if len(state.log) > MAX_LOG_EVENTS or len(self._open) >= routine.max_open_turns(limits):
                return Wait()
            state.turns += 1
            self._record(_TurnEvent(state.turns, left))
        return self._finish("stalled", progress)

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        """Pass an outcome to its turn. A step that was lost is sent again, once."""
        state = self._state
        if state.strays and (stray := digest(dumps(step))) in state.strays:
            state.strays.remove(stray)
        elif step.operator != DECIDE:
            number, place = step.note["turn"], step.note["place"]
            state.out.remove(name := f"{number} {place}")
            if _is_lost(outcome) and name not in state.retried:
                state.retried.add(name)
                self._open[number].unsent = sorted([*self._open[number].unsent, place])[::-1]
            else:
                state.retried.discard(name)
                self._record(_outcome_event(step, outcome))
        decisions, state.unsaid = state.unsaid, []
        return decisions

    def best(self) -> Artifact:
        return self._routine.best()

    def _next_step(self, left: int | None) -> Step | None:
        for number, turn in self._open.items():
            if turn.unsent:
                place = turn.unsent.pop()
                self._state.out.add(f"{number} {place}")
                note = {"turn": number, "place": place, "left": left}
                return replace(turn.steps[place], note=note)
        return None

    def _stop_reason(self, limits: RunLimits) -> str | None:
        if limits.rounds is not None and self._state.turns >= limits.rounds * limits.n_workers:
            return "rounds"
        return self._routine.stop_reason(limits) or self._state.streaks.reason(limits, False)

    def _finish(self, reason: str, progress: RunProgress) -> Step | Wait | SearchDone:
        """End the search, once no step is in flight and `tell` has returned every decision."""
        state, best = self._state, self.best()
        if state.out or state.strays:
            return Wait()
        if best.id != state.promoted:
            state.promoted = best.id
            why = "It stands by the method's own rule."
            state.unsaid.append(Decision("promoted", "promoted", "The result", why, artifact=best))
        if state.unsaid:
            return Wait() if progress.in_flight else Step(DECIDE, best)
        return SearchDone(reason)

    # Events

    def _record(self, event: _TurnEvent) -> None:
        """Log and apply a new event. Take a checkpoint if no turn is open after it."""
        state, routine = self._state, self._routine
        state.log.append(event)
        self._apply(event)
        state.streaks.note(routine.decisions)
        state.unsaid += routine.decisions
        routine.decisions.clear()
        if not self._open:
            state.checkpoint, state.log = routine.checkpoint(), []

    def _apply(self, event: _TurnEvent) -> None:
        routine = self._routine
        if event.handover:
            return routine.resume_from(event.handover)
        routine.steps_left = event.left
        if event.outcome is None:
            work = routine.decide_on(event.orphan) if event.orphan else routine.run_turn()
            self._open[event.turn] = _OpenTurn(work)
            return self._advance(event.turn, None)
        if not self._can_apply(event):
            raise InputError(
                "The method does not repeat the choices that this run recorded. "
                "A method has to keep its state in `state` and draw from `random`."
            )
        turn = self._open[event.turn]
        turn.outcomes[event.place] = event.outcome
        if len(turn.outcomes) == len(turn.steps):
            self._advance(event.turn, [turn.outcomes[n] for n in range(len(turn.steps))])
        return None

    def _can_apply(self, event: _TurnEvent) -> bool:
        """Whether there is room for the event's turn, or that turn awaits the event's step."""
        if event.outcome is None:
            limit = self._routine.max_open_turns(self._state.limits or RunLimits())
            return bool(event.handover or event.orphan) or len(self._open) < limit
        turn = self._open.get(event.turn)
        if not turn or event.place in turn.outcomes:
            return False
        return event.place < len(turn.steps) and _step_key(turn.steps[event.place]) == event.step

    def _advance(self, number: int, outcomes: list[StepOutcome] | None) -> None:
        """Run a turn until it awaits more steps, or ends."""
        turn = self._open[number]
        try:
            turn.steps = turn.work.send(outcomes)
        except StopIteration:
            del self._open[number]
        else:
            if not isinstance(turn.steps, list):
                raise InputError(
                    "A method's turn awaited something of asyncio's. It may await only the "
                    "methods of its Routine, and together(...)."
                )
            turn.outcomes, turn.unsent = {}, [*range(len(turn.steps))][::-1]

    # Saving and restoring

    def state(self) -> str:
        return dumps(self._state)

    def restore(self, state: str) -> None:
        self._state = loads(_RoutineSearchState, state)
        self._load_checkpoint(self._state.checkpoint)
        for event in self._state.log:
            self._apply(event)
        self._routine.decisions.clear()
        self._drop_sent_steps()

    def _load_checkpoint(self, checkpoint: str) -> None:
        # Open turns are closed first, so that their cleanup cannot change the restored state.
        for turn in self._open.values():
            turn.work.close()
        self._open = {}
        self._routine.restore(checkpoint)
        self._routine.decisions.clear()

    def _drop_sent_steps(self) -> None:
        for number, turn in self._open.items():
            in_flight = {n for n in turn.unsent if f"{number} {n}" in self._state.out}
            turn.unsent = [n for n in turn.unsent if n not in in_flight and n not in turn.outcomes]

    # Recovering a run that an earlier release started

    def is_waiting_for(self, step: Step) -> bool:
        return step.operator == DECIDE or self._can_apply(_outcome_event(step, StepOutcome()))

    def prepare_recovery(self, state: str) -> None:
        """Load the saved checkpoint, if it loads. `recover` then replays what it can of the log."""
        with suppress(Exception):  # a state of another shape can fail in any way
            self._load_checkpoint((saved := loads(_RoutineSearchState, state)).checkpoint)
            self._state = saved

    def recover(self, past: Sequence[PastStep]) -> None:
        """Replay each turn for as long as it asks for the steps that were recorded.

        A turn that asks for other steps continues from there, with the replies that were paid for.
        The result and the numbering come from the history, and its undecided proposals are decided.
        """
        state = self._state
        steps = [each for each in past if each.step.operator != DECIDE]
        unfinished = [each.step for each in steps if each.outcome is None]
        checkpoint, events = state.checkpoint, [*state.log, *self._unlogged_events(steps)]
        history = [decision for each in past for decision in each.decisions]
        unreported = [decision for decision in state.unsaid if decision not in history]

        unchanged, diverging = self._split_at_divergence(checkpoint, events, unfinished)
        self._rewind(checkpoint)
        self._replay(unchanged)
        state.unsaid, state.streaks = unreported, PatienceStopper()
        state.out, state.retried = set(), set()
        state.turns = max([state.turns, *(each.step.note["turn"] for each in steps)])
        promoted = [d.artifact.id for d in history if d.kind == "promoted" and d.artifact]
        state.promoted = [state.promoted, *promoted][-1]

        diverged = {event.turn for event in diverging}
        undecided = _find_undecided(steps, self._open.keys() - diverged, diverged)
        self._record(_TurnEvent(0, None, handover=_recover_result([*history, *unreported])))
        self._replay(diverging)
        for proposal in undecided:
            state.turns += 1
            self._record(_TurnEvent(state.turns, self._routine.steps_left, orphan=proposal))

        for step in unfinished:
            if self.is_waiting_for(step):
                state.out.add(f"{step.note['turn']} {step.note['place']}")
            else:
                state.strays.append(digest(dumps(step)))
        self._drop_sent_steps()

    def _unlogged_events(self, past: Sequence[PastStep]) -> Iterator[_TurnEvent]:
        """Yield the events after the saved state. A turn is taken to start at its first step."""
        state = self._state
        started = {event.turn for event in state.log}
        logged = Counter(e.turn for e in state.log if e.outcome and not _is_lost(e.outcome))
        for step, outcome in ((each.step, each.outcome) for each in past):
            if (turn := step.note["turn"]) not in started:
                if turn <= state.turns:
                    continue
                started.add(turn)
                yield _TurnEvent(turn, step.note["left"])
            if outcome is not None and not _is_lost(outcome):
                logged[turn] -= 1
                if logged[turn] < 0:
                    yield _outcome_event(step, outcome)

    def _split_at_divergence(
        self, checkpoint: str, events: Sequence[_TurnEvent], unfinished: Sequence[Step]
    ) -> tuple[list[_TurnEvent], list[_TurnEvent]]:
        """Return the events that replay as recorded, and those from which a turn diverges."""
        self._rewind(checkpoint)
        applied: list[_TurnEvent] = []
        advanced: dict[int, int] = {}  # by turn, the index of the last event that advanced it
        diverged: dict[int, int] = {}  # the same, for turns that then asked for other steps
        for event in (each for each in events if each.turn not in diverged):
            if self._can_apply(event):
                self._record(event)
                if event.turn not in self._open or not self._open[event.turn].outcomes:
                    advanced[event.turn] = len(applied)
                applied.append(event)
            elif event.turn in advanced:
                diverged[event.turn] = advanced[event.turn]
        for step in unfinished:
            if (turn := step.note["turn"]) in advanced and not self.is_waiting_for(step):
                diverged[turn] = advanced[turn]
        before: list[_TurnEvent] = []
        after: list[_TurnEvent] = []
        for index, event in enumerate(applied):
            (before if index < diverged.get(event.turn, len(applied)) else after).append(event)
        return before, after

    def _rewind(self, checkpoint: str) -> None:
        self._load_checkpoint(checkpoint)
        self._state.checkpoint, self._state.log = checkpoint, []

    def _replay(self, events: Sequence[_TurnEvent]) -> None:
        for event in filter(self._can_apply, events):
            self._record(event)


def _outcome_event(step: Step, outcome: StepOutcome) -> _TurnEvent:
    note = step.note
    return _TurnEvent(note["turn"], note["left"], note["place"], _step_key(step), outcome)


def _step_key(step: Step) -> str:
    """Identify a step without its prompt, so that a release may reword prompts."""
    return digest([step.operator, step.artifact.id, step.tasks])


def _is_lost(outcome: StepOutcome) -> bool:
    lost = any(rollout.status == "lost" for rollout in outcome.rollouts)
    return lost or outcome.rejection in ("lost", "budget")


def _recover_result(history: Sequence[Decision]) -> RecoveredResult:
    last = next((each for each in reversed(history) if each.kind == "committed"), None)
    proposals = max((each.edit or 0 for each in history), default=0)
    return RecoveredResult(proposals, last.artifact if last else None, last.score if last else None)


def _find_undecided(
    past: Sequence[PastStep], replayed: Container[int], diverged: Container[int]
) -> list[UndecidedProposal]:
    """Return the undecided proposals, except those whose turns were `replayed` and will decide.

    A proposal's artifact is the first that its turn then ran and had not run before. A turn that
    `diverged` makes its proposal again, so the old one gets no artifact and is rejected.
    """
    pending: dict[int, tuple[int, Decision]] = {}  # by proposal number, with the turn
    not_yet_run: dict[int, int] = {}  # a proposal number, by turn
    artifacts: dict[int, Artifact] = {}  # by proposal number
    seen: set[tuple[int, str]] = set()
    rewards: dict[str, dict[int, float]] = {}  # by artifact id
    for each in past:
        turn, artifact = each.step.note["turn"], each.step.artifact
        if each.step.operator == MEASURE:
            if (turn, artifact.id) not in seen and turn in not_yet_run:
                artifacts[not_yet_run.pop(turn)] = artifact
            seen.add((turn, artifact.id))
            for rollout in each.outcome.rollouts if each.outcome else ():
                if rollout.status != "lost":
                    rewards.setdefault(artifact.id, {})[rollout.task] = rollout.reward
        for decision in each.decisions:
            if decision.kind == "proposed" and decision.edit:
                pending[decision.edit], not_yet_run[turn] = (turn, decision), decision.edit
            elif decision.edit:
                pending.pop(decision.edit, None)
    undecided = []
    for number, (turn, decision) in pending.items():
        if turn not in replayed:
            found = None if turn in diverged else artifacts.get(number)
            paid = rewards.get(found.id, {}) if found else {}
            undecided.append(UndecidedProposal(decision, found, paid))
    return undecided
