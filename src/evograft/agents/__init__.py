"""Ways to put an artifact to use."""

from evograft.agents.llm import LLMAgent

__all__ = ["LLMAgent"]
