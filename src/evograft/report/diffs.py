"""Diffs as lines to colour, cut to a size that a page can hold."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from evograft.core.merge import unified
from evograft.core.text import counted, trimmed
from evograft.engine.wording import harmless

MOST_FILES, MOST_LINES, MOST_CHARS = 40, 3_000, 120_000  # the last two are shared among files
_KINDS = {"+": "added", "-": "removed", "@": "place"}
_HEADING = re.compile(r"\A(@ .*|--- a/.*\n\+\+\+ b/.*)\n")


class Line(NamedTuple):
    kind: str
    text: str


class Change(NamedTuple):
    key: str
    status: str
    added: int
    removed: int
    lines: list[Line]


class Changes(NamedTuple):
    total: int
    shown: list[Change]


def between(before: Mapping[str, str], after: Mapping[str, str]) -> Changes:
    keys = [key for key in sorted({*before, *after}) if before.get(key) != after.get(key)]
    shown, share = [], min(len(keys), MOST_FILES)
    for key in keys[:share]:
        body = unified({"": before.get(key, "")}, {"": after.get(key, "")}).split("\n")[2:]
        status = "new" if key not in before else "deleted" if key not in after else ""
        added, removed = (sum(line.startswith(sign) for line in body) for sign in "+-")
        found = lines("\n".join(body), MOST_LINES // share, MOST_CHARS // share)
        shown.append(Change(key, status, added, removed, found))
    return Changes(len(keys), shown)


def without_key(patch: str) -> str:
    """The name of an artifact's only key tells a reader nothing."""
    return _HEADING.sub("", patch)


def lines(patch: str, most_lines: int, most_chars: int) -> list[Line]:
    every, found = harmless(patch).split("\n") if patch else [], list[Line]()
    for text in every[:most_lines]:
        if most_chars <= 0:
            break
        kind = _KINDS.get(text[:1], "same")
        spaced = f"{text[:1]} {text[1:]}" if text[:1] in ("+", "-", " ") else text
        found.append(Line(kind, trimmed(spaced, max(most_chars, 200))))
        most_chars -= len(text)
    if left := len(every) - len(found):
        found.append(Line("place", f"[... {counted(left, 'more line')} cut ...]"))
    return found
