"""Language models: hosted, local, behind a coding agent's command line, or scripted for tests."""

from typing import TYPE_CHECKING

from evograft.core import lazy_exports
from evograft.core.errors import CutOff, ProviderError
from evograft.core.metering import unmetered
from evograft.core.retries import Retries

if TYPE_CHECKING:
    from evograft.models.base import Model
    from evograft.models.prices import Price
    from evograft.models.providers.anthropic import claude
    from evograft.models.providers.local import local_model
    from evograft.models.providers.openai import openai_compatible
    from evograft.models.providers.scripted import scripted
    from evograft.models.registry import model_from_spec
else:
    __getattr__ = lazy_exports(
        __name__,
        Model="base",
        Price="prices",
        claude="providers.anthropic",
        local_model="providers.local",
        model_from_spec="registry",
        openai_compatible="providers.openai",
        scripted="providers.scripted",
    )

__all__ = [
    "CutOff",
    "Model",
    "Price",
    "ProviderError",
    "Retries",
    "claude",
    "local_model",
    "model_from_spec",
    "openai_compatible",
    "scripted",
    "unmetered",
]
