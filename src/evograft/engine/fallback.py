"""Meters the requests that come from threads which a user's function has started.

Such a request does not say which call made it. The run's totals and caps are exact whichever open
call it is booked to, and a failure leaves out every call that may have made it.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, takewhile
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from evograft.core.attribution import RefusedElsewhere, has_users_code, refers_to
from evograft.core.chat import Endpoint, Reply, Request
from evograft.core.errors import ProviderError
from evograft.core.task import Task
from evograft.engine.budget import OverBudget
from evograft.engine.meter import THREADS, Accounts, CallMeter, Shut, Tab, request_key
from evograft.ledger.calls import NO_STEP
from evograft.models.messages import prompt_of


class _Open(NamedTuple):
    meter: CallMeter
    prompts: list[str]
    since: int


class FallbackMeter:
    def __init__(self, accounts: Accounts, functions: Sequence[Any]) -> None:
        self._accounts, self._functions = accounts, functions
        self._lock, self._clock = threading.Lock(), count()
        self._open: dict[CallMeter, _Open] = {}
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
            self._open[meter] = call = _Open(meter, prompts, next(self._clock))
            self._sealing = meter.tab.sealed
        try:
            yield
        finally:
            with self._lock:
                del self._open[meter]
                self._rebook(call)

    def _rebook(self, ended: _Open) -> None:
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
            self._has_users_code = has_users_code(self._functions)
        return self._has_users_code

    def may_use(self, model: Endpoint) -> bool:
        if type(model).__hash__ is None:
            return refers_to(self._functions, model)
        if model not in self._uses:
            self._uses[model] = refers_to(self._functions, model)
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
            meter = meter or CallMeter(self._accounts, Tab(NO_STEP, self._sealing), THREADS, None)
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
        outage = passing and not isinstance(error, RefusedElsewhere)
        with self._lock:
            for meter in self._open:
                meter.turned_away |= self._accounts.fault is not None
            if passing or isinstance(error, OverBudget | Shut):
                for number, meter in enumerate(self._suspects(request)):
                    meter.suspect(error, counts=outage and not number)

    def _suspects(self, request: Request) -> list[CallMeter]:
        """The open calls whose task the request quotes or, if it quotes none, all of them."""
        text, calls = prompt_of(request), self._open.values()
        quoted = [call.meter for call in calls if any(each in text for each in call.prompts)]
        return quoted or [*self._open]
