"""Language models: hosted, local, behind a coding agent's command line, or scripted for tests."""

from evograft.models.base import Model
from evograft.models.local import local_model
from evograft.models.prices import Price
from evograft.models.retries import Retries
from evograft.models.script import scripted

__all__ = ["Model", "Price", "Retries", "local_model", "scripted"]
