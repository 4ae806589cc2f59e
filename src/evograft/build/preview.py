"""Shows one unsealed task in a run's plan, as the model will get it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.users import PREVIEWED_OPENING
from evograft.core.attachments import content_parts, load_image
from evograft.core.chat import Message
from evograft.core.errors import InputError
from evograft.core.task import Task
from evograft.core.text import format_count, one_line, truncate
from evograft.engine.result import escape_controls
from evograft.methods.base import TaskProblem
from evograft.scoring.base import Scorer

SHOWN_CHARS, SHOWN_LINES, SHOWN_TURNS = 1_200, 30, 6  # in the plan: of each message, and of a chat
PREVIEW_CHARS = 3_000  # of each message, in `--dry-run --json`


def preview_task(problem: TaskProblem, agent: Any, task: Task, reward: Any) -> dict[str, Any]:
    """Return the messages for a task, its gold and how it is scored, as JSON.

    `recipient` is "model" if these are the very messages. An agent with tools or the user's own
    code writes its requests itself, so for those they are the task that it is given.
    """
    is_ours = getattr(type(agent), "run", None) is LLMAgent.run
    if is_ours:
        rendered = problem.strategy.render(problem.start.harness)
        chat = agent.request_messages(rendered, problem.restrict_fields(task, rendered))
    else:
        user = problem.agent and problem.agent.user
        if user and (opened := user.opening(task, PREVIEWED_OPENING)):
            task = task.with_prompt(opened)
        chat = Task(task.prompt, messages=task.messages, images=task.images).to_messages()
    return {
        "recipient": "model" if is_ours else "agent",
        "messages": [{"role": each["role"], "content": _show_content(each)} for each in chat],
        "files": [file.name for file in task.files],
        "gold": task.gold,
        "scoring": _describe_scoring(reward, task),
    }


def _describe_scoring(reward: object, task: Task) -> str | None:
    """A method that needs no gold may learn from tasks that its scorer could not score."""
    try:
        return reward.describe(task) if isinstance(reward, Scorer) else None
    except InputError:
        return None


def _show_content(message: Message) -> str:
    pieces = []
    for part in content_parts(message.get("content")):
        if part["type"] == "text":
            pieces.append(part["text"])
        else:
            image = load_image(part["image_url"]["url"])
            pieces.append(f"[{image.media_type}, {format_count(len(image.content), 'byte')}]\n")
    pieces += (f"[tool call: {call}]" for call in message.get("tool_calls") or ())
    return truncate("".join(pieces).rstrip("\n"), PREVIEW_CHARS)


def format_preview(preview: Mapping[str, Any]) -> str:
    """Write the plan's lines. A margin marks the task's text, so that it cannot pass for ours."""
    lines = [f"One unsealed task, as the {preview['recipient']} gets it:"]
    messages, half = preview["messages"], SHOWN_TURNS // 2
    for number, message in enumerate(messages):
        if number < half or number >= len(messages) - half:
            lines += _format_message(message["role"], message["content"])
        elif number == half:
            lines.append(f"  [... {format_count(len(messages) - SHOWN_TURNS, 'message')} cut ...]")
    if preview["files"]:
        lines.append(f"  Files: {one_line(', '.join(preview['files']), 200)}")
    if preview["gold"] is not None:
        lines.append(f"  Gold: {one_line(Task(gold=preview['gold']).gold_text, 200)}")
    if preview["scoring"]:
        lines.append(f"  Scoring: {one_line(preview['scoring'], 400)}")
    return escape_controls("\n".join(lines))


def _format_message(role: str, text: str) -> Iterator[str]:
    lines, half = truncate(text, SHOWN_CHARS).replace("\r\n", "\n").split("\n"), SHOWN_LINES // 2
    if len(lines) > SHOWN_LINES:
        lines[half:-half] = [f"[... {format_count(len(lines) - SHOWN_LINES, 'line')} cut ...]"]
    for number, line in enumerate(lines):
        yield f"  {'' if number else role:<9} | {line}".rstrip(" ")
