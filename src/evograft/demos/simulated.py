"""The parts that the demos' simulated models share."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

from evograft.agents.tool_agent import ToolAgent
from evograft.core.task import Task
from evograft.models import scripted
from evograft.strategies import SingleSlot

ToolScript = Generator[str, str, str | None]
"""Yields calls, is sent their results, and returns its answer."""

_CASE = re.compile(r"<case>\nInput: (.*?)\n.*?</case>", re.DOTALL)


def find_task(prompt: str) -> str:
    return str(re.findall("(?m)^Task: (.*)", prompt)[0])


def next_reply(script: ToolScript, prompt: str) -> str:
    """Replays the script through the results in the prompt, since a model keeps no state."""
    try:
        call = next(script)
        for result in re.findall(r"(?ms)^Result: (.*?)(?=\n\nCall: |\Z)", prompt):
            call = script.send(result)
    except StopIteration as end:
        return f"Answer: {end.value or 'Done.'}"
    return f"Call: {call}"


def python_block(code: str) -> str:
    return f"```python\n{code}\n```"


def tool_agent_arguments(
    reply: Callable[[str], str], environment: str | None, tasks: Sequence[Task] = (), **more: Any
) -> dict[str, Any]:
    """Returns the arguments of `evolve` for a `ToolAgent` whose model is `reply`."""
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


def last_block(tag: str, prompt: str) -> str | None:
    found = re.findall(rf"(?s)<{tag}(?: [^>]*)?>\n(.*?)\n</{tag}>", prompt)
    return str(found[-1]) if found else None


def first_failure(prompt: str) -> str | None:
    """Returns the input of the first case whose reward is below 1."""
    return next((case[1] for case in _CASE.finditer(prompt) if "Reward: 1\n" not in case[0]), None)


@dataclass(frozen=True)
class SimulatedReflector:
    """Answers any method's prompts with at most one lesson, about the first failure shown."""

    lesson: Callable[[str], str]  # from a failed input
    guess: Callable[[str], str]  # from the prompt of a rewrite that shows no failure
    review: Callable[[str, str], str] = lambda text, draft: ""  # a critique of a draft, or ""

    def __call__(self, prompt: str) -> str:
        if "already tidy" in prompt:
            return "<no_edit/>"
        if "APPROVED" in prompt:
            found = self.review(last_block("task", prompt) or "", last_block("draft", prompt) or "")
            return found or "APPROVED"
        if "That attempt failed" in prompt:
            return self.lesson(last_block("task", prompt) or "")
        if "<input>" in prompt or "Right expert" in prompt:
            return "1"  # it cannot tell inputs apart
        if "<memories>" in prompt:
            return "<add/>"
        if "<edits>" in prompt:
            return last_block("edits", prompt) or ""
        if "<add section" in prompt:
            drawn = re.search(r"<lesson>(.+)</lesson>", prompt)
            return f"<add>{drawn[1]}</add>" if drawn else "NONE"
        failure = first_failure(last_block("now", prompt) or prompt)
        lesson = self.lesson(failure) if failure else ""
        if "whole new text" in prompt:
            text = last_block("instructions", prompt) or last_block("problem", prompt) or ""
            return f"<new>{text}\n{lesson or self.guess(prompt)}</new>"
        if "that one sentence" in prompt:
            return "<new>Add what the instruction lacks.</new>"
        tag = next(tag for tag in ("lesson", "fact", "add", "new") if f"<{tag}>..." in prompt)
        return f"<{tag}>{lesson}</{tag}>" if lesson else "<lesson></lesson>"
