"""Values, protocols, merging, parsing and statistics, using only the standard library."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

VERSION = "0.1.0"


def lazy_exports(package: str, **homes: str) -> Callable[[str], Any]:
    """A module `__getattr__`, given each name's module within the package."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{homes[name]}"), name)

    return find
