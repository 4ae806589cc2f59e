"""The eight policies of `EditSearch`: their protocols, and the built-in ones other than `Pooled`.

A policy holds settings and no state. It keeps state in `board.memory`, and draws from
`board.random`.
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
from evograft.search.edits.acceptance import CONFIDENCE, Pooled, paired_z_score
from evograft.search.edits.board import Board, Edit, Ruling, Trial

UNSOLVED_EXPONENT = 5  # half the P(unsolved) gives a 32nd of the weight: most samples should fail
UNSEEN_UNSOLVED = 0.4  # the least P(unsolved) of a task that has never run
MAX_HARM, MAX_HARM_RATIO = 0.22, 1.5  # an edit looks harmful above this P(harm) and ratio to prior

REFLECTION_PRIOR, OTHER_PRIOR = (1.5, 1.0), (10.0, 8.0)  # pseudo-counts of successes and failures
EDITS_PER_RETEST = 3  # edits that weigh as much as one retest, since their gain is an estimate
LIKELY_GAIN = 0.85  # a P(net gain)
REFLECTION_ODDS = 0.62  # above these odds of success, the reflector gets every minibatch
MINIBATCH_ROLLOUTS = 200  # if a reply costs this many rollouts, its successes count half

EARLY_STOP_Z = 2.0  # the z-score that ends the promotion test early
FINAL_Z = 0.5  # the z-score needed at its end: a useless `dev` passes about a third of the time
COMBINED_Z = 1.0  # or the one needed in combination with the z-score on new tasks
SKIP_TEST_Z = 3.0  # the z-score on new tasks that makes the test unnecessary
POWER = 2  # the pairs times the squared gain at which a `dev` as good as its estimate passes
MIN_PAIRS = 6  # under a budget
MIN_PAIRS_UNBUDGETED = 20  # enough to meet the tasks of an edit that fixes one in seven
MAX_TEST_SHARE = 0.11  # of the search's steps


@runtime_checkable
class TaskSampler(Protocol):
    def sample(self, board: Board, candidates: Sequence[int]) -> int:
        """Return the task to run next. If it fails, a proposal is written for it."""


@runtime_checkable
class SelectionPolicy(Protocol):
    def select(self, board: Board) -> Iterable[int]:
        """Return the edits that are on in the version that the next proposal is written against."""


@runtime_checkable
class ProposalPolicy(Protocol):
    def choose(self, board: Board, operators: Sequence[str]) -> str:
        """Return the operator that writes the next proposal."""


@runtime_checkable
class StalenessPolicy(Protocol):
    def judge(self, lag: int) -> Literal["use", "verify", "drop"]:
        """Decide on a diff if `dev` changed `lag` times, at least once, while it was written.

        "verify" runs its task again, and drops the diff if the task now passes without it.
        """


@runtime_checkable
class ConflictPolicy(Protocol):
    def resolve(self, board: Board, edit: Edit, rival: Edit) -> Literal["race", "fuse", "drop"]:
        """Decide on a new edit that changes the same lines as the live edit `rival`."""


@runtime_checkable
class FusionPolicy(Protocol):
    async def fuse(self, base: str, ours: str, theirs: str, context: OperatorContext) -> str | None:
        """Merge two overlapping changes to `base` into one text, which is then measured."""


@runtime_checkable
class AcceptancePolicy(Protocol):
    def trial(self, board: Board) -> Trial | Wait | None:
        """Return the next trial, None to leave the step to a new proposal, or `Wait` to idle."""

    def observe(self, board: Board, trial: Trial, rollout: Rollout) -> Sequence[Ruling]:
        """Receive the result of one of its trials."""

    def review(self, board: Board, final: bool) -> Sequence[Ruling]:
        """Accept or drop edits. It is called after every step, and with `final` at the end."""


@runtime_checkable
class PromotionPolicy(Protocol):
    def pairs(self, board: Board) -> int:
        """Return the largest number of tasks on which to run both `dev` and `stable`."""

    def confirms(self, board: Board, gains: Sequence[float], final: bool) -> bool | None:
        """Decide from its gain on each task whether `dev` becomes `stable`, or None to go on."""


class Unsolved:
    """The default task sampler. It prefers tasks that no live edit is likely to fix.

    A task's weight falls with each edit that was written for it and did not help.
    """

    def sample(self, board: Board, candidates: Sequence[int]) -> int:
        def weight(task: int) -> float:
            posterior = board.effects.panel[task]
            unsolved = max(posterior.unsolved, 0 if posterior.seen else UNSEEN_UNSOLVED)
            return (unsolved / (1 + board.attempts.get(task, 0.0))) ** UNSOLVED_EXPONENT + 1e-12

        weights = board.downweight_busy({task: weight(task) for task in candidates})
        return board.random.choices(candidates, [*weights.values()])[0]


class Optimistic:
    """The default selection policy. It adds to `dev` the pending edits that do not look harmful.

    A task that a pending edit already fixes then gets no second proposal. Deletions and exclusive
    edits stay off, because an edit written on top of one may be dropped with it.
    """

    def select(self, board: Board) -> Iterable[int]:
        effects = board.effects.edits
        return [
            edit.id
            for edit in board.edits.values()
            if (edit.accepted and not edit.adds_only)
            or (
                effects[edit.id].harm < max(MAX_HARM, MAX_HARM_RATIO * effects[edit.id].prior_harm)
                and not (edit.crashed or edit.removes_only or edit.is_exclusive)
            )
        ]


class Head:
    """A selection policy that has proposals written against the accepted edits only."""

    def select(self, board: Board) -> Iterable[int]:
        return sorted(board.head)


class Bandit:
    """The default proposal policy: Thompson sampling, unless the reflector does well for its cost.

    An operator succeeds when one of its edits has a net gain. A reflector also succeeds when a
    failure that it saw scores higher after its reply, which is known sooner. If one of its edits
    is likely to gain, it gets at least every other minibatch, however hard the failures are.
    """

    def choose(self, board: Board, operators: Sequence[str]) -> str:
        effects = board.effects.edits

        def beta_parameters(operator: str) -> tuple[float, float]:
            stats = board.records[operator]
            pending = [effects[edit.id] for edit in board.pending if edit.author == operator]
            gaining = stats.accepted + sum(effect.pays for effect in pending)
            successes, failures = REFLECTION_PRIOR if operator == REFLECT else OTHER_PRIOR
            successes += stats.raised + gaining / EDITS_PER_RETEST
            failures += stats.retested - stats.raised
            failures += max(0.0, stats.proposed - gaining) / EDITS_PER_RETEST
            return successes / (1 + stats.price / MINIBATCH_ROLLOUTS), failures

        chosen = max(operators, key=lambda name: board.random.betavariate(*beta_parameters(name)))
        if REFLECT in operators:
            own = [edit for edit in board.edits.values() if edit.author == REFLECT]
            has_gained = any(edit.accepted or effects[edit.id].pays > LIKELY_GAIN for edit in own)
            is_due = has_gained and board.memory.get("bandit") != REFLECT
            if is_due or truediv(*beta_parameters(REFLECT)) > REFLECTION_ODDS:
                chosen = REFLECT
        board.memory["bandit"] = chosen
        return chosen


@dataclass(frozen=True)
class MaxLag:
    """A staleness policy that uses a diff up to `lag` commits old, and does `then` to an older one.

    The default uses every diff that still merges, because it is measured on the present `dev`.

        evolve(..., policies={"staleness": MaxLag(0, "verify")})
    """

    lag: int | None = None
    then: Literal["verify", "drop"] = "drop"

    def __post_init__(self) -> None:
        if self.lag is not None:
            check_number("lag", self.lag, 0, UNBOUNDED, whole=True)
        if self.then not in (actions := ("verify", "drop")):
            raise unknown_name("action for a stale diff called", self.then, actions)

    def judge(self, lag: int) -> Literal["use", "verify", "drop"]:
        return "use" if self.lag is None or lag <= self.lag else self.then


@dataclass(frozen=True)
class OnOverlap:
    """A conflict policy that does `then` to every new edit that overlaps a live one.

    "race" tries both and keeps the first to be accepted, "fuse" has them merged, and "drop" drops
    the new one.
    """

    then: Literal["race", "fuse", "drop"] = "race"

    def __post_init__(self) -> None:
        if self.then not in (actions := ("race", "fuse", "drop")):
            raise unknown_name("action for an overlap called", self.then, actions)

    def resolve(self, board: Board, edit: Edit, rival: Edit) -> Literal["race", "fuse", "drop"]:
        return self.then


class Duel:
    """The default promotion policy: a sequential paired test of `dev` against `stable`."""

    def pairs(self, board: Board) -> int:
        """Size the test: the larger the estimated gain, the fewer pairs it needs."""
        if _z_on_new_tasks(board) > SKIP_TEST_Z:
            return 0
        gain = board.effects.mean - fmean(board.effects.opening or [0])
        steps = board.total_steps
        fewest = min(MIN_PAIRS, 1 + steps // 10) if board.budgeted else MIN_PAIRS_UNBUDGETED
        return int(max(fewest, min(MAX_TEST_SHARE * steps / 2, POWER / max(gain, 0.01) ** 2)))

    def confirms(self, board: Board, gains: Sequence[float], final: bool) -> bool | None:
        earlier = _z_on_new_tasks(board)
        if final and not any(gains):  # no pair differed, so the trials decide
            effects = board.effects.edits
            return earlier > EARLY_STOP_Z or any(effects[n].pays > CONFIDENCE for n in board.head)
        if (z := paired_z_score(gains)) > EARLY_STOP_Z:
            return True
        # Stouffer's method combines the two. The earlier z-score is of versions with fewer edits,
        # so it cannot overrule a paired test that `dev` passed.
        combined = (z + earlier) / math.sqrt(2)
        return (z > FINAL_Z or combined > COMBINED_Z) if final else None


def _z_on_new_tasks(board: Board) -> float:
    """Return the two-sample z-score of edited versions over the start, on tasks' first rollouts.

    No edit was written or selected for those tasks, so the test is unbiased, and it costs nothing.
    """
    sides = board.effects.opening, board.effects.fresh
    if board.promoted or min(map(len, sides)) < MIN_PAIRS:
        return 0.0
    before, after = map(fmean, sides)
    squares = sum((x - before) ** 2 for x in sides[0]) + sum((x - after) ** 2 for x in sides[1])
    variance = 0.001 + squares / (sum(map(len, sides)) - 2)
    return (after - before) / math.sqrt(variance * sum(1 / len(side) for side in sides))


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
        """Check the user's `policies=`, and fill the other slots with the defaults."""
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
