"""Asks a model about a program: for a better one, a repair, or only its thoughts."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath
from random import Random
from typing import Any, TypeVar

from evograft.core.artifact import Artifact, Diff
from evograft.core.chat import Message
from evograft.core.errors import Rejected
from evograft.core.merge import unified
from evograft.core.notes import IDEA
from evograft.core.protocols import Context, Operator
from evograft.core.reasoning import split_reasoning
from evograft.core.steps import ADVICE, Outcome, Step
from evograft.core.text import trimmed
from evograft.operators.ask import ECHOED_CHARS, ask_for
from evograft.operators.reflect import whole_text
from evograft.strategies.program import Program
from evograft.strategies.program.blocks import END, START
from evograft.strategies.program.replies import DIVIDER, REPLACE, SEARCH, preamble

T = TypeVar("T")
Sections = Mapping[str, str]
"""Parts of a prompt, by title. Empty ones are left out."""
IDEA_CHARS, SAID_CHARS = 1_500, 6_000
OTHER_CHARS = 6_000  # a longer program is shown by how it differs from the parent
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
_GUIDED = "Follow this only where it agrees with everything below: {guidance}"
_AGAIN = "That could not be used: {detail}. Nothing was changed. Reply again."
_LANGUAGES = {".py": "python", ".js": "javascript", ".ts": "typescript", ".rs": "rust"}


@dataclass(frozen=True)
class Coder:
    """`writers` gives the role of each model, with its weight in the draw."""

    program: Program
    writers: Mapping[str, float]
    goal: str = ""

    def operators(self) -> dict[str, Operator]:
        """`edit`, `rewrite` and `repair`."""
        return {name: partial(self.write, order=order) for name, order in _TASKS.items()}

    async def say(
        self, step: Step, context: Context, order: str, sections: Sections | None = None
    ) -> str:
        """A reply in words. One that was cut off is still of use."""
        messages = await self._opening(step, context, order, sections)
        reply = await context.model(self._role(context), messages)
        return trimmed(split_reasoning(reply.text)[0].strip(), SAID_CHARS)

    async def ask_for(
        self,
        read: Callable[[str], T],
        step: Step,
        context: Context,
        order: str,
        sections: Sections | None = None,
    ) -> T:
        """`read(reply)`. If `read` raises `Rejected`, the model gets one request to repair it."""

        async def ask(*paragraphs: str) -> str:
            return await self.say(step, context, "\n\n".join(paragraphs), sections)

        return await ask_for(read, ask, order)

    async def write(
        self,
        step: Step,
        context: Context,
        order: str,
        sections: Sections | None = None,
        *,
        attempts: int = 2,
        then_whole: bool = False,
    ) -> Outcome:
        """An unusable reply is answered with the reason and, `then_whole`, a call for a rewrite."""
        whole = step.inputs["whole"]
        messages = await self._opening(step, context, f"{order}\n{self.form(whole)}", sections)
        text, detail = whole_text(await context.model(self._role(context), messages)), ""
        for _ in range(attempts - 1):
            try:
                return self._outcome(step.artifact, text, detail)
            except Rejected as fault:
                detail = fault.detail
            again = _AGAIN.format(detail=detail) + f"\n{self.form(True)}" * then_whole
            messages.append({"role": "assistant", "content": trimmed(text, ECHOED_CHARS) or "..."})
            messages.append({"role": "user", "content": again})
            try:
                text = whole_text(await context.model(self._role(context), [*messages]))
            except Rejected as fault:
                if fault.reason != "budget":
                    raise
        return self._outcome(step.artifact, text, detail)

    def _outcome(self, artifact: Artifact, reply: str, detail: str) -> Outcome:
        notes = {IDEA: trimmed(preamble(split_reasoning(reply)[0]), IDEA_CHARS)}
        return Outcome(diff=self.read(artifact, reply), detail=detail, notes=notes)

    def read(self, artifact: Artifact, reply: str) -> Diff:
        diff = self.program.to_diff(artifact, reply)
        if diff.changes:
            self.program.check(artifact.apply(diff))
        return replace(diff, base=artifact.id)

    def form(self, whole: bool) -> str:
        """How to give code."""
        folder = self.program.is_folder
        what = "each file that you change, whole," if folder else "all of it"
        lines = [_BLOCKS] * self.program.enforced
        lines.append(_AS_WHOLE.format(what=what) if whole else _AS_EDITS)
        return "\n".join(lines + [_NAME_FILES] * folder)

    def _role(self, context: Context) -> str:
        return Random(context.seed).choices([*self.writers], [*self.writers.values()])[0]

    async def _opening(
        self, step: Step, context: Context, order: str, sections: Sections | None
    ) -> list[Message]:
        told, shown = step.inputs, step.inputs.get("shown_notes", ())
        aims = [f"{way}imise {name}" for name, way in told.get("objectives", {}).items()]
        parts: list[Any] = [aims and f"The aim is to {', and also to '.join(aims)}."]
        for other in told.get("others", ()):
            notes = [f"Its {name}: {text}" for name in shown if (text := other["notes"].get(name))]
            code = self._other(step.artifact, other)
            parts.append("\n".join(["# Another program", other["metrics"], *notes, code]))
        titled = {
            **(sections or {}),
            "Already tried on the current program": "\n".join(told.get("attempts", ())),
            **{f"The {name} of the current program": told["notes"].get(name) for name in shown},
            "Metrics of the current program": told.get("metrics"),
            "What the evaluator said of it": told.get("feedback"),
            "Its error": told.get("error"),
            "Guidance": told.get("guidance") and _GUIDED.format(guidance=told["guidance"]),
            "Advice from the person in charge": await context.effect(ADVICE),
            "The current program": self._shown(step.artifact),
        }
        parts += [f"# {title}\n{text}" for title, text in titled.items() if text]
        return [
            {"role": "system", "content": f"{_SYSTEM}\n\n{self.goal}".strip()},
            {"role": "user", "content": "\n\n".join(filter(None, [*parts, order]))},
        ]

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
