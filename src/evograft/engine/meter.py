"""Charges, records and replays calls: a user's function, and each model request made inside it.

Meters the requests that come from threads which a user's function has started.

Such a request does not say which call made it. The run's totals and caps are exact whichever open
call it is booked to, and a failure leaves out every call that may have made it.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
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
from evograft.core.serialization import dumps, loads
from evograft.core.task import Task
from evograft.engine.budget import MARGIN, Budget, OverBudget
from evograft.engine.resume import model_label, refuse_another_model
from evograft.models.base import join_messages
from evograft.storage.calls import (
    NO_STEP,
    CallLog,
    CallStatus,
    InheritedCall,
    RecordedCall,
    Spend,
    SpendFile,
)
from evograft.storage.journal import Journal

_SCORED_BY = ("run", "reward", "solver", "router")  # whose models a score depends on
ONE_CALL = Spend(calls=1)
THREADS = "threads"  # the purpose of a request that any of several functions may have made


class RunAborted(EvograftError):
    """The run has stopped, or has given up on this call."""


@dataclass
class StepUsage:
    """One step's account. `recorded` holds the calls that it finished before a resume.

    `inherited` lists those of them that an earlier release made, perhaps in other words.
    """

    step: int
    sealed: bool
    recorded: dict[str, list[RecordedCall]] = field(default_factory=dict)
    inherited: list[InheritedCall] = field(default_factory=list)
    used: Spend = field(init=False, default=Spend())
    answered: Spend = field(init=False, default=Spend())  # less the attempts that were lost

    def __post_init__(self) -> None:
        for recorded in chain.from_iterable(self.recorded.values()):
            self.used = self.answered = self.used.plus(recorded.spend)

    def replay(self, request: str, purpose: str, function: str = "") -> RecordedCall | None:
        """The reply to this request or else, unless it measures, the next that was inherited."""
        if not self.recorded.get(request) and self.inherited:
            if purpose in _SCORED_BY:
                self.inherited.clear()  # the next may be the answer to this, in its old words
            elif self.inherited[0].function == function:
                request = self.inherited[0].request
        if (call := InheritedCall(request, function)) in self.inherited:
            self.inherited.remove(call)
        found = self.recorded.get(request)
        return found.pop(0) if found else None


class UsageTracker:
    """The books of one run. Safe to use from any thread."""

    def __init__(self, journal: Journal, budget: Budget, spend_file: SpendFile) -> None:
        self.budget, self.calls = budget, CallLog(journal)
        self._spend_file, self._latest = spend_file, self.calls.latest()
        self._sealing = self._shared = False
        self.totals = self.calls.totals()
        self.fault: BaseException | None = None
        self._journal = journal
        self._models: dict[str, list[str]] = journal.fact("models") or {}
        self._resumed = {purpose for purpose in _SCORED_BY if self._models.get(purpose)}
        self._seen: set[str] = set()
        self._lock = threading.Lock()

    def shut(self, fault: BaseException) -> None:
        """Nothing more is sent, even if a user's function swallows the exception."""
        self.fault = self.fault or fault

    def begin(self, tab: StepUsage, request: str, name: str, worst: Spend) -> int:
        if tab.sealed and not self._sealing:
            self._release_holds()
            self._sealing = True
        if self.fault is None:
            self.budget.charge(worst, tab.sealed, name)
        if self.fault is not None:  # looked at again, because a charge can wait
            raise RunAborted("The run has stopped.")
        call = self.calls.begin(tab.step, request, name, worst, self.budget.seconds)
        with self._lock:
            self.totals.calls += int(worst.calls)
            self._latest = max(self._latest, call)
            self._copy_totals()
        return call

    def waive(self, call: int) -> None:
        self.calls.waive(call)
        self.budget.settle(ONE_CALL, Spend())
        with self._lock:
            self.totals.calls -= 1

    def move_charge(self, tab: StepUsage, call: int, other_tab: StepUsage, other_call: int) -> None:
        """`call` takes a request that was booked to `other_call`, which gets its charge back."""
        self.calls.move_charge(call, other_call)
        with self._lock:
            tab.used, other_tab.used = tab.used.plus(ONE_CALL), other_tab.used.plus(ONE_CALL, -1)

    def end(
        self, tab: StepUsage, call: int, status: CallStatus, worst: Spend, reply: str, usage: ReplyUsage,
        model: str = "",
    ) -> None:  # fmt: skip
        used = Spend(worst.calls, usage.tokens or 0, usage.cost or 0)
        if status == "lost":
            used = self.budget.with_excess(worst, model)
        tokens, cost = (
            (int(used.tokens), used.cost) if status == "lost" else (usage.tokens, usage.cost)
        )
        try:
            self.calls.end(call, status, tokens, cost, reply, self.budget.seconds)
            if self._sealing and status == "lost":
                self._release_holds()
        finally:
            self.budget.settle(worst, used, model)
        with self._lock:
            self.totals.add(status, 1, tokens, cost)
            tab.used = tab.used.plus(used)
            tab.answered = tab.answered.plus(used, status not in ("lost", "refused"))
            if status == "answered":
                self._copy_totals()

    def _release_holds(self) -> None:
        """Otherwise a few dropped connections, each at its worst case, would use up the reserve."""
        if self.budget.caps_usage:
            with self._lock:
                self.budget.released = self.calls.overheld(MARGIN)

    def _copy_totals(self) -> None:
        self._spend_file.write(self._latest, self.totals, self.budget.charged)

    def note_shared(self) -> None:
        if not self._shared:
            self._shared = True
            self._journal.note(shared_requests=True)

    def vouch_for(self, purpose: str, endpoint: Endpoint) -> None:
        """A resume may add a model, as a router does, once it has used one of the old ones."""
        model = model_label(endpoint)
        with self._lock:
            known = self._models.setdefault(purpose, [])
            if model not in known:
                if purpose in self._resumed:
                    if purpose not in self._seen:
                        refuse_another_model(self._models, purpose, endpoint)
                    self._journal.note(added_model=model)
                known.append(model)
                self._journal.note(models=self._models)
            self._seen.add(purpose)

    def meters(self, purpose: str) -> bool:
        return bool(self._models.get(purpose) or self._models.get(THREADS))

    def require_known(self, tokens: int | None, cost: float | None, who: str) -> None:
        limits = self.budget.limits
        if limits.max_tokens is not None and tokens is None:
            raise InputError(f"max_tokens cannot be kept: the tokens of {who} are unknown. {_FIX}")
        if limits.max_cost is not None and cost is None:
            raise InputError(f"max_cost cannot be kept: the cost of {who} is unknown. {_FIX}")


_FIX = (
    "Make its requests through an evograft model, and give that a price if it has none "
    "(--price, or price=Price(...) in Python). Or start again with max_calls as the only cap."
)


def request_key(endpoint: Endpoint, request: Request) -> str:
    return digest([endpoint.name, dumps(request)])


class CallMeter:
    """Stands in `current_meter` for the length of one call, and notes what went wrong inside it."""

    def __init__(
        self, accounts: UsageTracker, tab: StepUsage, purpose: str, prepaid: int | None
    ) -> None:
        self._accounts, self.tab, self.purpose = accounts, tab, purpose
        self._lock = threading.Lock()
        self._call = prepaid
        self.prepaid = prepaid  # the call whose charge the first request takes over
        self.fallback: FallbackMeterProtocol | None = (
            None  # for an executor's threads in other processes
        )
        self.doubt: Exception | None = None  # why a request failed that this call may have made
        self.requests = 0
        self.open = True
        self.cut_off = False
        self.turned_away = False  # a request failed, whatever the function made of that
        self._troubles: dict[tuple[int, str], Exception] = {}  # why each request has had no answer
        self._replies: list[tuple[str, Reply]] = []
        self._again: dict[str, list[Reply]] = {}

    def rewind(self) -> None:
        """The call is to be made again, and is given the replies that it has paid for."""
        with self._lock:
            self._again = {}
            for key, reply in self._replies:
                self._again.setdefault(key, []).append(reply)
            self._troubles.clear()
            self.turned_away = self.cut_off = False
            self.doubt = None

    @property
    def trouble(self) -> Exception | None:
        """The budget's refusal if there was one, or else any fault that no retry has mended."""
        found = [*self._troubles.values()]
        return max(found, key=lambda each: isinstance(each, OverBudget), default=None)

    def suspect(self, error: Exception, counts: bool) -> None:
        """Of the calls that may have made a failed request, one `counts` towards an outage."""
        self.doubt = error
        if counts:
            self._troubles[0, ""] = error

    def count_request(self) -> int | None:
        """Returns the call whose charge this request takes over, if it is the first."""
        with self._lock:
            self.requests += 1
            prepaid, self.prepaid = self.prepaid, None
            return prepaid

    def take_request_of(self, other: CallMeter) -> None:
        """Count a request that was booked to `other` as this call's first."""
        if (call := self.count_request()) is None:
            return
        with other._lock:
            other.requests -= 1
            if other.open and other._call is not None and not other.requests:
                self._accounts.move_charge(self.tab, call, other.tab, other._call)
                other.prepaid = other._call
            else:
                self._accounts.waive(call)

    def send(self, endpoint: Endpoint, request: Request, *, retry: bool) -> Reply:
        was_turned_away, self.turned_away = self.turned_away and not retry, True
        key = request_key(endpoint, request)
        self._troubles.pop((id(endpoint), key), None)
        try:
            if not self.open:
                raise RunAborted("The run has given up on this call.")
            if not (reply := self._repeated(key)):
                if (prepaid := self.count_request()) is not None:
                    self._accounts.waive(prepaid)
                reply = self.attempt(endpoint, request, key, retry, self.purpose)
                self._replies.append((key, reply))
        except OverBudget as refusal:
            self._troubles[id(endpoint), key] = refusal
            raise
        except ProviderError as error:
            if error.kind == "transient":
                self._troubles[id(endpoint), key] = error
            raise
        self.turned_away = was_turned_away
        self.cut_off = reply.finish_reason == "length"
        return reply

    def _repeated(self, key: str) -> Reply | None:
        with self._lock:
            return found.pop(0) if (found := self._again.get(key)) else None

    def attempt(
        self, endpoint: Endpoint, request: Request, key: str, retry: bool, purpose: str
    ) -> Reply:
        """Replay the request or pay for it. A fault that no request can get past stops the run."""
        with self._lock:
            recorded = self.tab.replay(key, self.purpose)
        if recorded:
            return loads(Reply, recorded.reply)
        try:
            self._accounts.vouch_for(purpose, endpoint)
            return self._paid(endpoint, request, key, retry)
        except (InputError, RunStopped) as fault:
            self._accounts.shut(fault)
            raise
        except ProviderError as error:
            if error.kind == "fatal":
                self._accounts.shut(RunStopped(str(error)))
            raise

    def _paid(self, endpoint: Endpoint, request: Request, key: str, retry: bool) -> Reply:
        accounts, tab, name = self._accounts, self.tab, endpoint.name
        bound = endpoint.worst_case(request)
        accounts.require_known(bound.tokens, bound.cost, name)
        worst = Spend(int(not retry), bound.tokens or 0, bound.cost or 0)
        with accounts.budget.first_bill(name, worst):
            call = accounts.begin(tab, key, name, worst)
            try:
                reply = endpoint.send(request)
            except BaseException as error:
                free = isinstance(error, ProviderError) and not error.maybe_billed
                status: CallStatus = "refused" if free else "lost"
                accounts.end(tab, call, status, worst, str(error), ReplyUsage(), name)
                raise
            accounts.budget.learn(name, bound, reply.usage)
            accounts.end(tab, call, "answered", worst, dumps(reply), reply.usage, name)
        accounts.require_known(reply.usage.tokens, reply.usage.cost, name)
        return reply


class _OpenCall(NamedTuple):
    meter: CallMeter
    prompts: list[str]
    since: int


class FallbackMeter:
    def __init__(self, accounts: UsageTracker, functions: Sequence[Any]) -> None:
        self._accounts, self._functions = accounts, functions
        self._lock, self._clock = threading.Lock(), count()
        self._open: dict[CallMeter, _OpenCall] = {}
        # By the time of each request that several calls may have made: the one it is booked to.
        self._booked: dict[int, CallMeter] = {}
        self._uses: WeakKeyDictionary[Endpoint, bool] = WeakKeyDictionary()
        self._has_users_code: bool | None = None
        self._sealing = False

    @contextmanager
    def watching(self, meter: CallMeter, arguments: Sequence[Any]) -> Iterator[None]:
        prompts = [each.prompt for each in arguments if isinstance(each, Task) and each.prompt]
        meter.fallback = self
        with self._lock:
            self._open[meter] = call = _OpenCall(meter, prompts, next(self._clock))
            self._sealing = meter.tab.sealed
        try:
            yield
        finally:
            with self._lock:
                del self._open[meter]
                self._rebook(call)

    def _rebook(self, ended: _OpenCall) -> None:
        """Match a call that ends with the earliest of the requests that it may have made.

        Otherwise it would be counted as a call without a request, beside the request itself.
        """
        meter, booked = ended.meter, self._booked
        if (first := next((at for at in booked if at > ended.since), None)) is not None:
            own = next((at for at in booked if booked[at] is meter), None)
            if meter.prepaid is not None:
                meter.take_request_of(booked.pop(first))
            elif own is not None and meter.requests == 1:
                booked[own] = booked[first]
                del booked[first]
        oldest = next((call.since for call in self._open.values()), math.inf)
        for at in [*takewhile(lambda at: at < oldest, booked)]:
            del booked[at]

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
        key = request_key(endpoint, request)
        with self._lock:
            purposes = {each.purpose for each in self._open}
            suspects = self._suspects(request)
            paid = (each for each in self._open if each.tab.recorded.get(key))
            meter = next(paid, None) or min(
                suspects, key=lambda each: (each.prepaid is None, each.requests), default=None
            )
            meter = meter or CallMeter(
                self._accounts, StepUsage(NO_STEP, self._sealing), THREADS, None
            )
            if (prepaid := meter.count_request()) is not None:
                self._accounts.waive(prepaid)
            if len(suspects) > 1 and not retry:
                self._booked[next(self._clock)] = meter
        purpose = meter.purpose if len(purposes) == 1 and not shared else THREADS
        if shared:
            self._accounts.note_shared()
        reply = meter.attempt(endpoint, request, key, retry, purpose)
        if suspects == [meter] and not shared:
            meter.cut_off = reply.finish_reason == "length"
        return reply

    def gave_up(self, request: Request, error: Exception) -> None:
        """The function may catch the error or never see it, and must not be scored on that."""
        passing = isinstance(error, ProviderError) and error.kind == "transient"
        outage = passing and not isinstance(error, RefusedByOtherRun)
        with self._lock:
            for meter in self._open:
                meter.turned_away |= self._accounts.fault is not None
            if passing or isinstance(error, OverBudget | RunAborted):
                for number, meter in enumerate(self._suspects(request)):
                    meter.suspect(error, counts=outage and not number)

    def _suspects(self, request: Request) -> list[CallMeter]:
        """The open calls whose task the request quotes or, if it quotes none, all of them."""
        text, calls = join_messages(request), self._open.values()
        quoted = [call.meter for call in calls if any(each in text for each in call.prompts)]
        return quoted or [*self._open]
