"""Connects the model requests of a user's app, scorer or evaluator to the run."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from evograft.build.common import make_sandbox
from evograft.config import RunConfig

if TYPE_CHECKING:
    from evograft.models.proxy.server import ModelProxy

_CLIENTS = re.compile(rb"openai|anthropic|litellm|langchain|dspy", re.I)


def make_proxy(
    config: RunConfig, models: Sequence[Any], start: Iterable[str] = (), *, replaces: bool = False
) -> ModelProxy:
    """Return the proxy for a command whose requests go to the providers of `models`, in order."""
    from evograft.models.proxy.forwarding import ProviderRouter
    from evograft.models.proxy.server import ModelProxy

    router = ProviderRouter(models, is_capped=bool(_list_caps(config)), replaces=replaces)
    return ModelProxy(router, "\n".join(start), [*make_sandbox(config).env])


def names_a_client(sources: Iterable[bytes]) -> bool:
    """Return whether code may call a model. Other programs must not gain a way to spend."""
    return any(map(_CLIENTS.search, sources))


def meter_sdks(config: RunConfig, run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `run`, so that the SDK requests of all the user's functions are metered."""
    from evograft.models.proxy.interception import SdkMeter, call_metered

    return partial(call_metered, SdkMeter(_list_caps(config), config.price), run)


def _list_caps(config: RunConfig) -> list[str]:
    return config.changed("max_tokens", "max_cost")
