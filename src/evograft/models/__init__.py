"""Language models: hosted, local, behind a coding agent's command line, or scripted for tests."""

from evograft.models.anthropic_api import claude
from evograft.models.base import Model
from evograft.models.local import local_model
from evograft.models.openai_api import openai_compatible
from evograft.models.prices import Price
from evograft.models.retries import Retries
from evograft.models.script import scripted
from evograft.models.specs import model_from_spec

__all__ = [
    "Model",
    "Price",
    "Retries",
    "claude",
    "local_model",
    "model_from_spec",
    "openai_compatible",
    "scripted",
]
