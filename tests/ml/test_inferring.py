"""The split that `ml` chooses when it is given no group and no time."""

import numpy as np
import pandas as pd
import pytest

from evograft import InputError
from evograft.core.errors import Rejected
from evograft.evaluators import ml_evaluator
from tests.ml.tables import CLASSIFIER, evaluate, jobs, returning

ROWS = np.arange(400)
DAYS = pd.Timestamp("2023-01-01") + pd.to_timedelta(ROWS, "D")


def noise(size, seed):
    return np.random.default_rng(seed).normal(size=size).round(4)


def patients():
    """Eight visits each. The features tell who it is, and the label is a coin for each patient."""
    who = ROWS % 50
    x, y = (noise(50, seed)[who] + noise(400, seed + 5) / 100 for seed in (0, 1))
    return pd.DataFrame({"patient_id": who + 1, "x": x, "y": y, "label": noise(50, 2)[who] > 0})


def walk(**columns):
    return pd.DataFrame({**columns, "row_no": ROWS + 0.5, "label": noise(400, 3).cumsum()})


def made(table, **options):
    return ml_evaluator(table, target="label", **options).for_run(None)


@pytest.mark.parametrize("table", [patients(), patients().assign(visit_date=DAYS.astype(str))])
def test_a_repeated_id_is_the_group(table):
    evaluator = made(table, predict=table)
    assert "Rows that share 'patient_id' stay on one side." in evaluator.plan
    for train, _, test in [*jobs(evaluator), jobs(evaluator, sealed=True)[0]]:
        assert "patient_id" not in train
        assert {*table.merge(train).patient_id}.isdisjoint(table.merge(test).patient_id)
    assert evaluate(evaluator, CLASSIFIER).score < 0.7
    assert evaluate(made(table, group="none"), CLASSIFIER).score > 0.95


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("patient_code", "P{:03}"),
        ("patientnumber", "P{:03}"),
        ("email_address", "u{}@example.org"),
        ("contact", "u{}@example.org"),
        ("subject", "S{:03}"),
        ("device", "{}"),
        ("driver", "D{:03}"),
    ],
)
def test_an_identifier_is_found_under_other_names(name, form):
    table = patients()
    table[name] = table.pop("patient_id").map(form.format)
    assert f"Rows that share {name!r} stay on one side." in made(table).plan


def test_an_id_with_few_values_is_the_group_only_if_the_target_depends_on_it():
    table = walk(account_id=ROWS % 10 + 1, labeler_id=ROWS % 25 + 1).assign(label=noise(400, 3))
    assert made(table).identity == made(table, group="none").identity
    table["label"] += 5 * noise(10, 7)[ROWS % 10]
    assert "Rows that share 'account_id'" in made(table).plan


@pytest.mark.parametrize(
    "table",
    [
        walk(date=DAYS).sample(frac=1, random_state=0),
        walk(when=DAYS.strftime("%d.%m.%Y")).sample(frac=1, random_state=0),
        walk(timestamp=1_700_000_000 + 60 * ROWS).sample(frac=1, random_state=0),
        walk(day=ROWS),
        walk(date=DAYS, order_id=np.random.default_rng(0).permutation(ROWS // 2) + 1),
    ],
)
def test_dated_rows_are_split_by_time(table):
    evaluator = made(table)
    assert f"the latest by {table.columns[0]!r}" in evaluator.plan
    for train, _, test in [*jobs(evaluator), *jobs(evaluator, sealed=True)]:
        assert train.row_no.max() < test.row_no.min()


def test_categories_durations_and_birthdays_leave_the_split_random():
    table = walk(time=noise(400, 4), birth_date=DAYS, category_id=ROWS % 25, store_id=ROWS % 4)
    assert made(table).identity == made(table, time="none").identity


def test_a_target_that_depends_on_both_is_refused_until_one_is_named():
    table = walk(date=DAYS, store_id=ROWS % 25 + 1)
    table["label"] += 10 * noise(25, 7)[ROWS % 25]
    with pytest.raises(InputError, match="both on 'store_id' and on 'date'"):
        made(table)
    assert "the latest by 'date'" in made(table, time="date").plan


def test_a_run_that_began_with_a_random_split_keeps_it():
    before = made(patients(), group="none").identity
    evaluator = ml_evaluator(patients(), target="label")
    assert evaluator.identity != before == evaluator.for_run(before).identity
    assert evaluator.for_run(evaluator.identity) is evaluator


def test_a_huge_cell_in_a_data_frame_is_refused():
    with pytest.raises(InputError, match=r"Row 400 .* 5,000,000 characters .* 'note'"):
        made(walk(note=[""] * 399 + ["x" * 5_000_001]))


def lagged(series=1):
    table = pd.concat(
        walk(date=DAYS).assign(label=noise(400, n).cumsum(), series=n) for n in range(series)
    )
    return table.assign(last=table.groupby("series").label.shift().fillna(0))


@pytest.mark.parametrize("series", [1, 3])
@pytest.mark.parametrize("sealed", [False, True])
def test_a_label_cannot_be_read_from_the_next_rows_lag(series, sealed):
    evaluator = made(lagged(series), time="date")
    peeking = "test.sort_values('date').groupby('series')['last'].shift(-1).sort_index()"
    with pytest.raises(Rejected, match="later test rows are withheld"):
        evaluate(evaluator, returning(f"{peeking}.fillna(test['last'])"), sealed)
    scaled = "test['last'] + test['last'].mean() / 1e3 + np.random.normal(size=len(test)) / 100"
    for honest in ("test['last']", scaled):
        assert 0.8 < evaluate(evaluator, returning(honest), sealed).score < 1.2


def test_a_table_without_a_lag_is_fitted_once_for_each_fold():
    assert len(jobs(made(walk(date=DAYS).assign(label=noise(400, 3))), sealed=True)) == 1
