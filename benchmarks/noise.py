"""How often the quant evaluator claims an edge: in pure noise, and where one was planted.

No model is involved. Half of a search's trials are drawn at random, and half change the best so
far. They are scored in this process by the evaluator's own accounts, and the one with the best
fitness sits the whole sealed evaluation, leakage checks included.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from evograft.core.errors import Rejected
from evograft.evaluators import quant_evaluator

DAYS, ASSETS, MEMORY = 2_520, 5, 40
PROGRAM = """\
import numpy as np

def weights(prices):
    logs = np.log(prices.to_numpy())
    signal = np.zeros_like(logs) + {tilts}
    for days, slope in {trends}:
        signal[days:] += slope * (logs[days:] - logs[:-days]) / (0.012 * days**0.5)
    return np.tanh(signal) / logs.shape[1]
"""
WORLDS = {"noise": 0.0, "a weak edge": 0.06, "a strong edge": 0.10}


def prices(seed, pull):
    """Correlated, with fat tails. A return's mean is `pull` deviations for each deviation of the
    asset's own last `MEMORY` shocks, so at 0 no strategy can expect a profit.
    """
    random = np.random.default_rng([seed, 0])
    own, common = (random.standard_t(5, (DAYS, n)) / (5 / 3) ** 0.5 for n in (ASSETS, 1))
    trend = pd.DataFrame(own).rolling(MEMORY).sum().shift().fillna(0).to_numpy() / MEMORY**0.5
    returns = 0.01 * (own + pull * trend) + 0.006 * common
    return pd.DataFrame(np.cumprod(1 + returns, axis=0), pd.bdate_range("2001-01-01", periods=DAYS))


def asking(text):
    """Runs the programs that this file wrote, which need no sandbox."""

    def ask(job, *arguments):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "program.py")).write_text(text)
            try:
                return job(str(path), *arguments)
            except Exception as error:
                raise Rejected("failed", repr(error)) from error

    return ask


def _drawn(random, best):
    """Tilts to assets, the logarithms of two look-backs, and their slopes."""
    if best is not None and random.random() < 0.5:
        return best + random.normal(0, 0.25, len(best))
    return np.r_[random.normal(0, 0.5, ASSETS), random.uniform(1, 5.3, 2), random.normal(0, 1, 2)]


def _program(genes):
    days = np.exp(genes[-4:-2].clip(0, 5.5)).round().astype(int).tolist()
    trends = [*zip(days, genes[-2:].tolist(), strict=True)]
    return PROGRAM.format(tilts=genes[:ASSETS].tolist(), trends=trends)


def search(seed, pull, cost, trials=200):
    """The sealed metrics of the winner, with those of the conclusion."""
    evaluator = quant_evaluator(prices(seed, pull), cost=cost, borrow=50 if cost else 0)
    walk, random = evaluator.walk, np.random.default_rng([seed, 1])
    shown = pd.DataFrame(walk.folds[-1].shown)
    rows = slice(walk.folds[0].rows.start, walk.folds[-1].rows.stop)
    scores, best, lead = [], None, None
    for _ in range(trials):
        genes, names = _drawn(random, best), {}
        exec(_program(genes), names)
        scores.append(evaluator.score_folds(walk.simulate(names["weights"](shown)[rows])))
        if lead is None or scores[-1].score > lead.score:
            best, lead = genes, scores[-1]
    result = evaluator.evaluate(asking(_program(best)), sealed=True)
    assert abs(result.metrics["walk_forward_sharpe"] - lead.metrics["sharpe"]) < 1e-6
    return {**result.metrics, **evaluator.conclude(None, result, scores).metrics}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    seeds = parser.parse_args().seeds
    print("| Prices | Costs | Sharpe in the folds | Sealed | Alpha | Shown |")
    print("|---" * 6 + "|")
    for name, pull in WORLDS.items():
        for cost in (0, 10):
            runs = pd.DataFrame([search(seed, pull, cost) for seed in range(seeds)])
            passed = (runs[["alpha_confidence", "edge"]] >= 0.95).sum()
            means = runs[["walk_forward_sharpe", "sharpe"]].mean().map("{:.2f}".format)
            cells = [name.capitalize(), "Default" if cost else "None", *means, *map(str, passed)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
