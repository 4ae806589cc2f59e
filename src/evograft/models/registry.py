"""Finds the provider that a model spec names."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from evograft.core.errors import InputError, unknown_name
from evograft.models.base import Model
from evograft.models.providers.anthropic import claude
from evograft.models.providers.coding_agents import ClaudeCode, Codex
from evograft.models.providers.local import local_model
from evograft.models.providers.openai import openai_compatible

_NAMED: dict[str, Callable[..., Model]] = {
    "openai": openai_compatible,
    "anthropic": claude,
    "local": local_model,
}
_AGENTS: dict[str, Callable[..., Model]] = {"claude-code": ClaudeCode, "codex": Codex}


def model_from_spec(spec: str, **settings: Any) -> Model:
    """The model for a spec such as `openai:NAME`. A setting of None is left at its default."""
    kind, _, name = (part.strip() for part in str(spec).partition(":"))
    make = _AGENTS.get(kind) or (_NAMED.get(kind) if name else None)
    if make is None:
        raise InputError(
            f"{spec!r} does not name a model. Write openai:NAME (for any OpenAI-compatible "
            "server), anthropic:NAME, local:HUB_ID_OR_FOLDER, claude-code[:MODEL] or codex[:MODEL]."
        )
    given = {key: value for key, value in settings.items() if value is not None}
    _, *known = inspect.signature(make).parameters
    for key in given:
        if key not in known:
            raise unknown_name(f"{kind} setting", key, known)
    return make(name, **given)
