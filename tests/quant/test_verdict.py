import math

import numpy as np
import pytest
from pytest import approx

from benchmarks import noise
from benchmarks.noise import asking
from evograft.core.evaluation import Evaluation
from evograft.evaluators import quant_evaluator
from evograft.evaluators.quant.backtest import (
    deflated_sharpe,
    expected_max_sharpe,
    sharpe,
    sharpe_confidence,
    sharpe_interval,
)
from tests.quant.market import MOMENTUM, evaluate, prices, strategy


def test_the_published_vector():
    found = deflated_sharpe(2.5 / math.sqrt(250), expected_max_sharpe(0.5 / 250, 100), 1250, -3, 10)
    assert found == approx(0.9004, abs=5e-5) and expected_max_sharpe(1, 1) == 0


def test_a_series_is_deflated_by_its_own_skew_and_raw_kurtosis():
    returns = np.array([0.02, 0.02, 0.02, -0.02] * 10)  # a coin of 3 to 1
    assert sharpe_confidence(returns, 0.1) == approx(
        deflated_sharpe(sharpe(returns), 0.1, 40, -2 / 3**0.5, 7 / 3)
    )


def test_the_interval_has_the_textbook_width_and_is_paired():
    returns, noise = np.random.default_rng(0).normal(0, 0.01, (2, 900))
    low, high = sharpe_interval(returns)
    assert high - low == approx(2 * 1.96 / 30, rel=0.2) and low < sharpe(returns) < high
    assert 0 < sharpe_interval(returns + 0.0002 + noise / 50, returns)[0] < 0.02


@pytest.fixture(scope="module")
def trending():
    evaluator = quant_evaluator(noise.prices(0, 0.3).iloc[:1200])
    programs = evaluator.start, MOMENTUM
    return evaluator, *(evaluator.evaluate(asking(program), True) for program in programs)


def trials(*ratios):
    return [Evaluation({"sharpe": ratio}) for ratio in ratios]


def test_a_real_edge_is_shown(trending):
    evaluator, start, result = trending
    found = evaluator.conclude(start, result, trials(1.5, 2))
    assert found.verdict == "improved" and found.highlights["Edge"].startswith("shown")
    assert evaluator.conclude(result, start, trials(1.5, 2)).verdict == "worse"


def test_failed_trials_count_and_the_hurdle_is_no_more_than_luck_can_reach(trending):
    evaluator, _, result = trending
    failed = [Evaluation(failure="leakage")] * 97
    found = evaluator.conclude(None, result, [*trials(-2, 0, 2), *failed]).metrics
    luck = expected_max_sharpe(252 / len(evaluator.walk.dates), 100)
    assert found["trials"] == 100 and found["luck_sharpe"] == approx(luck)


def test_one_trial_that_trades_too_much_does_not_take_the_edge_away(trending):
    evaluator, _, result = trending
    found = evaluator.conclude(None, result, trials(1.5, 2, 1.8, -30))
    assert found.highlights["Edge"].startswith("shown") and found.metrics["edge"] == 1


@pytest.mark.parametrize("expression", ["p * 0 + 1 / 3", "p * 0 + 0.1"])
def test_a_rising_market_is_no_edge(expression):
    evaluator = quant_evaluator(prices(drift=0.003))
    result = evaluator.evaluate(asking(strategy(expression)), True)
    found = evaluator.conclude(result, result, trials(5))
    assert found.metrics["deflated_sharpe"] > 0.99 and result.score > 3
    assert found.highlights["Edge"].startswith("not shown: it added nothing")


def test_parameters_are_moved_by_a_fifth_with_what_derives_from_them():
    program = MOMENTUM.replace("WINDOW = 20", "HALF: int = 10\nWINDOW = 2 * HALF\nassert HALF < 12")
    found = evaluate(program, sealed=True)
    shorter = evaluate(MOMENTUM.replace("20", "16"), sealed=True).score
    assert (
        f'"nudged":{{"HALF = 8":{shorter},"HALF = 12":null,"SIZE = 0.2":' in found.texts["backtest"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("cost", [0, 10])
def test_200_trials_on_noise_claim_no_edge(cost):
    runs = [noise.search(seed, 0, cost) for seed in range(20)]
    assert np.mean([run["walk_forward_sharpe"] for run in runs]) > 0.4  # the search did overfit
    assert sum(run["edge"] for run in runs) <= 1


@pytest.mark.slow
def test_200_trials_find_a_planted_edge():
    assert sum(noise.search(seed, 0.1, 10)["edge"] for seed in range(10)) >= 4
