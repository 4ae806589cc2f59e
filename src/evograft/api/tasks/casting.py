"""Who answers, who proposes and who scores, from the several ways in which a user may say so."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from evograft.agents.tools.agent import ToolAgent, by_the_environment
from evograft.api.checks import check_function
from evograft.api.tasks.answering import in_a_copy
from evograft.api.tasks.equipping import harness_of, tool_agent
from evograft.core.errors import InputError
from evograft.core.protocols import Reward, Strategy
from evograft.core.task import Task
from evograft.engine.split import Split
from evograft.methods.parts import Method
from evograft.methods.registry import methods_in
from evograft.scoring.base import Scorer
from evograft.strategies import FileTree


@dataclass(frozen=True)
class Cast:
    """Only a method that needs no gold may be left with no `reward`."""

    strategy: Strategy
    agent: Any
    run: Callable[..., Any]
    propose: Callable[..., Any]
    reward: Reward | None
    needs_gold: bool

    @property
    def actor(self) -> ToolAgent | None:
        return self.agent if isinstance(self.agent, ToolAgent) else None

    def with_agent(self, agent: Any) -> Cast:
        return replace(self, agent=agent, run=agent.run)

    def checked_on(self, every: list[Task], split: Split) -> str | None:
        """Finds faults before they can cost anything. Returns what a resume keeps of the agent."""
        if isinstance(self.reward, Scorer):
            self.reward.check(every if self.scores(split.unsealed) else split.sealed)
        by_itself = self.reward is by_the_environment and bool(every)
        first = [*split.unsealed[:1], *split.sealed[:1], Task("")][0]
        return self.actor.check(first, scores=by_itself) if self.actor else None

    def scores(self, tasks: list[Task]) -> bool:
        """The tasks to learn from may lack the gold that the sealed ones have."""
        unlabelled = not (self.needs_gold or all(task.gold_text.strip() for task in tasks))
        return self.reward is not None and not unlabelled


def cast_of(
    method: Method,
    settings: Mapping[str, Any],
    strategy: Strategy,
    agent: Any,
    run: Any,
    propose: Any,
    reward: Any,
) -> Cast:
    presets = methods_in(method, settings)
    if any(each.on_agents for each in presets):
        agent, strategy = tool_agent(method.name, agent), harness_of(method.name, strategy)
    acts, needs_gold = isinstance(agent, ToolAgent), presets[0].needs_gold
    if reward is None and acts and (needs_gold or agent.scores):
        reward = by_the_environment
    if reward is None and needs_gold:
        raise InputError('evolve needs a reward, such as scorer("exact").')
    if agent is not None:
        if run is not None:
            raise InputError("Give either agent= or run=, not both.")
        run, propose = getattr(agent, "run", None), propose or getattr(agent, "propose", None)
    if run is None or propose is None:
        raise InputError(
            "evolve needs a way to run a task and a way to propose a change. "
            "Give agent=LLMAgent(model), or both run= and propose=."
        )
    check_function("run", run, "rendered", "task")
    check_function("propose", propose, "rendered", "task", "output", "reward")
    if reward is not None:
        check_function("reward", reward, "task", "output")
    if isinstance(strategy, FileTree) and agent is None:
        run = in_a_copy(run)
    return Cast(strategy, agent, run, propose, reward, needs_gold)
