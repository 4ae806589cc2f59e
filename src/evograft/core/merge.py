"""Line diffs: computing them, splitting them into separate edits, and merging them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from difflib import SequenceMatcher, unified_diff
from pathlib import PurePosixPath
from typing import NamedTuple

from evograft.core.artifact import ORIGINAL, Artifact, Diff, align
from evograft.core.prompts import EXAMPLE_START
from evograft.core.text import split_words
from evograft.core.tool_descriptions import DESCRIPTIONS_FILE

Lines = Sequence[str | None]


# Diffs and the three-way merge


class DiffHunk(NamedTuple):
    """Replaces the old lines from `start` up to `end` with `lines`."""

    start: int
    end: int
    lines: tuple[str | None, ...]


class EditHunk(NamedTuple):
    """A hunk of the text under `key`, with the numbers of the edits that it belongs to.

    A heading belongs to every edit beneath it.
    """

    key: str
    hunk: DiffHunk
    parts: frozenset[int]


class LineChange(NamedTuple):
    """The lines that were removed and added at one place of the text under `key`."""

    key: str
    removed: tuple[str, ...]
    added: tuple[str, ...]


def split_lines(text: str | None) -> Lines:
    """Split a text. An absent key is the one line None, so two edits that create it overlap."""
    if text is None:
        return [None]
    return text.split("\n") if text else []


def _join_lines(lines: Lines) -> str:
    return "\n".join(line or "" for line in lines)


def _build_artifact(texts: Mapping[str, Lines]) -> Artifact:
    return Artifact({key: _join_lines(lines) for key, lines in texts.items() if None not in lines})


def diff_lines(before: Lines, after: Lines) -> list[DiffHunk]:
    """List the hunks that turn `before` into `after`."""
    # Skipping the common prefix and suffix is quick, and keeps an appended block in one hunk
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


def diff_as_one_edit(before: Mapping[str, str], after: Mapping[str, str]) -> list[EditHunk]:
    """List the hunks that turn `before` into `after`, all as edit 0."""
    return [
        EditHunk(key, hunk, frozenset({0}))
        for key in sorted(key for key in {*before, *after} if before.get(key) != after.get(key))
        for hunk in diff_lines(split_lines(before.get(key)), split_lines(after.get(key)))
    ]


def apply_hunks(before: Artifact, hunks: Sequence[EditHunk]) -> Artifact:
    texts = {key: [*split_lines(before.get(key))] for key in {*before, *(p.key for p in hunks)}}
    for key, (start, end, lines), _ in sorted(hunks, key=lambda each: each.hunk[:2])[::-1]:
        texts[key][start:end] = lines
    return _build_artifact(texts)


def describe_hunks(before: Mapping[str, str], hunks: Sequence[EditHunk]) -> list[LineChange]:
    """List the lines that the hunks remove and add. Adjacent hunks count as one change."""
    changes: list[LineChange] = []
    previous_end = None
    for key, (start, end, lines), _ in hunks:
        removed = tuple(
            line for line in split_lines(before.get(key))[start:end] if line is not None
        )
        added = tuple(line for line in lines if line is not None)
        if previous_end == (key, start):
            last = changes.pop()
            removed, added = last.removed + removed, last.added + added
        changes.append(LineChange(key, removed, added))
        previous_end = key, end
    return changes


def list_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[LineChange]:
    """List the removed and added lines at each place where two artifacts differ."""
    before, after = align(before, after)
    return describe_hunks(before, diff_as_one_edit(before, after))


def format_diff(before: Mapping[str, str], after: Mapping[str, str]) -> str:
    """Format the difference between two artifacts as a unified diff."""
    before, after = align(before, after)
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


def three_way_merge(base: str, ours: str, theirs: str) -> str | None:
    """Apply both sides' changes to `base`. Return None if they overlap.

    Two insertions at one position both apply, ours first. A change on both sides applies once.
    """
    lines = list(split_lines(base))
    our_hunks = diff_lines(lines, split_lines(ours))
    their_hunks = [
        h
        for h in diff_lines(lines, split_lines(theirs))
        if not any(_contains_hunk(m, h) for m in our_hunks)
    ]
    if any(a.start < b.end and b.start < a.end for a in our_hunks for b in their_hunks):
        return None
    for start, end, new in sorted([*our_hunks, *their_hunks], key=lambda hunk: hunk[:2])[::-1]:
        lines[start:end] = new
    return _join_lines(lines)


def merge_artifacts(base: Artifact, ours: Artifact, theirs: Artifact) -> Artifact:
    """Make the change from `base` to `theirs` in `ours`, or none of it if any of it conflicts."""
    changes: dict[str, str | None] = {}
    versions = align(base, ours, theirs)
    for key in {*versions[0], *versions[2]}:
        old, mine, new = (each.get(key) for each in versions)
        if old == new or mine == new:
            continue
        if mine != old:
            if old is None or mine is None or new is None:
                return ours
            if (new := three_way_merge(old, mine, new)) is None:
                return ours
        changes[key] = new
        if (original := f"{ORIGINAL}/{key}") in theirs or original in base:
            changes[original] = theirs.get(original, base.get(original))
    return ours.apply(Diff(changes))


def _contains_hunk(outer: DiffHunk, inner: DiffHunk) -> bool:
    size = len(inner.lines)
    if outer[:2] != inner[:2] or not size:
        return outer == inner
    return any(outer.lines[i : i + size] == inner.lines for i in range(len(outer.lines)))


# Splitting a diff into edits

MIN_SIMILARITY = 0.3  # a passage counts as a revision of another that it is this similar to
MAX_EDITS = 32  # past this, neighbouring changes form one edit
MAX_PASSAGES = 400  # comparing more would be slow, so a larger diff stays one edit
_CODE_SUFFIXES = (
    ".py", ".sh", ".js", ".ts", ".rb", ".go", ".rs", ".c", ".cpp", ".java", ".sql", ".json",
    ".yaml", ".yml", ".toml",
)  # fmt: skip
_LIST_ITEM = re.compile(r"(?:[-*+•]|\d{1,3}[.)])\s")
_SENTENCE_END = re.compile(r"[.!?。！？][\"'”’)\]*`]*\s*$")  # noqa: RUF001
_BLOCK_START = re.compile(r"\s*(?:(`{3,}|~{3,})|<([\w-]+)(?:\s[^<>]*)?>\s*$)")
_JSON_ENTRY = re.compile(r'\s*("[^"]*"):\s*"(?:[^"\\]|\\.)*+"(,?)\s*')
_FENCE_OR_TAG = re.compile(r"(?m)^[ \t]*(?:```|~~~|</?[\w-]+(?: [^<>\n]*)?>[ \t]*$)")
_HEADING = re.compile(r"#{1,6}\s|\*\*[^*]+\*\*:?\s*$")


def split_diff(before: Artifact, after: Artifact) -> list[EditHunk]:
    """Split a difference into edits that can each be tried alone, numbered from 0.

    An edit is a list item, a paragraph or a block, with the text that it replaces wherever that
    was. Changes to code files stay in one edit, with the lines that name those files.
    """
    hunks = diff_as_one_edit(before, after)
    passages = [*_split_passages(before, after, hunks)]
    if len(passages) > MAX_PASSAGES:
        return hunks
    _join_revisions(passages)
    _join_fences_and_tags(passages)
    _join_files(passages, before)
    content = {each.root for each in passages if not each.is_formatting}
    roots = [*dict.fromkeys(each.root for each in passages if each.root in content)]
    if len(roots) < 2:
        return hunks
    count = min(MAX_EDITS, len(roots))
    number = {root: place * count // len(roots) for place, root in enumerate(roots)}
    result = []
    for place, each in enumerate(passages):
        edits = [each.root] if each.root in content else _find_introduced(passages, place, content)
        end = each.at if each.added else each.at + len(each.lines)
        hunk = DiffHunk(each.at, end, tuple(each.lines) if each.added else ())
        result.append(EditHunk(each.key, hunk, frozenset(number[root] for root in edits)))
    return result


def is_code_file(key: str) -> bool:
    return key.endswith(_CODE_SUFFIXES)


def word_similarity(one: frozenset[str], other: frozenset[str]) -> float:
    """Return the Dice coefficient of two sets of words."""
    return 2 * len(one & other) / max(1, len(one) + len(other))


@dataclass(eq=False)
class _DiffPassage:
    """A removed or added list item, paragraph or block. Joined passages form one edit."""

    key: str
    hunk: int  # the index of the hunk that it is part of
    at: int  # the old line where it starts or, if it is added, before which it goes
    lines: Lines
    added: bool
    group: _DiffPassage | None = None  # its parent in the union-find forest
    is_entry: bool = False  # a line of JSON that is an edit by itself, however like another it is
    words: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        text = "" if self.is_entry else _LIST_ITEM.sub("", self.text, count=1)
        self.words = frozenset(split_words(text))

    @property
    def text(self) -> str:
        return _join_lines(self.lines)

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
    def is_formatting(self) -> bool:
        """Whether it is a blank line, a heading or a list's lead-in, which is no edit by itself."""
        text = self.text.strip()
        leads = "\n" not in text and (bool(_HEADING.match(text)) or text.endswith(":"))
        return None not in self.lines and (not text or leads)


def _split_passages(
    before: Artifact, after: Artifact, hunks: Sequence[EditHunk]
) -> Iterator[_DiffPassage]:
    """Yield the passages in order, with each added one next to the removed one that it revises."""
    for number, (key, (start, end, lines), _) in enumerate(hunks):
        old = split_lines(before.get(key))[start:end]
        if key == DESCRIPTIONS_FILE and _has_same_entries(old, lines):
            yield from _pair_entries(key, number, start, old, lines)
            continue
        atomic = is_code_file(key) or key not in before or key not in after
        removed = []
        for block in _split_blocks(old, atomic):
            removed.append(_DiffPassage(key, number, start, block, added=False))
            start += len(block)
        added = [
            _DiffPassage(key, number, end, block, added=True)
            for block in _split_blocks(lines, atomic)
        ]
        for each in added:
            nearest = _find_most_similar(each, removed[:MAX_PASSAGES])
            while nearest and nearest in removed:
                yield removed.pop(0)
            each.at = removed[0].at if removed else end
            yield each
        yield from removed


def _has_same_entries(old: Lines, new: Lines) -> bool:
    """Whether lines of JSON differ only in their values, so that any mix of them is valid."""
    frames = [[_JSON_ENTRY.fullmatch(line or "") for line in lines] for lines in (old, new)]
    before, after = ([each and each.groups() for each in side] for side in frames)
    return all(before) and before == after


def _pair_entries(
    key: str, hunk: int, start: int, old: Lines, new: Lines
) -> Iterator[_DiffPassage]:
    for at, (line, revised) in enumerate(zip(old, new, strict=True), start):
        removed = _DiffPassage(key, hunk, at, [line], added=False, is_entry=True)
        yield removed
        yield _DiffPassage(key, hunk, at + 1, [revised], added=True, group=removed, is_entry=True)


def _split_blocks(lines: Lines, atomic: bool) -> list[Lines]:
    """Group lines into list items, paragraphs and fenced or tagged blocks, unless `atomic`."""
    if atomic:
        return [lines] if lines else []
    blocks: list[list[str | None]] = []
    closing, last = "", ""
    for line in (each or "" for each in lines):
        starts = not line.strip() or _LIST_ITEM.match(line) or _HEADING.match(line)
        continues = last.strip() and not (
            starts or _SENTENCE_END.search(last) or _HEADING.match(last)
        )
        if blocks and (closing or continues or (line[:1].isspace() and last.strip())):
            blocks[-1].append(line)
        else:
            blocks.append([line])
        last = line
        if closing:
            if line.strip().startswith(closing):
                closing, last = "", "."
        elif opened := _BLOCK_START.match(line):
            closing = opened[1] or f"</{opened[2]}>"
    return [*blocks]


def _find_most_similar(
    passage: _DiffPassage, others: Sequence[_DiffPassage], threshold: float = MIN_SIMILARITY
) -> _DiffPassage | None:
    best = max(others, key=lambda other: word_similarity(passage.words, other.words), default=None)
    return best if best and word_similarity(passage.words, best.words) >= threshold else None


def _join_revisions(passages: Sequence[_DiffPassage]) -> None:
    """Join each removed passage to the most similar added one, or else to one in its hunk."""
    added = [each for each in passages if each.added and each.words]
    previous, unmatched, claimed = None, [], set()
    for each in (each for each in passages if not each.added and each.words):
        peers = [other for other in added if other.is_formatting == each.is_formatting]
        here = [other for other in peers if (other.key, other.hunk) == (each.key, each.hunk)]
        nearest = _find_most_similar(each, here, 2 * MIN_SIMILARITY)
        if nearest := nearest or _find_most_similar(each, peers):
            each.join(nearest)
            claimed.add(nearest)
            if nearest.words == each.words and previous:  # only renumbered or moved
                each.join(previous)
        else:
            unmatched.append((each, here))
        previous = each
    for each, here in unmatched:
        free = [other for other in here if other not in claimed]
        if nearest := _find_most_similar(each, free, 0):
            each.join(nearest)
            claimed.add(nearest)


def _join_fences_and_tags(passages: Sequence[_DiffPassage]) -> None:
    """Join the passages that open or close a fence or a tag without its other end."""
    unpaired = [each for each in passages if len(_FENCE_OR_TAG.findall(each.text)) % 2]
    for each in unpaired:
        each.join(unpaired[0])


def _join_files(passages: Sequence[_DiffPassage], before: Artifact) -> None:
    """Join all changes to code, and each new, deleted or code file to the lines that name it."""
    code = [each for each in passages if is_code_file(each.key) and not each.is_entry]
    for each in code:
        each.join(code[0])
    for each in passages:
        if None in each.lines or each in code or each.key not in before:
            name = PurePosixPath(each.key).name
            for other in passages:
                if other.key == each.key or ("." in name and name in other.text):
                    other.join(each)


def _find_introduced(
    passages: Sequence[_DiffPassage], index: int, content: set[_DiffPassage]
) -> list[_DiffPassage]:
    """Find the edits that a blank line or a heading introduces: those up to the next one."""
    here = passages[index]
    near = [(i, each) for i, each in enumerate(passages) if each.hunk == here.hunk]
    following = [each for i, each in near if i > index]
    found: list[_DiffPassage] = []
    for each in following:
        if each.root in content:
            found.append(each.root)
        elif found and (
            each.words or not any(p.words and p.is_formatting for p in passages[index : index + 2])
        ):
            break
    earlier = [each.root for i, each in near if i < index and each.root in content]
    return found or earlier[-1:] or [each.root for each in passages if each.root in content]


# Composing any subset of edits

START = 0  # the author of the initial lines; edits are numbered from 1


@dataclass(eq=False)
class TrackedLine:
    """A line that is present while any of its `authors` is applied and none of its `removers`."""

    text: str | None
    authors: set[int] = field(default_factory=lambda: {START})
    removers: set[int] = field(default_factory=set)


class EditOverlaps(NamedTuple):
    """The other edits that a new edit depends on or conflicts with."""

    needs: set[int]  # edits whose lines this one changes
    rivals: set[int]  # edits that change the same lines


@dataclass
class EditComposer:
    """Holds many concurrent edits to one artifact, and builds the artifact for any subset of them.

    Every line of the start or of a live edit is stored once, in order, with the edits that add and
    remove it. An edit is merged three-way when it is added, so composing only filters the lines.
    """

    lines: dict[str, list[TrackedLine]]

    @classmethod
    def of(cls, start: Mapping[str, str]) -> EditComposer:
        return cls(
            {key: [TrackedLine(line) for line in split_lines(text)] for key, text in start.items()}
        )

    def compose(self, on: Set[int]) -> Artifact:
        """Return the artifact with exactly the edits in `on` applied."""
        return _build_artifact(
            {key: [line.text for line in self._select_lines(key, on)] for key in self.lines}
        )

    def add(
        self, before: Artifact, hunks: Sequence[EditHunk], on: Set[int]
    ) -> dict[int, EditOverlaps]:
        """Add new edits, whose `hunks` were made against `before`. Return each one's overlaps.

        `on` holds the edits in `before` that are still live. An edit that changes a line that has
        since been removed is stale, and is left out of the result.
        """
        aligned = {}
        for key in dict.fromkeys(change.key for change in hunks):
            self.lines.setdefault(key, [TrackedLine(None)])
            aligned[key] = _align_lines(split_lines(before.get(key)), self._select_lines(key, on))
        new = {edit for change in hunks for edit in change.parts}
        stale = (each for each in hunks if None in aligned[each.key][slice(*each.hunk[:2])])
        live = new.difference(*(change.parts for change in stale))
        overlaps = {edit: EditOverlaps(set(), set()) for edit in sorted(live)}
        for key, hunk, parts in hunks:
            if not (edits := parts & live):
                continue
            for line in filter(None, aligned[key][hunk.start : hunk.end]):
                for edit in edits:
                    overlaps[edit].needs.update(sorted(line.authors & on)[:1])
                    overlaps[edit].rivals.update(line.removers - new)
                line.removers.update(edits)
            position = self._find_insert_position(key, hunk, aligned[key], on)
            self.lines[key][position:position] = [
                TrackedLine(text, {*edits}) for text in hunk.lines
            ]
        return overlaps

    def remove(self, edit: int) -> None:
        for lines in self.lines.values():
            for line in lines:
                line.authors.discard(edit)
                line.removers.discard(edit)
            lines[:] = [line for line in lines if line.authors]

    def _select_lines(self, key: str, on: Set[int]) -> list[TrackedLine]:
        known = {START, *on}
        return [
            line
            for line in self.lines[key]
            if not known.isdisjoint(line.authors) and known.isdisjoint(line.removers)
        ]

    def _find_insert_position(
        self, key: str, hunk: DiffHunk, aligned: list[TrackedLine | None], on: Set[int]
    ) -> int:
        """Return the index for a hunk's new lines.

        An insertion goes after earlier ones at the same position, except that instructions stay
        above worked examples.
        """
        lines = self.lines[key]
        anchor = next(filter(None, reversed(aligned[: hunk.end])), None)
        position = lines.index(anchor) + 1 if anchor else 0
        if hunk.start == hunk.end:
            known = {START, *on}
            while position < len(lines) and known.isdisjoint(lines[position].authors):
                ahead = [line.text for line in lines[position : position + 2]]
                if _opens_example(ahead) and not _opens_example(hunk.lines):
                    break
                position += 1
        return position


def _opens_example(lines: Lines) -> bool:
    return next(filter(None, lines[:2]), "") == EXAMPLE_START.partition("\n")[0]


def _align_lines(old: Lines, current: list[TrackedLine]) -> list[TrackedLine | None]:
    """Map each old line to its tracked line, or to None if it has been removed."""
    aligned: list[TrackedLine | None] = list(current)
    for start, end, lines in reversed(diff_lines([line.text for line in current], old)):
        aligned[start:end] = [None] * len(lines)
    return aligned
