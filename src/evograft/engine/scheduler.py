"""The one loop: ask the search for steps, run them at once, and tell it what came of them."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from evograft.core.errors import Rejected, RunStopped
from evograft.core.protocols import Operator
from evograft.core.steps import DECIDE, MEASURE, Decision, SearchDone, Step, StepOutcome
from evograft.engine.context import StepContext
from evograft.engine.final_eval import SEALED
from evograft.engine.gateway import Gateway
from evograft.engine.meter import StepUsage
from evograft.engine.resume import SearchRecorder
from evograft.engine.split import TaskSplit

GRACE = 2.0  # seconds that calls in flight get to end and be saved when a run is stopped
RECENT = 50  # rollouts behind the score that is shown live


class FinishedStep(NamedTuple):
    number: int
    step: Step
    outcome: StepOutcome
    tab: StepUsage
    began: float


class Scheduler:
    def __init__(
        self,
        record: SearchRecorder,
        door: Gateway,
        operators: Mapping[str, Operator],
        split: TaskSplit,
        seed: int,
        lockstep: bool,
    ) -> None:
        self._record, self._door, self._operators = record, door, operators
        self._split, self._seed, self._lockstep = split, seed, lockstep
        self._budget = door.accounts.budget
        self._running: set[asyncio.Task[FinishedStep]] = set()
        self._ended: asyncio.Queue[asyncio.Task[FinishedStep]] = asyncio.Queue()
        self.rewards: deque[float] = deque(maxlen=RECENT)

    @property
    def in_flight(self) -> int:
        return len(self._running)

    async def run(self, report: Callable[[list[Decision]], None]) -> str:
        """Returns the search's reason for stopping."""
        ended: list[FinishedStep] = []
        try:
            for number, step in self._record.open_steps():
                self._start(number, step, resumed=True)
            if self._running:
                ended = await self._collect()
            while True:
                with self._record.turn(self._budget):
                    decisions = [decision for each in ended for decision in self._tell(each)]
                    steps, done = self._ask()
                for number, step in steps:
                    self._start(number, step)
                report(decisions)
                if done and not self._running:
                    return done.reason
                ended = await self._collect()
        except BaseException as fault:
            await self._wind_down(fault)
            raise

    def _ask(self) -> tuple[list[tuple[int, Step]], SearchDone | None]:
        steps: list[tuple[int, Step]] = []
        while (busy := len(self._running) + len(steps)) < self._budget.limits.max_concurrency:
            number, answer = self._record.ask(self._budget.progress(busy))
            if not isinstance(answer, Step):
                return steps, answer if isinstance(answer, SearchDone) else None
            steps.append((number, answer))
        return steps, None

    def _tell(self, ended: FinishedStep) -> list[Decision]:
        seconds = time.monotonic() - ended.began
        outcome = ended.outcome
        outcome = replace(outcome, price=self._budget.price(ended.tab.answered, outcome))
        self._budget.record(ended.tab.used, outcome, seconds)
        if not ended.tab.sealed:
            self.rewards.extend(
                r.reward for r in outcome.rollouts if r.score or r.status == "failed"
            )
        calls = self._door.accounts.totals.calls
        if not self._lockstep:
            outcome = replace(outcome, seconds=round(seconds, 4))
        return self._record.tell(ended.number, ended.step, outcome, calls)

    def _start(self, number: int, step: Step, resumed: bool = False) -> None:
        calls, measures = self._door.accounts.calls, step.operator in (MEASURE, SEALED)
        recorded = calls.finished(number) if resumed else {}
        inherited = calls.inherited(number) if resumed and not measures else []
        tab = StepUsage(number, step.operator == SEALED, recorded, inherited)
        task = asyncio.create_task(self._work(step, tab))
        task.add_done_callback(self._ended.put_nowait)
        self._running.add(task)

    async def _work(self, step: Step, tab: StepUsage) -> FinishedStep:
        began = time.monotonic()
        tasks = self._split.sealed if tab.sealed else self._split.unsealed
        context = StepContext(self._door, tab, tasks, hash((self._seed, tab.step)))
        outcome = StepOutcome()
        try:
            if step.operator != DECIDE:
                outcome = await self._operators[step.operator](step, context)
        except Rejected as rejection:
            outcome = StepOutcome(rejection=rejection.reason, detail=rejection.detail)
        return FinishedStep(tab.step, step, outcome, tab, began)

    async def _collect(self) -> list[FinishedStep]:
        """The steps that have ended: in lockstep, the whole batch, in the order it was asked."""
        if not self._running:
            raise RunStopped("The search is waiting, but no step is in flight. Check its policies.")
        ended: list[FinishedStep] = []
        while not ended or not self._ended.empty() or (self._lockstep and self._running):
            task = await self._ended.get()
            self._running.remove(task)
            if error := task.exception() or self._door.accounts.fault:
                raise self._door.accounts.fault or error
            ended.append(task.result())
        return sorted(ended, key=lambda each: each.number)

    async def _wind_down(self, fault: BaseException) -> None:
        """Open steps stay open. What their calls return in time is saved for a resume."""
        self._door.accounts.shut(fault)
        try:
            if self._running:
                await asyncio.wait(self._running, timeout=GRACE)
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
