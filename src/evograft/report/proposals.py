"""Each proposal's story, put together from the decisions about it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from evograft.core.steps import Decision
from evograft.engine.stored import Stored
from evograft.ledger.journal import Entry
from evograft.search.population.members import START

SHOWN_REJECTIONS = 160  # shared equally among the reasons
_REASONS = {
    "no_gain": "Measured, and did not help enough.",
    "failed_own_task": "Did not fix the task that it was written for.",
    "reverted": "Accepted, and taken out again on later evidence.",
    "outraced": "Another edit of the same lines proved itself first.",
    "conflict": "Changes the same lines as another edit.",
    "fused": "Gave way to a fusion with an edit of the same lines.",
    "orphaned": "Built on an edit that was dropped.",
    "stale": "Written against a version that had since changed.",
    "duplicate": "Had been tried already.",
    "no_change": "Changes nothing.",
    "unchanged": "Changes nothing.",
    "no_proposal": "Nothing was proposed.",
    "no_edit": "The reflector saw nothing to change.",
    "no_example": "There was no worked example to add.",
    "copied_answer": "Copies the answer to a task.",
    "private_data": "Quotes personal data or a secret from a task.",
    "placeholder_lost": "Removes a placeholder.",
    "new_column": "Names a column that the start does not use.",
    "protected_text": "Changes protected text.",
    "frozen_text": "Changes frozen text.",
    "bad_path": "Names a file that may not be edited.",
    "too_long": "Passes the cap on size.",
    "no_room": "Breaks a limit when joined to the accepted edits.",
    "unreadable": "The reply could not be read as an edit.",
    "text_not_found": "The text to replace was not there.",
    "ambiguous": "The text to replace was there more than once.",
    "cut_off": "The reply was cut off.",
    "refused": "The model declined.",
    "failed": "Raised an error.",
    "crashed": "Crashed when it was run.",
    "timeout": "Ran out of time.",
    "no_score": "The evaluator gave it no score.",
    "flaky": "Failed when it was evaluated again.",
    "lost": "The call got no answer.",
    "budget": "Did not fit the budget.",
}


@dataclass
class Proposal:
    """Its latest fate, with the evidence for that. `calls` were made before it was first judged."""

    number: int
    kind: str = ""
    fate: str = ""
    summary: str = ""
    author: str = ""
    patch: str = ""
    evidence: str = ""
    effect: float | None = None
    score: float | None = None
    parent: int | None = None
    calls: int = 0
    confirmed: bool = False  # it is part of the result

    def update(self, decision: Decision, calls: int) -> None:
        if self.kind in ("", "proposed"):
            self.calls = calls
        self.kind, self.fate, self.evidence = decision.kind, decision.reason, decision.evidence
        self.effect, self.score, self.parent = decision.effect, decision.score, decision.parent
        self.summary, self.author = self.summary or decision.summary, decision.author
        self.patch = decision.patch or self.patch


class Rejections(NamedTuple):
    reason: str
    meaning: str
    total: int
    shown: list[Proposal]


class Proposals:
    def __init__(self, run: Stored) -> None:
        self._run, self._found = run, dict[int, Proposal]()
        for entry in run.history:
            if (decision := entry.decision).kind not in ("promoted", "declined", "noted"):
                number = decision.edit or START
                self._found.setdefault(number, Proposal(number)).update(decision, entry.calls)

    def get(self, number: int | None) -> Proposal | None:
        return self._found.get(number or START)

    def all(self) -> list[Proposal]:
        return sorted(self._found.values(), key=lambda each: each.number)

    def total(self) -> int:
        return len(self._found.keys() - {START})

    def undecided(self) -> int:
        return sum(each.kind == "proposed" for each in self._found.values())

    def accepted(self) -> list[Proposal]:
        """The edits in the result, then those that are only in `dev`, each by their effect."""
        for number in _head(self._promoted()):
            self._found[number].confirmed = True
        found = [each for each in self.all() if each.confirmed or each.kind == "committed"]
        return sorted(found, key=lambda each: (not each.confirmed, -(each.effect or 0)))

    def versions(self) -> list[tuple[int, Entry]]:
        """Each move of `dev` and each ruling on it, with how many times it had then moved."""
        found, version = [], 0
        for entry in self._run.history:
            if (kind := entry.decision.kind) not in ("proposed", "rejected", "kept", "noted"):
                version += kind in ("committed", "reverted")
                found.append((version, entry))
        return found

    def lineage(self) -> list[Proposal]:
        """The programs that led from the start to the result or, until then, to the best."""
        run, line = self._run, []
        history = self._promoted() if run.result else [entry.decision for entry in run.history]
        number = next((d.edit for d in reversed(history) if d.kind == "committed"), None)
        while number:
            line.append(self._found[number])
            number = line[-1].parent
        return line[::-1]

    def rejected(self) -> list[Rejections]:
        groups: dict[str, list[Proposal]] = {}
        for each in self.all():
            if each.number != START and each.kind in ("rejected", "reverted"):
                groups.setdefault(each.fate, []).append(each)
        share = SHOWN_REJECTIONS // max(1, len(groups))
        return [
            Rejections(reason, _REASONS.get(reason, ""), len(group), group[:share])
            for reason, group in sorted(groups.items(), key=lambda item: -len(item[1]))
        ]

    def _promoted(self) -> tuple[Decision, ...]:
        """The history as far as the promotion that made the result."""
        history = self._run.result.history if self._run.result else ()
        return history[: max((n for n, d in enumerate(history) if d.kind == "promoted"), default=0)]


def _head(history: Iterable[Decision]) -> list[int]:
    moves = {d.edit: d.kind for d in history if d.edit and d.kind in ("committed", "reverted")}
    return [number for number, kind in moves.items() if kind == "committed"]
