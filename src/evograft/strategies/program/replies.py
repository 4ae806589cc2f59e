"""Reads a model's reply as SEARCH/REPLACE blocks or as whole files: all of it, or none."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import NamedTuple

from evograft.core.errors import Rejected
from evograft.core.text import one_line
from evograft.strategies.program.blocks import is_marked

SEARCH, DIVIDER, REPLACE = "<<<<<<< SEARCH", "=======", ">>>>>>> REPLACE"
MAX_BLOCKS = 200
_OPENS, _CLOSES = re.compile(r"\s*<{5,9} *SEARCH\s*$"), re.compile(r"\s*>{5,9} *REPLACE\s*$")
_ASIDES = ("diff", "patch", "console", "output")  # languages of blocks that are never a file
_FENCE = re.compile(r"(`{3,})\s*([^`]*)$")
_LABEL = re.compile(r"[\s#*`]*(?:file(?:name)?:)?[\s*`]*([^\s*`:]+)[\s*`:]*", re.IGNORECASE)


class Edit(NamedTuple):
    """`label` is the last line before it that is not blank or a fence: perhaps a file's name."""

    label: str
    old: list[str] | None  # None if `new` is the whole file
    new: list[str]


def edited(texts: Mapping[str, str], reply: str, *, folder: bool) -> dict[str, str]:
    lines = reply.replace("\r\n", "\n").split("\n")
    edits = [*_blocks(lines)]
    fenced = [
        e for e in _fenced(lines) if "".join(e.new).strip() and not any(map(_OPENS.match, e.new))
    ]
    if len(edits) + len(fenced) > MAX_BLOCKS:
        raise Rejected("too_long", f"the reply has more than {MAX_BLOCKS} blocks")
    if edits and folder and any(_named(block.label, texts) for block in fenced):
        raise Rejected("unreadable", "give either SEARCH/REPLACE blocks or whole files, not both")
    edits = edits or _whole_files(fenced, texts, folder)
    if not edits:
        raise Rejected("unreadable", f"no edit or fenced program in {one_line(reply)!r}")
    result = dict(texts)
    for label, old, new in edits:
        name = _named(label, result) if folder else None
        if old:
            _replace(result, [name] if name and name in result else [*result], old, new)
        elif old is None:
            name = name or next(iter(texts))
            result[name] = _spaced_like(result.get(name, ""), "\n".join(new))
        elif name and not result.get(name):
            result[name] = _spaced_like("", "\n".join(new))
        else:
            raise Rejected("unreadable", "SEARCH is empty; it must quote the lines to replace")
    return result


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
            elif line and not _FENCE.match(line):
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


def _fenced(lines: list[str]) -> Iterator[Edit]:
    """Inside a block, a fence that names a language opens an inner block, and a bare one closes."""
    label, start, width, depth = "", 0, 0, 0
    for at, line in enumerate(lines):
        fence = _FENCE.match(line if depth else line.lstrip())
        if not depth and fence:
            start, width, depth = at + 1, len(fence[1]), 1
        elif not depth:
            label = line.strip() or label
        elif fence and len(fence[1]) >= width:
            depth += 1 if fence[2].strip() else -1
            if not depth:
                if lines[start - 1].strip("` ").lower() not in _ASIDES:
                    yield Edit(label, None, lines[start:at])
                label = ""


def _whole_files(blocks: list[Edit], texts: Mapping[str, str], folder: bool) -> list[Edit]:
    """Other blocks are the model's own illustrations."""
    names = [_named(block.label, texts) if folder else None for block in blocks]
    if any(names) or (blocks and len(texts) > 1):
        leads = (block.label for block, name in zip(blocks, names, strict=True) if not name)
        if not any(names) or any(name in lead for lead in leads for name in texts):
            raise Rejected("unreadable", "put each file's name alone on the line before its block")
        if len({*filter(None, names)}) < len([*filter(None, names)]):
            raise Rejected("unreadable", "give each file once")
        return [block for block, name in zip(blocks, names, strict=True) if name]
    codes = ["\n".join(block.new).strip() for block in blocks]
    wholes = [*codes, *map(str.strip, texts.values())]

    def doubt(at: int) -> tuple[bool, bool]:
        quoted = any(codes[at] in whole and codes[at] != whole for whole in wholes)
        return not is_marked(codes[at]), quoted

    return [blocks[min(range(len(blocks)), key=doubt)]] if blocks else []


def _named(label: str, texts: Mapping[str, str]) -> str | None:
    if (bare := label.strip("#*`: ")) in texts:
        return bare
    if not (found := _LABEL.fullmatch(label[:500])):
        return None
    name = found[1].removeprefix("./")
    return name if name in texts or re.search(r"[./]\w", name) else None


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
    if len(places) > 1 and any(map(_indent, old)):
        places = [(n, at) for n, at in places if files[n][at : at + len(old)] == old] or places
    quoted = one_line("\n".join(old))
    if len(places) > 1:
        raise Rejected("ambiguous", f"{quoted!r} occurs more than once; quote more lines")
    if not places:
        raise Rejected("text_not_found", f"{quoted!r} is not in the program{_hint(files, old)}")
    name, at = places[0]
    lines = files[name]
    pairs = zip(old, lines[at:], strict=False)
    shifts = {_shift(_indent(said), _indent(real)) for said, real in pairs if said.strip()}
    if len(shifts) > 1:
        raise Rejected("text_not_found", f"{quoted!r} is indented differently in the program")
    ((cut, add),) = shifts
    first, replaced = (next(filter(str.strip, side), "") for side in (new, lines[at:]))
    if _indent(first) != _indent(replaced):  # or else only the quotation was off
        new = [add + line.removeprefix(cut) if line.strip() else line for line in new]
    texts[name] = "\n".join([*lines[:at], *new, *lines[at + len(old) :]])


def _positions(lines: list[str], wanted: str) -> Iterator[int]:
    text = "\n".join(["", *map(str.strip, lines), ""])
    found = counted = line = 0
    while (found := text.find(wanted, found)) >= 0:
        line += text.count("\n", counted, found)
        yield line
        counted, found = found, found + 1


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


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
