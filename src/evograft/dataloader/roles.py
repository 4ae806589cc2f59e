"""Detects the columns that relate rows to each other: identifiers and dates."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from evograft.core.dates import date_column_readings, parse_date

NO_COLUMN = "none"
"""Given in place of a column's name, this turns the detection off."""
FEW_PEOPLE, FEW_VALUES, MANY_VALUES = 5, 10, 20  # with fewer values, a column is a category
MIN_GROUPS = 12  # a verdict needs six sealed groups, and half of the groups are sealed
MIN_DATED_SHARE = 0.9  # this share of a date column's cells must be dates


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ID = _word_set("id ids uid uuid guid key no nr num number ref reference hash")
_OWNERS = _word_set(
    "customer cust client user username patient account member person participant student "
    "employee author sender speaker household family company conversation thread session dialog "
    "dialogue email mrn driver respondent requester subscriber buyer seller borrower applicant "
    "passenger player donor"
)
# These name a topic or a make as often as an individual, so their values decide.
_UNITS = _word_set("subject device machine sensor vehicle animal specimen")
_HANDLERS = _word_set(
    "labeler labeller labeled labelled annotator annotated rater grader graded moderator assigned "
    "assignee handler handled resolver resolved approver approved"
)
_AFTER_OWNER = _ID | _word_set("code name address")
_DOCUMENTS = _word_set("document doc context passage article paragraph contract story file files")
_CATEGORIES = _word_set(
    "category class label type kind status intent topic tag answer target gold team queue "
    "department language lang locale priority level tier region country state channel genre "
    "sentiment code"
)
_TIMES = _word_set("date datetime time timestamp ts at on day week month created sent received")
_EVENTS = _word_set("created sent received opened submitted posted logged timestamp")
_OTHER_DATES = _word_set("birth birthday birthdate born dob due deadline expiry expires expiration")
_BOOKKEEPING_DATES = _word_set(
    "label labeled labelled labeling labelling annotated annotation graded tagged checked verified "
    "updated modified edited export exported import imported ingested loaded synced scraped"
)
_MISSING = _word_set("na n/a #n/a nan none null unknown anonymous guest - -- ? 0 -1")
_WORD = re.compile(r"[A-Z]{2,}+(?![a-z])|[^\W_][^\W_A-Z]*+")
_CODE = re.compile(r"[^\s@]++@\S++|(?=\S*?\d{3})(?=\S*?[A-Za-z])[\w#-]{4,64}")
_DIGITS = re.compile(r"\d++")
_SMALL_NUMBER = re.compile(r"\d{1,5}(?:\.\d+)?")


def _split_name(name: object) -> list[str]:
    """Split a name into words, the same for `customerID`, `Customer ID` and `customer_id`."""
    return [word.casefold() for word in _WORD.findall(str(name))] or [""]


def is_bookkeeping_column(name: object) -> bool:
    """Return whether a column's name says that it numbers or dates the rows."""
    words = _split_name(name)
    return words[-1] in _ID | _TIMES or words[-1] in ("index", "row", "place")


def normalise_identifier(value: Any) -> str:
    """Return the text by which identifiers are compared, or "" for a missing one."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = " ".join(str(value).casefold().split())
    return "" if text in _MISSING else text


def find_identifier_columns(
    columns: Mapping[str, Sequence[Any]], by_value: bool = True
) -> list[str]:
    """List the columns whose repeated values identify a person, a document or the like.

    People come first. A column of e-mail addresses counts whatever its name. With `by_value`, so
    does a column of codes.
    """
    found = []
    for name, cells in columns.items():
        words = _split_suffix(_split_name(name))
        *_, before, last = "", *words
        suffixed = last in _AFTER_OWNER and before in _OWNERS | _UNITS
        if _CATEGORIES.intersection(words[:-1] if suffixed else words):
            continue
        numbered = last in _ID or words[0] == "id" or (suffixed and last == "code")
        owned = last in _OWNERS or (
            (numbered or suffixed or last == "name") and not _OWNERS.isdisjoint(words)
        )
        named = owned or numbered or last in _DOCUMENTS
        is_unit = last in _UNITS or (suffixed and before in _UNITS)
        first = normalise_identifier(
            next((cell for cell in cells if normalise_identifier(cell)), "")
        )
        coded = (by_value or is_unit or "@" in first) and _is_code(first)
        if not (named or is_unit or coded):
            continue
        counts = Counter(filter(None, map(normalise_identifier, cells)))
        owned |= is_unit and (numbered or len({_DIGITS.sub("0", text) for text in counts}) == 1)
        minimum = MANY_VALUES if not owned else FEW_PEOPLE if numbered else FEW_VALUES
        if minimum <= len(counts) < counts.total() and (
            named or owned or all(map(_CODE.fullmatch, counts))
        ):
            found.append((not owned, len(counts), str(name), name))
    return [name for *_, name in sorted(found)]


def _is_code(text: str) -> bool:
    return bool(_CODE.fullmatch(text)) and not (text[:4].isdecimal() and parse_date(text))


def _split_suffix(words: list[str]) -> list[str]:
    """Split a last word such as `patientnumber` in two."""
    for suffix in _AFTER_OWNER:
        stem = words[-1].removesuffix(suffix)
        if stem != words[-1] and stem in _OWNERS | _UNITS | _DOCUMENTS:
            return [*words[:-1], stem, suffix]
    return words


def is_handler_column(name: object) -> bool:
    """Return whether a column names who handled or labelled a row, not whom it is about."""
    return not _HANDLERS.isdisjoint(_split_name(name))


def has_few_values(cells: Iterable[Any]) -> bool:
    """Return whether an identifier has so few values that it acts as a category."""
    return len({*map(normalise_identifier, cells)} - {""}) < MIN_GROUPS


def find_date_column(columns: Mapping[str, Sequence[Any]]) -> tuple[str, list[float]] | None:
    """Return the column that says when each row happened, and its times. Undated rows get -inf."""
    likeliest = sorted(
        columns,
        key=lambda n: (_EVENTS.isdisjoint(_split_name(n)), _TIMES.isdisjoint(_split_name(n))),
    )
    for name in likeliest:
        words = _split_name(name)
        if (_OTHER_DATES | _BOOKKEEPING_DATES).isdisjoint(words):
            times = _parse_times(columns[name], words[-1])
            if times and len({*times} - {-math.inf}) >= FEW_VALUES:
                return name, times
    return None


def _parse_times(cells: Sequence[Any], last_word: str) -> list[float] | None:
    """Return timestamps, or None unless nearly all cells are dates whose order is unambiguous.

    Numbers count only if the column's name says so, and small ones may be a duration or an amount.
    """

    def read_times(texts: list[str]) -> list[list[float]]:
        if last_word not in ("date", "datetime", "at", *_EVENTS):
            texts = ["" if _SMALL_NUMBER.fullmatch(text) else text for text in texts]
        return [
            [moment.timestamp() if moment else -math.inf for moment in reading]
            for reading in date_column_readings(texts, numbers=last_word in _TIMES | _EVENTS)
        ]

    sample = [str(cell).strip() for cell in islice(filter(normalise_identifier, cells), 5)]
    if max(read_times(sample)[0], default=-math.inf) == -math.inf:
        return None
    times, *others = read_times([str(cell).strip() for cell in cells])
    orders = {tuple(sorted(range(len(each)), key=each.__getitem__)) for each in (times, *others)}
    is_clear = len(orders) == 1 or sorted(times) in (times, times[::-1])
    return (
        times if is_clear and times.count(-math.inf) <= (1 - MIN_DATED_SHARE) * len(times) else None
    )
