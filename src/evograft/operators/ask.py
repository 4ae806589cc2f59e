"""Sends a model one request, parses the reply, and asks once more if it cannot be parsed."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from evograft.core.chat import Reply
from evograft.core.errors import Rejected
from evograft.core.parsing import (
    declines_to_edit,
    find_fences,
    find_last_tag,
    find_tags,
    find_unclosed_tag,
    is_fence,
    is_small_talk,
    read_tag,
    read_yes_no,
    split_reasoning,
    states_keyword,
)
from evograft.core.protocols import OperatorContext
from evograft.core.steps import Step, StepOutcome
from evograft.core.text import one_line, tag_block
from evograft.operators.edits import REASON_CHARS, choose_fenced_text, parse_whole_text
from evograft.operators.images import with_images

REFLECTOR_ROLE = "reflector"
ASK, REPLY = "ask", "reply"  # the name of the `ask` operator, and the key of its note
ECHOED_CHARS = 4_000  # of an unusable reply, when it is shown back to the model
T = TypeVar("T")
Ask = Callable[..., Awaitable[str]]
"""A function that takes the paragraphs of a request, and returns the reply."""
_NOTHING = re.compile(
    r"(?i)\b(?:i (?:see|find|found|have)|there (?:is|are)) no (?:\w+ )?(?:lesson|fact|bullet)s?\b"
    r"|\bnothing (?:here )?(?:is )?worth \w+ing\b|\bno (?:new )?tool is needed\b"
)
_REPAIR = "Your earlier reply could not be used: {detail}. Reply again, in the form asked for."


async def ask(step: Step, context: OperatorContext) -> StepOutcome:
    """The operator that sends the step's `prompt`, and notes the reply without its reasoning."""
    text = await ask_model(context, step.inputs.get("role", REFLECTOR_ROLE), step.inputs["prompt"])
    return StepOutcome(notes={REPLY: split_reasoning(text)[0].replace("\r\n", "\n")})


async def ask_model(context: OperatorContext, role: str, *paragraphs: str) -> str:
    """Send one user message to the model that has this role, and return its complete reply."""
    chat = [with_images("\n\n".join(paragraphs), context.tasks)]
    return require_complete(await context.model(role, chat))


def require_complete(reply: Reply) -> str:
    """Return a reply's text, or raise `Rejected` if it was cut off or refused."""
    if reply.finish_reason == "length":
        raise Rejected("cut_off", "the reply was cut off: raise the model's max_tokens")
    if reply.finish_reason == "refusal":
        raise Rejected("refused", "the model declined to answer")
    return reply.text


async def ask_for(read: Callable[[str], T], ask: Ask, *paragraphs: str) -> T:
    """Return `read(reply)`. If that raises `Rejected`, tell the model why and ask once more.

    A second `Rejected` is raised. So is a first "no_edit", which is a valid answer.
    """
    reply = await ask(*paragraphs)
    try:
        return read(reply)
    except Rejected as fault:
        if fault.reason == "no_edit":
            raise
        repair = repair_request(reply, fault)
    return read(await ask(*paragraphs, repair))


def repair_request(reply: str, fault: Rejected) -> str:
    earlier = tag_block("earlier_reply", reply, ECHOED_CHARS)
    return f"{earlier}\n{_REPAIR.format(detail=fault.detail)}".strip()


def unreadable_error(wanted: str, reply: str) -> Rejected:
    return Rejected("unreadable", f"no {wanted} in {one_line(reply)!r}")


def require_tag(reply: str, name: str, source: str = "") -> str:
    """Return the text of the last tag of this name. Raise `Rejected` if it is absent or empty."""
    if not (text := read_tag(reply, name, source)) or not text.strip():
        raise unreadable_error(f"<{name}>...</{name}>", reply)
    return text


def parse_verdict(reply: str, name: str = "verdict") -> bool:
    if (agrees := read_yes_no(reply, name)) is None:
        raise unreadable_error(f"<{name}>yes</{name}> or <{name}>no</{name}>", reply)
    return agrees


def is_empty_answer(reply: str) -> bool:
    """Whether a reply without the requested tags says that it has nothing to give."""
    is_stated = states_keyword(reply, "NONE") or declines_to_edit(reply) or _NOTHING.search(reply)
    return bool(is_stated or find_tags(reply, "none", "no_edit"))


def parse_new_text(reply: str, old: str = "") -> str:
    """Return the text that is to replace `old`: inside <new>, in a fence, or the bare reply."""
    if tag := find_last_tag(reply, "new"):
        text = parse_whole_text(tag.body, old)
    elif find_unclosed_tag(reply, "new"):  # a small model may stop before the closing tag
        text = parse_whole_text(reply.rpartition("<new>")[2].strip(), old)
    else:
        text = _parse_untagged(reply.strip(), old)
    if not text.strip(". \n"):
        raise unreadable_error("new text", reply)
    return text


def _parse_untagged(reply: str, old: str) -> str:
    """Read a fence only if it is the new text, because a bare prompt may hold fences itself."""
    first, blocks = reply.partition("\n")[0], find_fences(reply, prose=True)
    if old.strip() and first == old.strip().partition("\n")[0]:
        return reply
    if blocks and (is_fence(first) or is_small_talk(first) or blocks[0].label == first or old):
        if (text := choose_fenced_text(blocks, old)) is not None:
            return text
        if not declines_to_edit(reply):
            raise unreadable_error("whole new text", reply)
    if declines_to_edit(first) or (blocks and declines_to_edit(reply)):
        raise Rejected("no_edit", one_line(reply, REASON_CHARS))
    if is_small_talk(reply) or find_tags(reply, "add", "replace", "remove"):
        raise unreadable_error("<new>...</new>", reply)
    return parse_whole_text(reply, old)
