"""Methods: presets that choose a search and its operators for the one engine."""

from __future__ import annotations

from collections.abc import Callable

from evograft.core.errors import unknown_name
from evograft.methods import default
from evograft.methods.parts import Parts, Problem

METHODS: dict[str, Callable[[Problem], Parts]] = {"default": default.assemble}


def method_named(name: str) -> Callable[[Problem], Parts]:
    if name not in METHODS:
        raise unknown_name("method", name, METHODS)
    return METHODS[name]
