"""The tasks that the result, or one edit, fixed and broke, with an output from each side."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from evograft.core.artifact import Artifact
from evograft.core.task import Rollout, Task
from evograft.engine.stored import Stored
from evograft.ledger.journal import Journal
from evograft.report import trace
from evograft.report.trace import Attempt

SHOWN_SEALED, SHOWN_FOR_AN_EDIT = 20, 2  # of each kind
NOTABLE = 0.25  # a smaller gap between an edit's two sides is mostly noise


class Side(NamedTuple):
    """The mean reward of so many rollouts, and one of them."""

    mean: float
    runs: int
    example: Rollout


class Pair(NamedTuple):
    row: int | None
    task: Task | None
    before: Side
    after: Side
    own: bool  # the edit was written for this task

    @property
    def flipped(self) -> bool:
        """One side has full marks, and the other fails more than it passes."""
        low, high = sorted([self.before.mean, self.after.mean])
        return high == 1 and low < 0.5


class Group(NamedTuple):
    total: int
    shown: list[Pair]


class Comparison(NamedTuple):
    fixed: Group
    broke: Group
    failing: Group  # level, and short of full marks
    tasks: int

    @property
    def level(self) -> int:
        return self.tasks - self.fixed.total - self.broke.total


@dataclass
class _Match:
    """Rollouts of one task. Each entry of `strata` differs only in what is being compared."""

    strata: list[tuple[list[Attempt], list[Attempt]]] = field(default_factory=list)

    def mean(self, side: int) -> float:
        return fmean(fmean(each.reward for each in pair[side]) for pair in self.strata)

    def runs(self, side: int) -> list[Attempt]:
        return [each for pair in self.strata for each in pair[side]]

    def gap(self) -> float:
        return self.mean(1) - self.mean(0)

    def weight(self) -> float:
        return abs(self.gap()) * min(len(self.runs(0)), len(self.runs(1)))


class Comparer:
    def __init__(self, journal: Journal, attempts: list[Attempt]) -> None:
        self._journal, self._attempts = journal, attempts
        self._rows = journal.fact("split") or {}
        self.origins = trace.origins(journal)

    def sealed(self, start: Artifact, result: Artifact) -> Comparison:
        return self._compare(self._matches(start, result, True), 0, SHOWN_SEALED, [])

    def versions(self, run: Stored, shown: list[int]) -> dict[int, Comparison]:
        """For a method that measures whole versions: each commit against the one before it."""
        found, before = {}, run.start
        for move in (entry.decision for entry in run.history if entry.decision.kind == "committed"):
            after = move.artifact or before
            if move.edit in shown:
                matches = self._matches(before, after, False)
                found[move.edit] = self._compare(matches, NOTABLE, SHOWN_FOR_AN_EDIT, [])
            before = after
        return found

    def _matches(self, old: Artifact, new: Artifact, sealed: bool) -> list[_Match]:
        before, after = (
            {a.task: a for a in self._attempts if a.sealed == sealed and a.artifact == side.id}
            for side in (old, new)
        )
        return [_Match([([before[n]], [after[n]])]) for n in sorted(before.keys() & after.keys())]

    def edits(self, accepted: list[int], most: int) -> dict[int, Comparison]:
        """For the first few: rollouts in which no other accepted edit differed."""
        alike: dict[tuple[int, frozenset[int]], list[Attempt]] = defaultdict(list)
        for each in self._attempts:
            if each.on is not None:
                alike[each.task, each.on.intersection(accepted)].append(each)
        found = {}
        for edit in accepted[:most]:
            matches: dict[int, _Match] = defaultdict(_Match)
            for (task, on), with_it in alike.items():
                if edit in on and (without := alike.get((task, on - {edit}))):
                    matches[task].strata.append((without, with_it))
            own = self.origins[edit].tasks if edit in self.origins else []
            found[edit] = self._compare([*matches.values()], NOTABLE, SHOWN_FOR_AN_EDIT, own)
        return found

    def _compare(
        self, matches: list[_Match], margin: float, shown: int, own: list[int]
    ) -> Comparison:
        def group(members: list[_Match]) -> Group:
            return Group(len(members), [self._pair(match, own) for match in members[:shown]])

        ranked = sorted(matches, key=lambda each: (each.runs(0)[0].task in own, -each.weight()))
        return Comparison(
            group([match for match in ranked if match.gap() > margin]),
            group([match for match in ranked if match.gap() < -margin]),
            group([match for match in ranked if abs(match.gap()) <= margin and match.mean(1) < 1]),
            len(matches),
        )

    def _pair(self, match: _Match, own: list[int]) -> Pair:
        attempt = match.runs(0)[0]
        rows = self._rows.get("sealed" if attempt.sealed else "unsealed")
        row = rows[attempt.task] if rows else None  # an older run did not record its split
        task = Task(**json.loads(self._journal.task(row))) if row else None
        return Pair(row, task, self._side(match, 0), self._side(match, 1), attempt.task in own)

    def _side(self, match: _Match, side: int) -> Side:
        mean, runs = match.mean(side), match.runs(side)
        _, outcome = self._journal.step(min(runs, key=lambda run: abs(run.reward - mean)).step)
        assert outcome is not None
        return Side(mean, len(runs), outcome.rollouts[0])
