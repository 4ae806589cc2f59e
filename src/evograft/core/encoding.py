"""Turns the bytes of a user's file into text."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from evograft.core.errors import InputError

_UNICODE = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be"
# What Windows, Excel, macOS and Unix write. Rarer code pages win wrongly on short files, and
# UTF-7, HZ and ISO-2022 would change text that is plain ASCII.
ENCODINGS = (
    f"{_UNICODE} cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp1258 cp874 cp932 cp949 "
    "gb18030 big5hkscs euc_jis_2004 koi8-r koi8-u iso8859-2 iso8859-5 iso8859-7 cp850 cp866 "
    "mac-roman"
).split()
FORMAT_1_ENCODINGS = f"{_UNICODE} cp1252".split()
"""Those in which a run folder of format 1 read its data, and has to read it again to resume."""

# Logs and exports hold these, such as a terminal's ESC. A few make a short file look binary.
_CONTROLS_AS_SPACES = bytes.maketrans(b"\x01\x02\x03\x07\x08\x1a\x1b\x1c\x1d\x1e\x1f", b" " * 11)
_NOT_TEXT = "It is not plain text. Save it as UTF-8 text."


def detect_encoding(data: bytes, encodings: Sequence[str] = ENCODINGS) -> str:
    """Return the name of the codec for a file's bytes, or raise `InputError` if it is binary."""
    import chardet

    found = chardet.detect(
        data.translate(_CONTROLS_AS_SPACES),
        max_bytes=len(data) + 1,
        include_encodings=encodings,
        prefer_superset=True,
        compat_names=False,
    )
    if found["encoding"] is None:
        raise InputError(_NOT_TEXT)
    return found["encoding"]


def decode_text(data: bytes, encodings: Sequence[str] = ENCODINGS) -> str:
    """Decode a file's bytes, with every kind of line end as `\\n`, or raise `InputError`."""
    with suppress(UnicodeError):
        text = data.decode(detect_encoding(data, encodings))
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        if (position := text.find("\0")) < 0:
            return text
        line = text.count("\n", 0, position) + 1
        raise InputError(f"Line {line} holds a NUL character. {_NOT_TEXT}")
    raise InputError(_NOT_TEXT)
