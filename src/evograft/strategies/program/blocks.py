"""Evolve-block markers: only what lies between a pair of them may change."""

from __future__ import annotations

import re
from itertools import zip_longest

from evograft.core.errors import Rejected
from evograft.core.text import one_line, words

START, END = "EVOLVE-BLOCK-START", "EVOLVE-BLOCK-END"
_MARKER = re.compile(r"\W*EVOLVE[-_]BLOCK[-_](START|END)\b", re.IGNORECASE)
_FILLER = re.compile(  # a blank line, or a comment that stands for the frozen text
    r"(?i)\s*+(?:(?:#|//|--|/\*)?\s*+(?:\.\.\.|…)[\w ().*/]*|(?:#|//|--|/\*).*\bunchanged\b.*)?"
)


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


def with_blocks(source: str, code: str) -> str | None:
    """`source` with the evolve blocks of `code`, if `code` holds marked blocks and nothing else.

    If it holds fewer than `source` does, each replaces the block with which it shares most words.
    """
    lines, given = source.split("\n"), code.split("\n")
    try:
        around, frozen = frozen_lines(code), frozen_lines(source)
    except Rejected:
        return None
    olds, news = _spans(lines), _spans(given)
    if not 0 < len(news) <= len(olds):
        return None
    if not all(_MARKER.match(line) or _FILLER.fullmatch(line) for line in around):
        return None
    if all(_MARKER.match(line) or not line.strip() for line in frozen) and len(news) == len(olds):
        return None  # it is the whole file
    places = olds
    if len(news) < len(olds):
        places = [_nearest(given[slice(*span)], lines, olds) for span in news]
    if len({*places}) < len(news):
        return None
    for (start, end), (first, last) in sorted(zip(places, news, strict=True), reverse=True):
        body, real, said = (
            given[first:last],
            indent_of(lines[start - 1]),
            indent_of(given[first - 1]),
        )
        if real != said and indent_of(next(filter(str.strip, body), "")) == said:
            body = [real + line.removeprefix(said) if line.strip() else line for line in body]
        lines[start:end] = body
    return "\n".join(lines)


def _spans(lines: list[str]) -> list[tuple[int, int]]:
    """Where the inside of each block starts and ends."""
    marks = [at for at, line in enumerate(lines) if _MARKER.match(line)]
    return [(start + 1, end) for start, end in zip(marks[::2], marks[1::2], strict=True)]


def _nearest(block: list[str], lines: list[str], spans: list[tuple[int, int]]) -> tuple[int, int]:
    said = set(words("\n".join(block)))
    shared = [len(said & set(words("\n".join(lines[slice(*span)])))) for span in spans]
    if shared.count(max(shared)) > 1:
        raise Rejected("ambiguous", "it is unclear which evolve block that is; give all of them")
    return spans[shared.index(max(shared))]


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def keep_frozen(name: str, frozen: list[str], text: str) -> None:
    for old, new in zip_longest(frozen, frozen_lines(text)):
        if old != new:
            change = f"{one_line(old)!r} has to stay" if old else f"{one_line(new or '')!r} is new"
            raise Rejected(
                "frozen_text",
                f"{name} may change only between {START} and {END}, and the markers and all "
                f"other lines must be kept exactly: {change}",
            )
