"""What the history says about a member."""

from __future__ import annotations

from evograft.core.artifact import Artifact
from evograft.core.merge import changes
from evograft.core.notes import Note
from evograft.core.steps import Decision, Kind
from evograft.core.text import one_line, trimmed
from evograft.search.population.members import START, Member

FEEDBACK_CHARS = 400


def about(member: Member, kind: Kind, reason: str, evidence: str = "") -> Decision:
    found = member.evaluation
    metrics = ", ".join(f"{name} = {value:.10g}" for name, value in found.metrics.items())
    if len(member.rechecks) > 1:
        metrics += f" (mean of {len(member.rechecks)} further evaluations)"
    return Decision(
        kind,
        reason,
        member.summary,
        evidence
        or "\n".join(filter(None, [metrics, found.error, trimmed(found.feedback, FEEDBACK_CHARS)])),
        None if member.number == START else member.number,
        member.author,
        parent=member.parent,
        score=None if found.failure else found.score,
    )


def noted(note: Note) -> Decision:
    return Decision("noted", "noted", one_line(note.text, 200), note.text, tags=note.tags)


def in_brief(before: Artifact, after: Artifact) -> str:
    for key, removed, added in changes(before, after):
        for verb, lines in (("Write", added), ("Remove", removed)):
            if text := one_line(" ".join(lines), 100):
                return f"{verb} `{text}` in {key}"
    return "Change white space" if before != after else ""
