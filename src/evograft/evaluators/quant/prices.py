"""A user's prices as one table by date. What is mended on the way is said, and the rest refused."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from evograft.core.errors import InputError
from evograft.core.text import counted, one_line
from evograft.dataloader import read_rows
from evograft.dataloader.limits import check_limit
from evograft.evaluators.quant.layouts import quotes_of, some

MAX_PRICES, MAX_ASSETS = 10_000_000, 5_000
STALE_ROWS = 5  # for which a strategy is shown the last price in place of a missing one
SPLIT_LIKE = 1.8  # a price that is multiplied or divided by more in one row
_YEARLY = {7: 52, 14: 26, 30: 12, 91: 4}  # by the days between rows


@dataclass(frozen=True)
class Prices:
    """`table` is NaN where there was no quote. The order of its columns tells nothing of them."""

    table: pd.DataFrame
    yearly: float
    said: list[str]
    file: Path | None


def read_prices(source: Any, date_format: str | None, sheet: str | None) -> Prices:
    if isinstance(source, str | os.PathLike):
        raw, file = pd.DataFrame(read_rows(source, sheet=sheet)), Path(source).expanduser()
    elif isinstance(source, pd.DataFrame | pd.Series):
        raw, file = pd.DataFrame(source), None
    else:
        raise InputError(f"prices must be a path or a DataFrame, not {source!r:.60}.")
    said: list[str] = []
    try:
        table = _by_date(quotes_of(_flat(raw), date_format, said), said)
    except InputError as error:
        raise InputError(f"Cannot use {source if file else 'the prices'}. {error}") from None
    dates = pd.DatetimeIndex(table.index)
    said += [*_holes(table), *_oddities(table, dates)]
    order = sorted(table.columns, key=lambda name: hashlib.sha256(ascii(name).encode()).digest())
    return Prices(table[order], _yearly(dates), said, file and file.resolve())


def _flat(raw: pd.DataFrame) -> pd.DataFrame:
    """With the index among the columns, unless it only numbers the rows."""
    if raw.empty:
        raise InputError("It is empty.")
    if not pd.api.types.is_integer_dtype(raw.index) or raw.index.name:
        raw = raw.reset_index(allow_duplicates=True)
    levels = (name if isinstance(name, tuple) else (name,) for name in raw.columns)
    names = pd.Index([" ".join(map(str, parts)).strip() for parts in levels])
    if names.has_duplicates:
        raise InputError(f"Several columns are named {some(names[names.duplicated()])}. Keep one.")
    return raw.set_axis(names, axis=1)


def _by_date(quotes: pd.DataFrame, said: list[str]) -> pd.DataFrame:
    long = quotes.index.nlevels > 1
    if (bad := (quotes <= 0) | np.isinf(quotes)).any(axis=None):
        raise InputError(
            f"{_first(quotes, bad)} has the price {quotes.to_numpy()[bad.to_numpy()][0]:g}. Prices "
            "must be above 0: give prices, not returns, and leave a missing one empty."
        )
    if (repeats := quotes.index.duplicated()).any():
        groups = quotes.groupby(level=[0, 1] if long else 0, sort=False)
        if (clash := groups.max() > groups.min()).any(axis=None):
            raise InputError(
                f"{_first(groups.max(), clash)} has two different prices. Keep one row a day or, "
                "if the rows are of several assets, name them in a column called ticker."
            )
        days = quotes.index.get_level_values(0)[repeats].unique().astype(str)
        said.append(f"Dropped {counted(int(repeats.sum()), 'repeated row')}: {some(days)}.")
        quotes = groups.first()
    sizes = [quotes.index.get_level_values(n).nunique() for n in range(quotes.index.nlevels)]
    assets = sizes[1] if long else quotes.shape[1]
    check_limit(assets, MAX_ASSETS, "assets")
    check_limit(sizes[0] * assets, MAX_PRICES, "dates times assets")
    if long:
        quotes = quotes.iloc[:, 0].unstack()
    elif not quotes.index.is_monotonic_increasing:
        said.append("The rows were not in order of date, and were sorted.")
    table = quotes.sort_index().dropna(how="all").dropna(how="all", axis=1)
    if len(table) < 2:
        raise InputError("It has prices for fewer than two dates.")
    if len(days := quotes.index.difference(table.index).astype(str)):
        said.append(f"Dropped {counted(len(days), 'date')} with no price: {some(days)}.")
    if len(empty := quotes.columns.difference(table.columns)):
        said.append(f"Dropped {counted(len(empty), 'asset')} with no price: {some(empty)}.")
    return table


def _first(table: pd.DataFrame, where: pd.DataFrame) -> str:
    row, column = divmod(int(where.to_numpy().argmax()), table.shape[1])
    key = table.index[row]
    date, asset = key if isinstance(key, tuple) else (key, table.columns[column])
    return f"{one_line(asset, 40)} on {date:%Y-%m-%d}"


def _holes(table: pd.DataFrame) -> Iterator[str]:
    if len(late := table.columns[table.iloc[0].isna()]):
        yield f"Listed late, and not held before that: {some(sorted(late))}."
    if len(gone := table.columns[table.iloc[-1].isna()]):
        yield f"Ended early, and sold at the last price: {some(sorted(gone))}."
    holes = table.isna() & table.ffill().notna() & table.bfill().notna()
    if count := int(holes.to_numpy().sum()):
        yield (
            f"{counted(count, 'missing price')}, first for {_first(table, holes)}. The last price "
            f"stands in for up to {STALE_ROWS} rows, and no trade is made at it."
        )


def _oddities(table: pd.DataFrame, dates: pd.DatetimeIndex) -> Iterator[str]:
    steps = _steps(dates)
    if count := int((steps > max(5, 1.6 * np.median(steps))).sum()):
        yield (
            f"{counted(count, 'gap')} in the calendar, the longest of {steps.max():,} days after "
            f"{dates[int(steps.argmax())]:%Y-%m-%d}. The move across a gap counts as one row's."
        )
    ratios = table / table.ffill().shift()
    jumps = (ratios > SPLIT_LIKE) | (ratios < 1 / SPLIT_LIKE)
    if count := int(jumps.to_numpy().sum()):
        yield (
            f"{counted(count, 'move')} as large as a split, first for {_first(table, jumps)}. "
            "Check that the prices are adjusted."
        )


def _steps(dates: pd.DatetimeIndex) -> np.ndarray:
    return np.diff(dates.to_numpy().astype("datetime64[D]")).astype(int)


def _yearly(dates: pd.DatetimeIndex) -> float:
    usual = float(np.median(_steps(dates)))
    if usual == 1:
        weekdays = dates.day_of_week
        return 365 if weekdays.nunique() == 7 and (weekdays > 4).mean() > 0.2 else 252
    known = (count for days, count in _YEARLY.items() if abs(usual / days - 1) < 0.1)
    return next(known, float(f"{365.25 / _steps(dates).mean():.3g}"))
