"""Finds the dates, the assets and their closes in a wide, long or open-high-low-close table."""

from __future__ import annotations

import re
from collections.abc import Iterable

import pandas as pd

from evograft.core.errors import InputError
from evograft.core.text import one_line
from evograft.evaluators.quant.spelling import dates_of, numbers_of

NAMES_SHOWN = 5
_DATE = r"(\w+ )?date|date ?time|timestamp|time|day|week|month|datum"
_ASSET = r"(ticker|symbol|asset|stock|security|instrument)( \w+)?|name|code|isin|permno"
# The first kind that is there is used. The first two may carry an asset's name, as `AAPL Close`.
_CLOSES = (
    r"(.* )?(adj(usted)? ?close|close ?adj(usted)?|adjusted)( .*)?",
    r"(?!(.* )?prev)(.* )?clos(e|ing)( .*)?",
    r"price|last|last price|px last|nav|value",
)
_NO_ASSET = r"(.* )?(volume|vol)( .*)?"


def quotes_of(table: pd.DataFrame, date_format: str | None, said: list[str]) -> pd.DataFrame:
    """Prices by date, in the table's order: a column for each asset, or an index of both."""
    columns = [*table.columns]
    date = next(iter(_named(columns, _DATE)), columns[0])
    # yfinance writes these under the header.
    table = table[~table[date].astype(str).isin(["Ticker", "Date"])]
    others = [name for name in columns if name != date]
    closes = next(filter(None, (_named(others, kind) for kind in _CLOSES)), [])
    tickers = _named(others, _ASSET)[:1]
    if not closes:
        unfit = [*tickers, *_named(others, _NO_ASSET)]
        closes = [name for name in others if name not in unfit and not _is_label(table[name])]
    if not closes or (tickers and len(closes) > 1):
        raise InputError(
            f"It is not clear which of its columns ({some(columns)}) hold prices. Give it a date "
            "and a column for each asset, or the columns date, ticker and close."
        )
    if unused := [name for name in others if name not in (*closes, *tickers)]:
        said.append(f"Prices come from {some(closes)}. Not used: {some(unused)}.")
    quotes = numbers_of(table[closes].set_axis(dates_of(table[date], date_format)))
    if not tickers:
        return quotes
    names = table[tickers[0]].astype(str).fillna("").str.strip()
    if (blank := (names == "").to_numpy()).any():
        raise InputError(f"A row for {quotes.index[blank][0]:%Y-%m-%d} names no asset. Fill it in.")
    plain = names.str.normalize("NFKC").str.upper().str.rstrip(".")
    usual = names.groupby(plain.to_numpy()).transform("first")
    if (respelt := names != usual).any():
        pairs = (names + " = " + usual)[respelt].unique()
        said.append(f"Taken as one asset: {some(pairs)}.")
    return quotes.set_index(pd.Index(usual), append=True)


def _named(columns: Iterable[str], pattern: str) -> list[str]:
    plain = {name: " ".join(re.findall(r"[^\W_]+", name.casefold())) for name in columns}
    return [name for name, words in plain.items() if re.fullmatch(pattern, words[:200])]


def _is_label(column: pd.Series) -> bool:
    """Remarks, or row numbers, which would pass for an asset that never falls."""
    text = "".join(column.dropna().astype(str)) if column.dtype.kind == "O" else ""
    if text and not re.search(r"\d", text):
        return True
    first = pd.to_numeric(column.head(20), errors="coerce")
    return bool(first.min() in (0, 1) and (first.diff().iloc[1:] == 1).all())


def some(names: Iterable[object]) -> str:
    listed = [one_line(str(name), 40) for name in names]
    more = f" and {len(listed) - NAMES_SHOWN:,} more" if listed[NAMES_SHOWN:] else ""
    return ", ".join(listed[:NAMES_SHOWN]) + more
