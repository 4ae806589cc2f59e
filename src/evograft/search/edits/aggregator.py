"""Splits proposed diffs into edits on the board, and commits, reverts or rejects those edits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from evograft.core.artifact import Artifact, Diff, digest
from evograft.core.errors import Rejected
from evograft.core.merge import (
    EditHunk,
    EditOverlaps,
    LineChange,
    apply_hunks,
    describe_hunks,
    diff_as_one_edit,
    is_code_file,
    split_diff,
)
from evograft.core.prompts import split_examples
from evograft.core.steps import (
    BROKE_MUST_PASS,
    EXAMPLE,
    FUSE,
    MEASURE,
    TIDY,
    Decision,
    DecisionKind,
    PastStep,
    Step,
    StepOutcome,
    latest_artifact,
)
from evograft.core.text import format_count, one_line, truncate
from evograft.search.edits.board import Board, Edit, OperatorStats, Ruling

MAX_REJECTIONS = 12  # that are shown to a reflector: more would crowd out the failures
MAX_MISSES_AFTER_COMMIT = 10  # a proposal that duplicated the old version may now be new
PATCH_CHARS = 4_000
ERROR_CHARS = 600  # of a crash, for a reflector: both ends, since either may name the error
RECOVERY_FITS = 10  # for the effect model to converge on all the rollouts at once
_DROP_EXPLANATIONS = {
    "failed_own_task": "the case that it was written for scored no better with it",
    "crashed": "the program that uses the text crashed with it",
    "no_room": "there is no room for it",
}
_SHOWN_TO_REFLECTOR = (
    "copied_answer", "private_data", "placeholder_lost", "protected_text", "too_long",
    "frozen_file", "bad_path", "invalid_skill", "unknown_key", "missing_key", "broken_template",
)  # fmt: skip
_UNJUDGED = ("outraced", "orphaned", "duplicate")  # reasons that say nothing of an edit's effect


@dataclass(frozen=True)
class ProposedDiff:
    """An operator's diff, before it is split into edits."""

    number: int
    base: Artifact
    on: frozenset[int]  # the edits that made up `base`
    diff: Diff
    before: float = 0.0  # the reward of the first task that it was written for
    refused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # leaking lines, and why
    divisible: bool = True

    @classmethod
    def of(cls, step: Step, outcome: StepOutcome, diff: Diff) -> ProposedDiff:
        diff = replace(diff, author=step.operator, tasks=diff.tasks or step.tasks)
        before = step.evidence[0].reward if step.evidence else 0.0
        on, divisible = frozenset(step.note["on"]), step.operator not in (FUSE, TIDY, EXAMPLE)
        return cls(step.note["edit"], step.artifact, on, diff, before, outcome.refused, divisible)


@dataclass
class EditAggregator:
    """Adds edits to the board and removes them, and returns the decisions for the history."""

    board: Board
    version: int = 0  # how many times `dev` has changed
    numbered: int = 0  # the last id given to a proposal or to a part of one
    tried: set[str] = field(default_factory=set)  # fingerprints that may not be proposed again
    screened_out: set[str] = field(default_factory=set)  # those that have used their one retry
    rejections: list[str] = field(default_factory=list)  # the latest, in words for a reflector

    def next_number(self) -> int:
        self.numbered += 1
        return self.numbered

    def admit(self, proposal: ProposedDiff) -> tuple[list[Edit], list[Decision]]:
        """Add each part of a diff as a pending edit, or else reject that part."""
        board, diff = self.board, proposal.diff
        hunks = self._split(proposal)
        count = len({part for hunk in hunks for part in hunk.parts})
        numbers = [proposal.number, *(self.next_number() for _ in range(count - 1))]
        hunks = [each._replace(parts=frozenset(numbers[n] for n in each.parts)) for each in hunks]
        usable, decisions = {}, []
        for number in numbers:
            try:
                usable[number] = self._validate(proposal, [h for h in hunks if number in h.parts])
            except Rejected as rejection:
                decisions.append(self.reject(number, diff.author, rejection))
        hunks = [each._replace(parts=each.parts.intersection(usable)) for each in hunks]
        overlaps = board.weave.add(proposal.base, hunks, proposal.on.intersection(board.edits))
        stale = Rejected("stale", "it changes a line that has since been withdrawn")
        edits = []
        for number, changes in usable.items():
            if number not in overlaps:
                self.tried.discard(fingerprint_changes(changes))
                decisions.append(self.reject(number, diff.author, stale))
                continue
            edits.append(edit := self._add_edit(number, proposal, changes, overlaps[number]))
            about = edit.summary, edit.why, number, edit.author
            decisions.append(Decision("proposed", "undecided", *about, patch=edit.patch))
        for edit in edits:
            shorter = f"Edit {edit.id} adds the same, and leaves a shorter text."
            for duplicate in self._find_duplicates(edit.lines):
                is_needed = duplicate.accepted or board.dependants(duplicate.id)
                if duplicate.reply != edit.reply and not is_needed:
                    decisions += self.drop(duplicate, "duplicate", shorter)
        return edits, decisions

    def adopt(self, proposal: ProposedDiff) -> Edit:
        """Add an earlier run's diff as one edit. That run has checked it already."""
        number, base = proposal.number, proposal.base
        whole = diff_as_one_edit(base, base.apply(proposal.diff))
        hunks = [each._replace(parts=frozenset({number})) for each in whole]
        overlaps = self.board.weave.add(base, hunks, proposal.on)[number]
        edit = self._add_edit(number, proposal, describe_hunks(base, hunks), overlaps)
        self.tried.add(edit.fingerprint)
        return edit

    def _split(self, proposal: ProposedDiff) -> list[EditHunk]:
        """Split a diff into parts, unless they meet the run's constraints only together."""
        base, after = proposal.base, proposal.base.apply(proposal.diff)
        hunks = split_diff(base, after) if proposal.divisible else diff_as_one_edit(base, after)
        parts, is_valid = {part for hunk in hunks for part in hunk.parts}, self.board.is_valid
        alone = (apply_hunks(base, [each for each in hunks if n in each.parts]) for n in parts)
        if len(parts) > 1 and is_valid(after) and not all(map(is_valid, alone)):
            return diff_as_one_edit(base, after)
        return hunks

    def _validate(self, proposal: ProposedDiff, hunks: Sequence[EditHunk]) -> list[LineChange]:
        """Return one part's changes. Raise `Rejected` if it is empty, invalid or a duplicate."""
        changes = describe_hunks(proposal.base, hunks)
        if not any(line.strip() for change in changes for line in change.removed + change.added):
            raise Rejected("no_change", "the proposal changes nothing")
        for line in (line for each in changes for line in each.added if line in proposal.refused):
            raise Rejected(*proposal.refused[line])
        self.board.check(apply_hunks(proposal.base, hunks))
        effects, duplicates = self.board.effects.edits, self._find_duplicates(_added_prose(changes))
        is_no_shorter = any(effects[each.id].size <= _growth(changes) for each in duplicates)
        fingerprint = fingerprint_changes(changes)
        if is_no_shorter or fingerprint in self.tried or _only_repeats(proposal.base, changes):
            raise Rejected("duplicate", f"already tried: {summarise(changes)}")
        self.tried.add(fingerprint)
        return changes

    def _find_duplicates(self, lines: tuple[str, ...]) -> list[Edit]:
        """Return the live edits that add just these lines. Of such edits, the shortest is kept."""
        return [edit for edit in self.board.edits.values() if lines and edit.lines == lines]

    def _add_edit(
        self, number: int, proposal: ProposedDiff, changes: list[LineChange], overlaps: EditOverlaps
    ) -> Edit:
        board, diff, (needs, rivals) = self.board, proposal.diff, overlaps
        if diff.author == TIDY:  # any of them may be the reason why a line could be removed
            needs.update(proposal.on & board.edits.keys())
        needs.update(*(board.edits[need].needs for need in needs))
        for rival in rivals:
            board.edits[rival].rivals.add(number)
        board.records.setdefault(diff.author, OperatorStats()).tried += 1
        board.edits[number] = Edit(
            number, diff.author, summarise(changes), _format_patch(changes), diff.reason,
            diff.tasks, proposal.on.intersection(board.edits), needs, rivals,
            fingerprint_changes(changes),
            adds_only=not rivals and not any(change.removed for change in changes),
            removes_only=not any(change.added for change in changes),
            is_example=_find_lone_example(changes) is not None,
            reply=proposal.number, lines=_added_prose(changes), before=proposal.before,
        )  # fmt: skip
        board.effects.add(number, diff.author, diff.tasks, _growth(changes))
        return board.edits[number]

    def reject(self, number: int, author: str, rejection: Rejected) -> Decision:
        """Reject a proposal that gets no trial."""
        if rejection.reason in _SHOWN_TO_REFLECTOR and rejection.detail:
            self._remember(rejection.detail)
        return Decision("rejected", rejection.reason, rejection.detail, "", number, author)

    def apply(self, rulings: Iterable[Ruling]) -> list[Decision]:
        decisions: list[Decision] = []
        for ruling in rulings:
            if (edit := self.board.edits.get(ruling.edit)) is None:
                continue  # it was dropped along with an earlier one
            if not ruling.accept:
                decisions += self.drop(edit, ruling.reason, ruling.evidence)
            elif not edit.accepted:
                decisions += self._accept(edit, ruling.evidence)
        return decisions

    def _accept(self, edit: Edit, evidence: str) -> list[Decision]:
        """Commit an edit and those that it needs, and drop the edits that conflict with them."""
        board = self.board
        needed = [board.edits[number] for number in sorted(edit.needs - board.head)]
        if not board.is_valid(board.weave.compose(board.head | edit.needs | {edit.id})):
            return self.drop(edit, "no_room", "with the accepted edits, it breaks the frozen layer")
        decisions = []
        for each in [*needed, edit]:
            each.accepted, board.misses = True, min(board.misses, MAX_MISSES_AFTER_COMMIT)
            board.records[each.author].accepted += 1
            if each.is_exclusive:  # it was off in the minibatches so far
                board.recent.clear()
            self.version += 1
            reason = evidence if each is edit else f"Edit {edit.id} builds on it."
            decisions.append(self._decision("committed", "committed", each, reason))
            beaten = f"Edit {each.id} changes the same lines and proved itself first."
            decisions += self.apply(
                [Ruling(n, False, "outraced", beaten) for n in sorted(each.rivals)]
            )
        return decisions

    def drop(self, edit: Edit, reason: str, evidence: str) -> list[Decision]:
        """Reject or revert an edit, after the edits that need it."""
        board, stats = self.board, self.board.records[edit.author]
        orphaned = f"It builds on edit {edit.id}, which was dropped."
        dependants = reversed(board.dependants(edit.id))
        decisions = self.apply(
            [Ruling(each.id, False, "orphaned", orphaned) for each in dependants]
        )
        if edit.accepted:
            edit.accepted = False
            stats.accepted -= 1
            self.version += 1
            label = reason if reason == BROKE_MUST_PASS else "reverted"
            decisions.append(self._decision("reverted", label, edit, evidence))
        else:
            decisions.append(self._decision("rejected", reason, edit, evidence))
        if self._may_return(edit, reason):
            self.tried.discard(edit.fingerprint)
        if reason == BROKE_MUST_PASS:
            self._remember(f"{edit.summary}: {evidence} A narrower edit may avoid that.")
        elif reason not in (*_UNJUDGED, "fused", "conflict"):
            explanation = _DROP_EXPLANATIONS.get(reason) or self.describe_effect(edit)
            if reason == "crashed" and evidence:
                explanation += ": " + " ".join(truncate(evidence, ERROR_CHARS).split())
            self._remember(f"{edit.summary}: {explanation}")
        del board.edits[edit.id]
        board.weave.remove(edit.id)
        board.passed -= board.effects.remove(edit.id)
        stats.crashed += reason == "crashed"
        for rival in edit.rivals:
            board.edits[rival].rivals.discard(edit.id)
        return decisions

    def _may_return(self, edit: Edit, reason: str) -> bool:
        """Decide whether a dropped edit may be proposed again. An unjudged one always may.

        It gets one retry if a single rollout judged it, or if it fixed its source task: being
        written again for another task shows that it generalises.
        """
        effect = self.board.effects.edits[edit.id]
        was_narrow = reason in ("no_gain", "reverted") and effect.works > 0.9 and effect.harm < 0.5
        has_retry = edit.fingerprint not in self.screened_out
        if has_retry and (reason == "failed_own_task" or was_narrow):
            self.screened_out.add(edit.fingerprint)
            return True
        return reason in _UNJUDGED

    def describe_effect(self, edit: Edit) -> str:
        """Put an edit's estimated effect in words for a reflector."""
        effect = self.board.effects.edits[edit.id]
        if not effect.trials:
            return "not measured yet"
        figures = f"{effect.value:+.3f} (sd {effect.spread:.3f})"
        trials = format_count(effect.trials, "trial")
        return f"it changes the mean reward by about {figures}, from {trials}"

    def _remember(self, rejection: str) -> None:
        if rejection not in self.rejections:
            self.rejections = [*self.rejections, rejection][-MAX_REJECTIONS:]

    def _decision(self, kind: DecisionKind, reason: str, edit: Edit, evidence: str) -> Decision:
        dev = None if kind == "rejected" else self.board.dev
        evidence = "\n".join(filter(None, [evidence, edit.why and f"Written because: {edit.why}"]))
        value = round(self.board.effects.edits[edit.id].value, 4)
        return Decision(
            kind, reason, edit.summary, evidence, edit.id, edit.author, value, dev, edit.patch
        )

    def recover(self, past: Sequence[PastStep]) -> None:
        """Rebuild the board from a run's steps, when another release saved the search's state.

        Accepted and pending edits keep their ids, and every rollout counts as evidence again.
        """
        board, start = self.board, self.board.dev
        decisions = [decision for each in past for decision in each.decisions]
        kinds = {each.edit: each.kind for each in decisions if each.edit is not None}
        notes = (each.step.note.get("edit", 0) for each in past)
        self.numbered = max([self.numbered, *kinds, *notes])
        proposals = [
            replace(ProposedDiff.of(each.step, each.outcome, each.outcome.diff), divisible=False)
            for each in past
            if each.step.note["role"] == "propose" and each.outcome and each.outcome.diff
        ]
        for proposal in proposals:
            if kinds.get(proposal.number) in ("proposed", "committed"):
                self.admit(proposal)
        self.apply(  # only inherited edits are on the board although they were dropped
            Ruling(number, kind in ("committed", "kept"), "orphaned")
            for number, kind in kinds.items()
            if kind != "proposed"
        )
        if board.dev != (dev := latest_artifact(decisions, ("committed", "reverted"), start)):
            self._restart_as_one_edit(dev)
            for proposal in proposals:
                if kinds.get(proposal.number) == "proposed":
                    self.admit(replace(proposal, on=board.head))
        for each in past:
            step, outcome = each.step, each.outcome
            if step.note["role"] == "propose":
                stats = board.records.setdefault(step.operator, OperatorStats())
                stats.proposed += outcome is not None
                board.drafts += outcome is None
            elif step.operator == MEASURE and outcome is None:
                board.count_in_flight(step, 1)
            elif outcome and outcome.rollouts and "on" in step.note:
                board.observe(step, outcome.rollouts[0])
        board.steps = len(past)
        for _ in range(RECOVERY_FITS):
            board.effects.fit()

    def _restart_as_one_edit(self, dev: Artifact) -> None:
        """Replace all edits by one that gives `dev`, when the accepted ones no longer give it."""
        self.apply([Ruling(number, False, "orphaned") for number in self.board.edits])
        start = self.board.dev
        diff = Diff({key: dev.get(key) for key in {*start, *dev}}, author="earlier")
        self.admit(ProposedDiff(self.next_number(), start, frozenset(), diff, divisible=False))
        self.apply([Ruling(number, True) for number in self.board.edits])


def _normalise(lines: Iterable[str]) -> list[str]:
    """Remove bullets, letter case, extra spacing, closing full stops and blank lines."""
    bare = (" ".join(line.casefold().split()).removeprefix("- ").rstrip(".") for line in lines)
    return [line for line in bare if line]


def _added_prose(changes: list[LineChange]) -> tuple[str, ...]:
    prose = (change for change in changes if not is_code_file(change.key))
    return tuple(f"{change.key}: {line}" for change in prose for line in _normalise(change.added))


def _growth(changes: list[LineChange]) -> int:
    return sum(len("".join(change.added)) - len("".join(change.removed)) for change in changes)


def fingerprint_changes(changes: list[LineChange]) -> str:
    return digest(
        [[key, _normalise(removed), _normalise(added)] for key, removed, added in changes]
    )


def _only_repeats(base: Artifact, changes: list[LineChange]) -> bool:
    """Whether they only add lines that are already there. In code, that can be a real change."""
    return all(
        not change.removed
        and not is_code_file(change.key)
        and set(_normalise(change.added)) <= set(_normalise(base.get(change.key, "").split("\n")))
        for change in changes
    )


def _find_lone_example(changes: list[LineChange]) -> tuple[str, str] | None:
    """Return the input and the output, if the changes only add one worked example."""
    text, examples = split_examples("\n".join(line for each in changes for line in each.added))
    is_alone = len(examples) == 1 and not text and not any(each.removed for each in changes)
    return examples[0] if is_alone else None


def summarise(changes: list[LineChange]) -> str:
    if len(keys := dict.fromkeys(change.key for change in changes)) > 1:
        each = (f"{key}: {summarise([c for c in changes if c.key == key])}" for key in keys)
        return one_line("; ".join(each), 300)
    if example := _find_lone_example(changes):
        return 'Add the example "{}" -> "{}"'.format(*(one_line(side, 60) for side in example))
    added = one_line(" ".join(line for change in changes for line in change.added), 100)
    removed = one_line(" ".join(line for change in changes for line in change.removed), 100)
    if added and removed:
        return f'Replace "{one_line(removed, 40)}" with "{added}"'
    return f'Add "{added}"' if added else f'Remove "{removed}"'


def _format_patch(changes: list[LineChange]) -> str:
    lines = []
    for key, removed, added in changes:
        lines += [f"@ {key}", *(f"-{line}" for line in removed), *(f"+{line}" for line in added)]
    return truncate("\n".join(lines), PATCH_CHARS)
