"""Runs inside the sandbox: calls a strategy, and replies with raw floats that are not trusted."""

from __future__ import annotations

import ast
import json
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def decide(
    path: str, prices: Floats, past: int, rows: slice, changed: dict[str, float] | None
) -> bytes:
    """Return the weights of `rows`, after a fit on `past` rows and with constants `changed`."""
    tree = ast.parse(Path(path).read_bytes(), path)
    for name, _, statement in _constants(tree):
        if changed and name in changed:
            statement.value = ast.Constant(changed[name])
    random.seed(0)
    np.random.seed(0)
    module = sys.modules["strategy"] = ModuleType("strategy")
    exec(compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True), vars(module))
    if not callable(getattr(module, "weights", None)):
        raise TypeError("The program has to define weights(prices).")
    names = pd.Index([f"A{n}" for n in range(prices.shape[1])])
    fits = hasattr(module, "fit")
    fitted = [module.fit(pd.DataFrame(prices[:past], columns=names, copy=True))] if fits else []
    answer = module.weights(pd.DataFrame(prices, columns=names, copy=True), *fitted)
    return _aligned(answer, len(prices), names)[rows].tobytes()


def _aligned(answer: Any, rows: int, names: pd.Index) -> Floats:
    """Reindex the weights like the prices: NaN for a dropped row, and 0 for a dropped asset."""
    if isinstance(answer, pd.Series) and len(names) == 1:
        answer = answer.to_frame(names[0])
    if isinstance(answer, pd.DataFrame):
        if answer.columns.isin(names).all():
            answer = answer.reindex(columns=names, fill_value=0.0)
        answer = answer.reindex(range(rows)).to_numpy(float, na_value=np.nan)
    if np.shape(answer) != (rows, len(names)):
        raise ValueError(
            f"weights() has to return a DataFrame with the shape of prices, {rows, len(names)}, "
            f"not a {type(answer).__name__} with the shape {np.shape(answer)}."
        )
    return np.asarray(answer, dtype=np.float64)


def parameters(path: str) -> bytes:
    """Return the strategy's upper-case numeric constants, as JSON."""
    found = _constants(ast.parse(Path(path).read_bytes(), path))
    return json.dumps({name: value for name, value, _ in found}).encode()


def _constants(tree: ast.Module) -> Iterator[tuple[str, float, ast.Assign | ast.AnnAssign]]:
    for statement in tree.body:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(name)], value=given)
                | ast.AnnAssign(target=ast.Name(name), value=ast.expr() as given)
            ) if name.isupper():
                with suppress(ValueError, TypeError):
                    if type(value := ast.literal_eval(given)) in (int, float):
                        yield name, value, statement
