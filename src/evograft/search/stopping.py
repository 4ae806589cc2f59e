"""The stopping rules of every search. The engine enforces budgets, which are not here.

A rule reads its limit from `RunLimits`, and returns the run's `stop_reason` or None. It sees only
unsealed tasks. Add a rule for all searches to `common_stop_reason`, or a rule for one kind to:

- `edit_search_stop_reason`, for the default search on tasks;
- `PatienceStopper.reason`, for that search and the published methods on tasks;
- `PopulationStopper.reason`, for programs.

A published method also ends by its paper's own rule, or when its own score reaches the target.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from evograft.core.artifact import Artifact
from evograft.core.evaluation import DEFAULT_OBJECTIVES, Evaluation
from evograft.core.steps import MEASURE, Decision, RunLimits, Step
from evograft.core.task import Rollout
from evograft.search.edits.board import Board
from evograft.search.edits.effects import SUBSAMPLE_SIZE
from evograft.search.edits.proposals import FailureCollector

MAX_UNUSABLE = 24  # proposals in a row: if half are usable, 1 run in 16 million has this many
TARGET_TASKS = 50  # enough to estimate a score to within about 0.1
TARGET_MARGIN = 0.25  # trials leave some edits off, so their mean is this far below that of `dev`
TARGET_SHARE = 0.2  # of all steps, so that a target just out of reach does not use up the budget


def common_stop_reason(
    limits: RunLimits, unimproved: int, unusable: int, round_size: int = 1
) -> str | None:
    """Apply the rules that every search has.

    `unimproved` counts the proposals since the last improvement, and `unusable` the latest ones
    that could not be measured. `limits.patience` is in rounds of `round_size` proposals.
    """
    if limits.patience is not None and unimproved >= limits.patience * round_size:
        return "patience"
    return "stalled" if unusable >= max(MAX_UNUSABLE, 2 * round_size) else None


@dataclass
class PatienceStopper:
    """Stops a search on tasks after too many proposals without a commit."""

    unusable: int = 0  # proposals in a row that were rejected without a trial
    fruitless: int = 0  # proposals that were judged since the last commit

    def note(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions:
            if decision.kind == "proposed":
                self.unusable = 0
            elif decision.kind == "committed":
                self.fruitless = self.unusable = 0
            elif decision.kind == "kept":
                self.fruitless += 1
            elif decision.kind == "rejected":
                self.fruitless += 1
                self.unusable += not decision.patch

    def reason(self, limits: RunLimits, pending: bool) -> str | None:
        unusable = 0 if pending else self.unusable  # committing a pending edit may end a stall
        return common_stop_reason(limits, self.fruitless, unusable, limits.n_workers)


def edit_search_stop_reason(
    limits: RunLimits, board: Board, collector: FailureCollector, patience: PatienceStopper
) -> str | None:
    """Return why the default search should propose no more edits."""
    if limits.rounds is not None and board.proposed >= limits.rounds * limits.n_workers:
        return "rounds"
    if not board.drafts and (len(board.passed) >= SUBSAMPLE_SIZE or not collector.candidates()):
        return "exhausted" if collector.skipped_tasks() else "solved"
    return patience.reason(limits, bool(board.pending))


def is_still_solved(board: Board, result: Artifact) -> bool:
    """Whether "solved" holds for the result. The passing rollouts had pending edits on, too."""
    left_out = any(board.effects.edits[e.id].works > 0.5 and e.adds_only for e in board.pending)
    all_passed = len(board.passed) >= min(board.tasks, SUBSAMPLE_SIZE)
    return all_passed and result == board.dev and not left_out


@dataclass
class TargetRewardStopper:
    """Stops the default search once `dev` reaches `target_reward` on a sample of the tasks.

    It tests one version at a time, and ends a test as soon as the target is out of reach.
    """

    on: frozenset[int] | None = None  # the edits of the version under test
    serial: int = 0
    started: int = 0
    finished: int = 0
    shortfall: float = 0.0  # the sum of 1 - reward
    spent: int = 0  # rollouts, in all tests
    reached: bool = False

    def next_step(self, board: Board, target: float) -> Step | None:
        size = min(board.tasks, TARGET_TASKS)
        if self.on is None or self.finished == size or self._is_out_of_reach(size, target):
            is_near = board.effects.count >= 8 and board.effects.mean >= target - TARGET_MARGIN
            if self.on == board.head or not is_near or self.spent > TARGET_SHARE * board.steps:
                return None
            self.on, self.serial = board.head, self.serial + 1
            self.started, self.finished, self.shortfall = 0, 0, 0.0
        if self.started == size:
            return None
        self.started += 1
        self.spent += 1
        on, artifact = board.combine(sorted(self.on))
        note = {"role": "target", "on": sorted(on), "serial": self.serial}
        return Step(MEASURE, artifact, (self.spent % board.tasks,), note=note)

    def observe(self, board: Board, step: Step, rollout: Rollout, target: float | None) -> None:
        if step.note["serial"] != self.serial or target is None:
            return
        size = min(board.tasks, TARGET_TASKS)
        self.finished += 1
        self.shortfall += 1 - (target if rollout.status == "lost" else rollout.reward)
        self.reached = self.finished == size and not self._is_out_of_reach(size, target)

    def _is_out_of_reach(self, size: int, target: float) -> bool:
        return self.shortfall > size * (1 - target) + 1e-9


@dataclass(frozen=True)
class PatienceConfig:
    """Defines an improvement of a program as a rise of at least `margin` in `metric`.

    `metric` defaults to the objective. With `until`, the search also stops when the metric has
    exactly that value.
    """

    metric: str | None = None
    margin: float = 0.0
    until: float | None = None


@dataclass
class PopulationStopper:
    """Stops a search on programs at its target score, its iteration limit or its patience."""

    iterations: int = 0
    unusable: int = 0  # replies in a row
    height: tuple[float, ...] | None = None  # the best so far, as a sort key
    since: int = 0  # the iteration of the last improvement
    arrived: bool = False  # the metric has had the value `PatienceConfig.until`

    def observe(self, evaluation: Evaluation, patience: PatienceConfig) -> None:
        if evaluation.failure:
            return
        value = evaluation.metrics.get(patience.metric or "", evaluation.fitness)
        self.arrived |= value == patience.until
        key = (*evaluation.tier, value)
        if self.height is None or (
            key > self.height and (*key[:-1], value - patience.margin) >= self.height
        ):
            self.height, self.since = key, self.iterations

    def reason(self, limits: RunLimits, best: Evaluation, in_flight: int) -> str | None:
        target, is_valid = limits.target_score, not (best.failure or best.error)
        # An early cascade stage may score on another scale. OpenEvolve's is assumed not to.
        is_valid = is_valid and (not best.partial or best.objective == DEFAULT_OBJECTIVES[0])
        if self.arrived or (target is not None and is_valid and best.fitness >= best.sign * target):
            return "target_score"
        begun = self.iterations + in_flight
        if limits.iterations is not None and begun >= limits.iterations:
            return "iterations"
        unusable = max(self.unusable, self.iterations if best.failure else 0)
        return common_stop_reason(limits, begun - self.since, unusable)
