"""The programs of a population, as the steps of an earlier release record them."""

from __future__ import annotations

from collections.abc import Sequence

from evograft.core.steps import EVALUATE, Decision, PastStep, Step
from evograft.search.population.members import START, Member


def is_written(decision: Decision, step: Step) -> bool:
    """Whether it is about a child that this step wrote, usable or not."""
    return decision.edit is not None and decision.author == step.operator


def members_of(past: Sequence[PastStep]) -> dict[int, Member]:
    """Unevaluated. A graft that had not reached the evaluator is left out, and cost nothing."""
    texts = {p.step.note["n"]: p.step.artifact for p in past if p.step.operator == EVALUATE}
    members: dict[int, Member] = {}
    for each in past:
        for it in each.decisions:
            if it.kind != "proposed" or it.edit is None:
                continue
            artifact, notes = texts.get(it.edit), {}
            if each.outcome and each.outcome.diff and is_written(it, each.step):
                artifact, notes = (
                    each.step.artifact.apply(each.outcome.diff),
                    {**each.outcome.notes},
                )
            if artifact is not None:
                parent = it.parent if it.parent in members else START
                members[it.edit] = Member(
                    it.edit, artifact, parent, it.author, it.summary, notes=notes
                )
    return members
