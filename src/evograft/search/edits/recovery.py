"""Rebuilds the board from a run's steps, when another release saved the search's state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from evograft.core.artifact import Artifact, Diff
from evograft.core.steps import MEASURE, PastStep, latest_artifact
from evograft.search.edits.aggregator import Aggregator, Draft
from evograft.search.edits.board import Record, Ruling

FITS = 10  # for the model to settle on all the rollouts at once


def rebuild(aggregator: Aggregator, past: Sequence[PastStep]) -> None:
    """Accepted and pending edits keep their numbers, and every rollout counts as evidence again."""
    board = aggregator.board
    start = board.dev
    decisions = [decision for each in past for decision in each.decisions]
    fates = {each.edit: each.kind for each in decisions if each.edit is not None}
    aggregator.numbered = max([0, *fates, *(each.step.note.get("edit", 0) for each in past)])
    drafts = [draft for each in past if (draft := _draft(each))]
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
            board.records.setdefault(step.operator, Record()).proposed += outcome is not None
            board.drafts += outcome is None
        elif step.operator == MEASURE and outcome is None:
            board.count(step, 1)
        elif outcome and outcome.rollouts and "on" in step.note:
            board.learn(step, outcome.rollouts[0])
    board.steps = len(past)
    for _ in range(FITS):
        board.effects.fit()


def _draft(past: PastStep) -> Draft | None:
    step, outcome = past.step, past.outcome
    if step.note["role"] != "propose" or not (outcome and outcome.diff):
        return None
    return replace(Draft.of(step, outcome, outcome.diff), divisible=False)


def _adopt_whole(aggregator: Aggregator, start: Artifact, dev: Artifact) -> None:
    """The accepted edits no longer merge into `dev`, so it becomes one edit."""
    edits = aggregator.board.edits
    aggregator.carry_out([Ruling(number, False, "orphaned") for number in edits])
    diff = Diff({key: dev.get(key) for key in {*start, *dev}}, author="earlier")
    aggregator.admit(Draft(aggregator.next_number(), start, frozenset(), diff, divisible=False))
    aggregator.carry_out([Ruling(number, True) for number in edits])
