"""Agents and solvers, which answer tasks with an artifact as their instructions."""

from evograft.agents.llm import LLMAgent
from evograft.agents.solvers import Reflexion, SelfRefine

__all__ = ["LLMAgent", "Reflexion", "SelfRefine"]
