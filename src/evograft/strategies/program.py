"""The strategy for source code: evolve blocks, SEARCH/REPLACE edits and whole files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from itertools import zip_longest
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from evograft.core.artifact import Artifact, Diff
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
from evograft.strategies.text import DEFAULT_GROWTH, MAX_CHARS

BLOCK_START, BLOCK_END = "EVOLVE-BLOCK-START", "EVOLVE-BLOCK-END"
_MARKER = re.compile(r"\W*EVOLVE[-_]BLOCK[-_](START|END)\b", re.IGNORECASE)
_FILLER = re.compile(  # a blank line, or a comment that stands for the frozen text
    r"(?i)\s*+(?:(?:#|//|--|/\*)?\s*+(?:\.\.\.|…)[\w ().*/]*|(?:#|//|--|/\*).*\bunchanged\b.*)?"
)

SEARCH, DIVIDER, REPLACE = "<<<<<<< SEARCH", "=======", ">>>>>>> REPLACE"
MAX_BLOCKS = 200
_OPENS, _CLOSES = re.compile(r"\s*<{5,9} *SEARCH\s*$"), re.compile(r"\s*>{5,9} *REPLACE\s*$")
_ASIDES = ("diff", "patch", "console", "output")  # languages of blocks that are never a file
_NAME_FILES = "put each file's name alone on the line before its block"
_SHELLS = ("sh", "bash", "shell", "zsh", "math", "latex")
_DEFINED = re.compile(
    r"(?m)^(?:(?:pub|export|async|static) )*+(?:(?:def|class|fn|func|function|struct|import|from"
    r"|const|let|var|#include) +<?([\w.]+)|(\w+) ?=|(?:\w++[ *]++)++(\w+)\()"
)
_WHOLE = re.compile(
    r"(?i)\b(?:full|complete|whole|entire|final|corrected)\b"
    r"(?:\W*$|(?: \w+)? (?:program|code|file|version|solution|implementation|script)\b)"
)
_PART = re.compile(
    r"(?i)\b(?:tests?|check|usage|example|run it|snippet|formula|idea|sketch|pseudocode"
    r"|before|original|old|key)\b"
)


class Program:
    """One file's text, or a map of a folder's file names to their texts.

    `name` is what a single file is called. If any file has evolve-block markers, only the blocks
    may change, unless `enforce_blocks` is false. Otherwise a folder may gain files, except where
    a pattern in `frozen` matches.
    """

    def __init__(
        self,
        source: str | Mapping[str, str],
        *,
        name: str = "program.py",
        frozen: Iterable[str] = (),
        enforce_blocks: bool = True,
        max_chars: int | None = None,
    ) -> None:
        self.is_folder = not isinstance(source, str)
        self._start = Artifact({name: source} if isinstance(source, str) else source)
        self._patterns = as_list(frozen)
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
        self.enforced = enforce_blocks and any(map(is_marked, self._start.values()))
        self._frozen = {file: self._outside(file) for file in self._start if self.enforced}
        self.identity = f"Program(enforce_blocks={self.enforced}, frozen={self._patterns})"

    def _outside(self, file: str) -> list[str]:
        try:
            return frozen_lines(self._start[file])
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
        return Diff(changes, one_line(read_preamble(text), 200))

    def check(self, artifact: Artifact) -> None:
        if artifact.size > self.max_chars:
            raise Rejected(
                "too_long", f"{artifact.size:,} characters; the cap is {self.max_chars:,}"
            )
        for file, text in artifact.items():
            if text == self._start.get(file):
                continue
            if file not in self._start:
                self._check_new(file, artifact)
            if matches_patterns(file, self._patterns):
                raise Rejected("frozen_text", f"{file} is frozen")
            if self.enforced:
                keep_frozen(file, self._frozen[file], text)

    def _check_new(self, file: str, artifact: Artifact) -> None:
        if self.enforced or not self.is_folder:
            raise Rejected("frozen_text", f"no file may be added, and there is no {file!r}")
        check_new_file(file, artifact)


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
                problem = (
                    f"a second {BLOCK_START}" if starts else f"an {BLOCK_END} with no {BLOCK_START}"
                )
                raise Rejected("frozen_text", f"line {number} has {problem}")
            opened = number if starts else 0
    if opened:
        raise Rejected("frozen_text", f"the {BLOCK_START} on line {opened} has no {BLOCK_END}")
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
    said = set(split_words("\n".join(block)))
    shared = [len(said & set(split_words("\n".join(lines[slice(*span)])))) for span in spans]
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
                f"{name} may change only between {BLOCK_START} and {BLOCK_END}, and the markers and all "
                f"other lines must be kept exactly: {change}",
            )


class SearchReplaceBlock(NamedTuple):
    """`label` is the last line before it that is not blank or a fence: perhaps a file's name."""

    label: str
    old: list[str]
    new: list[str]


def apply_reply(texts: Mapping[str, str], reply: str, *, folder: bool) -> dict[str, str]:
    edits = [*_blocks(reply.replace("\r\n", "\n").split("\n"))]
    blocks = [each for each in find_fences(reply) if _may_be_a_file(each)]
    if len(edits) + len(blocks) > MAX_BLOCKS:
        raise Rejected("too_long", f"the reply has more than {MAX_BLOCKS} blocks")
    result = dict(texts)
    for label, old, new in edits:
        name = read_file_name(label, result) if folder else None
        if old:
            _replace(result, [name] if name and name in result else [*result], old, new)
        elif name and not result.get(name):
            result[name] = _spaced_like("", "\n".join(new))
        else:
            raise Rejected("unreadable", "SEARCH is empty; it must quote the lines to replace")
    files = _named_files(blocks, texts, bool(edits)) if folder else {}
    if blocks and not edits and not files:
        names = [name for name in texts if is_marked(texts[name])] if len(texts) > 1 else [*texts]
        if len(texts) > 1 and not (len(names) == 1 and any(is_marked(b.body) for b in blocks)):
            raise Rejected("unreadable", _NAME_FILES)
        files = {name: _program(blocks, texts[name]) for name in names}
    if not edits and not files:
        raise Rejected("unreadable", f"no edit or fenced program in {one_line(reply)!r}")
    for name, code in files.items():
        if result.get(name) != texts.get(name):
            raise Rejected("unreadable", f"give {name} as SEARCH/REPLACE blocks or whole, not both")
        before = texts.get(name, "")
        result[name] = with_blocks(before, code) or _spaced_like(before, code)
    return result


def has_search_replace(reply: str) -> bool:
    return any(map(_OPENS.match, reply.split("\n")))


def read_preamble(reply: str) -> str:
    """What the model said before its code."""
    return re.split(f"```|{SEARCH}", reply, maxsplit=1)[0].strip()


def _blocks(lines: list[str]) -> Iterator[SearchReplaceBlock]:
    label, start = "", None
    for at, line in enumerate(map(str.strip, lines)):
        if start is None:
            if _OPENS.match(line):
                start = at + 1
            elif _CLOSES.match(line):
                raise Rejected("unreadable", f"a block has no line {SEARCH}")
            elif line and not is_fence(line):
                label = line
        elif _CLOSES.match(line):
            body, start = lines[start:at], None
            dividers = [i for i, each in enumerate(body) if each.strip() == DIVIDER]
            if len(dividers) != 1:
                raise Rejected("unreadable", f"a block needs exactly one line {DIVIDER}")
            old, new = body[: dividers[0]], body[dividers[0] + 1 :]
            yield SearchReplaceBlock(label, old if "".join(old).strip() else [], new)
    if start is not None:
        raise Rejected("unreadable", f"a block has no line {REPLACE}")


def _may_be_a_file(block: CodeFence) -> bool:
    is_aside = block.language in _ASIDES or has_search_replace(block.body)
    return bool(block.body.strip()) and not is_aside


def _named_files(
    blocks: list[CodeFence], texts: Mapping[str, str], is_edited: bool
) -> dict[str, str]:
    """The blocks that follow a file's name. Others are the model's own illustrations."""
    names = [read_file_name(block.label, texts, block.info) for block in blocks]
    files = {name: block.body for block, name in zip(blocks, names, strict=True) if name}
    if len(files) < len([*filter(None, names)]):
        raise Rejected("unreadable", "give each file once")
    others = (b for b, name in zip(blocks, names, strict=True) if not name)
    leads = [block.label for block in others if block.language not in _SHELLS]
    if files and not is_edited and any(name in lead for lead in leads for name in texts):
        raise Rejected("unreadable", _NAME_FILES)
    return files


def _program(blocks: list[CodeFence], source: str) -> str:
    """The block that is the new program, and not a formula, a snippet, a test or a quotation."""
    defined, known, is_python = _names(source), set(split_words(source)), _parses(source)

    def rank(block: CodeFence) -> tuple[float, ...]:
        code, label = block.body.strip(), block.label[-200:]
        said = bool(_WHOLE.search(label)) - bool(_PART.search(label))
        return (
            block.language not in _SHELLS,
            is_marked(code) and is_marked(source),
            code not in source,
            is_python and _parses(block.body),
            said > 0,
            len(defined & _names(block.body)),
            said,
            not any(code in other.body and code != other.body.strip() for other in blocks),
            2 * len(known & set(split_words(code))) >= len(known),
        )

    parts = [block.body for block in blocks if with_blocks(source, block.body)]
    if len(parts) == len(blocks) > 1 and with_blocks(source, joined := "\n".join(parts)):
        return joined  # one fence for each evolve block
    return max(blocks, key=rank).body if len(blocks) > 1 else blocks[0].body


def _names(code: str) -> set[str]:
    """What the code defines or imports at its top level, in any of the usual languages."""
    return {"".join(groups) for groups in _DEFINED.findall(code)}


def _parses(code: str) -> bool:
    try:
        parse_module(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _spaced_like(old: str, new: str) -> str:
    """A fence cannot show how many line breaks a file begins and ends with."""
    if not old.strip("\n"):
        return new.strip("\n") + "\n"
    return old[: -len(old.lstrip("\n"))] + new.strip("\n") + old[len(old.rstrip("\n")) :]


def _replace(texts: dict[str, str], names: list[str], old: list[str], new: list[str]) -> None:
    """Whole lines have to match, at one place. A model may get their indentation wrong."""
    wanted = "\n".join(["", *map(str.strip, old), ""])
    files = {name: texts[name].split("\n") for name in names}
    places = [(name, at) for name in names for at in _positions(files[name], wanted)]
    if len(places) > 1 and any(map(indent_of, old)):
        places = [(n, at) for n, at in places if files[n][at : at + len(old)] == old] or places
    quoted = one_line("\n".join(old))
    if len(places) > 1:
        raise Rejected("ambiguous", f"{quoted!r} occurs more than once; quote more lines")
    if not places:
        raise Rejected("text_not_found", f"{quoted!r} is not in the program{_hint(files, old)}")
    name, at = places[0]
    lines = files[name]
    pairs = zip(old, lines[at:], strict=False)
    shifts = {_shift(indent_of(said), indent_of(real)) for said, real in pairs if said.strip()}
    if len(shifts) > 1:
        raise Rejected("text_not_found", f"{quoted!r} is indented differently in the program")
    ((cut, add),) = shifts
    first, replaced = (next(filter(str.strip, side), "") for side in (new, lines[at:]))
    if indent_of(first) != indent_of(replaced):  # or else only the quotation was off
        new = [add + line.removeprefix(cut) if line.strip() else line for line in new]
    texts[name] = "\n".join([*lines[:at], *new, *lines[at + len(old) :]])


def _positions(lines: list[str], wanted: str) -> Iterator[int]:
    text = "\n".join(["", *map(str.strip, lines), ""])
    found = counted = line = 0
    while (found := text.find(wanted, found)) >= 0:
        line += text.count("\n", counted, found)
        yield line
        counted, found = found, found + 1


def _shift(said: str, real: str) -> tuple[str, str]:
    """What to cut from the start of a line, and what to put there."""
    while said and real and said[-1] == real[-1]:
        said, real = said[:-1], real[:-1]
    return said, real


def _hint(files: Mapping[str, list[str]], old: list[str]) -> str:
    known = dict.fromkeys(line.strip()[:300] for lines in files.values() for line in lines)
    strays = [line for each in old if (line := each.strip()[:300]) not in known]
    if not strays:
        return ": its lines do not follow one another in that way"
    nearest = get_close_matches(strays[0], known, n=1, cutoff=0.3)
    return f"; the nearest line is {nearest[0]!r}" if nearest else ""
