"""The eight policy slots of `EditSearch`, and the small policies that fill them.

A policy is settings, not state: what it must remember goes in `board.memory`, and its random
numbers come from `board.random`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import truediv
from statistics import fmean
from typing import Any, Literal, Protocol, get_type_hints, runtime_checkable

from evograft.core.errors import UNBOUNDED, InputError, check_number, unknown_name
from evograft.core.protocols import OperatorContext
from evograft.core.steps import REFLECT, Wait
from evograft.core.task import Rollout
from evograft.search.edits.acceptance import SURE, Pooled
from evograft.search.edits.board import Board, Edit, Ruling, Trial

FOCUS = 5  # a task half as likely to be unsolved is probed a 32nd as often: most probes must fail
NOVELTY = 0.4  # a task that was never run counts as at least this likely to be unsolved
SUSPECT, SUSPICION = 0.22, 1.5  # a chance of harm, which must also be this many times its prior
REFLECTION_PRIOR, OTHER_PRIOR = (1.5, 1.0), (10.0, 8.0)  # imaginary successes and failures
EDITS_PER_RETEST = 3  # as evidence: whether an edit pays is only an estimate
LIKELY = 0.85
LEADING_ODDS = 0.62  # of success, with which a reflector gets every batch
BATCH_ROLLOUTS = 200  # against which a reply's price counts: at this price, success counts half

CLEAR = 2.0  # a lead of this many standard errors ends the duel early
GATE = 0.5  # the lead needed at the end: a useless dev passes about a third of the time
COMBINED_GATE = 1.0  # ... or the lead needed together with that on new tasks
POWER = 2  # pairs times the squared gain, for a dev that is as good as it seems to pass
PLAIN = 3.0  # a lead on tasks that were run for the first time, which needs no duel
FEWEST = 6  # pairs, under a budget
FEWEST_UNBOUNDED = 20  # with none: enough to meet the tasks of an edit that fixes one in seven
SHARE = 0.11  # of the search's steps, at most


@runtime_checkable
class TaskSampler(Protocol):
    def sample(self, board: Board, candidates: Sequence[int]) -> int:
        """The task to try next. If it fails, a proposal is written for it."""


@runtime_checkable
class SelectionPolicy(Protocol):
    def select(self, board: Board) -> Iterable[int]:
        """The edits that are on in the version that the next proposal is written against."""


@runtime_checkable
class ProposalPolicy(Protocol):
    def choose(self, board: Board, operators: Sequence[str]) -> str:
        """The operator that writes the next proposal."""


@runtime_checkable
class StalenessPolicy(Protocol):
    def judge(self, lag: int) -> Literal["use", "verify", "drop"]:
        """The fate of a diff while whose writing `dev` moved `lag` times, at least once.

        To verify it is to run its task again, and drop it if that now passes without it.
        """


@runtime_checkable
class ConflictPolicy(Protocol):
    def resolve(self, board: Board, edit: Edit, rival: Edit) -> Literal["race", "fuse", "drop"]:
        """The fate of a new edit that changes the same lines as a live one."""


@runtime_checkable
class FusionPolicy(Protocol):
    async def fuse(self, base: str, ours: str, theirs: str, context: OperatorContext) -> str | None:
        """One text that carries two overlapping changes to `base`. It is then measured."""


@runtime_checkable
class AcceptancePolicy(Protocol):
    def trial(self, board: Board) -> Trial | Wait | None:
        """The next rollout. None leaves the slot to a new proposal, and `Wait` leaves it idle."""

    def observe(self, board: Board, trial: Trial, rollout: Rollout) -> Sequence[Ruling]:
        """Take in the result of one of its trials."""

    def review(self, board: Board, final: bool) -> Sequence[Ruling]:
        """Called after every step, and with `final` once before promotion."""


@runtime_checkable
class PromotionPolicy(Protocol):
    def pairs(self, board: Board) -> int:
        """On how many tasks, at most, to run both `dev` and `stable`."""

    def confirms(self, board: Board, gains: Sequence[float], final: bool) -> bool | None:
        """Whether `dev` becomes `stable`, given its gain on each task so far; None for more."""


class Unsolved:
    """Favours tasks that no live edit is likely to fix, and tires of those tried in vain."""

    def sample(self, board: Board, candidates: Sequence[int]) -> int:
        def weight(task: int) -> float:
            case = board.effects.panel[task]
            unsolved = max(case.unsolved, 0 if case.seen else NOVELTY)
            return (unsolved / (1 + board.attempts.get(task, 0.0))) ** FOCUS + 1e-12

        weights = {task: weight(task) for task in candidates}
        board.make_way(weights)
        return board.random.choices(candidates, [*weights.values()])[0]


class Optimistic:
    """`dev`, with the pending edits that show no sign of harm.

    A task that a pending edit already fixes then earns no second proposal. A deletion stays off,
    and so does a replacement that takes turns, since an edit written on top of it may fall with it.
    """

    def select(self, board: Board) -> Iterable[int]:
        effects = board.effects.edits
        return [
            edit.id
            for edit in board.edits.values()
            if (edit.accepted and not edit.adds_only)
            or (
                effects[edit.id].harm < max(SUSPECT, SUSPICION * effects[edit.id].prior_harm)
                and not (edit.crashed or edit.removes_only or edit.takes_turns)
            )
        ]


class Head:
    """`dev` as it stands."""

    def select(self, board: Board) -> Iterable[int]:
        return sorted(board.head)


class Bandit:
    """The reflector while it does well for its price, and otherwise Thompson sampling.

    An operator succeeds when an edit of its own pays. A reflector also does when a failure that it
    was shown scores higher after its reply, which is known sooner. One with an edit that is
    likely to pay gets at least every other batch, however hard the remaining failures are.
    """

    def choose(self, board: Board, operators: Sequence[str]) -> str:
        def tally(operator: str) -> tuple[float, float]:
            record = board.records[operator]
            own = [board.effects.edits[e.id] for e in board.pending if e.author == operator]
            paying = record.accepted + sum(effect.pays for effect in own)
            good, bad = REFLECTION_PRIOR if operator == REFLECT else OTHER_PRIOR
            good += record.raised + paying / EDITS_PER_RETEST
            bad += record.retested - record.raised
            bad += max(0.0, record.proposed - paying) / EDITS_PER_RETEST
            return good / (1 + record.price / BATCH_ROLLOUTS), bad

        chosen = max(operators, key=lambda operator: board.random.betavariate(*tally(operator)))
        if REFLECT in operators:
            own = [e for e in board.edits.values() if e.author == REFLECT]
            has_paid = any(e.accepted or board.effects.edits[e.id].pays > LIKELY for e in own)
            is_due = has_paid and board.memory.get("bandit") != REFLECT
            chosen = REFLECT if is_due or truediv(*tally(REFLECT)) > LEADING_ODDS else chosen
        board.memory["bandit"] = chosen
        return chosen


@dataclass(frozen=True)
class MaxLag:
    """Use a diff up to `lag` commits old; verify or drop an older one.

    The default uses every diff that still merges, because it is measured on today's `dev` anyway.
    """

    lag: int | None = None
    then: Literal["verify", "drop"] = "drop"

    def __post_init__(self) -> None:
        if self.lag is not None:
            check_number("lag", self.lag, 0, UNBOUNDED, whole=True)
        if self.then not in (fates := ("verify", "drop")):
            raise unknown_name("fate for a stale diff called", self.then, fates)

    def judge(self, lag: int) -> Literal["use", "verify", "drop"]:
        return "use" if self.lag is None or lag <= self.lag else self.then


@dataclass(frozen=True)
class OnOverlap:
    """Treat every overlap alike. In a race, the first edit to prove itself wins."""

    then: Literal["race", "fuse", "drop"] = "race"

    def __post_init__(self) -> None:
        if self.then not in (fates := ("race", "fuse", "drop")):
            raise unknown_name("fate for an overlap called", self.then, fates)

    def resolve(self, board: Board, edit: Edit, rival: Edit) -> Literal["race", "fuse", "drop"]:
        return self.then


class Duel:
    def pairs(self, board: Board) -> int:
        """The larger the gain seems, the fewer pairs it takes to confirm."""
        if _lead_on_new_tasks(board) > PLAIN:
            return 0
        gain = board.effects.mean - fmean(board.effects.opening or [0])
        steps = board.total
        fewest = min(FEWEST, 1 + steps // 10) if board.budgeted else FEWEST_UNBOUNDED
        return int(max(fewest, min(SHARE * steps / 2, POWER / max(gain, 0.01) ** 2)))

    def confirms(self, board: Board, gains: Sequence[float], final: bool) -> bool | None:
        earlier = _lead_on_new_tasks(board)
        if final and not any(gains):  # no pair told them apart, so the trials have the last word
            effects = board.effects.edits
            return earlier > CLEAR or any(effects[edit].pays > SURE for edit in board.head)
        # The small constant keeps graded rewards that hardly differ from looking decisive.
        lead = sum(gains) / math.sqrt(0.01 + sum(gain * gain for gain in gains))
        if lead > CLEAR:
            return True
        # The leads are combined by Stouffer's method. The earlier one is of versions that had
        # fewer edits, so it cannot overrule a duel that dev won.
        combined = (lead + earlier) / math.sqrt(2)
        return (lead > GATE or combined > COMBINED_GATE) if final else None


@dataclass(frozen=True)
class EditSearchPolicies:
    task_sampler: TaskSampler = field(default_factory=Unsolved)
    selection: SelectionPolicy = field(default_factory=Optimistic)
    proposal: ProposalPolicy = field(default_factory=Bandit)
    staleness: StalenessPolicy = field(default_factory=MaxLag)
    conflict: ConflictPolicy = field(default_factory=OnOverlap)
    fusion: FusionPolicy | None = None
    acceptance: AcceptancePolicy = field(default_factory=Pooled)
    promotion: PromotionPolicy = field(default_factory=Duel)

    @classmethod
    def of(cls, chosen: Mapping[str, Any]) -> EditSearchPolicies:
        slots = {**get_type_hints(cls), "fusion": FusionPolicy}
        for slot, policy in chosen.items():
            if slot not in slots:
                raise unknown_name("policy slot", slot, slots)
            if isinstance(policy, type) or not isinstance(policy, slots[slot]):
                methods = ", ".join(name for name in vars(slots[slot]) if name[0] != "_")
                raise InputError(
                    f"The {slot} policy must be an object with {methods}, but it is {policy!r}."
                )
        return cls(**chosen)


def _lead_on_new_tasks(board: Board) -> float:
    """Of the trials over the start, in standard errors, on tasks that ran for the first time.

    No edit was written or chosen for those, so they are a fair test, and one that is paid for.
    """
    sides = board.effects.opening, board.effects.fresh
    if board.promoted or min(map(len, sides)) < FEWEST:
        return 0.0
    before, after = map(fmean, sides)
    squares = sum((x - before) ** 2 for x in sides[0]) + sum((x - after) ** 2 for x in sides[1])
    variance = 0.001 + squares / (sum(map(len, sides)) - 2)
    return (after - before) / math.sqrt(variance * sum(1 / len(side) for side in sides))
