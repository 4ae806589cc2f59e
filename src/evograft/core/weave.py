"""Many concurrent edits to one artifact, held so that any subset of them can be switched on.

Every line that the start or a live edit wrote is kept once, in order, with the edits that remove
it. An edit is merged three-way when it is added. After that, the artifact for a subset is a filter.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from evograft.core.artifact import Artifact
from evograft.core.errors import Rejected
from evograft.core.merge import Hunk, Lines, hunks, lines_of

START = 0  # the author of the start's lines; edits are numbered from 1


@dataclass(eq=False)
class Line:
    text: str | None
    author: int = START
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

    def add(self, edit: int, before: Artifact, after: Artifact, on: Set[int]) -> Overlaps:
        """Weave in the change from `before` to `after`.

        `on` is what is still alive of the edits that made up `before`. A change to a line that
        has since gone is refused as stale.
        """
        plans = []
        for key in sorted(key for key in {*before, *after} if before.get(key) != after.get(key)):
            self.lines.setdefault(key, [Line(None)])
            old = lines_of(before.get(key))
            placed = _match(old, self._shown(key, on))
            for hunk in hunks(old, lines_of(after.get(key))):
                if None in placed[hunk.start : hunk.end]:
                    raise Rejected("stale", "it changes a line that has since been withdrawn")
                plans.append((key, hunk, placed))
        overlaps = Overlaps(set(), set())
        for key, hunk, placed in plans:
            for line in filter(None, placed[hunk.start : hunk.end]):
                overlaps.needs.update({line.author} - {START})
                overlaps.rivals.update(line.removers)
                line.removers.add(edit)
            spot = self._spot(key, hunk, placed, on)
            self.lines[key][spot:spot] = [Line(text, edit) for text in hunk.lines]
        return overlaps

    def remove(self, edit: int) -> None:
        for lines in self.lines.values():
            lines[:] = [line for line in lines if line.author != edit]
            for line in lines:
                line.removers.discard(edit)

    def _shown(self, key: str, on: Set[int]) -> list[Line]:
        return [
            line
            for line in self.lines[key]
            if (line.author in on or line.author == START) and line.removers.isdisjoint(on)
        ]

    def _spot(self, key: str, hunk: Hunk, placed: list[Line | None], on: Set[int]) -> int:
        """Where a hunk's lines go. An insertion follows those made at the same spot before it."""
        lines = self.lines[key]
        anchor = next(filter(None, reversed(placed[: hunk.end])), None)
        spot = lines.index(anchor) + 1 if anchor else 0
        if hunk.start == hunk.end:
            known = {START, *on}
            while spot < len(lines) and lines[spot].author not in known:
                spot += 1
        return spot


def _match(old: Lines, current: list[Line]) -> list[Line | None]:
    """For each old line, the line of the weave that it is, or None if that has gone."""
    placed: list[Line | None] = list(current)
    for start, end, lines in reversed(hunks([line.text for line in current], old)):
        placed[start:end] = [None] * len(lines)
    return placed
