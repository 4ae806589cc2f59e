"""Patterns for the files of a folder."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(name: str, patterns: Iterable[str]) -> bool:
    """As in `.gitignore`, a pattern matches at any depth, and a folder stands for all in it."""
    for pattern in patterns:
        bare = pattern.removeprefix("./").removeprefix("**/").strip("/")
        if fnmatchcase(f"/{name}/", f"*/{bare}/*"):
            return True
    return False
