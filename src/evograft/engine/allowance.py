"""Decides how much of a cap on tokens or cost one request may use.

A request's worst case is held until it is answered, so a generous limit on its reply would take
most of a small budget. The limit is therefore lowered to what the replies of its role have needed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import ProviderError
from evograft.core.metering import Endpoint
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
        self.was_cut = False  # by the budget's limit, so that a larger one may mend it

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
