"""Finds a method by name, among the built-in ones and those that installed packages offer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from evograft.core.errors import unknown_name
from evograft.core.plugins import find_plugins, load_plugin, plugin_error
from evograft.core.settings import parse_settings
from evograft.methods.base import Method

GROUP = "evograft.methods"
"""The entry-point group. An entry with the name of a built-in method is ignored."""
METHODS = {
    "default": "default",
    "gepa": "prompts.gepa",
    "ace": "prompts.ace",
    "skillopt": "prompts.skillopt",
    "promptbreeder": "prompts.promptbreeder",
    "eevee": "prompts.eevee",
    "mem0": "prompts.mem0",
    "self-refine": "prompts.self_refine",
    "reflexion": "prompts.reflexion",
    "evoskill": "agents.evoskill",
    "hermes-skills": "agents.hermes",
    "voyager": "agents.voyager",
    "skillweaver": "agents.skillweaver",
    "alita": "agents.alita",
    "alita-g": "agents.alita_g",
    "adas": "agents.adas",
    "aflow": "agents.aflow",
    "dgm": "agents.dgm",
    "sica": "agents.sica",
    "godel-agent": "agents.godel",
    "supervised": "weights.supervised",
    "grpo": "weights.grpo",
    "agentevolver": "weights.agentevolver",
    "self-training": "weights.self_training",
    "ttrl": "weights.ttrl",
    "spin": "weights.spin",
    "absolute-zero": "weights.absolute_zero",
    "r-zero": "weights.r_zero",
    "agent0": "weights.agent0",
    "early-experience": "weights.early_experience",
    "ttt": "weights.ttt",
    "sia": "weights.sia",
    "openevolve": "programs.openevolve",
    "asi-evolve": "programs.asi_evolve",
    "mlevolve": "programs.mlevolve",
    "loongflow": "programs.loongflow",
    "fm-agent": "programs.fm_agent",
    "era": "programs.era",
}
"""The module whose `METHOD` is each built-in method. It is imported only when it is asked for."""
EVIDENCE = {
    "a gain with a small real model": (
        "default promptbreeder evoskill supervised grpo self-training spin ttt sia early-experience"
    ),
    "no clear gain with a small real model": (
        "gepa ace skillopt eevee mem0 self-refine agentevolver ttrl absolute-zero r-zero agent0"
    ),
    "a gain in a live trial, where a capable model wrote the replies": (
        "default gepa evoskill hermes-skills skillweaver alita alita-g aflow sica godel-agent "
        "agentevolver sia"
    ),
    "no clear gain in a live trial, where a capable model wrote the replies": "voyager adas dgm",
}
"""What `docs/benchmarks.md` shows of each built-in method, beyond simulations."""


def list_methods() -> list[str]:
    """Return the names of the built-in methods, and then of those from installed packages."""
    return [*METHODS, *sorted(find_plugins(GROUP).keys() - METHODS.keys())]


def get_method(name: str | Method) -> Method:
    """Return the method of this name. A `Method` is returned as it is."""
    if isinstance(name, Method):
        return name
    if isinstance(name, str) and name in METHODS:
        method: Method = import_module(f"{__package__}.{METHODS[name]}").METHOD
        shown = [result for result, names in EVIDENCE.items() if name in names.split()]
        return replace(method, name=name, evidence="; ".join(shown) or "in simulation only")
    if not (isinstance(name, str) and (entry := find_plugins(GROUP).get(name))):
        raise unknown_name("method", name, list_methods())
    if not isinstance(method := load_plugin(entry, "method"), Method):
        problem = f"is {method!r:.60}. Its entry point has to name a Method."
        raise plugin_error(entry, "method", problem)
    return replace(method, name=name)


def resolve_methods(name: str | Method, settings: Mapping[str, Any]) -> list[Method]:
    """Return a method, followed by any that it runs as parts under these settings."""
    method = get_method(name)
    return [method, *map(get_method, method.submethods(parse_settings(method.settings, settings)))]
