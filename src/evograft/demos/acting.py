"""What the simulated agents share."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Sequence
from typing import Any

from evograft.agents.tools.agent import ToolAgent
from evograft.core.task import Task
from evograft.models import scripted
from evograft.strategies import SingleSlot

Plan = Generator[str, str, str | None]
"""Yields calls, is sent their results, and returns its answer."""


def task_in(prompt: str) -> str:
    return str(re.findall("(?m)^Task: (.*)", prompt)[0])


def next_move(plan: Plan, prompt: str) -> str:
    """A model has no memory, so the plan is followed from its start through the results so far."""
    try:
        call = next(plan)
        for result in re.findall(r"(?ms)^Result: (.*?)(?=\n\nCall: |\Z)", prompt):
            call = plan.send(result)
    except StopIteration as end:
        return f"Answer: {end.value or 'Done.'}"
    return f"Call: {call}"


def python(code: str) -> str:
    return f"```python\n{code}\n```"


def demo(
    reply: Callable[[str], str], environment: str | None, tasks: Sequence[Task] = (), **more: Any
) -> dict[str, Any]:
    """For `evolve`."""
    agent = ToolAgent(scripted(reply), environment, tool_calls="text")
    return {
        "tasks": tasks or agent.tasks(),
        "agent": agent,
        "strategy": SingleSlot("Do what is asked."),
        "max_calls": 800,
        "n_workers": 4,
        "asynchronous": False,
        **more,
    }
