"""Models that run in this process, on `transformers`."""

from evograft.models.local.model import LocalModel, local_model

__all__ = ["LocalModel", "local_model"]
