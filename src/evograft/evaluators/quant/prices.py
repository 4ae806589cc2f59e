"""Reads a user's prices into one table by date, reporting each repair."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from evograft.core.errors import InputError
from evograft.core.paths import user_path
from evograft.core.text import format_count, one_line
from evograft.dataloader import read_rows
from evograft.dataloader.limits import check_limit

MAX_PRICES, MAX_ASSETS = 10_000_000, 5_000
STALE_ROWS = 5  # for so many rows, a strategy sees the last price in place of a missing one
SPLIT_FACTOR = 1.8  # a price that moves by a larger factor in one row may be a stock split
_YEARLY = {7: 52, 14: 26, 30: 12, 91: 4}  # rows a year, by the days between rows

NAMES_SHOWN = 5
_DATE = r"(\w+ )?date|date ?time|timestamp|time|day|week|month|datum"
_ASSET = r"(ticker|symbol|asset|stock|security|instrument)( \w+)?|name|code|isin|permno"
# The first pattern that matches is used. The first two allow an asset's name, as in `AAPL Close`.
_CLOSES = (
    r"(.* )?(adj(usted)? ?close|close ?adj(usted)?|adjusted)( .*)?",
    r"(?!(.* )?prev)(.* )?clos(e|ing)( .*)?",
    r"price|last|last price|px last|nav|value",
)
_NO_ASSET = r"(.* )?(volume|vol)( .*)?"

_TIME = r"(?i)[T ,]+\d{1,2}:\d\d.*$"  # drops the zone too: a close belongs to its local day
_YEAR_LAST = r"\d{1,2}[./ -]+\d{1,2}[./ -]+(?:\d{4}|\d\d)"
_MISSING = ("", "-", "--", ".", "na", "n/a", "#n/a", "#n/a n/a", "nan", "null", "none")
_SYMBOLS = "[\\s\u00a0\u202f'\u2019$\u20ac\u00a3\u00a5]"
_WITH_POINT = r"[+-]?(?:(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}|\d+)(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?"
_WITH_COMMA = r"[+-]?(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d+)?(?:e[+-]?\d+)?"
_ASK_FOR_FORMAT = "--date-format (date_format= in Python), such as %d/%m/%Y or %m/%d/%Y"


@dataclass(frozen=True)
class PriceTable:
    """Closing prices by date and asset, with NaN where there was no quote.

    The columns are shuffled, so their order reveals nothing. `yearly` is the number of rows in a
    year, and `notes` tells the user what was repaired or looks wrong.
    """

    table: pd.DataFrame
    yearly: float
    notes: list[str]
    file: Path | None


def read_prices(source: Any, date_format: str | None, sheet: str | None) -> PriceTable:
    if isinstance(source, str | os.PathLike):
        raw, file = pd.DataFrame(read_rows(source, sheet=sheet)), user_path(source)
    elif isinstance(source, pd.DataFrame | pd.Series):
        raw, file = pd.DataFrame(source), None
    else:
        raise InputError(f"prices must be a path or a DataFrame, not {source!r:.60}.")
    notes: list[str] = []
    try:
        table = _pivot_by_date(_extract_quotes(_flatten(raw), date_format, notes), notes)
    except InputError as error:
        raise InputError(f"Cannot use {source if file else 'the prices'}. {error}") from None
    dates = pd.DatetimeIndex(table.index)
    notes += [*_describe_missing(table), *_describe_anomalies(table, dates)]
    order = sorted(table.columns, key=lambda name: hashlib.sha256(ascii(name).encode()).digest())
    return PriceTable(table[order], _rows_per_year(dates), notes, file and file.resolve())


def _flatten(raw: pd.DataFrame) -> pd.DataFrame:
    """Turn the index into a column, unless it only numbers the rows, and join header levels."""
    if raw.empty:
        raise InputError("It is empty.")
    if not pd.api.types.is_integer_dtype(raw.index) or raw.index.name:
        raw = raw.reset_index(allow_duplicates=True)
    levels = (name if isinstance(name, tuple) else (name,) for name in raw.columns)
    names = pd.Index([" ".join(map(str, parts)).strip() for parts in levels])
    if names.has_duplicates:
        raise InputError(
            f"Several columns are named {_list_names(names[names.duplicated()])}. Keep one."
        )
    return raw.set_axis(names, axis=1)


def _extract_quotes(table: pd.DataFrame, date_format: str | None, notes: list[str]) -> pd.DataFrame:
    """Find the closes in a wide, long or open-high-low-close table, keeping its order.

    The result has a column for each asset or, for a long table, an index of date and asset.
    """
    columns = [*table.columns]
    date = next(iter(_matching_columns(columns, _DATE)), columns[0])
    # yfinance writes these under the header.
    table = table[~table[date].astype(str).isin(["Ticker", "Date"])]
    others = [name for name in columns if name != date]
    closes = next(filter(None, (_matching_columns(others, kind) for kind in _CLOSES)), [])
    tickers = _matching_columns(others, _ASSET)[:1]
    if not closes:
        excluded = [*tickers, *_matching_columns(others, _NO_ASSET)]
        closes = [name for name in others if name not in excluded and not _is_label(table[name])]
    if not closes or (tickers and len(closes) > 1):
        raise InputError(
            f"It is not clear which of its columns ({_list_names(columns)}) hold prices. Give it a "
            "date and a column for each asset, or the columns date, ticker and close."
        )
    if unused := [name for name in others if name not in (*closes, *tickers)]:
        notes.append(f"Prices come from {_list_names(closes)}. Not used: {_list_names(unused)}.")
    quotes = _parse_prices(table[closes].set_axis(_parse_dates(table[date], date_format)))
    if not tickers:
        return quotes
    names = table[tickers[0]].astype(str).fillna("").str.strip()
    if (blank := (names == "").to_numpy()).any():
        raise InputError(f"A row for {quotes.index[blank][0]:%Y-%m-%d} names no asset. Fill it in.")
    plain = names.str.normalize("NFKC").str.upper().str.rstrip(".")
    usual = names.groupby(plain.to_numpy()).transform("first")
    if (renamed := names != usual).any():
        pairs = (names + " = " + usual)[renamed].unique()
        notes.append(f"Taken as one asset: {_list_names(pairs)}.")
    return quotes.set_index(pd.Index(usual), append=True)


def _matching_columns(columns: Iterable[str], pattern: str) -> list[str]:
    plain = {name: " ".join(re.findall(r"[^\W_]+", name.casefold())) for name in columns}
    return [name for name, words in plain.items() if re.fullmatch(pattern, words[:200])]


def _is_label(column: pd.Series) -> bool:
    """Whether a column holds remarks or row numbers, which would pass for a rising price."""
    text = "".join(column.dropna().astype(str)) if column.dtype.kind == "O" else ""
    if text and not re.search(r"\d", text):
        return True
    first = pd.to_numeric(column.head(20), errors="coerce")
    return bool(first.min() in (0, 1) and (first.diff().iloc[1:] == 1).all())


def _parse_dates(column: pd.Series, date_format: str | None) -> pd.DatetimeIndex:
    codes, distinct = pd.factorize(column.astype(str).fillna("").str.strip())
    texts = pd.Series(distinct)
    days = (
        texts if date_format and "%H" in date_format else texts.str.replace(_TIME, "", regex=True)
    )
    try:
        found = _to_datetime(days, date_format) if date_format else _guess_dates(days)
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


def _guess_dates(days: pd.Series) -> pd.Series:
    """Parse dates of an unknown format. Refuse them if the day and month could be swapped."""
    ambiguous = days.str.fullmatch(_YEAR_LAST)
    plain = _to_datetime(days[~ambiguous], "mixed")
    if not ambiguous.any():
        return plain
    slashed = days[ambiguous].str.replace(r"\D+", "/", regex=True)
    likelier, other = sorted(
        (
            _to_datetime(slashed, f"{order}/%y").fillna(_to_datetime(slashed, f"{order}/%Y"))
            for order in ("%d/%m", "%m/%d")
        ),
        key=lambda reading: -reading.count(),
    )
    if other.notna().all() and (differ := likelier != other).any():
        raise InputError(
            f"In dates like {days[ambiguous][differ].iloc[0]!r}, either the day or the month could "
            f"come first. Say which with {_ASK_FOR_FORMAT}."
        )
    both: pd.Series = pd.concat([plain, likelier])
    return both.sort_index()


def _to_datetime(texts: pd.Series, date_format: str) -> pd.Series:
    return pd.to_datetime(texts, format=date_format, errors="coerce").dt.as_unit("s")


def _parse_prices(cells: pd.DataFrame) -> pd.DataFrame:
    """Parse numbers, with one decimal mark for the whole table. Messages use the date index."""
    if all(map(pd.api.types.is_numeric_dtype, cells.dtypes)):
        return cells.astype(float)
    codes, distinct = pd.factorize(cells.astype(str).fillna("").to_numpy().ravel())
    texts = pd.Series(distinct).str.strip().str.lower()
    texts = texts[~texts.isin(_MISSING)].str.replace(_SYMBOLS, "", regex=True)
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


def _pivot_by_date(quotes: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    long = quotes.index.nlevels > 1
    if (bad := (quotes <= 0) | np.isinf(quotes)).any(axis=None):
        price = quotes.to_numpy()[bad.to_numpy()][0]
        raise InputError(
            f"{_describe_first(quotes, bad)} has the price {price:g}. Prices must be above 0: "
            "give prices, not returns, and leave a missing one empty."
        )
    if (repeats := quotes.index.duplicated()).any():
        groups = quotes.groupby(level=[0, 1] if long else 0, sort=False)
        if (clash := groups.max() > groups.min()).any(axis=None):
            raise InputError(
                f"{_describe_first(groups.max(), clash)} has two different prices. Keep one row a "
                "day or, if the rows are of several assets, name them in a column called ticker."
            )
        days = quotes.index.get_level_values(0)[repeats].unique().astype(str)
        notes.append(
            f"Dropped {format_count(int(repeats.sum()), 'repeated row')}: {_list_names(days)}."
        )
        quotes = groups.first()
    sizes = [quotes.index.get_level_values(n).nunique() for n in range(quotes.index.nlevels)]
    assets = sizes[1] if long else quotes.shape[1]
    check_limit(assets, MAX_ASSETS, "assets")
    check_limit(sizes[0] * assets, MAX_PRICES, "dates times assets")
    if long:
        quotes = quotes.iloc[:, 0].unstack()
    elif not quotes.index.is_monotonic_increasing:
        notes.append("The rows were not in order of date, and were sorted.")
    table = quotes.sort_index().dropna(how="all").dropna(how="all", axis=1)
    if len(table) < 2:
        raise InputError("It has prices for fewer than two dates.")
    if len(days := quotes.index.difference(table.index).astype(str)):
        notes.append(
            f"Dropped {format_count(len(days), 'date')} with no price: {_list_names(days)}."
        )
    if len(empty := quotes.columns.difference(table.columns)):
        notes.append(
            f"Dropped {format_count(len(empty), 'asset')} with no price: {_list_names(empty)}."
        )
    return table


def _describe_first(table: pd.DataFrame, where: pd.DataFrame) -> str:
    row, column = divmod(int(where.to_numpy().argmax()), table.shape[1])
    key = table.index[row]
    date, asset = key if isinstance(key, tuple) else (key, table.columns[column])
    return f"{one_line(asset, 40)} on {date:%Y-%m-%d}"


def _describe_missing(table: pd.DataFrame) -> Iterator[str]:
    if len(late := table.columns[table.iloc[0].isna()]):
        yield f"Listed late, and not held before that: {_list_names(sorted(late))}."
    if len(gone := table.columns[table.iloc[-1].isna()]):
        yield f"Ended early, and sold at the last price: {_list_names(sorted(gone))}."
    holes = table.isna() & table.ffill().notna() & table.bfill().notna()
    if count := int(holes.to_numpy().sum()):
        yield (
            f"{format_count(count, 'missing price')}, first for {_describe_first(table, holes)}. "
            f"The last price stands in for up to {STALE_ROWS} rows, and no trade is made at it."
        )


def _describe_anomalies(table: pd.DataFrame, dates: pd.DatetimeIndex) -> Iterator[str]:
    steps = _days_between(dates)
    if count := int((steps > max(5, 1.6 * np.median(steps))).sum()):
        yield (
            f"{format_count(count, 'gap')} in the calendar, the longest of {steps.max():,} days "
            f"after {dates[int(steps.argmax())]:%Y-%m-%d}. "
            "The move across a gap counts as one row's."
        )
    ratios = table / table.ffill().shift()
    jumps = (ratios > SPLIT_FACTOR) | (ratios < 1 / SPLIT_FACTOR)
    if count := int(jumps.to_numpy().sum()):
        yield (
            f"{format_count(count, 'move')} as large as a split, first for "
            f"{_describe_first(table, jumps)}. Check that the prices are adjusted."
        )


def _days_between(dates: pd.DatetimeIndex) -> np.ndarray:
    return np.diff(dates.to_numpy().astype("datetime64[D]")).astype(int)


def _rows_per_year(dates: pd.DatetimeIndex) -> float:
    usual = float(np.median(_days_between(dates)))
    if usual == 1:
        weekdays = dates.day_of_week
        return 365 if weekdays.nunique() == 7 and (weekdays > 4).mean() > 0.2 else 252
    known = (count for days, count in _YEARLY.items() if abs(usual / days - 1) < 0.1)
    return next(known, float(f"{365.25 / _days_between(dates).mean():.3g}"))


def _list_names(names: Iterable[object]) -> str:
    listed = [one_line(str(name), 40) for name in names]
    more = f" and {len(listed) - NAMES_SHOWN:,} more" if listed[NAMES_SHOWN:] else ""
    return ", ".join(listed[:NAMES_SHOWN]) + more
