"""Says when a run's spend passed a cap, or is not what the journal alone would show."""

from __future__ import annotations

from collections.abc import Iterator

from evograft.engine.budget import Budget
from evograft.ledger.calls import Usage
from evograft.ledger.journal import Journal


def notes_on_overspend(
    budget: Budget, journal: Journal, usage: Usage, unmeasured: bool
) -> Iterator[str]:
    """`unmeasured` says that there were sealed tasks, and that none of them got a score."""
    limits, overbilled = budget.limits, budget.pace.overbilled if budget.caps_usage else {}
    if unmeasured and not overbilled:
        yield f"To get a score, raise {budget.tightest()} and resume the run."
    if limits.max_cost is not None and (over := (usage.cost or 0) - limits.max_cost) > 1e-9:
        yield f"The run cost ${usage.cost:,.4f}, which is ${over:,.4f} over max_cost."
    if limits.max_tokens is not None and (over := (usage.tokens or 0) - limits.max_tokens) > 0:
        yield f"The run used {usage.tokens:,} tokens, which is {over:,} over max_tokens."
    for model, bill in overbilled.items():
        yield (
            f"The server of {model} billed past the limit that it was sent, with up to "
            f"{bill.tokens:,.0f} tokens for one request. If those are reasoning tokens, lower the "
            "model's reasoning effort, or use a server that counts them in max_tokens."
        )
    yield from journal.fact("losses") or ()
    if journal.fact("shared_requests"):
        yield (
            "Another run was going in this process, and requests from threads that either may have "
            "started were charged to both. To tell them apart, give each run its own model object."
        )
