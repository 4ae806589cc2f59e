"""Methods: presets that choose a search and its operators for the one engine."""

from __future__ import annotations

from importlib import import_module

from evograft.core.errors import unknown_name
from evograft.methods.parts import Method

METHODS = {
    "default": "default",
    "openevolve": "programs.openevolve",
    "asi-evolve": "programs.asi_evolve",
    "mlevolve": "programs.mlevolve",
    "loongflow": "programs.loongflow",
    "fm-agent": "programs.fm_agent",
    "era": "programs.era",
}
"""The module that holds each one's `METHOD`. It is imported when it is asked for."""


def method_named(name: str) -> Method:
    if not isinstance(name, str) or name not in METHODS:
        raise unknown_name("method", name, METHODS)
    method: Method = import_module(f"{__name__}.{METHODS[name]}").METHOD
    return method
