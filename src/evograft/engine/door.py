"""The door: every call that a step makes is slotted, timed, charged and recorded here."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from evograft.core.artifact import digest
from evograft.core.chat import ReplyUsage, current_meter
from evograft.core.errors import InputError, Rejected, RunStopped, WorkerLost
from evograft.core.notes import Note
from evograft.core.protocols import Executor, Reward, Solver
from evograft.core.records import dumps
from evograft.core.secrets import redact, refuse_secret_in
from evograft.core.steps import EVALUATE
from evograft.core.task import Task
from evograft.core.trajectory import Trajectory
from evograft.engine.budget import OverBudget
from evograft.engine.fallback import FallbackMeter
from evograft.engine.faults import NEVER_WORKED, Failed, Health, Lost, blame, unless_secret
from evograft.engine.meter import ONE_CALL, Accounts, CallMeter, Shut, Tab
from evograft.executors.threads import here
from evograft.ledger.calls import Spend, Status
from evograft.scoring.catalogue import arguments_of

MAX_REPLY_CHARS = 10_000_000
WORKER_ATTEMPTS = 4  # at a call whose workers are lost, which may be the call's own doing
RETRY_WAITS = (0.2, 1.0)  # seconds, after a bare client's connection error; our models retry alone


def _no_tasks(*_: Any) -> NoReturn:
    raise RunStopped("This run has no tasks to solve.")


ANSWERING = ("run", "solver")  # their replies are scored as they are, and redacted only when saved


@dataclass(frozen=True)
class World:
    """Everything outside that a run may call. `resources` are held for as long as it runs.

    `lookups` are free effects on the run's own folder. `learn` is given what was noted. `trainer`
    is what they call in the executor's pool for training.
    """

    effects: Mapping[str, Callable[..., Any]]
    models: Mapping[str, Any]
    executor: Executor
    solver: Solver = _no_tasks
    reward: Reward = _no_tasks
    resources: Sequence[AbstractContextManager[Any]] = ()
    trial_calls: int = NEVER_WORKED  # the run stops if so many fail before one has worked
    lookups: Mapping[str, Callable[..., Awaitable[Any]]] = field(default_factory=dict)
    learn: Callable[[Sequence[Note]], None] | None = None
    trainer: Any = None


class Door:
    def __init__(self, world: World, accounts: Accounts) -> None:
        self.world, self.accounts = world, accounts
        self._slots = asyncio.Semaphore(accounts.budget.limits.max_concurrency)
        self._health = Health(world.trial_calls)
        self.fallback = FallbackMeter(accounts, [*world.effects.values(), world.reward])
        # A built-in scorer takes less time than its trip to a worker would.
        self._stays = world.reward if arguments_of(world.reward) else None

    async def effect(self, tab: Tab, name: str, arguments: tuple[Any, ...]) -> Any:
        request = digest([name, json.dumps(arguments, default=_identify)])
        if recorded := tab.replay(request, name, function=name):
            if recorded.status == "failed":
                raise Rejected(*json.loads(recorded.reply))
            return json.loads(recorded.reply)
        if name == EVALUATE:
            return await self._evaluated(tab, request, arguments)
        if name in self.world.lookups:
            return await self._looked_up(tab, name, request, arguments)
        for wait in RETRY_WAITS:
            try:
                return await self._paid(tab, name, request, arguments)
            except Lost as lost:
                if not lost.retry:
                    raise
            await asyncio.sleep(wait)
        return await self._paid(tab, name, request, arguments)

    async def _evaluated(self, tab: Tab, request: str, arguments: tuple[Any, ...]) -> Any:
        """An evaluation costs only time. The sandbox limits that, so `call_timeout` does not."""
        accounts, free = self.accounts, Spend()
        call = accounts.begin(tab, request, EVALUATE, free)
        try:
            async with asyncio.timeout(left := accounts.budget.seconds_left(tab.sealed)):
                executor, evaluator = self.world.executor, self.world.effects[EVALUATE]
                found = await _persistently(
                    lambda: executor.call("evaluations", evaluator, *arguments, left, tab.sealed)
                )
        except BaseException as fault:
            accounts.end(tab, call, "waived", free, str(fault), ReplyUsage())
            if isinstance(fault, TimeoutError):
                raise accounts.budget.refuse("max_seconds", tab.sealed) from None
            raise
        accounts.end(tab, call, "evaluated", free, reply := redact(dumps(found)), ReplyUsage())
        return json.loads(reply)

    async def _looked_up(
        self, tab: Tab, name: str, request: str, arguments: tuple[Any, ...]
    ) -> Any:
        """It is recorded because it shapes a prompt, which a resume has to repeat exactly."""
        budget, lookup = self.accounts.budget, self.world.lookups[name]
        try:
            async with asyncio.timeout(budget.seconds_left(tab.sealed)):  # training can be long
                reply = redact(dumps(await _persistently(lambda: lookup(*arguments))))
        except TimeoutError:
            raise budget.refuse("max_seconds", tab.sealed) from None
        call = self.accounts.begin(tab, request, name, Spend())
        self.accounts.end(tab, call, "looked_up", Spend(), reply, ReplyUsage())
        return json.loads(reply)

    async def _paid(self, tab: Tab, name: str, request: str, arguments: tuple[Any, ...]) -> Any:
        accounts = self.accounts
        call = accounts.begin(tab, request, name, ONE_CALL)
        meter = CallMeter(accounts, tab, name, call)

        def end(status: Status, reply: str) -> None:
            charge = Spend() if meter.prepaid is None else ONE_CALL
            accounts.end(tab, call, status, charge, reply, ReplyUsage())

        try:
            value = await self.call(tab, name, meter, self.world.effects[name], *arguments)
            if meter.cut_off and name != "run":
                raise Rejected("cut_off", "the reply was cut off: raise the model's max_tokens")
            reply = storable(name, value)
            if name not in ANSWERING:
                refuse_secret_in(reply)
        except BaseException as fault:
            if isinstance(fault, Rejected) and not isinstance(fault, Lost | OverBudget):
                end("failed", dumps([fault.reason, fault.detail]))
            else:
                end("waived" if meter.prepaid is None else "lost", str(fault))
            raise
        end("returned" if meter.requests else "unmetered", redact(reply))
        if value is not None and not meter.requests and not accounts.meters(name):
            accounts.require_known(None, None, f"`{name}`, which calls no evograft model,")
        return json.loads(reply)

    async def call(
        self, tab: Tab, name: str, meter: CallMeter, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Hold a slot for one function, and turn what it raises into a verdict on whose fault."""
        async with self._slots:
            token = current_meter.set(meter)
            try:
                with self.fallback.watching(meter, arguments):
                    for _ in range(WORKER_ATTEMPTS):
                        value, fault = await self._attempt(tab, function, arguments)
                        if not isinstance(fault, WorkerLost):
                            break
                        meter.rewind()
                    else:
                        fault = Lost(f"its worker was lost {WORKER_ATTEMPTS} times. {fault}")
            finally:
                current_meter.reset(token)
                meter.open = False
        self._judge(name, meter, fault)
        return value

    async def _attempt(
        self, tab: Tab, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> tuple[Any, Exception | None]:
        budget = self.accounts.budget
        limit = min(budget.limits.call_timeout, budget.seconds_left(tab.sealed))
        try:
            async with asyncio.timeout(limit) as clock:
                if function is self._stays:
                    return await here(function, *arguments), None
                return await self.world.executor.call("rollouts", function, *arguments), None
        except WorkerLost as loss:
            return None, loss
        except Exception as error:
            if isinstance(error, OverBudget):  # from a thread of its own
                return None, error
            fault = self._timed_out(tab, limit) if clock.expired() else blame(error)
            fault.__cause__ = unless_secret(error.__cause__ if fault is error else error)
            return None, fault

    def _timed_out(self, tab: Tab, limit: float) -> Exception:
        budget = self.accounts.budget
        if limit < budget.limits.call_timeout:
            return budget.refuse("max_seconds", tab.sealed)
        return Lost(f"no answer within call_timeout, {limit:g} s", hung=True)

    def _judge(self, name: str, meter: CallMeter, fault: Exception | None) -> None:
        """What the meter saw outranks what the function did about it."""
        if self.accounts.fault is not None and (fault or meter.turned_away):
            raise Shut("The run has stopped.")
        if isinstance(meter.trouble, OverBudget):
            raise meter.trouble
        if meter.trouble is not None:
            fault = blame(meter.trouble)
        elif meter.doubt is not None:
            raise meter.doubt if isinstance(meter.doubt, OverBudget) else Lost(str(meter.doubt))
        if fault is None:
            return self._health.worked(name)
        if isinstance(fault, Failed | Lost):
            self._health.faulted(name, fault)
        raise fault


async def _persistently(work: Callable[[], Awaitable[Any]]) -> Any:
    """For work that a search cannot go on without."""
    for _ in range(WORKER_ATTEMPTS):
        try:
            return await work()
        except WorkerLost as loss:
            why = loss
    raise RunStopped(
        f"{WORKER_ATTEMPTS} workers in a row were lost on one job. If it ran them out of memory, "
        f"give its pool a memory_mb. The last: {why}"
    )


def _identify(argument: Any) -> Any:
    return argument.prompt if isinstance(argument, Task) else type(argument).__name__


def storable(name: str, value: Any) -> str:
    """What is stored is replayed, so a reply that stops the run must not be."""
    if name == "run" and not isinstance(value, str | Trajectory | None):
        raise InputError(f"`run` must return text, not {value!r:.60}. Wrap it in str().")
    if isinstance(value, str) and len(value) > MAX_REPLY_CHARS:
        raise Failed(f"`{name}` returned more than the limit of {MAX_REPLY_CHARS:,} characters")
    try:
        return dumps(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must return text, but {error}.") from error
