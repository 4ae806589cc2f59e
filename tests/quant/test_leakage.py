import numpy as np
import pytest

from benchmarks.noise import asking
from evograft.core.errors import Rejected
from evograft.evaluators import quant_evaluator
from tests.quant.market import MOMENTUM, evaluate, prices, strategy

MONTHLY = ".iloc[::21].reindex(p.index).ffill().fillna(0)"
LEAKY = {
    "tomorrow": "np.sign(r.shift(-1)).fillna(0)",
    "the day that it earns": "(r.shift(-2) > 0) * 1.0",
    "next month, left as NaN": "p.shift(-21) / p - 1",
    "tomorrow, once a month": f"np.sign(r.shift(-1)){MONTHLY}",
    "out before the worst days": "1.0 * ~(r.shift(-2) < -0.02)",
    "tomorrow's volatility": "1 / (0.01 + r.shift(-1).abs().fillna(0))",
    "tiny weights": "1e-7 * np.sign(r.shift(-2)).fillna(0)",
    "z-score": "(p - p.mean()) / p.std()",
    "sign of a z-score": "-np.sign((p - p.mean()) / p.std())",
    "min-max": "(p - p.min()) / (p.max() - p.min())",
    "whole-sample volatility": "0.001 * np.sign(r.fillna(0)) / r.std()",
    "rank over time": "(p.rank(pct=True) < 0.5) * 1.0",
    "the last price": "(p.iloc[-1] > p) * 1.0",
    "centred window": "(p.rolling(5, center=True).mean() > p) * 1.0",
    "bfill": "(p.iloc[::10].reindex(p.index).bfill() > p) * 1.0",
    "this month's mean": "(r.groupby(p.index // 21).transform('mean') > 0) * 1.0",
    "roll": "(np.roll(p, -2, axis=0) > p) * 1.0",
}
HONEST = {
    "cash": "p * 0",
    "monthly momentum": f"np.sign(p.pct_change(20)){MONTHLY}",
    "rolling z-score": "-np.sign((p - p.rolling(20).mean()) / p.rolling(20).std()).fillna(0)",
    "expanding z-score": "((p - p.expanding().mean()) / p.expanding().std()).fillna(0)",
    "rank across assets": "r.ewm(span=9).mean().rank(axis=1).fillna(0)",
    "dropped rows and assets": "r[['A0']].dropna().abs().reindex(p.index).fillna(0)",
    "rounding that depends on the future": "(p - p.mean() + p.mean()) / 1000",
    "the global generator": "np.random.rand(*p.shape)",
}


def with_holes():
    table = prices()
    table.iloc[:130, 0] = table.iloc[250:, 1] = table.iloc[[90, 91, 200], 2] = np.nan
    return table


def rejection(program, table=None, **options):
    with pytest.raises(Rejected) as caught:
        evaluate(program, table, **options)
    return caught.value


@pytest.mark.parametrize("name", LEAKY)
def test_a_look_ahead_is_rejected(name):
    for table in (prices(), prices(assets=["X"], seed=1)):
        assert rejection(strategy(LEAKY[name]), table).reason == "leakage"


@pytest.mark.slow
@pytest.mark.parametrize("assets", ["X", "XYZ"])
def test_few_look_aheads_pass_the_search_and_none_the_sealed_evaluation(assets):
    passed = []
    for seed in range(30):
        evaluator = quant_evaluator(prices(1500, assets, seed))
        for name, expression in LEAKY.items():
            ask = asking(strategy(expression))
            try:
                evaluator.evaluate(ask, False)
            except Rejected as fault:
                assert fault.reason == "leakage"
                continue
            passed.append(name)
            with pytest.raises(Rejected, match="looks ahead"):
                evaluator.evaluate(ask, True)
    print(f"{len(passed)} of {30 * len(LEAKY)} passed the search: {passed}")
    assert len(passed) <= 0.03 * 30 * len(LEAKY)


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_strategy_passes(name):
    assert np.isfinite(evaluate(strategy(HONEST[name]), with_holes()).score)


def test_knowing_which_assets_survive_is_a_look_ahead():
    assert rejection(strategy("p * 0 + p.iloc[-1].notna()"), with_holes()).reason == "leakage"


def test_a_leak_that_acts_only_in_the_sealed_period_is_found_there():
    program = strategy("(r.shift(-2) > 0).mul(p.index > 330, axis=0) * 1.0")
    assert evaluate(program).score == 0 and rejection(program, sealed=True).reason == "leakage"


def test_a_strategy_that_is_only_random_is_told_so():
    fault = rejection(strategy("np.random.default_rng().random(p.shape)"))
    assert fault.reason == "unrepeatable" and "Seed" in fault.detail


@pytest.mark.parametrize("expression", ["p * np.nan", "p * np.inf", "p.rolling(99).mean()"])
def test_weights_must_be_finite(expression):
    assert rejection(strategy(expression)).reason == "invalid"


def test_a_forged_answer_is_rejected():
    with pytest.raises(Rejected, match="other than its weights"):
        quant_evaluator(prices()).evaluate(lambda *_: b"\x80\x04K\x01.", False)


def sent(table, program=MOMENTUM):
    evaluator, jobs, ask = quant_evaluator(table), [], asking(program)
    found = evaluator.evaluate(lambda *job: jobs.append(job[1:]) or ask(*job), False)
    return evaluator.brief, found, [(job[0].tobytes(), *job[1:]) for job in jobs]


def test_nothing_of_the_sealed_period_reaches_the_search():
    other = prices().assign(LATE=np.nan)
    other.iloc[320:] = prices(seed=1, assets="ABCD").to_numpy()[320:]
    assert sent(other) == sent(prices())


def test_a_job_that_checks_a_row_is_sent_no_true_price_after_it():
    jobs = sent(prices())[2]
    true = np.frombuffer(jobs[4][0]).reshape(-1, 3)
    assert len(jobs) >= 10
    for data, _, rows, _ in jobs[5:]:
        shown = np.frombuffer(data).reshape(-1, 3)
        assert (shown[: rows.stop] == true[: rows.stop]).all()
        assert not np.isin(shown[rows.stop :], true).any()


def test_names_dates_and_levels_are_hidden_and_a_fit_ends_before_the_gap(capsys):
    program = """
def fit(past):
    return len(past)

def weights(prices, fitted):
    print(fitted, len(prices), *prices.columns, prices.index[0], *prices.iloc[0].round(9))
    return prices * 0
"""
    evaluate(program, prices(450), gap=7)  # folds of 60 returns, each decided two rows before
    seen = capsys.readouterr().out.splitlines()[:5]
    assert seen == [f"{n - 9} {n + 60} A0 A1 A2 0 100.0 100.0 100.0" for n in range(60, 360, 60)]
