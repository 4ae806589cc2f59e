"""Many concurrent edits to one artifact, held so that any subset of them can be switched on.

Every line that the start or a live edit wrote is kept once, in order, with the edits that remove
it. An edit is merged three-way when it is added. After that, the artifact for a subset is a filter.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from evograft.core.artifact import Artifact
from evograft.core.examples import OPENING
from evograft.core.merge import Hunk, Lines, hunks, lines_of
from evograft.core.splitting import Piece

START = 0  # the author of the start's lines; edits are numbered from 1


@dataclass(eq=False)
class Line:
    """It is shown while any of its authors is on, and none of its removers."""

    text: str | None
    authors: set[int] = field(default_factory=lambda: {START})
    removers: set[int] = field(default_factory=set)


class Overlaps(NamedTuple):
    needs: set[int]  # edits whose lines this one changes
    rivals: set[int]  # edits that change the same lines


@dataclass
class Weave:
    lines: dict[str, list[Line]]

    @classmethod
    def of(cls, start: Mapping[str, str]) -> Weave:
        return cls({key: [Line(line) for line in lines_of(text)] for key, text in start.items()})

    def compose(self, on: Set[int]) -> Artifact:
        texts = {}
        for key in self.lines:
            shown = [line.text for line in self._shown(key, on)]
            if None not in shown:
                texts[key] = "\n".join(line or "" for line in shown)
        return Artifact(texts)

    def add(self, before: Artifact, pieces: Sequence[Piece], on: Set[int]) -> dict[int, Overlaps]:
        """Weave in changes to `before`, whose parts are the numbers of new edits.

        `on` is what is still alive of the edits that made up `before`. An edit that changes a line
        that has since gone is stale, and is left out of the result.
        """
        places = {}
        for key in dict.fromkeys(piece.key for piece in pieces):
            self.lines.setdefault(key, [Line(None)])
            places[key] = _match(lines_of(before.get(key)), self._shown(key, on))
        new = {edit for piece in pieces for edit in piece.parts}
        gone = (each for each in pieces if None in places[each.key][slice(*each.hunk[:2])])
        live = new.difference(*(piece.parts for piece in gone))
        overlaps = {edit: Overlaps(set(), set()) for edit in sorted(live)}
        for key, hunk, parts in pieces:
            if not (edits := parts & live):
                continue
            for line in filter(None, places[key][hunk.start : hunk.end]):
                for edit in edits:
                    overlaps[edit].needs.update(sorted(line.authors & on)[:1])
                    overlaps[edit].rivals.update(line.removers - new)
                line.removers.update(edits)
            spot = self._spot(key, hunk, places[key], on)
            self.lines[key][spot:spot] = [Line(text, {*edits}) for text in hunk.lines]
        return overlaps

    def remove(self, edit: int) -> None:
        for lines in self.lines.values():
            for line in lines:
                line.authors.discard(edit)
                line.removers.discard(edit)
            lines[:] = [line for line in lines if line.authors]

    def _shown(self, key: str, on: Set[int]) -> list[Line]:
        known = {START, *on}
        return [
            line
            for line in self.lines[key]
            if not known.isdisjoint(line.authors) and known.isdisjoint(line.removers)
        ]

    def _spot(self, key: str, hunk: Hunk, placed: list[Line | None], on: Set[int]) -> int:
        """Where a hunk's lines go. An insertion follows those made at the same spot before it,
        except that instructions stay above worked examples.
        """
        lines = self.lines[key]
        anchor = next(filter(None, reversed(placed[: hunk.end])), None)
        spot = lines.index(anchor) + 1 if anchor else 0
        if hunk.start == hunk.end:
            known = {START, *on}
            while spot < len(lines) and known.isdisjoint(lines[spot].authors):
                ahead = [line.text for line in lines[spot : spot + 2]]
                if _opens_example(ahead) and not _opens_example(hunk.lines):
                    break
                spot += 1
        return spot


def _opens_example(lines: Lines) -> bool:
    return next(filter(None, lines[:2]), "") == OPENING.partition("\n")[0]


def _match(old: Lines, current: list[Line]) -> list[Line | None]:
    """For each old line, the line of the weave that it is, or None if that has gone."""
    placed: list[Line | None] = list(current)
    for start, end, lines in reversed(hunks([line.text for line in current], old)):
        placed[start:end] = [None] * len(lines)
    return placed
