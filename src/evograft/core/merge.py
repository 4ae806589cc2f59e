"""Line diffs: computing them, splitting them into separate edits, and merging them.

Many concurrent edits to one artifact, held so that any subset of them can be switched on.

Every line that the start or a live edit wrote is kept once, in order, with the edits that remove
it. An edit is merged three-way when it is added. After that, the artifact for a subset is a filter.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from difflib import SequenceMatcher, unified_diff
from pathlib import PurePosixPath
from typing import NamedTuple

from evograft.core.artifact import Artifact
from evograft.core.prompts import EXAMPLE_START
from evograft.core.text import split_words

Lines = Sequence[str | None]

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

START = 0  # the author of the start's lines; edits are numbered from 1


class DiffHunk(NamedTuple):
    """Lines `start` up to `end` give way to `lines`."""

    start: int
    end: int
    lines: tuple[str | None, ...]


class LineChange(NamedTuple):
    key: str
    removed: tuple[str, ...]
    added: tuple[str, ...]


def split_lines(text: str | None) -> Lines:
    """An absent key is one line of its own, so that two edits that create it overlap."""
    if text is None:
        return [None]
    return text.split("\n") if text else []


def diff_lines(before: Lines, after: Lines) -> list[DiffHunk]:
    # Equal ends are set aside first. That is quick, and keeps an appended block in one piece
    # when its lines also occur earlier.
    shortest, head, tail = min(len(before), len(after)), 0, 0
    while head < shortest and before[head] == after[head]:
        head += 1
    while tail < shortest - head and before[-1 - tail] == after[-1 - tail]:
        tail += 1
    old, new = before[head : len(before) - tail], after[head : len(after) - tail]
    return [
        DiffHunk(head + i, head + j, tuple(new[k:m]))
        for tag, i, j, k, m in SequenceMatcher(None, old, new).get_opcodes()
        if tag != "equal"
    ]


def list_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[LineChange]:
    """The lines that are removed and added, place by place."""
    found = []
    for key in sorted({*before, *after}):
        old = split_lines(before.get(key))
        for start, end, lines in diff_lines(old, split_lines(after.get(key))):
            removed = tuple(line for line in old[start:end] if line is not None)
            found.append(
                LineChange(key, removed, tuple(line for line in lines if line is not None))
            )
    return found


def three_way_merge(base: str, ours: str, theirs: str) -> str | None:
    """Both sides' changes to `base`, or None where they overlap.

    Two insertions at one spot both apply, ours first. What both sides did is done once.
    """
    lines = list(split_lines(base))
    mine = diff_lines(lines, split_lines(ours))
    others = [
        h for h in diff_lines(lines, split_lines(theirs)) if not any(_holds(m, h) for m in mine)
    ]
    if any(a.start < b.end and b.start < a.end for a in mine for b in others):
        return None
    for start, end, new in sorted([*mine, *others], key=lambda hunk: hunk[:2])[::-1]:
        lines[start:end] = new
    return "\n".join(line or "" for line in lines)


def _holds(outer: DiffHunk, inner: DiffHunk) -> bool:
    size = len(inner.lines)
    if outer[:2] != inner[:2] or not size:
        return outer == inner
    return any(outer.lines[i : i + size] == inner.lines for i in range(len(outer.lines)))


def format_diff(before: Mapping[str, str], after: Mapping[str, str]) -> str:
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


class EditHunk(NamedTuple):
    """A hunk, and the parts that it belongs to. A heading belongs to all those beneath it."""

    key: str
    hunk: DiffHunk
    parts: frozenset[int]


@dataclass(eq=False)
class _DiffPassage:
    key: str
    hunk: int  # which of the key's hunks it is in
    at: int  # the old line that it starts at or, if it is added, that it goes before
    lines: Lines
    added: bool
    group: _DiffPassage | None = None
    words: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        self.words = frozenset(split_words(_ITEM.sub("", self.text, count=1)))

    @property
    def text(self) -> str:
        return "\n".join(line or "" for line in self.lines)

    @property
    def root(self) -> _DiffPassage:
        passage = self
        while passage.group:
            passage = passage.group
        return passage

    def join(self, other: _DiffPassage) -> None:
        if self.root is not other.root:
            self.root.group = other.root

    @property
    def is_layout(self) -> bool:
        """A blank line, a heading or a list's lead-in means nothing without what follows it."""
        text = self.text.strip()
        leads = "\n" not in text and (bool(_HEADING.match(text)) or text.endswith(":"))
        return None not in self.lines and (not text or leads)


def is_code_file(key: str) -> bool:
    return key.endswith(_CODE)


def diff_as_one_edit(before: Artifact, after: Artifact) -> list[EditHunk]:
    """The difference as one part."""
    return [
        EditHunk(key, hunk, frozenset({0}))
        for key in sorted(key for key in {*before, *after} if before.get(key) != after.get(key))
        for hunk in diff_lines(split_lines(before.get(key)), split_lines(after.get(key)))
    ]


def split_diff(before: Artifact, after: Artifact) -> list[EditHunk]:
    """The difference, with its parts numbered from 0.

    A part is a list item, a paragraph or a block, with the text that it replaces wherever that
    stood. Changes to a file of code stay together, and with the lines that name the file.
    """
    undivided = diff_as_one_edit(before, after)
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
        hunk = DiffHunk(each.at, end, tuple(each.lines) if each.added else ())
        pieces.append(EditHunk(each.key, hunk, frozenset(number[root] for root in owners)))
    return pieces


def apply_hunks(before: Artifact, pieces: Sequence[EditHunk]) -> Artifact:
    texts = {key: [*split_lines(before.get(key))] for key in {*before, *(p.key for p in pieces)}}
    for key, (start, end, lines), _ in sorted(pieces, key=lambda piece: piece.hunk[:2])[::-1]:
        texts[key][start:end] = lines
    kept = {key: lines for key, lines in texts.items() if None not in lines}
    return Artifact({key: "\n".join(line or "" for line in lines) for key, lines in kept.items()})


def describe_hunks(before: Mapping[str, str], pieces: Sequence[EditHunk]) -> list[LineChange]:
    """The lines that these pieces remove and add, with those that touch as one change."""
    found: list[LineChange] = []
    reached = None
    for key, (start, end, lines), _ in pieces:
        removed = tuple(
            line for line in split_lines(before.get(key))[start:end] if line is not None
        )
        added = tuple(line for line in lines if line is not None)
        if reached == (key, start):
            last = found.pop()
            removed, added = last.removed + removed, last.added + added
        found.append(LineChange(key, removed, added))
        reached = key, end
    return found


def word_similarity(one: frozenset[str], other: frozenset[str]) -> float:
    return 2 * len(one & other) / max(1, len(one) + len(other))


def _passages(
    before: Artifact, after: Artifact, pieces: Sequence[EditHunk]
) -> Iterator[_DiffPassage]:
    """In order, with each added passage next to the removed one that it revises."""
    for number, (key, (start, end, lines), _) in enumerate(pieces):
        old = split_lines(before.get(key))[start:end]
        atomic = is_code_file(key) or key not in before or key not in after
        removed = []
        for block in _blocks(old, atomic):
            removed.append(_DiffPassage(key, number, start, block, added=False))
            start += len(block)
        added = [
            _DiffPassage(key, number, end, block, added=True) for block in _blocks(lines, atomic)
        ]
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
    passage: _DiffPassage, others: Sequence[_DiffPassage], least: float = ALIKE
) -> _DiffPassage | None:
    best = max(others, key=lambda other: word_similarity(passage.words, other.words), default=None)
    return best if best and word_similarity(passage.words, best.words) >= least else None


def _join_revisions(passages: Sequence[_DiffPassage]) -> None:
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


def _join_brackets(passages: Sequence[_DiffPassage]) -> None:
    """A fence or a tag that is opened in one place is closed in another."""
    unpaired = [each for each in passages if len(_BRACKET.findall(each.text)) % 2]
    for each in unpaired:
        each.join(unpaired[0])


def _join_files(passages: Sequence[_DiffPassage], before: Artifact) -> None:
    code = [each for each in passages if is_code_file(each.key)]
    for each in code:
        each.join(code[0])
    for each in passages:
        if None in each.lines or is_code_file(each.key) or each.key not in before:
            name = PurePosixPath(each.key).name
            for other in passages:
                if other.key == each.key or ("." in name and name in other.text):
                    other.join(each)


def _beneath(
    passages: Sequence[_DiffPassage], place: int, bodies: set[_DiffPassage]
) -> list[_DiffPassage]:
    """The parts that a blank line or a heading introduces: those up to the next of its kind."""
    here = passages[place]
    near = [(i, each) for i, each in enumerate(passages) if each.hunk == here.hunk]
    following = [each for i, each in near if i > place]
    found: list[_DiffPassage] = []
    for each in following:
        if each.root in bodies:
            found.append(each.root)
        elif found and (
            each.words or not any(p.words and p.is_layout for p in passages[place : place + 2])
        ):
            break
    earlier = [each.root for i, each in near if i < place and each.root in bodies]
    return found or earlier[-1:] or [each.root for each in passages if each.root in bodies]


@dataclass(eq=False)
class TrackedLine:
    """It is shown while any of its authors is on, and none of its removers."""

    text: str | None
    authors: set[int] = field(default_factory=lambda: {START})
    removers: set[int] = field(default_factory=set)


class EditOverlaps(NamedTuple):
    needs: set[int]  # edits whose lines this one changes
    rivals: set[int]  # edits that change the same lines


@dataclass
class EditComposer:
    lines: dict[str, list[TrackedLine]]

    @classmethod
    def of(cls, start: Mapping[str, str]) -> EditComposer:
        return cls(
            {key: [TrackedLine(line) for line in split_lines(text)] for key, text in start.items()}
        )

    def compose(self, on: Set[int]) -> Artifact:
        texts = {}
        for key in self.lines:
            shown = [line.text for line in self._shown(key, on)]
            if None not in shown:
                texts[key] = "\n".join(line or "" for line in shown)
        return Artifact(texts)

    def add(
        self, before: Artifact, pieces: Sequence[EditHunk], on: Set[int]
    ) -> dict[int, EditOverlaps]:
        """Weave in changes to `before`, whose parts are the numbers of new edits.

        `on` is what is still alive of the edits that made up `before`. An edit that changes a line
        that has since gone is stale, and is left out of the result.
        """
        places = {}
        for key in dict.fromkeys(piece.key for piece in pieces):
            self.lines.setdefault(key, [TrackedLine(None)])
            places[key] = _match(split_lines(before.get(key)), self._shown(key, on))
        new = {edit for piece in pieces for edit in piece.parts}
        gone = (each for each in pieces if None in places[each.key][slice(*each.hunk[:2])])
        live = new.difference(*(piece.parts for piece in gone))
        overlaps = {edit: EditOverlaps(set(), set()) for edit in sorted(live)}
        for key, hunk, parts in pieces:
            if not (edits := parts & live):
                continue
            for line in filter(None, places[key][hunk.start : hunk.end]):
                for edit in edits:
                    overlaps[edit].needs.update(sorted(line.authors & on)[:1])
                    overlaps[edit].rivals.update(line.removers - new)
                line.removers.update(edits)
            spot = self._spot(key, hunk, places[key], on)
            self.lines[key][spot:spot] = [TrackedLine(text, {*edits}) for text in hunk.lines]
        return overlaps

    def remove(self, edit: int) -> None:
        for lines in self.lines.values():
            for line in lines:
                line.authors.discard(edit)
                line.removers.discard(edit)
            lines[:] = [line for line in lines if line.authors]

    def _shown(self, key: str, on: Set[int]) -> list[TrackedLine]:
        known = {START, *on}
        return [
            line
            for line in self.lines[key]
            if not known.isdisjoint(line.authors) and known.isdisjoint(line.removers)
        ]

    def _spot(
        self, key: str, hunk: DiffHunk, placed: list[TrackedLine | None], on: Set[int]
    ) -> int:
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
    return next(filter(None, lines[:2]), "") == EXAMPLE_START.partition("\n")[0]


def _match(old: Lines, current: list[TrackedLine]) -> list[TrackedLine | None]:
    """For each old line, the line of the weave that it is, or None if that has gone."""
    placed: list[TrackedLine | None] = list(current)
    for start, end, lines in reversed(diff_lines([line.text for line in current], old)):
        placed[start:end] = [None] * len(lines)
    return placed
