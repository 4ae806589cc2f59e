"""Line differences, and the three-way merge of two texts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher, unified_diff
from typing import NamedTuple

Lines = Sequence[str | None]


class Hunk(NamedTuple):
    """Lines `start` up to `end` give way to `lines`."""

    start: int
    end: int
    lines: tuple[str | None, ...]


class Change(NamedTuple):
    key: str
    removed: tuple[str, ...]
    added: tuple[str, ...]


def lines_of(text: str | None) -> Lines:
    """An absent key is one line of its own, so that two edits that create it overlap."""
    if text is None:
        return [None]
    return text.split("\n") if text else []


def hunks(before: Lines, after: Lines) -> list[Hunk]:
    # Equal ends are set aside first. That is quick, and keeps an appended block in one piece
    # when its lines also occur earlier.
    shortest, head, tail = min(len(before), len(after)), 0, 0
    while head < shortest and before[head] == after[head]:
        head += 1
    while tail < shortest - head and before[-1 - tail] == after[-1 - tail]:
        tail += 1
    old, new = before[head : len(before) - tail], after[head : len(after) - tail]
    return [
        Hunk(head + i, head + j, tuple(new[k:m]))
        for tag, i, j, k, m in SequenceMatcher(None, old, new).get_opcodes()
        if tag != "equal"
    ]


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[Change]:
    """The lines that are removed and added, place by place."""
    found = []
    for key in sorted({*before, *after}):
        old = lines_of(before.get(key))
        for start, end, lines in hunks(old, lines_of(after.get(key))):
            removed = tuple(line for line in old[start:end] if line is not None)
            found.append(Change(key, removed, tuple(line for line in lines if line is not None)))
    return found


def merge(base: str, ours: str, theirs: str) -> str | None:
    """Both sides' changes to `base`, or None where they overlap.

    Two insertions at one spot both apply, ours first. What both sides did is done once.
    """
    lines = list(lines_of(base))
    mine = hunks(lines, lines_of(ours))
    others = [h for h in hunks(lines, lines_of(theirs)) if not any(_holds(m, h) for m in mine)]
    if any(a.start < b.end and b.start < a.end for a in mine for b in others):
        return None
    for start, end, new in sorted([*mine, *others], key=lambda hunk: hunk[:2])[::-1]:
        lines[start:end] = new
    return "\n".join(line or "" for line in lines)


def _holds(outer: Hunk, inner: Hunk) -> bool:
    size = len(inner.lines)
    if outer[:2] != inner[:2] or not size:
        return outer == inner
    return any(outer.lines[i : i + size] == inner.lines for i in range(len(outer.lines)))


def unified(before: Mapping[str, str], after: Mapping[str, str]) -> str:
    return "\n".join(
        line
        for key in sorted({*before, *after})
        for line in unified_diff(
            before.get(key, "").splitlines(),
            after.get(key, "").splitlines(),
            f"a/{key}",
            f"b/{key}",
            lineterm="",
        )
    )
