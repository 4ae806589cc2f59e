"""Takes diffs onto the board, and carries out rulings on them."""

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

REMEMBERED_REJECTIONS = 12  # shown to a reflector; more would crowd out the failures
MISSES_AFTER_COMMIT = 10  # at most: what was a duplicate of the old version may now be news
PATCH_CHARS = 4_000
_FINDINGS = {
    "failed_own_task": "the case that it was written for scored no better with it",
    "crashed": "the program that uses the text crashed with it",
    "no_room": "there is no room for it",
}
_TELLING = ("copied_answer", "private_data", "placeholder_lost", "protected_text", "too_long",
            "frozen_file", "bad_path", "invalid_skill", "unknown_key", "missing_key")  # fmt: skip
_UNJUDGED = ("outraced", "orphaned", "duplicate", "fused", "conflict")

FITS = 10  # for the model to settle on all the rollouts at once


@dataclass(frozen=True)
class ProposedDiff:
    """A diff as it arrives. `on` are the edits that made up `base`."""

    number: int
    base: Artifact
    on: frozenset[int]
    diff: Diff
    before: float = 0.0  # the reward of the first task that it was written for
    refused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    divisible: bool = True

    @classmethod
    def of(cls, step: Step, outcome: StepOutcome, diff: Diff) -> ProposedDiff:
        diff = replace(diff, author=step.operator, tasks=diff.tasks or step.tasks)
        before = step.evidence[0].reward if step.evidence else 0.0
        on, divisible = frozenset(step.note["on"]), step.operator not in (FUSE, TIDY, EXAMPLE)
        return cls(step.note["edit"], step.artifact, on, diff, before, outcome.refused, divisible)


@dataclass
class EditAggregator:
    board: Board
    version: int = 0  # how many times `dev` has moved
    numbered: int = 0  # proposals, and their parts
    tried: set[str] = field(default_factory=set)  # fingerprints that may not come again
    screened_out: set[str] = field(default_factory=set)
    rejections: list[str] = field(default_factory=list)

    def next_number(self) -> int:
        self.numbered += 1
        return self.numbered

    def admit(self, draft: ProposedDiff) -> tuple[list[Edit], list[Decision]]:
        """Merge each part of a diff in as a pending edit, or else reject that part."""
        board, base, diff = self.board, draft.base, draft.diff
        pieces = self._pieces(draft)
        count = len({part for piece in pieces for part in piece.parts})
        numbers = [draft.number, *(self.next_number() for _ in range(count - 1))]
        pieces = [each._replace(parts=frozenset(numbers[n] for n in each.parts)) for each in pieces]
        usable, decisions = {}, []
        for number in numbers:
            own = [piece for piece in pieces if number in piece.parts]
            try:
                usable[number] = self._checked(draft, own)
            except Rejected as rejection:
                decisions.append(self.refusal(number, diff.author, rejection))
        pieces = [each._replace(parts=each.parts.intersection(usable)) for each in pieces]
        overlaps = board.weave.add(base, pieces, draft.on.intersection(board.edits))
        stale = Rejected("stale", "it changes a line that has since been withdrawn")
        edits = []
        for number, found in usable.items():
            if number not in overlaps:
                self.tried.discard(_fingerprint(found))
                decisions.append(self.refusal(number, diff.author, stale))
                continue
            edits.append(edit := self._enter(number, draft, found, overlaps[number]))
            board.effects.add(number, diff.author, diff.tasks, _growth(found))
            about = edit.summary, edit.why, number, edit.author
            decisions.append(Decision("proposed", "undecided", *about, patch=edit.patch))
        for edit in edits:
            shorter = f"Edit {edit.id} adds the same, and leaves a shorter text."
            for duplicate in self._duplicates(edit.lines):
                is_settled = duplicate.accepted or board.dependants(duplicate.id)
                if duplicate.reply != edit.reply and not is_settled:
                    decisions += self.drop(duplicate, "duplicate", shorter)
        return edits, decisions

    def _pieces(self, draft: ProposedDiff) -> list[EditHunk]:
        """The parts, unless they pass the frozen layer only together."""
        base, after = draft.base, draft.base.apply(draft.diff)
        pieces = split_diff(base, after) if draft.divisible else diff_as_one_edit(base, after)
        parts = {part for piece in pieces for part in piece.parts}
        alone = (apply_hunks(base, [each for each in pieces if n in each.parts]) for n in parts)
        if len(parts) > 1 and self.board.permits(after) and not all(map(self.board.permits, alone)):
            return diff_as_one_edit(base, after)
        return pieces

    def _checked(self, draft: ProposedDiff, pieces: Sequence[EditHunk]) -> list[LineChange]:
        found = describe_hunks(draft.base, pieces)
        if not any(line.strip() for change in found for line in change.removed + change.added):
            raise Rejected("no_change", "the proposal changes nothing")
        for line in (line for change in found for line in change.added if line in draft.refused):
            raise Rejected(*draft.refused[line])
        self.board.check(apply_hunks(draft.base, pieces))
        sizes = (
            self.board.effects.edits[duplicate.id].size
            for duplicate in self._duplicates(_lines(found))
        )
        longer = any(size <= _growth(found) for size in sizes)
        if longer or _fingerprint(found) in self.tried or _repeats(draft.base, found):
            raise Rejected("duplicate", f"already tried: {_summary(found)}")
        self.tried.add(_fingerprint(found))
        return found

    def _duplicates(self, lines: tuple[str, ...]) -> list[Edit]:
        """Live edits that add just these lines. Of such edits, only the shortest is kept."""
        return [edit for edit in self.board.edits.values() if lines and edit.lines == lines]

    def _enter(
        self, number: int, draft: ProposedDiff, found: list[LineChange], overlaps: EditOverlaps
    ) -> Edit:
        board, diff, (needs, rivals) = self.board, draft.diff, overlaps
        if diff.author == TIDY:  # any of them may be why a line could go
            needs.update(draft.on & board.edits.keys())
        needs.update(*(board.edits[need].needs for need in needs))
        for rival in rivals:
            board.edits[rival].rivals.add(number)
        board.records.setdefault(diff.author, OperatorStats()).tried += 1
        board.edits[number] = Edit(
            number, diff.author, _summary(found), _patch(found), diff.reason, diff.tasks,
            draft.on.intersection(board.edits), needs, rivals, _fingerprint(found),
            adds_only=not rivals and not any(change.removed for change in found),
            removes_only=not any(change.added for change in found),
            is_example=_example(found) is not None,
            reply=draft.number, lines=_lines(found), before=draft.before,
        )  # fmt: skip
        return board.edits[number]

    def refusal(self, number: int, author: str, rejection: Rejected) -> Decision:
        """For a proposal that gets no trial."""
        if rejection.reason in _TELLING and rejection.detail:
            self.remember(rejection.detail)
        return Decision("rejected", rejection.reason, rejection.detail, "", number, author)

    def carry_out(self, rulings: Iterable[Ruling]) -> list[Decision]:
        decisions: list[Decision] = []
        for ruling in rulings:
            if (edit := self.board.edits.get(ruling.edit)) is None:
                continue  # an earlier ruling took it along
            if not ruling.accept:
                decisions += self.drop(edit, ruling.reason, ruling.evidence)
            elif not edit.accepted:
                decisions += self._accept(edit, ruling.evidence)
        return decisions

    def _accept(self, edit: Edit, evidence: str) -> list[Decision]:
        board = self.board
        needed = [board.edits[number] for number in sorted(edit.needs - board.head)]
        if board.allowed(board.head | edit.needs | {edit.id}) is None:
            return self.drop(edit, "no_room", "with the accepted edits, it breaks the frozen layer")
        decisions = []
        for each in [*needed, edit]:
            each.accepted, board.misses = True, min(board.misses, MISSES_AFTER_COMMIT)
            self._record(each).accepted += 1
            if each.takes_turns:  # it was off in the probes so far
                board.recent.clear()
            self.version += 1
            reason = evidence if each is edit else f"Edit {edit.id} builds on it."
            decisions.append(self._decision("committed", "committed", each, reason))
            beaten = f"Edit {each.id} changes the same lines and proved itself first."
            decisions += self.carry_out(
                [Ruling(rival, False, "outraced", beaten) for rival in sorted(each.rivals)]
            )
        return decisions

    def drop(self, edit: Edit, reason: str, evidence: str) -> list[Decision]:
        board = self.board
        fell = f"It builds on edit {edit.id}, which was dropped."
        above = reversed(board.dependants(edit.id))
        decisions = self.carry_out([Ruling(each.id, False, "orphaned", fell) for each in above])
        if edit.accepted:
            edit.accepted = False
            self._record(edit).accepted -= 1
            self.version += 1
            decisions.append(self._decision("reverted", "reverted", edit, evidence))
        else:
            decisions.append(self._decision("rejected", reason, edit, evidence))
        self._bar(edit, reason)
        del board.edits[edit.id]
        board.weave.remove(edit.id)
        board.passed -= board.effects.remove(edit.id)
        self._record(edit).crashed += reason == "crashed"
        for rival in edit.rivals:
            board.edits[rival].rivals.discard(edit.id)
        return decisions

    def _bar(self, edit: Edit, reason: str) -> None:
        """An edit may come back if it was never judged. It may once if a single rollout judged
        it, or if it fixed its own task: to be written again for another shows that it generalises.
        """
        effect = self.board.effects.edits[edit.id]
        was_narrow = reason in ("no_gain", "reverted") and effect.works > 0.9 and effect.harm < 0.5
        retry = (
            reason == "failed_own_task" or was_narrow
        ) and edit.fingerprint not in self.screened_out
        if retry:
            self.screened_out.add(edit.fingerprint)
        if retry or reason in ("outraced", "orphaned", "duplicate"):
            self.tried.discard(edit.fingerprint)
        if reason not in _UNJUDGED:
            self.remember(f"{edit.summary}: {_FINDINGS.get(reason) or self.measured(edit)}")

    def measured(self, edit: Edit) -> str:
        """In words for a reflector."""
        effect = self.board.effects.edits[edit.id]
        if not (trials := effect.trials):
            return "not measured yet"
        figures = f"{effect.value:+.3f} (sd {effect.spread:.3f})"
        return (
            f"it changes the mean reward by about {figures}, from {format_count(trials, 'trial')}"
        )

    def remember(self, rejection: str) -> None:
        if rejection not in self.rejections:
            self.rejections = [*self.rejections, rejection][-REMEMBERED_REJECTIONS:]

    def _record(self, edit: Edit) -> OperatorStats:
        return self.board.records.setdefault(edit.author, OperatorStats())

    def _decision(self, kind: DecisionKind, reason: str, edit: Edit, evidence: str) -> Decision:
        board = self.board
        head = None if kind == "rejected" else board.weave.compose(board.head)
        evidence = "\n".join(filter(None, [evidence, edit.why and f"Written because: {edit.why}"]))
        value = round(board.effects.edits[edit.id].value, 4)
        return Decision(
            kind, reason, edit.summary, evidence, edit.id, edit.author, value, head, edit.patch
        )


def _plain(lines: Iterable[str]) -> list[str]:
    """Lines as they read, without bullets, letter case, spacing or a closing full stop."""
    bare = (" ".join(line.casefold().split()).removeprefix("- ").rstrip(".") for line in lines)
    return [line for line in bare if line]


def _lines(found: list[LineChange]) -> tuple[str, ...]:
    prose = (change for change in found if not is_code_file(change.key))
    return tuple(f"{change.key}: {line}" for change in prose for line in _plain(change.added))


def _growth(found: list[LineChange]) -> int:
    return sum(len("".join(change.added)) - len("".join(change.removed)) for change in found)


def _fingerprint(found: list[LineChange]) -> str:
    return digest([[change.key, _plain(change.removed), _plain(change.added)] for change in found])


def _repeats(base: Artifact, found: list[LineChange]) -> bool:
    """Whether it only adds lines that are already there. In code, that can be a real change."""
    return all(
        not change.removed
        and not is_code_file(change.key)
        and set(_plain(change.added)) <= set(_plain(base.get(change.key, "").split("\n")))
        for change in found
    )


def _example(found: list[LineChange]) -> tuple[str, str] | None:
    """Its input and output, if all that the change does is add one worked example."""
    instructions, examples = split_examples(
        "\n".join(line for change in found for line in change.added)
    )
    alone = len(examples) == 1 and not instructions and not any(c.removed for c in found)
    return examples[0] if alone else None


def _summary(found: list[LineChange]) -> str:
    if len(keys := dict.fromkeys(change.key for change in found)) > 1:
        each = (f"{key}: {_summary([c for c in found if c.key == key])}" for key in keys)
        return one_line("; ".join(each), 300)
    if example := _example(found):
        return 'Add the example "{}" -> "{}"'.format(*(one_line(side, 60) for side in example))
    added = one_line(" ".join(line for change in found for line in change.added), 100)
    removed = one_line(" ".join(line for change in found for line in change.removed), 100)
    if added and removed:
        return f'Replace "{one_line(removed, 40)}" with "{added}"'
    return f'Add "{added}"' if added else f'Remove "{removed}"'


def _patch(found: list[LineChange]) -> str:
    lines = []
    for key, removed, added in found:
        lines += [f"@ {key}", *(f"-{line}" for line in removed), *(f"+{line}" for line in added)]
    return truncate("\n".join(lines), PATCH_CHARS)


def rebuild_board(aggregator: EditAggregator, past: Sequence[PastStep]) -> None:
    """Accepted and pending edits keep their numbers, and every rollout counts as evidence again."""
    board = aggregator.board
    start = board.dev
    decisions = [decision for each in past for decision in each.decisions]
    fates = {each.edit: each.kind for each in decisions if each.edit is not None}
    aggregator.numbered = max([0, *fates, *(each.step.note.get("edit", 0) for each in past)])
    drafts = [draft for each in past if (draft := _recover_diff(each))]
    for draft in drafts:
        if fates.get(draft.number) in ("proposed", "committed"):
            aggregator.admit(draft)
    committed = (number for number, fate in fates.items() if fate == "committed")
    aggregator.carry_out([Ruling(number, True) for number in committed])
    if board.dev != (dev := latest_artifact(decisions, ("committed", "reverted"), start)):
        _adopt_whole(aggregator, start, dev)
        for draft in drafts:
            if fates.get(draft.number) == "proposed":
                aggregator.admit(replace(draft, on=board.head))
    for each in past:
        step, outcome = each.step, each.outcome
        if step.note["role"] == "propose":
            board.records.setdefault(step.operator, OperatorStats()).proposed += outcome is not None
            board.drafts += outcome is None
        elif step.operator == MEASURE and outcome is None:
            board.count(step, 1)
        elif outcome and outcome.rollouts and "on" in step.note:
            board.learn(step, outcome.rollouts[0])
    board.steps = len(past)
    for _ in range(FITS):
        board.effects.fit()


def _recover_diff(past: PastStep) -> ProposedDiff | None:
    step, outcome = past.step, past.outcome
    if step.note["role"] != "propose" or not (outcome and outcome.diff):
        return None
    return replace(ProposedDiff.of(step, outcome, outcome.diff), divisible=False)


def _adopt_whole(aggregator: EditAggregator, start: Artifact, dev: Artifact) -> None:
    """The accepted edits no longer merge into `dev`, so it becomes one edit."""
    edits = aggregator.board.edits
    aggregator.carry_out([Ruling(number, False, "orphaned") for number in edits])
    diff = Diff({key: dev.get(key) for key in {*start, *dev}}, author="earlier")
    aggregator.admit(
        ProposedDiff(aggregator.next_number(), start, frozenset(), diff, divisible=False)
    )
    aggregator.carry_out([Ruling(number, True) for number in edits])
