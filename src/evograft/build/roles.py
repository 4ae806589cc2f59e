"""Makes the model of each role (solver, reflector, judge, teacher, user) from its spec."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from evograft.config import DEFAULT_MODEL, RunConfig, parse_price
from evograft.core.errors import InputError
from evograft.models import Price, model_from_spec

FALLBACKS = {
    "model": None,
    "reflector": "model",
    "judge": "reflector",
    "teacher": "reflector",
    "user": "reflector",
}
"""The role whose model each role uses, if it names none."""
USES_DEFAULT_MODEL = f"No --model was given, so this uses the small local model {DEFAULT_MODEL}."
_SAMPLING = ("max_tokens", "temperature", "reasoning_effort", "response_format")
_OF_ONE_SERVER = ("api_key", "api_key_env", "headers", "price")
# Other companies offer these providers' APIs too, so an address does not say whose key it needs.
_SHARED_APIS = {"openai": "api.openai.com", "anthropic": "api.anthropic.com"}
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_NO_KEY = "no-key-was-given"  # the SDKs insist on one


def make_role(config: RunConfig, role: str) -> Any:
    """Return a role's model. One that was given as an object is returned as it is."""
    return make_model(*resolve_role(config, role), role)


def resolve_role(
    config: RunConfig, role: str, *, shares_sampling: bool = False
) -> tuple[Any, dict[str, Any]]:
    """Return a role's model or spec, and its settings.

    A role that names no model shares another's, with its address, key and price. By default it does
    not share the sampling settings: a format or a cap that suits answers would ruin a reflection.
    """
    own = getattr(config, f"{role}_settings") or {}
    if not isinstance(own, Mapping):
        raise InputError(f'{role}_settings must be like {{"temperature": 0}}, not {own!r:.60}.')
    given, shared = getattr(config, role), {}
    if not given and (fallback := FALLBACKS[role]):
        given, inherited = resolve_role(config, fallback)
        left_out = [] if shares_sampling else [*_SAMPLING]
        shared_host = _find_host(inherited.get("base_url"))
        if "base_url" in own and _find_host(own["base_url"]) != shared_host:
            left_out += _OF_ONE_SERVER
        shared = {name: value for name, value in inherited.items() if name not in left_out}
    elif role == "model":
        given, shared = given or DEFAULT_MODEL, model_shorthands(config)
    if config.api_base and _takes_api_base(config, given):
        shared.setdefault("base_url", config.api_base)
    if "base_url" in own:
        _check_key_is_named(given, {**shared, **own}, role)
    return given, {**shared, **own}


def model_shorthands(config: RunConfig) -> dict[str, Any]:
    """Return the settings that have a flag of their own."""
    settings = {"max_tokens": config.reply_tokens, "price": config.price}
    return {name: value for name, value in settings.items() if value is not None}


def make_model(given: Any, settings: Mapping[str, Any], role: str) -> Any:
    if not isinstance(given, str):
        if settings:
            raise InputError(
                f'{next(iter(settings))} is for a {role} that is named, like "openai:NAME". '
                "Give it to the function that makes your model instead."
            )
        return given
    settings = dict(settings)
    if (variable := settings.pop("api_key_env", None)) is not None:
        settings["api_key"] = _read_key(str(variable), role)
    if not isinstance(price := settings.get("price"), Price | None):
        listed = isinstance(price, list | tuple)
        settings["price"] = parse_price(",".join(map(str, price)) if listed else str(price))
    return model_from_spec(given, **settings)


def get_provider(given: Any) -> str:
    return str(given).partition(":")[0].strip()


def find_api_base_provider(models: Mapping[str, Any]) -> str | None:
    """`api_base` is for the OpenAI-compatible models, or else for the first one's provider."""
    providers = [get_provider(models[role]) for role in FALLBACKS if models.get(role)]
    return "openai" if "openai" in providers else next(iter(providers), None)


def _takes_api_base(config: RunConfig, given: Any) -> bool:
    if not (provider := find_api_base_provider(vars(config))):
        raise InputError("--api-base needs the name of a model there: add --model openai:NAME.")
    return get_provider(given) == provider


def _find_host(url: Any) -> str | None:
    try:
        return urlsplit(str(url).strip()).hostname
    except ValueError:
        return None  # the provider says what is wrong with the URL


def _check_key_is_named(given: Any, settings: Mapping[str, Any], role: str) -> None:
    """Refuse to send a provider's key to a role's own server, unless the user has said so."""
    if (provider := get_provider(given)) not in _SHARED_APIS:
        return
    variable = f"{provider.upper()}_API_KEY"
    usual = _find_host(os.environ.get(f"{provider.upper()}_BASE_URL")) or _SHARED_APIS[provider]
    is_trusted = _find_host(settings["base_url"]) in (usual, *_THIS_MACHINE, None)
    if os.environ.get(variable) and not (
        is_trusted or settings.keys() & {"api_key", "api_key_env"}
    ):
        raise InputError(
            f"The {role} has its own base_url, which would be sent {variable}. Name the "
            f"variable with that server's key, or none: --{role}-setting api_key_env=NAME."
        )


def _read_key(variable: str, role: str) -> str:
    if variable.lower() in ("", "none"):
        return _NO_KEY
    if key := os.environ.get(variable, "").strip():
        return key
    # What was typed is not repeated unless it looks like a name, since it may be the key itself.
    shown = variable if variable.isidentifier() and variable.isupper() else "a variable"
    raise InputError(
        f"The {role}'s api_key_env names {shown}, which is not set. Export the key under that name."
    )
