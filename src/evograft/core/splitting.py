"""Splits the difference between two artifacts into changes that can each be tried alone."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from evograft.core.artifact import Artifact
from evograft.core.merge import Change, Hunk, Lines, hunks, lines_of
from evograft.core.text import words

ALIKE = 0.3  # the share of their words that two passages have in common, if one revises the other
MOST_PARTS = 32  # past this, neighbouring changes are tried together
MOST_PASSAGES = 400  # removed or added: comparing more would be slow, so the change stays whole
_CODE = (
    ".py", ".sh", ".js", ".ts", ".rb", ".go", ".rs", ".c", ".cpp", ".java", ".sql", ".json",
    ".yaml", ".yml", ".toml",
)  # fmt: skip
_ITEM = re.compile(r"(?:[-*+•]|\d{1,3}[.)])\s")
_ENDS = re.compile(r"[.!?。！？][\"'”’)\]*`]*\s*$")  # noqa: RUF001
_OPENS = re.compile(r"\s*(?:(`{3,}|~{3,})|<([\w-]+)(?:\s[^<>]*)?>\s*$)")
_BRACKET = re.compile(r"(?m)^[ \t]*(?:```|~~~|</?[\w-]+(?: [^<>\n]*)?>[ \t]*$)")
_HEADING = re.compile(r"#{1,6}\s|\*\*[^*]+\*\*:?\s*$")


class Piece(NamedTuple):
    """A hunk, and the parts that it belongs to. A heading belongs to all those beneath it."""

    key: str
    hunk: Hunk
    parts: frozenset[int]


@dataclass(eq=False)
class _Passage:
    key: str
    hunk: int  # which of the key's hunks it is in
    at: int  # the old line that it starts at or, if it is added, that it goes before
    lines: Lines
    added: bool
    group: _Passage | None = None
    words: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        self.words = frozenset(words(_ITEM.sub("", self.text, count=1)))

    @property
    def text(self) -> str:
        return "\n".join(line or "" for line in self.lines)

    @property
    def root(self) -> _Passage:
        passage = self
        while passage.group:
            passage = passage.group
        return passage

    def join(self, other: _Passage) -> None:
        if self.root is not other.root:
            self.root.group = other.root

    @property
    def is_layout(self) -> bool:
        """A blank line, a heading or a list's lead-in means nothing without what follows it."""
        text = self.text.strip()
        leads = "\n" not in text and (bool(_HEADING.match(text)) or text.endswith(":"))
        return None not in self.lines and (not text or leads)


def is_code(key: str) -> bool:
    return key.endswith(_CODE)


def whole(before: Artifact, after: Artifact) -> list[Piece]:
    """The difference as one part."""
    return [
        Piece(key, hunk, frozenset({0}))
        for key in sorted(key for key in {*before, *after} if before.get(key) != after.get(key))
        for hunk in hunks(lines_of(before.get(key)), lines_of(after.get(key)))
    ]


def split(before: Artifact, after: Artifact) -> list[Piece]:
    """The difference, with its parts numbered from 0.

    A part is a list item, a paragraph or a block, with the text that it replaces wherever that
    stood. Changes to a file of code stay together, and with the lines that name the file.
    """
    undivided = whole(before, after)
    passages = [*_passages(before, after, undivided)]
    if len(passages) > MOST_PASSAGES:
        return undivided
    _join_revisions(passages)
    _join_brackets(passages)
    _join_files(passages, before)
    bodies = {each.root for each in passages if not each.is_layout}
    roots = [*dict.fromkeys(each.root for each in passages if each.root in bodies)]
    if len(roots) < 2:
        return undivided
    count = min(MOST_PARTS, len(roots))
    number = {root: place * count // len(roots) for place, root in enumerate(roots)}
    pieces = []
    for place, each in enumerate(passages):
        owners = [each.root] if each.root in bodies else _beneath(passages, place, bodies)
        end = each.at if each.added else each.at + len(each.lines)
        hunk = Hunk(each.at, end, tuple(each.lines) if each.added else ())
        pieces.append(Piece(each.key, hunk, frozenset(number[root] for root in owners)))
    return pieces


def applied(before: Artifact, pieces: Sequence[Piece]) -> Artifact:
    texts = {key: [*lines_of(before.get(key))] for key in {*before, *(p.key for p in pieces)}}
    for key, (start, end, lines), _ in sorted(pieces, key=lambda piece: piece.hunk[:2])[::-1]:
        texts[key][start:end] = lines
    kept = {key: lines for key, lines in texts.items() if None not in lines}
    return Artifact({key: "\n".join(line or "" for line in lines) for key, lines in kept.items()})


def described(before: Mapping[str, str], pieces: Sequence[Piece]) -> list[Change]:
    """The lines that these pieces remove and add, with those that touch as one change."""
    found: list[Change] = []
    reached = None
    for key, (start, end, lines), _ in pieces:
        removed = tuple(line for line in lines_of(before.get(key))[start:end] if line is not None)
        added = tuple(line for line in lines if line is not None)
        if reached == (key, start):
            last = found.pop()
            removed, added = last.removed + removed, last.added + added
        found.append(Change(key, removed, added))
        reached = key, end
    return found


def likeness(one: frozenset[str], other: frozenset[str]) -> float:
    return 2 * len(one & other) / max(1, len(one) + len(other))


def _passages(before: Artifact, after: Artifact, pieces: Sequence[Piece]) -> Iterator[_Passage]:
    """In order, with each added passage next to the removed one that it revises."""
    for number, (key, (start, end, lines), _) in enumerate(pieces):
        old = lines_of(before.get(key))[start:end]
        atomic = is_code(key) or key not in before or key not in after
        removed = []
        for block in _blocks(old, atomic):
            removed.append(_Passage(key, number, start, block, added=False))
            start += len(block)
        added = [_Passage(key, number, end, block, added=True) for block in _blocks(lines, atomic)]
        for each in added:
            nearest = _nearest(each, removed[:MOST_PASSAGES])
            while nearest and nearest in removed:
                yield removed.pop(0)
            each.at = removed[0].at if removed else end
            yield each
        yield from removed


def _blocks(lines: Lines, atomic: bool) -> list[Lines]:
    if atomic:
        return [lines] if lines else []
    blocks: list[list[str | None]] = []
    closing, last = "", ""
    for line in (each or "" for each in lines):
        starts = not line.strip() or _ITEM.match(line) or _HEADING.match(line)
        goes_on = last.strip() and not (starts or _ENDS.search(last) or _HEADING.match(last))
        if blocks and (closing or goes_on or (line[:1].isspace() and last.strip())):
            blocks[-1].append(line)
        else:
            blocks.append([line])
        last = line
        if closing:
            if line.strip().startswith(closing):
                closing, last = "", "."
        elif opened := _OPENS.match(line):
            closing = opened[1] or f"</{opened[2]}>"
    return [*blocks]


def _nearest(
    passage: _Passage, others: Sequence[_Passage], least: float = ALIKE
) -> _Passage | None:
    best = max(others, key=lambda other: likeness(passage.words, other.words), default=None)
    return best if best and likeness(passage.words, best.words) >= least else None


def _join_revisions(passages: Sequence[_Passage]) -> None:
    """A removed passage goes with the added one most like it, or else with one in its place."""
    added = [each for each in passages if each.added and each.words]
    previous, unmatched, claimed = None, [], set()
    for each in (each for each in passages if not each.added and each.words):
        peers = [other for other in added if other.is_layout == each.is_layout]
        here = [other for other in peers if (other.key, other.hunk) == (each.key, each.hunk)]
        if nearest := _nearest(each, here, 2 * ALIKE) or _nearest(each, peers):
            each.join(nearest)
            claimed.add(nearest)
            if nearest.words == each.words and previous:  # it is only renumbered or moved
                each.join(previous)
        else:
            unmatched.append((each, here))
        previous = each
    for each, here in unmatched:
        if nearest := _nearest(each, [other for other in here if other not in claimed], 0):
            each.join(nearest)
            claimed.add(nearest)


def _join_brackets(passages: Sequence[_Passage]) -> None:
    """A fence or a tag that is opened in one place is closed in another."""
    unpaired = [each for each in passages if len(_BRACKET.findall(each.text)) % 2]
    for each in unpaired:
        each.join(unpaired[0])


def _join_files(passages: Sequence[_Passage], before: Artifact) -> None:
    code = [each for each in passages if is_code(each.key)]
    for each in code:
        each.join(code[0])
    for each in passages:
        if None in each.lines or is_code(each.key) or each.key not in before:
            name = PurePosixPath(each.key).name
            for other in passages:
                if other.key == each.key or ("." in name and name in other.text):
                    other.join(each)


def _beneath(passages: Sequence[_Passage], place: int, bodies: set[_Passage]) -> list[_Passage]:
    """The parts that a blank line or a heading introduces: those up to the next of its kind."""
    here = passages[place]
    near = [(i, each) for i, each in enumerate(passages) if each.hunk == here.hunk]
    following = [each for i, each in near if i > place]
    found: list[_Passage] = []
    for each in following:
        if each.root in bodies:
            found.append(each.root)
        elif found and (
            each.words or not any(p.words and p.is_layout for p in passages[place : place + 2])
        ):
            break
    earlier = [each.root for i, each in near if i < place and each.root in bodies]
    return found or earlier[-1:] or [each.root for each in passages if each.root in bodies]
