"""A proposal's way to the board: find failures, have a diff written, and merge its parts in."""

from __future__ import annotations

from collections.abc import Sequence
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
    Outcome,
    Step,
)
from evograft.core.task import Rollout
from evograft.core.text import one_line
from evograft.search.edits.aggregator import Aggregator, Draft
from evograft.search.edits.board import Board, Edit
from evograft.search.edits.effects import PANEL
from evograft.search.edits.policies import Policies

FIRST_FAILURES, FEWEST_FAILURES, MOST_FAILURES = 10, 7, 24  # in one request to a reflector
PROBES_PER_FAILURE = 1.6  # at most, so that rare failures do not hold a request up
FEWEST_PROBED = 14  # failures' worth of probes that a batch may take, however few it wants
TASKS_PER_FAILURE = 3  # a task that was shown is no evidence, so most must stay unseen
STRAGGLERS = 0.2  # the share of a batch's probes that it does not wait for
PASSES = 3  # shown beside the failures, so that a reflector sees what it must not break
FIRST_RETESTS, RETESTS = 6, 3  # of a reply's failures, which show whether reflection works
LIKELY_UNSOLVED = 0.5  # a batch with no such failure is put off, since noise may explain it all
NOISY, NEARLY_FULL = 0.008, 0.8  # ... if rewards have this variance, and a fixed task scores well
SKIPS = 6  # batches that may be put off in a row
MISSES_PER_BATCH = 3
EXAMPLES = 6  # proposed at once
RECENT = 12  # probes, against whose mean a graded reward counts as a failure
POOR = 0.6  # a reflector is shown any reward up to this, as well
ATTEMPTS = 6  # edits that fail to raise a task's reward, after which it gets no more
UNANSWERABLE = 3  # rollouts lost in a row, after which a task cannot keep a run from ending
TIDY_STEPS = 6  # that must be left for a tidy-up to be written and tried
CRASHES = 2  # edits, after which an operator none of whose edits has run is not used again


@dataclass
class Batch:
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
class Drafts:
    queue: list[Step] = field(default_factory=list)
    batches: dict[int, Batch] = field(default_factory=dict)
    held: dict[int, Draft] = field(default_factory=dict)  # stale, until their task is run again
    best: dict[int, float] = field(default_factory=dict)  # each task's highest failing reward
    tired: dict[int, int] = field(default_factory=dict)  # the version of `dev` at the last attempt
    suspects: set[int] = field(default_factory=set)  # tasks whose gold is said to be wrong
    quoted: set[int] = field(default_factory=set)  # tasks that were proposed as examples
    retests: dict[int, float] = field(default_factory=dict)  # from the last reply, with rewards
    skipped: int = 0
    tidied: bool = False


class Drafting:
    """A plain `propose` reads one failure, and many work at once. A reflector reads many, and
    works alone: a second request about the same version would repeat the first one's edits.
    """

    def __init__(
        self, drafts: Drafts, aggregator: Aggregator, policies: Policies, operators: Sequence[str]
    ) -> None:
        self._drafts, self._aggregator, self._policies = drafts, aggregator, policies
        self._authors = [name for name in operators if name != TIDY]
        self._reflects, self._tidies = REFLECT in operators, TIDY in operators
        self._board: Board = aggregator.board
        self._miss = MISSES_PER_BATCH if self._reflects else 1

    def make_room(self, room: int) -> None:
        """Tell the board whether another probe may start, with `room` proposals under way."""
        board, batches = self._board, self._drafts.batches.values()
        for number, batch in [*self._drafts.batches.items()]:
            if not (batch.out or self._candidates(batch)):
                self._close(number, board.weave.compose({*batch.on}))
        board.collecting = any(each.is_short and self._candidates(each) for each in batches)
        board.reflecting = self._reflects and board.drafts > 0 and not board.collecting
        opens = board.drafts < (min(1, room) if self._reflects else room)
        board.may_propose = room > 0 and (board.collecting or opens)

    def _candidates(self, batch: Batch | None = None) -> list[int]:
        board = self._board
        closed = self._given_up()
        closed.update(board.passed, batch.tasks if batch else ())
        return [task for task in board.effects.panel if task not in closed]

    def _given_up(self) -> set[int]:
        """Tasks that no edit has helped. Each gets another try once `dev` moves."""
        drafts, version = self._drafts, self._aggregator.version
        return drafts.suspects | {task for task, since in drafts.tired.items() if since == version}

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
        board, batches = self._board, self._drafts.batches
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

    def _new_batch(self) -> Batch:
        board, wanted, most = self._board, 1, 1
        on, _ = board.together(self._policies.selection.select(board))
        if self._reflects:
            record = board.records[REFLECT]
            usual = FIRST_FAILURES if record.parts is None else record.parts
            usual = min(MOST_FAILURES, max(usual + 2, FEWEST_FAILURES, record.price / 2))
            wanted = int(max(1, min(usual, board.tasks / TASKS_PER_FAILURE, board.spare / 3)))
            most = int(max(1, min(PROBES_PER_FAILURE * max(wanted, FEWEST_PROBED), board.spare)))
        retests, self._drafts.retests = self._drafts.retests, {}
        return Batch(sorted(on), self._aggregator.version, wanted, most, retests=retests)

    def probed(self, step: Step, rollout: Rollout, crashed: bool) -> None:
        board, drafts = self._board, self._drafts
        failed = not crashed and self._is_failure(rollout)
        if (batch := drafts.batches.get(number := step.note.get("batch", -1))) is None:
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
            self._close(number, step.artifact, usable=not crashed)

    def _is_failure(self, rollout: Rollout) -> bool:
        """Short of full reward, and no better than the latest probes."""
        board, drafts, task = self._board, self._drafts, rollout.task
        if rollout.status == "lost":
            if board.lost[task] >= UNANSWERABLE:
                drafts.tired[task] = self._aggregator.version
            return False
        board.recent = [*board.recent, rollout.reward][-RECENT:]
        if rollout.reward >= 1:
            board.passed.add(task)
        usual = max(fmean(board.recent), POOR * self._reflects)
        if rollout.reward >= 1 or rollout.reward > usual + 1e-9:
            board.misses += not self._reflects
            return False
        board.passed.clear()
        if rollout.reward > drafts.best.get(task, 1.0):
            board.attempts.pop(task, None)
        drafts.best[task] = max(rollout.reward, drafts.best.get(task, 0.0))
        return True

    def _close(self, number: int, artifact: Artifact, usable: bool = True) -> None:
        board, drafts = self._board, self._drafts
        batch = drafts.batches.pop(number)
        board.drafts -= 1
        if not (usable and batch.failures):
            board.misses += MISSES_PER_BATCH * self._reflects
            return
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
        if self._is_noise(batch):
            board.misses += MISSES_PER_BATCH
            return
        tasks = tuple(each.task for each in failures)
        step = replace(step, operator=operator, tasks=tasks, inputs=self._briefing(batch))
        self._enqueue(step, [*failures, *batch.passes])

    def _is_noise(self, batch: Batch) -> bool:
        """Whether edits probably fix all these tasks, and only did not this time."""
        effects, drafts, levels = self._board.effects, self._drafts, self._board.effects.levels

        def is_chance(failure: Rollout) -> bool:
            case, unusual = effects.panel.get(failure.task), levels.high - levels.gap / 2
            fixed = case is not None and case.unsolved < LIKELY_UNSOLVED
            return fixed and (failure.reward < unusual or levels.high > NEARLY_FULL)

        noisy = levels.noise > NOISY and not levels.is_additive
        doubtful = self._reflects and noisy and all(map(is_chance, batch.failures))
        drafts.skipped = drafts.skipped + 1 if doubtful and drafts.skipped < SKIPS else 0
        return drafts.skipped > 0

    def _briefing(self, batch: Batch) -> dict[str, list[str]]:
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
        for number, batch in [*drafts.batches.items()]:
            if self._reflects or not batch.out:
                self._close(number, board.weave.compose({*batch.on}), usable=proposing)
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

    def proposed(self, step: Step, outcome: Outcome) -> list[Decision]:
        self._board.drafts -= 1
        decisions = self._take(step, outcome)
        if step.operator in self._authors:
            self._tally(step, outcome, len({each.edit for each in decisions if each.author}))
        return [*self._note_suspects(outcome), *decisions]

    def _tally(self, step: Step, outcome: Outcome, parts: int) -> None:
        board, record = self._board, self._board.records[step.operator]
        record.proposed += parts
        record.parts = parts if record.parts is None else (record.parts + parts) / 2
        record.price = outcome.price
        if step.operator == REFLECT:
            new = [
                each for each in step.evidence[: len(step.tasks)] if each.task not in board.attempts
            ]
            count = min(len(new), RETESTS if record.raised >= 4 else FIRST_RETESTS)
            if any(edit.reply == step.note["edit"] for edit in board.edits.values()):
                chosen = board.random.sample(new, min(count, parts))
                self._drafts.retests = {each.task: each.reward for each in chosen}
            else:
                record.retested += max(1, count)
        tried = 2 if outcome.rejection == "no_edit" else min(1, parts / len(step.tasks))
        for task in step.tasks:
            board.attempts[task] = board.attempts.get(task, 0.0) + tried
            if board.attempts[task] >= ATTEMPTS:
                self._drafts.tired[task] = self._aggregator.version

    def _note_suspects(self, outcome: Outcome) -> list[Decision]:
        new = {
            task: why for task, why in outcome.suspects.items() if task not in self._drafts.suspects
        }
        self._drafts.suspects.update(new)
        return [
            Decision("noted", SUSPECT_LABEL, one_line(why), why, tags={"task": str(task)})
            for task, why in new.items()
        ]

    def _take(self, step: Step, outcome: Outcome) -> list[Decision]:
        number, author = step.note["edit"], step.operator
        if outcome.diff is None:
            if author == TIDY and outcome.rejection in ("no_edit", "no_change"):
                return []
            return self._refuse(step, Rejected(outcome.rejection or "no_proposal", outcome.detail))
        draft = Draft.of(step, outcome, diff := outcome.diff)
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
        if rollout.status == "ok" and not self._is_failure(rollout):
            stale = Rejected("stale", "its task now passes without it")
            return [self._aggregator.refusal(draft.number, draft.diff.author, stale)]
        return self._admit(draft)

    def _admit(self, draft: Draft) -> list[Decision]:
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
