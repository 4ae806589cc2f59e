from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evograft.core.dates import parse_date, parse_date_column
from evograft.core.errors import InputError
from evograft.core.numbers import find_decimal_mark, parse_number

NUMBERS = {
    1234.5: ["1,234.5", "1.234,50 €", "1\u202f234,5", "1'234.50", "$1,234.50", "1.2345E+03"],
    -12: ["-12", "\u221212", "(12)", "($12.00)", "$(12)", "12-", "-$12", "$-12", "-12,0 EUR"],
    0.5: [".5", "0,5", "50%", "50 %", "+0.500", "\uff10.\uff15", "0,500"],
    1234567: ["12,34,567", "1.234.567", "1,234,567", "1 234 567"],
}


def test_a_number_is_read_however_it_is_written():
    for value, texts in NUMBERS.items():
        assert {text: float(parse_number(text)) for text in texts} == dict.fromkeys(texts, value)
    others = ["", "4 billion", "1,2,3", "1.2.3", "10²", "--1", "(1", "1_000", "nan", "12 34", "1-2"]
    assert [text for text in others if parse_number(text)] == []


def test_the_column_decides_the_decimal_mark_or_a_message_asks():
    assert find_decimal_mark(["1,125", "2,5"], "x") == ","
    assert find_decimal_mark(["1,125", "2.5"], "x", ",") == "."
    assert find_decimal_mark(["1,125", "7"], "x", ".") == "."
    assert find_decimal_mark(["1.125", "7"], "x") == "."
    for cells in (["1,125", "7"], ["1,125", "2,5", "2.5"]):
        with pytest.raises(InputError, match=r"'1,125' \(column 'x'\) marks decimals or thousands"):
            find_decimal_mark(cells, "x")


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(-(10**12), 10**12), st.integers(0, 4))
def test_a_formatted_number_reads_back(digits, places):
    text = f"{(value := Decimal(digits).scaleb(-places)):,f}"
    assert parse_number(text).value == value
    assert parse_number(text.translate(str.maketrans(",.", ".,")), ",").value == value


def test_a_date_is_read_however_it_is_written():
    days = ["2024-03-21", "March 21, 2024", "21st of March 2024", "21-Mar-24", "21.03.2024"]
    days += ["3/21/24", "Thursday, 21 March 2024", "21. März 2024", "2024年3月21日", "2024/3/21"]
    assert {parse_date(text) for text in days} == {datetime(2024, 3, 21, tzinfo=UTC)}
    times = ["2024-03-21T15:30+01:00", "3/21/2024 2:30 PM", "Thu, 21 Mar 2024 09:30:00 -0500"]
    times += ["2024-03-21 14:30:00 UTC", "Thu Mar 21 14:30:00 2024"]
    assert {parse_date(text) for text in times} == {datetime(2024, 3, 21, 14, 30, tzinfo=UTC)}
    others = ["01/02/2024", "1.2.3", "May", "March 2024", "45000", "2024-02-30", "may 3 be 24"]
    assert [text for text in others if parse_date(text)] == []


def test_the_column_decides_the_order_of_day_and_month_or_a_message_asks():
    def first(*cells):
        return parse_date_column(cells, "when")[0].date()

    assert (
        first("01/02/2024", "13/02/2024") == first("02/01/2024", "02/13/2024") == date(2024, 2, 1)
    )
    assert first("01/02/2024", "02/02/2024", "01/03/2024") == date(2024, 2, 1)
    assert {first(cell) for cell in ("45323", "20240201", "1706745600", "Feb 2024")} == {
        date(2024, 2, 1)
    }
    with pytest.raises(InputError, match=r"'01/02/2024' \(column 'when'\), either the day"):
        first("01/02/2024", "01/03/2024")
