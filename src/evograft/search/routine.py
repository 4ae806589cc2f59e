"""Runs an algorithm that is written as `async` code as an ask-and-tell search.

Makes a search of an algorithm that is written as plain `async` code, one turn at a time.

A turn awaits steps, and may read and change the algorithm's state in between. No event loop runs
it: it moves only when the search is asked or told something. So the state at a moment when no turn
was open, with all that has happened since, is enough to rebuild every open turn.
"""

from __future__ import annotations

import types
from collections import Counter
from collections.abc import Container, Coroutine, Generator, Iterable, Iterator, Mapping, Sequence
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
from evograft.core.task import Rollout
from evograft.search.stopping import PatienceStopper

T = TypeVar("T")
Work = Coroutine[Any, Any, T]
LONGEST_LOG = 4_000  # events, after which open turns are let finish, so that it can be cleared
MOST_IDLE = 10_000  # turns in a row that needed no step


class RecoverableRoutine(Protocol):
    """The part of a `Routine` that this needs. Its standing and proposals are of a layer above."""

    standing: Any
    start: Any

    @property
    def validation(self) -> range: ...

    async def run(self, artifact: Artifact, tasks: Sequence[int]) -> list[Rollout]: ...

    def admit(self, proposal: Any, scores: Mapping[int, float]) -> None: ...

    def reject(self, proposal: Any, evidence: str, reason: str) -> None: ...


@dataclass(frozen=True)
class RecoveredResult:
    proposals: int
    best: Artifact | None
    score: float | None

    def give_to(self, heir: RecoverableRoutine) -> None:
        standing = heir.standing
        standing.proposals = max(standing.proposals, self.proposals)
        if self.best is not None and self.best != standing.best:
            standing.best, standing.score = self.best, self.score


def recover_result(history: Sequence[Decision]) -> RecoveredResult:
    last = next((each for each in reversed(history) if each.kind == "committed"), None)
    proposals = max((each.edit or 0 for each in history), default=0)
    return RecoveredResult(proposals, last.artifact if last else None, last.score if last else None)


@dataclass(frozen=True)
class UndecidedProposal:
    """An undecided proposal whose turn is gone, with the rewards that were paid for."""

    proposed: Decision
    artifact: Artifact | None = None
    rewards: dict[int, float] = field(default_factory=dict)

    async def judge(self, heir: RecoverableRoutine) -> None:
        it, artifact = self.proposed, self.artifact
        named = {"number": it.edit, "author": it.author, "summary": it.summary, "parent": it.parent}
        proposal = replace(heir.start, **named)
        if artifact is None or heir.standing.score is None or not heir.validation:
            return heir.reject(proposal, "an upgrade ended its turn", "stale")
        scores = {task: self.rewards[task] for task in heir.validation if task in self.rewards}
        rollouts = await heir.run(artifact, [n for n in heir.validation if n not in scores])
        scores |= {each.task: each.reward for each in rollouts}
        return heir.admit(replace(proposal, artifact=artifact), scores)


def find_undecided(
    past: Sequence[PastStep], live: Container[int], redone: Container[int]
) -> list[UndecidedProposal]:
    """Turns that are `live` judge their own proposals, and those that are `redone` make them anew.

    A proposal's text is that of the first artifact that its turn then ran, and had not run before.
    """
    pending: dict[int, tuple[int, Decision]] = {}
    unrun: dict[int, int] = {}  # by turn
    texts: dict[int, Artifact] = {}
    seen: set[tuple[int, str]] = set()
    rewards: dict[str, dict[int, float]] = {}
    for each in past:
        turn, artifact = each.step.note["turn"], each.step.artifact
        if each.step.operator == MEASURE:
            if (turn, artifact.id) not in seen and turn in unrun:
                texts[unrun.pop(turn)] = artifact
            seen.add((turn, artifact.id))
            for rollout in each.outcome.rollouts if each.outcome else ():
                if rollout.status != "lost":
                    rewards.setdefault(artifact.id, {})[rollout.task] = rollout.reward
        for decision in each.decisions:
            if decision.kind == "proposed" and decision.edit:
                pending[decision.edit], unrun[turn] = (turn, decision), decision.edit
            elif decision.edit:
                pending.pop(decision.edit, None)
    orphans = []
    for number, (turn, decision) in pending.items():
        if turn not in live:
            text = None if turn in redone else texts.get(number)
            orphans.append(
                UndecidedProposal(decision, text, rewards.get(text.id, {}) if text else {})
            )
    return orphans


@types.coroutine
def perform_steps(
    steps: Iterable[Step],
) -> Generator[list[Step], list[StepOutcome], list[StepOutcome]]:
    """Has the engine do all of these at once."""
    wanted = list(steps)
    return (yield wanted) if wanted else []


async def together(works: Iterable[Work[T]]) -> list[T]:
    """Like `asyncio.gather`, within a turn."""
    every = list(works)
    results: dict[int, T] = {}
    given: dict[int, list[StepOutcome] | None] = dict.fromkeys(range(len(every)))
    while given:
        wanted: dict[int, list[Step]] = {}
        for number, outcomes in given.items():
            try:
                wanted[number] = every[number].send(outcomes)
            except StopIteration as end:
                results[number] = end.value
        found = iter(await perform_steps(step for steps in wanted.values() for step in steps))
        given = {number: [*islice(found, len(steps))] for number, steps in wanted.items()}
    return [results[number] for number in range(len(every))]


class RoutineProtocol(RecoverableRoutine, Protocol):
    """The algorithm. `left` is set for it, and what it puts in `decisions` is taken from there."""

    left: int | None
    decisions: list[Decision]

    @property
    def needs(self) -> int:
        """The steps without which a new turn would be wasted."""

    def width(self, limits: RunLimits) -> int:
        """The most turns that may be open."""

    def why_stop(self, limits: RunLimits) -> str | None: ...

    async def play(self) -> None: ...

    def best(self) -> Artifact: ...

    def checkpoint(self) -> str:
        """Its state as JSON. It is asked only while no turn is open."""

    def restore(self, state: str) -> None: ...


@dataclass(frozen=True)
class _TurnEvent:
    """A turn began or, with an outcome, heard of one of its steps.

    After an upgrade, it may instead be the `handover`, or begin a turn that judges an `orphan`.
    """

    turn: int
    left: int | None
    place: int = 0
    step: str = ""
    outcome: StepOutcome | None = None
    handover: RecoveredResult | None = None
    orphan: UndecidedProposal | None = None


@dataclass
class _RoutineSearchState:
    checkpoint: str
    promoted: str
    log: list[_TurnEvent] = field(default_factory=list)
    turns: int = 0
    out: set[str] = field(default_factory=set)  # the steps in flight
    retried: set[str] = field(default_factory=set)
    unsaid: list[Decision] = field(default_factory=list)
    streaks: PatienceStopper = field(default_factory=PatienceStopper)
    limits: RunLimits | None = None
    strays: list[str] = field(default_factory=list)  # in flight at an upgrade, and awaited by none


@dataclass
class _OpenTurn:
    work: Work[None]
    steps: Sequence[Step] = ()
    outcomes: dict[int, StepOutcome] = field(default_factory=dict)
    waiting: list[int] = field(default_factory=list)  # the places not yet asked for, last first


class RoutineSearch:
    """The oldest turn's steps go first. Turns that a budget cuts short wait for a resume."""

    def __init__(self, player: RoutineProtocol) -> None:
        self._player = player
        self._state = _RoutineSearchState(player.checkpoint(), player.best().id)
        self._open: dict[int, _OpenTurn] = {}

    def best(self) -> Artifact:
        return self._player.best()

    def state(self) -> str:
        return dumps(self._state)

    def restore(self, state: str) -> None:
        self._state = loads(_RoutineSearchState, state)
        self._go_back(self._state.checkpoint)
        for event in self._state.log:
            self._apply(event)
        self._player.decisions.clear()
        self._list_waiting()

    def is_waiting_for(self, step: Step) -> bool:
        return step.operator == DECIDE or self._fits(_heard(step, StepOutcome()))

    def prepare_recovery(self, state: str) -> None:
        """Takes the checkpoint, if that loads. `recover` replays what it can of the log."""
        with suppress(Exception):  # a state of another shape can fail in any way
            self._go_back((saved := loads(_RoutineSearchState, state)).checkpoint)
            self._state = saved

    def recover(self, past: Sequence[PastStep]) -> None:
        """Each turn is replayed for as long as it asks for the steps that were recorded.

        One that asks for others goes on from there, with the replies that it has paid for. The
        result and the numbering are the history's, and what that left undecided is judged.
        """
        state = self._state
        steps = [each for each in past if each.step.operator != DECIDE]
        checkpoint, events = state.checkpoint, [*state.log, *self._unheard(steps)]
        history = [decision for each in past for decision in each.decisions]
        unsaid = [decision for decision in state.unsaid if decision not in history]
        awaited = [_heard(each.step, StepOutcome()) for each in steps if each.outcome is None]
        faithful, again = self._divide(checkpoint, events, awaited)
        self._rewind(checkpoint)
        self._replay(faithful)
        state.unsaid, state.streaks, state.out, state.retried = (
            unsaid,
            PatienceStopper(),
            set(),
            set(),
        )
        state.turns = max([state.turns, *(each.step.note["turn"] for each in steps)])
        promoted = [d.artifact.id for d in history if d.kind == "promoted" and d.artifact]
        state.promoted = [state.promoted, *promoted][-1]
        astray = {event.turn for event in again}
        orphans = find_undecided(steps, self._open.keys() - astray, astray)
        self._happen(_TurnEvent(0, None, handover=recover_result([*history, *unsaid])))
        self._replay(again)
        for orphan in orphans:
            state.turns += 1
            self._happen(_TurnEvent(state.turns, self._player.left, orphan=orphan))
        for step in (each.step for each in steps if each.outcome is None):
            if self.is_waiting_for(step):
                state.out.add(f"{step.note['turn']} {step.note['place']}")
            else:
                state.strays.append(digest(dumps(step)))
        self._list_waiting()

    def _unheard(self, past: Sequence[PastStep]) -> Iterator[_TurnEvent]:
        """What happened after the state was saved. A turn is taken to begin at its first step."""
        state = self._state
        begun = {event.turn for event in state.log}
        heard = Counter(e.turn for e in state.log if e.outcome and not _is_lost(e.outcome))
        for step, outcome in ((each.step, each.outcome) for each in past):
            if (turn := step.note["turn"]) not in begun:
                if turn <= state.turns:
                    continue
                begun.add(turn)
                yield _TurnEvent(turn, step.note["left"])
            if outcome is not None and not _is_lost(outcome):
                heard[turn] -= 1
                if heard[turn] < 0:
                    yield _heard(step, outcome)

    def _divide(
        self, checkpoint: str, events: Sequence[_TurnEvent], awaited: Sequence[_TurnEvent]
    ) -> tuple[list[_TurnEvent], list[_TurnEvent]]:
        """The events that replay as they went, and those from which a turn goes another way."""
        self._rewind(checkpoint)
        fitted: list[_TurnEvent] = []
        moved: dict[int, int] = {}  # by turn, the place in `fitted` of the last that moved it
        astray: dict[int, int] = {}
        for event in (each for each in events if each.turn not in astray):
            if self._fits(event):
                self._happen(event)
                if event.turn not in self._open or not self._open[event.turn].outcomes:
                    moved[event.turn] = len(fitted)
                fitted.append(event)
            elif event.turn in moved:
                astray[event.turn] = moved[event.turn]
        astray |= {e.turn: moved[e.turn] for e in awaited if e.turn in moved and not self._fits(e)}
        faithful: list[_TurnEvent] = []
        again: list[_TurnEvent] = []
        for place, event in enumerate(fitted):
            (faithful if place < astray.get(event.turn, len(fitted)) else again).append(event)
        return faithful, again

    def _rewind(self, checkpoint: str) -> None:
        self._go_back(checkpoint)
        self._state.checkpoint, self._state.log = checkpoint, []

    def _replay(self, events: Sequence[_TurnEvent]) -> None:
        for event in filter(self._fits, events):
            self._happen(event)

    def _fits(self, event: _TurnEvent) -> bool:
        if event.outcome is None:
            width = self._player.width(self._state.limits or RunLimits())
            return bool(event.handover or event.orphan) or len(self._open) < width
        turn = self._open.get(event.turn)
        if not turn or event.place in turn.outcomes:
            return False
        return [*map(_name_of, turn.steps[event.place : event.place + 1])] == [event.step]

    def _go_back(self, checkpoint: str) -> None:
        """Open turns are closed first, lest what they do on closing reach the restored state."""
        for turn in self._open.values():
            turn.work.close()
        self._open = {}
        self._player.restore(checkpoint)
        self._player.decisions.clear()

    def _list_waiting(self) -> None:
        for number, turn in self._open.items():
            busy = {n for n in turn.waiting if f"{number} {n}" in self._state.out}
            turn.waiting = [n for n in turn.waiting if n not in busy and n not in turn.outcomes]

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        state, limits = self._state, progress.limits
        if limits != state.limits:
            state.limits, state.streaks, state.retried = limits, PatienceStopper(), set()
        for _ in range(MOST_IDLE):
            if progress.left == 0:
                return self._close("budget", progress)
            if step := self._next_step(progress.left):
                return step
            if reason := self._why_stop(limits):
                return self._close(reason, progress)
            if not self._open and progress.left is not None and progress.left < self._player.needs:
                return self._close("budget", progress)
            if len(state.log) > LONGEST_LOG or len(self._open) >= self._player.width(limits):
                return Wait()
            state.turns += 1
            self._happen(_TurnEvent(state.turns, progress.left))
        return self._close("stalled", progress)

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        state = self._state
        if state.strays and (stray := digest(dumps(step))) in state.strays:
            state.strays.remove(stray)
        elif step.operator != DECIDE:
            number, place = step.note["turn"], step.note["place"]
            state.out.remove(name := f"{number} {place}")
            if _is_lost(outcome) and name not in state.retried:
                state.retried.add(name)
                self._open[number].waiting = sorted([*self._open[number].waiting, place])[::-1]
            else:
                state.retried.discard(name)
                self._happen(_heard(step, outcome))
        decisions, state.unsaid = state.unsaid, []
        return decisions

    def _next_step(self, left: int | None) -> Step | None:
        for number, turn in self._open.items():
            if turn.waiting:
                self._state.out.add(f"{number} {(place := turn.waiting.pop())}")
                note = {"turn": number, "place": place, "left": left}
                return replace(turn.steps[place], note=note)
        return None

    def _why_stop(self, limits: RunLimits) -> str | None:
        if limits.rounds is not None and self._state.turns >= limits.rounds * limits.n_workers:
            return "rounds"
        return self._player.why_stop(limits) or self._state.streaks.reason(limits, False)

    def _close(self, reason: str, progress: RunProgress) -> Step | Wait | SearchDone:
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

    def _happen(self, event: _TurnEvent) -> None:
        state, player = self._state, self._player
        state.log.append(event)
        self._apply(event)
        state.streaks.note(player.decisions)
        state.unsaid += player.decisions
        player.decisions.clear()
        if not self._open:
            state.checkpoint, state.log = player.checkpoint(), []

    def _apply(self, event: _TurnEvent) -> None:
        player = self._player
        if event.handover:
            return event.handover.give_to(player)
        player.left = event.left
        if event.outcome is None:
            self._open[event.turn] = _OpenTurn(
                event.orphan.judge(player) if event.orphan else player.play()
            )
            return self._advance(event.turn, None)
        if not self._fits(event):
            raise InputError(
                "The method does not repeat the choices that this run recorded. "
                "A method has to keep its state in `state` and draw from `random`."
            )
        turn = self._open[event.turn]
        turn.outcomes[event.place] = event.outcome
        if len(turn.outcomes) == len(turn.steps):
            self._advance(event.turn, [turn.outcomes[n] for n in range(len(turn.steps))])
        return None

    def _advance(self, number: int, outcomes: list[StepOutcome] | None) -> None:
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
            turn.outcomes, turn.waiting = {}, [*range(len(turn.steps))][::-1]


def _heard(step: Step, outcome: StepOutcome) -> _TurnEvent:
    note = step.note
    return _TurnEvent(note["turn"], note["left"], note["place"], _name_of(step), outcome)


def _name_of(step: Step) -> str:
    """A prompt's wording is left out, so that a release may change it."""
    return digest([step.operator, step.artifact.id, step.tasks])


def _is_lost(outcome: StepOutcome) -> bool:
    lost = any(rollout.status == "lost" for rollout in outcome.rollouts)
    return lost or outcome.rejection in ("lost", "budget")
