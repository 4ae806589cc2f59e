"""Puts an earlier run's edits on the board of `EditSearch`, so that they are tested again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from evograft.core.artifact import Artifact, Diff
from evograft.core.merge import EditComposer, EditHunk, apply_hunks, list_changes
from evograft.core.steps import Decision
from evograft.search.edits.acceptance import CONFIDENCE, MIN_TRIALS, paired_z_score
from evograft.search.edits.aggregator import (
    MAX_REJECTIONS,
    EditAggregator,
    ProposedDiff,
    fingerprint_changes,
)
from evograft.search.edits.board import Board, Edit
from evograft.search.edits.policies import EARLY_STOP_Z, MAX_TEST_SHARE, MIN_PAIRS, Duel
from evograft.search.edits.posterior import EarlierEvidence, EditPosterior

EARLIER = "earlier"  # the author of an old edit whose operator is unknown, or is not in this run
OLD_EDIT_KEPT = "old_edit_kept"  # the reason of a decision
RETEST_CONFIDENCE = 0.99  # a P(net gain) that no inherited prior reaches without new trials
VETO_Z = -1.5  # below this z-score, the promotion test overrules the trials


@dataclass(frozen=True)
class InheritedEdit:
    """An edit of an earlier run's result.

    If it is `in_start`, its `hunks` apply to the base with the edits before it. Otherwise the
    start lacks it, and they apply to the start with the other such edits before it.
    """

    hunks: Sequence[EditHunk]
    author: str = EARLIER
    evidence: EarlierEvidence | None = None
    in_start: bool = True


@dataclass(frozen=True)
class InheritedEdits:
    """What the search takes over. `base` is the start without the old edits.

    The edits get the ids from 1, in order. `rejected` describes those that are not to be tried
    again, by their fingerprints.
    """

    base: Artifact
    edits: Sequence[InheritedEdit]
    rejected: dict[str, str]

    def versions(self) -> Iterator[tuple[InheritedEdit, Artifact, Artifact]]:
        """Yield each edit, with the artifact before it and after it."""
        before = self.base
        for edit in self.edits:
            yield edit, before, (after := apply_hunks(before, edit.hunks))
            before = after

    @property
    def held(self) -> frozenset[int]:
        """The ids of the edits that the start holds."""
        return frozenset(number for number, each in enumerate(self.edits, 1) if each.in_start)

    def add_to(self, aggregator: EditAggregator, operators: Sequence[str]) -> None:
        """Fill an empty board. Its `dev` stays the start, and trials switch old edits off."""
        board = aggregator.board
        board.weave = EditComposer.of(self.base)
        for old, before, after in self.versions():
            author = old.author if old.author in operators else EARLIER
            diff = Diff({key: after.get(key) for key in {*before, *after}}, author=author)
            number, on = aggregator.next_number(), frozenset(board.edits)
            edit = aggregator.adopt(ProposedDiff(number, before, on, diff))
            edit.summary, edit.accepted, edit.ran = f"Old edit: {edit.summary}", *[old.in_start] * 2
            board.records[author].accepted += old.in_start
            board.effects.inherit(number, old.evidence)
            # A proposal to undo it would keep it on in every trial, which test just that already.
            aggregator.tried.add(fingerprint_changes(list_changes(after, before)))
        # Rollouts with no edit on are not of the start, so they are no baseline for a promotion.
        board.promoted = bool(board.head)
        aggregator.tried.update(self.rejected)
        aggregator.rejections = [*self.rejected.values()][-MAX_REJECTIONS:]


def list_unconfirmed(board: Board) -> list[Edit]:
    """Return the pending edits, and the old ones that this run has not yet shown to help."""
    effects = board.effects.edits
    return [
        edit
        for number, edit in board.edits.items()
        if not edit.accepted or (effects[number].is_inherited and _is_in_doubt(effects[number]))
    ]


def _is_in_doubt(effect: EditPosterior) -> bool:
    return effect.pays < RETEST_CONFIDENCE or effect.trials - effect.trials_on < MIN_TRIALS


def describe_kept(board: Board) -> list[Decision]:
    """Return a decision for each old edit that the search ends with, for the log."""
    return [
        Decision("kept", OLD_EDIT_KEPT, edit.summary, effect.evidence(), number, edit.author,
                 round(effect.value, 4), patch=edit.patch)
        for number, edit in board.edits.items()
        if (effect := board.effects.edits[number]).is_inherited and edit.accepted
    ]  # fmt: skip


@dataclass(frozen=True)
class RetestDuel:
    """The promotion policy of a run with old edits, whose ids are `held` by its start.

    Such a run changes little, and dropping a useless edit gains nothing, so a short test could
    seldom confirm it. If the trials are clear, the test only has to show no loss.
    """

    held: frozenset[int]

    def pairs(self, board: Board) -> int:
        return max(Duel().pairs(board), int(MAX_TEST_SHARE * board.total_steps / 4), MIN_PAIRS)

    def confirms(self, board: Board, gains: Sequence[float], final: bool) -> bool | None:
        if (z := paired_z_score(gains)) > EARLY_STOP_Z:
            return True
        new = [board.effects.edits[number] for number in board.head - self.held]
        if final and (self.held - board.head or any(each.pays > CONFIDENCE for each in new)):
            return z > VETO_Z
        return Duel().confirms(board, gains, final)
