"""Lessons from earlier episodes, in a block that can be taken out again without a trace."""

from __future__ import annotations

import re
from collections.abc import Sequence
from unicodedata import normalize

from evograft.agents.llm import LLMAgent
from evograft.core.slots import fillable
from evograft.core.task import Task
from evograft.core.text import one_line

LESSONS_SHOWN, LESSON_CHARS = 3, 1_000
_BLOCK = re.compile(r"<experience>\n(?:- [^\n]*\n)+</experience>\n")
_TAG = re.compile(r"<(?=[\s/]*experience)", re.IGNORECASE)


def lessons_in(text: str) -> list[str]:
    lines = (one_line(line, LESSON_CHARS).removeprefix("- ") for line in text.split("\n"))
    return [*filter(None, lines)]


def experience_block(lessons: Sequence[str]) -> str:
    lines = "".join(f"- {_TAG.sub('&lt;', lesson)}\n" for lesson in lessons)
    return lines and f"<experience>\n{lines}</experience>\n"


def without_experience(text: str) -> str:
    """A message as it would be with no lessons. A later block is the task's own text, and stays."""
    return _BLOCK.sub("", text, count=1)


def guided_chat(instructions: str, task: Task, block: str) -> list[dict[str, str]]:
    """The chat of an agent with no tools, with `block` where the task's text first stands."""
    chat = LLMAgent.messages(instructions, task)
    if block:
        prompt = normalize("NFC", task.prompt)
        fields = {
            name: block + str(value) if normalize("NFC", str(value)) == prompt else value
            for name, value in fillable(task).items()
        }
        marked = LLMAgent.messages(instructions, Task(block + task.prompt, fields=fields))
        place, text = marked[-1]["content"].index(block), chat[-1]["content"]
        chat[-1]["content"] = text[:place] + block + text[place:]
    return chat
