import io
import runpy

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from evograft.core.errors import Rejected
from evograft.evaluators import ml_evaluator
from tests.ml.tables import CLASSIFIER, REGRESSOR, bowl, evaluate, jobs, returning, rings

TABLE, ROWS = rings(), np.arange(200)
THREE = TABLE.assign(label=np.digitize(TABLE.x + TABLE.y**2, [0.3, 1.3]))


def made(table=TABLE, **options):
    return ml_evaluator(table, target="label", **options)


def sheet(found, name="submission.csv"):
    return pd.read_csv(io.StringIO(found.texts[name]), index_col=0)


def test_each_unsealed_row_is_scored_once_and_never_by_a_job_that_has_its_label():
    evaluator = made()
    [(unsealed, _, sealed)], folds = jobs(evaluator, sealed=True), jobs(evaluator)
    assert (len(unsealed), len(sealed)) == (160, 40)
    assert sorted([*unsealed.x, *sealed.x]) == sorted(TABLE.x)
    assert sorted(x for *_, test in folds for x in test.x) == sorted(unsealed.x)
    for train, target, test in folds:
        assert sorted([*train.x, *test.x]) == sorted(unsealed.x)
        assert (target == "in").mean() == pytest.approx((TABLE.label == "in").mean(), abs=0.015)
    assert not evaluate(evaluator, CLASSIFIER).texts


def test_sealed_rows_shape_neither_the_brief_nor_the_search():
    evaluator = made()
    is_sealed = TABLE.x.isin(jobs(evaluator, sealed=True)[0][2].x)
    other = made(TABLE.assign(y=TABLE.y.mask(is_sealed, 99)))
    assert (other.brief, evaluate(other, CLASSIFIER)) == (
        evaluator.brief,
        evaluate(evaluator, CLASSIFIER),
    )


def test_no_order_index_or_id_comes_from_the_file():
    for train, target, test in jobs(made(TABLE.assign(PassengerId=ROWS, key=ROWS), id="key")):
        assert [*train.columns] == [*test.columns] == ["x", "y"]
        assert all([*part.index] == [*range(len(part))] for part in (train, target, test))
        places = TABLE.reset_index().merge(test, how="right")["index"]
        assert abs(places.corr(test.index.to_series())) < 0.5
        assert not target.is_monotonic_increasing


@pytest.mark.parametrize("seed", range(3))
def test_repeats_and_groups_stay_on_one_side(seed):
    table = pd.concat([TABLE, TABLE[:30]]).assign(site=np.arange(230) // 3)
    evaluator = made(table, group="site", seed=seed)
    for train, _, test in [*jobs(evaluator), *jobs(evaluator, sealed=True)]:
        assert {*table.merge(train).site}.isdisjoint(table.merge(test).site)


def test_a_table_of_few_patterns_is_split_by_row():
    evaluator = made(pd.DataFrame({"x": ROWS % 3, "label": ROWS % 3 == 0}))
    assert evaluate(evaluator, evaluator.start, sealed=True).score == 1


def test_with_a_time_every_job_learns_from_the_past():
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(ROWS * 37 % 200 // 3, "D")
    evaluator = made(TABLE.assign(day=days), time="day")
    every = [*jobs(evaluator), *jobs(evaluator, sealed=True)]
    assert len(every) == 6
    assert all(train.day.max() < test.day.min() for train, _, test in every)
    assert every[-2][2].day.max() < every[-1][2].day.min()


def test_a_big_table_has_one_fold():
    [(train, _, test)] = jobs(made(rings(26_000)))
    assert (len(train), len(test)) == pytest.approx((16_640, 4_160), abs=5)


@pytest.mark.parametrize(
    ("table", "name", "recompute"),
    [
        (TABLE, "accuracy", lambda t, s: metrics.accuracy_score(t, s.label)),
        (THREE, "balanced accuracy", lambda t, s: metrics.balanced_accuracy_score(t, s.label)),
        (TABLE, "F1", lambda t, s: metrics.f1_score(t, s.label, pos_label="out")),
        (THREE, "f1", lambda t, s: metrics.f1_score(t, s.label, average="macro")),
        (TABLE, "f1_macro", lambda t, s: metrics.f1_score(t, s.label, average="macro")),
        (TABLE, "roc-auc", lambda t, s: metrics.roc_auc_score(t, s["P(out)"])),
        (THREE, "roc_auc", lambda t, s: metrics.roc_auc_score(t, s.iloc[:, 1:], multi_class="ovr")),
        (THREE, "log_loss", lambda t, s: -metrics.log_loss(t, s.iloc[:, 1:])),
        (bowl(), "rmse", lambda t, s: -metrics.root_mean_squared_error(t, s.label)),
        (bowl(), "mae", lambda t, s: -metrics.mean_absolute_error(t, s.label)),
        (bowl(), "r2", lambda t, s: metrics.r2_score(t, s.label)),
    ],
)
def test_the_score_and_its_direction_follow_from_the_submission(table, name, recompute):
    program = REGRESSOR if table.label.dtype == float else CLASSIFIER
    found = evaluate(made(table, metric=name), program, sealed=True)
    given = sheet(found)
    assert found.fitness == pytest.approx(recompute(table.label[given.index - 1], given))


@pytest.mark.parametrize(
    "answer",
    [
        'np.where(test.x**2 + test.y**2 < 1.4, "in", "out")',
        "np.where(test.x**2 + test.y**2 < 1.4, 0.2, 0.9)",
        'pd.DataFrame({"out": (r := test.x**2 + test.y**2 >= 1.4), "in": ~r})',
    ],
)
def test_every_usual_form_of_answer_is_understood(answer):
    assert evaluate(made(), returning(answer)).score == 1


@pytest.mark.parametrize(
    ("metric", "answer", "said"),
    [
        ("accuracy", "None", "a NoneType, not predictions for 32 test rows"),
        ("accuracy", "target", "the shape (128,), not predictions for 32"),
        ("accuracy", "[1] * len(test)", "1 is not one of the labels, which begin ['in', 'out']"),
        ("accuracy", "np.ones((len(test), 3)) / 3", "3 columns for 2 classes"),
        ("accuracy", "np.ones((len(test), 2))", "adds up to 1"),
        ("roc_auc", "['in'] * len(test)", "needs probabilities"),
        ("rmse", "test.x.where(test.x > 0)", "NaN"),
        ("rmse", "test.x * np.inf", "infinite"),
        ("rmse", "test", "not one number for each row"),
    ],
)
def test_a_bad_answer_says_how_to_mend_it(metric, answer, said):
    with pytest.raises(Rejected) as fault:
        evaluate(made(bowl() if metric == "rmse" else TABLE, metric=metric), returning(answer))
    assert said in fault.value.detail


@pytest.mark.parametrize("value", [None, np.nan, -1.0, 0.0])
def test_a_forged_reply_fails(value):
    def ask(job, train, target, test, needs):
        return b"\x80\x04." if value is None else np.full((len(test), 2), value).tobytes()

    with pytest.raises(Rejected):
        made().evaluate(ask, False)


def test_a_class_that_a_fold_never_saw_shifts_no_column():
    evaluator = made(TABLE.assign(label=["a rarity", *TABLE.label[1:]]), metric="accuracy")
    last_two = returning("np.eye(target.nunique())[(test.x**2 + test.y**2 >= 1.4) - 2]")
    assert evaluate(evaluator, last_two).score == 159 / 160


def test_a_candidate_that_draws_at_random_repeats():
    evaluator, program = made(metric="roc_auc"), returning("np.random.rand(len(test))")
    assert evaluate(evaluator, program) == evaluate(evaluator, program)


def test_unlabelled_rows_are_predicted_from_all_rows_and_leave_the_score_alone():
    new = pd.DataFrame({"id": ["=1+1", "-7"], "x": [0, 3], "y": [0, 3], "label": "?"})
    table = TABLE.assign(id=ROWS, label=TABLE.label.replace("in", "@in"))
    found = evaluate(made(table, predict=new), CLASSIFIER, True, seen := [])
    assert found.texts["submission.csv"] == "id,label\n'=1+1,'@in\n-7,out\n"
    assert [(len(train), [*test]) for train, _, test in seen] == [
        (n, ["x", "y"]) for n in (160, 200)
    ]
    plain = evaluate(made(table), CLASSIFIER, sealed=True)
    assert (found.metrics, found.texts["sealed.csv"]) == (plain.metrics, *plain.texts.values())


def test_a_failed_submission_keeps_the_score():
    evaluator = made(predict=pd.DataFrame({"x": [np.nan], "y": [1]}))
    found = evaluate(evaluator, CLASSIFIER, sealed=True)
    assert [*found.texts] == ["sealed.csv"]
    assert "There is no submission.csv" in evaluator.conclude(found, found, []).notes[0]


def test_the_verdict_minds_the_direction_and_the_groups():
    table = bowl().assign(site=ROWS // 20)
    evaluator = made(table, metric="mae")
    poor, good = (evaluate(evaluator, p, sealed=True) for p in (evaluator.start, REGRESSOR))
    found = evaluator.conclude(poor, good, [poor, evaluate(evaluator, REGRESSOR)])
    low, high = found.interval
    assert (found.verdict, (low + high) / 2) == ("improved", pytest.approx(good.score - poor.score))
    truth = table.label[sheet(good).index - 1].to_numpy()
    gains = abs(sheet(good).label - truth) - abs(sheet(poor).label - truth)
    assert (high - low) / 2 == pytest.approx(2.02 * gains.sem(), rel=0.12)
    assert found.metrics == {"validation_mae": evaluate(evaluator, REGRESSOR).score}
    assert evaluator.conclude(good, poor, []).verdict == "worse"
    grouped = made(table, metric="mae", group="site")
    sides = (evaluate(grouped, p, sealed=True) for p in (grouped.start, REGRESSOR))
    found = grouped.conclude(*sides, [])
    assert (found.verdict, found.interval) == ("unclear", None)
    assert "2 groups, too few" in found.notes[0]


def pooled(evaluator, *members):
    evaluate(evaluator, evaluator.ensemble(members), True, seen := [])
    return runpy.run_path("program.py")["fit_predict"](*seen[0])


def test_an_ensemble_averages_votes_and_nests():
    awkward = "'''It's \\n \"\"\"quoted\"\"\".'''\n" + returning("[len('\\n') + 3] * len(test)")
    spoiling = returning("np.ones((len(test), 1)) + len(test.pop('x')) * 0")
    amounts = made(bowl())
    assert {*pooled(amounts, spoiling, awkward, returning("test.x * 0 + 1"))} == {2}
    assert {*pooled(amounts, amounts.ensemble([awkward, spoiling]), spoiling)} == {1.75}
    says_in, says_out = (returning(f"[{label!r}] * len(test)") for label in ("in", "out"))
    soft = pooled(made(), says_in, returning("np.full(len(test), 0.5)"))
    assert soft[0] == pytest.approx([0.75, 0.25])
    assert pooled(made(), says_out, says_in)[0].argmax() == 1
    assert CLASSIFIER in made().ensemble([CLASSIFIER, says_in])
