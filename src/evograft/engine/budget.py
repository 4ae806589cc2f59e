"""Hard caps on calls, tokens, cost and time, and a forecast of how many steps they still buy."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import truediv

from evograft.core.chat import ReplyUsage
from evograft.core.errors import Rejected
from evograft.core.steps import RunLimits, RunProgress, StepOutcome
from evograft.storage.calls import Spend

SEALED_SHARE = 0.2  # the most of any cap that is kept for the final measurement
MARGIN = 1.25  # on forecasts of tokens, cost and time: the result is longer than the usual trial
SPAN = 50  # steps over which the use of one step is averaged, so that it follows a growing prompt
FIRST_BILL_PATIENCE = 60.0  # seconds until one more request is let past a first that is stuck
STOP_TOKENS = 16  # that a server may count after the limit on a reply, as it ends the reply
CAPS = ("max_calls", "max_tokens", "max_cost", "max_seconds")
CALLS, TOKENS, COST, SECONDS = range(len(CAPS))


class OverBudget(Rejected):
    def __init__(self, cap: str, needed: float = 0) -> None:
        super().__init__("budget", f"{cap} is used up")
        self.cap, self.needed = cap, needed

    def advice(self, limits: RunLimits) -> str:
        """For a run whose very first request did not fit."""
        small = f"{self.cap}={getattr(limits, self.cap):g} is too small to buy a result"
        if not self.needed:
            return f"{small}. Raise it."
        return (
            f"{small}: one request may use up to {self.needed:.6g}, which is held before it is "
            "sent. Raise it, or lower the model's own max_tokens (--reply-tokens)."
        )


@dataclass
class UsageForecast:
    """What finished steps have used, in the order of `CAPS`. It is saved with every outcome."""

    steps: int = 0
    total: list[float] = field(default_factory=lambda: [0.0] * 3)
    each: list[float] = field(default_factory=lambda: [1.0, 0.0, 0.0, 0.0])
    largest_hold: list[float] = field(default_factory=lambda: [0.0] * 4)
    seconds: float = 0.0
    rollouts: int = 0
    answered: list[float] = field(default_factory=lambda: [0.0] * 3)  # in all, by those rollouts
    overbilled: dict[str, Spend] = field(default_factory=dict)  # largest bills past a model's limit


class Budget:
    def __init__(
        self,
        limits: RunLimits,
        sealed: int,
        pace: UsageForecast,
        charged: Spend,
        replayable: Spend,
        slack: int,
    ) -> None:
        """`sealed` steps are reserved for the final measurement.

        `slack` calls are held back, so that losing that many in a crash changes no forecast.
        """
        self.limits, self.pace = limits, pace
        self._sealed = sealed
        caps = (getattr(limits, name) for name in CAPS)
        self._caps = [math.inf if cap is None else cap for cap in caps]
        self.charged = charged
        self.released = Spend()  # of the holds of lost attempts, for the final measurement alone
        self.caps_usage = limits.max_tokens is not None or limits.max_cost is not None
        self._billed: set[str] = set()  # the models that have answered since the run was opened
        self._first: dict[str, float] = {}  # until when each of the others is waited for
        self._holds: list[tuple[str, Spend]] = []  # of the requests in flight, with their models
        self._settled = threading.Condition()
        self._began = time.monotonic() - pace.seconds
        wasted = charged.plus(Spend(*pace.total), -1).plus(replayable, -1)
        self._wasted = wasted._replace(calls=max(wasted.calls, slack))
        self.refusal: OverBudget | None = None  # the search's first
        self._spent_out = False  # the final measurement has been refused too

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @contextmanager
    def first_bill(self, model: str, worst: Spend) -> Iterator[None]:
        """Around a request. Under a cap on tokens or cost, they go singly until one is answered.

        A server may bill past the limit that it is sent, and only a bill shows that.
        """
        capped = any(worst[i] and self._caps[i] < math.inf for i in (TOKENS, COST))
        with self._settled:
            while capped and model not in self._billed:
                if (now := time.monotonic()) > self._first.get(model, -math.inf):
                    self._first[model] = now + FIRST_BILL_PATIENCE
                    break
                self._settled.wait(1)
        try:
            yield
        finally:
            with self._settled:
                if self._first.pop(model, None) is not None:
                    self._settled.notify_all()

    def record_bill(self, model: str, bound: ReplyUsage, bill: ReplyUsage) -> None:
        """After a bill past its `bound`, the model's holds make room for another as large."""
        measures = (
            (bill.output_tokens, bound.output_tokens, STOP_TOKENS),
            (bill.tokens, bound.tokens, 0),
            (bill.cost, bound.cost, 1e-9),
        )
        with self._settled:
            if any(a is not None and b is not None and a > b + slack for a, b, slack in measures):
                old = self.pace.overbilled.get(model, Spend())
                new = Spend(0, max(old.tokens, bill.tokens or 0), max(old.cost, bill.cost or 0))
                # A new dictionary, since another thread may be saving the old one.
                self.pace.overbilled = {**self.pace.overbilled, model: new}
            self._billed.add(model)

    def with_excess(self, worst: Spend, model: str) -> Spend:
        """A request's worst case, with room for what this model's server has billed past one."""
        bill = self.pace.overbilled.get(model)
        return worst.plus(bill, MARGIN) if bill else worst

    def charge(self, worst: Spend, sealed: bool, model: str = "") -> None:
        """Hold a call's worst case, or raise `OverBudget`.

        A request that would fit once those in flight have shown their real use waits for them.
        """
        with self._settled:
            while True:
                needed = self.with_excess(worst, model)
                for i in (TOKENS, COST):
                    self.pace.largest_hold[i] = max(self.pace.largest_hold[i], needed[i])
                if (over := self._exceeded(needed, sealed)) is None:
                    break
                if over in (CALLS, SECONDS) or not self._holds:
                    raise self.refuse(CAPS[over], sealed, (*needed, 0)[over])
                self._settled.wait(1)
            self.charged = self.charged.plus(worst)
            if worst.tokens or worst.cost:
                self._holds.append((model, worst))

    def settle(self, worst: Spend, used: Spend, model: str = "") -> None:
        with self._settled:
            self.charged = self.charged.plus(worst, -1).plus(used)
            if worst.tokens or worst.cost:
                self._holds.remove((model, worst))
                self._settled.notify_all()

    def refuse(self, cap: str, sealed: bool, needed: float = 0) -> OverBudget:
        refusal = OverBudget(cap, needed)
        self.refusal = self.refusal or refusal
        self._spent_out |= sealed
        return refusal

    def seconds_left(self, sealed: bool) -> float:
        return self._ceiling(SECONDS, sealed) - self.seconds

    def record(self, used: Spend, outcome: StepOutcome, seconds: float) -> None:
        """Forecasts go by the steps that measure: most of a search, and all that follows it."""
        slots = self.limits.evaluators if outcome.evaluation else self.limits.max_concurrency
        pace = self.pace
        pace.total = list(Spend(*pace.total).plus(used))
        if outcome.evaluation or (outcome.rollouts and used.calls):
            pace.steps += 1
            now = (*used, seconds / slots)
            pace.each = [
                old + (new - old) / min(SPAN, pace.steps)
                for old, new in zip(pace.each, now, strict=True)
            ]

    def price(self, answered: Spend, outcome: StepOutcome) -> float:
        """What a step cost against a usual rollout: in money if known, or else in tokens.

        Lost attempts are left out, so that an outage changes no decision.
        """
        pace = self.pace
        if outcome.rollouts:
            pace.rollouts += len(outcome.rollouts)
            pace.answered = list(Spend(*pace.answered).plus(answered))
        units = (i for i in (COST, TOKENS, CALLS) if pace.answered[i] and answered[i])
        return next((round(answered[i] * pace.rollouts / pace.answered[i], 2) for i in units), 0.0)

    def progress(self, in_flight: int) -> RunProgress:
        left = 0.0 if self.refusal else min(self._steps_left()) - in_flight
        calls = self._caps[CALLS]
        reserve = SEALED_SHARE * calls / each if (each := self.pace.each[CALLS]) else math.inf
        used = (*self.pace.total, self.seconds)
        spent = round(min(1.0, max(map(truediv, used, self._caps))), 3)
        return RunProgress(
            self.limits, in_flight, _whole(left), 0 if self._spent_out else _whole(reserve), spent
        )

    def tightest(self) -> str:
        left = self._steps_left()
        return self.refusal.cap if self.refusal else CAPS[left.index(min(left))]

    def _steps_left(self) -> list[float]:
        pace = self.pace
        used = (*Spend(*pace.total).plus(self._wasted), self.seconds)
        room = [self._ceiling(i, False) - used[i] - pace.largest_hold[i] for i in range(4)]
        return [room[i] / self._forecast(i) if pace.each[i] else math.inf for i in range(4)]

    def _forecast(self, i: int) -> float:
        return self.pace.each[i] * (1 if i == CALLS else MARGIN)

    def _ceiling(self, i: int, sealed: bool) -> float:
        cap = self._caps[i]
        if sealed or cap == math.inf:
            return cap
        rollouts = self._sealed + (2 * self.limits.max_concurrency if i == SECONDS else 0)
        wanted = rollouts * self._forecast(i)
        if i in (TOKENS, COST) and rollouts and self._billed and not self.pace.steps:
            wanted = cap  # with no forecast yet, the first steps could spend it all
        return cap - min(SEALED_SHARE * cap, wanted)

    def _exceeded(self, worst: Spend, sealed: bool) -> int | None:
        total = self.charged.plus(worst).plus(self.released, -sealed)
        for model, _ in self._holds if self.pace.overbilled else ():
            total = self.with_excess(total, model)
        after = (*total, self.seconds)
        order = CALLS, SECONDS, TOKENS, COST  # first the caps that waiting cannot help
        binding = order if any(worst) else (SECONDS,)  # what is free needs only time
        return next((i for i in binding if after[i] > self._ceiling(i, sealed)), None)


def _whole(steps: float) -> int | None:
    return None if steps == math.inf else max(0, math.floor(steps + 1e-9))
