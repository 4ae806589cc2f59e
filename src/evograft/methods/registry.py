"""Finds a method by its name: ours, and those that installed packages offer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from evograft.core.errors import InputError, unknown_name
from evograft.core.settings import parse_settings
from evograft.engine.gateway import describe_error
from evograft.methods.base import Method

GROUP = "evograft.methods"
"""Of entry points. One that has the name of a method of ours is ignored."""
METHODS = {
    "default": "default",
    "gepa": "prompts.gepa",
    "ace": "prompts.ace",
    "skillopt": "prompts.skillopt",
    "promptbreeder": "prompts.promptbreeder",
    "eevee": "prompts.eevee",
    "mem0": "prompts.mem0",
    "self-refine": "prompts.solving:SELF_REFINE",
    "reflexion": "prompts.solving:REFLEXION",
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
"""The module that holds each, as `METHOD` unless it is named. It is imported when asked for."""


def list_methods() -> list[str]:
    return [*METHODS, *sorted(_offered().keys() - METHODS.keys())]


def get_method(name: str | Method) -> Method:
    if isinstance(name, Method):
        return name
    if isinstance(name, str) and name in METHODS:
        module, _, attribute = METHODS[name].partition(":")
        method: Method = getattr(import_module(f"{__package__}.{module}"), attribute or "METHOD")
    elif isinstance(name, str) and (entry := _offered().get(name)):
        method = _loaded(entry)
    else:
        raise unknown_name("method", name, list_methods())
    return replace(method, name=name)


def resolve_methods(name: str | Method, settings: Mapping[str, Any]) -> list[Method]:
    """That method, and any that these settings make it of."""
    method = get_method(name)
    return [method, *map(get_method, method.submethods(parse_settings(method.settings, settings)))]


def _offered() -> dict[str, Any]:
    from importlib.metadata import entry_points  # which is slow, and our own methods do without

    return {each.name: each for each in entry_points(group=GROUP)}


def _loaded(entry: Any) -> Method:
    whose = f"The method {entry.name!r}, of the package {entry.dist.name},"
    try:
        found = entry.load()
    except Exception as error:
        raise InputError(
            f"{whose} cannot be loaded: {describe_error(error)}. Mend the package, or uninstall it."
        ) from error
    if not isinstance(found, Method):
        raise InputError(f"{whose} is {found!r:.60}. Its entry point has to name a Method.")
    return found
