"""Charges, records and replays calls: a user's function, and each model request made inside it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, count, takewhile
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from evograft.core.artifact import digest
from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import EvograftError, InputError, ProviderError, RunStopped
from evograft.core.metering import (
    Endpoint,
    FallbackMeterProtocol,
    RefusedByOtherRun,
    reaches_user_code,
    references_model,
)
from evograft.core.secrets import redact
from evograft.core.serialization import dumps, loads
from evograft.core.steps import AGENT_ROLE
from evograft.core.task import Task
from evograft.core.text import one_line
from evograft.engine.budget import MARGIN, Allowance, Budget, OverBudget, make_allowance
from evograft.engine.resume import format_1_label, model_label, refuse_another_model
from evograft.engine.setup_check import ReplyFault, find_fault
from evograft.models.base import join_messages
from evograft.models.reply_limit import reached_limit, read_limit_refusal
from evograft.storage.calls import (
    BILLED,
    NO_STEP,
    CallLog,
    CallStatus,
    InheritedCall,
    RecordedCall,
    Spend,
    SpendFile,
)
from evograft.storage.journal import Journal

_SCORING_ROLES = ("run", "reward", "solver", "router")  # a score depends on their models
_UNANSWERED = ("lost", "refused", "aborted")
_NO_USAGE = ReplyUsage()
ONE_CALL = Spend(calls=1)
THREADS = "threads"  # the purpose of a request that any of several functions may have made
MAX_NOTICES, NOTICE_CHARS = 50, 600
MAX_REQUEST_SECONDS = 3 * 3600  # for a model that has no timeout of its own


class RunAborted(EvograftError):
    """Raised for a new request once the run has stopped, or has given up on the call."""


@dataclass
class StepUsage:
    """What one step has spent, and the recorded calls that it replays after a resume.

    `inherited` lists the recorded calls that an earlier release made, perhaps with other wording.
    `answers` holds the fault, if any, of each answer that a model gave, and whether it was scored.
    """

    number: int
    sealed: bool
    recorded: dict[str, list[RecordedCall]] = field(default_factory=dict)
    inherited: list[InheritedCall] = field(default_factory=list)
    variant: int = 0  # of an eval
    answers: list[tuple[ReplyFault | None, bool]] = field(init=False, default_factory=list)
    used: Spend = field(init=False, default=Spend())
    answered: Spend = field(init=False, default=Spend())  # without lost attempts or caching
    scoring: Spend = field(init=False, default=Spend())  # the part of that which a judge used

    def __post_init__(self) -> None:
        for recorded in chain.from_iterable(self.recorded.values()):
            self.used = self.used.plus(recorded.spend)
            self.answered = self.answered.plus(recorded.spend).plus(Spend(cost=recorded.saved))

    def has_recorded(self, endpoint: Endpoint, request: Request, key: str) -> bool:
        return bool(self.recorded.get(self.find_key(endpoint, request, key)))

    def find_key(self, endpoint: Endpoint, request: Request, key: str) -> str:
        """Return the key under which a request's reply would have been recorded."""
        if not self.recorded:
            return key
        old = self.recorded.get(old_key := request_key(endpoint.name, request))
        return old_key if old and old[0].is_format_1 else key

    def replay(self, request: str, purpose: str, function: str = "") -> RecordedCall | None:
        """Return the recorded reply to this request, if there is one.

        A request that does not affect scores takes the next inherited reply even if its wording
        changed.
        """
        if not self.recorded.get(request) and self.inherited:
            if purpose in _SCORING_ROLES:
                self.inherited.clear()  # the next one may be this request in its old wording
            elif self.inherited[0].function == function:
                request = self.inherited[0].request
        if (call := InheritedCall(request, function)) in self.inherited:
            self.inherited.remove(call)
        found = self.recorded.get(request)
        return found.pop(0) if found else None


class UsageTracker:
    """Charges each call of a run to the budget and logs it. Any thread may use it."""

    def __init__(
        self, journal: Journal, calls: CallLog, budget: Budget, spend_file: SpendFile
    ) -> None:
        self.calls, self.budget = calls, budget
        self.fault: BaseException | None = None
        self._journal, self._spend_file = journal, spend_file
        self._in_final_eval = self._shared = False
        self._models: dict[str, list[str]] = journal.fact("models") or {}
        self._resumed = {
            key for key, used in self._models.items() if used and key.split()[0] in _SCORING_ROLES
        }
        self._seen: set[str] = set()
        self._added: dict[str, str] = {}  # the names of the models first used now, by their labels
        self.notices: list[str] = journal.fact("notices") or []
        self._lock = threading.Lock()

    def abort(self, fault: BaseException) -> None:
        """Refuse all further calls, even if a user's function swallows the exception."""
        self.fault = self.fault or fault

    def notify(self, notice: str) -> None:
        """Keep a notice for the user, unless the run has had it already."""
        notice = one_line(redact(notice), NOTICE_CHARS)
        with self._lock:
            if notice not in self.notices and len(self.notices) < MAX_NOTICES:
                self.notices.append(notice)
                self._journal.set_facts(notices=self.notices)

    def begin(
        self, step: StepUsage, request: str, name: str, worst: Spend,
        allowance: Allowance | None = None,
    ) -> int:  # fmt: skip
        """Charge `worst` and the allowance's hold, and log the call. Returns the call's id."""
        if step.sealed and not self._in_final_eval:
            self._release_holds()
            self._in_final_eval = True
        if self.fault is None:
            worst = self.budget.charge(worst, step.sealed, name, allowance)
        if self.fault is not None:  # checked again, because `charge` can block
            raise RunAborted("The run has stopped.")
        call = self.calls.begin(step.number, request, name, worst, self.budget.seconds)
        self._spend_file.write(self.budget.charged)
        return call

    def waive(self, call: int) -> None:
        self.calls.waive(call)
        self.budget.settle(ONE_CALL, Spend())

    def move_charge(
        self, step: StepUsage, call: int, other_step: StepUsage, other_call: int
    ) -> None:
        """Charge `call` for a request that was assigned to `other_call`, and refund that one."""
        self.calls.move_charge(call, other_call)
        with self._lock:
            step.used, other_step.used = (
                step.used.plus(ONE_CALL),
                other_step.used.plus(ONE_CALL, -1),
            )

    def end(
        self, step: StepUsage, call: int, status: CallStatus, worst: Spend, reply: str,
        usage: ReplyUsage = _NO_USAGE, model: str = "", calls: int | None = None,
    ) -> None:  # fmt: skip
        """Record how a call ended, and replace its hold of `worst` with what it really used.

        `calls` is the number that a function reports. They replace the one that it was charged.
        """
        tokens, cost = usage.tokens, usage.cost
        used = Spend(worst.calls if calls is None else calls, tokens or 0, cost or 0)
        if status == "lost":
            used = self.budget.with_excess(worst, model)
            tokens, cost = int(used.tokens), used.cost
        try:
            extra_calls = int(used.calls - worst.calls)
            self.calls.end(call, status, extra_calls, tokens, cost, reply, self.budget.seconds)
            self.calls.count_caching(usage)
            if self._in_final_eval and status == "lost":
                self._release_holds()
        finally:
            self.budget.settle(worst, used, model)
        with self._lock:
            step.used = step.used.plus(used)
            uncached = used.plus(Spend(cost=usage.saved))
            step.answered = step.answered.plus(uncached, status not in _UNANSWERED)
        if status in BILLED:
            self._spend_file.write(self.budget.charged)

    def _release_holds(self) -> None:
        """Keep a few dropped connections, each at its worst case, from using up the reserve."""
        if self.budget.caps_usage:
            with self._lock:
                self.budget.released = self.calls.excess_holds(MARGIN)

    def record_sharing(self) -> None:
        if not self._shared:
            self._shared = True
            self._journal.set_facts(shared_requests=True)

    def check_model(self, purpose: str, endpoint: Endpoint, variant: int) -> None:
        """Record the model that serves `purpose`, and refuse a resume that has replaced it.

        A resume may add a model, as a router does, once it has used one of the recorded ones.
        Each variant of an eval has its own record.
        """
        model, purpose = model_label(endpoint), f"{purpose} {variant + 1}" if variant else purpose
        with self._lock:
            known = self._models.setdefault(purpose, [])
            if (old := format_1_label(endpoint)) in known:
                known[known.index(old)] = model
                self._journal.set_facts(models=self._models)
            if model not in known:
                if purpose in self._resumed:
                    if purpose not in self._seen:
                        refuse_another_model(self._models, purpose, endpoint)
                    self._journal.set_facts(added_model=model)
                known.append(model)
                self._added[model] = endpoint.name
                self._journal.set_facts(models=self._models)
            self._seen.add(purpose)

    def forget_unanswered_models(self) -> None:
        """Let a resume replace a model that never answered, as one with a wrong name does not."""
        with self._lock:
            for label, name in self._added.items():
                if not self.calls.has_answered(name):
                    self._models = {
                        purpose: [each for each in known if each != label]
                        for purpose, known in self._models.items()
                    }
            self._journal.set_facts(models=self._models)

    def is_metered(self, purpose: str) -> bool:
        return bool(self._models.get(purpose) or self._models.get(THREADS))

    def require_known(self, tokens: int | None, cost: float | None, who: str) -> None:
        """Raise `InputError` if a cap is set on tokens or cost, and that amount is unknown."""
        limits = self.budget.limits
        if limits.max_tokens is not None and tokens is None:
            raise InputError(
                f"max_tokens cannot be kept: the tokens of {who} are unknown. {_UNKNOWN_USAGE_FIX}"
            )
        if limits.max_cost is not None and cost is None:
            raise InputError(
                f"max_cost cannot be kept: the cost of {who} is unknown. {_UNKNOWN_USAGE_FIX}"
            )


_UNKNOWN_USAGE_FIX = (
    "Make its requests through an evograft model or the OpenAI or Anthropic SDK, and give the "
    "model a price if it has none "
    "(--price, --ROLE-setting price=IN,OUT, or price=Price(...) in Python). "
    "Or start again with max_calls as the only cap. "
    'Or report it, as Output(text, usage={"tokens": ..., "cost": ...}).'
)


def request_key(model: str, request: Request) -> str:
    """Identify a request without the limits that its model or a budget chose, which may change."""
    if request.min_tokens or request.max_cost:
        asked = None if request.min_tokens else request.max_tokens
        request = replace(request, max_tokens=asked, min_tokens=0, max_cost=None)
    return digest([model, dumps(request)])


def _is_outdated(request: Request, reply: Reply) -> bool:
    """Return whether an earlier reply was cut off by a lower limit than the request now has."""
    is_cut = bool(request.min_tokens) and reply.finish_reason == "length"
    return is_cut and not reached_limit(reply, request.max_tokens or 0)


def _refuses_limit(request: Request, error: BaseException) -> bool:
    """Return whether the server refused a limit that the model will now lower."""
    if not (request.min_tokens and isinstance(error, ProviderError)):
        return False
    return read_limit_refusal(error, request.max_tokens or 0) is not None


class CallMeter:
    """Meters the model requests of one function call, and remembers which of them failed.

    It is the value of `current_meter` for as long as the function runs.
    """

    def __init__(
        self, tracker: UsageTracker, step: StepUsage, purpose: str, prepaid: int | None
    ) -> None:
        self._tracker, self.step, self.purpose = tracker, step, purpose
        self._lock = threading.Lock()
        self._function_call = prepaid
        self.prepaid = prepaid  # the function's own charge, until a request replaces it
        self.fallback: FallbackMeterProtocol | None = None  # for threads on an executor's workers
        self.suspected_error: Exception | None = None  # of a request that may be this call's
        self.requests = 0
        self._metered = Spend()  # the tokens and cost of those requests
        self.open = True
        self.fault: ReplyFault | None = None  # of the replies so far
        self.has_reply = self.has_paid = False  # a reply that was replayed is not paid for again
        self._in_progress, self._active_at = 0, time.monotonic()
        self.had_failure = False  # a request failed, even if the function caught the error
        self._errors: dict[tuple[int, str], Exception] = {}  # of requests with no answer yet
        self._replies: list[tuple[str, Reply]] = []
        self._repeatable: dict[str, list[Reply]] = {}

    def notify(self, notice: str) -> None:
        self._active_at = time.monotonic()  # a call that says what it waits for is not idle
        self._tracker.notify(notice)

    def rewind(self) -> None:
        """Prepare to run the function again, and to give it the replies that it has paid for."""
        with self._lock:
            self._repeatable = {}
            for key, reply in self._replies:
                self._repeatable.setdefault(key, []).append(reply)
            self._errors.clear()
            self.had_failure = self.has_reply = False
            self.suspected_error = self.fault = None

    @contextmanager
    def requesting(self) -> Iterator[None]:
        """Stop `idle_seconds` while a request waits for the budget or for its reply."""
        with self._lock:
            self._in_progress, self._active_at = self._in_progress + 1, time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self._in_progress, self._active_at = self._in_progress - 1, time.monotonic()

    def idle_seconds(self) -> float:
        allowed = MAX_REQUEST_SECONDS if self._in_progress else 0
        return max(0, time.monotonic() - self._active_at - allowed)

    def observe(self, model: str, reply: Reply, by_budget: bool = False) -> None:
        is_first, self.has_reply = not self.has_reply, True
        self.fault = find_fault(model, reply, self.fault, is_first=is_first, by_budget=by_budget)

    @property
    def error(self) -> Exception | None:
        """The budget's refusal if there was one, or else any error that no retry has fixed."""
        found = [*self._errors.values()]
        return max(found, key=lambda each: isinstance(each, OverBudget), default=None)

    def subtract_metered(self, reported: Mapping[str, float]) -> Mapping[str, float]:
        """Return a function's usage, less the requests counted here if it repeats their total."""
        unit = "tokens" if "tokens" in reported else "cost"
        metered = getattr(self._metered, unit)
        if not (metered and math.isclose(reported.get(unit, 0), metered)):
            return reported
        calls = reported.get("calls", 1) - self.requests
        return {"calls": calls, "tokens": 0, "cost": 0} if calls > 0 else {}

    def suspect(self, error: Exception, counts: bool) -> None:
        """Note a failed request that this call may have made. One call `counts` it as its own."""
        self.suspected_error = error
        if counts:
            self._errors[0, ""] = error

    def count_request(self) -> int | None:
        """Count a request. For the first one, return the call whose charge it replaces."""
        with self._lock:
            self.requests += 1
            prepaid, self.prepaid = self.prepaid, None
            return prepaid

    def take_request_from(self, other: CallMeter) -> None:
        """Count a request that was assigned to `other` as this call's first."""
        if (call := self.count_request()) is None:
            return
        with other._lock:
            other.requests -= 1
            if other.open and other._function_call is not None and not other.requests:
                self._tracker.move_charge(self.step, call, other.step, other._function_call)
                other.prepaid = other._function_call
            else:
                self._tracker.waive(call)

    def send(self, endpoint: Endpoint, request: Request, *, retry: bool) -> Reply:
        had_failed, self.had_failure = self.had_failure and not retry, True
        key = request_key(model_label(endpoint), request)
        if self.purpose == AGENT_ROLE:  # its commands print other times when they run again
            key = digest([endpoint.name, "in order"])
        self._errors.pop((id(endpoint), key), None)
        try:
            if not self.open:
                raise RunAborted("The run has given up on this call.")
            with self._lock:
                paid = self._repeatable.get(key, [])
                while paid and _is_outdated(request, paid[0]):
                    del paid[0]
                reply = paid.pop(0) if paid else None
            if reply is not None:
                self.observe(endpoint.name, reply)
            else:
                if (prepaid := self.count_request()) is not None:
                    self._tracker.waive(prepaid)
                with self.requesting():
                    reply = self.attempt(endpoint, request, key, retry, self.purpose)
                self._replies.append((key, reply))
        except OverBudget as refusal:
            self._errors[id(endpoint), key] = refusal
            raise
        except ProviderError as error:
            if error.kind == "transient":
                self._errors[id(endpoint), key] = error
            raise
        self.had_failure = had_failed
        return reply

    def attempt(
        self, endpoint: Endpoint, request: Request, key: str, retry: bool, purpose: str,
        is_own: bool = True,
    ) -> Reply:  # fmt: skip
        """Replay the request or pay for it. An error that every request would get stops the run.

        A reply that the budget's own limit cut off is asked for again with a higher one. `is_own`
        is false for a request that another call may have made.
        """
        tracker, name = self._tracker, endpoint.name
        try:
            if reply := self._replay(endpoint, request, key):
                if is_own:
                    self.observe(name, reply)
            else:
                tracker.check_model(purpose, endpoint, self.step.variant)
                is_capped = tracker.budget.caps_usage
                allowance = make_allowance(endpoint, request, purpose, caps_usage=is_capped)
                while reply is None or allowance.was_cut:
                    reply = self._send_paid(endpoint, allowance, key, retry and reply is None)
                    if is_own:
                        self.has_paid = True
                        self.observe(name, reply, allowance.was_cut)
        except (InputError, RunStopped) as fault:
            self._tracker.abort(fault)
            raise
        except ProviderError as error:
            if error.kind == "fatal" and not _refuses_limit(request, error):
                self._tracker.abort(RunStopped(str(error)))
            raise
        for notice in reply.notices:
            self._tracker.notify(notice)
        with self._lock:
            used = Spend(0, reply.usage.tokens or 0, reply.usage.cost or 0)
            self._metered = self._metered.plus(used)
            if purpose == "reward":
                self.step.scoring = self.step.scoring.plus(used).plus(Spend(cost=reply.usage.saved))
        return reply

    def _replay(self, endpoint: Endpoint, request: Request, key: str) -> Reply | None:
        with self._lock:
            key = self.step.find_key(endpoint, request, key)
            while recorded := self.step.replay(key, self.purpose):
                if not _is_outdated(request, reply := loads(Reply, recorded.reply)):
                    return reply
        return None

    def _send_paid(self, endpoint: Endpoint, allowance: Allowance, key: str, retry: bool) -> Reply:
        tracker, step, name = self._tracker, self.step, endpoint.name
        tracker.require_known(allowance.bound.tokens, allowance.bound.cost, name)
        calls = Spend(calls=int(not retry))
        with tracker.budget.await_first_bill(name, allowance):
            call = tracker.begin(step, key, name, calls, allowance)
            worst = calls.plus(allowance.hold)
            try:
                reply = endpoint.send(allowance.request)
            except BaseException as error:
                status: CallStatus = "lost"
                usage = error.usage if isinstance(error, ProviderError) else None
                if usage and usage.cost is not None:
                    status = "aborted"
                    tracker.budget.record_bill(name, allowance, Reply("", usage=usage))
                elif isinstance(error, ProviderError) and not error.maybe_billed:
                    status = "waived" if _refuses_limit(allowance.request, error) else "refused"
                tracker.end(step, call, status, worst, str(error), usage or _NO_USAGE, name)
                raise
            tracker.budget.record_bill(name, allowance, reply)
            tracker.end(step, call, "answered", worst, dumps(reply), reply.usage, name)
        tracker.require_known(reply.usage.tokens, reply.usage.cost, name)
        return reply


class _OpenCall(NamedTuple):
    """A function call in progress, with the prompts of its tasks and when it began."""

    meter: CallMeter
    prompts: list[str]
    since: int


class FallbackMeter:
    """Meters requests from threads that a user's function started, which have no `CallMeter`.

    Such a request does not say which call made it. The run's totals and caps are exact whichever
    open call is charged, and a failed request leaves unscored every call that may have made it.
    """

    def __init__(self, tracker: UsageTracker, functions: Sequence[Any]) -> None:
        self._tracker, self._functions = tracker, functions
        self._lock, self._clock = threading.Lock(), count()
        self._open: dict[CallMeter, _OpenCall] = {}
        # The call charged for each request that several may have made, by the request's time.
        self._assigned: dict[int, CallMeter] = {}
        self._uses: WeakKeyDictionary[Endpoint, bool] = WeakKeyDictionary()
        self._has_users_code: bool | None = None
        self._in_final_eval = False

    @contextmanager
    def track(self, meter: CallMeter, arguments: Sequence[Any]) -> Iterator[None]:
        prompts = [each.prompt for each in arguments if isinstance(each, Task) and each.prompt]
        meter.fallback = self
        with self._lock:
            self._open[meter] = call = _OpenCall(meter, prompts, next(self._clock))
            self._in_final_eval = meter.step.sealed
        try:
            yield
        finally:
            with self._lock:
                del self._open[meter]
                self._reassign(call)

    def _reassign(self, ended: _OpenCall) -> None:
        """Match a call that ends with the earliest request that it may have made.

        Otherwise it would be counted as a call without a request, in addition to that request.
        """
        meter, assigned = ended.meter, self._assigned
        if (first := next((at for at in assigned if at > ended.since), None)) is not None:
            own = next((at for at in assigned if assigned[at] is meter), None)
            if meter.prepaid is not None:
                meter.take_request_from(assigned.pop(first))
            elif own is not None and meter.requests == 1:
                assigned[own] = assigned[first]
                del assigned[first]
        oldest = next((call.since for call in self._open.values()), math.inf)
        for at in [*takewhile(lambda at: at < oldest, assigned)]:
            del assigned[at]

    def may_start_threads(self) -> bool:
        if self._has_users_code is None:
            self._has_users_code = reaches_user_code(self._functions)
        return self._has_users_code

    def may_use(self, model: Endpoint) -> bool:
        if type(model).__hash__ is None:
            return references_model(self._functions, model)
        if model not in self._uses:
            self._uses[model] = references_model(self._functions, model)
        return self._uses[model]

    def send(
        self, endpoint: Endpoint, request: Request, *, retry: bool, shared: bool = False
    ) -> Reply:
        key = request_key(model_label(endpoint), request)
        with self._lock:
            purposes = {each.purpose for each in self._open}
            suspects = self._find_suspects(request)
            paid = (each for each in self._open if each.step.has_recorded(endpoint, request, key))
            meter = next(paid, None) or min(
                suspects, key=lambda each: (each.prepaid is None, each.requests), default=None
            )
            meter = meter or CallMeter(
                self._tracker, StepUsage(NO_STEP, self._in_final_eval), THREADS, None
            )
            if (prepaid := meter.count_request()) is not None:
                self._tracker.waive(prepaid)
            if len(suspects) > 1 and not retry:
                self._assigned[next(self._clock)] = meter
        purpose = meter.purpose if len(purposes) == 1 and not shared else THREADS
        if shared:
            self._tracker.record_sharing()
        with ExitStack() as waiting:
            for each in suspects:
                waiting.enter_context(each.requesting())
            is_own = suspects == [meter] and not shared
            return meter.attempt(endpoint, request, key, retry, purpose, is_own)

    def gave_up(self, request: Request, error: Exception) -> None:
        """Mark the calls that may have made a failed request, so that none of them is scored.

        The function may catch the error, or never see it.
        """
        is_transient = isinstance(error, ProviderError) and error.kind == "transient"
        outage = is_transient and not isinstance(error, RefusedByOtherRun)
        with self._lock:
            for meter in self._open:
                meter.had_failure |= self._tracker.fault is not None
            if is_transient or isinstance(error, OverBudget | RunAborted):
                for number, meter in enumerate(self._find_suspects(request)):
                    meter.suspect(error, counts=outage and not number)

    def _find_suspects(self, request: Request) -> list[CallMeter]:
        """Return the open calls whose task the request quotes, or all if it quotes none."""
        text, calls = join_messages(request), self._open.values()
        quoted = [call.meter for call in calls if any(each in text for each in call.prompts)]
        return quoted or [*self._open]
