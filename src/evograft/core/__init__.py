"""Values, protocols, merging, parsing and statistics, using only the standard library."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

VERSION = "0.1.0"


def lazy_exports(package: str, **modules: str) -> Callable[[str], Any]:
    """Return a module `__getattr__` that imports each name on first use, so commands start quickly.

    Each keyword is an exported name, and its value is the module of `package` that defines it.
    """

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find
