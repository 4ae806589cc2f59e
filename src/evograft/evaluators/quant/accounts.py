"""From weights and prices to returns. No candidate has a hand in this."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from evograft.evaluators.quant.rules import BASIS_POINT, Rules
from evograft.evaluators.quant.sharpe import Floats, sharpe


@dataclass(frozen=True)
class Account:
    """Each array has a value for each period. `size` is the sum of the absolute weights."""

    net: Floats
    excess: Floats
    turnover: Floats
    size: Floats
    yearly: float

    def __getitem__(self, rows: slice) -> Account:
        series = (self.net, self.excess, self.turnover, self.size)
        net, excess, turnover, size = (each[rows] for each in series)
        return Account(net, excess, turnover, size, self.yearly)

    def sharpe(self, extra_cost: float = 0) -> float:
        dearer = self.excess - extra_cost * BASIS_POINT * self.turnover
        return sharpe(dearer) * math.sqrt(self.yearly)

    def metrics(self) -> dict[str, float]:
        growth = float(equity(self.net)[-1] ** (self.yearly / len(self.net)) - 1)
        fall = float(drawdown(self.net).max())
        found = {"sharpe": self.sharpe(), "annual_return": growth, "max_drawdown": fall}
        found["turnover"] = float(self.turnover.mean() * self.yearly)
        return found | ({"calmar": growth / fall} if fall else {})


def equity(net: Floats) -> Floats:
    """From 1. What is lost entirely stays lost."""
    return np.maximum(1 + net, 0.0).cumprod()


def drawdown(net: Floats) -> Floats:
    curve = equity(net)
    return 1 - curve / np.maximum(np.maximum.accumulate(curve), 1)


class Market:
    """The periods from row `first` of the quotes to their end. Every account opens in cash."""

    def __init__(self, quotes: Floats, first: int, rules: Rules, yearly: float) -> None:
        self._rules, self._yearly = rules, yearly
        quoted = ~np.isnan(quotes)
        self._closes = np.take_along_axis(quotes, _latest(quoted), axis=0)[first - 1 :]
        self.returns: Floats = np.nan_to_num(self._closes[1:] / self._closes[:-1] - 1)
        self._tradable = quoted[first - 1 : -1]
        self._last_trade = _latest(self._tradable)
        ended = ~np.logical_or.accumulate(quoted[::-1])[::-1][first - 1 : -1]
        self._holdable = np.logical_or.accumulate(self._tradable) & ~ended

    def account(self, targets: Floats) -> Account:
        """`targets` are the weights that are wanted over each period."""
        rules = self._rules
        size = np.abs(targets).sum(axis=1, keepdims=True)
        capped = targets * (rules.leverage / np.maximum(size, rules.leverage))
        # With no quote there is no trade, or a stale price would be a free lunch.
        held = np.take_along_axis(capped, self._last_trade, axis=0) * self._holdable
        gross = (held * self.returns).sum(axis=1)
        left = np.where(gross > -1, 1 + gross, np.inf)[:, None]
        drifted = np.vstack([np.zeros_like(held[0]), (held * (1 + self.returns) / left)[:-1]])
        turnover = np.abs(held - drifted).sum(axis=1)
        rate = BASIS_POINT / self._yearly
        shorts = np.maximum(-held, 0).sum(axis=1)
        net = gross - rules.cost * BASIS_POINT * turnover - rules.borrow * rate * shorts
        excess = net - rules.risk_free * rate * held.sum(axis=1)  # cash would earn that rate
        return Account(net, excess, turnover, np.abs(held).sum(axis=1), self._yearly)

    def buy_and_hold(self) -> Account:
        """Equal amounts of what could be bought at the opening, left to drift."""
        worth = np.where(self._tradable[0], self._closes[:-1] / self._closes[0], 0)
        return self.account(worth / worth.sum(axis=1, keepdims=True))


def _latest(happened: np.ndarray) -> np.ndarray:
    """For each cell, the last row up to its own in which it happened, or else 0."""
    return np.maximum.accumulate(happened * np.arange(len(happened))[:, None])
