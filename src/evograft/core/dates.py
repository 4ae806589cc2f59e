"""Parses dates as people and spreadsheets write them, one at a time or by the column."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone

from evograft.core.errors import InputError
from evograft.core.text import one_line

MAX_DATE_CHARS = 80

# English, German, French, Spanish, Italian, Portuguese and Dutch, without accents.
_MONTH_NAMES = (
    "january januar janner janvier enero gennaio janeiro januari",
    "february februar fevrier febrero febbraio fevereiro februari",
    "march marz mrz mars marzo marco maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember decembre diciembre dicembre dezembro",
)
_MONTHS = {
    spelling: number
    for number, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for spelling in (name, name[:3], name[:4])
    if spelling != "jui"  # June or July
}
_ZONES = {"z": 0, "ut": 0, "utc": 0, "gmt": 0, "bst": 1, "cet": 1, "cest": 2, "jst": 9}
_ZONES |= {"edt": -4, "est": -5, "cdt": -5, "cst": -6, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8}
_ISO = re.compile(r"\d{4}-\d\d-\d\d")
_TIME = re.compile(
    r"(?:t|[ ,]+(?:at )?)(?P<hour>\d\d?)(?::(?P<minute>\d\d)|(?= ?[ap]\.?m))"
    r"(?::(?P<second>\d\d(?:\.\d+)?))? ?(?:(?P<half>[ap])\.?m\.?)?"
    rf" ?(?P<zone>{'|'.join(_ZONES)})?(?![a-z])"
    r" ?(?:(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?: \([a-z ]+\))?(?= \d{4}$|$)"
)
_FILLER = re.compile(
    r"^(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\b\.?"
    r"|(?<=\d)(?:st|nd|rd|th|er)\b|\b(?:of|the|de)\b"
)
_NUMERIC = re.compile(r"(\d{1,4})(?:[-/.] ?| )(\d\d?)(?:[-/.] ?| )(\d{1,4})\.?")
_YEAR_AND_MONTH = re.compile(r"(?P<y>\d{4})[-/m](?P<m>\d\d?)|(?P<m2>\d\d?)[-/](?P<y2>\d{4})")
_QUARTER = re.compile(r"(?P<y>\d{4})[- ]?q(?P<q>[1-4])|q(?P<q2>[1-4])[- /](?P<y2>\d{4})")
_EAST_ASIAN = re.compile(r"(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일]")


def parse_date(
    text: str, day_first: bool | None = None, *, periods: bool = False, numbers: bool = False
) -> datetime | None:
    """Parse a text that is one date, with or without a time, or return None.

    The result keeps the text's time zone, and has UTC if the text has none.

    Args:
        text: Such as `2024-03-01`, `1st March 2024`, `Mar 1, 2024 2:30 PM` or `31.01.24`.
        day_first: The order in `01/02/2024`. With None, a text that has two readings gives None.
        periods: Read a month or a quarter, such as `2024-03`, as its first day.
        numbers: Read `20240131`, Unix time and a spreadsheet's serial day number.

    >>> parse_date("March 1, 2024") == parse_date("01/03/2024", day_first=True)
    True
    """
    if day_first is None:
        found = {parse_date(text, each, periods=periods, numbers=numbers) for each in (True, False)}
        return (found - {None}).pop() if len(found - {None}) == 1 else None
    if len(text := text.strip()) > MAX_DATE_CHARS:
        return None
    with suppress(ValueError):
        if _ISO.match(text) and text[10:11] in "T ":
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC)
    with suppress(ValueError, OverflowError):
        if re.fullmatch(r"\d+(?:\.\d+)?", text):
            return _parse_count(text) if numbers else None
        return _parse_written(text, day_first, periods)
    return None


def date_column_readings(
    cells: Sequence[str], *, numbers: bool = False
) -> list[list[datetime | None]]:
    """Return a column's dates, with None for other cells: twice if the day's place is unclear.

    The order of day and month that reads more cells wins, and then the one that sorts the rows.
    """
    distinct = dict.fromkeys(cells)
    by_day = {text: parse_date(text, True, periods=True, numbers=numbers) for text in distinct}
    by_month = by_day | {
        text: parse_date(text, False, periods=True, numbers=numbers)
        for text in distinct
        if not _ISO.match(text)
    }
    readings = [[each[text] for text in cells] for each in (by_day, by_month)]
    if by_day == by_month:
        return readings[:1]
    fewest = min(each.count(None) for each in readings)
    readings = [each for each in readings if each.count(None) == fewest]
    return [each for each in readings if _is_sorted([*filter(None, each)])] or readings


def parse_date_column(
    cells: Sequence[str], column: str, fix: str = "Write dates like 2024-01-31."
) -> list[datetime | None]:
    """Parse a column that is known to hold dates. If it has two readings, raise with `fix`."""
    first, *others = date_column_readings(cells, numbers=True)
    for other in others:
        cell = next(cell for cell, a, b in zip(cells, first, other, strict=True) if a != b)
        raise InputError(
            f"In dates like {one_line(cell)!r} (column {column!r}), either the day or the month "
            f"could come first. {fix}"
        )
    return first


def _is_sorted(dates: list[datetime]) -> bool:
    return sorted(dates) in (dates, dates[::-1])


def _parse_count(text: str) -> datetime | None:
    if len(text) == 8 and text.isdecimal() and text[:2] in ("18", "19", "20"):
        return datetime.fromisoformat(text).replace(tzinfo=UTC)
    if 2e4 < (count := float(text)) < 6e4:  # from 1954 to 2064
        return datetime(1899, 12, 30, tzinfo=UTC) + timedelta(count)
    seconds = next((count / unit for unit in (1, 1e3, 1e6, 1e9) if 5e8 < count / unit < 5e9), None)
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def _parse_written(text: str, day_first: bool, periods: bool) -> datetime | None:
    text = _EAST_ASIAN.sub(r"\1/\2/\3 ", text)
    letters = (c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    text = " ".join("".join(letters).casefold().split())
    if time := _TIME.search(text):
        text = text[: time.start()] + text[time.end() :]
    if not (parts := _split_date(_FILLER.sub("", text).strip(" ,'"), day_first, periods)):
        return None
    year, month, day = parts
    if len(year) not in (2, 4):  # a version number
        return None
    century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
    date = datetime(century + int(year), int(month), int(day), tzinfo=UTC)
    return _add_time(date, time) if time else date


def _split_date(text: str, day_first: bool, periods: bool) -> tuple[str, str, str] | None:
    """Return the year, the month and the day."""
    if found := _NUMERIC.fullmatch(text):
        first, second, third = found.groups()
        if len(first) == 4:
            return first, second, third
        return (third, second, first) if day_first else (third, first, second)
    if periods and (found := _YEAR_AND_MONTH.fullmatch(text)):
        return found["y"] or found["y2"], found["m"] or found["m2"], "1"
    if periods and (found := _QUARTER.fullmatch(text)):
        return found["y"] or found["y2"], str(3 * int(found["q"] or found["q2"]) - 2), "1"
    words, counts = re.findall(r"[^\d ,./'-]+", text), re.findall(r"\d+", text)
    if len(words) != 1 or words[0] not in _MONTHS:
        return None
    month = str(_MONTHS[words[0]])
    if len(counts) == 2:
        day, year = counts[::-1] if len(counts[0]) == 4 else counts
        return year, month, day
    return (counts[0], month, "1") if periods and [*map(len, counts)] == [4] else None


def _add_time(date: datetime, time: re.Match[str]) -> datetime:
    hour = int(time["hour"])
    if time["half"]:
        hour = hour % 12 + 12 * (time["half"] == "p")
    offset = timedelta(hours=_ZONES.get(time["zone"], 0))
    if time["sign"]:
        offset = timedelta(hours=int(time["hours"]), minutes=int(time["minutes"] or 0))
        offset *= -1 if time["sign"] == "-" else 1
    moment = date.replace(hour=hour, minute=int(time["minute"] or 0), tzinfo=timezone(offset))
    return moment + timedelta(seconds=float(time["second"] or 0))
