"""The ask-and-tell loop of the default search.

While *searching*, proposals and trials share the workers. Once a rule of `search/stopping.py` gives
a reason to stop, the live edits get their last trials. While *confirming*, `dev` is frozen and runs
against `stable`. Then the search is *done*, until its limits change.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal

from evograft.core.artifact import Artifact, Diff
from evograft.core.merge import EditComposer, merge_artifacts
from evograft.core.protocols import ArtifactCheck
from evograft.core.serialization import dumps, loads
from evograft.core.steps import (
    BROKE_MUST_PASS,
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
from evograft.search.edits.aggregator import EditAggregator, ProposedDiff
from evograft.search.edits.board import Board, OperatorStats, Ruling, Trial
from evograft.search.edits.effects import EditEffectModel
from evograft.search.edits.inherited import EARLIER, InheritedEdits, describe_kept, list_unconfirmed
from evograft.search.edits.policies import EditSearchPolicies
from evograft.search.edits.proposals import ProposalScheduler, ProposalSchedulerState
from evograft.search.stopping import (
    PatienceStopper,
    TargetRewardStopper,
    edit_search_stop_reason,
    is_still_solved,
)

LAST_STEPS, LAST_STEPS_PER_EDIT = 40, 12  # of trials, after the last proposal
STEPS_PER_PROPOSAL = 20  # that must remain for each proposal in progress, or it would go untested
MIN_WAVES = 25  # a budget is spent in this many waves, or most steps would start before any ended
MIN_IN_FLIGHT = 8  # steps, which even a tiny budget may have
FINAL_FITS = 3
LIKELY_FIX, MAX_FIX_HARM = 0.8, 0.5  # the probabilities at which a required fix is kept
MAX_OUTSTANDING = 0.02  # of all steps: those that may be in flight when the edits are decided


@dataclass
class PromotionTest:
    """Runs `dev` and `stable` on the same unsealed tasks, for the promotion policy to judge."""

    serial: int
    stable: Artifact
    dev: Artifact
    tasks: list[int]
    started: int = 0
    finished: int = 0
    halves: dict[int, float] = field(default_factory=dict)  # of pairs whose other half is running
    gains: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, board: Board, stable: Artifact, pairs: int) -> PromotionTest:
        """Sample the tasks, without those that an edit was written for: they would bias it."""
        sources = {task for number in board.head for task in board.edits[number].tasks}
        others = [task for task in range(board.tasks) if task not in sources] or sorted(sources)
        tasks = board.random.sample(others, min(pairs, len(others)))
        return cls(board.steps, stable, board.dev, tasks)

    def next_step(self) -> Step | None:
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
        gain, evidence = None, "No pair was run, so the trials decided."
        if self.gains:
            gain = sum(self.gains) / len(self.gains)
            evidence = (
                f"On {format_count(len(self.gains), 'unsealed task')}, dev beat stable on {wins} "
                f"and lost on {losses}: a mean gain of {gain:+.3f}."
            )
        if confirmed:
            summary = "dev becomes stable"
            return Decision("promoted", "promoted", summary, evidence, None, "", gain, self.dev)
        return Decision("declined", "unconfirmed", "stable stays", evidence, effect=gain)


@dataclass
class EditSearchState:
    aggregator: EditAggregator
    stable: Artifact
    seed: int
    limits: RunLimits | None = None
    stage: Literal["searching", "closing", "confirming", "promoting", "done"] = "searching"
    reason: str | None = None  # why no more edits are proposed
    last_step: int | None = None  # the step count at which trials end
    drafts: ProposalSchedulerState = field(default_factory=ProposalSchedulerState)
    streaks: PatienceStopper = field(default_factory=PatienceStopper)
    target: TargetRewardStopper = field(default_factory=TargetRewardStopper)
    confirmation: PromotionTest | None = None
    required: list[int] = field(default_factory=list)  # tasks whose fix counts, however rare
    pinned: set[int] = field(default_factory=set)  # old edits that a must-pass case needs


class EditSearch:
    """Improves `start` on `tasks` tasks, with edits from `operators` that are each measured."""

    def __init__(
        self,
        start: Artifact,
        tasks: int,
        operators: Sequence[str],
        policies: EditSearchPolicies,
        check: ArtifactCheck,
        seed: int,
        inherited: InheritedEdits | None = None,
    ) -> None:
        self._operators, self._policies, self._check = operators, policies, check
        board = Board(tasks, EditComposer.of(start), EditEffectModel(tasks))
        self._set_state(EditSearchState(EditAggregator(board), start, seed))
        self._inherited = inherited
        if inherited:
            inherited.add_to(self._state.aggregator, operators)

    def _set_state(self, state: EditSearchState) -> None:
        self._state, self._board = state, state.aggregator.board
        self._board.check, self._board.random = self._check, Random()
        for name in self._operators:
            self._board.records.setdefault(name, OperatorStats())
        self._proposals = ProposalScheduler(
            state.drafts, state.aggregator, self._policies, self._operators
        )
        self._collector = self._proposals.collector

    def state(self) -> str:
        return dumps(self._state)

    def restore(self, state: str) -> None:
        self._set_state(loads(EditSearchState, state))

    def recover(self, past: Sequence[PastStep]) -> None:
        state, start = self._state, self._state.stable
        state.aggregator.recover(past)
        decisions = [decision for each in past for decision in each.decisions]
        state.stable = latest_artifact(decisions, ("promoted",), start)
        self._board.promoted |= state.stable != start

    def best(self) -> Artifact:
        return self._state.stable

    # What `MustPassGate` needs

    @property
    def is_proposing(self) -> bool:
        return self._state.stage == "searching" and self._state.reason is None

    def accepted(self) -> list[int]:
        return sorted(self._board.head)

    def compose(self, edits: Sequence[int] | None = None) -> Artifact:
        """Return the start with these edits, or by default with all that are accepted."""
        return self._board.dev if edits is None else self._board.weave.compose({*edits})

    def withdraw(self, edit: int, harm: str) -> list[Decision]:
        """Revert an edit, in `stable` too if the search has ended, and tell the reflector why."""
        return self._overrule(Ruling(edit, False, BROKE_MUST_PASS, f"It {harm}."))

    @property
    def old_edits(self) -> frozenset[int]:
        """The ids of an earlier run's edits that the start holds."""
        return self._inherited.held if self._inherited else frozenset()

    def with_old_edit(self, version: Artifact, edit: int) -> Artifact:
        """Return `version` with a dropped old edit put back, or as it is if they conflict."""
        assert self._inherited
        _, before, after = [*self._inherited.versions()][edit - 1]
        return merge_artifacts(before, version, after)

    def reinstate(self, edit: int, harm: str) -> list[Decision]:
        """Commit a dropped old edit again, for good. Return nothing if it no longer applies."""
        state, dev = self._state, self._board.dev
        if edit in state.pinned or (after := self.with_old_edit(dev, edit)) == dev:
            return []
        diff = Diff({key: after.get(key) for key in {*dev, *after}}, author=EARLIER)
        added = state.aggregator.adopt(ProposedDiff(edit, dev, self._board.head, diff))
        state.pinned |= {edit, *added.needs}
        return self._overrule(Ruling(edit, True, evidence=f"Dropping it {harm}."))

    def _overrule(self, ruling: Ruling) -> list[Decision]:
        decisions = self._state.aggregator.apply([ruling])
        if self._state.stage == "done":
            self._state.stable = self._board.dev
        return decisions

    def reopen(self) -> None:
        self._state.limits = self._state.reason = None

    def seek_fixes(self, failures: Mapping[int, float]) -> None:
        """Take the start's rewards on tasks that matter by themselves, so that they are retried."""
        effects, self._state.required = self._board.effects, [*failures]
        samples = [*effects.opening], [*effects.fresh]  # they have to stay random
        for task, reward in failures.items():
            effects.observe(task, self._board.head, {}, reward)
        effects.opening, effects.fresh = samples

    def _find_required_fixes(self) -> list[int]:
        """Return the harmless-looking edits that fix a required task, which the mean may miss."""
        effects = self._board.effects
        tasks = (task for task in self._state.required if task in effects.panel)
        fixes = (effects.fixes.probabilities(t, effects.panel[t], effects.edits) for t in tasks)
        likely = {edit for each in fixes for edit, p in each.edits.items() if p > LIKELY_FIX}
        return sorted(edit for edit in likely if effects.edits[edit].harm < MAX_FIX_HARM)

    def _review(self, final: bool) -> list[Decision]:
        rulings = [*self._policies.acceptance.review(self._board, final=final)]
        rulings = [each for each in rulings if each.edit not in self._state.pinned]
        if self._state.required and (rulings or final):
            fixes = self._find_required_fixes()
            rulings = [each for each in rulings if each.accept or each.edit not in fixes]
            rulings += [Ruling(edit, True, evidence="It fixes a must-pass case.") for edit in fixes]
        return self._state.aggregator.apply(rulings)

    # The loop

    def _reseed(self) -> None:
        """Reseed the generator from itself, so that one saved number holds its whole state."""
        self._board.random.seed(self._state.seed)
        self._state.seed = self._board.random.getrandbits(53)

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        state, board = self._state, self._board
        self._reseed()
        if progress.limits != state.limits:
            self._change_limits(progress.limits)
        step: Step | None = None
        if state.stage == "done":
            if state.reason == "solved" and not is_still_solved(board, state.stable):
                state.reason = "exhausted"
            return SearchDone(state.reason or "budget")
        if state.stage == "searching":
            step = self._search(progress)
        elif state.stage == "confirming" and (test := state.confirmation):
            step = None if progress.left == 0 else test.next_step()
            if step is None and test.finished == test.started:
                state.stage = "promoting"
                step = Step(DECIDE, state.stable, note={"role": "promote"})
        if step is None:
            return Wait()
        board.steps += 1
        if step.operator == MEASURE:
            board.count_in_flight(step, 1)
        return step

    def _change_limits(self, limits: RunLimits) -> None:
        """Search again under new limits, unless more budget could not change the result."""
        state, board = self._state, self._board
        state.limits = limits
        is_final = state.stage == "done" and state.reason in ("solved", "exhausted")
        if is_final and board.dev == state.stable and not board.pending:
            return
        state.drafts.tidied = False
        state.stage, state.reason, state.last_step = "searching", None, None
        state.streaks, state.confirmation = PatienceStopper(), None
        state.target = TargetRewardStopper(serial=state.target.serial + 1)
        board.timed = limits.max_seconds is not None
        board.counts_rounds = limits.rounds is not None

    def _search(self, progress: RunProgress) -> Step | None:
        state, board = self._state, self._board
        self._check_stopping_rules(progress.limits)
        self._plan_budget(progress)
        if self._has_enough_in_flight(progress):
            return None
        # Accepted edits get their last trials too, unless nothing fails with them on.
        undecided = list_unconfirmed(board) if state.reason == "solved" else board.edits
        if state.reason is not None or board.spare_steps <= 0:
            self._proposals.finish(deliver=state.reason is None and bool(board.left))
        is_decided = state.reason is not None and not undecided and not board.drafts
        is_over = is_decided or board.left == 0
        if not is_over and (step := self._next_step(progress.limits)):
            return step
        awaits_reply = board.drafts > len(state.drafts.queue) + len(state.drafts.probes.batches)
        outstanding = MAX_OUTSTANDING * board.steps if is_over and not awaits_reply else 0
        if progress.in_flight > outstanding:
            return None
        if not is_over and state.reason is None:  # nothing is running, and nothing can start
            state.reason = "stalled"
        state.stage = "closing"
        return Step(DECIDE, state.stable, note={"role": "close"})

    def _check_stopping_rules(self, limits: RunLimits) -> None:
        state, board = self._state, self._board
        if state.reason is None:
            state.reason = edit_search_stop_reason(limits, board, self._collector, state.streaks)
        if state.reason is not None and state.last_step is None:
            undecided = len(board.edits) + board.drafts
            state.last_step = board.steps + LAST_STEPS + LAST_STEPS_PER_EDIT * undecided
        if state.target.reached:
            state.reason, state.last_step = "target_reward", board.steps

    def _plan_budget(self, progress: RunProgress) -> None:
        """Set how many steps remain before the promotion test, and how many proposals may run."""
        state, board, limits = self._state, self._board, progress.limits
        horizons = [] if state.last_step is None else [state.last_step - board.steps]
        board.budgeted = progress.left is not None
        if progress.left is not None:
            board.left = progress.left  # the promotion policy sizes its test by this
            pairs = min(board.tasks, self._policies.promotion.pairs(board))
            horizons.append(progress.left - 2 * pairs)
        board.left = max(0, min(horizons)) if horizons else None
        capacity = limits.n_workers if state.reason is None else 0
        if board.left is not None:
            capacity = min(capacity, 1 + board.left // STEPS_PER_PROPOSAL)
        if limits.rounds is not None:
            capacity = min(capacity, limits.rounds * limits.n_workers - board.proposed)
        self._collector.set_capacity(capacity)

    def _has_enough_in_flight(self, progress: RunProgress) -> bool:
        """Limit concurrency. That saves calls and costs time, so a time budget switches it off."""
        if progress.left is None or progress.limits.max_seconds is not None:
            return False
        steps = self._board.steps + progress.left
        return progress.in_flight >= max(MIN_IN_FLIGHT, steps / MIN_WAVES)

    def _next_step(self, limits: RunLimits) -> Step | None:
        state, board = self._state, self._board
        if state.drafts.queue:
            return state.drafts.queue.pop(0)
        if limits.target_reward and (step := state.target.next_step(board, limits.target_reward)):
            return step
        if trial := self._policies.acceptance.trial(board):
            return None if isinstance(trial, Wait) else board.trial_step(trial)
        return self._collector.next_step() if board.may_propose else None

    def tell(self, step: Step, outcome: StepOutcome) -> list[Decision]:
        state, board, role = self._state, self._board, step.note["role"]
        self._reseed()
        if role == "close":
            return self._decide_edits()
        if role == "promote":
            return self._promote(final=True)
        if role == "propose":
            decisions = self._proposals.on_reply(step, outcome)
        else:
            decisions = self._on_rollout(role, step, outcome.rollouts[0])
        if state.stage == "searching":
            if board.effects.count >= board.effects.due:
                board.effects.fit()
            decisions += self._review(final=False)
        state.streaks.note(decisions)
        return decisions

    def _on_rollout(self, role: str, step: Step, rollout: Rollout) -> list[Decision]:
        state, board, note = self._state, self._board, step.note
        board.end_rollout(step, rollout)
        if role == "confirm":
            if state.confirmation is None or state.confirmation.serial != note["serial"]:
                return []
            state.confirmation.observe(step, rollout)
            return self._promote(final=False)
        crashed = board.observe(step, rollout)
        if role == "verify":
            return self._proposals.on_verification(step, rollout)
        if role == "probe":  # a minibatch rollout
            self._collector.observe(step, rollout, crashed)
        elif role == "target" and state.limits:
            state.target.observe(board, step, rollout, state.limits.target_reward)
        elif role == "trial":
            on, chances = frozenset(note["on"]), dict(note["chances"])
            trial = Trial(rollout.task, on, chances, note["screens"])
            rulings = self._policies.acceptance.observe(board, trial, rollout)
            if state.stage != "searching":  # `dev` is frozen
                rulings = [each for each in rulings if not (each.accept or each.edit in board.head)]
            return state.aggregator.apply(rulings)
        return []

    def _decide_edits(self) -> list[Decision]:
        """Make the final decision on each edit, and start the promotion test."""
        state, board = self._state, self._board
        if state.stage != "closing":
            return []
        for _ in range(FINAL_FITS):
            board.effects.fit()
        decisions = [*self._review(final=True), *describe_kept(board)]
        pairs = self._policies.promotion.pairs(board)
        state.confirmation = PromotionTest.of(board, state.stable, pairs)
        state.stage = "confirming" if state.confirmation.dev != state.stable else "done"
        return decisions

    def _promote(self, final: bool) -> list[Decision]:
        state, test = self._state, self._state.confirmation
        if state.stage != ("promoting" if final else "confirming") or test is None:
            return []
        confirmed = self._policies.promotion.confirms(self._board, test.gains, final)
        if confirmed is None and not final:
            return []
        state.stage = "done"
        if sum(test.gains) >= 0 and not self._board.head.isdisjoint(self._find_required_fixes()):
            confirmed = True  # the test seldom draws the one task that such an edit is for
        if confirmed:
            state.stable, self._board.promoted = test.dev, True
        return [test.decision(bool(confirmed))]
