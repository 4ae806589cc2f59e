"""Evolve-block markers: only what lies between a pair of them may change."""

from __future__ import annotations

import re
from itertools import zip_longest

from evograft.core.errors import Rejected
from evograft.core.text import one_line

START, END = "EVOLVE-BLOCK-START", "EVOLVE-BLOCK-END"
_MARKER = re.compile(r"\W*EVOLVE[-_]BLOCK[-_](START|END)\b", re.IGNORECASE)


def is_marked(text: str) -> bool:
    return any(map(_MARKER.match, text.split("\n")))


def frozen_lines(text: str) -> list[str]:
    """The lines outside the blocks, and the markers themselves."""
    kept, opened = [], 0
    for number, line in enumerate(text.split("\n"), 1):
        marker = _MARKER.match(line)
        if marker or not opened:
            kept.append(line)
        if marker:
            if (starts := marker[1].upper() == "START") == bool(opened):
                problem = f"a second {START}" if starts else f"an {END} with no {START}"
                raise Rejected("frozen_text", f"line {number} has {problem}")
            opened = number if starts else 0
    if opened:
        raise Rejected("frozen_text", f"the {START} on line {opened} has no {END}")
    return kept


def keep_frozen(name: str, frozen: list[str], text: str) -> None:
    for old, new in zip_longest(frozen, frozen_lines(text)):
        if old != new:
            change = f"{one_line(old)!r} has to stay" if old else f"{one_line(new or '')!r} is new"
            raise Rejected(
                "frozen_text",
                f"{name} may change only between {START} and {END}, and the markers and all "
                f"other lines must be kept exactly: {change}",
            )
