"""The providers for Claude Code and Codex, which are called through their command lines."""

from evograft.models.providers.coding_agents.base import CodingAgent, confine_agents
from evograft.models.providers.coding_agents.claude_code import ClaudeCode
from evograft.models.providers.coding_agents.codex import Codex

__all__ = ["ClaudeCode", "Codex", "CodingAgent", "confine_agents"]
