"""Collects batches of failures, requests a diff for each batch, and admits the replies."""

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
from evograft.search.edits.board import Board, Edit
from evograft.search.edits.effects import PANEL
from evograft.search.edits.policies import EditSearchPolicies

FIRST_BATCH_SIZE, FEWEST_FAILURES, MOST_FAILURES = 10, 7, 24  # in one request to a reflector
PROBES_PER_FAILURE = 1.6  # at most, so that rare failures do not hold a request up
FEWEST_PROBED = 14  # failures' worth of probes that a batch may take, however few it wants
TASKS_PER_FAILURE = 3  # a task that was shown is no evidence, so most must stay unseen
STRAGGLERS = 0.2  # the share of a batch's probes that it does not wait for
PASSES = 3  # shown beside the failures, so that a reflector sees what it must not break
FIRST_RETESTS, RETESTS = 6, 3  # of a reply's failures, which show whether reflection works
MISSES_PER_BATCH = 3
RECENT = 12  # probes, against whose mean a graded reward counts as a failure
POOR = 0.6  # a reflector is shown any reward up to this, as well
ATTEMPTS = 6  # edits that fail to raise a task's reward, after which it gets no more
UNANSWERABLE = 3  # rollouts lost in a row, after which a task cannot keep a run from ending

EXAMPLES = 6  # proposed at once
TIDY_STEPS = 6  # that must be left for a tidy-up to be written and tried
CRASHES = 2  # edits, after which an operator none of whose edits has run is not used again


@dataclass
class FailureBatch:
    """Probes of one version, until they have found `wanted` failures or number `most`."""

    on: list[int]
    dev: int
    wanted: int
    most: int
    tasks: list[int] = field(default_factory=list)
    retests: dict[int, float] = field(default_factory=dict)
    out: int = 0
    failures: list[Rollout] = field(default_factory=list)
    passes: list[Rollout] = field(default_factory=list)

    @property
    def is_short(self) -> bool:
        """Whether it needs more probes than those that are out."""
        rate = (len(self.failures) + 1) / (len(self.tasks) - self.out + 1)
        return len(self.tasks) < self.most and len(self.failures) + rate * self.out < self.wanted


@dataclass
class FailureCollectorState:
    batches: dict[int, FailureBatch] = field(default_factory=dict)
    best: dict[int, float] = field(default_factory=dict)  # each task's highest failing reward
    given_up: dict[int, int] = field(default_factory=dict)  # the version of `dev` at the time
    suspects: set[int] = field(default_factory=set)  # tasks whose gold is said to be wrong
    retests: dict[int, float] = field(default_factory=dict)  # from the last reply, with rewards


class FailureCollector:
    """A plain `propose` reads one failure, and many work at once. A reflector reads many, and
    works alone: a second request about the same version would repeat the first one's edits.

    `deliver` gets each finished batch that has a failure, with the artifact that was probed.
    """

    def __init__(
        self,
        probes: FailureCollectorState,
        aggregator: EditAggregator,
        policies: EditSearchPolicies,
        reflects: bool,
        deliver: Callable[[FailureBatch, Artifact], None],
    ) -> None:
        self._probes, self._aggregator, self._board = probes, aggregator, aggregator.board
        self._policies, self._reflects, self._deliver = policies, reflects, deliver

    def make_room(self, room: int) -> None:
        """Tell the board whether another probe may start, with `room` proposals under way."""
        board, batches = self._board, self._probes.batches.values()
        for number, batch in [*self._probes.batches.items()]:
            if not (batch.out or self._candidates(batch)):
                self._close(number)
        board.collecting = any(each.is_short and self._candidates(each) for each in batches)
        board.reflecting = self._reflects and board.drafts > 0 and not board.collecting
        opens = board.drafts < (min(1, room) if self._reflects else room)
        board.may_propose = room > 0 and (board.collecting or opens)

    def _candidates(self, batch: FailureBatch | None = None) -> list[int]:
        board = self._board
        closed = self._given_up()
        closed.update(board.passed, batch.tasks if batch else ())
        return [task for task in board.effects.panel if task not in closed]

    def _given_up(self) -> set[int]:
        """Tasks that no edit has helped. Each gets another try once `dev` moves."""
        probes, version = self._probes, self._aggregator.version
        return probes.suspects | {
            task for task, since in probes.given_up.items() if since == version
        }

    def nothing_left(self) -> str | None:
        """The reason to stop, if no task is left that a new edit could be written for."""
        board = self._board
        if board.drafts or (len(board.passed) < PANEL and self._candidates()):
            return None
        return "exhausted" if self._given_up() else "solved"

    def stays_solved(self, result: Artifact) -> bool:
        """Whether the result holds all that the passing probes are likely to have needed."""
        board = self._board
        left_out = any(board.effects.edits[e.id].works > 0.5 and e.adds_only for e in board.pending)
        complete = len(board.passed) >= min(board.tasks, PANEL)
        return complete and result == board.dev and not left_out

    def probe(self) -> Step | None:
        """Run a task that may fail, on the version that a proposal would be written against."""
        board, batches = self._board, self._probes.batches
        number = next((number for number, each in batches.items() if each.is_short), None)
        if not (candidates := self._candidates(None if number is None else batches[number])):
            return None
        if number is None:
            batches[number := board.steps] = self._new_batch()
            board.drafts += 1
        batch = batches[number]
        due = [task for task in candidates if task in batch.retests]
        batch.tasks.append(task := self._policies.task_sampler.sample(board, due or candidates))
        batch.out, board.probes = batch.out + 1, board.probes + 1
        note = {"role": "probe", "on": batch.on, "dev": batch.dev, "batch": number}
        return Step(MEASURE, board.weave.compose({*batch.on}), (task,), note=note)

    def _new_batch(self) -> FailureBatch:
        board, wanted, most = self._board, 1, 1
        on, _ = board.together(self._policies.selection.select(board))
        if self._reflects:
            record = board.records[REFLECT]
            usual = FIRST_BATCH_SIZE if record.parts is None else record.parts
            usual = min(MOST_FAILURES, max(usual + 2, FEWEST_FAILURES, record.price / 2))
            wanted = int(max(1, min(usual, board.tasks / TASKS_PER_FAILURE, board.spare / 3)))
            most = int(max(1, min(PROBES_PER_FAILURE * max(wanted, FEWEST_PROBED), board.spare)))
        retests, self._probes.retests = self._probes.retests, {}
        return FailureBatch(sorted(on), self._aggregator.version, wanted, most, retests=retests)

    def probed(self, step: Step, rollout: Rollout, crashed: bool) -> None:
        board, probes = self._board, self._probes
        failed = not crashed and self.is_failure(rollout)
        if (batch := probes.batches.get(number := step.note.get("batch", -1))) is None:
            return
        batch.out -= 1
        if rollout.task in batch.retests and rollout.status != "lost":
            board.records[REFLECT].retested += 1
            board.records[REFLECT].raised += rollout.reward > batch.retests[rollout.task]
        if failed:
            batch.failures.append(rollout)
        elif rollout.status == "ok":
            best = sorted([*batch.passes, rollout], key=lambda each: -each.reward)
            batch.passes = best[:PASSES]
        goes_on = batch.is_short and self._candidates(batch) and board.may_propose
        waits = goes_on or batch.out > STRAGGLERS * len(batch.tasks)
        if crashed or len(batch.failures) >= batch.wanted or not waits:
            self._close(number, usable=not crashed, artifact=step.artifact)

    def is_failure(self, rollout: Rollout) -> bool:
        """Short of full reward, and no better than the latest probes."""
        board, probes, task = self._board, self._probes, rollout.task
        if rollout.status == "lost":
            if board.lost[task] >= UNANSWERABLE:
                probes.given_up[task] = self._aggregator.version
            return False
        board.recent = [*board.recent, rollout.reward][-RECENT:]
        if rollout.reward >= 1:
            board.passed.add(task)
        usual = max(fmean(board.recent), POOR * self._reflects)
        if rollout.reward >= 1 or rollout.reward > usual + 1e-9:
            board.misses += not self._reflects
            return False
        board.passed.clear()
        if rollout.reward > probes.best.get(task, 1.0):
            board.attempts.pop(task, None)
        probes.best[task] = max(rollout.reward, probes.best.get(task, 0.0))
        return True

    def wind_up(self, proposing: bool) -> None:
        """Close the batches, since no more probes will start."""
        for number, batch in [*self._probes.batches.items()]:
            if self._reflects or not batch.out:
                self._close(number, usable=proposing)

    def _close(self, number: int, usable: bool = True, artifact: Artifact | None = None) -> None:
        board, batch = self._board, self._probes.batches.pop(number)
        board.drafts -= 1
        if usable and batch.failures:
            self._deliver(batch, board.weave.compose({*batch.on}) if artifact is None else artifact)
        else:
            board.misses += MISSES_PER_BATCH * self._reflects

    def plan_retests(self, step: Step, parts: int) -> None:
        """Have the next batch run a few of a reply's failures again."""
        board, record = self._board, self._board.records[REFLECT]
        new = [each for each in step.evidence[: len(step.tasks)] if each.task not in board.attempts]
        count = min(len(new), RETESTS if record.raised >= 4 else FIRST_RETESTS)
        if any(edit.reply == step.note["edit"] for edit in board.edits.values()):
            chosen = board.random.sample(new, min(count, parts))
            self._probes.retests = {each.task: each.reward for each in chosen}
        else:
            record.retested += max(1, count)

    def count_attempt(self, task: int, weight: float) -> None:
        attempts = self._board.attempts
        attempts[task] = attempts.get(task, 0.0) + weight
        if attempts[task] >= ATTEMPTS:
            self._probes.given_up[task] = self._aggregator.version


@dataclass
class ProposalSchedulerState:
    probes: FailureCollectorState = field(default_factory=FailureCollectorState)
    queue: list[Step] = field(default_factory=list)
    held: dict[int, ProposedDiff] = field(
        default_factory=dict
    )  # stale, until their task is run again
    quoted: set[int] = field(default_factory=set)  # tasks that were proposed as examples
    tidied: bool = False


class ProposalScheduler:
    def __init__(
        self,
        drafts: ProposalSchedulerState,
        aggregator: EditAggregator,
        policies: EditSearchPolicies,
        operators: Sequence[str],
    ) -> None:
        self._drafts, self._aggregator, self._policies = drafts, aggregator, policies
        self._authors = [name for name in operators if name != TIDY]
        self._reflects, self._tidies = REFLECT in operators, TIDY in operators
        self._board: Board = aggregator.board
        self._miss = MISSES_PER_BATCH if self._reflects else 1
        self.probing = FailureCollector(
            drafts.probes, aggregator, policies, self._reflects, self._request
        )

    def _request(self, batch: FailureBatch, artifact: Artifact) -> None:
        board, drafts = self._board, self._drafts
        step = Step("", artifact, note={"on": batch.on, "dev": batch.dev})
        failures = sorted(batch.failures, key=lambda each: each.reward)
        # The lowest partial scores are those of odd tasks, which make misleading examples.
        new = [each for each in (*batch.failures, *batch.passes) if each.reward < 1]
        new = [each for each in new if each.task not in drafts.quoted]
        records = board.records
        authors = [
            name
            for name in self._authors
            if name != EXAMPLE or (new and (records[name].ran or records[name].crashed < CRASHES))
        ]
        operator = self._policies.proposal.choose(board, authors)
        if operator == EXAMPLE:
            for each in board.random.sample(new, min(len(new), EXAMPLES)):
                drafts.quoted.add(each.task)
                self._enqueue(replace(step, operator=operator, tasks=(each.task,)), [each])
            return
        tasks = tuple(each.task for each in failures)
        step = replace(step, operator=operator, tasks=tasks, inputs=self._briefing(batch))
        self._enqueue(step, [*failures, *batch.passes])

    def _briefing(self, batch: FailureBatch) -> dict[str, list[str]]:
        """What a reflector is told of other edits, so that it does not write them again."""
        if not self._reflects:
            return {}
        aggregator, briefing = self._aggregator, dict[str, list[str]](shown=[], pending=[])
        for edit in [edit for edit in self._board.edits.values() if not edit.is_example][-30:]:
            said = f"{edit.summary}: {aggregator.measured(edit)}"
            briefing["shown" if edit.id in batch.on else "pending"].append(said)
        return briefing | {"rejected": aggregator.rejections}

    def wind_up(self, proposing: bool) -> None:
        """Once no more edits are sought, have the likely result tidied."""
        board, drafts = self._board, self._drafts
        self.probing.wind_up(proposing)
        is_late = board.left is not None and board.left < TIDY_STEPS
        if board.drafts or drafts.tidied or not self._tidies or is_late:
            return
        drafts.tidied, effects = True, board.effects.edits
        likely = (n for n, each in effects.items() if n in board.head or each.value > each.penalty)
        on, artifact = board.together(n for n in likely if not board.edits[n].crashed)
        if sum(board.edits[number].author == REFLECT for number in on) > 1:
            note = {"on": sorted(on), "dev": self._aggregator.version}
            self._enqueue(Step(TIDY, artifact, note=note))

    def _enqueue(self, step: Step, evidence: Sequence[Rollout] = ()) -> None:
        note = {**step.note, "role": "propose", "edit": self._aggregator.next_number()}
        self._drafts.queue.append(replace(step, evidence=tuple(evidence), note=note))
        self._board.drafts += 1

    def proposed(self, step: Step, outcome: StepOutcome) -> list[Decision]:
        self._board.drafts -= 1
        decisions = self._take(step, outcome)
        if step.operator in self._authors:
            self._tally(step, outcome, len({each.edit for each in decisions if each.author}))
        return [*self._note_suspects(outcome), *decisions]

    def _tally(self, step: Step, outcome: StepOutcome, parts: int) -> None:
        record = self._board.records[step.operator]
        record.proposed += parts
        record.parts = parts if record.parts is None else (record.parts + parts) / 2
        record.price = outcome.price
        if step.operator == REFLECT:
            self.probing.plan_retests(step, parts)
        tried = 2 if outcome.rejection == "no_edit" else min(1, parts / len(step.tasks))
        for task in step.tasks:
            self.probing.count_attempt(task, tried)

    def _note_suspects(self, outcome: StepOutcome) -> list[Decision]:
        new = {
            task: why
            for task, why in outcome.suspects.items()
            if task not in self._drafts.probes.suspects
        }
        self._drafts.probes.suspects.update(new)
        return [
            Decision("noted", SUSPECT_LABEL, one_line(why), why, tags={"task": str(task)})
            for task, why in new.items()
        ]

    def _take(self, step: Step, outcome: StepOutcome) -> list[Decision]:
        number, author = step.note["edit"], step.operator
        if outcome.diff is None:
            if author == TIDY and outcome.rejection in ("no_edit", "no_change"):
                return []
            return self._refuse(step, Rejected(outcome.rejection or "no_proposal", outcome.detail))
        draft = ProposedDiff.of(step, outcome, diff := outcome.diff)
        lag = self._aggregator.version - step.note["dev"]
        fate = self._policies.staleness.judge(lag) if lag and diff.tasks else "use"
        if fate == "drop":
            return self._refuse(step, Rejected("stale", f"dev has moved {lag} times since"))
        if fate == "use":
            return self._admit(draft)
        on, artifact = self._board.together(self._policies.selection.select(self._board))
        note = {"role": "verify", "on": sorted(on), "edit": number}
        self._drafts.held[number] = draft
        self._drafts.queue.append(Step(MEASURE, artifact, diff.tasks[:1], note=note))
        self._board.drafts += 1
        return [Decision("proposed", "undecided", edit=number, author=author)]

    def verified(self, step: Step, rollout: Rollout) -> list[Decision]:
        if (draft := self._drafts.held.pop(step.note.get("edit", 0), None)) is None:
            return []
        self._board.drafts -= 1
        if rollout.status == "ok" and not self.probing.is_failure(rollout):
            stale = Rejected("stale", "its task now passes without it")
            return [self._aggregator.refusal(draft.number, draft.diff.author, stale)]
        return self._admit(draft)

    def _admit(self, draft: ProposedDiff) -> list[Decision]:
        board = self._board
        edits, decisions = self._aggregator.admit(draft)
        board.misses = 0 if edits else board.misses + self._miss
        for edit in edits:
            if edit.id in board.edits:
                decisions += self._settle_overlap(edit)
        return decisions

    def _settle_overlap(self, edit: Edit) -> list[Decision]:
        board = self._board
        if not edit.rivals:
            return []
        rival = min((board.edits[n] for n in edit.rivals), key=lambda e: (not e.accepted, e.id))
        fate = self._policies.conflict.resolve(board, edit, rival)
        overlap = f"It changes the same lines as edit {rival.id}."
        if fate == "fuse" and edit.author not in (FUSE, TIDY) and self._policies.fusion:
            self._fuse(edit, rival)
            return self._aggregator.drop(edit, "fused", overlap)
        if fate == "drop" or rival.accepted:
            return self._aggregator.drop(
                edit, "conflict" if fate == "drop" else "outraced", overlap
            )
        return []

    def _fuse(self, edit: Edit, rival: Edit) -> None:
        """The fused text is written as a change to the rival's, and has to earn its place too."""
        compose, common = self._board.weave.compose, edit.needs | rival.needs
        on = sorted(common | {rival.id})
        inputs = {"base": dict(compose(common)), "theirs": dict(compose(common | {edit.id}))}
        note = {"on": on, "dev": self._aggregator.version}
        self._enqueue(Step(FUSE, compose({*on}), edit.tasks, inputs=inputs, note=note))

    def _refuse(self, step: Step, rejection: Rejected) -> list[Decision]:
        self._board.misses += self._miss
        return [self._aggregator.refusal(step.note["edit"], step.operator, rejection)]
