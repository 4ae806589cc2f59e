"""Collects minibatches of failures, requests a diff for each one, and admits the replies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from evograft.core.artifact import Artifact
from evograft.core.errors import Rejected
from evograft.core.steps import (
    EXAMPLE,
    FUSE,
    MEASURE,
    REFLECT,
    SUSPECT_LABEL,
    TIDY,
    Decision,
    Step,
    StepOutcome,
)
from evograft.core.task import Rollout
from evograft.core.text import one_line
from evograft.search.edits.aggregator import EditAggregator, ProposedDiff
from evograft.search.edits.board import Edit
from evograft.search.edits.policies import EditSearchPolicies

FIRST_BATCH_SIZE, MIN_BATCH_SIZE, MAX_BATCH_SIZE = 10, 7, 24  # failures in a reflector's request
ROLLOUTS_PER_FAILURE = 1.6  # at most, so that rare failures do not delay a request
MIN_FAILURES_ALLOWED_FOR = 14  # that limit allows for this many failures, even in a small minibatch
TASKS_PER_FAILURE = 3  # a task that was shown is no evidence, so most must stay unseen
STRAGGLER_SHARE = 0.2  # the share of a minibatch's rollouts that it does not wait for
SHOWN_PASSES = 3  # so that a reflector sees what it must not break
SHOWN_EDITS = 30
FIRST_RETESTS, RETESTS = 6, 3  # of a reply's failures, which show whether reflection works
MISSES_PER_BATCH = 3
RECENT_ROLLOUTS = 12  # a graded reward is a failure if it is no better than their mean
POOR_REWARD = 0.6  # for a reflector, so is any reward up to this
MAX_ATTEMPTS = 6  # edits that fail to raise a task's reward, after which the task is skipped
MAX_LOST = 3  # rollouts lost in a row, after which a task cannot keep a run from ending
EXAMPLES_PER_BATCH = 6
TIDY_STEPS = 6  # that must remain for a tidy edit to be written and tried
MAX_CRASHES = 2  # edits, after which worked examples are not proposed unless one has run


@dataclass
class FailureBatch:
    """A minibatch: rollouts of one version, until `wanted` have failed or `most` have started."""

    on: list[int]
    dev: int  # the version of `dev` when it began
    wanted: int
    most: int
    tasks: list[int] = field(default_factory=list)
    retests: dict[int, float] = field(default_factory=dict)  # with their earlier rewards
    out: int = 0  # rollouts in flight
    failures: list[Rollout] = field(default_factory=list)
    passes: list[Rollout] = field(default_factory=list)

    @property
    def needs_more(self) -> bool:
        """Whether the rollouts in flight are unlikely to give it enough failures."""
        rate = (len(self.failures) + 1) / (len(self.tasks) - self.out + 1)
        return len(self.tasks) < self.most and len(self.failures) + rate * self.out < self.wanted


@dataclass
class FailureCollectorState:
    batches: dict[int, FailureBatch] = field(default_factory=dict)
    best: dict[int, float] = field(default_factory=dict)  # each task's highest failing reward
    given_up: dict[int, int] = field(default_factory=dict)  # tasks, with the version of `dev` then
    suspects: set[int] = field(default_factory=set)  # tasks whose gold is said to be wrong
    retests: dict[int, float] = field(default_factory=dict)  # for the next minibatch


class FailureCollector:
    """Runs tasks that may fail, and calls `deliver` with each minibatch and the artifact it ran.

    A plain `propose` reads one failure, and many run at once. A reflector reads many failures, one
    request at a time: a second request about the same version would repeat the first one's edits.
    """

    def __init__(
        self,
        state: FailureCollectorState,
        aggregator: EditAggregator,
        policies: EditSearchPolicies,
        reflects: bool,
        deliver: Callable[[FailureBatch, Artifact], None],
    ) -> None:
        self._state, self._aggregator, self._board = state, aggregator, aggregator.board
        self._policies, self._reflects, self._deliver = policies, reflects, deliver

    def set_capacity(self, proposals: int) -> None:
        """Tell the board whether a minibatch rollout may start, with this limit on proposals."""
        board, batches = self._board, self._state.batches
        for number, batch in [*batches.items()]:
            if not (batch.out or self.candidates(batch)):
                self._close(number)
        board.collecting = any(b.needs_more and self.candidates(b) for b in batches.values())
        board.reflecting = self._reflects and board.drafts > 0 and not board.collecting
        may_open = board.drafts < (min(1, proposals) if self._reflects else proposals)
        board.may_propose = proposals > 0 and (board.collecting or may_open)

    def candidates(self, batch: FailureBatch | None = None) -> list[int]:
        """Return the tasks that may still fail, are not skipped and are not in `batch`."""
        excluded = self.skipped_tasks().union(self._board.passed, batch.tasks if batch else ())
        return [task for task in self._board.effects.panel if task not in excluded]

    def skipped_tasks(self) -> set[int]:
        """Return the mislabelled tasks, and those that no edit helped since `dev` last changed."""
        state, version = self._state, self._aggregator.version
        return state.suspects | {task for task, at in state.given_up.items() if at == version}

    def next_step(self) -> Step | None:
        """Run a task that may fail, on the version that a proposal would be written against."""
        board, batches = self._board, self._state.batches
        number = next((number for number, each in batches.items() if each.needs_more), None)
        if not (candidates := self.candidates(None if number is None else batches[number])):
            return None
        if number is None:
            batches[number := board.steps] = self._new_batch()
            board.drafts += 1
        batch = batches[number]
        retests = [task for task in candidates if task in batch.retests]
        batch.tasks.append(task := self._policies.task_sampler.sample(board, retests or candidates))
        batch.out, board.probes = batch.out + 1, board.probes + 1
        note = {"role": "probe", "on": batch.on, "dev": batch.dev, "batch": number}
        return Step(MEASURE, board.weave.compose({*batch.on}), (task,), note=note)

    def _new_batch(self) -> FailureBatch:
        board, wanted, most = self._board, 1, 1
        on, _ = board.combine(self._policies.selection.select(board))
        if self._reflects:
            stats, spare = board.records[REFLECT], board.spare_steps
            size = FIRST_BATCH_SIZE if stats.parts is None else stats.parts
            size = min(MAX_BATCH_SIZE, max(size + 2, MIN_BATCH_SIZE, stats.price / 2))
            wanted = int(max(1, min(size, board.tasks / TASKS_PER_FAILURE, spare / 3)))
            rollouts = ROLLOUTS_PER_FAILURE * max(wanted, MIN_FAILURES_ALLOWED_FOR)
            most = int(max(1, min(rollouts, spare)))
        retests, self._state.retests = self._state.retests, {}
        return FailureBatch(sorted(on), self._aggregator.version, wanted, most, retests=retests)

    def observe(self, step: Step, rollout: Rollout, crashed: bool) -> None:
        """Add a rollout to its minibatch, and close the minibatch if it is complete."""
        board = self._board
        failed = not crashed and self.record_reward(rollout)
        if (batch := self._state.batches.get(number := step.note.get("batch", -1))) is None:
            return
        batch.out -= 1
        if rollout.task in batch.retests and rollout.status != "lost":
            board.records[REFLECT].retested += 1
            board.records[REFLECT].raised += rollout.reward > batch.retests[rollout.task]
        if failed:
            batch.failures.append(rollout)
        elif rollout.status == "ok":
            best = sorted([*batch.passes, rollout], key=lambda each: -each.reward)
            batch.passes = best[:SHOWN_PASSES]
        continues = batch.needs_more and self.candidates(batch) and board.may_propose
        waits = continues or batch.out > STRAGGLER_SHARE * len(batch.tasks)
        if crashed or len(batch.failures) >= batch.wanted or not waits:
            self._close(number, usable=not crashed, artifact=step.artifact)

    def record_reward(self, rollout: Rollout) -> bool:
        """Record a reward. Return whether it is a failure: below 1, and no better than usual."""
        board, state, task = self._board, self._state, rollout.task
        if rollout.status == "lost":
            if board.lost[task] >= MAX_LOST:
                state.given_up[task] = self._aggregator.version
            return False
        board.recent = [*board.recent, rollout.reward][-RECENT_ROLLOUTS:]
        if rollout.reward >= 1:
            board.passed.add(task)
        usual = max(fmean(board.recent), POOR_REWARD * self._reflects)
        if rollout.reward >= 1 or rollout.reward > usual + 1e-9:
            board.misses += not self._reflects
            return False
        board.passed.clear()
        if rollout.reward > state.best.get(task, 1.0):
            board.attempts.pop(task, None)
        state.best[task] = max(rollout.reward, state.best.get(task, 0.0))
        return True

    def close_all(self, deliver: bool) -> None:
        """Close the minibatches, because no more of their rollouts will start."""
        for number, batch in [*self._state.batches.items()]:
            if self._reflects or not batch.out:
                self._close(number, usable=deliver)

    def _close(self, number: int, usable: bool = True, artifact: Artifact | None = None) -> None:
        board, batch = self._board, self._state.batches.pop(number)
        board.drafts -= 1
        if usable and batch.failures:
            self._deliver(batch, board.weave.compose({*batch.on}) if artifact is None else artifact)
        else:
            board.misses += MISSES_PER_BATCH * self._reflects

    def plan_retests(self, step: Step, parts: int) -> None:
        """Have the next minibatch run a few of a reply's failures again."""
        board, stats = self._board, self._board.records[REFLECT]
        new = [each for each in step.evidence[: len(step.tasks)] if each.task not in board.attempts]
        count = min(len(new), RETESTS if stats.raised >= 4 else FIRST_RETESTS)
        if any(edit.reply == step.note["edit"] for edit in board.edits.values()):
            chosen = board.random.sample(new, min(count, parts))
            self._state.retests = {each.task: each.reward for each in chosen}
        else:
            stats.retested += max(1, count)

    def count_attempt(self, task: int, weight: float) -> None:
        attempts = self._board.attempts
        attempts[task] = attempts.get(task, 0.0) + weight
        if attempts[task] >= MAX_ATTEMPTS:
            self._state.given_up[task] = self._aggregator.version


@dataclass
class ProposalSchedulerState:
    probes: FailureCollectorState = field(default_factory=FailureCollectorState)
    queue: list[Step] = field(default_factory=list)
    held: dict[int, ProposedDiff] = field(default_factory=dict)  # stale diffs being verified
    quoted: set[int] = field(default_factory=set)  # tasks that were proposed as examples
    tidied: bool = False


class ProposalScheduler:
    """Queues the steps that write diffs, and applies the staleness and conflict policies."""

    def __init__(
        self,
        state: ProposalSchedulerState,
        aggregator: EditAggregator,
        policies: EditSearchPolicies,
        operators: Sequence[str],
    ) -> None:
        self._state, self._aggregator, self._board = state, aggregator, aggregator.board
        self._policies, self._authors = policies, [name for name in operators if name != TIDY]
        self._reflects, self._tidies = REFLECT in operators, TIDY in operators
        self._miss = MISSES_PER_BATCH if self._reflects else 1
        self.collector = FailureCollector(
            state.probes, aggregator, policies, self._reflects, self._request_diff
        )

    def _request_diff(self, batch: FailureBatch, artifact: Artifact) -> None:
        board, quoted = self._board, self._state.quoted
        # Examples are not the lowest scores: those are of unusual tasks, which would mislead.
        new = [each for each in (*batch.failures, *batch.passes) if each.reward < 1]
        new = [each for each in new if each.task not in quoted]
        stats = board.records
        authors = [
            name
            for name in self._authors
            if name != EXAMPLE or (new and (stats[name].ran or stats[name].crashed < MAX_CRASHES))
        ]
        operator = self._policies.proposal.choose(board, authors)
        step = Step(operator, artifact, note={"on": batch.on, "dev": batch.dev})
        if operator == EXAMPLE:
            for each in board.random.sample(new, min(len(new), EXAMPLES_PER_BATCH)):
                quoted.add(each.task)
                self._enqueue(replace(step, tasks=(each.task,), evidence=(each,)))
            return
        failures = sorted(batch.failures, key=lambda each: each.reward)
        tasks, evidence = tuple(each.task for each in failures), (*failures, *batch.passes)
        inputs = self._describe_edits(batch) if self._reflects else {}
        self._enqueue(replace(step, tasks=tasks, evidence=evidence, inputs=inputs))

    def _describe_edits(self, batch: FailureBatch) -> dict[str, list[str]]:
        """List the other edits for a reflector, so that it does not write them again."""
        aggregator = self._aggregator
        lists = {"shown": [], "pending": [], "rejected": aggregator.rejections}
        for edit in [e for e in self._board.edits.values() if not e.is_example][-SHOWN_EDITS:]:
            description = f"{edit.summary}: {aggregator.describe_effect(edit)}"
            lists["shown" if edit.id in batch.on else "pending"].append(description)
        return lists

    def finish(self, deliver: bool) -> None:
        """Close the minibatches and, after the last reply, have the likely result tidied."""
        board = self._board
        self.collector.close_all(deliver)
        is_late = board.left is not None and board.left < TIDY_STEPS
        if board.drafts or self._state.tidied or not self._tidies or is_late:
            return
        self._state.tidied, effects = True, board.effects.edits
        likely = (n for n, each in effects.items() if n in board.head or each.value > each.penalty)
        on, artifact = board.combine(n for n in likely if not board.edits[n].crashed)
        if sum(board.edits[number].author == REFLECT for number in on) > 1:
            note = {"on": sorted(on), "dev": self._aggregator.version}
            self._enqueue(Step(TIDY, artifact, note=note))

    def _enqueue(self, step: Step) -> None:
        note = {**step.note, "role": "propose", "edit": self._aggregator.next_number()}
        self._state.queue.append(replace(step, note=note))
        self._board.drafts += 1

    def on_reply(self, step: Step, outcome: StepOutcome) -> list[Decision]:
        self._board.drafts -= 1
        decisions = self._handle_diff(step, outcome)
        if step.operator in self._authors:
            self._update_stats(step, outcome, len({each.edit for each in decisions if each.author}))
        suspects = self._state.probes.suspects
        notes = [
            Decision("noted", SUSPECT_LABEL, one_line(why), why, tags={"task": str(task)})
            for task, why in outcome.suspects.items()
            if task not in suspects
        ]
        suspects.update(outcome.suspects)
        return notes + decisions

    def _update_stats(self, step: Step, outcome: StepOutcome, parts: int) -> None:
        stats = self._board.records[step.operator]
        stats.proposed += parts
        stats.parts = parts if stats.parts is None else (stats.parts + parts) / 2
        stats.price = outcome.price
        if step.operator == REFLECT:
            self.collector.plan_retests(step, parts)
        attempts = 2 if outcome.rejection == "no_edit" else min(1, parts / len(step.tasks))
        for task in step.tasks:
            self.collector.count_attempt(task, attempts)

    def _handle_diff(self, step: Step, outcome: StepOutcome) -> list[Decision]:
        """Admit the reply's diff, reject it, or hold it while its task is run again."""
        number, author = step.note["edit"], step.operator
        if (diff := outcome.diff) is None:
            if author == TIDY and outcome.rejection in ("no_edit", "no_change"):
                return []
            return self._reject(step, Rejected(outcome.rejection or "no_proposal", outcome.detail))
        proposal = ProposedDiff.of(step, outcome, diff)
        lag = self._aggregator.version - step.note["dev"]
        action = self._policies.staleness.judge(lag) if lag and diff.tasks else "use"
        if action == "drop":
            return self._reject(step, Rejected("stale", f"dev has moved {lag} times since"))
        if action == "use":
            return self._admit(proposal)
        on, artifact = self._board.combine(self._policies.selection.select(self._board))
        note = {"role": "verify", "on": sorted(on), "edit": number}
        self._state.held[number] = proposal
        self._state.queue.append(Step(MEASURE, artifact, diff.tasks[:1], note=note))
        self._board.drafts += 1
        return [Decision("proposed", "undecided", edit=number, author=author)]

    def on_verification(self, step: Step, rollout: Rollout) -> list[Decision]:
        """Admit a stale diff, unless its task now passes without it."""
        if (proposal := self._state.held.pop(step.note.get("edit", 0), None)) is None:
            return []
        self._board.drafts -= 1
        if rollout.status == "ok" and not self.collector.record_reward(rollout):
            stale = Rejected("stale", "its task now passes without it")
            return [self._aggregator.reject(proposal.number, proposal.diff.author, stale)]
        return self._admit(proposal)

    def _admit(self, proposal: ProposedDiff) -> list[Decision]:
        board = self._board
        edits, decisions = self._aggregator.admit(proposal)
        board.misses = 0 if edits else board.misses + self._miss
        for edit in edits:
            if edit.id in board.edits and edit.rivals:
                decisions += self._resolve_conflict(edit)
        return decisions

    def _resolve_conflict(self, edit: Edit) -> list[Decision]:
        board, drop = self._board, self._aggregator.drop
        rival = min((board.edits[n] for n in edit.rivals), key=lambda e: (not e.accepted, e.id))
        action = self._policies.conflict.resolve(board, edit, rival)
        overlap = f"It changes the same lines as edit {rival.id}."
        if action == "fuse" and edit.author not in (FUSE, TIDY) and self._policies.fusion:
            self._request_fusion(edit, rival)
            return drop(edit, "fused", overlap)
        if action == "drop":
            return drop(edit, "conflict", overlap)
        return drop(edit, "outraced", overlap) if rival.accepted else []

    def _request_fusion(self, edit: Edit, rival: Edit) -> None:
        """Have the merged text written as a change to `rival`. It is measured like any edit."""
        compose, common = self._board.weave.compose, edit.needs | rival.needs
        on = sorted(common | {rival.id})
        inputs = {"base": dict(compose(common)), "theirs": dict(compose(common | {edit.id}))}
        note = {"on": on, "dev": self._aggregator.version}
        self._enqueue(Step(FUSE, compose({*on}), edit.tasks, inputs=inputs, note=note))

    def _reject(self, step: Step, rejection: Rejected) -> list[Decision]:
        self._board.misses += self._miss
        return [self._aggregator.reject(step.note["edit"], step.operator, rejection)]
