"""What a run takes over from an earlier one, and what became of the old edits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from evograft.core.artifact import Artifact
from evograft.core.merge import describe_hunks, split_lines
from evograft.core.serialization import from_json_data
from evograft.core.steps import Decision
from evograft.core.text import one_line
from evograft.engine.earlier_splits import AncestorSplit
from evograft.search.edits.aggregator import summarise
from evograft.search.edits.inherited import InheritedEdits
from evograft.storage.journal import Journal

INHERITANCE = "inheritance"  # the name of a fact
SHOWN_EDITS = 8  # of each outcome, in the summary


@dataclass(frozen=True)
class Inheritance:
    """All that a run needs of the run in `source`. Its own journal keeps it, for a resume.

    `given` is what the user's file or argument held. `start` is that too, unless it was only the
    earlier run's start: it is then the earlier result.
    """

    source: str
    given: Artifact
    start: Artifact
    splits: Sequence[AncestorSplit]
    search: InheritedEdits
    is_retested: bool  # the method tests the old edits again


@dataclass(frozen=True)
class OldEdit:
    """An edit of the earlier result, by its id in this run, and whether this result has it."""

    edit: int
    summary: str
    outcome: Literal["kept", "rewritten", "dropped"]


def read_inheritance(journal: Journal) -> Inheritance | None:
    with journal.parsing("what it took from the earlier run"):
        saved = journal.fact(INHERITANCE)
        return from_json_data(Inheritance, saved) if saved else None


def until_promoted(history: Sequence[Decision]) -> Sequence[Decision]:
    """Return the decisions that led to the result. Later ones were not confirmed."""
    return history[: max((n for n, d in enumerate(history) if d.kind == "promoted"), default=0)]


def describe_origin(
    journal: Journal, history: Sequence[Decision], result: Artifact
) -> dict[str, Any]:
    """Return the fields of `Result` that are about the earlier run, as JSON."""
    if not (inheritance := read_inheritance(journal)):
        return {}
    edits = _find_old_edits(inheritance.search, history, result) if inheritance.is_retested else ()
    return {"from_run": inheritance.source, "old_edits": [*map(vars, edits)]}


def _find_old_edits(
    inherited: InheritedEdits, history: Sequence[Decision], result: Artifact
) -> Iterator[OldEdit]:
    moves = {d.edit: d.kind for d in until_promoted(history) if d.kind in ("committed", "reverted")}
    lines = {key: {*split_lines(text)} for key, text in result.items()}
    for number, (old, before, _) in enumerate(inherited.versions(), 1):
        summary = summarise(changes := describe_hunks(before, old.hunks))
        added = ((key, line) for key, _, new in changes for line in new if line.strip())
        if moves.get(number, "committed" if old.in_start else "reverted") == "reverted":
            yield OldEdit(number, summary, "dropped")
        elif all(line in lines.get(key, ()) for key, line in added):
            yield OldEdit(number, summary, "kept")
        else:
            yield OldEdit(number, summary, "rewritten")


def old_edit_rows(source: str | None, edits: Sequence[OldEdit]) -> Iterator[tuple[str, str]]:
    """Yield the summary's rows on the earlier run."""
    by_outcome = {
        outcome: those
        for outcome in ("kept", "rewritten", "dropped")
        if (those := [each for each in edits if each.outcome == outcome])
    }
    counts = ", ".join(f"{len(those)} {outcome}" for outcome, those in by_outcome.items())
    if source:
        yield "From", f"{source}. Its edits: {counts}" if counts else source
    for outcome, those in by_outcome.items():
        for each in those[:SHOWN_EDITS]:
            yield outcome.capitalize(), f"#{each.edit} {one_line(each.summary, 110)}"
        if len(those) > SHOWN_EDITS:
            yield outcome.capitalize(), f"and {len(those) - SHOWN_EDITS:,} more, in --json"
