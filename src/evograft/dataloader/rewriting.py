"""Puts an edited text back into a file's bytes, changing only the lines that were edited."""

from __future__ import annotations

import codecs
import re
from functools import lru_cache

from evograft.core.merge import hunks
from evograft.dataloader.files import decoded

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_LINE_END = re.compile(r"(\r\n|\r|\n)")
_NON_ASCII = re.compile(r"([^\x00-\x7f]+)")


def rewritten(original: bytes, text: str) -> bytes:
    """Return `original` edited so that it reads as `text`.

    A line that stays keeps its bytes and its line end, and a new line takes the end of the line
    that it replaces or follows. Raises `UnicodeEncodeError` if the encoding lacks a character.
    """
    mark, encoding = _encoding(original)
    pieces = _LINE_END.split(original[len(mark) :].decode(encoding))
    lines, ends = pieces[::2], pieces[1::2] or ["\n"]
    new_lines = text.split("\n")
    sources = [*range(len(lines))]  # for each new line, the old one whose end it takes
    for start, end, added in reversed(hunks(lines, new_lines)):
        last = max(end - 1, 0)
        sources[start:end] = [min(start + offset, last) for offset in range(len(added))]
    breaks = [ends[min(source, len(ends) - 1)] for source in sources[:-1]]
    whole = "".join(line + end for line, end in zip(new_lines, [*breaks, ""], strict=True))
    if encoding == "cp1252" and _is_mostly_utf8(original):
        return _beside_stray_bytes(whole, original)
    return mark + whole.encode(encoding)


def rewritten_or_utf8(original: bytes, text: str) -> bytes:
    """For a copy, which may change its encoding if the edit needs that."""
    try:
        return rewritten(original, text)
    except UnicodeEncodeError:
        as_utf8 = str(decoded(original)).encode() if original else b""
        return rewritten(as_utf8, text.encode(errors="replace").decode())


@lru_cache(maxsize=64)
def _encoding(original: bytes) -> tuple[bytes, str]:
    """The byte-order mark, if any, and the encoding that the rest is read in."""
    if not original:
        return b"", "utf-8"
    encoding = decoded(original).encoding
    mark = next(filter(original.startswith, _MARKS), b"") if encoding != "cp1252" else b""
    return mark, _MARKS.get(mark, encoding)


def _is_mostly_utf8(data: bytes) -> bool:
    characters = [c for c in data.decode(errors="surrogateescape") if not c.isascii()]
    return 2 * sum("\udc80" <= c <= "\udcff" for c in characters) <= len(characters)


def _beside_stray_bytes(text: str, original: bytes) -> bytes:
    """UTF-8 with a stray byte is read as Windows-1252. Old text stays, and new text is UTF-8."""
    old = {*_NON_ASCII.findall(original.decode("cp1252"))}
    return b"".join(p.encode("cp1252" if p in old else "utf-8") for p in _NON_ASCII.split(text))
