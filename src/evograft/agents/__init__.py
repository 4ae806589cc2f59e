"""Ways to put an artifact to use."""

from evograft.agents.llm import LLMAgent
from evograft.agents.solvers import Reflexion, SelfRefine

__all__ = ["LLMAgent", "Reflexion", "SelfRefine"]
