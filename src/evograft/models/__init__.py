"""Language models: hosted, local, behind a coding agent's command line, or scripted for tests."""

from typing import TYPE_CHECKING

from evograft.core.attribution import unmetered
from evograft.core.errors import CutOff, ProviderError
from evograft.core.lazy import exports

if TYPE_CHECKING:
    from evograft.models.anthropic_api import claude
    from evograft.models.base import Model
    from evograft.models.local import local_model
    from evograft.models.openai_api import openai_compatible
    from evograft.models.prices import Price
    from evograft.models.retries import Retries
    from evograft.models.script import scripted
    from evograft.models.specs import model_from_spec
else:
    __getattr__ = exports(
        __name__,
        Model="base",
        Price="prices",
        Retries="retries",
        claude="anthropic_api",
        local_model="local",
        model_from_spec="specs",
        openai_compatible="openai_api",
        scripted="script",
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
