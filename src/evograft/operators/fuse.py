"""Makes one diff of two that change the same lines."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from evograft.core.artifact import Diff
from evograft.core.errors import Rejected
from evograft.core.merge import merge
from evograft.core.parsing import last_tag
from evograft.core.protocols import Context
from evograft.core.steps import Outcome, Step
from evograft.operators.ask import ask_for, unreadable
from evograft.operators.edits import whole_prompt
from evograft.operators.reflect import whole_text

_PROMPT = """\
Two editors changed the same passage of a prompt. Write one version that keeps what each of them \
meant, and leaves every other line exactly as it is.

<original>
{base}
</original>

<first>
{ours}
</first>

<second>
{theirs}
</second>

Reply with the whole text between <merged> and </merged>."""


@dataclass(frozen=True)
class ModelFusion:
    """A fusion policy that asks `model` for the merged text."""

    model: Any

    async def fuse(self, base: str, ours: str, theirs: str, context: Context) -> str | None:
        prompt = _PROMPT.format(base=base, ours=ours, theirs=theirs)

        async def ask(*paragraphs: str) -> str:
            chat = [{"role": "user", "content": "\n\n".join(paragraphs)}]
            return whole_text(await context.model("fusion", chat))

        def read(reply: str) -> str:
            if not (tag := last_tag(reply, "merged")) or not tag.body.strip():
                raise unreadable("<merged>...</merged>", reply)
            return whole_prompt(tag.body, base + ours + theirs)

        return await ask_for(read, ask, prompt)


@dataclass(frozen=True)
class Fuse:
    """The step's artifact is our side. Only the keys that truly overlap go to the policy."""

    fuse: Callable[[str, str, str, Context], Awaitable[str | None]]

    async def __call__(self, step: Step, context: Context) -> Outcome:
        base, theirs = step.inputs["base"], step.inputs["theirs"]
        changes: dict[str, str | None] = {}
        for key in sorted(key for key in {*base, *theirs} if base.get(key) != theirs.get(key)):
            sides = base.get(key, ""), step.artifact.get(key, ""), theirs.get(key, "")
            text = merge(*sides) if key in base else None
            changes[key] = await self.fuse(*sides, context) if text is None else text
            if changes[key] is None:
                raise Rejected("unreadable", "the fusion gave no merged text")
        return Outcome(diff=Diff(changes, "It joins two edits that overlap.", step.artifact.id))
