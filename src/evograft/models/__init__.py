"""Language models: hosted, local, behind a coding agent's command line, or scripted for tests."""

from typing import TYPE_CHECKING

from evograft.core import lazy_exports
from evograft.core.chat import Reply, Request, ToolCall
from evograft.core.errors import CutOff, ProviderError
from evograft.core.metering import unmetered
from evograft.core.retries import Retries
from evograft.core.secrets import remember_secret

if TYPE_CHECKING:
    from evograft.models.base import Model
    from evograft.models.hosted import HostedModel
    from evograft.models.prices import Price
    from evograft.models.providers import model_from_spec
    from evograft.models.providers.anthropic import claude
    from evograft.models.providers.local import local_model
    from evograft.models.providers.openai import openai_compatible
    from evograft.models.providers.scripted import scripted
else:
    __getattr__ = lazy_exports(
        __name__,
        HostedModel="hosted",
        Model="base",
        Price="prices",
        claude="providers.anthropic",
        local_model="providers.local",
        model_from_spec="providers",
        openai_compatible="providers.openai",
        scripted="providers.scripted",
    )

__all__ = [
    "CutOff",
    "HostedModel",
    "Model",
    "Price",
    "ProviderError",
    "Reply",
    "Request",
    "Retries",
    "ToolCall",
    "claude",
    "local_model",
    "model_from_spec",
    "openai_compatible",
    "remember_secret",
    "scripted",
    "unmetered",
]
