"""Made-up prices, and a way to evaluate our own test strategies without a sandbox."""

import numpy as np
import pandas as pd

from benchmarks.noise import asking
from evograft.evaluators import quant_evaluator

MOMENTUM = """\
WINDOW = 20
SIZE = 0.25

def weights(prices):
    return (prices.pct_change(WINDOW) > 0) * SIZE
"""


def prices(days=400, assets=("ACME", "BOLT", "CRUX"), seed=0, drift=0.0):
    returns = np.random.default_rng(seed).normal(drift, 0.01, (days, len(assets)))
    dates = pd.bdate_range("2019-01-01", periods=days, name="Date")
    return pd.DataFrame(50 * np.cumprod(1 + returns, axis=0), dates, [*assets]).round(4)


def strategy(expression):
    return (
        f"import numpy as np\n\ndef weights(p):\n    r = p.pct_change()\n    return {expression}\n"
    )


def evaluate(program, table=None, sealed=False, **options):
    evaluator = quant_evaluator(prices() if table is None else table, **options)
    return evaluator.evaluate(asking(program), sealed)
