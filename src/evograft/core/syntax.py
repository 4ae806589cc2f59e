"""Parsing Python from many threads at once."""

from __future__ import annotations

import ast
import threading
import warnings
from typing import Any

# Python 3.11's parser keeps its depth in state that threads share, and raises SystemError if one
# interrupts another. The filters of warnings are shared too.
_ONE_AT_A_TIME = threading.RLock()


def module_in(source: str | bytes) -> ast.Module:
    with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def expression_in(source: str) -> ast.expr:
    with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"):
        return ast.parse(source, mode="eval").body


def literal_in(source: str) -> Any:
    return ast.literal_eval(expression_in(source.lstrip(" \t")))
