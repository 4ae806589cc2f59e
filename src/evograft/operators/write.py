"""Asks a model for a better program, or for a repair of one that failed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from random import Random
from typing import Any

from evograft.core.artifact import Artifact, Diff
from evograft.core.chat import Message
from evograft.core.errors import Rejected
from evograft.core.merge import unified
from evograft.core.protocols import Context, Operator
from evograft.core.steps import Outcome, Step
from evograft.core.text import trimmed
from evograft.operators.reflect import whole_text
from evograft.strategies.program import Program
from evograft.strategies.program.blocks import END, START
from evograft.strategies.program.replies import DIVIDER, REPLACE, SEARCH

OTHER_CHARS = 6_000  # a longer program is shown by how it differs from the parent
ECHOED_CHARS = 4_000
_SYSTEM = "You improve programs. An evaluator runs each one and scores it."
_TASKS = {
    "edit": "Improve the current program with one focused change.",
    "rewrite": "Improve the current program. You may change its approach.",
    "repair": "The current program fails. Mend the cause of its error, and keep its idea.",
}
_AS_EDITS = f"""\
Say in one sentence what you change. Then give one or more blocks in this form:
{SEARCH}
whole lines, copied exactly, that occur once in the current program
{DIVIDER}
the lines that take their place
{REPLACE}"""
_AS_WHOLE = "Say in one sentence what you change. Then give {what} in one fenced code block."
_NAME_FILES = "Put the file's name alone on the line before each block."
_BLOCKS = f"Change only what lies between {START} and {END}. Keep the markers and all else exactly."
_AGAIN = "That could not be used: {detail}. Nothing was changed. Reply again."
_LANGUAGES = {".py": "python", ".js": "javascript", ".ts": "typescript", ".rs": "rust"}


@dataclass(frozen=True)
class Write:
    """`writers` gives the role of each model, with its weight in the draw."""

    task: str
    program: Program
    writers: Mapping[str, float]
    goal: str = ""

    async def __call__(self, step: Step, context: Context) -> Outcome:
        (role,) = Random(context.seed).choices([*self.writers], [*self.writers.values()])
        messages: list[Message] = [
            {"role": "system", "content": f"{_SYSTEM}\n\n{self.goal}".strip()},
            {"role": "user", "content": self.prompt(step.artifact, step.inputs)},
        ]
        text = whole_text(await context.model(role, messages))
        try:
            return Outcome(diff=self._read(step.artifact, text))
        except Rejected as fault:
            detail = fault.detail
        messages.append({"role": "assistant", "content": trimmed(text, ECHOED_CHARS) or "..."})
        messages.append({"role": "user", "content": _AGAIN.format(detail=detail)})
        try:
            text = whole_text(await context.model(role, messages))
        except Rejected as fault:
            if fault.reason != "budget":
                raise
        return Outcome(diff=self._read(step.artifact, text), detail=detail)

    def _read(self, artifact: Artifact, reply: str) -> Diff:
        diff = self.program.to_diff(artifact, reply)
        if diff.changes:
            self.program.check(artifact.apply(diff))
        return replace(diff, base=artifact.id)

    def prompt(self, artifact: Artifact, told: Mapping[str, Any]) -> str:
        aims = [f"{way}imise {name}" for name, way in told.get("objectives", {}).items()]
        sections: list[Any] = [aims and f"The aim is to {', and also to '.join(aims)}."]
        for other in told.get("others", ()):
            sections.append(
                f"# Another program\n{other['metrics']}\n{self._other(artifact, other)}"
            )
        for title, text in (
            ("Already tried on the current program", "\n".join(told.get("attempts", ()))),
            ("Metrics of the current program", told.get("metrics")),
            ("What the evaluator said of it", told.get("feedback")),
            ("Its error", told.get("error")),
        ):
            sections.append(text and f"# {title}\n{text}")
        sections.append(f"# The current program\n{self._shown(artifact)}")
        folder = self.program.is_folder
        whole = _AS_WHOLE.format(
            what="each file that you change, whole," if folder else "all of it"
        )
        orders = [_TASKS[self.task], self.program.enforced and _BLOCKS]
        orders += [whole if told["whole"] else _AS_EDITS, folder and _NAME_FILES]
        sections.append("\n".join(order for order in orders if order))
        return "\n\n".join(section for section in sections if section)

    def _other(self, parent: Artifact, other: Mapping[str, Any]) -> str:
        texts = other["texts"]
        if sum(map(len, texts.values())) <= OTHER_CHARS:
            return self._shown(texts)
        patch = unified({name: parent.get(name, "") for name in texts}, texts)
        return f"It differs from the current one so:\n{fenced(trimmed(patch, OTHER_CHARS), 'diff')}"

    def _shown(self, texts: Mapping[str, str]) -> str:
        blocks = {name: fenced(text, language_of(name)) for name, text in texts.items()}
        if not self.program.is_folder:
            return "".join(blocks.values())
        return "\n\n".join(f"{name}\n{block}" for name, block in blocks.items())


def language_of(name: str) -> str:
    suffix = PurePosixPath(name).suffix.lower()
    return _LANGUAGES.get(suffix, suffix[1:])


def fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", text))])
    return f"{fence}{language}\n" + text.strip("\n") + f"\n{fence}"


def writing(program: Program, writers: Mapping[str, float], goal: str) -> dict[str, Operator]:
    """The operators `edit`, `rewrite` and `repair`."""
    return {task: Write(task, program, writers, goal) for task in _TASKS}
