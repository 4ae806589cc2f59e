"""Replacing the prices after a row must leave the weights up to that row as they were."""

from __future__ import annotations

import zlib

import numpy as np
from numpy.random import Generator

from evograft.core.errors import Rejected
from evograft.evaluators.examiner import Ask
from evograft.evaluators.quant.sharpe import Floats
from evograft.evaluators.quant.walk import Fold, Walk

TOLERANCE = 1e-6  # of a row's largest weight, since small weights earn the same Sharpe ratio
TREND_ROWS, FURTHEST = 30, 3.0  # of an invented future; the second is a logarithm


def check(ask: Ask, walk: Walk, weights: Floats, depth: int) -> None:
    """Raises `Rejected` if `weights` drew on later prices. The work grows with `depth`."""
    # The same for one strategy each time, but no fixed rows that a search could learn to avoid.
    random = np.random.default_rng([depth, zlib.crc32(weights.tobytes())])
    for period, ways in _cuts(walk, np.nan_to_num(weights), depth, random).items():
        fold, span = next(
            pair for pair in zip(walk.folds, walk.spans, strict=True) if period < pair[1].stop
        )
        cut = fold.rows.start + period - span.start
        path = _path(len(fold.shown) - cut - 1, weights.shape[1], random)
        for way in ways:
            _compare(ask, fold, weights[span], cut, fold.shown[cut] * np.exp(way * path))


def _compare(ask: Ask, fold: Fold, weights: Floats, cut: int, future: Floats) -> None:
    try:
        again = fold.until(cut, future).weights(ask)
    except Rejected as fault:
        detail = f"It failed once the prices after row {cut} were replaced.\n{fault.detail}"
        raise Rejected(fault.reason, detail) from None
    if len(moved := _moved(weights[: len(again)], again)):
        _check_repeatable(ask, fold, weights)
        raise Rejected(
            "leakage",
            f"It looks ahead: replacing the prices after row {cut} changed the weights of row "
            f"{fold.rows.start + moved[0]}. Look for a negative shift, bfill, a centred window "
            "or a statistic of a whole column, and use rolling or expanding ones.",
        )


def _check_repeatable(ask: Ask, fold: Fold, weights: Floats) -> None:
    if len(moved := _moved(weights, fold.weights(ask))):
        raise Rejected(
            "unrepeatable",
            f"The same prices gave different weights, first in row {fold.rows.start + moved[0]}. "
            "Seed every random generator, and use neither the clock nor the order of threads.",
        )


def _moved(before: Floats, after: Floats) -> np.ndarray:
    slack = TOLERANCE * np.abs(np.nan_to_num(before)).max(axis=1, keepdims=True)
    differs = (np.abs(after - before) > slack) | (np.isnan(after) != np.isnan(before))
    return np.flatnonzero(differs.any(axis=1))


def _cuts(walk: Walk, weights: Floats, depth: int, random: Generator) -> dict[int, list[int]]:
    """A short look ahead shows only in the rows just before a cut, so cut where it would act.

    The likeliest cuts take a future both ways up, since one of them may agree with the truth.
    """
    trades = np.diff(weights, axis=0, prepend=weights[:1])
    traded = np.abs(trades).sum(axis=1)
    signs = (
        (trades * walk.market.returns).sum(axis=1),  # the best-timed trades
        (weights * walk.market.returns).sum(axis=1),
        traded,
        np.concatenate([_before_listings(fold) for fold in walk.folds]),
    )
    likely = [row for sign in signs for row in np.argsort(-sign)[:depth] if sign[row] > 0]
    drawn = []
    for span in walk.spans:
        odds = traded[span] + (0.1 * traded[span].mean() or 1)  # to stand still is a decision too
        drawn += [*span.start + random.choice(len(odds), depth, replace=False, p=odds / odds.sum())]
    return {int(row): [1, -1] if row in likely else [1] for row in (*likely, *drawn)}


def _before_listings(fold: Fold) -> np.ndarray:
    """How many assets gain or lose their price in the next row."""
    missing = np.isnan(fold.shown[fold.rows.start : fold.rows.stop + 1])
    return np.asarray((missing[1:] != missing[:-1]).sum(axis=1))


def _path(rows: int, assets: int, random: Generator) -> Floats:
    """Logarithms of a future that owes nothing to the true one, not even who lists or ends.

    Each asset takes a new volatility and a steep trend, so that any statistic of it moves.
    """
    steps = random.normal(size=(rows, assets)) * random.uniform(0.002, 0.04, assets)
    steps[:TREND_ROWS] += random.choice([-1, 1], assets) * random.uniform(0.02, 0.08, assets)
    return FURTHEST * np.tanh(np.cumsum(steps, axis=0) / FURTHEST)
