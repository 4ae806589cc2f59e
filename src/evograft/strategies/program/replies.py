"""Reads a model's reply as SEARCH/REPLACE blocks or as whole files: all of it, or none."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import NamedTuple

from evograft.core.errors import Rejected
from evograft.core.parsing import Fence, fences, file_named, is_fence
from evograft.core.syntax import module_in
from evograft.core.text import one_line, words
from evograft.strategies.program.blocks import indent_of, is_marked, with_blocks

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


class Edit(NamedTuple):
    """`label` is the last line before it that is not blank or a fence: perhaps a file's name."""

    label: str
    old: list[str]
    new: list[str]


def edited(texts: Mapping[str, str], reply: str, *, folder: bool) -> dict[str, str]:
    edits = [*_blocks(reply.replace("\r\n", "\n").split("\n"))]
    blocks = [each for each in fences(reply) if _may_be_a_file(each)]
    if len(edits) + len(blocks) > MAX_BLOCKS:
        raise Rejected("too_long", f"the reply has more than {MAX_BLOCKS} blocks")
    result = dict(texts)
    for label, old, new in edits:
        name = file_named(label, result) if folder else None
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


def has_edits(reply: str) -> bool:
    return any(map(_OPENS.match, reply.split("\n")))


def preamble(reply: str) -> str:
    """What the model said before its code."""
    return re.split(f"```|{SEARCH}", reply, maxsplit=1)[0].strip()


def _blocks(lines: list[str]) -> Iterator[Edit]:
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
            yield Edit(label, old if "".join(old).strip() else [], new)
    if start is not None:
        raise Rejected("unreadable", f"a block has no line {REPLACE}")


def _may_be_a_file(block: Fence) -> bool:
    is_aside = block.language in _ASIDES or has_edits(block.body)
    return bool(block.body.strip()) and not is_aside


def _named_files(blocks: list[Fence], texts: Mapping[str, str], is_edited: bool) -> dict[str, str]:
    """The blocks that follow a file's name. Others are the model's own illustrations."""
    names = [file_named(block.label, texts, block.info) for block in blocks]
    files = {name: block.body for block, name in zip(blocks, names, strict=True) if name}
    if len(files) < len([*filter(None, names)]):
        raise Rejected("unreadable", "give each file once")
    others = (b for b, name in zip(blocks, names, strict=True) if not name)
    leads = [block.label for block in others if block.language not in _SHELLS]
    if files and not is_edited and any(name in lead for lead in leads for name in texts):
        raise Rejected("unreadable", _NAME_FILES)
    return files


def _program(blocks: list[Fence], source: str) -> str:
    """The block that is the new program, and not a formula, a snippet, a test or a quotation."""
    defined, known, is_python = _names(source), set(words(source)), _parses(source)

    def rank(block: Fence) -> tuple[float, ...]:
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
            2 * len(known & set(words(code))) >= len(known),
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
        module_in(code)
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
