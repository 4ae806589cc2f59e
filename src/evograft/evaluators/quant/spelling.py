"""Dates and prices as people write them. What could mean two things is refused."""

from __future__ import annotations

import pandas as pd

from evograft.core.errors import InputError
from evograft.core.text import one_line

_TIME = r"(?i)[T ,]+\d{1,2}:\d\d.*$"  # with its zone: a close belongs to its local day
_YEAR_LAST = r"\d{1,2}[./ -]+\d{1,2}[./ -]+(?:\d{4}|\d\d)"
_MISSING = ("", "-", "--", ".", "na", "n/a", "#n/a", "#n/a n/a", "nan", "null", "none")
_DECORATION = "[\\s\u00a0\u202f'\u2019$\u20ac\u00a3\u00a5]"
_WITH_POINT = r"[+-]?(?:(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}|\d+)(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?"
_WITH_COMMA = r"[+-]?(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d+)?(?:e[+-]?\d+)?"
_ASK_FOR_FORMAT = "--date-format (date_format= in Python), such as %d/%m/%Y or %m/%d/%Y"


def dates_of(column: pd.Series, form: str | None) -> pd.DatetimeIndex:
    codes, distinct = pd.factorize(column.astype(str).fillna("").str.strip())
    texts = pd.Series(distinct)
    days = texts if form and "%H" in form else texts.str.replace(_TIME, "", regex=True)
    try:
        found = _read(days, form) if form else _guessed(days)
    except (ValueError, OverflowError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"Its dates cannot be read: {one_line(str(error), 200)}") from None
    if (unread := ~found.dt.year.between(1700, 2200)).any():
        raise InputError(
            f"{one_line(texts[unread].iloc[0])!r} in the column {one_line(str(column.name))!r} is "
            f"not a date. Write dates like 2024-01-31 in a column named date, or give "
            f"{_ASK_FOR_FORMAT}."
        )
    return pd.DatetimeIndex(found).tz_localize(None).normalize().take(codes)


def _read(texts: pd.Series, form: str) -> pd.Series:
    return pd.to_datetime(texts, format=form, errors="coerce").dt.as_unit("s")


def _guessed(days: pd.Series) -> pd.Series:
    doubtful = days.str.fullmatch(_YEAR_LAST)
    plain = _read(days[~doubtful], "mixed")
    if not doubtful.any():
        return plain
    slashed = days[doubtful].str.replace(r"\D+", "/", regex=True)
    likelier, other = sorted(
        (
            _read(slashed, f"{order}/%y").fillna(_read(slashed, f"{order}/%Y"))
            for order in ("%d/%m", "%m/%d")
        ),
        key=lambda reading: -reading.count(),
    )
    if other.notna().all() and (differ := likelier != other).any():
        raise InputError(
            f"In dates like {days[doubtful][differ].iloc[0]!r}, either the day or the month could "
            f"come first. Say which with {_ASK_FOR_FORMAT}."
        )
    both: pd.Series = pd.concat([plain, likelier])
    return both.sort_index()


def numbers_of(cells: pd.DataFrame) -> pd.DataFrame:
    """One decimal mark holds for the whole table. Its index is the dates, for messages."""
    if all(map(pd.api.types.is_numeric_dtype, cells.dtypes)):
        return cells.astype(float)
    codes, distinct = pd.factorize(cells.astype(str).fillna("").to_numpy().ravel())
    texts = pd.Series(distinct).str.strip().str.lower()
    texts = texts[~texts.isin(_MISSING)].str.replace(_DECORATION, "", regex=True)
    fits = texts.str.fullmatch(_WITH_POINT)
    if (commas := texts.str.contains(",")).any():
        other = texts.str.fullmatch(_WITH_COMMA)
        if fits.all() and other.all():
            raise InputError(
                f"The comma in prices like {texts[commas].iloc[0]!r} could mark decimals or "
                "thousands. Save them with a decimal point, and no mark for thousands."
            )
        if other.sum() > fits.sum():
            fits, texts = other, texts.str.replace(".", "").str.replace(",", ".")
    if not fits.all():
        code = fits.index[~fits][0]
        row, column = divmod(int((codes == code).argmax()), cells.shape[1])
        raise InputError(
            f"{one_line(distinct[code])!r} in the column {one_line(cells.columns[column])!r} on "
            f"{cells.index[row]:%Y-%m-%d} is not a price. Write it like the others, leave the "
            "cell empty, or delete the column if it holds no prices."
        )
    values = texts.str.replace(",", "").astype(float).reindex(range(len(distinct))).to_numpy()
    return pd.DataFrame(values[codes].reshape(cells.shape), cells.index, cells.columns)
