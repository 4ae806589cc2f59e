"""The default search: one head, advanced by edits that are each measured.

It goes through three stages. While *searching*, proposals and trials share the slots; once there
is a reason to stop proposing, the live edits get a last share of trials. While *confirming*,
`dev` is frozen and runs against `stable`. Then it is *done*, until its limits change.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal

from evograft.core.artifact import Artifact
from evograft.core.merge import EditComposer
from evograft.core.protocols import ArtifactCheck
from evograft.core.serialization import dumps, loads
from evograft.core.steps import (
    DECIDE,
    MEASURE,
    Decision,
    PastStep,
    RunLimits,
    RunProgress,
    SearchDone,
    Step,
    StepOutcome,
    Wait,
    latest_artifact,
)
from evograft.core.task import Rollout
from evograft.core.text import format_count
from evograft.search.edits.aggregator import EditAggregator, rebuild_board
from evograft.search.edits.board import Board, OperatorStats, Trial
from evograft.search.edits.effects import EditEffectModel
from evograft.search.edits.policies import EditSearchPolicies
from evograft.search.edits.proposals import ProposalScheduler, ProposalSchedulerState
from evograft.search.stopping import PatienceStopper, TargetRewardStopper

SETTLING_STEPS = 40  # after the last proposal, and as many again as the next constant gives
SETTLING_STEPS_PER_EDIT = 12
STEPS_PER_DRAFT = 20  # that must be left for each proposal under way, or it would go untested
FEWEST_WAVES = 25  # of steps in a budget: with fewer, most would start before any result is in
NARROWEST_WAVE = 8  # steps in flight, which even a tiny budget may have
FINAL = "solved", "exhausted"
LAST_FITS = 3
OVERLAP = 0.02  # of all steps: results that may still be out when the last rulings are made


@dataclass
class EditSearchState:
    aggregator: EditAggregator
    stable: Artifact
    seed: int
    limits: RunLimits | None = None
    stage: Literal["searching", "closing", "confirming", "promoting", "done"] = "searching"
    reason: str | None = None
    last_step: int | None = None
    drafts: ProposalSchedulerState = field(default_factory=ProposalSchedulerState)
    streaks: PatienceStopper = field(default_factory=PatienceStopper)
    target: TargetRewardStopper = field(default_factory=TargetRewardStopper)
    confirmation: PromotionTest | None = None


class EditSearch:
    def __init__(
        self,
        start: Artifact,
        tasks: int,
        operators: Sequence[str],
        policies: EditSearchPolicies | None = None,
        check: ArtifactCheck | None = None,
        seed: int = 0,
    ) -> None:
        """`operators` write the proposals."""
        self._operators, self._policies = operators, policies or EditSearchPolicies()
        self._check: ArtifactCheck = check or (lambda artifact: None)
        board = Board(tasks, EditComposer.of(start), EditEffectModel(tasks))
        self._adopt(EditSearchState(EditAggregator(board), start, seed))

    def _adopt(self, state: EditSearchState) -> None:
        self._state, self._board = state, state.aggregator.board
        self._board.check, self._board.random = self._check, Random()
        for name in self._operators:
            self._board.records.setdefault(name, OperatorStats())
        self._drafting = ProposalScheduler(
            state.drafts, state.aggregator, self._policies, self._operators
        )

    def state(self) -> str:
        return dumps(self._state)

    def restore(self, state: str) -> None:
        self._adopt(loads(EditSearchState, state))

    def recover(self, past: Sequence[PastStep]) -> None:
        state, start = self._state, self._state.stable
        rebuild_board(state.aggregator, past)
        decisions = [decision for each in past for decision in each.decisions]
        state.stable = latest_artifact(decisions, ("promoted",), start)
        self._board.promoted = state.stable != start

    def best(self) -> Artifact:
        return self._state.stable

    def _reseed(self) -> None:
        """One number then stands for the generator's whole state."""
        self._board.random.seed(self._state.seed)
        self._state.seed = self._board.random.getrandbits(53)

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        state, board = self._state, self._board
        self._reseed()
        if progress.limits != state.limits:
            self._reopen(progress.limits)
        step: Step | None = None
        if state.stage == "done":
            # The probes had pending edits on. What they showed holds only if those were kept.
            if state.reason == "solved" and not self._drafting.probing.stays_solved(state.stable):
                state.reason = "exhausted"
            return SearchDone(state.reason or "budget")
        if state.stage == "searching":
            step = self._search(progress)
        elif state.stage == "confirming" and state.confirmation:
            step = None if progress.left == 0 else state.confirmation.step()
            if step is None and state.confirmation.finished == state.confirmation.started:
                state.stage = "promoting"
                step = Step(DECIDE, state.stable, note={"role": "promote"})
        if step is None:
            return Wait()
        board.steps += 1
        if step.operator == MEASURE:
            board.count(step, 1)
        return step

    def _reopen(self, limits: RunLimits) -> None:
        state = self._state
        if state.stage == "done" and state.reason in FINAL and self._is_settled():
            state.limits = limits  # more budget could not change the result
            return
        state.drafts.tidied = False
        state.limits, state.stage, state.reason, state.last_step = limits, "searching", None, None
        state.streaks, state.confirmation = PatienceStopper(), None
        state.target = TargetRewardStopper(serial=state.target.serial + 1)
        self._board.timed = limits.max_seconds is not None
        self._board.counts_rounds = limits.rounds is not None

    def _is_settled(self) -> bool:
        return self._board.dev == self._state.stable and not self._board.pending

    def _search(self, progress: RunProgress) -> Step | None:
        self._take_stock(progress)
        state, board = self._state, self._board
        if self._too_wide(progress):
            return None
        # Accepted edits get their last trials too, unless nothing fails with them on.
        unsettled = board.pending if state.reason == "solved" else board.edits
        if state.reason is not None or board.spare <= 0:
            self._drafting.wind_up(proposing=state.reason is None and bool(board.left))
        settled = state.reason is not None and not unsettled and not board.drafts
        step = None if settled or board.left == 0 else self._work(progress.limits)
        if step is not None:
            return step
        over = settled or board.left == 0
        writing = board.drafts > len(state.drafts.queue) + len(state.drafts.probes.batches)
        if progress.in_flight > (OVERLAP * board.steps if over and not writing else 0):
            return None
        if not over and state.reason is None:
            state.reason = "stalled"
        state.stage = "closing"
        return Step(DECIDE, state.stable, note={"role": "close"})

    def _too_wide(self, progress: RunProgress) -> bool:
        """Going narrow saves calls and costs time, so it is not done when time is budgeted."""
        if progress.left is None or progress.limits.max_seconds is not None:
            return False
        steps = self._board.steps + progress.left
        return progress.in_flight >= max(NARROWEST_WAVE, steps / FEWEST_WAVES)

    def _take_stock(self, progress: RunProgress) -> None:
        state, board, limits = self._state, self._board, progress.limits
        wanted = None if limits.rounds is None else limits.rounds * limits.n_workers
        if state.reason is None:
            state.reason = self._why_stop(limits, wanted)
        if state.reason is not None and state.last_step is None:
            unsettled = len(board.edits) + board.drafts
            state.last_step = board.steps + SETTLING_STEPS + SETTLING_STEPS_PER_EDIT * unsettled
        if state.target.reached:
            state.reason, state.last_step = "target_reward", board.steps
        horizons = [] if state.last_step is None else [state.last_step - board.steps]
        board.budgeted = progress.left is not None
        if progress.left is not None:
            board.left = progress.left  # the promotion policy sizes its duel by this
            pairs = min(board.tasks, self._policies.promotion.pairs(board))
            horizons.append(progress.left - 2 * pairs)
        board.left = max(0, min(horizons)) if horizons else None
        affordable = limits.n_workers if board.left is None else 1 + board.left // STEPS_PER_DRAFT
        room = min(limits.n_workers, affordable)
        if wanted is not None:
            room = min(room, wanted - board.proposed)
        self._drafting.probing.make_room(room if state.reason is None else 0)

    def _why_stop(self, limits: RunLimits, wanted: int | None) -> str | None:
        if wanted is not None and self._board.proposed >= wanted:
            return "rounds"
        if reason := self._drafting.probing.nothing_left():
            return reason
        return self._state.streaks.reason(limits, bool(self._board.pending))

    def _work(self, limits: RunLimits) -> Step | None:
        state, board = self._state, self._board
        if state.drafts.queue:
            return state.drafts.queue.pop(0)
        if limits.target_reward and (step := state.target.step(board, limits.target_reward)):
            return step
        if trial := self._policies.acceptance.trial(board):
            return None if isinstance(trial, Wait) else board.step_for(trial)
        return self._drafting.probing.probe() if board.may_propose else None

    def tell(self, step: Step, outcome: StepOutcome) -> list[Decision]:
        state, role = self._state, step.note["role"]
        self._reseed()
        if role == "close":
            return self._close()
        if role == "promote":
            return self._promote(final=True)
        if role == "propose":
            decisions = self._drafting.proposed(step, outcome)
        else:
            decisions = self._measured(role, step, outcome.rollouts[0])
        if state.stage == "searching":
            if self._board.effects.count >= self._board.effects.due:
                self._board.effects.fit()
            rulings = self._policies.acceptance.review(self._board, final=False)
            decisions += state.aggregator.carry_out(rulings)
        state.streaks.note(decisions)
        return decisions

    def _measured(self, role: str, step: Step, rollout: Rollout) -> list[Decision]:
        state, board, note = self._state, self._board, step.note
        board.ended(step, rollout)
        if role == "confirm":
            if state.confirmation is None or state.confirmation.serial != note["serial"]:
                return []
            state.confirmation.observe(step, rollout)
            return self._promote(final=False)
        crashed = board.learn(step, rollout)
        if role == "verify":
            return self._drafting.verified(step, rollout)
        if role == "probe":
            self._drafting.probing.probed(step, rollout, crashed)
        elif role == "target" and state.limits:
            state.target.observe(board, step, rollout, state.limits.target_reward)
        elif role == "trial":
            on, chances = frozenset(note["on"]), dict(note["chances"])
            trial = Trial(rollout.task, on, chances, note["screens"])
            rulings = self._policies.acceptance.observe(board, trial, rollout)
            if state.stage != "searching":  # dev is frozen
                rulings = [each for each in rulings if not (each.accept or each.edit in board.head)]
            return state.aggregator.carry_out(rulings)
        return []

    def _close(self) -> list[Decision]:
        state, board = self._state, self._board
        if state.stage != "closing":
            return []
        for _ in range(LAST_FITS):
            board.effects.fit()
        decisions = state.aggregator.carry_out(self._policies.acceptance.review(board, final=True))
        pairs = self._policies.promotion.pairs(board)
        state.confirmation = PromotionTest.of(board, state.stable, pairs)
        state.stage = "confirming" if state.confirmation.dev != state.stable else "done"
        return decisions

    def _promote(self, final: bool) -> list[Decision]:
        state, duel = self._state, self._state.confirmation
        if state.stage != ("promoting" if final else "confirming") or duel is None:
            return []
        confirmed = self._policies.promotion.confirms(self._board, duel.gains, final)
        if confirmed is None and not final:
            return []
        state.stage = "done"
        if confirmed:
            state.stable, self._board.promoted = duel.dev, True
        return [duel.decision(bool(confirmed))]


@dataclass
class PromotionTest:
    serial: int
    stable: Artifact
    dev: Artifact
    tasks: list[int]
    started: int = 0
    finished: int = 0
    halves: dict[int, float] = field(default_factory=dict)
    gains: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, board: Board, stable: Artifact, pairs: int) -> PromotionTest:
        """The tasks that an edit was written for would flatter it, so they are left out."""
        own = {task for number in board.head for task in board.edits[number].tasks}
        fresh = [task for task in range(board.tasks) if task not in own] or sorted(own)
        tasks = board.random.sample(fresh, min(pairs, len(fresh)))
        return cls(board.steps, stable, board.weave.compose(board.head), tasks)

    def step(self) -> Step | None:
        if self.started == 2 * len(self.tasks):
            return None
        pair, is_dev = divmod(self.started, 2)
        self.started += 1
        note = {"role": "confirm", "is_dev": is_dev, "serial": self.serial}
        return Step(MEASURE, self.dev if is_dev else self.stable, (self.tasks[pair],), note=note)

    def observe(self, step: Step, rollout: Rollout) -> None:
        self.finished += 1
        if rollout.status == "lost":
            return
        signed = rollout.reward if step.note["is_dev"] else -rollout.reward
        if rollout.task in self.halves:
            self.gains.append(self.halves.pop(rollout.task) + signed)
        else:
            self.halves[rollout.task] = signed

    def decision(self, confirmed: bool) -> Decision:
        wins, losses = sum(g > 0 for g in self.gains), sum(g < 0 for g in self.gains)
        gain = sum(self.gains) / max(1, len(self.gains))
        evidence = (
            f"On {format_count(len(self.gains), 'unsealed task')}, dev beat stable on {wins} "
            f"and lost on {losses}: a mean gain of {gain:+.3f}."
        )
        if not self.gains:
            evidence = "No pair was run, so the trials decided."
        if confirmed:
            summary = "dev becomes stable"
            return Decision("promoted", "promoted", summary, evidence, None, "", gain, self.dev)
        return Decision("declined", "unconfirmed", "stable stays", evidence, effect=gain)
