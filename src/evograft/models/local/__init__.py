"""Models that run in this process, on `transformers`."""

from evograft.models.local.model import local_model

__all__ = ["local_model"]
