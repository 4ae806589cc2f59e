"""What a reader of a result's figures should know."""

from __future__ import annotations

from collections.abc import Iterator

from evograft.core.text import counted, one_line
from evograft.engine.budget import CAPS, COST, TOKENS
from evograft.engine.meter import Accounts
from evograft.ledger.calls import Usage
from evograft.ledger.journal import Journal

NOTABLE_HOLD = 0.1  # of a cap


def notes_on(accounts: Accounts, journal: Journal, usage: Usage, reason: str) -> Iterator[str]:
    if model := journal.fact("added_model"):
        yield (
            f"The model {model} was first used after a resume. If it replaced another, "
            "these figures mix the two and should not be trusted."
        )
    if changed := journal.fact("changed"):
        yield (
            f"These changed between resumes: {one_line(', '.join(changed), 300)}. "
            "Scores from before and after may not compare."
        )
    if usage.failed:
        yield f"The last call that failed: {one_line(accounts.calls.last_failure(), 300)}"
    yield from _on_spend(accounts, usage, reason)


def _on_spend(accounts: Accounts, usage: Usage, reason: str) -> Iterator[str]:
    if usage.lost:
        yield f"{counted(usage.lost, 'attempt')} got no answer. None was scored."
    charged = accounts.calls.charged()
    if usage.tokens is not None and (tokens := round(charged.tokens) - usage.tokens) > 0:
        held = 0 if usage.cost is None else charged.cost - usage.cost
        cost = f" and ${held:,.4f}" if held > 0 else ""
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
