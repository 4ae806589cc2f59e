"""Parses numbers as people and spreadsheets write them, one at a time or by the column."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Literal, NamedTuple

from evograft.core.errors import InputError
from evograft.core.text import one_line

DecimalMark = Literal[".", ","]
DECIMAL_MARKS: tuple[DecimalMark, ...] = (".", ",")
MAX_NUMBER_CHARS = 400

_MISSING = {"", "-", "--", "\u2013", "\u2014", ".", "?", "inf", "-inf", "nan", "null", "none"}
_MISSING |= {"na", "n/a", "n.a.", "#n/a", "#n/a n/a", "#div/0!", "#value!", "#ref!", "#num!"}
_CODES = "USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL"
_CURRENCY = rf"(?:(?:US|[ACR])?\$|[€£¥₹₩₽₺]|{_CODES}|kr\.?|zł)"
_SIGN = r"[-+\u2212\u2013]"
_WRITTEN = re.compile(
    rf"""'?(?P<sign>{_SIGN})?(?:{_CURRENCY}\ ?)?(?P<open>\()?(?:{_CURRENCY}\ ?)?(?P<inner>{_SIGN})?
    (?P<digits>[.,]?\d(?:[\d.,]|[ '\u2019](?=\d{{3}}(?!\d)))*+)(?P<exponent>[eE][-+]?\d{{1,3}})?
    (?P<percent>\ ?%)?(?:\ ?{_CURRENCY})?(?P<after>-)?(?(open)\))(?:\ ?{_CURRENCY})?""",
    re.VERBOSE | re.ASCII,
)
_DIGITS = {
    mark: re.compile(
        rf"(?:\d*|[1-9]\d{{0,2}}(?:(?:{group}\d{{3}})*|(?:,\d\d)+){group}\d{{3}})(?:\{mark}\d*)?"
    )
    for mark, group in ((".", "[, '\u2019]"), (",", "[. '\u2019]"))
}
_NOT_DIGITS = {".": re.compile(r"[^\d.]"), ",": re.compile(r"[^\d,]")}


class WrittenNumber(NamedTuple):
    """A number's exact digits, and whether a percent sign follows. 50% has the `value` 50."""

    value: Decimal
    percent: bool = False

    def __float__(self) -> float:
        """Return the amount, so that 50% is 0.5."""
        return float(self.value.scaleb(-2) if self.percent else self.value)


def is_missing(text: str) -> bool:
    """Return whether a cell is empty, or is a usual way to write that a value is missing."""
    return text.strip().lower() in _MISSING


def parse_number(text: str, decimal_mark: DecimalMark = ".") -> WrittenNumber | None:
    """Parse a text that is one number and nothing else, or return None.

    It may have marks for thousands, a currency, a percent sign, an exponent or an accountant's
    brackets. `decimal_mark` decides only for a text, such as `1,125`, that can be read both ways.

    >>> float(parse_number("1.234,50 €")), float(parse_number("1,125", ","))
    (1234.5, 1.125)
    """
    readings = number_readings(text)
    return readings.get(decimal_mark) or next(iter(readings.values()), None)


def number_readings(text: str) -> dict[DecimalMark, WrittenNumber]:
    """Return the number that a text is, for each decimal mark under which it is one."""
    if len(text) > MAX_NUMBER_CHARS:
        return {}
    if not text.isascii():
        # NFKC gives plain spaces and digits, but would also turn 10² into 102.
        text = "".join(
            c if unicodedata.category(c) == "No" else unicodedata.normalize("NFKC", c) for c in text
        )
    if not (found := _WRITTEN.fullmatch(" ".join(text.split()))):
        return {}
    signs = [sign for sign in found.group("sign", "open", "inner", "after") if sign]
    if len(signs) > 1:
        return {}
    sign, readings = "-" if signs and signs != ["+"] else "", {}
    for mark, pattern in _DIGITS.items():
        if pattern.fullmatch(found["digits"]) and found["digits"].count(mark) < 2:
            digits = _NOT_DIGITS[mark].sub("", found["digits"]).replace(",", ".")
            value = Decimal(sign + digits + (found["exponent"] or ""))
            readings[mark] = WrittenNumber(value, bool(found["percent"]))
    return {mark: readings[mark] for mark in DECIMAL_MARKS if mark in readings}


def list_decimal_marks(cells: Iterable[str]) -> set[DecimalMark]:
    """Return the marks that some cell proves, as `2,5` proves the comma and `1,125` neither."""
    return {mark for cell in {*cells} if len(found := number_readings(cell)) == 1 for mark in found}


def find_decimal_mark(
    cells: Iterable[str], column: str, default: DecimalMark | None = None
) -> DecimalMark:
    """Return the decimal mark of a column, to pass to `parse_number`. Other text is ignored.

    If the column does not show the mark, `default` is used. With no default, `1.125` has a decimal
    point, and `1,125` raises `InputError`. So does either in a column that has both marks.

    >>> find_decimal_mark(["1,125", "2,5", "unknown"], "price")
    ','
    """
    distinct = dict.fromkeys(cells)
    marks = list_decimal_marks(distinct)
    if len(marks) == 1:
        return marks.pop()
    if default and not marks:
        return default
    for cell in distinct:
        if ("," in cell or marks) and len({*number_readings(cell).values()}) > 1:
            raise InputError(
                f"It is not clear whether the {'comma' if ',' in cell else 'point'} in "
                f"{one_line(cell, 40)!r} (column {column!r}) marks decimals or thousands. "
                "Save the numbers like 1234.5, with no mark for thousands."
            )
    return "."
