"""Writes prices.csv beside this file: the adjusted closes of 20 stocks that come with skfolio.

skfolio offers them for examples, not for commercial use, so they are not kept in this repository.
"""

from pathlib import Path

from skfolio.datasets import load_sp500_dataset

path = Path(__file__).with_name("prices.csv")
load_sp500_dataset().to_csv(path)
print(path)
