"""Charges, records and replays calls: a user's function, and each model request made inside it."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from itertools import chain

from evograft.core.artifact import digest
from evograft.core.chat import Endpoint, Reply, ReplyUsage, Request
from evograft.core.errors import EvograftError, InputError, ProviderError, RunStopped
from evograft.core.records import dumps, loads
from evograft.engine.budget import Budget, OverBudget
from evograft.engine.identity import model_label, refuse_another_model
from evograft.ledger.calls import Calls, Inherited, Recorded, Spend, Status
from evograft.ledger.journal import Journal

_SCORED_BY = ("run", "reward", "solver", "router")  # whose models a score depends on
ONE_CALL = Spend(calls=1)


class Shut(EvograftError):
    """The run has stopped, or has given up on this call."""


@dataclass
class Tab:
    """One step's account. `recorded` holds the calls that it finished before a resume.

    `inherited` lists those of them that an earlier release made, perhaps in other words.
    """

    step: int
    sealed: bool
    recorded: dict[str, list[Recorded]] = field(default_factory=dict)
    inherited: list[Inherited] = field(default_factory=list)
    used: Spend = field(init=False, default=Spend())
    answered: Spend = field(init=False, default=Spend())  # less the attempts that were lost

    def __post_init__(self) -> None:
        for recorded in chain.from_iterable(self.recorded.values()):
            self.used = self.answered = self.used.plus(recorded.spend)

    def replay(self, request: str, purpose: str, function: str = "") -> Recorded | None:
        """The reply to this request or else, unless it measures, the next that was inherited."""
        if not self.recorded.get(request) and self.inherited:
            if purpose in _SCORED_BY:
                self.inherited.clear()  # the next may be the answer to this, in its old words
            elif self.inherited[0].function == function:
                request = self.inherited[0].request
        if (call := Inherited(request, function)) in self.inherited:
            self.inherited.remove(call)
        found = self.recorded.get(request)
        return found.pop(0) if found else None


class Accounts:
    """The books of one run. Safe to use from any thread."""

    def __init__(self, journal: Journal, budget: Budget) -> None:
        self.budget, self.calls = budget, Calls(journal)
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

    def begin(self, tab: Tab, request: str, name: str, worst: Spend) -> int:
        if self.fault is None:
            self.budget.charge(worst, tab.sealed)
        if self.fault is not None:  # looked at again, because a charge can wait
            raise Shut("The run has stopped.")
        call = self.calls.begin(tab.step, request, name, worst, self.budget.seconds)
        with self._lock:
            self.totals.calls += int(worst.calls)
        return call

    def waive(self, call: int) -> None:
        self.calls.waive(call)
        self.budget.settle(ONE_CALL, Spend())
        with self._lock:
            self.totals.calls -= 1

    def end(
        self, tab: Tab, call: int, status: Status, worst: Spend, reply: str, usage: ReplyUsage
    ) -> None:
        used = worst if status == "lost" else Spend(worst.calls, usage.tokens or 0, usage.cost or 0)
        self.budget.settle(worst, used)
        tokens, cost = (
            (int(used.tokens), used.cost) if status == "lost" else (usage.tokens, usage.cost)
        )
        self.calls.end(call, status, tokens, cost, reply, self.budget.seconds)
        with self._lock:
            self.totals.add(status, 1, tokens, cost)
            tab.used = tab.used.plus(used)
            tab.answered = tab.answered.plus(used, status not in ("lost", "refused"))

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
        return bool(self._models.get(purpose))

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


class CallMeter:
    """Stands in `current_meter` for the length of one call, and notes what went wrong inside it."""

    def __init__(self, accounts: Accounts, tab: Tab, purpose: str, prepaid: int | None) -> None:
        self._accounts, self._tab, self._purpose = accounts, tab, purpose
        self._lock = threading.Lock()
        self.prepaid = prepaid  # the call whose charge the first request takes over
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

    @property
    def trouble(self) -> Exception | None:
        """The budget's refusal if there was one, or else any fault that no retry has mended."""
        found = [*self._troubles.values()]
        return max(found, key=lambda each: isinstance(each, OverBudget), default=None)

    def send(self, endpoint: Endpoint, request: Request, *, retry: bool) -> Reply:
        was_turned_away, self.turned_away = self.turned_away and not retry, True
        key = digest([endpoint.name, dumps(request)])
        self._troubles.pop((id(endpoint), key), None)
        try:
            if not self.open:
                raise Shut("The run has given up on this call.")
            if not (reply := self._repeated(key)):
                self._replies.append((key, reply := self._attempt(endpoint, request, key, retry)))
        except (InputError, RunStopped) as fault:
            self._accounts.shut(fault)
            raise
        except OverBudget as refusal:
            self._troubles[id(endpoint), key] = refusal
            raise
        except ProviderError as error:
            if error.kind == "fatal":
                self._accounts.shut(RunStopped(str(error)))
            if error.kind == "transient":
                self._troubles[id(endpoint), key] = error
            raise
        self.turned_away = was_turned_away
        self.cut_off = reply.finish_reason == "length"
        return reply

    def _repeated(self, key: str) -> Reply | None:
        with self._lock:
            return found.pop(0) if (found := self._again.get(key)) else None

    def _attempt(self, endpoint: Endpoint, request: Request, key: str, retry: bool) -> Reply:
        accounts, tab = self._accounts, self._tab
        with self._lock:
            self.requests += 1
            prepaid, self.prepaid = self.prepaid, None
            recorded = tab.replay(key, self._purpose)
        if prepaid is not None:
            accounts.waive(prepaid)
        if recorded:
            return loads(Reply, recorded.reply)
        accounts.vouch_for(self._purpose, endpoint)
        bound = endpoint.worst_case(request)
        accounts.require_known(bound.tokens, bound.cost, endpoint.name)
        worst = Spend(int(not retry), bound.tokens or 0, bound.cost or 0)
        call = accounts.begin(tab, key, endpoint.name, worst)
        try:
            reply = endpoint.send(request)
        except BaseException as error:
            free = isinstance(error, ProviderError) and not error.maybe_billed
            accounts.end(tab, call, "refused" if free else "lost", worst, str(error), ReplyUsage())
            raise
        accounts.end(tab, call, "answered", worst, dumps(reply), reply.usage)
        accounts.require_known(reply.usage.tokens, reply.usage.cost, endpoint.name)
        return reply
