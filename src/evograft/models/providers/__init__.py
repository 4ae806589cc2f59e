"""Model providers, and the look-up from a spec such as `openai:NAME` to one of them.

A provider is a callable, `(name, **settings) -> Model`. A built-in one is a file in this folder and
a line in `PROVIDERS`. Another package offers one through the entry-point group `GROUP`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from evograft.core.errors import EvograftError, InputError, unknown_name
from evograft.core.plugins import find_plugins, load_plugin, plugin_error
from evograft.models.base import Model, describe_exception

GROUP = "evograft.providers"
_SERVICES = "gemini", "openrouter", "ollama", "azure", "bedrock", "vertex"
"""These take the settings of `openai_compatible`, beside their own."""
PROVIDERS = {
    "openai": "openai:openai_compatible",
    "anthropic": "anthropic:claude",
    **{name: f"services:{name}" for name in _SERVICES},
    "local": "local:local_model",
    "vllm": "vllm:VllmModel",
    "claude-code": "coding_agents:ClaudeCode",
    "codex": "coding_agents:Codex",
}
"""Each is imported when it is first asked for. An entry point of the same name is ignored."""
_SPEC_FORMS = (
    "Write openai:NAME (for any OpenAI-compatible server), anthropic:NAME, gemini:NAME, "
    "openrouter:NAME, ollama:NAME, azure:DEPLOYMENT, bedrock:NAME, vertex:NAME, "
    "local:HUB_ID_OR_FOLDER, vllm:HUB_ID_OR_FOLDER, claude-code[:MODEL] or codex[:MODEL]."
)
_EXPECTED = (
    "Its entry point has to name a subclass of HostedModel, or a function that takes a model's "
    "name and returns one."
)


def model_from_spec(spec: str, **settings: Any) -> Model:
    """Create the model that a spec names, as `--model` does.

    Args:
        spec: `PROVIDER:NAME`, where the provider is built in or comes from an installed package.
        settings: Passed to the provider. One that is None is left at its default.

    Example:
        model = model_from_spec("openai:gpt-6.1-terra", max_tokens=512)
    """
    provider, name, factory = find_provider(spec)
    given = {key: value for key, value in settings.items() if value is not None}
    _, *parameters = inspect.signature(factory).parameters.values()
    if provider in _SERVICES:
        _, *shared = inspect.signature(find_provider("openai:NAME")[2]).parameters.values()
        parameters = [*shared, *parameters[:-1]]
    known = [each.name for each in parameters]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    for key in given:
        if key not in known and not takes_any:
            raise unknown_name(f"{provider} setting", key, known)
    try:
        model = factory(name, **given) if name else factory(**given)
    except Exception as error:  # a plugin may raise anything
        if isinstance(error, EvograftError) or provider in PROVIDERS:
            raise
        problem = f"could not create {spec!r}: {describe_exception(error)}. "
        problem += "Check the settings and the variables that it needs, or fix the package."
        raise _plugin_error(provider, problem) from None
    if not isinstance(model, Model):
        raise _plugin_error(provider, f"returned {model!r:.60}. {_EXPECTED}")
    return model


def find_provider(spec: str) -> tuple[str, str, Callable[..., Any]]:
    """Return a spec's provider name, its model name and the provider. No key is needed yet."""
    provider, _, name = (part.strip() for part in str(spec).partition(":"))
    if provider in PROVIDERS:
        factory = resolve_name(f"{__name__}.{PROVIDERS[provider]}")
    elif provider in (plugins := find_plugins(GROUP)):
        factory = load_plugin(plugins[provider], "provider")
    else:
        unknown = unknown_name("provider", provider, dict.fromkeys([*PROVIDERS, *sorted(plugins)]))
        raise InputError(
            f"{spec!r} does not name a model. {_SPEC_FORMS} {unknown} "
            "For another, install the package that offers it."
        )
    try:
        first = next(iter(inspect.signature(factory).parameters.values()))
    except (TypeError, ValueError, StopIteration):  # it cannot be called with a name
        raise _plugin_error(provider, f"is {factory!r:.60}. {_EXPECTED}") from None
    if not name and first.default is first.empty:
        forms = _SPEC_FORMS if provider in PROVIDERS else f"Write {provider}:NAME."
        raise InputError(f"{spec!r} does not name a model. {forms}")
    return provider, name, factory


def _plugin_error(provider: str, problem: str) -> InputError:
    return plugin_error(find_plugins(GROUP)[provider], "provider", problem)
