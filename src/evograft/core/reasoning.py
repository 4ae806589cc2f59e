"""Keeps a model's inline reasoning apart from its answer."""

from __future__ import annotations

import re

OPEN, CLOSE = "<think>", "</think>"
_BLOCK = re.compile(rf"\s*{OPEN}(.*?)(?:{CLOSE}|\Z)", re.DOTALL)


def split_reasoning(text: str) -> tuple[str, str]:
    """The answer and the reasoning of a reply. Text with no reasoning comes back unchanged.

    Some chat templates supply the opening tag themselves, so a closing tag alone ends reasoning
    too. A reply that opens its reasoning and never closes it has no answer. Tags that come after
    the answer has begun are part of the answer: it may be a prompt that speaks of them. So is
    a closing tag alone inside fenced code.
    """
    thoughts = []
    position = 0
    if (
        OPEN not in (head := text.partition(CLOSE)[0])
        and head != text
        and head.count("```") % 2 == 0
    ):
        thoughts.append(head)
        position = len(head) + len(CLOSE)
    while block := _BLOCK.match(text, position):
        thoughts.append(block[1])
        position = block.end()
    if not thoughts:
        return text, ""
    return text[position:].strip(), "\n".join(thoughts).strip()
