"""Limits, times, charges, records and replays every call that a step makes."""

from __future__ import annotations

import asyncio
import json
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NoReturn

from evograft.core.artifact import digest
from evograft.core.chat import ReplyUsage
from evograft.core.errors import InputError, ProviderError, Rejected, RunStopped, WorkerLost
from evograft.core.metering import current_meter
from evograft.core.protocols import Executor, Reward, Solver
from evograft.core.secrets import redact, redact_error, reject_if_secret
from evograft.core.serialization import dumps
from evograft.core.steps import EVALUATE, Note
from evograft.core.task import Task, Trajectory
from evograft.core.text import truncate
from evograft.engine.budget import OverBudget
from evograft.engine.meter import (
    ONE_CALL,
    CallMeter,
    FallbackMeter,
    RunAborted,
    StepUsage,
    UsageTracker,
)
from evograft.executors.threads import call_locally
from evograft.scoring.registry import get_scorer_arguments
from evograft.storage.calls import CallStatus, Spend

NEVER_WORKED = 32  # calls: time enough for the first proposals to mend a start that always fails
OUTAGE = 8  # calls in a row that were lost, each after its own retries
HANGS = 32  # likewise for those past `call_timeout`, since a few tasks may always hang
ERROR_CHARS = 2_000
_CONNECTION_ERRORS = {
    "ConnectionError",
    "TimeoutError",
    "APIConnectionError",
    "TransportError",
    "URLError",
}
_MOST_CAUSES = 100  # a chain of them may be a circle

MAX_REPLY_CHARS = 10_000_000
WORKER_ATTEMPTS = 4  # at a call whose workers are lost, which may be the call's own doing
RETRY_WAITS = (0.2, 1.0)  # seconds, after a bare client's connection error; our models retry alone


class CallFailed(Rejected):
    """The candidate's fault: it scores worst."""

    def __init__(self, detail: str) -> None:
        super().__init__("failed", detail)


class CallLost(Rejected):
    """The infrastructure's fault: it is left out."""

    def __init__(self, detail: str, *, retry: bool = False, hung: bool = False) -> None:
        super().__init__("lost", detail)
        self.retry, self.hung = retry, hung


def describe_error(error: BaseException) -> str:
    return truncate(redact_error(f"{type(error).__name__}: {error}"), ERROR_CHARS)


def drop_if_secret(error: BaseException | None) -> BaseException | None:
    """An error that is safe to chain, since a traceback prints its causes unredacted."""
    text = "".join(traceback.format_exception(error)) if error else ""
    return error if redact_error(text) == text else None


def classify_error(error: Exception) -> Exception:
    """A fault of the infrastructure stays one when it is wrapped, or is one of a group."""
    if isinstance(error, InputError | RunStopped):
        return error
    verdicts = [_verdict(each) for each in islice(_with_causes(error), _MOST_CAUSES)]
    return min(
        verdicts, key=lambda verdict: (RunStopped, CallLost, CallFailed).index(type(verdict))
    )


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if not isinstance(error, ProviderError):  # which knows better than its cause
        inner = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for each in filter(None, (*inner, error.__cause__)):
            yield from _with_causes(each)


def _verdict(error: BaseException) -> Exception:
    """Errors of a bare SDK or HTTP client are known by their status codes and class names."""
    said = describe_error(error)
    if isinstance(error, ProviderError):
        if error.kind == "fatal":
            return RunStopped(said)
        return CallLost(said) if error.kind == "transient" else CallFailed(said)
    status = _http_status(error)
    if status in (401, 402, 403) or getattr(error, "code", None) == "insufficient_quota":
        return RunStopped(said)
    if status is None:
        passing = bool(_CONNECTION_ERRORS & {kind.__name__ for kind in type(error).__mro__})
    else:
        passing = status in (408, 429) or status >= 500
    return CallLost(said, retry=True) if passing else CallFailed(said)


def _http_status(error: BaseException) -> int | None:
    owners = error, getattr(error, "response", None)
    found = (getattr(o, name, None) for o in owners for name in ("status_code", "status", "code"))
    return next((each for each in found if isinstance(each, int) and 400 <= each < 600), None)


class CircuitBreaker:
    """Stops a run that is only burning its budget."""

    def __init__(self, max_initial_failures: int) -> None:
        self._trial_calls = max_initial_failures
        self._worked: set[str] = set()
        self._faults: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()
        self._hung: Counter[str] = Counter()

    def worked(self, name: str) -> None:
        self._worked.add(name)
        self._lost[name] = self._hung[name] = 0

    def faulted(self, name: str, fault: CallFailed | CallLost) -> None:
        self._faults[name] += 1
        if isinstance(fault, CallLost):
            hung = fault.hung and name in self._worked
            streaks, most = (self._hung, HANGS) if hung else (self._lost, OUTAGE)
            streaks[name] += 1
            if streaks[name] >= most:
                raise RunStopped(
                    f"{most} calls of `{name}` in a row got no answer. The last: {fault}"
                )
        if name not in self._worked and (tried := self._faults[name]) >= self._trial_calls:
            raise RunStopped(f"All {tried} calls of `{name}` have failed. The last: {fault}")


def _no_tasks(*_: Any) -> NoReturn:
    raise RunStopped("This run has no tasks to solve.")


SOLVER_ROLES = (
    "run",
    "solver",
)  # their replies are scored as they are, and redacted only when saved


@dataclass(frozen=True)
class Runtime:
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
    max_initial_failures: int = NEVER_WORKED  # the run stops if so many fail before one has worked
    lookups: Mapping[str, Callable[..., Awaitable[Any]]] = field(default_factory=dict)
    learn: Callable[[Sequence[Note]], None] | None = None
    trainer: Any = None


class Gateway:
    def __init__(self, world: Runtime, accounts: UsageTracker) -> None:
        self.world, self.accounts = world, accounts
        self._slots = asyncio.Semaphore(accounts.budget.limits.max_concurrency)
        self._health = CircuitBreaker(world.max_initial_failures)
        self.fallback = FallbackMeter(accounts, [*world.effects.values(), world.reward])
        # A built-in scorer takes less time than its trip to a worker would.
        self._stays = world.reward if get_scorer_arguments(world.reward) else None

    async def effect(self, tab: StepUsage, name: str, arguments: tuple[Any, ...]) -> Any:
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
            except CallLost as lost:
                if not lost.retry:
                    raise
            await asyncio.sleep(wait)
        return await self._paid(tab, name, request, arguments)

    async def _evaluated(self, tab: StepUsage, request: str, arguments: tuple[Any, ...]) -> Any:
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
        self, tab: StepUsage, name: str, request: str, arguments: tuple[Any, ...]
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

    async def _paid(
        self, tab: StepUsage, name: str, request: str, arguments: tuple[Any, ...]
    ) -> Any:
        accounts = self.accounts
        call = accounts.begin(tab, request, name, ONE_CALL)
        meter = CallMeter(accounts, tab, name, call)

        def end(status: CallStatus, reply: str) -> None:
            charge = Spend() if meter.prepaid is None else ONE_CALL
            accounts.end(tab, call, status, charge, reply, ReplyUsage())

        try:
            value = await self.call(tab, name, meter, self.world.effects[name], *arguments)
            if meter.cut_off and name != "run":
                raise Rejected("cut_off", "the reply was cut off: raise the model's max_tokens")
            reply = dump_reply(name, value)
            if name not in SOLVER_ROLES:
                reject_if_secret(reply)
        except BaseException as fault:
            if isinstance(fault, Rejected) and not isinstance(fault, CallLost | OverBudget):
                end("failed", dumps([fault.reason, fault.detail]))
            else:
                end("waived" if meter.prepaid is None else "lost", str(fault))
            raise
        end("returned" if meter.requests else "unmetered", redact(reply))
        if value is not None and not meter.requests and not accounts.meters(name):
            accounts.require_known(None, None, f"`{name}`, which calls no evograft model,")
        return json.loads(reply)

    async def call(
        self,
        tab: StepUsage,
        name: str,
        meter: CallMeter,
        function: Callable[..., Any],
        *arguments: Any,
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
                        fault = CallLost(f"its worker was lost {WORKER_ATTEMPTS} times. {fault}")
            finally:
                current_meter.reset(token)
                meter.open = False
        self._judge(name, meter, fault)
        return value

    async def _attempt(
        self, tab: StepUsage, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> tuple[Any, Exception | None]:
        budget = self.accounts.budget
        limit = min(budget.limits.call_timeout, budget.seconds_left(tab.sealed))
        try:
            async with asyncio.timeout(limit) as clock:
                if function is self._stays:
                    return await call_locally(function, *arguments), None
                return await self.world.executor.call("rollouts", function, *arguments), None
        except WorkerLost as loss:
            return None, loss
        except Exception as error:
            if isinstance(error, OverBudget):  # from a thread of its own
                return None, error
            fault = self._timed_out(tab, limit) if clock.expired() else classify_error(error)
            fault.__cause__ = drop_if_secret(error.__cause__ if fault is error else error)
            return None, fault

    def _timed_out(self, tab: StepUsage, limit: float) -> Exception:
        budget = self.accounts.budget
        if limit < budget.limits.call_timeout:
            return budget.refuse("max_seconds", tab.sealed)
        return CallLost(f"no answer within call_timeout, {limit:g} s", hung=True)

    def _judge(self, name: str, meter: CallMeter, fault: Exception | None) -> None:
        """What the meter saw outranks what the function did about it."""
        if self.accounts.fault is not None and (fault or meter.turned_away):
            raise RunAborted("The run has stopped.")
        if isinstance(meter.trouble, OverBudget):
            raise meter.trouble
        if meter.trouble is not None:
            fault = classify_error(meter.trouble)
        elif meter.doubt is not None:
            raise meter.doubt if isinstance(meter.doubt, OverBudget) else CallLost(str(meter.doubt))
        if fault is None:
            return self._health.worked(name)
        if isinstance(fault, CallFailed | CallLost):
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


def dump_reply(name: str, value: Any) -> str:
    """What is stored is replayed, so a reply that stops the run must not be."""
    if name == "run" and not isinstance(value, str | Trajectory | None):
        raise InputError(f"`run` must return text, not {value!r:.60}. Wrap it in str().")
    if isinstance(value, str) and len(value) > MAX_REPLY_CHARS:
        raise CallFailed(f"`{name}` returned more than the limit of {MAX_REPLY_CHARS:,} characters")
    try:
        return dumps(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must return text, but {error}.") from error
