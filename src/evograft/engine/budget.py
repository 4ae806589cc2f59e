"""Enforces the caps on calls, tokens, cost and time, and forecasts how many steps they allow.

A request's worst case is held until it is answered, so a generous limit on its reply would take
most of a small budget. An `Allowance` lowers the limit to what the replies of its role have needed.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from operator import truediv

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import ProviderError, Rejected
from evograft.core.metering import Endpoint
from evograft.core.steps import (
    RunLimits,
    RunProgress,
    StepOutcome,
)
from evograft.engine.setup_check import AnswerTally
from evograft.models.reply_limit import reached_limit
from evograft.storage.calls import Spend

FIRST_SHARE = 0.5  # of the budget that is left, for a role's first reply, whose size is unknown
LARGE_SHARE = 0.25  # for any later reply, unless earlier ones have needed more
HEADROOM = 2  # times the longest reply so far
EARLY_HEADROOM = 6  # more, divided by the number of replies, since a few say little of the next
MARGIN = 1.25  # on forecasts of tokens, cost and time, as the result is longer than most trials
OUTLIER = 4  # times the mean, past which a long reply does not make others wait for as much room
GROWTH, LEAST_GROWTH = 4, 1.5  # of the limit, when a reply that was cut off is asked for again
COST_HEADROOM = 5  # times an agent's largest bill, as it stops well short of what it is given


SEALED_SHARE = 0.2  # the largest share of a cap that is reserved for the final evaluation
FORECAST_STEPS = 50  # in the moving average of a step's use, so that it follows a growing prompt
FIRST_BILL_WAIT = 60.0  # seconds until a second request is sent while the first has no answer
STOP_TOKENS = 16  # that a server may bill past a reply's limit, to end the reply
CAPS = ("max_calls", "max_tokens", "max_cost", "max_seconds")
CALLS, TOKENS, COST, SECONDS = range(len(CAPS))


@dataclass(frozen=True)
class ReplySizes:
    """What one role's complete replies have needed: output tokens or, for an agent, dollars.

    `cut` is the largest limit that was too small. `ran_away` says that a reply was given up.
    """

    count: int = 0
    total: float = 0
    longest: float = 0
    cut: float = 0
    ran_away: bool = False

    def plus(self, size: float) -> ReplySizes:
        longest = max(self.longest, size)
        return replace(self, count=self.count + 1, total=self.total + size, longest=longest)


class Allowance:
    """A request whose limit is fixed. `bound` is the most that it can use.

    `role` names the requests whose replies are alike, and is empty if their sizes do not matter.
    """

    role = ""

    def __init__(self, request: Request, bound: ReplyUsage) -> None:
        self.request, self.bound = request, bound
        self.was_cut = False  # by the budget's limit, so that a larger one may complete it

    @property
    def hold(self) -> Spend:
        return Spend(0, self.bound.tokens or 0, self.bound.cost or 0)

    def fit(self, room: Spend, sizes: ReplySizes, slots: int) -> None:
        """Set `request` and `bound`, given the budget that is left and the run's concurrency."""

    def observe(self, reply: Reply, sizes: ReplySizes) -> ReplySizes:
        """Return the role's sizes with this reply added."""
        return sizes

    def least_hold(self, bill: ReplyUsage) -> Spend:
        """Return what must be free for another request with a bill like this."""
        return self.hold


class ReplyTooLong(ProviderError):
    """A reply was still going at its share of the budget. Asking again would not help."""

    is_final = True


class TokenAllowance(Allowance):
    """A request whose `max_tokens` may be lowered as far as its `min_tokens`."""

    def __init__(self, endpoint: Endpoint, request: Request, bound: ReplyUsage, role: str) -> None:
        super().__init__(request, bound)
        self.role, self._name = role, endpoint.name
        self._least, self._most = request.min_tokens, request.max_tokens or request.min_tokens
        # A worst case grows in a straight line with the limit.
        low = Allowance(request, endpoint.worst_case(replace(request, max_tokens=self._least)))
        self._low = low.bound
        self._per_token = Spend().plus(self.hold.plus(low.hold, -1), 1 / (self._most - self._least))
        self._fixed = low.hold.plus(self._per_token, -self._least)
        self._cut_at = 0

    def fit(self, room: Spend, sizes: ReplySizes, slots: int) -> None:
        limit = min(self._most, max(self._least, self._choose_limit(room, sizes, slots)))
        self.request = replace(self.request, max_tokens=(limit := math.floor(limit)))
        cost = None if self._low.cost is None else self._fixed.plus(self._per_token, limit).cost
        self.bound = ReplyUsage(self._low.input_tokens, limit, cost)

    def _choose_limit(self, room: Spend, sizes: ReplySizes, slots: int) -> float:
        """A limit above what `room` pays for makes the budget refuse the request."""
        whole, longest = self._afford(room, 1), sizes.longest
        if not sizes.count:
            wanted = max(self._afford(room, FIRST_SHARE), min(whole, GROWTH * sizes.cut))
            return max(wanted, LEAST_GROWTH * sizes.cut)
        # The chance of a longer reply than all before falls with their number. Small holds also
        # lose little to a crash or a dropped connection, after which they stay charged.
        spare = self._afford(room, 1 / (2 * slots + sizes.count))
        large = self._afford(room, LARGE_SHARE)
        if self._cut_at:
            most = max(HEADROOM * longest, spare if sizes.ran_away else large)
            least = min(LEAST_GROWTH * self._cut_at, self._most)
            if most < least:
                raise ReplyTooLong(
                    f"A reply of {self._name} was still going at {self._cut_at:,} tokens, which is "
                    "its share of the budget. Raise the budget, or lower the reasoning effort."
                )
            return max(least, min(whole, most, max(spare, GROWTH * self._cut_at)))
        mean = sizes.total / sizes.count
        headroom = HEADROOM + EARLY_HEADROOM / sizes.count
        usual = max(headroom * mean, min(MARGIN * longest, OUTLIER * mean))
        return max(spare, min(large, headroom * longest), min(whole, usual), MARGIN * mean)

    def _afford(self, room: Spend, share: float) -> float:
        """Return the tokens of reply that this share of the room pays for, less one to round."""
        amounts = zip(room, self._fixed, self._per_token, strict=True)
        tokens = ((share * left - fixed) / each - 1 for left, fixed, each in amounts if each > 0)
        return min(tokens, default=math.inf)

    def observe(self, reply: Reply, sizes: ReplySizes) -> ReplySizes:
        limit = self.request.max_tokens or self._most
        self.was_cut = limit < self._most and reached_limit(reply, limit)
        if not reached_limit(reply, limit):
            return sizes.plus(reply.usage.output_tokens or 0)
        self._cut_at = limit
        return replace(sizes, cut=max(sizes.cut, limit))

    def least_hold(self, bill: ReplyUsage) -> Spend:
        tokens = 0 if self._cut_at == self.request.max_tokens else bill.output_tokens or 0
        return self._fixed.plus(self._per_token, max(self._least, MARGIN * tokens))


class CostAllowance(Allowance):
    """A request to an agent, which has no worst case but stops at the request's `max_cost`."""

    def __init__(self, request: Request, bound: ReplyUsage, role: str) -> None:
        super().__init__(request, bound)
        self.role = role

    def fit(self, room: Spend, sizes: ReplySizes, slots: int) -> None:
        wanted = COST_HEADROOM * sizes.longest or LARGE_SHARE * room.cost
        cost = max(HEADROOM * sizes.longest, min(wanted, room.cost * (1 - 1e-9)), 1e-6)
        self.request = replace(self.request, max_cost=cost)
        self.bound = replace(self.bound, cost=cost)

    def observe(self, reply: Reply, sizes: ReplySizes) -> ReplySizes:
        return sizes.plus(reply.usage.cost or 0)

    def least_hold(self, bill: ReplyUsage) -> Spend:
        return Spend(cost=HEADROOM * (bill.cost or 0))


def make_allowance(
    endpoint: Endpoint, request: Request, purpose: str, *, caps_usage: bool
) -> Allowance:
    bound, role = endpoint.worst_case(request), f"{endpoint.name} for {purpose}"
    if bound.cost == math.inf:
        if caps_usage:
            return CostAllowance(request, bound, role)
        return Allowance(request, replace(bound, cost=None))
    if caps_usage and 0 < request.min_tokens < (request.max_tokens or 0):
        return TokenAllowance(endpoint, request, bound, role)
    return Allowance(request, bound)


class OverBudget(Rejected):
    """A call was refused because it would exceed `cap`. `needed` is its worst case."""

    def __init__(self, cap: str, needed: float = 0, model: str = "") -> None:
        super().__init__("budget", f"{cap} is used up")
        self.cap, self.needed, self.model = cap, needed, model

    def advice(self, limits: RunLimits) -> str:
        """Return the message for a run whose budget paid for no proposal."""
        small = f"{self.cap}={getattr(limits, self.cap):g} is too small to buy a result"
        if not self.needed:
            return f"{small}. Raise it."
        return (
            f"{small}: one request{f' to {self.model}' * bool(self.model)} may use up to "
            f"{format_amount(self.cap, self.needed)}, which is held before it is sent. Raise it, "
            "or lower that model's reasoning effort or its own max_tokens."
        )


BUDGET_ERRORS = {str(OverBudget(cap)) for cap in CAPS}
"""The errors of the rollouts that the budget refused."""


def format_amount(cap: str, amount: float) -> str:
    return f"${amount:,.4f}" if cap == CAPS[COST] else f"{math.ceil(amount):,} tokens"


@dataclass
class UsageForecast:
    """What finished steps have used, from which later ones are forecast. It is saved.

    The lists follow the order of `CAPS`. `total` covers all steps, and `each` is the moving average
    over the `steps` that measured something.
    """

    steps: int = 0
    total: list[float] = field(default_factory=lambda: [0.0] * 3)
    each: list[float] = field(default_factory=lambda: [1.0, 0.0, 0.0, 0.0])
    largest_hold: list[float] = field(default_factory=lambda: [0.0] * 4)
    seconds: float = 0.0
    rollouts: int = 0
    answered: list[float] = field(default_factory=lambda: [0.0] * 3)  # used by those rollouts
    overbilled: dict[str, Spend] = field(default_factory=dict)  # by model, past its worst case
    sizes: dict[str, ReplySizes] = field(default_factory=dict)  # by `Allowance.role`
    answers: AnswerTally = field(default_factory=AnswerTally)


class Budget:
    """Holds each call's worst case before it is made, and settles its real use afterwards.

    `reserved` steps are kept for the final evaluation. `charged` is what the run has spent so far,
    of which a resume replays `replayable`. `slack` calls are held back, so that losing that many in
    a crash changes no forecast.
    """

    def __init__(
        self,
        limits: RunLimits,
        reserved: int,
        forecast: UsageForecast,
        charged: Spend,
        replayable: Spend,
        slack: int,
        sealed_share: float = SEALED_SHARE,
    ) -> None:
        self.limits, self.forecast = limits, forecast
        self._reserved, self._sealed_share = reserved, sealed_share
        caps = (getattr(limits, name) for name in CAPS)
        self._caps = [math.inf if cap is None else cap for cap in caps]
        self.charged = charged
        self.released = Spend()  # from lost attempts' holds, for the final evaluation alone
        self.caps_usage = limits.max_tokens is not None or limits.max_cost is not None
        self._billed: set[str] = set()  # the models that have answered since the run was opened
        self._first_deadlines: dict[str, float] = {}  # for the first answer of each other model
        self._holds: list[tuple[str, Spend]] = []  # of the requests in flight, with their models
        self._settled = threading.Condition()
        self._turn = threading.Lock()  # so that small requests do not keep passing a large one
        self._began = time.monotonic() - forecast.seconds
        wasted = charged.plus(Spend(*forecast.total), -1).plus(replayable, -1)
        self._wasted = wasted._replace(calls=max(wasted.calls, slack))
        self.refusal: OverBudget | None = None  # the first one
        self._reserve_is_spent = False  # the final evaluation has been refused too

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @contextmanager
    def await_first_bill(self, model: str, allowance: Allowance) -> Iterator[None]:
        """Under a cap on tokens or cost, send a model's requests singly until one is answered.

        A server may bill past the limit that it is sent, and only a bill shows that. Likewise, only
        a complete reply shows how much a role needs.
        """
        capped = any(allowance.hold[i] and self._caps[i] < math.inf for i in (TOKENS, COST))
        model = allowance.role or model
        with self._settled:
            while capped and model not in self._billed:
                if (now := time.monotonic()) > self._first_deadlines.get(model, -math.inf):
                    self._first_deadlines[model] = now + FIRST_BILL_WAIT
                    break
                self._settled.wait(1)
        try:
            yield
        finally:
            with self._settled:
                if self._first_deadlines.pop(model, None) is not None:
                    self._settled.notify_all()

    def record_bill(self, model: str, allowance: Allowance, reply: Reply) -> None:
        """Record a bill. One above its bound enlarges the model's later holds to match."""
        bound, bill, role = allowance.bound, reply.usage, allowance.role
        measures = (
            (bill.output_tokens, bound.output_tokens, STOP_TOKENS),
            (bill.tokens, bound.tokens, 0),
            (bill.cost, bound.cost, 1e-9),
        )
        with self._settled:
            if any(a is not None and b is not None and a > b + slack for a, b, slack in measures):
                old = self.forecast.overbilled.get(model, Spend())
                new = Spend(0, max(old.tokens, bill.tokens or 0), max(old.cost, bill.cost or 0))
                # A new dictionary, since another thread may be saving the old one.
                self.forecast.overbilled = {**self.forecast.overbilled, model: new}
            self._billed.add(model)
            if role:
                self._set_sizes(role, sizes := allowance.observe(reply, self._get_sizes(role)))
                self._record_hold(self.with_excess(allowance.least_hold(bill), model))
                self._billed.update([role] if sizes.count else [])

    def _get_sizes(self, role: str) -> ReplySizes:
        return self.forecast.sizes.get(role, ReplySizes())

    def _set_sizes(self, role: str, sizes: ReplySizes) -> None:
        self.forecast.sizes = {**self.forecast.sizes, role: sizes}

    def _record_hold(self, hold: Spend) -> None:
        for i in (TOKENS, COST):
            self.forecast.largest_hold[i] = max(self.forecast.largest_hold[i], hold[i])

    def record_use(self, used: Spend) -> None:
        self.forecast.total = list(Spend(*self.forecast.total).plus(used))

    def with_excess(self, worst: Spend, model: str) -> Spend:
        """Add to a worst case the largest bill with which this model has exceeded one."""
        bill = self.forecast.overbilled.get(model)
        return worst.plus(bill, MARGIN) if bill else worst

    def charge(
        self, calls: Spend, sealed: bool, model: str = "", allowance: Allowance | None = None
    ) -> Spend:
        """Hold `calls` and a request's worst case, and return their sum, or raise `OverBudget`.

        A request that would fit once those in flight are settled waits for them.
        """
        with self._turn if allowance else nullcontext(), self._settled:
            while True:
                worst = calls.plus(self._fit(allowance, sealed, model)) if allowance else calls
                needed = self.with_excess(worst, model)
                if not (allowance and allowance.role):
                    self._record_hold(needed)
                if (over := self._find_exceeded_cap(needed, sealed, bool(allowance))) is None:
                    break
                if over in (CALLS, SECONDS) or not (allowance and self._holds):
                    refusal = self.refuse(CAPS[over], sealed)
                    if allowance and over in (TOKENS, COST):
                        refusal.needed, refusal.model = needed[over], model
                    raise refusal
                self._settled.wait(1)
            self.charged = self.charged.plus(worst)
            if worst.tokens or worst.cost:
                self._holds.append((model, worst))
            return worst

    def _fit(self, allowance: Allowance, sealed: bool, model: str) -> Spend:
        """Fit a request to what is left once those in flight are settled, and return its hold."""
        if role := allowance.role:
            ceilings = Spend(*(self._ceiling(i, sealed) for i in (CALLS, TOKENS, COST)))
            room = ceilings.plus(self.with_excess(self._spent(sealed, False), model), -1)
            try:
                allowance.fit(room, self._get_sizes(role), self.limits.max_concurrency)
            except ReplyTooLong:
                self._set_sizes(role, replace(self._get_sizes(role), ran_away=True))
                raise
        return allowance.hold

    def settle(self, worst: Spend, used: Spend, model: str = "") -> None:
        with self._settled:
            self.charged = self.charged.plus(worst, -1).plus(used)
            if worst.tokens or worst.cost:
                self._holds.remove((model, worst))
                self._settled.notify_all()

    @contextmanager
    def hold_expected(self, expected: Spend, sealed: bool) -> Iterator[None]:
        """Set aside what a function is expected to report while it runs, or raise `OverBudget`.

        Unlike `charge`, this never waits, since it is called on the event loop.
        """
        with self._settled:
            if any(expected) and (over := self._find_exceeded_cap(expected, sealed)) is not None:
                raise self.refuse(CAPS[over], sealed)
            self.charged = self.charged.plus(expected)
        try:
            yield
        finally:
            with self._settled:
                self.charged = self.charged.plus(expected, -1)

    def refuse(self, cap: str, sealed: bool) -> OverBudget:
        refusal = OverBudget(cap)
        self.refusal = self.refusal or refusal
        self._reserve_is_spent |= sealed
        return refusal

    def seconds_left(self, sealed: bool) -> float:
        return self._ceiling(SECONDS, sealed) - self.seconds

    def record_step(self, used: Spend, outcome: StepOutcome, seconds: float) -> None:
        """Update the forecast. Steps that measure set the average, since most steps are such."""
        slots = self.limits.evaluators if outcome.evaluation else self.limits.max_concurrency
        forecast = self.forecast
        self.record_use(used)
        if outcome.evaluation or (outcome.rollouts and used.calls):
            forecast.steps += 1
            now = (*used, seconds / slots)
            forecast.each = [
                old + (new - old) / min(FORECAST_STEPS, forecast.steps)
                for old, new in zip(forecast.each, now, strict=True)
            ]

    def price(self, answered: Spend, outcome: StepOutcome) -> float:
        """Return a step's cost as a multiple of a mean rollout's: in money, tokens or calls.

        Lost attempts and caching are left out, so that neither changes a decision.
        """
        forecast = self.forecast
        if outcome.rollouts:
            forecast.rollouts += len(outcome.rollouts)
            forecast.answered = list(Spend(*forecast.answered).plus(answered))
        units = (i for i in (COST, TOKENS, CALLS) if forecast.answered[i] and answered[i])
        return next(
            (round(answered[i] * forecast.rollouts / forecast.answered[i], 2) for i in units), 0.0
        )

    def progress(self, in_flight: int) -> RunProgress:
        left = 0.0 if self.refusal else min(self._steps_left()) - in_flight
        calls = self._caps[CALLS]
        each = self.forecast.each[CALLS]
        reserve = self._sealed_share * calls / each if each else math.inf
        used = (*self.forecast.total, self.seconds)
        spent = round(min(1.0, max(map(truediv, used, self._caps))), 3)
        return RunProgress(
            self.limits,
            in_flight,
            _whole_steps(left),
            0 if self._reserve_is_spent else _whole_steps(reserve),
            spent,
        )

    def tightest_cap(self) -> str:
        left = self._steps_left()
        return self.refusal.cap if self.refusal else CAPS[left.index(min(left))]

    def _steps_left(self) -> list[float]:
        forecast = self.forecast
        used = (*Spend(*forecast.total).plus(self._wasted), self.seconds)
        room = [self._ceiling(i, False) - used[i] - forecast.largest_hold[i] for i in range(4)]
        return [room[i] / self._per_step(i) if forecast.each[i] else math.inf for i in range(4)]

    def _per_step(self, i: int) -> float:
        return self.forecast.each[i] * (1 if i == CALLS else MARGIN)

    def _ceiling(self, i: int, sealed: bool) -> float:
        """Return a cap, less the final evaluation's reserve unless the step is `sealed`."""
        cap = self._caps[i]
        if sealed or cap == math.inf:
            return cap
        rollouts = self._reserved + (2 * self.limits.max_concurrency if i == SECONDS else 0)
        wanted = rollouts * self._per_step(i)
        if i in (TOKENS, COST) and rollouts and self._billed and not self.forecast.steps:
            wanted = cap  # with no forecast yet, the first steps could spend it all
        return cap - min(self._sealed_share * cap, wanted)

    def _spent(self, sealed: bool, with_holds: bool) -> Spend:
        total = self.charged.plus(self.released, -sealed)
        if not with_holds:
            for _, hold in self._holds if self.caps_usage else ():
                total = total.plus(hold._replace(calls=0), -1)
        elif self.forecast.overbilled:
            for model, _ in self._holds:
                total = self.with_excess(total, model)
        return total

    def _find_exceeded_cap(self, worst: Spend, sealed: bool, with_holds: bool = True) -> int | None:
        after = (*self._spent(sealed, with_holds).plus(worst), self.seconds)
        order = CALLS, SECONDS, TOKENS, COST  # first the caps that waiting cannot help
        binding = order if any(worst) else (SECONDS,)  # a free call needs only time
        return next((i for i in binding if after[i] > self._ceiling(i, sealed)), None)


def _whole_steps(steps: float) -> int | None:
    return None if steps == math.inf else max(0, math.floor(steps + 1e-9))
