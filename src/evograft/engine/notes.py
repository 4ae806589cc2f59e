"""What a reader of a result's figures should know."""

from __future__ import annotations

from collections.abc import Iterator

from evograft.core.text import counted
from evograft.engine.budget import CAPS, COST, TOKENS
from evograft.engine.meter import Accounts
from evograft.engine.sealed import ThenSealed
from evograft.ledger.calls import Usage
from evograft.ledger.journal import Journal

NOTABLE_HOLD = 0.1  # of a cap


def notes_on(
    search: ThenSealed, accounts: Accounts, journal: Journal, usage: Usage, reason: str
) -> Iterator[str]:
    measured = search.measurement()
    if search.reused:
        yield (
            "The sealed tasks were used before, by an earlier finish of this run. If that score "
            "is why it was extended, this one is a little optimistic."
        )
    if model := journal.fact("added_model"):
        yield (
            f"The model {model} was first used after a resume. If it replaced another, "
            "these figures mix the two and should not be trusted."
        )
    if not measured.tasks:
        yield "No sealed task could be measured, so there is no score. Raise the budget."
    if measured.lost:
        lost = counted(measured.lost, "sealed call")
        yield f"{lost} got no answer or no budget. Such tasks are left out of both sides."
    if usage.failed:
        yield (
            f"{counted(usage.failed, 'call')} failed. A failed rollout scores 0, and "
            f"{counted(measured.failed, 'sealed task')} had one."
        )
    yield from _on_spend(accounts, usage, reason)


def _on_spend(accounts: Accounts, usage: Usage, reason: str) -> Iterator[str]:
    if usage.lost:
        yield f"{counted(usage.lost, 'attempt')} got no answer. None was scored."
    charged = accounts.calls.charged()
    if usage.tokens is not None and (tokens := round(charged.tokens) - usage.tokens) > 0:
        cost = "" if usage.cost is None else f" and ${charged.cost - usage.cost:,.4f}"
        yield f"If the unanswered attempts were billed, they add up to {tokens:,} tokens{cost}."
    if usage.unmetered and usage.tokens is not None:
        unmetered = counted(usage.unmetered, "call")
        yield f"Tokens and cost leave out {unmetered} that used no evograft model."
    if reason in (CAPS[TOKENS], CAPS[COST]):
        hold = accounts.budget.pace.largest_hold[CAPS.index(reason)]
        if hold > NOTABLE_HOLD * getattr(accounts.budget.limits, reason):
            yield (
                f"Part of {reason} could not be spent: one request may use up to {hold:.6g}, "
                "which has to be free before it is sent."
            )
