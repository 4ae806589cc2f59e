"""What a child teaches, as a note for the run's memory. Writing it takes no call."""

from __future__ import annotations

from evograft.core.merge import unified
from evograft.core.notes import IDEA, PLAN, Note
from evograft.core.text import trimmed
from evograft.search.population.briefing import fate
from evograft.search.population.members import START, Member, Population

SUCCESS, NEUTRAL, REGRESSION, FIX = "success", "neutral", "regression", "fix"
PLAN_CHARS = PATCH_CHARS = 800


def plan_of(member: Member) -> str:
    return trimmed(member.notes.get(PLAN) or member.notes.get(IDEA) or member.summary, PLAN_CHARS)


def lesson_of(population: Population, member: Member) -> list[Note]:
    """A child that failed has none."""
    if member.evaluation.failure:
        return []
    parent = population[member.parent or START]
    kind = REGRESSION if population.beats(parent.number, member.number) else NEUTRAL
    if population.beats(member.number, parent.number):
        kind = FIX if parent.evaluation.failure else SUCCESS
    lines = [
        f"Plan: {plan_of(member)}",
        f"Before: {fate(parent.evaluation)}",
        f"After: {fate(member.evaluation)}",
        trimmed(unified(parent.artifact, member.artifact), PATCH_CHARS),
    ]
    return [Note("\n".join(lines), {"kind": kind})]
