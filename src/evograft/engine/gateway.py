"""Limits, times, charges, records and replays every call that a step makes through its context."""

from __future__ import annotations

import asyncio
import json
import math
import traceback
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NoReturn

from evograft.core.artifact import Artifact, digest
from evograft.core.attachments import join_as_text, without_images
from evograft.core.chat import Message, Reply, ReplyUsage
from evograft.core.errors import InputError, ProviderError, Rejected, RunStopped, WorkerLost
from evograft.core.metering import current_meter
from evograft.core.protocols import Executor, Reward, Solver
from evograft.core.retries import Retries, classify_failure
from evograft.core.secrets import redact, redact_error, reject_if_secret
from evograft.core.serialization import dumps
from evograft.core.steps import EVALUATE, Note
from evograft.core.task import Output, Rollout, Score, Task, Trajectory, read_output
from evograft.core.text import one_line, truncate
from evograft.engine.budget import OverBudget
from evograft.engine.meter import (
    ONE_CALL,
    CallMeter,
    FallbackMeter,
    RunAborted,
    StepUsage,
    UsageTracker,
)
from evograft.engine.setup_check import SetupCheck, probe
from evograft.executors.threads import call_locally
from evograft.models.base import Model
from evograft.scoring import get_scorer_arguments
from evograft.storage.calls import NO_STEP, CallStatus, Spend

IDLE_TIMEOUT = 600.0  # seconds with no model request in progress, if there is no `call_timeout`
MAX_REPLY_CHARS = 10_000_000
MAX_ERROR_CHARS = 2_000
MAX_CAUSES = 100  # that are followed from one error, since the chain may be a cycle
MAX_INITIAL_FAILURES = 32  # enough for the first proposals to fix a start that always fails
MAX_LOST_IN_A_ROW = 8  # calls, each after its own retries
MAX_TIMEOUTS_IN_A_ROW = 32  # higher, since a few tasks may always run past `call_timeout`
WORKER_ATTEMPTS = 4  # at a call whose worker dies, which the call itself may have caused
CLIENT_RETRIES = Retries(attempts=3)  # for a user's own client; evograft's models retry themselves
SOLVER_ROLES = ("run", "solver")  # their replies are scored unchanged, and redacted only when saved
_SHORT_REPLY_ROLES = ("reward", "router")  # a word is enough, so a reply may be cut on purpose

_solver_calls: ContextVar[list[CallMeter] | None] = ContextVar("evograft_solver", default=None)
"""Collects the meters of the solver's calls in one rollout."""

KEPT_CHARS = 20_000  # of an output, its feedback and its trace, once it has been scored in full


def _no_tasks(*_: Any) -> NoReturn:
    raise RunStopped("This run has no tasks to solve.")


@dataclass(frozen=True)
class Runtime:
    """The functions, models and executor that a run's steps call.

    `effects` are the paid functions by name, such as `run` and `propose`. `lookups` are free ones
    that read the run's own folder. `resources` stay open while the run lasts. `learn` receives the
    notes for the run's memory, and `trainer` is the object that the executor's training pool runs.

    An eval has `variants`, each with its own functions and `tasks`. A step's note names one.
    """

    effects: Mapping[str, Callable[..., Any]]
    models: Mapping[str, Any]
    executor: Executor
    solver: Solver = _no_tasks
    reward: Reward = _no_tasks
    resources: Sequence[AbstractContextManager[Any]] = ()
    max_initial_failures: int = MAX_INITIAL_FAILURES  # of a function, before one call has worked
    lookups: Mapping[str, Callable[..., Awaitable[Any]]] = field(default_factory=dict)
    learn: Callable[[Sequence[Note]], None] | None = None
    trainer: Any = None
    variants: Sequence[Runtime] = ()
    tasks: Sequence[Task] = ()

    def for_step(self, step: StepUsage) -> Runtime:
        return self.variants[step.variant] if self.variants else self


class CallFailed(Rejected):
    """A call failed because of the candidate, so the rollout gets the worst score."""

    def __init__(self, detail: str) -> None:
        super().__init__("failed", detail)


class CallLost(Rejected):
    """A call failed because of the infrastructure, so the rollout is left unscored."""

    def __init__(self, detail: str, *, retry: bool = False, timed_out: bool = False) -> None:
        super().__init__("lost", detail)
        self.retry, self.timed_out = retry, timed_out


class Gateway:
    """Makes every call of a run, within its concurrency limit, timeouts and budget."""

    def __init__(self, runtime: Runtime, tracker: UsageTracker, setup: SetupCheck) -> None:
        self.setup = setup
        self.runtime, self.tracker, self._budget = runtime, tracker, tracker.budget
        every = runtime.variants or [runtime]
        functions = [f for each in every for f in (*each.effects.values(), each.reward)]
        self.fallback = FallbackMeter(tracker, functions)
        # By function, the most that one call has reported, beyond the call that it was charged.
        self._largest_report: defaultdict[str, Spend] = defaultdict(Spend)
        self._slots = asyncio.Semaphore(self._budget.limits.max_concurrency)
        self._breaker = CircuitBreaker(runtime.max_initial_failures)
        # A built-in scorer runs here, since it takes less time than sending it to a worker would.
        self._local_reward = runtime.reward if get_scorer_arguments(runtime.reward) else None

    async def effect(self, step: StepUsage, name: str, arguments: tuple[Any, ...]) -> Any:
        """Call the runtime's function `name` and record its reply, or replay the recorded one."""
        request = digest([name, json.dumps(arguments, default=_identify_argument)])
        if recorded := step.replay(request, name, function=name):
            if recorded.status == "failed":
                raise Rejected(*json.loads(recorded.reply))
            return json.loads(recorded.reply)
        if name == EVALUATE:
            return await self._evaluate(step, request, arguments)
        if name in self.runtime.lookups:
            return await self._look_up(step, name, request, arguments)
        with self._budget.hold_expected(self._largest_report[name], step.sealed):
            for failures in range(1, CLIENT_RETRIES.attempts):
                try:
                    return await self._call_paid(step, name, request, arguments)
                except CallLost as lost:
                    if not lost.retry:
                        raise
                await asyncio.sleep(CLIENT_RETRIES.wait_after(failures))
            return await self._call_paid(step, name, request, arguments)

    async def call_function(
        self, step: StepUsage, name: str, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Call any function. Its model requests are charged and recorded, but its value is not."""
        return await self._call(CallMeter(self.tracker, step, name, None), function, arguments)

    async def probe(self, role: str, model: Model) -> None:
        """Send a model one tiny request, and stop the run if no request to it can succeed."""
        step = StepUsage(NO_STEP, sealed=False)
        try:
            await self.call_function(step, role, probe, model)
        except RunAborted as aborted:
            raise self.tracker.fault or aborted from None
        except CallLost as lost:
            raise RunStopped(f"{model.name}, for `{role}`, does not answer. {lost}") from None
        except Rejected:  # the server may refuse so small a request, which says nothing of others
            pass
        finally:
            self._budget.record_use(step.used)

    async def _evaluate(self, step: StepUsage, request: str, arguments: tuple[Any, ...]) -> Any:
        """Evaluate a program. The sandbox limits its time, so `call_timeout` does not apply."""
        executor, evaluator = self.runtime.executor, self.runtime.effects[EVALUATE]
        call = self.tracker.begin(step, request, EVALUATE, Spend())
        token = current_meter.set(meter := CallMeter(self.tracker, step, "reward", None))
        try:
            async with asyncio.timeout(left := self._budget.seconds_left(step.sealed)):
                found = await _retry_on_lost_worker(
                    lambda: executor.call("evaluations", evaluator, *arguments, left, step.sealed)
                )
            if meter.requests:  # a score that lacks a model's reply says nothing of the program
                self._raise_on_failure(meter, None)
        except BaseException as error:
            self.tracker.end(step, call, "waived", Spend(), str(error))
            if isinstance(error, TimeoutError):
                raise self._budget.refuse("max_seconds", step.sealed) from None
            raise
        finally:
            current_meter.reset(token)
            meter.open = False
        self.tracker.end(step, call, "evaluated", Spend(), reply := redact(dumps(found)))
        return json.loads(reply)

    async def _look_up(
        self, step: StepUsage, name: str, request: str, arguments: tuple[Any, ...]
    ) -> Any:
        """Run a free lookup, and record it, because a resume must build the same prompt from it."""
        lookup = self.runtime.lookups[name]
        try:
            async with asyncio.timeout(self._budget.seconds_left(step.sealed)):  # training is long
                reply = redact(dumps(await _retry_on_lost_worker(lambda: lookup(*arguments))))
        except TimeoutError:
            raise self._budget.refuse("max_seconds", step.sealed) from None
        call = self.tracker.begin(step, request, name, Spend())
        self.tracker.end(step, call, "looked_up", Spend(), reply)
        return json.loads(reply)

    async def _call_paid(
        self, step: StepUsage, name: str, request: str, arguments: tuple[Any, ...]
    ) -> Any:
        tracker = self.tracker
        call = tracker.begin(step, request, name, ONE_CALL)
        meter = CallMeter(tracker, step, name, call)

        def end(status: CallStatus, reply: str, **reported: Any) -> None:
            if meter.fault and name in SOLVER_ROLES and not self.setup.trusts_solver:
                # A resume calls the function again, so that it sees the fault in the reply.
                status = status if status in ("reported", "lost") else "waived"
            charge = Spend() if meter.prepaid is None else ONE_CALL
            tracker.end(step, call, status, charge, reply, **reported)

        try:
            value = await self._call(meter, self.runtime.for_step(step).effects[name], arguments)
            if meter.fault and meter.fault.cut_at is not None and name != "run":
                raise Rejected("cut_off", "the reply was cut off: raise the model's max_tokens")
            reply = dump_reply(name, value)
            if name not in SOLVER_ROLES:
                reject_if_secret(reply)
        except BaseException as error:
            if isinstance(error, Rejected) and not isinstance(error, CallLost | OverBudget):
                end("failed", dumps([error.reason, error.detail]))
            else:
                end("waived" if meter.prepaid is None else "lost", str(error))
            raise
        reported = value.usage if isinstance(value, Output) else None
        given: Mapping[str, Any] = meter.subtract_metered(reported or {})
        if given:
            # The usage goes on the function's own row, so a replay cannot count it twice.
            usage = ReplyUsage(given.get("tokens"), 0, given.get("cost"))
            end("reported", redact(reply), usage=usage, calls=given.get("calls", 1))
            extra = given.get("calls", 1) - 1, usage.tokens or 0, usage.cost or 0
            self._largest_report[name] = Spend(*map(max, self._largest_report[name], extra))
            tracker.require_known(usage.tokens, usage.cost, f"the Output of `{name}`")
        else:
            end("returned" if meter.requests else "unmetered", redact(reply))
            if value is not None and not meter.requests and not tracker.is_metered(name):
                tracker.require_known(None, None, f"`{name}`, which calls no evograft model,")
        return json.loads(reply)

    async def _call(
        self, meter: CallMeter, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Any:
        """Run a function in a concurrency slot, and again if its worker dies."""
        async with self._slots:
            token = current_meter.set(meter)
            try:
                with self.fallback.track(meter, arguments):
                    for _ in range(WORKER_ATTEMPTS):
                        value, error = await self._attempt(meter, function, arguments)
                        if not isinstance(error, WorkerLost):
                            break
                        meter.rewind()
                    else:
                        error = CallLost(f"its worker was lost {WORKER_ATTEMPTS} times. {error}")
            finally:
                current_meter.reset(token)
                meter.open = False
        if meter.purpose in SOLVER_ROLES:
            if meter.has_reply and (calls := _solver_calls.get()) is not None:
                calls.append(meter)
        elif meter.has_paid and function is not probe:
            is_short = meter.purpose in _SHORT_REPLY_ROLES and meter.fault and meter.fault.has_text
            self.setup.check_call(meter.purpose, meter.fault, bool(is_short and not error))
        self._raise_on_failure(meter, error)
        return value

    async def _attempt(
        self, meter: CallMeter, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> tuple[Any, Exception | None]:
        """Return the function's value, or its error as `classify_error` sorts it."""
        timeout, sealed = self._budget.limits.call_timeout, meter.step.sealed
        left = self._budget.seconds_left(sealed)
        try:
            async with asyncio.timeout(left) as deadline, asyncio.timeout(timeout) as clock:
                if function is self._local_reward:
                    return await call_locally(function, *arguments), None
                with nullcontext() if timeout else _expire_when_idle(clock, meter):
                    return await self.runtime.executor.call("rollouts", function, *arguments), None
        except (WorkerLost, OverBudget) as error:
            return None, error
        except Exception as error:
            failure: Exception
            if deadline.expired():
                failure = self._budget.refuse("max_seconds", sealed)
            elif clock.expired():
                limit = timeout or IDLE_TIMEOUT
                failure = CallLost(f"no answer within call_timeout, {limit:g} s", timed_out=True)
            else:
                failure = classify_error(error)
            failure.__cause__ = drop_if_secret(error.__cause__ if failure is error else error)
            return None, failure

    def _raise_on_failure(self, meter: CallMeter, error: Exception | None) -> None:
        """Re-raise a budget or provider error, even if the user's function caught it."""
        if self.tracker.fault is not None and (error or meter.had_failure):
            raise RunAborted("The run has stopped.")
        if isinstance(meter.error, OverBudget):
            raise meter.error
        if meter.error is not None:
            error = classify_error(meter.error)
        elif (suspected := meter.suspected_error) is not None:
            raise suspected if isinstance(suspected, OverBudget) else CallLost(str(suspected))
        if error is None:
            return self._breaker.record_success(meter.purpose)
        if isinstance(error, CallFailed | CallLost):
            self._breaker.record_failure(meter.purpose, error)
        raise error


class CircuitBreaker:
    """Stops a run when a function has never worked, or has got no answer many times in a row."""

    def __init__(self, max_initial_failures: int) -> None:
        self._max_initial_failures = max_initial_failures
        self._worked: set[str] = set()
        self._failures: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()
        self._timeouts: Counter[str] = Counter()

    def record_success(self, name: str) -> None:
        self._worked.add(name)
        self._lost[name] = self._timeouts[name] = 0

    def record_failure(self, name: str, error: CallFailed | CallLost) -> None:
        self._failures[name] += 1
        if isinstance(error, CallLost):
            streaks, most = self._lost, MAX_LOST_IN_A_ROW
            if error.timed_out and name in self._worked:
                streaks, most = self._timeouts, MAX_TIMEOUTS_IN_A_ROW
            streaks[name] += 1
            if streaks[name] >= most:
                raise RunStopped(
                    f"{most} calls of `{name}` in a row got no answer. The last: {error}"
                )
        tried = self._failures[name]
        if name not in self._worked and tried >= self._max_initial_failures:
            raise RunStopped(f"All {tried} calls of `{name}` have failed. The last: {error}")


@contextmanager
def _expire_when_idle(clock: asyncio.Timeout, meter: CallMeter) -> Iterator[None]:
    """Expire `clock` once the call has had no request in progress for `IDLE_TIMEOUT`.

    A reply may stream for longer than that, and its model has a timeout of its own.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        if (left := IDLE_TIMEOUT - meter.idle_seconds()) > 0:
            timer = loop.call_later(left, check)
        else:
            clock.reschedule(loop.time())

    timer = loop.call_later(IDLE_TIMEOUT, check)
    try:
        yield
    finally:
        timer.cancel()


async def _retry_on_lost_worker(work: Callable[[], Awaitable[Any]]) -> Any:
    """Retry work that the search cannot continue without, and stop the run if it never ends."""
    for _ in range(WORKER_ATTEMPTS):
        try:
            return await work()
        except WorkerLost as loss:
            last = loss
    raise RunStopped(
        f"{WORKER_ATTEMPTS} workers in a row were lost on one job. If it ran them out of memory, "
        f"give its pool a memory_mb. The last: {last}"
    )


def _identify_argument(argument: Any) -> Any:
    if not isinstance(argument, Task):
        return type(argument).__name__
    return argument.prompt if argument.is_plain_text else [argument.prompt, argument.attachments_id]


def dump_reply(name: str, value: Any) -> str:
    """Check a function's value and return it as JSON.

    The checks come before the reply is stored, so that a resume does not replay a bad one.
    """
    if name == "run" and not isinstance(value, str | Trajectory | None):
        raise InputError(
            f"`run` must return text, not {value!r:.60}. Wrap it in str(). "
            "To return more, use Output(text, data=...)."
        )
    is_output = name == "run" and isinstance(value, Output)
    try:
        reply = dumps(value.to_record() if is_output else value)
    except (TypeError, ValueError, RecursionError) as error:
        rule = (
            "The data of an Output must be a JSON value"
            if is_output
            else f"`{name}` must return text"
        )
        raise InputError(f"{rule}, but {error}.") from error
    # A `ToolAgent` limits its own trajectory.
    limited = reply if is_output and not value.trajectory else value
    if isinstance(limited, str) and len(limited) > MAX_REPLY_CHARS:
        raise CallFailed(f"`{name}` returned more than the limit of {MAX_REPLY_CHARS:,} characters")
    return reply


def classify_error(error: Exception) -> Exception:
    """Return `error` as an `InputError`, `RunStopped`, `CallLost` or `CallFailed`.

    The most serious of its causes decides, so a wrapped connection error is still a lost call.
    """
    if isinstance(error, InputError | RunStopped):
        return error
    causes = [(classify_failure(each), each) for each in islice(_walk_causes(error), MAX_CAUSES)]
    if fatal := [each for kind, each in causes if kind == "fatal"]:
        return RunStopped(describe_error(fatal[0]))
    if lost := [each for kind, each in causes if kind == "transient"]:
        return CallLost(describe_error(lost[0]), retry=not isinstance(lost[0], ProviderError))
    return CallFailed(describe_error(error))


def _walk_causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if not isinstance(error, ProviderError):  # it has already classified its own cause
        inner = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for each in filter(None, (*inner, error.__cause__)):
            yield from _walk_causes(each)


def describe_error(error: BaseException) -> str:
    """Return the error's class and message, redacted and truncated."""
    return truncate(redact_error(f"{type(error).__name__}: {error}"), MAX_ERROR_CHARS)


def drop_if_secret(error: BaseException | None) -> BaseException | None:
    """Return the error if it is safe to chain, since a traceback prints its causes unredacted."""
    text = "".join(traceback.format_exception(error)) if error else ""
    return error if redact_error(text) == text else None


class StepContext:
    """The `OperatorContext` of one step. Each call is charged to that step, and recorded."""

    def __init__(
        self, gateway: Gateway, usage: StepUsage, tasks: Sequence[Task], seed: int
    ) -> None:
        self._gateway, self._usage, self._runtime = gateway, usage, gateway.runtime.for_step(usage)
        self.tasks, self.seed = self._runtime.tasks or tasks, seed

    @property
    def solver_spend(self) -> Spend:
        """What the step's answers have cost, at the price without caching."""
        return self._usage.answered.plus(self._usage.scoring, -1)

    async def effect(self, name: str, *arguments: Any) -> Any:
        value = await self._gateway.effect(self._usage, name, arguments)
        return read_output(value) if name == "run" else value

    async def model(self, role: str, messages: Sequence[Message]) -> Reply:
        model = self._runtime.models[role]
        if role not in SOLVER_ROLES and not getattr(model, "reads_images", False):
            messages = [*map(without_images, messages)]  # it can still learn from the feedback
        if not hasattr(model, "chat"):  # a plain function from text to text
            return Reply(str(await self.effect(role, join_as_text(messages)) or ""))
        reply: Reply = await self.work(role, model.chat, messages)
        if role not in SOLVER_ROLES:
            reject_if_secret(reply.text)
        return reply

    async def work(self, role: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return await self._gateway.call_function(self._usage, role, function, *arguments)

    async def solve(self, artifact: Artifact, task: Task) -> str:
        context = _UnrecordedRunContext(self._gateway, self._usage, self.tasks, self.seed)
        return await self._runtime.solver(artifact, task, context)

    async def evaluate(
        self, artifact: Artifact, cases: Sequence[int], tidy: Callable[[str], str] | None = None
    ) -> tuple[Rollout, ...]:
        if len(cases) == 1:
            return (await self._rollout(artifact, cases[0], tidy),)
        return tuple(await asyncio.gather(*(self._rollout(artifact, n, tidy) for n in cases)))

    async def _rollout(
        self, artifact: Artifact, case: int, tidy: Callable[[str], str] | None
    ) -> Rollout:
        """Run one rollout, and leave it unscored if its fault may be the set-up's."""
        calls: list[CallMeter] = []
        token = _solver_calls.set(calls)
        try:
            rollout = await self._solve_and_score(artifact, case, tidy)
        finally:
            _solver_calls.reset(token)
        if not calls:
            return rollout
        setup, fault, task = self._gateway.setup, calls[-1].fault, self.tasks[case]
        if fault and rollout.status == "ok":
            is_sound = rollout.reward == 1 or setup.is_complete(
                fault, rollout.output, task, self.tasks
            )
            fault = None if is_sound else fault
        if fault and rollout.status != "lost" and not setup.trusts_solver:
            rollout = Rollout(case, "lost", error=f"the answers {fault.explain('run')}")
        if calls[-1].has_paid or not fault:  # a resume may have fixed a fault that it replays
            self._usage.answers.append((fault, rollout.status != "lost"))
        return rollout

    async def _solve_and_score(
        self, artifact: Artifact, case: int, tidy: Callable[[str], str] | None
    ) -> Rollout:
        task = self.tasks[case]
        try:
            output = await self._runtime.solver(artifact, task, self)
            if tidy:
                text = tidy(output)
                output = output.with_text(text) if isinstance(output, Output) else text
            score = await self.score(task, output)
        except Rejected as fault:
            return Rollout(case, "failed" if fault.reason == "failed" else "lost", error=str(fault))
        return Rollout(case, "ok", _for_journal(output), score)

    async def score(self, task: Task, output: str, reward: Reward | None = None) -> Score:
        """Score an output, and stop the run if the reward function fails or returns nonsense."""
        redacted = redact(output)

        def where() -> str:
            return f"on the task {one_line(task.prompt)!r} and the output {one_line(redacted)!r}"

        try:
            given = await self.work("reward", reward or self._runtime.reward, task, output)
        except CallFailed as fault:
            raise RunStopped(f"`reward` raised {fault}, {where()}. Fix it.") from fault.__cause__
        score = given if isinstance(given, Score) else Score(given)
        if not hasattr(score.reward, "__float__") or not 0 <= float(score.reward) <= 1:
            raise RunStopped(
                f"`reward` returned {score.reward!r:.60} {where()}. "
                "It must return a number from 0 to 1, or a Score that holds one."
            )
        try:
            known = {str(k): v for k, v in (score.metrics or {}).items() if v is not None}
            metrics = {k: float(v) for k, v in known.items() if math.isfinite(v)}
        except (AttributeError, TypeError, OverflowError):
            raise RunStopped(
                f"`reward` returned the metrics {score.metrics!r:.60} {where()}. "
                "They must map names to numbers, or to None. Put text in `feedback`."
            ) from None
        feedback = _for_journal(score.feedback)
        if redacted != output:  # feedback may quote a part of the secret, which redaction misses
            feedback = "The output holds a secret."
        trace = _for_journal(score.trace or (output.trace if isinstance(output, Output) else ""))
        return Score(float(score.reward), feedback, metrics, trace, score.component)


class _UnrecordedRunContext(StepContext):
    """A context that does not record what `run` returns, so that a resume calls it again.

    The model requests inside `run` are still replayed. A learner needs to see them go by.
    """

    async def effect(self, name: str, *arguments: Any) -> Any:
        if name != "run":
            return await super().effect(name, *arguments)
        value = await self.work(name, self._runtime.effects[name], *arguments)
        return read_output(json.loads(redact(dump_reply(name, value))))


def _for_journal(text: object) -> str:
    return truncate(redact("" if text is None else str(text)), KEPT_CHARS)
