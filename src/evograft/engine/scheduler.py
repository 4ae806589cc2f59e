"""The main loop: asks the search for steps, runs them concurrently, and tells it the outcomes."""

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
from evograft.engine.final_eval import SEALED
from evograft.engine.gateway import Gateway, StepContext
from evograft.engine.meter import StepUsage
from evograft.engine.must_pass import MUST_PASS
from evograft.engine.resume import SearchRecorder
from evograft.engine.split import TaskSplit
from evograft.storage.journal import step_key

GRACE_SECONDS = 2.0  # for calls in flight to end and be saved when a run is stopped
RECENT_ROLLOUTS = 50  # averaged for the score that is shown live


class FinishedStep(NamedTuple):
    step: Step
    outcome: StepOutcome
    usage: StepUsage
    began: float


class Scheduler:
    """Keeps up to `max_concurrency` steps in flight until the search is done.

    With `lockstep`, each batch of steps ends before any outcome is told, so the run is
    reproducible. `cut_off` has the sealed steps that the budget ended before this resume.
    """

    def __init__(
        self,
        recorder: SearchRecorder,
        gateway: Gateway,
        operators: Mapping[str, Operator],
        split: TaskSplit,
        seed: int,
        lockstep: bool,
        cut_off: dict[str, int],
    ) -> None:
        self._cut_off = cut_off
        self._recorder, self._gateway, self._operators = recorder, gateway, operators
        self._split, self._seed, self._lockstep = split, seed, lockstep
        self._tracker, self._budget = gateway.tracker, gateway.tracker.budget
        self._running: set[asyncio.Task[FinishedStep]] = set()
        self._ended: asyncio.Queue[asyncio.Task[FinishedStep]] = asyncio.Queue()
        self.rewards: deque[float] = deque(maxlen=RECENT_ROLLOUTS)

    @property
    def in_flight(self) -> int:
        return len(self._running)

    async def run(self, report: Callable[[list[Decision]], None]) -> str:
        """Run the search to its end, and return its reason for stopping."""
        ended: list[FinishedStep] = []
        try:
            for number, step in self._recorder.open_steps():
                self._start(number, step, resumed=True)
            if self._running:
                ended = await self._collect()
            while True:
                with self._recorder.transaction(self._budget):
                    decisions = [decision for each in ended for decision in self._tell(each)]
                    steps, done = self._ask()
                for number, step in steps:
                    self._start(number, step)
                report(decisions)
                self._gateway.setup.check_solver(is_over=bool(done) and not self._running)
                if done and not self._running:
                    return done.reason
                ended = await self._collect()
        except BaseException as fault:
            await self._shut_down(fault)
            raise

    def _ask(self) -> tuple[list[tuple[int, Step]], SearchDone | None]:
        steps: list[tuple[int, Step]] = []
        while (busy := len(self._running) + len(steps)) < self._budget.limits.max_concurrency:
            number, answer = self._recorder.ask(self._budget.progress(busy))
            if not isinstance(answer, Step):
                return steps, answer if isinstance(answer, SearchDone) else None
            steps.append((number, answer))
        return steps, None

    def _tell(self, ended: FinishedStep) -> list[Decision]:
        seconds = time.monotonic() - ended.began
        outcome = ended.outcome
        outcome = replace(outcome, price=self._budget.price(ended.usage.answered, outcome))
        self._budget.record_step(ended.usage.used, outcome, seconds)
        for answer in ended.usage.answers:
            self._gateway.setup.record_answer(*answer)
        if not ended.usage.sealed:
            self.rewards.extend(
                r.reward for r in outcome.rollouts if r.score or r.status == "failed"
            )
        calls = self._tracker.calls.calls
        if not self._lockstep:
            outcome = replace(outcome, seconds=round(seconds, 4))
        return self._recorder.tell(ended.usage.number, ended.step, outcome, calls)

    def _start(self, number: int, step: Step, resumed: bool = False) -> None:
        calls, measures = self._tracker.calls, step.operator in (MEASURE, SEALED, MUST_PASS)
        if step.operator == SEALED and (earlier := self._cut_off.pop(step_key(step), None)):
            calls.hand_over(earlier, number)
            resumed = True
        recorded = calls.finished(number) if resumed else {}
        inherited = calls.inherited(number) if resumed and not measures else []
        variant = step.note.get("variant", 0)
        is_final = step.operator == SEALED or (step.operator == MUST_PASS and step.note["final"])
        usage = StepUsage(number, is_final, recorded, inherited, variant)
        task = asyncio.create_task(self._run_step(step, usage))
        task.add_done_callback(self._ended.put_nowait)
        self._running.add(task)

    async def _run_step(self, step: Step, usage: StepUsage) -> FinishedStep:
        began = time.monotonic()
        tasks = self._split.sealed if step.operator == SEALED else self._split.unsealed
        context = StepContext(self._gateway, usage, tasks, hash((self._seed, usage.number)))
        outcome = StepOutcome()
        try:
            if step.operator != DECIDE:
                outcome = await self._operators[step.operator](step, context)
        except Rejected as rejection:
            outcome = StepOutcome(rejection=rejection.reason, detail=rejection.detail)
        return FinishedStep(step, outcome, usage, began)

    async def _collect(self) -> list[FinishedStep]:
        """Wait for a step to end or, in lockstep, for all. Returns them in the order asked."""
        if not self._running:
            raise RunStopped("The search is waiting, but no step is in flight. Check its policies.")
        ended: list[FinishedStep] = []
        while not ended or not self._ended.empty() or (self._lockstep and self._running):
            task = await self._ended.get()
            self._running.remove(task)
            if error := task.exception() or self._tracker.fault:
                raise self._tracker.fault or error
            ended.append(task.result())
        return sorted(ended, key=lambda each: each.usage.number)

    async def _shut_down(self, fault: BaseException) -> None:
        """Let calls in flight end and be saved, then cancel the steps, which stay open."""
        self._tracker.abort(fault)
        try:
            if self._running:
                await asyncio.wait(self._running, timeout=GRACE_SECONDS)
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
