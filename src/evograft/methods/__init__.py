"""Methods: presets that choose a search and its operators for the one engine."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from evograft.core.errors import unknown_name
from evograft.core.settings import settings_of
from evograft.methods.parts import Method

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


def method_named(name: str) -> Method:
    if not isinstance(name, str) or name not in METHODS:
        raise unknown_name("method", name, METHODS)
    module, _, attribute = METHODS[name].partition(":")
    method: Method = getattr(import_module(f"{__name__}.{module}"), attribute or "METHOD")
    return method


def methods_in(name: str, settings: Mapping[str, Any]) -> list[Method]:
    """That method, and any that these settings make it of."""
    method = method_named(name)
    return [method, *map(method_named, method.made_of(settings_of(method.settings, settings)))]
