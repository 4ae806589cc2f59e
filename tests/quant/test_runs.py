from itertools import product

import pandas as pd
import pytest
from pytest import approx

from benchmarks import noise
from evograft import InputError
from evograft.evaluators import quant_evaluator
from evograft.report import write_report
from tests.programs.toy import go, prompts
from tests.quant.market import MOMENTUM, strategy
from tests.report.test_browser import visit

pytestmark = pytest.mark.slow
TABLE = noise.prices(0, 0.2).iloc[:600].add_prefix("TICKER")
LEAKY = strategy("(r.shift(-2) > 0) * 1.0")


def run(programs, table=TABLE, **options):
    evaluator = quant_evaluator(table)
    return go(programs, evaluator, evaluator.start, **options)


def test_a_run_from_the_prices_to_the_report():
    result, model = run([LEAKY, MOMENTUM], repeats=0)
    assert result.outcomes() == {"leakage": 1, "committed": 1} and result.rendered == MOMENTUM
    assert result.metrics["trials"] == 3 and result.sealed_part == "120 sealed days"
    assert "looks ahead" in prompts(model)[1]
    assert not any(word in "".join(prompts(model)) for word in ("TICKER", "2002-", "2003-"))
    returns = pd.read_csv(result.run_dir / "returns.csv").query("part == 'sealed'")["strategy"]
    assert result.final_reward == approx(returns.mean() / returns.std() * 252**0.5)
    assert result.baseline_reward == approx(result.metrics["equal_weight_sharpe"])
    page = write_report(result.run_dir).read_text()
    for kind in ("strategy", "equal_weight", "buy_and_hold", "fall", "sealed", "edge", "ratio"):
        assert f'<path class="{kind}" d="M' in page
    assert "Fold 5" in page and "WINDOW = 16" in page and result.highlights["Edge"] in page
    assert "Measured result" not in page  # a sealed Sharpe ratio is not on the scale of fitness


def test_a_resumed_run_counts_every_trial_and_refuses_other_prices():
    run([LEAKY], run_dir="run")
    result, _ = run([MOMENTUM], run_dir="run", iterations=2)
    assert result.metrics["trials"] == 3 and "used before" in "".join(result.notes)
    with pytest.raises(InputError, match="data or settings"):
        run([], TABLE[:-1], run_dir="run", iterations=3)


@pytest.mark.parametrize(
    ("program", "told"),
    [("x = 1", "has to define weights(prices)"), (strategy("p.iloc[-1]"), "the shape of prices")],
)
def test_a_wrong_interface_is_explained_to_the_model(program, told):
    _, model = run([program, MOMENTUM])
    assert told in prompts(model)[1]


def test_the_report_is_offline_and_fits_in_every_mode():
    modes = [*product(["light", "dark"], [1200, 360])]
    script = """[
        document.documentElement.scrollWidth,
        document.querySelector("#equity path.strategy").getBoundingClientRect().width > 200,
    ]"""
    assert visit(run([MOMENTUM])[0].run_dir, script, modes) == [[width, True] for _, width in modes]
