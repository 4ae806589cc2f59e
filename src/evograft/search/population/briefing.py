"""What a model is told about members. Nothing private passes this point."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from evograft.core.evaluation import Evaluation
from evograft.core.text import one_line, trimmed
from evograft.search.population.archive import Choice
from evograft.search.population.members import REWRITE, Attempt, Member, Population

REMEMBERED = 6  # attempts on one parent
SHOWN_ERROR = 4_000


def condensed(evaluation: Evaluation, limit: int) -> Evaluation:
    """With everything that it says in words as one `feedback`, of at most `limit` characters."""
    said = {**evaluation.remarks, **evaluation.texts}
    for name, blob in evaluation.blobs.items():
        text = blob.decode(errors="replace")
        said[name] = f"({len(blob):,} bytes)" if "\0" in text or "\ufffd" in text else text
    parts = [f"{name}: {text}" for name, text in said.items() if name not in evaluation.private]
    parts = [part for part in (evaluation.feedback, *parts) if part]
    if sum(map(len, parts)) > limit:
        parts = [trimmed(part, max(200, limit // len(parts))) for part in parts]
    feedback = trimmed("\n".join(parts), 2 * limit) if limit else ""
    error = trimmed(evaluation.error, SHOWN_ERROR)
    return replace(evaluation, feedback=feedback, error=error, remarks={}, texts={}, blobs={})


def remember(parent: Member, summary: str, end: str, scored: bool = False) -> None:
    attempt = Attempt(f"{summary} -> {end}" if summary else end, scored)
    parent.attempts = [*(old for old in parent.attempts if old != attempt), attempt][-REMEMBERED:]


def fate(evaluation: Evaluation) -> str:
    """Its metrics, or the last line of its error."""
    if evaluation.failure:
        return one_line(evaluation.error.rpartition("\n")[2], 200)
    return evaluation.public()


def briefing(population: Population, choice: Choice) -> dict[str, Any]:
    parent, best = population[choice.parent], population[population.best].evaluation
    return {
        "objectives": {k: way for k, way in best.objectives.items() if k not in best.private},
        "whole": choice.whole or choice.operator == REWRITE,
        "metrics": parent.evaluation.public(),
        "feedback": parent.evaluation.feedback,
        "error": parent.evaluation.error,
        "notes": {**parent.notes},
        "attempts": [each.text for each in parent.attempts if choice.recall or not each.scored],
        "others": [
            {
                "metrics": fate(other.evaluation),
                "notes": {**other.notes},
                "texts": {k: v for k, v in other.artifact.items() if v != parent.artifact.get(k)},
            }
            for other in map(population.__getitem__, choice.others)
            if other.artifact != parent.artifact
        ],
        **choice.told,
    }
