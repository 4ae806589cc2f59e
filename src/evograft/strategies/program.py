"""The strategy for source code: evolve blocks, SEARCH/REPLACE edits and whole files."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from itertools import zip_longest
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from evograft.core.artifact import Artifact, Diff, align
from evograft.core.errors import InputError, Rejected, check_number
from evograft.core.parsing import (
    CodeFence,
    find_fences,
    is_fence,
    parse_module,
    read_file_name,
    split_reasoning,
)
from evograft.core.paths import check_new_file, matches_patterns
from evograft.core.text import as_list, one_line, split_words
from evograft.dataloader.source import SourceSnapshot
from evograft.strategies.text import DEFAULT_GROWTH, MAX_CHARS, check_size


class Program:
    """Evolves source code, as in `Program(Path("sort.py").read_text(), name="sort.py")`.

    Args:
        source: One file's text, or a mapping of a folder's file names to their texts.
        name: The name of a single file.
        frozen: Patterns of the files that may not be changed or added.
        enforce_blocks: If any file has evolve-block markers, allow changes only inside the blocks,
            and no new files.
        max_chars: The limit on the total size. By default, twice the start plus 20,000 characters.
    """

    def __init__(
        self,
        source: str | Mapping[str, str],
        *,
        name: str = "program.py",
        frozen: Iterable[str] = (),
        enforce_blocks: bool = True,
        max_chars: int | None = None,
        _untracked: Collection[str] = (),
    ) -> None:
        self.is_folder = not isinstance(source, str)
        self._start = Artifact({name: source} if isinstance(source, str) else source)
        self._patterns, self._untracked = as_list(frozen), _untracked
        for file in self._start:
            if (path := PurePosixPath(file)).is_absolute() or ".." in path.parts or not path.name:
                raise InputError(f"{file!r} must be a file's name within the program's folder.")
        size = self._start.size
        self.max_chars = (
            min(2 * size + DEFAULT_GROWTH, MAX_CHARS) if max_chars is None else max_chars
        )
        check_number("max_chars", self.max_chars, 1, MAX_CHARS, whole=True)
        if size > MAX_CHARS:
            raise InputError(
                f"The program has {size:,} characters, past the limit of {MAX_CHARS:,}. "
                "Freeze the files that need not change."
            )
        if size > self.max_chars:
            raise InputError(
                f"The start has {size:,} characters, more than the cap of {self.max_chars:,}, so "
                "every child would be rejected. Raise max_chars, or max_code_length in a config."
            )
        self.enforced = enforce_blocks and any(map(_has_markers, self._start.values()))
        self._frozen = {
            file: self._read_frozen_lines(file) for file in self._start if self.enforced
        }
        self.identity = f"Program(enforce_blocks={self.enforced}, frozen={self._patterns})"

    def _read_frozen_lines(self, file: str) -> list[str]:
        try:
            return _list_frozen_lines(self._start[file])
        except Rejected as fault:
            raise InputError(f"In {file}, {fault.detail}. Markers come in pairs.") from None

    def initial(self) -> Mapping[str, str]:
        return self._start

    def render(self, artifact: Artifact) -> Any:
        return dict(artifact) if self.is_folder else next(iter(artifact.values()))

    def to_diff(self, artifact: Artifact, reply: Any) -> Diff:
        text = split_reasoning(str(reply))[0]
        if len(text) > 2 * MAX_CHARS:
            raise Rejected("too_long", f"the reply is over {2 * MAX_CHARS:,} characters")
        texts = apply_reply(artifact, text, folder=self.is_folder)
        changes = {name: new for name, new in texts.items() if new != artifact.get(name)}
        lines = [
            each for each in read_preamble(text).split("\n") if each.strip("#*`: \r") not in texts
        ]
        return Diff(changes, one_line("\n".join(lines) or read_preamble(text), 200))

    def check(self, artifact: Artifact) -> None:
        check_size(artifact, self.max_chars)
        for file, text in artifact.items():
            if text == self._start.get(file):
                continue
            if file not in self._start:
                self._check_new(file, artifact)
            if file in self._untracked or matches_patterns(file, self._patterns):
                raise Rejected("frozen_text", f"{file} is frozen")
            if self.enforced:
                _check_frozen_lines(file, self._frozen[file], text)

    def _check_new(self, file: str, artifact: Artifact) -> None:
        if self.enforced or not self.is_folder:
            raise Rejected("frozen_text", f"no file may be added, and there is no {file!r}")
        check_new_file(file, artifact)


class RepositoryProgram(Program):
    """The rules of `Program`, for versions that hold only the files that they change."""

    def __init__(self, source: SourceSnapshot, **options: Any) -> None:
        has_markers = (name for name, (data, _) in source.files.items() if b"EVOLVE" in data)
        texts = {name: source.read_editable(name) or "" for name in has_markers}
        self._marked = {name: text for name, text in texts.items() if _has_markers(text)}
        self._source = source
        self._options = {"frozen": source.frozen, "_untracked": source.untracked, **options}
        super().__init__(self._marked, **self._options)

    def initial(self) -> Mapping[str, str]:
        return self._source.texts

    def check(self, artifact: Artifact) -> None:
        before, after = align(self._source.texts, artifact)
        for name in after.keys() - before.keys():
            check_new_file(name, self._source.files)
        if (size := sum(map(len, before.values()))) > MAX_CHARS:
            raise Rejected("too_long", f"the changed files have {size:,} characters in all")
        Program(self._marked | {**before}, **self._options).check(
            Artifact(self._marked | {**after})
        )


# Evolve blocks: only the lines between a pair of markers may change

BLOCK_START, BLOCK_END = "EVOLVE-BLOCK-START", "EVOLVE-BLOCK-END"
_MARKER = re.compile(r"\W*EVOLVE[-_]BLOCK[-_](START|END)\b", re.IGNORECASE)
_FILLER = re.compile(  # a blank line, or a comment that stands for the frozen text
    r"(?i)\s*+(?:(?:#|//|--|/\*)?\s*+(?:\.\.\.|…)[\w ().*/]*|(?:#|//|--|/\*).*\bunchanged\b.*)?"
)


def _has_markers(text: str) -> bool:
    return any(map(_MARKER.match, text.split("\n")))


def _list_frozen_lines(text: str) -> list[str]:
    """List the lines outside the evolve blocks, including the markers."""
    kept, opened = [], 0
    for number, line in enumerate(text.split("\n"), 1):
        marker = _MARKER.match(line)
        if marker or not opened:
            kept.append(line)
        if marker:
            if (starts := marker[1].upper() == "START") == bool(opened):
                problem = (
                    f"a second {BLOCK_START}" if starts else f"an {BLOCK_END} with no {BLOCK_START}"
                )
                raise Rejected("frozen_text", f"line {number} has {problem}")
            opened = number if starts else 0
    if opened:
        raise Rejected("frozen_text", f"the {BLOCK_START} on line {opened} has no {BLOCK_END}")
    return kept


def _check_frozen_lines(name: str, frozen: list[str], text: str) -> None:
    for old, new in zip_longest(frozen, _list_frozen_lines(text)):
        if old != new:
            change = f"{one_line(old)!r} has to stay" if old else f"{one_line(new or '')!r} is new"
            raise Rejected(
                "frozen_text",
                f"{name} may change only between {BLOCK_START} and {BLOCK_END}, and the markers "
                f"and all other lines must be kept exactly: {change}",
            )


def _splice_blocks(source: str, code: str) -> str | None:
    """Put the evolve blocks of `code` into `source`. Return None unless `code` is only blocks.

    If `code` has fewer blocks than `source`, each replaces the one that shares most words with it.
    """
    lines, given = source.split("\n"), code.split("\n")
    try:
        around, frozen = _list_frozen_lines(code), _list_frozen_lines(source)
    except Rejected:
        return None
    old_spans, new_spans = _find_block_spans(lines), _find_block_spans(given)
    if not 0 < len(new_spans) <= len(old_spans):
        return None
    if not all(_MARKER.match(line) or _FILLER.fullmatch(line) for line in around):
        return None
    is_only_blocks = all(_MARKER.match(line) or not line.strip() for line in frozen)
    if is_only_blocks and len(new_spans) == len(old_spans):
        return None  # it is the whole file
    places = old_spans
    if len(new_spans) < len(old_spans):
        places = [_match_block(given[slice(*span)], lines, old_spans) for span in new_spans]
    if len({*places}) < len(new_spans):
        return None
    for (start, end), (first, last) in sorted(zip(places, new_spans, strict=True), reverse=True):
        body = given[first:last]
        indent, given_indent = _get_indent(lines[start - 1]), _get_indent(given[first - 1])
        if indent != given_indent == _get_first_indent(body):
            body = _reindent(body, given_indent, indent)
        lines[start:end] = body
    return "\n".join(lines)


def _find_block_spans(lines: list[str]) -> list[tuple[int, int]]:
    """List the line ranges inside the evolve blocks."""
    marks = [at for at, line in enumerate(lines) if _MARKER.match(line)]
    return [(start + 1, end) for start, end in zip(marks[::2], marks[1::2], strict=True)]


def _match_block(
    block: list[str], lines: list[str], spans: list[tuple[int, int]]
) -> tuple[int, int]:
    words = set(split_words("\n".join(block)))
    shared = [len(words & set(split_words("\n".join(lines[slice(*span)])))) for span in spans]
    if shared.count(max(shared)) > 1:
        raise Rejected("ambiguous", "it is unclear which evolve block that is; give all of them")
    return spans[shared.index(max(shared))]


def _get_indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _get_first_indent(lines: list[str]) -> str:
    return _get_indent(next(filter(str.strip, lines), ""))


def _reindent(lines: list[str], cut: str, add: str) -> list[str]:
    return [add + line.removeprefix(cut) if line.strip() else line for line in lines]


# Applying a reply

MAX_BLOCKS = 200
_NAME_FILES = "put each file's name alone on the line before its block"


def apply_reply(texts: Mapping[str, str], reply: str, *, folder: bool) -> dict[str, str]:
    """Return `texts` with a reply's SEARCH/REPLACE blocks and whole files applied.

    Raise `Rejected` if any part of the reply cannot be applied.
    """
    edits = [*_parse_search_replace(reply.replace("\r\n", "\n").split("\n"))]
    blocks = [each for each in find_fences(reply) if _may_be_a_file(each)]
    if len(edits) + len(blocks) > MAX_BLOCKS:
        raise Rejected("too_long", f"the reply has more than {MAX_BLOCKS} blocks")
    result = dict(texts)
    for label, old, new in edits:
        name = read_file_name(label, result) if folder else None
        if old:
            _apply_search_replace(
                result, [name] if name and name in result else [*result], old, new
            )
        elif name and not result.get(name):
            result[name] = _match_blank_lines("", "\n".join(new))
        else:
            raise Rejected("unreadable", "SEARCH is empty; it must quote the lines to replace")
    files = _find_named_files(blocks, texts, bool(edits)) if folder else {}
    if blocks and not edits and not files:
        names = (
            [name for name in texts if _has_markers(texts[name])] if len(texts) > 1 else [*texts]
        )
        if len(texts) > 1 and not (len(names) == 1 and any(_has_markers(b.body) for b in blocks)):
            raise Rejected("unreadable", _NAME_FILES)
        files = {name: _choose_program(blocks, texts[name]) for name in names}
    if not edits and not files:
        raise Rejected("unreadable", f"no edit or fenced program in {one_line(reply)!r}")
    for name, code in files.items():
        if result.get(name) != texts.get(name):
            raise Rejected("unreadable", f"give {name} as SEARCH/REPLACE blocks or whole, not both")
        before = texts.get(name, "")
        result[name] = _splice_blocks(before, code) or _match_blank_lines(before, code)
    return result


def read_preamble(reply: str) -> str:
    """Return what the model wrote before its code."""
    return re.split(f"```|{SEARCH}", reply, maxsplit=1)[0].strip()


# Whole files in fenced blocks

_NON_FILE_LANGUAGES = ("diff", "patch", "console", "output")
_NON_PROGRAM_LANGUAGES = ("sh", "bash", "shell", "zsh", "math", "latex")
_DEFINED = re.compile(
    r"(?m)^(?:(?:pub|export|async|static) )*+(?:(?:def|class|fn|func|function|struct|import|from"
    r"|const|let|var|#include) +<?([\w.]+)|(\w+) ?=|(?:\w++[ *]++)++(\w+)\()"
)
_PATH_LABEL = re.compile(r"\w+/[\w/-]+(?: [\w/-]+){1,2}\.[a-z]{1,4}")
_WHOLE_PROGRAM_LABEL = re.compile(
    r"(?i)\b(?:full|complete|whole|entire|final|corrected)\b"
    r"(?:\W*$|(?: \w+)? (?:program|code|file|version|solution|implementation|script)\b)"
)
_FRAGMENT_LABEL = re.compile(
    r"(?i)\b(?:tests?|check|usage|example|run it|snippet|formula|idea|sketch|pseudocode"
    r"|before|original|old|key)\b"
)


def _may_be_a_file(block: CodeFence) -> bool:
    is_commentary = block.language in _NON_FILE_LANGUAGES or has_search_replace(block.body)
    return bool(block.body.strip()) and not is_commentary


def _find_named_files(
    blocks: list[CodeFence], texts: Mapping[str, str], is_edited: bool
) -> dict[str, str]:
    """Map file names to the blocks that they label. Unlabelled blocks are only illustrations."""
    names = [read_file_name(block.label, texts, block.info) for block in blocks]
    files = {name: block.body for block, name in zip(blocks, names, strict=True) if name}
    if len(files) < len([*filter(None, names)]):
        raise Rejected("unreadable", "give each file once")
    others = (b for b, name in zip(blocks, names, strict=True) if not name)
    labels = [block.label for block in others if block.language not in _NON_PROGRAM_LANGUAGES]
    for label in labels:  # a path with a space is read as no name, and would be left out
        if _PATH_LABEL.fullmatch(path := label[:500].strip("#*`: ")):
            check_new_file(path, texts)
    if files and not is_edited and any(name in label for label in labels for name in texts):
        raise Rejected("unreadable", _NAME_FILES)
    return files


def _choose_program(blocks: list[CodeFence], source: str) -> str:
    """Return the block that is the new program, not a formula, snippet, test or quotation."""
    defined, known = _find_defined_names(source), set(split_words(source))
    is_python = _is_valid_python(source)

    def rank(block: CodeFence) -> tuple[float, ...]:
        code, label = block.body.strip(), block.label[-200:]
        label_score = bool(_WHOLE_PROGRAM_LABEL.search(label)) - bool(_FRAGMENT_LABEL.search(label))
        return (
            block.language not in _NON_PROGRAM_LANGUAGES,
            _has_markers(code) and _has_markers(source),
            code not in source,
            is_python and _is_valid_python(block.body),
            label_score > 0,
            len(defined & _find_defined_names(block.body)),
            label_score,
            not any(code in other.body and code != other.body.strip() for other in blocks),
            2 * len(known & set(split_words(code))) >= len(known),
        )

    parts = [block.body for block in blocks if _splice_blocks(source, block.body)]
    if len(parts) == len(blocks) > 1 and _splice_blocks(source, joined := "\n".join(parts)):
        return joined  # one fence for each evolve block
    return max(blocks, key=rank).body if len(blocks) > 1 else blocks[0].body


def _find_defined_names(code: str) -> set[str]:
    """Return the names that the code defines or imports at top level, in any common language."""
    return {"".join(groups) for groups in _DEFINED.findall(code)}


def _is_valid_python(code: str) -> bool:
    try:
        parse_module(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _match_blank_lines(old: str, new: str) -> str:
    """Give `new` the leading and trailing line breaks of `old`, which a fence cannot show."""
    if not old.strip("\n"):
        return new.strip("\n") + "\n"
    return old[: -len(old.lstrip("\n"))] + new.strip("\n") + old[len(old.rstrip("\n")) :]


# SEARCH/REPLACE blocks

SEARCH, DIVIDER, REPLACE = "<<<<<<< SEARCH", "=======", ">>>>>>> REPLACE"
_SEARCH_LINE = re.compile(r"\s*<{5,9} *SEARCH\s*$")
_REPLACE_LINE = re.compile(r"\s*>{5,9} *REPLACE\s*$")


class SearchReplaceBlock(NamedTuple):
    """One SEARCH/REPLACE edit. `label`, the last line of prose before it, may name its file."""

    label: str
    old: list[str]
    new: list[str]


def has_search_replace(reply: str) -> bool:
    return any(map(_SEARCH_LINE.match, reply.split("\n")))


def _parse_search_replace(lines: list[str]) -> Iterator[SearchReplaceBlock]:
    label, start = "", None
    for at, line in enumerate(map(str.strip, lines)):
        if start is None:
            if _SEARCH_LINE.match(line):
                start = at + 1
            elif _REPLACE_LINE.match(line):
                raise Rejected("unreadable", f"a block has no line {SEARCH}")
            elif line and not is_fence(line):
                label = line
        elif _REPLACE_LINE.match(line):
            body, start = lines[start:at], None
            dividers = [i for i, each in enumerate(body) if each.strip() == DIVIDER]
            if len(dividers) != 1:
                raise Rejected("unreadable", f"a block needs exactly one line {DIVIDER}")
            old, new = body[: dividers[0]], body[dividers[0] + 1 :]
            yield SearchReplaceBlock(label, old if "".join(old).strip() else [], new)
    if start is not None:
        raise Rejected("unreadable", f"a block has no line {REPLACE}")


def _apply_search_replace(
    texts: dict[str, str], names: list[str], old: list[str], new: list[str]
) -> None:
    """Replace whole lines that match at exactly one place, correcting a wrong indentation."""
    wanted = "\n".join(["", *map(str.strip, old), ""])
    files = {name: texts[name].split("\n") for name in names}
    places = [(name, at) for name in names for at in _find_lines(files[name], wanted)]
    if len(places) > 1 and any(map(_get_indent, old)):
        places = [(n, at) for n, at in places if files[n][at : at + len(old)] == old] or places
    quoted = one_line("\n".join(old))
    if len(places) > 1:
        raise Rejected("ambiguous", f"{quoted!r} occurs more than once; quote more lines")
    if not places:
        raise Rejected(
            "text_not_found",
            f"{quoted!r} is not in the program{_describe_nearest_line(files, old)}",
        )
    name, at = places[0]
    lines = files[name]
    pairs = zip(old, lines[at:], strict=False)
    shifts = {
        _diff_indents(_get_indent(given), _get_indent(real))
        for given, real in pairs
        if given.strip()
    }
    if len(shifts) > 1:
        raise Rejected("text_not_found", f"{quoted!r} is indented differently in the program")
    ((cut, add),) = shifts
    if _get_first_indent(new) != _get_first_indent(lines[at:]):  # else only SEARCH was misindented
        new = _reindent(new, cut, add)
    texts[name] = "\n".join([*lines[:at], *new, *lines[at + len(old) :]])


def _find_lines(lines: list[str], wanted: str) -> Iterator[int]:
    text = "\n".join(["", *map(str.strip, lines), ""])
    found = counted = line = 0
    while (found := text.find(wanted, found)) >= 0:
        line += text.count("\n", counted, found)
        yield line
        counted, found = found, found + 1


def _diff_indents(given: str, real: str) -> tuple[str, str]:
    """Return what to cut from the start of a line, and what to add, to correct its indentation."""
    while given and real and given[-1] == real[-1]:
        given, real = given[:-1], real[:-1]
    return given, real


def _describe_nearest_line(files: Mapping[str, list[str]], old: list[str]) -> str:
    known = dict.fromkeys(line.strip()[:300] for lines in files.values() for line in lines)
    missing = [line for each in old if (line := each.strip()[:300]) not in known]
    if not missing:
        return ": its lines do not follow one another in that way"
    nearest = get_close_matches(missing[0], known, n=1, cutoff=0.3)
    return f"; the nearest line is {nearest[0]!r}" if nearest else ""
