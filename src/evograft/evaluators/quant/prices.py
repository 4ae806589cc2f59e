"""Reads a user's prices into one table by date, reporting each repair."""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from evograft.core.dates import parse_date_column
from evograft.core.errors import InputError
from evograft.core.numbers import (
    DecimalMark,
    find_decimal_mark,
    is_missing,
    list_decimal_marks,
    number_readings,
    parse_number,
)
from evograft.core.text import format_count, format_list, one_line
from evograft.dataloader.files import read_table
from evograft.dataloader.limits import check_limit

MAX_PRICES, MAX_ASSETS = 10_000_000, 5_000
STALE_ROWS = 5  # for so many rows, a strategy sees the last price in place of a missing one
SPLIT_FACTOR = 1.8  # a price that moves by a larger factor in one row may be a stock split
_YEARLY = {7: 52, 14: 26, 30: 12, 91: 4}  # rows a year, by the days between rows

NAMES_SHOWN = 5
# Names are matched without their accents.
_DATE = (
    r"(\w+ )?date|date ?time|timestamp|time|day|week|month|datum|data|fecha|tarih"
    "|дата|日期|日付|날짜"
)
_ASSET = (
    r"(ticker|symbol[eo]?|simbolo|asset|stock|security|instrument)( \w+)?|name|code|isin|permno|wkn"
    r"|aktie|wertpapier|тикер|(股票)?代码|銘柄"
)
_LOCAL_CLOSES = (
    "schluss(kurs)?|letzter|zuletzt|(cours de )?cloture|dernier|fermeture|(precio de )?cierre"
    "|ultimo|chiusura|fechamento|slot(koers)?|zamkniecie|ostatnio|slutkurs|stangningskurs|sluttkurs"
    "|lukkekurs|kapan.s|(цена )?закрыти[ея]|收盘价?|收盤價?|終値|종가"
)
# The first pattern that matches is used. The first two allow an asset's name, as in `AAPL Close`.
_CLOSES = (
    r"(.* )?(adj(usted)? ?close|close ?adj(usted)?|adjusted)( .*)?",
    r"(?!(.* )?prev)(.* )?clos(e|ing)( .*)?",
    _LOCAL_CLOSES,
    r"price|last|last price|px last|nav|value|kurs|preis|cours|prix|precio|prezzo|preco|цена",
)
_TOTAL = r"(?i)(grand )?(totals?|sum|summe|average|mean):?"
_NO_ASSET = r"(.* )?(volume|vol|volumen|umsatz|stuecke|stucke|объем|成交量|出来高)( .*)?"
MAX_BAR_COLUMNS, BAR_ROWS = 15, 250  # of a table that is searched for a high and a low
MAX_RANGE_IN_MOVES = 12

_TIME = r"(?i)[T ,]+\d{1,2}:\d\d.*$"  # drops the zone too: a close belongs to its local day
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
    files: list[Path]


def read_prices(source: Any, date_format: str | None, sheet: str | None) -> PriceTable:
    if isinstance(source, str | os.PathLike):
        read = read_table(source, sheet=sheet, numbers="stored")
        raw, files = pd.DataFrame(read.rows), read.files
    elif isinstance(source, pd.DataFrame | pd.Series):
        raw, files = pd.DataFrame(source), []
    else:
        raise InputError(f"prices must be a path or a DataFrame, not {source!r:.60}.")
    notes: list[str] = []
    try:
        table = _pivot_by_date(_extract_quotes(_flatten(raw), date_format, notes), notes)
    except InputError as error:
        raise InputError(f"Cannot use {source if files else 'the prices'}. {error}") from None
    dates = pd.DatetimeIndex(table.index)
    notes += [*_describe_missing(table), *_describe_anomalies(table, dates)]
    order = sorted(table.columns, key=lambda name: hashlib.sha256(ascii(name).encode()).digest())
    return PriceTable(table[order], _rows_per_year(dates), notes, files)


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
    table = _drop_units_and_total(table, date, notes)
    others = [name for name in columns if name != date]
    closes = next(filter(None, (_matching_columns(others, kind) for kind in _CLOSES)), [])
    tickers = _matching_columns(others, _ASSET)[:1]
    if not closes:
        excluded = [*tickers, *_matching_columns(others, _NO_ASSET)]
        closes = [name for name in others if name not in excluded and not _is_label(table[name])]
        _refuse_bars(table[closes])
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


def _drop_units_and_total(table: pd.DataFrame, date: str, notes: list[str]) -> pd.DataFrame:
    """Drop a first row with no digit in it, such as one of currencies, and a last row of totals."""
    if len(table) > 2 and not re.search(r"\d", "".join(map(str, table.iloc[0]))):
        notes.append("Dropped the first row, which has no date and no price.")
        table = table[1:]
    if len(table) > 2 and re.fullmatch(_TOTAL, str(table[date].iloc[-1])):
        notes.append("Dropped the last row, which holds totals.")
        table = table[:-1]
    return table


def _matching_columns(columns: Iterable[str], pattern: str) -> list[str]:
    plain = {n: " ".join(re.findall(r"[^\W_]+", _remove_accents(n).casefold())) for n in columns}
    return [name for name, words in plain.items() if re.fullmatch(pattern, words[:200])]


def _remove_accents(text: str) -> str:
    kept = (c for c in unicodedata.normalize("NFD", text) if not unicodedata.combining(c))
    return unicodedata.normalize("NFC", "".join(kept))


def _read_numbers(column: pd.Series, mark: DecimalMark = ".") -> pd.Series:
    """Return a column's numbers, with NaN for every other cell."""
    found = {text: parse_number(text, mark) for text in column.dropna().astype(str).unique()}
    return column.astype(str).map({t: float(n) for t, n in found.items() if n}).astype(float)


def _is_label(column: pd.Series) -> bool:
    """Whether a column holds remarks or row numbers, which would pass for a rising price."""
    text = "".join(column.dropna().astype(str)) if column.dtype.kind == "O" else ""
    if text and not re.search(r"\d", text):
        return True
    first = _read_numbers(column.head(20))
    return bool(first.min() in (0, 1) and (first.diff().iloc[1:] == 1).all())


def _refuse_bars(cells: pd.DataFrame) -> None:
    """Refuse one asset's open, high, low and close under names that are not known.

    The high and the low closely enclose the others on every row. Different assets would cross.
    """
    if not 3 <= cells.shape[1] <= MAX_BAR_COLUMNS:
        return
    sample = cells.head(BAR_ROWS)
    marks = list_decimal_marks(sample.astype(str).fillna("").to_numpy().ravel())
    numbers = sample.apply(_read_numbers, mark="," if marks == {","} else ".")
    for high, low in permutations(numbers.columns, 2):
        top, bottom = numbers[high], numbers[low]
        spread = (top - bottom).median()
        inside = [
            name
            for name in numbers.columns.drop([high, low])
            if numbers[name].between(bottom, top).mean() > 0.95
        ]
        # A bar's range is about one row's move. Assets that stay apart are many moves apart.
        if inside and 0 < spread < MAX_RANGE_IN_MOVES * numbers[inside[-1]].diff().abs().median():
            raise InputError(
                f"Its columns look like one asset's prices within each day, with the high in "
                f"{one_line(high)!r} and the low in {one_line(low)!r}. Rename the column of "
                f"closing prices, perhaps {one_line(inside[-1])!r}, to close. If they are "
                "separate assets, give the columns date, ticker and close."
            )


def _parse_dates(column: pd.Series, date_format: str | None) -> pd.DatetimeIndex:
    codes, distinct = pd.factorize(column.astype(str).fillna("").str.strip())
    texts, name = pd.Series(distinct), one_line(str(column.name))
    days = (
        texts if date_format and "%H" in date_format else texts.str.replace(_TIME, "", regex=True)
    )
    if date_format:
        try:
            found = pd.to_datetime(days, format=date_format, errors="coerce").dt.tz_localize(None)
        except (ValueError, OverflowError) as error:
            raise InputError(f"Its dates cannot be read: {one_line(str(error), 200)}") from None
    else:
        whole = days.str.replace(r"^(\d{4})$", r"\1-01", regex=True)  # a year
        dates = parse_date_column([*whole], name, f"Say which with {_ASK_FOR_FORMAT}.")
        found = pd.Series([date and date.replace(tzinfo=None) for date in dates], dtype="M8[us]")
    if (unread := ~found.dt.year.between(1700, 2200)).any():
        raise InputError(
            f"{one_line(texts[unread].iloc[0])!r} in the column {name!r} is not a date. Write "
            f"dates like 2024-01-31 in a column named date, or give {_ASK_FOR_FORMAT}."
        )
    return pd.DatetimeIndex(found).normalize().as_unit("s").take(codes)


def _parse_prices(cells: pd.DataFrame) -> pd.DataFrame:
    """Parse numbers, with one decimal mark for the whole table. Messages use the date index."""
    if all(map(pd.api.types.is_numeric_dtype, cells.dtypes)):
        return cells.astype(float)
    codes, distinct = pd.factorize(cells.astype(str).fillna("").to_numpy().ravel())

    def locate(code: int) -> tuple[int, str]:
        row, column = divmod(int((codes == code).argmax()), cells.shape[1])
        return row, one_line(cells.columns[column])

    texts = pd.Series(distinct, dtype=object)
    plain = texts.str.fullmatch(r"[0-9]+\.(?:[0-9]{1,2}|[0-9]{4,})").astype(bool)  # the fast path
    others: list[int] = texts.index[~plain].tolist()
    readings = {n: number_readings(distinct[n]) for n in others if not is_missing(distinct[n])}
    votes = Counter(mark for found in readings.values() if len(found) == 1 for mark in found)
    votes["."] += int(plain.sum())
    mark: DecimalMark = "," if votes[","] > votes["."] else "."
    if (
        not votes.total()
        and (first := next((n for n in readings if "," in texts[n]), None)) is not None
    ):
        find_decimal_mark([texts[first]], locate(first)[1])
    misfits = [n for n, found in readings.items() if mark not in found or found[mark].percent]
    for code in sorted([*misfits, *(texts.index[plain] if mark == "," else ())])[:1]:
        row, name = locate(code)
        raise InputError(
            f"{one_line(texts[code])!r} in the column {name!r} on {cells.index[row]:%Y-%m-%d} is "
            "not a price. Write it like the others, leave the cell empty, or delete the column if "
            "it holds no prices."
        )
    values = texts.where(plain).astype(float).to_numpy(copy=True)
    values[[*readings]] = [float(found[mark]) for found in readings.values()]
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
    return format_list((one_line(str(name), 40) for name in names), NAMES_SHOWN)
