"""What a run needs when its agent uses tools."""

from __future__ import annotations

from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.tools.agent import ToolAgent
from evograft.agents.tools.harness import Harness
from evograft.core.artifact import INSTRUCTIONS, Artifact
from evograft.core.errors import InputError
from evograft.core.protocols import Strategy
from evograft.dataloader.source import Source
from evograft.strategies import FileTree, SingleSlot


def tool_agent(method: str, agent: Any) -> ToolAgent:
    if isinstance(agent, LLMAgent):
        return ToolAgent(agent.model, propose=agent.propose)
    if not isinstance(agent, ToolAgent):
        raise InputError(
            f"{method} equips evograft's own agent, so it cannot use a run function or --run-cmd. "
            "Give agent=ToolAgent(model, environment), or --env."
        )
    return agent


def harness_of(method: str, strategy: Strategy) -> FileTree:
    """A text becomes the instructions of a new folder."""
    if isinstance(strategy, SingleSlot):
        (text,) = strategy.initial().values()
        strategy = FileTree(Source("agent", True, {INSTRUCTIONS: text}))
    if not isinstance(strategy, FileTree):
        raise InputError(f"{method} starts from one text or a folder: SingleSlot or FileTree.")
    return strategy.roomy()


def plan_for(agent: ToolAgent, strategy: Strategy, start: Artifact) -> str:
    """Checks the start too."""
    lines = [f"An episode takes up to {agent.max_steps} calls, so expect fewer tasks than that."]
    if isinstance(strategy, FileTree):
        Harness(strategy.render(start)).check()
        lines.append(agent.workshop.sandbox.describe())
    return "\n".join(lines)
