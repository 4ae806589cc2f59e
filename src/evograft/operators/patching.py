"""Applies a series of edits to a text. Each may quote the original or the text as edited so far."""

from __future__ import annotations

import re
from collections.abc import Sequence
from difflib import get_close_matches
from textwrap import dedent

from evograft.core.errors import Rejected
from evograft.core.parsing import unescaped
from evograft.core.text import one_line
from evograft.operators.placing import line_quoted, with_line, with_line_after

_REPLACED, _ADDED = -1, -2
_ALIKE = (
    ("'", "\u2018", "\u2019", "&apos;", "&#39;", "&#x27;"),
    ('"', "“", "”", "&quot;", "&#34;"),
    ("-", "\u2013", "\u2014"),
    ("...", "…"),
    ("<", "&lt;"),
    (">", "&gt;"),
    ("&amp;", "&"),
)
_PATTERNS = {sign: f"(?:{'|'.join(map(re.escape, signs))})" for signs in _ALIKE for sign in signs}
_TOKEN = re.compile("|".join([*map(re.escape, _PATTERNS), r"\s+", "."]))


class Draft:
    """A text under edit. It records where in the original each of its characters came from."""

    def __init__(self, text: str) -> None:
        self.original = self.text = text
        self._origins = [*range(len(text))]

    def rewrite(self, text: str) -> None:
        """Replaces all of the text, and keeps its final line breaks."""
        self._splice(0, len(self.text.rstrip("\n")), text.strip("\n"))

    def add(self, lines: str, anchor: str = "") -> None:
        """Adds lines after the line that `anchor` quotes or, without one, in the usual place."""
        lines, number = _tidy(lines), self._line_of(anchor)
        old = self.text
        new = with_line(old, lines) if number is None else with_line_after(old, lines, number)
        grown = len(new) - len(old)
        start = _shared(old, new)
        while start and old[start - 1] == new[start - 1 + grown] and old[start - 1] != "\n":
            start -= 1  # the addition begins as the next line does
        self.text = new
        self._origins[start:start] = [_ADDED] * grown

    def _line_of(self, anchor: str) -> int | None:
        """Earlier additions below a line are passed over, so that additions keep their order."""
        number = line_quoted(self.text, anchor)
        if number is None and (was := line_quoted(self.original, anchor)) is not None:
            end = len("\n".join(self.original.split("\n")[: was + 1]))
            below = (at for at, origin in enumerate(self._origins) if origin >= end)
            number = self.text.count("\n", 0, next(below, len(self.text)))
        if number is None:
            return None
        lines = self.text.split("\n")
        position = len("\n".join(lines[: number + 1])) + 1
        while not lines[number].startswith("#") and self._origins[position : position + 1] == [
            _ADDED
        ]:
            number += 1
            position += len(lines[number]) + 1
        return number

    def replace(self, start: int, end: int, new: str) -> None:
        """Replaces a span of the present text. Removing whole lines leaves no blank line."""
        text = self.text
        opening = text.rfind("\n", 0, start) + 1
        starts_line = not text[opening:start].strip()
        if not new and starts_line and text[end : end + 1] in ("", "\n"):
            start, end = (opening, end + 1) if end < len(text) else (max(0, opening - 1), end)
        elif starts_line and new[:1].isspace():  # the new text brings its own indentation
            start = opening
        else:
            new = new.lstrip()
        self._splice(start, end, new)

    def replace_original(self, start: int, end: int, new: str) -> None:
        """Replaces a span of the original, and keeps what earlier edits did in and around it."""
        olds, news = (re.findall(r"\w+|\W", t) for t in (self.original[start:end], new.lstrip()))
        head = _shared(olds, news)
        tail = _shared(olds[head:][::-1], news[head:][::-1])
        first = start + len("".join(olds[:head]))
        last = start + len("".join(olds[: len(olds) - tail]))
        changed = "".join(news[head : len(news) - tail])
        places = [at for at, origin in enumerate(self._origins) if first <= origin < last]
        if len(places) < last - first:
            quoted = one_line(self.original[start:end])
            raise Rejected("ambiguous", f"two edits change {quoted!r}; make them one")
        if not places:
            below = (at for at, origin in enumerate(self._origins) if origin >= first)
            at = next(below, len(self.text))
            return self._splice(at, at, changed)
        span = range(places[0], places[-1] + 1)
        added = "".join(self.text[at] for at in span if self._origins[at] < 0).strip("\n")
        if not new:
            return self.replace(span.start, span.stop, added)
        return self._splice(span.start, span.stop, f"{changed}\n{added}" if added else changed)

    def _splice(self, start: int, end: int, new: str) -> None:
        self.text = self.text[:start] + new + self.text[end:]
        self._origins[start:end] = [_REPLACED] * len(new)


def replace_quoted(drafts: Sequence[Draft], old: str, new: str, keep: bool = False) -> None:
    """Replaces the one place that `old` quotes. With `keep`, `new` goes below it instead."""
    source = "\n".join(draft.original for draft in drafts)
    if not (old := old.strip()) or not (quoted := unescaped(old, source).strip()):
        raise Rejected("unreadable", "an edit does not quote the text that it changes")
    now = _places([draft.text for draft in drafts], old, quoted)
    before = now if len(now) == 1 else _places([draft.original for draft in drafts], old, quoted)
    if len(before) != 1:
        if count := len(now or before):
            raise Rejected("ambiguous", f"{one_line(old)!r} occurs {count} times; quote more")
        nearest = get_close_matches(quoted[:500], source.split("\n"), n=1, cutoff=0.3)
        hint = f"; the nearest line is {one_line(nearest[0], 200)!r}" if nearest else ""
        raise Rejected("text_not_found", f"{one_line(old)!r} is not in the text{hint}")
    ((number, start, end),) = before
    draft, new = drafts[number], _tidy(unescaped(new, source))
    text, replace = (
        (draft.text, draft.replace) if len(now) == 1 else (draft.original, draft.replace_original)
    )
    replace(start, end, f"{text[start:end]}\n{new}" if keep else new)


def _places(texts: Sequence[str], old: str, quoted: str) -> list[tuple[int, int, int]]:
    """Exact matches or, if there are none, matches up to typography, entities and spacing."""
    loose = (
        r"\s++" if token.isspace() else _PATTERNS.get(token, re.escape(token))
        for token in _TOKEN.findall(quoted)
    )
    places = []
    for pattern in (re.escape(old), "".join(loose)):
        matches = ((n, m) for n, text in enumerate(texts) for m in re.finditer(pattern, text))
        if places := [(number, *match.span()) for number, match in matches]:
            break
    return places


def _shared(one: Sequence[str], other: Sequence[str]) -> int:
    """The length of the start that two sequences have in common."""
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _tidy(lines: str) -> str:
    """Drops blank lines at both ends, and the single space that may follow a tag.

    If the closing tag is indented, the indentation is the XML's and not the text's.
    """
    lines = dedent(lines) if lines.rpartition("\n")[2].isspace() else lines
    return re.sub(r"\A(?:[ \t]*\n)+|\A (?=\S)", "", lines.rstrip())
