import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from evograft import InputError
from evograft.evaluators import quant_evaluator
from tests.quant.market import prices

TABLE = (prices(130) * 30).round(2)
LONG = TABLE.reset_index().melt("Date", var_name="Symbol", value_name="Close")
ONE = TABLE[["ACME"]]
BARS = ONE.rename(columns={"ACME": "Adj Close"}).assign(Open=1, Close=2, Volume=0)


def read(text, **options):
    Path("prices.csv").write_text(text)
    return quant_evaluator("prices.csv", **options)


def changed(value, rows=20, column=0):
    table = TABLE.astype(object)
    table.iloc[rows, column] = value
    return table.to_csv()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (TABLE.to_csv(), "3 assets on 130 dates from 2019-01-01, taken as 252 a year"),
        (TABLE[::-1].to_csv(), "were sorted"),
        (TABLE.sample(frac=1, random_state=0).to_csv(), "were sorted"),
        (pd.concat([TABLE, TABLE[2:3]]).to_csv(), "Dropped 1 repeated row: 2019-01-03"),
        (TABLE.to_csv() + "2019-01-05,,NA,#N/A\n", "Dropped 1 date with no price: 2019-01-05"),
        (TABLE.assign(GONE="").to_csv(), "Dropped 1 asset with no price: GONE"),
        (TABLE.assign(Volume=5).reset_index().to_csv(), "Not used: (index), Volume"),
        (TABLE.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y"), ""),
        (TABLE.map("${:,.2f}".format).to_csv(date_format="%m/%d/%y"), ""),
        (TABLE.to_csv(date_format="%b %d, %Y"), ""),
        (TABLE.to_csv(date_format="%Y%m%d"), ""),
        (TABLE.tz_localize("America/New_York").to_csv(), ""),
        (LONG.assign(Volume=7).to_csv(index=False), "Prices come from Close. Not used: Volume"),
        (pd.concat([LONG, LONG[:1]]).to_csv(index=False), "1 repeated row"),
        (LONG.to_csv(index=False).replace("03,BOLT", "03,bolt."), "one asset: bolt. = BOLT"),
        (TABLE.assign(Remarks="checked").to_csv(), "Not used: Remarks"),
        (TABLE.to_csv() + "Total,1,2,3\n", "Dropped the last row"),
        (TABLE.to_csv().replace("\n", "\n,USD,USD,EUR\n", 1), "Dropped the first row"),
    ],
    ids=range(18),
)
def test_a_file_as_people_save_it_is_the_clean_one(text, said):
    found = read(text)
    assert found.identity == quant_evaluator(TABLE).identity and said in found.plan


def test_bars_give_their_adjusted_close():
    yahoo = BARS.to_csv().replace("Date", "Price").replace("\n", "\nTicker,X,X,X,X\nDate,,,,\n", 1)
    stacked = pd.concat({"Close": ONE, "Volume": ONE * 2}, axis=1)
    found = [read(BARS.to_csv()), read(yahoo), *map(quant_evaluator, (stacked, ONE["ACME"]))]
    assert {each.identity for each in found} == {quant_evaluator(ONE).identity}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (changed("", [20, 21]), "2 missing prices, first for ACME on 2019-01-29"),
        (changed("", slice(0, 40)), "Listed late, and not held before that: ACME"),
        (changed("", slice(100, None), 1), "Ended early, and sold at the last price: BOLT"),
        (changed(700, slice(20, None)), "1 move as large as a split, first for ACME on 2019-01-29"),
        (TABLE.drop(TABLE.index[20:30]).to_csv(), "longest of 15 days after 2019-01-28"),
    ],
    ids=range(5),
)
def test_holes_are_named(text, said):
    assert said in read(text).plan


def bars(*names):
    close = ONE["ACME"]
    opened = close.shift().bfill()
    ends = pd.concat([opened, close], axis=1)
    columns = [opened, ends.max(axis=1) * 1.004, ends.min(axis=1) * 0.997, close, close * 0 + 5000]
    return pd.concat(columns, axis=1, keys=names[1:]).round(2).rename_axis(names[0])


@pytest.mark.parametrize(
    "header", ["Datum;Erster;Hoch;Tief;Schlusskurs;Stuecke", "日付;始値;高値;安値;終値;出来高"]
)
def test_one_share_is_one_asset_in_another_language(header):
    text = bars(*header.split(";")).to_csv(sep=";", decimal=",", date_format="%d.%m.%Y")
    assert read(text).identity == quant_evaluator(ONE).identity


def test_one_share_under_unknown_names_is_asked_about():
    with pytest.raises(InputError, match=r"high in 'Ylin' and the low in 'Alin'.*perhaps 'Päätös'"):
        quant_evaluator(bars("Päivä", "Avaus", "Ylin", "Alin", "Päätös", "Vaihto"))
    apart = TABLE * [1, 10, 100]
    assert "3 assets" in quant_evaluator(apart).plan


def test_parquet_is_read_and_hidden():
    TABLE.to_parquet("prices.parquet")
    found = quant_evaluator("prices.parquet")
    assert found.identity == quant_evaluator(TABLE).identity
    assert found.hidden == [Path("prices.parquet").resolve()]


def test_a_hole_is_filled_from_the_past_and_not_for_long():
    shown = read(ONE.mask((ONE.index > "2019-01-14")[:, None] & (ONE.index < "2019-01-24")[:, None])
                 .assign(BOLT=TABLE["BOLT"]).to_csv()).walk.folds[0].shown  # fmt: skip
    (holed,) = shown.T[np.isnan(shown).any(axis=0)]
    assert (holed[10:15] == holed[9]).all() and [*np.flatnonzero(np.isnan(holed))] == [15, 16]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (TABLE.to_csv() + "2019-01-03,1,2,3\n", "ACME on 2019-01-03 has two different prices"),
        (LONG.to_csv(index=False) + "2019-01-03,BOLT,2\n", "BOLT on 2019-01-03 has two different"),
        (LONG.to_csv(index=False) + "2019-01-03,,2\n", "2019-01-03 names no asset"),
        (changed(0), "ACME on 2019-01-29 has the price 0"),
        (changed(-1.5), "has the price -1.5"),
        (changed("halted"), "'halted' in the column 'ACME' on 2019-01-29 is not a price"),
        (TABLE.to_csv() + "Later,1,2,3\n", "'Later' in the column 'Date' is not a date"),
        (TABLE.to_csv(index=False), "is not a date"),
        (TABLE.map("{:,.0f}".format).to_csv(), "marks decimals or thousands"),
        (TABLE[:100].to_csv(), "100 dates, .* need 120"),
        (TABLE[[]].assign(Volume=1).to_csv(), "not clear which of its columns"),
    ],
    ids=range(11),
)
def test_what_cannot_be_mended_is_refused_by_name(text, why):
    with pytest.raises(InputError, match=why):
        read(text)


def test_an_ambiguous_order_of_day_and_month_is_asked_for():
    monthly = TABLE.set_axis(pd.date_range("2001-01-01", periods=130, freq="MS"))
    text = monthly.to_csv(date_format="%d/%m/%Y")
    with pytest.raises(InputError, match=r"'01/02/2001' .*, either the day or the month"):
        read(text)
    assert read(text, date_format="%d/%m/%Y").identity == quant_evaluator(monthly).identity


@pytest.mark.parametrize(
    ("step", "yearly", "unit"), [("D", 365, "day"), ("W", 52, "week"), ("BME", 12, "month")]
)
def test_the_calendar_sets_the_year(step, yearly, unit):
    found = quant_evaluator(TABLE.set_axis(pd.date_range("2001-01-01", periods=130, freq=step)))
    assert f"as {yearly} a year" in found.plan and "gap" not in found.plan
    assert found.sealed == (26, unit)


@pytest.mark.parametrize("bad", [{"cost": -1}, {"folds": 4}, {"delay": 0.5}, {"gap": 50}])
def test_bad_terms_are_refused(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        quant_evaluator(TABLE, **bad)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(InputError, match="`quant` extra"):
        quant_evaluator("prices.csv")
