"""Which rows are sealed, and which are scored in the search."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from evograft.core.errors import InputError
from evograft.evaluators.ml.metrics import Array
from evograft.evaluators.ml.problem import Problem

PARTS = 5  # one is sealed, and the rest is cut into as many folds
BIG = 20_000  # with more unsealed rows, one fold is sure enough
PERIODS = 20  # of the sealed time, since neighbours in time are not independent


class Fold(NamedTuple):
    """Places in the table."""

    train: Array
    test: Array


@dataclass(frozen=True)
class Split:
    """`everything` is in the order for learning. Sealed rows with the same `units` are related.

    `repeats` counts the rows that were kept with an equal one.
    """

    everything: Array
    folds: list[Fold]
    sealed: Fold
    units: Array
    repeats: int = 0


def split_rows(problem: Problem, seed: int) -> Split:
    order = np.random.default_rng(seed).permutation(len(problem.truth))
    split = _at_random(problem, order) if problem.times is None else _by_time(problem, order)
    validated = np.concatenate([fold.test for fold in split.folds])
    parts = [*(fold.train for fold in split.folds), validated, split.sealed.test]
    if not all(len(fold.test) for fold in split.folds) or any(
        len(np.unique(problem.truth[part])) < 2 for part in parts
    ):
        raise InputError(
            "The rows cannot be split so that every part has two different values of "
            f"{problem.target.name!r}. It takes more rows of the rarer values, in at least 10 "
            "groups or times."
        )
    return split


def _at_random(problem: Problem, order: Array) -> Split:
    originals = pd.factorize(pd.util.hash_pandas_object(problem.rows.features, index=False))[0]
    if originals.max() < min(100, len(order) / 10):  # with so few patterns, new rows repeat too
        originals = np.arange(len(order))
    family = _families(originals, problem)
    strata = problem.truth
    if problem.classes is None:
        strata = pd.Series(strata).rank(method="min").to_numpy() * 10 // (len(order) + 1)
    is_sealed = _dealt(family[order], strata[order]) == PARTS - 1
    unsealed, sealed = order[~is_sealed], np.sort(order[is_sealed])
    part = _dealt(family[unsealed], strata[unsealed])
    folds = [Fold(unsealed[part != n], unsealed[part == n]) for n in range(PARTS)]
    repeats = len(order) - int(originals.max()) - 1
    used = folds[:1] if len(unsealed) > BIG else folds
    return Split(order, used, Fold(unsealed, sealed), family[sealed], repeats)


def _families(originals: Array, problem: Problem) -> Array:
    """Rows are of one family if a chain of equal features or equal groups joins them."""
    if problem.groups is None:
        return originals
    groups, size = pd.factorize(problem.groups)[0], len(originals)
    links = originals[groups >= 0], size + groups[groups >= 0]
    graph = coo_array((np.ones(len(links[0])), links), shape=(2 * size, 2 * size))
    return np.asarray(connected_components(graph, directed=False)[1][originals])


def _dealt(family: Array, strata: Array) -> Array:
    """The part of each row. Families are dealt like cards, so each part gets a like hand."""
    families = pd.Series(strata).groupby(family, sort=False).agg(["max", "size"])
    deck = families.sort_values(["max", "size"], ascending=[True, False], kind="stable").index
    return deck.get_indexer(pd.Index(family)) % PARTS


def _by_time(problem: Problem, order: Array) -> Split:
    """Every fold learns from the past alone, and rows of one moment stay together."""
    earlier = pd.Series(problem.times).rank(method="min").to_numpy() - 1
    order = order[np.argsort(earlier[order], kind="stable")]
    unsealed = order[earlier[order] < len(order) * (PARTS - 1) / PARTS]
    sealed = np.sort(order[len(unsealed) :])
    steps = PARTS if len(unsealed) > BIG else 2 * PARTS
    step = earlier[unsealed] * steps // len(unsealed)
    tested = [steps - 1] if len(unsealed) > BIG else range(PARTS, steps)
    folds = [Fold(unsealed[step < n], unsealed[step == n]) for n in tested]
    periods = (earlier[sealed] - len(unsealed)) * PERIODS // max(1, len(sealed))
    return Split(order, [f for f in folds if len(f.test)] or folds, Fold(unsealed, sealed), periods)
