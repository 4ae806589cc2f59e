"""Has a diff written for a batch of failures, and merges its parts into the board."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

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
from evograft.search.edits.policies import Policies
from evograft.search.edits.probing import MISSES_PER_BATCH, Batch, Probes, Probing

EXAMPLES = 6  # proposed at once
TIDY_STEPS = 6  # that must be left for a tidy-up to be written and tried
CRASHES = 2  # edits, after which an operator none of whose edits has run is not used again


@dataclass
class Drafts:
    probes: Probes = field(default_factory=Probes)
    queue: list[Step] = field(default_factory=list)
    held: dict[int, Draft] = field(default_factory=dict)  # stale, until their task is run again
    quoted: set[int] = field(default_factory=set)  # tasks that were proposed as examples
    tidied: bool = False


class Drafting:
    def __init__(
        self, drafts: Drafts, aggregator: Aggregator, policies: Policies, operators: Sequence[str]
    ) -> None:
        self._drafts, self._aggregator, self._policies = drafts, aggregator, policies
        self._authors = [name for name in operators if name != TIDY]
        self._reflects, self._tidies = REFLECT in operators, TIDY in operators
        self._board: Board = aggregator.board
        self._miss = MISSES_PER_BATCH if self._reflects else 1
        self.probing = Probing(drafts.probes, aggregator, policies, self._reflects, self._request)

    def _request(self, batch: Batch, artifact: Artifact) -> None:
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

    def proposed(self, step: Step, outcome: Outcome) -> list[Decision]:
        self._board.drafts -= 1
        decisions = self._take(step, outcome)
        if step.operator in self._authors:
            self._tally(step, outcome, len({each.edit for each in decisions if each.author}))
        return [*self._note_suspects(outcome), *decisions]

    def _tally(self, step: Step, outcome: Outcome, parts: int) -> None:
        record = self._board.records[step.operator]
        record.proposed += parts
        record.parts = parts if record.parts is None else (record.parts + parts) / 2
        record.price = outcome.price
        if step.operator == REFLECT:
            self.probing.plan_retests(step, parts)
        tried = 2 if outcome.rejection == "no_edit" else min(1, parts / len(step.tasks))
        for task in step.tasks:
            self.probing.count_attempt(task, tried)

    def _note_suspects(self, outcome: Outcome) -> list[Decision]:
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
        if rollout.status == "ok" and not self.probing.is_failure(rollout):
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
