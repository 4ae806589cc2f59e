import math
from fractions import Fraction as F
from statistics import mean, median, stdev

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from benchmarks.noise import asking
from evograft.evaluators.quant.backtest import BacktestConfig, MarketSimulator, WalkForward
from evograft.evaluators.quant.evaluator import cost_metrics
from evograft.evaluators.quant.prices import PriceTable
from tests.quant.market import MOMENTUM, evaluate, prices, strategy

# Trading costs 1/100, and shorts 1/1000 a day. A day's weights are held two days later.
TERMS = {"cost": 100, "borrow": 2520, "risk_free": 0, "leverage": 1, "delay": 1}
A = [100, 100, 110, 99, 99, 118.8, 118.8, 89.1, 98.01, 98.01]
B = [50, 50, 50, 55, 44, 44, 55, 55, 49.5, 59.4]
DECIDED = [[1, 0], [0.5, 0.5], [0.5, 0.5], [0.5, -0.5], [0.5, -0.5], [2, 2], [0, 0], [0, 0.5]]
# day  returns      held       drifted      turnover       gross  net
# 2    1/10, 0      1, 0       0, 0         1              1/10   1/10 - 1/100
# 3    -1/10, 1/10  1/2, 1/2   1, 0         1/2 + 1/2      0      -1/100
# 4    0, -1/5      1/2, 1/2   9/20, 11/20  1/20 + 1/20    -1/10  -1/10 - 1/1000
# 5    1/5, 0       1/2, -1/2  5/9, 4/9     1/18 + 17/18   1/10   1/10 - 1/100 - 1/2000
# 6    0, 1/4       1/2, -1/2  6/11, -5/11  1/22 + 1/22    -1/8   -1/8 - 1/1100 - 1/2000
# 7    -1/4, 0      1/2, 1/2   4/7, -5/7    1/14 + 17/14   -1/8   -1/8 - 9/700  (2, 2 is capped)
# 8    1/10, -1/10  0, 0       3/7, 4/7     1              0      -1/100
# 9    0, 1/5       0, 1/2     0, 0         1/2            1/10   1/10 - 1/200
TURNOVER = [1, 1, F(1, 10), 1, F(1, 11), F(9, 7), 1, F(1, 2)]
NET = [
    *(F(9, 100), F(-1, 100), F(-101, 1000), F(179, 2000)),
    *(F(-2781, 22000), F(-193, 1400), F(-1, 100), F(19, 200)),
]


def rules(**changes):
    return BacktestConfig(**TERMS | changes, folds=5, gap=0)


def ten_days(**changes):
    table = pd.DataFrame({"A": A, "B": B}, pd.bdate_range("2024-01-01", periods=10))
    walk = WalkForward(PriceTable(table, 252, [], None), [2, 10], rules(**changes))
    program = f"def weights(prices):\n    return {[*DECIDED, [9, 9], [9, 9]]}"
    return walk, walk.simulate(walk.weights(asking(program)))


def annual(returns):
    return float(mean(returns)) / stdev(returns) * math.sqrt(252)


def test_ten_days_worked_in_fractions():
    _, account = ten_days()
    assert [*account.turnover] == approx(TURNOVER, abs=1e-12)
    assert [*account.net] == approx(NET, abs=1e-12)
    growth = float(math.prod(1 + net for net in NET)) ** (252 / 8) - 1
    fall = 1 - math.prod(1 + net for net in NET[1:7])  # from the peak of day 2 to day 8
    assert account.metrics() == approx(
        {
            "sharpe": annual(NET),
            "annual_return": growth,
            "max_drawdown": fall,
            "turnover": 252 * sum(TURNOVER) / 8,
            "calmar": growth / fall,
        }
    )


def test_ten_days_at_other_costs():
    free, double = (
        [n + k * F(t) / 100 for n, t in zip(NET, TURNOVER, strict=True)] for k in (1, -1)
    )
    assert cost_metrics(ten_days()[1], 100) == approx(
        {
            "sharpe_no_cost": annual(free),
            "sharpe_double_cost": annual(double),
            "break_even_cost": 10_000 * F(-51, 1000) / sum(TURNOVER),  # gross, less borrowing
        }
    )


def test_ten_days_of_the_benchmarks():
    walk, _ = ten_days(cost=0)
    halves = [F(1, 20), 0, F(-1, 10), F(1, 10), F(1, 8), F(-1, 8), 0, F(1, 10)]
    assert [*walk.equal_weight.net] == approx(halves, abs=1e-12)
    assert np.prod(1 + walk.buy_and_hold.net) == approx((0.9801 + 1.188) / 2)
    assert [*walk.buy_and_hold.turnover] == approx([1] + [0] * 7, abs=1e-12)


def test_only_what_is_invested_forgoes_the_risk_free_rate():
    _, account = ten_days(risk_free=252)
    assert [*account.net - account.excess] == approx([1e-4 * n for n in (1, 1, 1, 0, 0, 1, 0, 0.5)])


def market(*quotes):
    return MarketSimulator(np.array(quotes, float)[:, None], 1, rules(cost=0, borrow=0), 252)


def test_a_stale_price_can_be_neither_bought_nor_sold():
    halted = market(100, np.nan, 150, 150)
    assert [*halted.simulate(np.array([[0.0], [1], [0]])).net] == [0, 0, 0]
    assert [*halted.simulate(np.array([[1.0], [0], [0]])).net] == [0, 0.5, 0]


def test_an_asset_is_held_only_while_it_is_listed():
    account = market(np.nan, 100, 110, np.nan, np.nan).simulate(np.ones((4, 1)))
    assert [*account.size] == [0, 1, 1, 0] and [*account.net] == approx([0, 0.1, 0, 0])


def test_ruin_is_final():
    found = market(100, 300, 100, 50).simulate(-np.ones((3, 1))).metrics()
    assert (found["max_drawdown"], found["annual_return"]) == (1, -1)


def test_fitness_is_the_median_fold_less_its_penalties():
    found = evaluate(strategy("p * 0 + 1 / 3"))
    folds = [*map(float, found.feedback.split(": ")[1].split(". ")[0].split(", "))]
    penalties = 0.5 * found.metrics["max_drawdown"] + 0.002 * found.metrics["turnover"]
    assert len(folds) == 5 and not found.texts
    assert found.score == approx(median(folds) - 0.5 * stdev(folds) - penalties, abs=0.01)


def test_smaller_weights_do_not_escape_the_penalties():
    whole, tiny = (evaluate(MOMENTUM.replace("0.25", size)) for size in ("0.25", "0.0001"))
    assert tiny.metrics["max_drawdown"] < 0.001 and tiny.score == approx(whole.score, abs=0.005)


@pytest.mark.parametrize("delay", [0, 1])
def test_a_signal_that_lasts_one_day_is_lost_to_the_delay(delay):
    shocks = np.random.default_rng(0).normal(0, 0.01, 401)
    table = prices(assets=["X"]).assign(X=np.cumprod(1 + shocks[1:] + shocks[:-1]))
    found = evaluate(strategy("np.sign(r)"), table, sealed=True, delay=delay, cost=0).metrics
    assert (found["walk_forward_sharpe"] > 4) == (delay == 0)
    if delay == 0:
        later = evaluate(strategy("np.sign(r)"), table, sealed=True, cost=0).score
        assert found["sharpe_delayed"] == approx(later, abs=0.5) and found["sharpe"] > later + 3
