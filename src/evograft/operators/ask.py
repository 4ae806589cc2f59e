"""Puts one question to the reflector, and reads a whole new text from a reply."""

from __future__ import annotations

import re

from evograft.core.errors import Rejected
from evograft.core.protocols import Context
from evograft.core.reasoning import split_reasoning
from evograft.core.steps import Outcome, Step
from evograft.operators.edits import LONGEST_REPLY, tagged
from evograft.operators.reflect import ROLE, whole_text

ASK, REPLY = "ask", "reply"
_FENCED = re.compile(r"(`{3,})[^`\n]*\n(.*)\n\1", re.DOTALL)
_INTRODUCED = re.compile(r"[^\n]{1,200}:\n+(?=```)")


async def ask(step: Step, context: Context) -> Outcome:
    chat = [{"role": "user", "content": step.inputs["prompt"]}]
    reply = await context.model(step.inputs.get("role", ROLE), chat)
    return Outcome(notes={REPLY: split_reasoning(whole_text(reply))[0].replace("\r\n", "\n")})


def new_text(reply: str) -> str:
    """What is inside <new>, or else inside a fence that opens the reply, or else the reply."""
    text = tagged(reply, "new")
    if text is None:
        text = reply.rpartition("<new>")[2].strip()
        opening = _INTRODUCED.match(text)
        if fenced := _FENCED.match(text, opening.end() if opening else 0):
            text = fenced[2]
    if not text.strip(". \n"):
        raise Rejected("unreadable", "the reply holds no new text")
    return text


def each_tagged(reply: str, *tags: str) -> list[re.Match[str]]:
    """The groups are the tag, the value of its one attribute if it has one, and its text."""
    pattern = "<(" + "|".join(tags) + r""")(?:\s+\w+=["']?([^"'<>\n]{0,200})["']?)?\s*>(.*?)</\1>"""
    return list(re.finditer(pattern, reply[:LONGEST_REPLY], re.DOTALL))
