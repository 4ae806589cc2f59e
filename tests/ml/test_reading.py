import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from evograft import InputError
from evograft.evaluators import ml_evaluator
from tests.ml.tables import bowl, evaluate, jobs, rings

TABLE = rings(60)
ROWS = np.arange(60)


def made(table=TABLE, **options):
    return ml_evaluator(table, **{"target": "label"} | options)


@pytest.mark.parametrize(
    "style", [{}, {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"}, {"na_rep": "N/A"}]
)
def test_a_file_however_it_is_saved_is_the_same_table(style):
    table = TABLE.assign(x=TABLE.x.where(ROWS % 7 > 0), town=np.where(ROWS % 2, "Köln", "None"))
    table.to_csv("table.csv", index=False, **style)
    assert made("table.csv").identity == made(table).identity


def test_a_row_of_units_does_not_make_text_of_numbers():
    assert "0 of text" in made(pd.concat([pd.DataFrame({"x": ["cm"]}), TABLE])).plan


def test_numbers_are_read_through_their_ornaments():
    cells = ["$1,234.50", "(2.5)", "12 %", "1 000", "3-", "?"]
    train = jobs(made(TABLE.assign(sum=cells * 10)))[0][0]
    assert {*train["sum"].dropna()} == {1234.5, -2.5, 0.12, 1000, -3}


def test_the_other_columns_say_what_a_comma_or_a_point_means():
    german = TABLE.assign(x=[f"{n},5" for n in ROWS], y="1.250")
    assert {*jobs(made(german))[0][0].y} == {1250}
    assert {*jobs(made(TABLE.assign(y="1,250")))[0][0].y} == {1250}
    with pytest.raises(InputError, match=r"'1,250' \(column 'y'\) marks decimals or thou"):
        made(TABLE.assign(x=ROWS, y="1,250"))


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (TABLE.label, "classification into 2 classes: predict 'label', by accuracy (higher"),
        (ROWS % 3, "classification into 3 classes"),
        (ROWS % 6 == 0, "by balanced_accuracy"),
        (ROWS, "regression: predict 'label', by rmse (lower"),
        (ROWS % 3 / 2, "regression"),
        (np.where(ROWS < 3, np.nan, ROWS), "Left out for want of a target: 3 rows."),
    ],
)
def test_the_plan_states_what_was_inferred(labels, said):
    assert said in made(TABLE.assign(label=labels)).plan


@pytest.mark.parametrize(
    ("table", "options", "said"),
    [
        (TABLE, {"target": "lable"}, "Did you mean 'label'"),
        (TABLE, {"metric": "auc"}, "Choose from: 'accuracy'"),
        (TABLE, {"metric": "rmse"}, "'in' (data row 1, column 'label') is not a number"),
        (TABLE, {"id": "label"}, "cannot also be the id"),
        (TABLE, {"group": "x", "time": "y"}, "either by group or by time"),
        (TABLE, {"predict": TABLE[["x"]]}, "lack the table's column 'y'"),
        (
            TABLE,
            {"predict": TABLE.assign(y="tall")},
            "'tall' (data row 1, column 'y') is not a number",
        ),
        (TABLE[:20], {}, "needs 30 rows"),
        (TABLE[["label"]], {}, "no column to predict"),
        (TABLE.assign(label=1), {}, "nothing to learn"),
        (TABLE.assign(label=ROWS % 5 + 1), {}, "may be classes or amounts"),
        (
            TABLE.assign(label=[*ROWS[1:], "5 kg"]),
            {},
            "'5 kg' (data row 60, column 'label') is not",
        ),
        (TABLE.assign(label=ROWS == 0), {}, "more rows of the rarer values"),
        (TABLE.assign(site=ROWS % 3), {"group": "site"}, "at least 10 groups"),
        (TABLE.assign(key=ROWS % 50), {"id": "key"}, "(data row 51, column 'key') is also that of"),
        (TABLE.assign(day="01/02/2024"), {"time": "day"}, "like 2024-01-31"),
        (bowl(60), {"metric": "accuracy"}, "too many to be classes"),
        (TABLE.assign(x=[*ROWS[1:], "Total"]), {}, "looks like a row of totals"),
        (TABLE.assign(label=None), {}, "and has 0"),
        ([1, 2], {}, "a path or a pandas DataFrame"),
    ],
)
def test_bad_input_is_refused_by_its_cause(table, options, said):
    with pytest.raises(InputError) as refusal:
        made(table, **options)
    assert said in str(refusal.value)


def test_classes_keep_their_zeros_and_have_one_spelling():
    codes = made(TABLE.assign(label=np.where(ROWS % 2, "007", "010")))
    assert {*jobs(codes)[0][1]} == {"007", "010"}
    typed = TABLE.assign(label=["Yes", "no", "yes", "no", "Yes", "No "] * 10)
    assert made(typed).identity == made(TABLE.assign(label=["Yes", "no"] * 30)).identity


def test_a_run_that_read_its_classes_as_numbers_resumes():
    began = made(TABLE.assign(label=np.where(ROWS % 2, 7, 10))).identity
    now = made(TABLE.assign(label=np.where(ROWS % 2, "007", "010")))
    assert now.identity != began == now.for_run(began).identity


def test_times_are_read_as_people_write_them():
    days = pd.date_range("2024-01-01", periods=60)
    forms = "%Y-%m-%d", "%d.%m.%Y", "%b %d, %Y"
    splits = [
        made(TABLE.assign(label=ROWS % 2, day=days.strftime(form)), time="day")._split
        for form in forms
    ]
    assert [[*split.sealed.test] for split in splits] == [[*range(48, 60)]] * 3


def test_sorted_serial_days_are_times_under_any_name():
    table = TABLE.assign(label=ROWS % 2, signup=45_292 + 3 * ROWS)
    assert [*made(table)._split.sealed.test] == [*range(48, 60)]


@pytest.mark.thorough
def test_a_sheet_is_named_and_parquet_is_read_and_hidden(cli):
    with pd.ExcelWriter("book.xlsx") as book:
        TABLE.to_excel(book, sheet_name="train", index=False)
        TABLE[:40].to_excel(book, sheet_name="old", index=False)
    assert "40 rows" in made("book.xlsx", sheet="old").plan
    assert "--sheet" in cli("ml", "--help").out
    TABLE.to_parquet("table.parquet")
    assert made("table.parquet").identity == made().identity
    assert made("table.parquet").hidden == [Path("table.parquet").resolve()]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(InputError, match="`ml` extra"):
        made()


def test_the_plan_warns_of_a_leak_and_a_stray_cell():
    assert "Warning" not in made().plan
    odd = TABLE.assign(code=TABLE.label.str.upper(), y=[*ROWS[1:], "l2"])
    plan = made(odd).plan
    assert "gives the target away: 'code'." in plan
    assert "read as text, because of 'l2' (data row 60, column 'y')" in plan
    assert "away: 'twice'." in made(bowl().eval("twice = 2 * label")).plan


def test_identity_follows_the_data_and_every_setting():
    table = TABLE.assign(pair=ROWS // 2, key=ROWS)
    settings = [{}, {"seed": 1}, {"metric": "f1"}, {"group": "pair"}, {"id": "key"}]
    settings += [{"predict": table}, {"predict": table[1:]}]
    tables = [table.assign(x=table.x.where(ROWS > 0, 9)), table.rename(columns={"x": "z"})]
    tables += [table.assign(label=table.label.where(ROWS > 0, "out"))]
    every = [*(made(table, **each) for each in settings), *map(made, tables)]
    assert len({each.identity for each in every}) == len(every)


@pytest.mark.parametrize("table", [TABLE, bowl(60)], ids=["classes", "amounts"])
def test_the_start_copes_with_text_and_gaps_and_repeats_itself(table):
    table = table.assign(x=table.x.where(ROWS % 4 > 0), never=np.nan, note=[f"n{n}" for n in ROWS])
    table.assign(kind=np.where(ROWS % 3, "a", "")).to_csv(path := Path("mixed.csv"))
    evaluator = made(path)
    first, second = (evaluate(evaluator, evaluator.start, sealed=True) for _ in range(2))
    assert first == second
    assert np.isfinite(first.score)


def test_the_brief_is_bounded():
    wide = pd.DataFrame({f"{n}{'c' * 500}": [f"{r}{'v' * 500}" for r in ROWS] for n in range(45)})
    brief = made(wide.assign(label=TABLE.label)).brief
    assert len(brief) < 15_000
    assert "and 5 more, of which 5 hold text" in brief
